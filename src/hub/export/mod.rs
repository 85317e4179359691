//! Writing a Hugging Face folder.

mod folder;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use oarlock_core::progress::Working;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value, json};

use super::fields::read_json;
use super::file_names::{CONFIG, GENERATION_CONFIG, WEIGHTS, is_adapter};
use super::files::ModelFiles;
use super::weights::Names;
use crate::errors::{in_file, invalid};
use crate::files::{LARGEST_SETTINGS, LARGEST_TABLE, read_bytes};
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
    pub(crate) config: Map<String, Value>,
    /// The contents of the files that go along, by name.
    auxiliary: BTreeMap<String, Vec<u8>>,
}

/// The two names under which `config.json` tells `transformers` in which dtype to load.
const DTYPE_FIELDS: [&str; 2] = ["dtype", "torch_dtype"];
/// Fields in which an export may differ from its source, and so from another of the same model.
const ADJUSTED: [&str; 5] =
    [DTYPE_FIELDS[0], DTYPE_FIELDS[1], "tie_word_embeddings", "architectures", "eos_token_id"];

impl Export {
    /// Checks the folder, and reads all that goes along with the weights.
    pub(crate) fn open(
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
            Export { folder, dtype, config: source.config_fields()?, auxiliary: BTreeMap::new() };
        if world.rank() != 0 {
            return Ok(export);
        }

        export.folder.create()?;
        for (name, path) in source.auxiliary_files()? {
            export.auxiliary.insert(name, read_bytes(&path, LARGEST_TABLE)?);
        }
        export.check_folder(source)?;
        export.config.extend(DTYPE_FIELDS.map(|name| (name.to_owned(), dtype_name.into())));
        Ok(export)
    }

    /// Sets `eos_token_id` in the file from which `transformers` takes it.
    pub(crate) fn set_end_of_text(&mut self, source: &ModelFiles, id: u32) -> Result<()> {
        let mut generation = source.generation_config(|fields| Ok(fields.0.clone()))?;
        generation.as_mut().unwrap_or(&mut self.config).insert("eos_token_id".into(), id.into());
        let contents = generation.map(|fields| format!("{:#}", json!(fields)).into());
        self.auxiliary.extend(contents.map(|it| (GENERATION_CONFIG.into(), it)));
        Ok(())
    }

    /// Writes a model under its family's names, with `config` as its `config.json`.
    pub(crate) fn save(
        &self,
        model: &impl Tree,
        names: &Names,
        config: &Map<String, Value>,
    ) -> Result<()> {
        let _working = Working::start();
        let leaves = model.leaves();
        if leaves.iter().any(|(_, leaf)| leaf.mesh().world().rank() != 0) {
            return leaves.iter().try_for_each(|(_, leaf)| gather(leaf).map(drop));
        }
        let mut staging = self.folder.stage()?;
        staging.write(CONFIG, |file| Ok(serde_json::to_writer_pretty(file, config)?))?;
        for (name, contents) in &self.auxiliary {
            staging.write(name, |file| file.write_all(contents))?;
        }
        staging.write(WEIGHTS, |file| {
            file.write_all(&self.header(&leaves, names)?)?;
            leaves.iter().try_for_each(|(path, leaf)| self.write_tensor(path, leaf, file))
        })?;
        staging.publish()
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
        let unadjusted = |mut config: Map<String, Value>| {
            config.retain(|name, _| !ADJUSTED.contains(&name.as_str()));
            config
        };
        let Some(config) = self.folder.config() else {
            return match present.iter().find(|&name| !self.auxiliary.contains_key(name)) {
                Some(name) => refuse(&format!("this folder holds another model's {name}")),
                None => Ok(()),
            };
        };
        match read_json(&config, LARGEST_SETTINGS).map(unadjusted) {
            Ok(earlier) if earlier == unadjusted(self.config.clone()) => Ok(()),
            _ => refuse("this folder holds another model"),
        }
    }

    fn header(&self, leaves: &[(String, &Tensor)], names: &Names) -> io::Result<Vec<u8>> {
        let mut end = 0;
        let entry = |(path, leaf): &(String, &Tensor)| {
            let ((name, shape), start) = (names.stored(path, leaf.shape())?, end);
            end += leaf.shape().numel() * self.dtype.bitsize() / 8;
            Ok((name, TensorInfo { dtype: self.dtype, shape, data_offsets: (start, end) }))
        };
        let tensors = leaves.iter().map(entry).collect::<Result<_>>().map_err(io::Error::other)?;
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
