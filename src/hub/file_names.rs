//! The names that `transformers` gives to the files of a model.

use std::io::ErrorKind;
use std::path::Path;

use itertools::Itertools;

use crate::Result;
use crate::errors::in_file;

pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// A file that ends so, in a folder with no weights that can be read, means that some were meant.
const WEIGHT_ENDINGS: [&str; 9] = [
    ".safetensors",
    "model.bin",
    ".index.json",
    ".h5",
    ".msgpack",
    ".gguf",
    ".onnx",
    ".pt",
    ".pth",
];
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(super) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
/// The folder of the chat templates that have names.
pub(super) const TEMPLATES: &str = "additional_chat_templates";
/// With the named templates, all that belongs to a model besides its configuration and weights.
pub(super) const AUXILIARY: [&str; 13] = [
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TEMPLATE,
    "chat_template.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "spiece.model",
];

/// The name of the shard with this index, of so many.
pub(super) fn shard_name(index: usize, count: usize) -> String {
    format!("model-{:05}-of-{count:05}.safetensors", index + 1)
}

/// Whether `save_pretrained` gives this name to weights, to a shard of them or to their index.
pub(super) fn is_weights(name: &str) -> bool {
    let is_shard = |middle: &str| match Vec::from_iter(middle.split('-'))[..] {
        ["", index, "of", count] => index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok(),
        _ => middle.is_empty(),
    };
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    [WEIGHTS, "pytorch_model.bin"].iter().filter_map(|whole| whole.split_once('.')).any(
        |(stem, ending)| {
            let middle = || name.strip_prefix(stem)?.strip_suffix(ending)?.strip_suffix('.');
            middle().is_some_and(is_shard)
        },
    )
}

/// Whether a file may be weights in any form, or a part of some.
pub(super) fn suggests_weights(name: &str) -> bool {
    [WEIGHTS, "pytorch_model"].iter().any(|start| name.starts_with(start))
        || WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

pub(super) fn is_auxiliary(name: &str) -> bool {
    AUXILIARY.contains(&name)
        || Path::new(name).parent() == Some(TEMPLATES.as_ref()) && name.ends_with(".jinja")
}

pub(super) fn is_adapter(name: &str) -> bool {
    [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"].contains(&name)
}

/// What lies in a folder below `top`, by its path from `top`, in order. The folder may be absent.
pub(super) fn names_in(top: &Path, folder: &str) -> Result<Vec<String>> {
    let path = top.join(folder);
    let entries = match path.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let entries = entries.map_err(|error| in_file(&path, error))?;
    let name = |entry: &std::fs::DirEntry| Path::new(folder).join(entry.file_name());
    Ok(entries.iter().map(|it| name(it).display().to_string()).sorted().collect())
}
