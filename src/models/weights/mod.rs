//! A model's stored tensors, and which parameter each of them is.

mod adapter;
mod part;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use oarlock_core::progress::Working;

use crate::errors::{in_file, invalid};
use crate::{Error, Layout, Result, Shape, Tensor, Tree};
pub(super) use adapter::{Adapter, Lora};
use part::{Part, Stored};

/// Weights in safetensors files, of which each rank reads only its own shards.
#[derive(Debug)]
pub struct Weights {
    parts: Vec<Part>,
    /// The part that has each tensor.
    names: BTreeMap<String, usize>,
    adapter: Option<Adapter>,
    has_own_head: OnceLock<bool>,
    /// Whether tensors that the configuration has no place for are passed over.
    is_lenient: bool,
}

/// What Hugging Face puts before the paths of a model that has an output layer.
const BASE_PREFIXES: [&str; 2] = ["transformer.", "model."];
pub(crate) const HEAD: &str = "lm_head.weight";
/// Each family's table of tokens, to which the head may be tied.
const TABLES: [&str; 2] = ["wte.weight", "embed_tokens.weight"];
/// Constants that older versions of `transformers` stored, and that it now computes.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

impl Weights {
    /// Reads the files' headers, and checks that the files are whole.
    pub fn open(paths: impl IntoIterator<Item = PathBuf>) -> Result<Weights> {
        let parts: Vec<Part> = paths.into_iter().map(Part::open).collect::<Result<_>>()?;
        let mut names = BTreeMap::new();
        for (index, part) in parts.iter().enumerate() {
            for name in part.names() {
                if let Some(earlier) = names.insert(name.clone(), index) {
                    let earlier = parts[earlier].path.display();
                    return Err(in_file(&part.path, format!("`{name}` is also in {earlier}")));
                }
            }
        }
        let has_own_head = OnceLock::new();
        Ok(Weights { parts, names, adapter: None, has_own_head, is_lenient: false })
    }

    /// Reads a tensor as `f32`. `shape` may split the dimensions that it has in the file.
    pub(crate) fn load(&self, path: &str, shape: &Shape, layout: &Layout) -> Result<Tensor> {
        let _working = Working::start();
        let Some(stored) = self.find(path) else {
            return Err(self.lacks(path));
        };
        let weight = stored.load(shape, layout)?;
        match &self.adapter {
            Some(adapter) => adapter.merged(path, stored.shape(), weight),
            None => Ok(weight),
        }
    }

    pub(crate) fn contains(&self, path: &str) -> bool {
        self.stored_name(path).is_some()
    }

    /// Whether a head is stored that differs from the table of tokens. `transformers` then does
    /// not tie the two, whatever the configuration says.
    pub(crate) fn has_own_head(&self) -> Result<bool> {
        if let Some(&known) = self.has_own_head.get() {
            return Ok(known);
        }
        let table = TABLES.iter().find_map(|path| self.exact(self.stored_name(path)?));
        let differs = match (self.find(HEAD), table) {
            (Some(head), Some(table)) => !head.equals(&table)?,
            _ => false,
        };
        Ok(*self.has_own_head.get_or_init(|| differs))
    }

    /// Fails at a stored tensor without which one of the model's modules would compute something
    /// else, such as a scale. Gives a warning for the others that it has no use for.
    pub(crate) fn check_used(&self, model: &impl Tree) -> Result<Option<String>> {
        const NAMED: usize = 16;
        let parameters = BTreeSet::from_iter(model.leaves().into_iter().map(|(path, _)| path));
        self.adapter.iter().try_for_each(|adapter| adapter.check_used(&parameters))?;
        // Only a head that is tied stands in for the table.
        let lacking = parameters.iter().find(|path| !self.contains(path));
        if let Some(table) = lacking.filter(|_| parameters.contains(HEAD)) {
            return Err(self.lacks(table));
        }
        let modules =
            BTreeSet::from_iter(parameters.iter().map(|it| module(it)).chain([module(HEAD)]));
        // `transformers` passes over biases that the configuration turns off, and so does its user.
        let matters = |name: &&&str| {
            !self.is_lenient && !name.ends_with(".bias") && modules.contains(&module(path_of(name)))
        };
        let unused = self.unused(&parameters);
        if let Some(stored) = unused.iter().find(matters).and_then(|name| self.exact(name)) {
            return Err(stored.error("is stored, but config.json has no place for it"));
        }
        let names = unused[..unused.len().min(NAMED)].join(", ");
        Ok(match unused.len() {
            0 => None,
            1..=NAMED => Some(format!("the model has no use for the stored {names}")),
            count => Some(format!("the model has no use for {count} stored tensors: {names}, ...")),
        })
    }

    /// The file of the adapter that is merged into them.
    pub(crate) fn adapter(&self) -> Option<&Path> {
        self.adapter.as_ref().map(Adapter::path)
    }

    /// What scales the adapter, which its file does not say.
    pub(crate) fn adapter_scaling(&self) -> Option<String> {
        self.adapter.as_ref().map(Adapter::scaling)
    }

    /// All that are read, the adapter's last.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&Path, &File)> {
        let parts = self.parts.iter().chain(self.adapter.as_ref().map(|it| &it.part));
        parts.map(|part| (&*part.path, &part.file))
    }

    pub(super) fn with_adapter(self, adapter: Option<Adapter>) -> Weights {
        Weights { adapter, ..self }
    }

    /// The same, read only as far as the configuration asks for them, with a tied head tied.
    pub(super) fn lenient(self) -> Weights {
        Weights { has_own_head: false.into(), is_lenient: true, ..self }
    }

    fn unused(&self, parameters: &BTreeSet<String>) -> Vec<&str> {
        // A head that is tied is a copy of the table, unless it was passed over.
        let paths = parameters.iter().map(String::as_str).chain((!self.is_lenient).then_some(HEAD));
        let used = BTreeSet::from_iter(paths.filter_map(|path| self.stored_name(path)));
        let is_buffer = |name: &str| BUFFERS.iter().any(|ending| name.ends_with(ending));
        let names = self.names.keys().map(String::as_str);
        names.filter(|name| !used.contains(name) && !is_buffer(name)).collect()
    }

    fn lacks(&self, path: &str) -> Error {
        let message = format!("the weights have no tensor `{path}`");
        self.parts.first().map_or_else(|| invalid(&message), |it| in_file(&it.path, &message))
    }

    fn find<'a>(&'a self, path: &'a str) -> Option<Stored<'a>> {
        // Of a tied pair, either may be the one that was stored.
        let head = || self.stored_name(HEAD).filter(|_| TABLES.contains(&path));
        match self.stored_name(path) {
            Some(name) => Some(self.exact(name)?.called(path)),
            None => self.exact(head()?),
        }
    }

    fn stored_name(&self, path: &str) -> Option<&str> {
        let mut names = [""].iter().chain(&BASE_PREFIXES).map(|prefix| format!("{prefix}{path}"));
        names.find_map(|name| Some(self.names.get_key_value(&name)?.0.as_str()))
    }

    fn exact<'a>(&'a self, name: &'a str) -> Option<Stored<'a>> {
        self.parts[*self.names.get(name)?].get(name)
    }
}

fn module(path: &str) -> &str {
    path.split_once('.').map_or(path, |(first, _)| first)
}

fn path_of(name: &str) -> &str {
    BASE_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}
