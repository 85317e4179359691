//! Writing a Hugging Face folder.

mod folder;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use oarlock_core::progress::Working;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value, json};

use super::files::read_json;
use super::names::{CONFIG, WEIGHTS, is_adapter};
use super::{Ends, HEAD, LanguageModel, ModelConfig, ModelFiles};
use crate::data::{LARGEST_SETTINGS, LARGEST_TABLE, read_bytes};
use crate::errors::{in_file, invalid};
use crate::{DType, Result, Tensor, Tree, World, bf16, f16};
use folder::Folder;

/// A folder to which a trained model will go, in the form that `transformers` loads.
///
/// Make it before training, so that what would go wrong shows then. Every rank makes the same
/// calls, and rank 0 writes.
#[derive(Debug)]
pub struct Export {
    folder: Folder,
    dtype: Dtype,
    config: Map<String, Value>,
    /// The contents of the files that go along, by name.
    companions: BTreeMap<String, Vec<u8>>,
}

/// The two names under which `config.json` tells `transformers` in which dtype to load.
const DTYPE_FIELDS: [&str; 2] = ["dtype", "torch_dtype"];
const TIED: &str = "tie_word_embeddings";
/// Fields in which an export may differ from its source, and so from another of the same model.
const ADJUSTED: [&str; 5] =
    [DTYPE_FIELDS[0], DTYPE_FIELDS[1], TIED, "architectures", "eos_token_id"];

impl Export {
    /// For a model that started from `source`, whose configuration and tokenizer go with it.
    /// `dtype` is that of the saved weights: `f32`, `bf16` or `f16`.
    ///
    /// The folder may hold an earlier export of the same model, but no other, and not `source`.
    /// That is replaced whole. Files that are no part of a model stay.
    pub fn new(
        world: &World,
        source: &ModelFiles,
        folder: impl AsRef<Path>,
        dtype: DType,
    ) -> Result<Export> {
        let (dtype, dtype_name) = match dtype {
            DType::F32 => (Dtype::F32, "float32"),
            DType::BF16 => (Dtype::BF16, "bfloat16"),
            DType::F16 => (Dtype::F16, "float16"),
            _ => return Err(invalid(format!("weights cannot be exported as {dtype}"))),
        };
        let folder = Folder(folder.as_ref().into());
        let mut export =
            Export { folder, dtype, config: source.config_fields()?, companions: BTreeMap::new() };
        if world.rank() != 0 {
            return Ok(export);
        }

        export.folder.create()?;
        for (name, path) in source.companions()? {
            export.companions.insert(name, read_bytes(&path, LARGEST_TABLE)?);
        }
        export.check_folder(source)?;
        match Ends::read(source, &ModelConfig::read(source)?)?.completed(source) {
            Some((CONFIG, fields)) => export.config = fields,
            Some((name, fields)) => {
                export.companions.insert(name.into(), format!("{:#}", json!(fields)).into());
            }
            None => {}
        }
        export.config.extend(DTYPE_FIELDS.map(|name| (name.to_owned(), dtype_name.into())));
        Ok(export)
    }

    /// Writes the model from whatever layout it has, gathering one tensor at a time.
    /// The folder changes only once every file is whole.
    pub fn write(&self, model: &LanguageModel) -> Result<()> {
        let _working = Working::start();
        let leaves = model.leaves();
        if leaves.iter().any(|(_, leaf)| leaf.mesh().world().rank() != 0) {
            return leaves.iter().try_for_each(|(_, leaf)| gather(leaf).map(drop));
        }
        let (mut draft, config) = (self.folder.draft()?, self.config_of(model));
        draft.write(CONFIG, |file| Ok(serde_json::to_writer_pretty(file, &config)?))?;
        for (name, contents) in &self.companions {
            draft.write(name, |file| file.write_all(contents))?;
        }
        draft.write(WEIGHTS, |file| {
            file.write_all(&self.header(model)?)?;
            leaves.iter().try_for_each(|(path, leaf)| self.write_tensor(path, leaf, file))
        })?;
        draft.publish()
    }

