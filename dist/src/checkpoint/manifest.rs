//! `manifest.json`, which says what a checkpoint holds and where each box of indices lies.

use std::collections::BTreeMap;
use std::io::Read;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;

use oarlock_core::{DType, Key, Result, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::{fault, open_file, refusal};
use super::values::Values;

pub(super) const NAME: &str = "manifest.json";
/// Each checksum of a piece covers this many bytes, so a reader can check just what it reads.
pub(super) const BLOCK_BYTES: usize = 1 << 20;

const FORMAT: &str = "oarlock-checkpoint";
const VERSION: u64 = 1;
const LARGEST_BYTES: u64 = 1 << 30;
const MOST_DIMENSIONS: usize = 64;
/// The length of [`seal`]'s text.
const SEAL_BYTES: usize = 20;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format: String,
    pub version: u64,
    pub step: u64,
    /// How many checkpoints its job kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<NonZeroUsize>,
    pub metadata: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Values>,
    pub files: BTreeMap<String, StoredFile>,
    pub tensors: BTreeMap<String, StoredTensor>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredFile {
    pub bytes: u64,
    /// All that comes before the first piece.
    pub header_bytes: u64,
    pub header_crc32: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredTensor {
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
}

/// A box of a tensor's indices, whose elements lie in row-major order in one file.
#[derive(Serialize, Deserialize)]
pub(super) struct Piece {
    pub start: Vec<usize>,
    pub shape: Vec<usize>,
    pub file: String,
    pub offset: u64,
    pub crc32: Vec<u32>,
}

/// What every version starts with.
#[derive(Deserialize)]
struct Heading {
    format: String,
    version: u64,
}

impl Manifest {
    /// A manifest of these tensors, with no files or pieces yet.
    pub fn of(leaves: &[(String, &Tensor)]) -> Manifest {
        let tensors = leaves.iter().map(|(path, leaf)| {
            let (dtype, shape) = (leaf.dtype(), leaf.shape().to_vec());
            (path.clone(), StoredTensor { dtype, shape, pieces: Vec::new() })
        });
        let (format, tensors) = (FORMAT.into(), tensors.collect());
        Manifest { format, version: VERSION, tensors, ..Manifest::default() }
    }

    /// Reads and checks the manifest of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Manifest> {
        let (path, mut text) = (folder.join(NAME), Vec::new());
        let file = open_file(&path).map_err(|cause| fault(&path, cause))?;
        let length = file.metadata().map_err(|cause| fault(&path, cause))?.len();
        if length > LARGEST_BYTES {
            return Err(fault(&path, format!("{length} bytes are too many for a manifest")));
        }
        file.take(length).read_to_end(&mut text).map_err(|cause| fault(&path, cause))?;
        Manifest::decode(&text, &path)
    }

    /// The file's contents, once it is certain that they can be read again.
    pub fn encode(&self, path: &Path) -> Result<Vec<u8>> {
        let mut object = serde_json::to_vec(self).map_err(|cause| refusal(path, cause))?;
        object.push(b'\n');
        let text = [seal(&object[1..]).as_bytes(), &object[1..]].concat();
        if text.len() as u64 > LARGEST_BYTES {
            return Err(refusal(path, format!("{} bytes are too many for a manifest", text.len())));
        }
        Manifest::decode(&text, path).map(|_| text)
    }

    fn decode(text: &[u8], path: &Path) -> Result<Manifest> {
        let damaged = |cause: String| fault(path, format!("the manifest is damaged: {cause}"));
        // The version comes before the checksum, since a later one may compute that differently.
        let Heading { format, version } =
            serde_json::from_slice(text).map_err(|cause| damaged(cause.to_string()))?;
        if format == FORMAT && version > VERSION {
            let message = format!(
                "the checkpoint has format version {version}, and this program reads up to \
                 {VERSION}: use a newer Oarlock"
            );
            return Err(refusal(path, message));
        }
        if (&*format, version) != (FORMAT, VERSION) {
            return Err(damaged("it names no known format".into()));
        }
        let sealed = text.split_at_checked(SEAL_BYTES);
        if sealed.is_none_or(|(start, rest)| start != seal(rest).as_bytes()) {
            return Err(damaged("its checksum is wrong".into()));
        }
        let manifest: Manifest =
            serde_json::from_slice(text).map_err(|cause| damaged(cause.to_string()))?;
        manifest.check().map_err(damaged)?;
        Ok(manifest)
    }

    /// After this, every element is stored once, every byte of every file is under a checksum, and
    /// no size overflows.
    fn check(&self) -> Result<(), String> {
        let mut spans: BTreeMap<&str, Vec<(u64, u64)>> = BTreeMap::new();
        for (path, tensor) in &self.tensors {
            tensor.check().map_err(|cause| format!("`{path}` {cause}"))?;
            for piece in &tensor.pieces {
                if !self.files.contains_key(&piece.file) {
                    return Err(format!("`{path}` lies in `{}`, which is not listed", piece.file));
                }
                let span = (piece.offset, piece.bytes(tensor.dtype) as u64);
                spans.entry(&piece.file).or_default().push(span);
            }
        }
        for (name, file) in &self.files {
            if Path::new(name).file_name() != Some(name.as_ref()) {
                return Err(format!("`{name}` is not a file in the checkpoint's directory"));
            }
            let mut spans = spans.remove(&**name).unwrap_or_default();
            spans.sort_unstable();
            let follow = |end: u64, &(offset, bytes): &(u64, u64)| {
                end.checked_add(bytes).filter(|_| offset == end)
            };
            if spans.iter().try_fold(file.header_bytes, follow) != Some(file.bytes) {
                return Err(format!("the pieces in `{name}` do not fill it"));
            }
        }
        Ok(())
    }
}

impl StoredTensor {
    fn check(&self) -> Result<(), &'static str> {
        let StoredTensor { dtype, shape, pieces } = self;
        let span = shape.iter().try_fold(dtype.size(), |all, &size| all.checked_mul(size.max(1)));
        if shape.len() > MOST_DIMENSIONS || span.is_none_or(|span| span > isize::MAX as usize) {
            return Err("is too large");
        }
        for piece in pieces {
            let fits = |dim: usize| {
                let (start, size) = (piece.start[dim], piece.shape[dim]);
                size > 0 && start.checked_add(size).is_some_and(|end| end <= shape[dim])
            };
            let ndim = shape.len();
            if [piece.start.len(), piece.shape.len()] != [ndim; 2] || !(0..ndim).all(fits) {
                return Err("has a piece outside it");
            }
            if piece.crc32.len() != piece.bytes(*dtype).div_ceil(BLOCK_BYTES) {
                return Err("has a piece with the wrong number of checksums");
            }
        }
        let whole = Vec::from_iter(shape.iter().map(|&size| 0..size));
        let covered = pieces.iter().map(|piece| weight(&piece.region())).sum::<u128>() % PRIME;
        let stored = pieces.iter().map(|piece| piece.bytes(*dtype) as u128).sum::<u128>();
        let bytes = shape.iter().product::<usize>() * dtype.size();
        match (covered, stored) == (weight(&whole), bytes as u128) {
            true => Ok(()),
            false => Err("has pieces that overlap or leave a gap"),
        }
    }
}

