//! A model's tokenizer, put together from its files as `AutoTokenizer` of `transformers` 5 does.

mod added;
mod class;
mod released;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::BPE;

use super::ModelFiles;
use super::fields::Fields;
use super::names::TOKENIZER_CONFIG;
use crate::Result;
use crate::data::{LARGEST_TABLE, Tokenizer, fingerprint, read_text};
use crate::errors::in_file;
use added::{AddedTokens, Token};
use class::Class;

const DEFINITION: &str = "tokenizer.json";
/// Vocabularies that only other libraries read.
const OTHER_FORMS: [&str; 5] =
    ["tokenizer.model", "tekken.json", "tiktoken.model", "spiece.model", "vocab.txt"];

/// The file that has the vocabulary, before the other files have had their say.
struct Base {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    /// `None` for `vocab.json` and `merges.txt`.
    listed: Option<Listed>,
    mentions_byte_level: bool,
    fingerprint: u64,
}

/// What `tokenizer.json` says of single tokens, and the template that places some of them.
#[derive(Deserialize)]
struct Listed {
    #[serde(default)]
    added_tokens: Vec<Token>,
    padding: Option<Fields>,
    #[serde(default)]
    post_processor: Value,
}

/// A JSON file beside the vocabulary. One that is absent has no fields.
#[derive(Default)]
struct SideFile {
    path: PathBuf,
    fields: Fields,
}

pub(super) fn read(files: &ModelFiles) -> Result<Option<Tokenizer>> {
    match Base::find(files)?.map(|base| with_side_files(files, base)).transpose() {
        Err(_) if files.is_lenient => Base::find(files)?.map(alone).transpose(),
        outcome => outcome,
    }
}

fn alone(base: Base) -> Result<Tokenizer> {
    let class = if base.listed.is_some() { Class::Generic } else { Class::Gpt2 };
    assemble(base, class, Default::default())
}

