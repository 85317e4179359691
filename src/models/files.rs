use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Weights;
use super::fields::Fields;
use super::hub::{Presence, Repository};
use crate::Result;
use crate::data::{LARGEST_SETTINGS, LARGEST_TABLE, Tokenizer, read_text};
use crate::errors::in_file;

/// The files of a Hugging Face model: in a folder, or on the hub.
///
/// Files from the hub are downloaded when first asked for, into the Hugging Face cache.
#[derive(Debug)]
pub struct ModelFiles(Place);

#[derive(Debug)]
enum Place {
    Folder(PathBuf),
    Hub(Repository),
}

pub(super) const CONFIG: &str = "config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// A file that ends so, in a folder with no weights that can be read, means that some were meant.
const WEIGHT_ENDINGS: [&str; 8] =
    [".safetensors", "model.bin", ".bin.index.json", ".h5", ".msgpack", ".gguf", ".pt", ".pth"];

impl ModelFiles {
    /// Takes `model` as a folder if there is one, and else as a hub id.
    pub fn open(model: impl AsRef<Path>) -> Result<ModelFiles> {
        let path = model.as_ref();
        if path.is_dir() {
            return Ok(ModelFiles(Place::Folder(path.into())));
        }
        if path.exists() {
            return Err(in_file(path, "this is a file; give the folder that has config.json"));
        }
        match path.to_str().and_then(Repository::named) {
            Some(repository) => Ok(ModelFiles(Place::Hub(repository))),
            None => Err(in_file(path, "there is no such model folder")),
        }
    }

    /// The weights, or `None` for a folder that has only a configuration.
    pub fn weights(&self) -> Result<Option<Weights>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if let Some(path) = self.find_if_at_hand(WEIGHTS)? {
            return Weights::open([path]).map(Some);
        }
        if let Some(path) = self.find_if_at_hand(WEIGHTS_INDEX)? {
            let names: BTreeSet<String> =
                read_json::<Index>(&path, LARGEST_TABLE)?.weight_map.into_values().collect();
            let part = |name: &String| match Path::new(name).file_name() == Some(name.as_ref()) {
                true => self.require(name),
                false => Err(in_file(&path, format!("`{name}` is not a file in this folder"))),
            };
            return Weights::open(names.iter().map(part).collect::<Result<Vec<_>>>()?).map(Some);
        }
        let Place::Folder(folder) = &self.0 else {
            return Weights::open([self.require(WEIGHTS)?]).map(Some);
        };
        for entry in folder.read_dir().map_err(|error| in_file(folder, error))?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(WEIGHTS) || WEIGHT_ENDINGS.iter().any(|it| name.ends_with(it)) {
                return Err(in_file(
                    folder,
                    format!("there is no {WEIGHTS}, and {name} cannot stand in for it"),
                ));
            }
        }
        Ok(None)
    }

    /// The tokenizer, or `None` if the model has none.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        if let Some(path) = self.find_if_at_hand("tokenizer.json")? {
            return Tokenizer::read(&path).map(Some);
        }
        if let Some(vocabulary) = self.find("vocab.json")? {
            return Tokenizer::read_byte_pairs(&vocabulary, &self.require("merges.txt")?).map(Some);
        }
        match self.find_if_at_hand("tokenizer.model")? {
            Some(path) => Err(in_file(&path, "this form is not read; save it as tokenizer.json")),
            None => Ok(None),
        }
    }

    /// The fields of `config.json`, as they are.
    pub(crate) fn config_fields(&self) -> Result<serde_json::Map<String, serde_json::Value>> {
        self.config(|fields| Ok(fields.0.clone()))
    }

    /// What `read` makes of `config.json`.
    pub(super) fn config<T>(&self, read: impl FnOnce(&Fields) -> Result<T, String>) -> Result<T> {
        let path = self.require(CONFIG)?;
        read(&read_json(&path, LARGEST_SETTINGS)?).map_err(|message| in_file(&path, message))
    }

    /// Gives `generation_config.json` to `read`, if the model has one.
    pub(super) fn generation_config(
        &self,
        read: impl FnOnce(&Fields) -> Result<(), String>,
    ) -> Result<()> {
        let Some(path) = self.find_if_at_hand("generation_config.json")? else { return Ok(()) };
        read(&read_json(&path, LARGEST_SETTINGS)?).map_err(|message| in_file(&path, message))
    }

    fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.0 {
            // A dangling link counts as a file, so that reading it fails.
            Place::Folder(folder) => {
                Ok(Some(folder.join(name)).filter(|it| it.symlink_metadata().is_ok()))
            }
            Place::Hub(repository) => repository.fetch(name),
        }
    }

    /// As `find`, but offline, a file that the cache knows nothing of is taken not to exist.
    pub(super) fn find_if_at_hand(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.0 {
            Place::Hub(repository) => Ok(match repository.look_up(name)? {
                Presence::Found(path) => Some(path),
                Presence::Absent | Presence::Unknown(_) => None,
            }),
            Place::Folder(_) => self.find(name),
        }
    }

    pub(super) fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| self.missing(name))
    }

    fn missing(&self, name: &str) -> crate::Error {
        match &self.0 {
            Place::Folder(folder) => in_file(&folder.join(name), "the file is missing"),
            Place::Hub(repository) => repository.error(format!("the hub has no {name} for it")),
        }
    }
}

fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    serde_json::from_str(&read_text(path, limit)?)
        .map_err(|error| in_file(path, format!("invalid JSON: {error}")))
}
