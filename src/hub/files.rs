//! Finding a model's files, in a folder or on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::fields::{DTYPE_FIELDS, Fields, read_json, read_settings};
use super::file_names::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, AUXILIARY, CONFIG, GENERATION_CONFIG, TEMPLATE, TEMPLATES,
    TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX, is_adapter, is_auxiliary, names_in, suggests_weights,
};
use super::repository::{Presence, Repository};
use super::weights::{Adapter, LoraConfig, Weights};
use crate::errors::in_file;
use crate::files::LARGEST_TABLE;
use crate::{DType, Result};

/// The files of a Hugging Face model: in a folder, or on the hub.
///
/// Files from the hub are downloaded when first asked for, into the Hugging Face cache.
#[derive(Debug)]
pub struct ModelFiles {
    place: Place,
    /// Whether to pass over all that `config.json` does not ask for: an adapter, further tensors,
    /// and settings of the tokenizer that cannot be honoured. Some saved runs started so.
    pub(crate) is_lenient: bool,
    /// The step whose weights a command takes in place of these files'.
    pub(crate) checkpoint: Option<PathBuf>,
    /// The text of a chat template that takes the place of those in the files.
    pub(crate) chosen_template: Option<String>,
}

#[derive(Debug)]
enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl ModelFiles {
    /// Takes `model` as a folder if there is one, and else as a hub id.
    pub fn open(model: impl AsRef<Path>) -> Result<ModelFiles> {
        let path = model.as_ref();
        let place = match path.to_str().and_then(Repository::named) {
            _ if path.is_dir() => Place::Folder(path.into()),
            _ if path.exists() => {
                return Err(in_file(path, "this is a file; give the folder that has config.json"));
            }
            Some(repository) => Place::Hub(repository.into()),
            None => return Err(in_file(path, "there is no such model folder")),
        };
        Ok(ModelFiles { place, is_lenient: false, checkpoint: None, chosen_template: None })
    }

    /// The weights, or `None` for a folder that has only a configuration. A LoRA adapter beside
    /// them is merged into them as they load.
    pub fn weights(&self) -> Result<Option<Weights>> {
        if self.is_lenient {
            return Ok(self.own_weights()?.map(Weights::lenient));
        }
        // First, so that one that cannot be used shows before a long download.
        let adapter = self.adapter()?;
        let Some(mut weights) = self.own_weights()? else { return Ok(None) };
        weights.adapter = adapter;
        Ok(Some(weights))
    }

    /// The dtype that `config.json` names, or else that of most weights, or else `f32`.
    pub(crate) fn dtype(&self) -> Result<DType> {
        let named = self.config(|fields| {
            let [newer, older] = DTYPE_FIELDS.map(|name| fields.get::<String>(name));
            match newer?.or(older?).as_deref() {
                None => Ok(None),
                Some("float32") => Ok(Some(DType::F32)),
                Some("bfloat16") => Ok(Some(DType::BF16)),
                Some("float16") => Ok(Some(DType::F16)),
                Some(name) => Err(format!("an export cannot keep the `dtype` {name:?}")),
            }
        })?;
        match named {
            Some(dtype) => Ok(dtype),
            None => Ok(self.own_weights()?.map_or(DType::F32, |weights| weights.dtype())),
        }
    }

    /// The adapter in a folder or on the hub, whatever model may lie beside it.
    pub(crate) fn lone_adapter(place: &Path) -> Result<Adapter> {
        if !place.is_dir() && place.to_str().and_then(Repository::named).is_none() {
            return Err(in_file(place, format!("this is no folder that has {ADAPTER_CONFIG}")));
        }
        let files = ModelFiles::open(place)?;
        files.open_adapter(&files.require(ADAPTER_CONFIG)?)
    }

    /// The name of the model that has the weights, from any folder.
    pub(super) fn name(&self) -> String {
        let step = self.checkpoint.as_ref().map(|it| it.canonicalize().unwrap_or(it.clone()));
        step.map_or_else(|| self.name_of_place(), |it| it.display().to_string())
    }

    /// What `transformers` finds the files by, from any folder.
    pub(crate) fn name_of_place(&self) -> String {
        match &self.place {
            Place::Folder(folder) => {
                folder.canonicalize().unwrap_or(folder.into()).display().to_string()
            }
            Place::Hub(repository) => repository.id.clone(),
        }
    }

    /// Whether [`weights`](Self::weights) would find any. It downloads none.
    pub(crate) fn has_weights(&self) -> Result<bool> {
        Ok(matches!(self.place, Place::Hub(_)) || self.own_weights()?.is_some())
    }

    /// The weights of a folder, if they can be read. A model on the hub gives none.
    pub(crate) fn local_weights(&self) -> Option<Weights> {
        matches!(self.place, Place::Folder(_)).then(|| self.own_weights().ok()?)?
    }

    /// Whether an adapter lies beside the weights.
    pub(crate) fn has_adapter(&self) -> bool {
        matches!(self.find_optional(ADAPTER_CONFIG), Ok(Some(_)))
    }

    /// Whether there are two forms of the weights, of which the shards are not read.
    pub(crate) fn hides_shards(&self) -> bool {
        let Place::Folder(folder) = &self.place else { return false };
        [WEIGHTS, WEIGHTS_INDEX].iter().all(|name| folder.join(name).exists())
    }

    /// Before a hub model's first use, brings all that an export takes along into the cache, so that
    /// a later run can export offline. A file that fails here fails again for whoever needs it.
    /// `check` comes first, so that a model that cannot be used is refused before any download.
    pub(crate) fn prefetch<T>(&self, check: impl FnOnce(&Self) -> Result<T>) -> Result<()> {
        if matches!(&self.place, Place::Hub(repository) if !repository.has_cached_weights()) {
            check(self)?;
            let _ = self.auxiliary_files();
        }
        Ok(())
    }

    /// The files that most models have, but that are neither in the cache nor can be asked for.
    pub(crate) fn unreachable_files(&self) -> Vec<&'static str> {
        let Place::Hub(repository) = &self.place else { return Vec::new() };
        let is_unknown = |name: &&str| matches!(repository.look_up(name), Ok(Presence::Unknown(_)));
        [TOKENIZER_CONFIG, GENERATION_CONFIG, TEMPLATE].into_iter().filter(is_unknown).collect()
    }

    /// The fields of `config.json`, as they are.
    pub(crate) fn config_fields(&self) -> Result<serde_json::Map<String, serde_json::Value>> {
        self.config(|fields| Ok(fields.0.clone()))
    }

    /// What `read` makes of `config.json`.
    pub(crate) fn config<T>(&self, read: impl FnOnce(&Fields) -> Result<T, String>) -> Result<T> {
        match self.find(CONFIG)? {
            Some(path) => read_settings(&path, read),
            None => Err(match self.find_optional(ADAPTER_CONFIG) {
                Ok(Some(path)) => in_file(&path, LONE_ADAPTER),
                _ => self.missing(CONFIG),
            }),
        }
    }

    /// What `read` makes of `generation_config.json`, if the model has one.
    pub(crate) fn generation_config<T>(
        &self,
        read: impl FnOnce(&Fields) -> Result<T, String>,
    ) -> Result<Option<T>> {
        self.find_optional(GENERATION_CONFIG)?.map(|path| read_settings(&path, read)).transpose()
    }

    /// The files that an export takes along, by their names.
    pub(super) fn auxiliary_files(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut templates = match &self.place {
            Place::Folder(folder) => names_in(folder, TEMPLATES)?,
            Place::Hub(repository) => Vec::from_iter(repository.list(TEMPLATES)),
        };
        templates.retain(|name| is_auxiliary(name));
        // The name is too common to be taken for a model's wherever it is found.
        let names = AUXILIARY.into_iter().chain(["vocab.txt"]).map(str::to_owned).chain(templates);
        let find = |name: String| self.find_optional(&name).map(|it| Some((name, it?))).transpose();
        names.filter_map(find).collect()
    }

    /// The configuration, and in a folder the weights, which may be links to those of another.
    pub(super) fn local_files(&self) -> Result<Vec<PathBuf>> {
        let mut files = vec![self.require(CONFIG)?];
        if let Place::Folder(folder) = &self.place {
            files.extend([WEIGHTS, WEIGHTS_INDEX].map(|name| folder.join(name)));
        }
        Ok(files)
    }

    pub(super) fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            // A dangling link counts as a file, so that reading it fails.
            Place::Folder(folder) => {
                Ok(Some(folder.join(name)).filter(|it| it.symlink_metadata().is_ok()))
            }
            Place::Hub(repository) => repository.fetch(name),
        }
    }

    /// As `find`, but offline, a file that the cache knows nothing of is taken not to exist.
    pub(super) fn find_optional(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.place {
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

    pub(super) fn missing(&self, name: &str) -> crate::Error {
        match &self.place {
            Place::Folder(folder) => in_file(&folder.join(name), "the file is missing"),
            Place::Hub(repository) => repository.error(format!("the hub has no {name} for it")),
        }
    }

    fn own_weights(&self) -> Result<Option<Weights>> {
        if let Some(path) = self.find_optional(WEIGHTS)? {
            return Weights::open([path]).map(Some);
        }
        if let Some(index) = self.find_optional(WEIGHTS_INDEX)? {
            return self.shards(&index).map(Some);
        }
        let Place::Folder(folder) = &self.place else {
            return Weights::open([self.require(WEIGHTS)?]).map(Some);
        };
        match names_in(folder, "")?.into_iter().find(|name| suggests_weights(name)) {
            Some(name) => Err(in_file(
                folder,
                format!("there is no {WEIGHTS}, and {name} cannot stand in for it"),
            )),
            None => Ok(None),
        }
    }

    /// As for `transformers`, the index says only which files there are.
    fn shards(&self, index: &Path) -> Result<Weights> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let Index { weight_map } = read_json(index, LARGEST_TABLE)?;
        let shard = |name: &String| match Path::new(name).file_name() == Some(name.as_ref()) {
            true => self.require(name),
            false => Err(in_file(index, format!("`{name}` is not a file in this folder"))),
        };
        let paths = BTreeSet::from_iter(weight_map.values()).into_iter().map(shard);
        Weights::open(paths.collect::<Result<Vec<_>>>()?)
    }

    fn open_adapter(&self, config: &Path) -> Result<Adapter> {
        let config = LoraConfig::open(config)?;
        Adapter::open(self.require(ADAPTER_WEIGHTS)?, config)
    }

    fn adapter(&self) -> Result<Option<Adapter>> {
        if let Some(path) = self.find_optional(ADAPTER_CONFIG)? {
            return self.open_adapter(&path).map(Some);
        }
        let Place::Folder(folder) = &self.place else { return Ok(None) };
        match names_in(folder, "")?.iter().find(|name| is_adapter(name)) {
            Some(name) => Err(in_file(&folder.join(name), format!("it has no {ADAPTER_CONFIG}"))),
            None => Ok(None),
        }
    }
}

const LONE_ADAPTER: &str = "this adapter comes without its model; give the model that it was trained on \
                            to --model, and this folder to --adapter";