    /// Refuses a folder in which the export would replace, or mix with, anything but an earlier one.
    fn check_folder(&self, source: &ModelFiles) -> Result<()> {
        let refuse = |why: &str| Err(in_file(&self.folder.0, format!("{why}; export elsewhere")));
        if source.local_files()?.iter().any(|file| self.folder.holds(file)) {
            return refuse("this is the model that training starts from");
        }
        let present = self.folder.model_files()?;
        if let Some(name) = present.iter().find(|name| is_adapter(name)) {
            return refuse(&format!(
                "this folder holds an adapter, {name}, that would load on top"
            ));
        }
        let essence = |mut config: Map<String, Value>| {
            config.retain(|name, _| !ADJUSTED.contains(&name.as_str()));
            config
        };
        let Some(config) = self.folder.config() else {
            return match present.iter().find(|&name| !self.companions.contains_key(name)) {
                Some(name) => refuse(&format!("this folder holds another model's {name}")),
                None => Ok(()),
            };
        };
        match read_json(&config, LARGEST_SETTINGS).map(essence) {
            Ok(earlier) if earlier == essence(self.config.clone()) => Ok(()),
            _ => refuse("this folder holds another model"),
        }
    }

    fn config_of(&self, model: &LanguageModel) -> Map<String, Value> {
        let mut config = self.config.clone();
        let (class, tied_by_default) = match model {
            LanguageModel::Gpt2(_) => ("GPT2LMHeadModel", true),
            LanguageModel::Llama(_) => match config["model_type"].as_str() {
                Some("mistral") => ("MistralForCausalLM", false),
                Some("qwen2") => ("Qwen2ForCausalLM", false),
                _ => ("LlamaForCausalLM", false),
            },
        };
        let tied = model.leaves().iter().all(|(path, _)| path != HEAD);
        if tied != config.get(TIED).and_then(Value::as_bool).unwrap_or(tied_by_default) {
            config.insert(TIED.to_owned(), tied.into());
        }
        // The source may have been a classifier, whose head is not here.
        config.entry("architectures").and_modify(|classes| *classes = json!([class]));
        config
    }

    fn header(&self, model: &LanguageModel) -> io::Result<Vec<u8>> {
        let mut end = 0;
        let entry = |(path, leaf): (String, &Tensor)| {
            let ((name, shape), start) = (as_stored(model, &path, leaf.shape()), end);
            end += leaf.shape().numel() * self.dtype.bitsize() / 8;
            (name, TensorInfo { dtype: self.dtype, shape, data_offsets: (start, end) })
        };
        let tensors = model.leaves().into_iter().map(entry).collect();
        let format = [("format".to_owned(), "pt".to_owned())];
        let metadata = Metadata::new(Some(format.into()), tensors).map_err(io::Error::other)?;
        let mut json = serde_json::to_vec(&metadata)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
    }

    fn write_tensor(&self, path: &str, tensor: &Tensor, file: &mut impl Write) -> io::Result<()> {
        let values = gather(tensor).map_err(io::Error::other)?;
        let largest = if self.dtype == Dtype::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
        if !values.iter().all(|it| it.abs() <= largest) {
            return Err(io::Error::other(format!("`{path}` is not finite in {}", self.dtype)));
        }
        for chunk in values.chunks(1 << 16) {
            let chunk = chunk.iter().copied();
            let bytes = match self.dtype {
                Dtype::F32 => Vec::from_iter(chunk.map(f32::to_le_bytes)).into_flattened(),
                Dtype::F16 => {
                    Vec::from_iter(chunk.map(|it| f16::from_f32(it).to_le_bytes())).into_flattened()
                }
                _ => Vec::from_iter(chunk.map(|it| bf16::from_f32(it).to_le_bytes()))
                    .into_flattened(),
            };
            file.write_all(&bytes)?;
        }
        Ok(())
    }
}

/// The rank that writes and those that do not must call a collective from the same line.
fn gather(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_vec()
}

/// A parameter's name and shape in a file, where heads are not dimensions of their own.
fn as_stored(model: &LanguageModel, path: &str, shape: &[usize]) -> (String, Vec<usize>) {
    let (base, heads_first) = match model {
        LanguageModel::Gpt2(_) => ("transformer.", path.ends_with("c_proj.weight")),
        LanguageModel::Llama(_) => ("model.", !path.ends_with("o_proj.weight")),
    };
    let name = if path.starts_with("lm_head.") { path.to_owned() } else { format!("{base}{path}") };
    let merged = |dims: &[usize]| dims.iter().product();
    let shape = match shape {
        [_] | [_, _] if path.ends_with("weight") => shape.to_vec(),
        [heads @ .., width] if path.ends_with("weight") && heads_first => {
            vec![merged(heads), *width]
        }
        [width, heads @ ..] if path.ends_with("weight") => vec![*width, merged(heads)],
        _ => vec![merged(shape)],
    };
    (name, shape)
}