impl Piece {
    pub fn region(&self) -> Vec<Range<usize>> {
        self.start.iter().zip(&self.shape).map(|(&start, size)| start..start + size).collect()
    }

    pub fn bytes(&self, dtype: DType) -> usize {
        self.shape.iter().product::<usize>() * dtype.size()
    }
}

/// Whether `folder` has a manifest of ours, as far as its first bytes tell.
pub(super) fn is_in(folder: &Path) -> bool {
    let mut start = Vec::new();
    let _ = open_file(&folder.join(NAME)).and_then(|file| file.take(256).read_to_end(&mut start));
    String::from_utf8_lossy(&start).contains(FORMAT)
}

/// The start of the file, with the checksum of all that follows.
fn seal(rest: &[u8]) -> String {
    format!(r#"{{"crc32":"{:08x}","#, crc32fast::hash(rest))
}

const PRIME: u128 = (1 << 61) - 1;

/// The sum over a box of a pseudo-random weight for each index. Boxes that tile a tensor weigh as
/// much as it does, and others all but never do, so no pairs of boxes need comparing.
fn weight(region: &[Range<usize>]) -> u128 {
    region.iter().enumerate().fold(1, |product, (dim, range)| {
        let up_to = |index: usize| u128::from(Key::new(dim as u64).at(index as u64).bits()) % PRIME;
        product * (PRIME + up_to(range.end) - up_to(range.start)) % PRIME
    })
}

/// Dtypes have the names that safetensors gives them.
pub(super) mod dtype_name {
    use oarlock_core::DType;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn of(dtype: DType) -> String {
        dtype.name().to_ascii_uppercase()
    }

    pub fn serialize<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&of(*dtype))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
        let name = String::deserialize(deserializer)?;
        let known = DType::ALL.iter().copied().find(|&dtype| of(dtype) == name);
        known.ok_or_else(|| D::Error::custom(format!("the dtype `{name}` is unknown")))
    }
}
