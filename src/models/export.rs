//! Writing a Hugging Face folder.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value};

use super::files::{CONFIG, WEIGHTS};
use super::{LanguageModel, ModelFiles};
use crate::data::open_file;
use crate::errors::{in_file, invalid};
use crate::{DType, Error, Result, Tensor, Tree, World, bf16, f16};

/// A folder to which a trained model will go, in the form that `transformers` loads.
///
/// Make it before training, so that what would go wrong shows then. Every rank makes the same
/// calls, and rank 0 writes.
#[derive(Debug)]
pub struct Export {
    folder: PathBuf,
    dtype: Dtype,
    config: Map<String, Value>,
    /// The files that go along unchanged, by name.
    companions: Vec<(&'static str, PathBuf)>,
}

const COMPANIONS: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
];
/// The two names under which `config.json` tells `transformers` in which dtype to load.
const DTYPE_FIELDS: [&str; 2] = ["dtype", "torch_dtype"];

impl Export {
    /// For a model that started from `source`, whose configuration and tokenizer go with it.
    /// `dtype` is that of the saved weights: `f32`, `bf16` or `f16`.
    ///
    /// The folder may hold an earlier export of the same model, but no other, and not `source`.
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
        let with_dtype = |files: &ModelFiles| {
            let mut config = files.config_fields()?;
            config.extend(DTYPE_FIELDS.map(|name| (name.to_owned(), dtype_name.into())));
            Ok::<_, Error>(config)
        };
        let folder = folder.as_ref();
        let mut export = Export {
            folder: folder.into(),
            dtype,
            config: with_dtype(source)?,
            companions: Vec::new(),
        };
        if world.rank() != 0 {
            return Ok(export);
        }

        fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .map_err(|error| cannot_write(folder, error))?;
        let original = source.require(CONFIG)?;
        if original.parent().and_then(|it| it.canonicalize().ok()) == folder.canonicalize().ok() {
            return Err(in_file(
                folder,
                "this is the model that training starts from; export elsewhere",
            ));
        }
        let is_used = folder.join(CONFIG).exists() || folder.join(WEIGHTS).exists();
        if is_used && with_dtype(&ModelFiles::open(folder)?).ok().as_ref() != Some(&export.config) {
            return Err(in_file(folder, "this folder holds another model; export elsewhere"));
        }
        for name in COMPANIONS {
            export.companions.extend(source.find_if_at_hand(name)?.map(|path| (name, path)));
        }
        Ok(export)
    }

    /// Writes the model from whatever layout it has, gathering one tensor at a time.
    /// Each file gets its name only once it is whole.
    pub fn write(&self, model: &LanguageModel) -> Result<()> {
        let leaves = model.leaves();
        if leaves.iter().any(|(_, leaf)| leaf.mesh().world().rank() != 0) {
            return leaves.iter().try_for_each(|(_, leaf)| gather(leaf).map(drop));
        }
        // First, so that the folder never holds weights that do not say what they are.
        self.replace(CONFIG, |file| Ok(serde_json::to_writer_pretty(file, &self.config)?))?;
        for (name, source) in &self.companions {
            let mut source = open_file(source).map_err(|error| in_file(source, error))?;
            self.replace(name, |file| io::copy(&mut source, file).map(drop))?;
        }
        self.replace(WEIGHTS, |file| {
            file.write_all(&self.header(model)?)?;
            leaves.iter().try_for_each(|(path, leaf)| self.write_tensor(path, leaf, file))
        })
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

    fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<()> {
        let (path, partial) = (self.folder.join(name), self.folder.join(".export.incomplete"));
        let attempt = || {
            let mut file = BufWriter::new(File::create(&partial)?);
            write(&mut file)?;
            file.into_inner()?.sync_all()?;
            fs::rename(&partial, &path)
        };
        attempt().map_err(|error| {
            let _ = fs::remove_file(&partial);
            cannot_write(&path, error)
        })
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

fn cannot_write(path: &Path, error: io::Error) -> Error {
    in_file(path, format!("the export cannot be written: {error}"))
}