fn with_side_files(files: &ModelFiles, base: Base) -> Result<Tokenizer> {
    let [settings, special, added] =
        [TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"]
            .map(|it| side_file(files, it));
    let (settings, special, added) = (settings?, special?, added?);
    let config = files.config(|fields| Ok(fields.clone()))?;
    let class = Class::choose(&settings.fields, &config, base.mentions_byte_level)
        .and_then(|class| check(&settings.fields, &config).map(|()| class))
        .map_err(|message| in_file(&base.path.with_file_name(TOKENIZER_CONFIG), message))?;
    assemble(base, class, [settings, special, added])
}

fn assemble(
    base: Base,
    class: Class,
    [settings, special, added]: [SideFile; 3],
) -> Result<Tokenizer> {
    let tokens = AddedTokens::read(class, base.listed.as_ref(), &settings, &special, &added)?;
    let flag = |name| settings.read(|fields| fields.get::<bool>(name));

    // With tokenizer.json, its own template counts and `add_bos_token` does not.
    let adds_start = match (class, base.listed.is_some()) {
        (Class::CodeLlama, _) => Some(true),
        (Class::GptNeoX, true) => Some(false),
        (_, true) => None,
        (_, false) => flag("add_bos_token")?,
    };
    let (prefix_space, legacy) = (flag("add_prefix_space")?, flag("legacy")?);
    let failed = |error| damaged(&base.path, error);
    let mut inner = match (class, base.inner.get_model()) {
        (Class::Generic | Class::Llama | Class::CodeLlama, _) if base.listed.is_none() => {
            return Err(in_file(&base.path, format!("{WITHOUT_A_CLASS} in {TOKENIZER_CONFIG}")));
        }
        (Class::Generic, ModelWrapper::BPE(pairs)) if pairs.dropout.is_some_and(|it| it > 0.0) => {
            return Err(in_file(&base.path, "`dropout` is not supported: it makes tokens random"));
        }
        (Class::Generic, _) => base.inner,
        (_, ModelWrapper::BPE(pairs)) => {
            let (pairs, unknown) = (pairs.clone(), tokens.named("unk_token"));
            let mut inner = class.build(pairs, unknown, prefix_space, legacy).map_err(failed)?;
            inner.with_post_processor(base.inner.get_post_processor().cloned());
            inner
        }
        _ => {
            let message =
                format!("it is not the BPE that {} needs; {}", class.name(), class::AS_IS);
            return Err(in_file(&base.path, message));
        }
    };
    inner.with_padding(None).with_truncation(None).map_err(failed)?;
    tokens.add_to(&mut inner, class).map_err(failed)?;
    inner.set_encode_special_tokens(flag("split_special_tokens")?.unwrap_or(false));

    let id = |name| tokens.named(name).and_then(|token| inner.token_to_id(token));
    let (start_of_text, end_of_text) = (id("bos_token"), id("eos_token"));
    let [start, after] = match adds_start {
        Some(adds) => [Vec::from_iter(start_of_text.filter(|_| adds)), Vec::new()],
        None => surroundings(&inner).map_err(failed)?,
    };
    let side_files = json!([settings.fields.0, special.fields.0, added.fields.0]).to_string();
    Ok(Tokenizer {
        inner,
        start,
        start_of_text,
        end_of_text: end_of_text.or(after.last().copied()),
        fingerprint: fingerprint((base.fingerprint, class.name(), side_files)),
    })
}

const WITHOUT_A_CLASS: &str = "this does not say how text is split; add tokenizer.json, or name \
                               GPT2Tokenizer or Qwen2Tokenizer as `tokenizer_class`";

fn check(settings: &Fields, config: &Fields) -> Result<(), String> {
    // Folders that `transformers` 5 saved have the corrected pattern in tokenizer.json.
    let version = config.get::<String>("transformers_version")?;
    if config.0.get("model_type").is_some_and(|it| it == "mistral")
        && version.is_none_or(|it| it.starts_with("4."))
    {
        settings.only("fix_mistral_regex", &[json!(false)])?;
    }
    settings.without(&["fast_tokenizer_files"])
}

impl Base {
    fn find(files: &ModelFiles) -> Result<Option<Base>> {
        if let Some(path) = files.find_if_at_hand(DEFINITION)? {
            let text = read_text(&path, LARGEST_TABLE)?;
            let inner = text.parse().map_err(|error| damaged(&path, error))?;
            let listed: Listed =
                serde_json::from_str(&text).map_err(|it| damaged(&path, it.into()))?;
            check_template(&listed.post_processor).map_err(|error| damaged(&path, error))?;
            return Ok(Some(Base {
                inner,
                listed: Some(listed),
                mentions_byte_level: text.contains("\"ByteLevel\""),
                fingerprint: fingerprint(text),
                path,
            }));
        }
        if let Some(path) = files.find("vocab.json")? {
            let merges = files.require("merges.txt")?;
            let texts = [read_text(&path, LARGEST_TABLE)?, read_text(&merges, LARGEST_TABLE)?];
            let pairs = byte_pairs(&texts).map_err(|error| damaged(&path, error))?;
            return Ok(Some(Base {
                inner: tokenizers::Tokenizer::new(pairs),
                listed: None,
                mentions_byte_level: false,
                fingerprint: fingerprint(texts),
                path,
            }));
        }
        for name in OTHER_FORMS {
            if let Some(path) = files.find_if_at_hand(name)? {
                return Err(in_file(&path, "this form is not read; save it as tokenizer.json"));
            }
        }
        match files.find_if_at_hand("merges.txt")? {
            Some(_) => Err(files.missing("vocab.json")),
            None => Ok(None),
        }
    }
}

fn byte_pairs([vocabulary, merges]: &[String; 2]) -> tokenizers::Result<BPE> {
    let merge = |line: &str| {
        let parts = line.split_once(' ').ok_or_else(|| format!("merges.txt has `{line:.40}`"))?;
        Ok((parts.0.to_owned(), parts.1.to_owned()))
    };
    let lines = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges = lines.map(merge).collect::<Result<_, String>>()?;
    let vocabulary: tokenizers::models::bpe::Vocab = serde_json::from_str(vocabulary)?;
    BPE::builder().vocab_and_merges(vocabulary, merges).build()
}

/// The `tokenizers` crate reads a template with a piece that it cannot fill, and then panics.
fn check_template(processor: &Value) -> tokenizers::Result<()> {
    let elements = |name| processor[name].as_array().into_iter().flatten();
    let is_known = |piece: &&Value| match piece["SpecialToken"]["id"].as_str() {
        Some(name) => processor["special_tokens"].get(name).is_some(),
        None => piece["Sequence"]["id"] == "A",
    };
    match elements("single").find(|piece| !is_known(piece)) {
        Some(piece) => Err(format!("its `post_processor` does not define {piece}").into()),
        None => elements("processors").try_for_each(check_template),
    }
}

/// The tokens that the template of `tokenizer.json` puts before a text, and after it.
fn surroundings(inner: &tokenizers::Tokenizer) -> tokenizers::Result<[Vec<u32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = vec![tokenizers::Token::new(TEXT, "a".to_owned(), (0, 1))];
    let whole = inner.post_process(tokenizers::Encoding::from_tokens(text, 0), None, true)?;
    match Vec::from_iter(whole.get_ids().split(|&id| id == TEXT))[..] {
        [before, after] => Ok([before.to_vec(), after.to_vec()]),
        _ => Err("its `post_processor` does not have the text exactly once".into()),
    }
}

fn side_file(files: &ModelFiles, name: &str) -> Result<SideFile> {
    let Some(path) = files.find_if_at_hand(name)? else { return Ok(SideFile::default()) };
    Ok(SideFile { fields: super::files::read_json(&path, LARGEST_TABLE)?, path })
}

impl SideFile {
    fn read<T>(&self, read: impl FnOnce(&Fields) -> Result<T, String>) -> Result<T> {
        read(&self.fields).map_err(|message| in_file(&self.path, message))
    }
}

fn damaged(path: &Path, error: tokenizers::Error) -> crate::Error {
    in_file(path, format!("invalid tokenizer: {error}"))
}
