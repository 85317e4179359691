//! The files that define a tokenizer, each as it is stored.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};

use crate::Result;
use crate::data::fingerprint;
use crate::errors::in_file;
use crate::files::{LARGEST_TABLE, read_text};
use crate::hub::fields::{Fields, read_json};
use crate::hub::files::ModelFiles;

const DEFINITION: &str = "tokenizer.json";
/// Vocabularies that only other libraries read.
const OTHER_FORMS: [&str; 5] =
    ["tokenizer.model", "tekken.json", "tiktoken.model", "spiece.model", "vocab.txt"];

/// The file that has the vocabulary, before the other files have had their say.
pub(super) struct Vocabulary {
    pub path: PathBuf,
    pub inner: tokenizers::Tokenizer,
    /// `None` for `vocab.json` and `merges.txt`.
    pub listed: Option<Listed>,
    pub mentions_byte_level: bool,
    pub fingerprint: u64,
}

/// What `tokenizer.json` says of single tokens, and the template that places some of them.
#[derive(Deserialize)]
pub(super) struct Listed {
    #[serde(default)]
    pub added_tokens: Vec<Token>,
    pub padding: Option<Fields>,
    #[serde(default)]
    pub post_processor: Value,
}

/// A token that is matched whole.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Token {
    pub id: u32,
    pub content: String,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub normalized: Option<bool>,
    pub special: bool,
    /// How `tokenizer_config.json` marks a token that is more than its text.
    #[serde(rename = "__type")]
    pub mark: Option<String>,
}

/// A JSON file beside the vocabulary. One that is absent has no fields.
#[derive(Default)]
pub(super) struct SideFile {
    pub path: PathBuf,
    pub fields: Fields,
}

impl Vocabulary {
    pub fn find(files: &ModelFiles) -> Result<Option<Vocabulary>> {
        if let Some(path) = files.find_optional(DEFINITION)? {
            let text = read_text(&path, LARGEST_TABLE)?;
            let inner = text.parse().map_err(|error| damaged(&path, error))?;
            let listed: Listed =
                serde_json::from_str(&text).map_err(|it| damaged(&path, it.into()))?;
            check_template(&listed.post_processor).map_err(|error| damaged(&path, error))?;
            return Ok(Some(Vocabulary {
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
            let vocab = serde_json::from_str(&texts[0]).map_err(|it| damaged(&path, it.into()))?;
            let pairs = byte_pairs(vocab, &texts[1]).map_err(|error| damaged(&merges, error))?;
            return Ok(Some(Vocabulary {
                inner: tokenizers::Tokenizer::new(pairs),
                listed: None,
                mentions_byte_level: false,
                fingerprint: fingerprint(texts),
                path,
            }));
        }
        for name in OTHER_FORMS {
            if let Some(path) = files.find_optional(name)? {
                return Err(in_file(&path, "this form is not read; save it as tokenizer.json"));
            }
        }
        match files.find_optional("merges.txt")? {
            Some(_) => Err(files.missing("vocab.json")),
            None => Ok(None),
        }
    }
}

fn byte_pairs(vocab: Vocab, merges: &str) -> tokenizers::Result<BPE> {
    // A tokenizer with no merges still has the line `#version`.
    if merges.trim().is_empty() {
        return Err("the file is empty".into());
    }
    let merge = |line: &str| {
        let parts = line.split_once(' ').ok_or_else(|| format!("`{line:.40}` is not a merge"))?;
        Ok((parts.0.to_owned(), parts.1.to_owned()))
    };
    let lines = merges.split(['\n', '\r']).map(str::trim_ascii);
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with("#version"));
    BPE::builder().vocab_and_merges(vocab, lines.map(merge).collect::<Result<_, String>>()?).build()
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

impl SideFile {
    pub fn open(files: &ModelFiles, name: &str) -> Result<SideFile> {
        let Some(path) = files.find_optional(name)? else { return Ok(SideFile::default()) };
        Ok(SideFile { fields: read_json(&path, LARGEST_TABLE)?, path })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Fields) -> Result<T, String>) -> Result<T> {
        read(&self.fields).map_err(|message| in_file(&self.path, message))
    }
}

pub(super) fn damaged(path: &Path, error: tokenizers::Error) -> crate::Error {
    in_file(path, format!("invalid tokenizer: {error}"))
}
