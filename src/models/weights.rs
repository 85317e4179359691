use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::data::open_file;
use crate::errors::{in_file, invalid};
use crate::{Layout, Result, Shape, Tensor, bf16, f16};

/// Weights in safetensors files, of which each rank reads only its own shards.
#[derive(Debug)]
pub struct Weights(Vec<Part>);

#[derive(Debug)]
struct Part {
    path: PathBuf,
    file: File,
    tensors: Metadata,
    data_start: u64,
}

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
/// What Hugging Face puts before the paths of a model that has an output layer.
const BASE_PREFIXES: [&str; 2] = ["transformer.", "model."];

impl Weights {
    /// Reads the files' headers, and checks that the files are whole.
    pub fn open(paths: impl IntoIterator<Item = PathBuf>) -> Result<Weights> {
        let open =
            |path: PathBuf| Part::open(path.clone()).map_err(|message| in_file(&path, message));
        Ok(Weights(paths.into_iter().map(open).collect::<Result<_>>()?))
    }

    /// Reads a tensor as `f32`. `shape` may split the dimensions that it has in the file.
    pub(crate) fn load(&self, name: &str, shape: &Shape, layout: &Layout) -> Result<Tensor> {
        let Some((part, info)) = self.find(name) else {
            let message = format!("the weights have no tensor `{name}`");
            return Err(self
                .0
                .first()
                .map_or_else(|| invalid(&message), |it| in_file(&it.path, &message)));
        };
        let failed = |message: String| in_file(&part.path, format!("`{name}` {message}"));
        if !splits(shape, &info.shape) {
            return Err(failed(format!(
                "is {:?}, but the configuration needs {shape}",
                info.shape
            )));
        }
        layout.from_fn(shape, |region| part.read(info, shape, region).map_err(failed))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    fn find(&self, name: &str) -> Option<(&Part, &TensorInfo)> {
        let exact =
            |name: &str| self.0.iter().find_map(|part| Some((part, part.tensors.info(name)?)));
        exact(name).or_else(|| BASE_PREFIXES.iter().find_map(|it| exact(&format!("{it}{name}"))))
    }
}

impl Part {
    fn open(path: PathBuf) -> Result<Part, String> {
        let file = open_file(&path).map_err(|error| error.to_string())?;
        let length = file.metadata().map_err(|error| error.to_string())?.len();
        let truncated = |needed: u64| {
            format!("the file is truncated: it has {length} bytes, and needs {needed}")
        };
        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0).map_err(|_| truncated(8))?;
        let header_length = u64::from_le_bytes(prefix);
        if header_length > LARGEST_HEADER {
            let hint = if &prefix == b"version " { ", but a Git LFS pointer" } else { "" };
            return Err(format!("this is not a safetensors file{hint}"));
        }
        let (data_start, mut header) = (8 + header_length, vec![0; header_length as usize]);
        file.read_exact_at(&mut header, 8).map_err(|_| truncated(data_start))?;
        let tensors: Metadata = serde_json::from_slice(&header)
            .map_err(|error| format!("the header is damaged: {error}"))?;
        let needed = data_start.saturating_add(tensors.data_len() as u64);
        if length < needed {
            return Err(truncated(needed));
        }
        Ok(Part { path, file, tensors, data_start })
    }

    fn read(
        &self,
        info: &TensorInfo,
        shape: &Shape,
        region: &[Range<usize>],
    ) -> Result<Vec<f32>, String> {
        let runs = (self.data_start + info.data_offsets.0 as u64, shape.runs(region));
        let count = region.iter().map(Range::len).product();
        match info.dtype {
            Dtype::F64 => self.decode(runs, count, |bytes| f64::from_le_bytes(bytes) as f32),
            Dtype::F32 => self.decode(runs, count, f32::from_le_bytes),
            Dtype::F16 => self.decode(runs, count, |bytes| f16::from_le_bytes(bytes).into()),
            Dtype::BF16 => self.decode(runs, count, |bytes| bf16::from_le_bytes(bytes).into()),
            other => Err(format!("has the dtype {other}, which is not a plain float")),
        }
    }

    /// Reads through a small buffer: mapping the file would count it toward resident memory.
    fn decode<const SIZE: usize>(
        &self,
        (start, runs): (u64, impl Iterator<Item = Range<usize>>),
        count: usize,
        convert: impl Fn([u8; SIZE]) -> f32,
    ) -> Result<Vec<f32>, String> {
        const CHUNK: usize = 1 << 16;
        let mut values = Vec::new();
        values.try_reserve_exact(count).map_err(|_| "does not fit in memory")?;
        let mut buffer = vec![[0; SIZE]; CHUNK.min(count)];
        for run in runs {
            for first in run.clone().step_by(CHUNK) {
                let chunk = &mut buffer[..CHUNK.min(run.end - first)];
                (self.file.read_exact_at(chunk.as_flattened_mut(), start + (first * SIZE) as u64))
                    .map_err(|error| format!("cannot be read: {error}"))?;
                values.extend(chunk.iter().map(|&bytes| convert(bytes)));
            }
        }
        Ok(values)
    }
}

/// Whether `fine` is `coarse` with some dimensions split into several.
fn splits(fine: &[usize], coarse: &[usize]) -> bool {
    let products = |shape: &[usize]| -> Vec<usize> {
        (0..=shape.len()).map(|end| Shape::from(&shape[..end]).numel()).collect()
    };
    let (fine, coarse) = (products(fine), products(coarse));
    fine.last() == coarse.last() && coarse.iter().all(|boundary| fine.contains(boundary))
}
