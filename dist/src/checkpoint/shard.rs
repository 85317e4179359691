//! One rank's safetensors file: writing it, and reading checked bytes from it.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use oarlock_core::progress::Working;
use oarlock_core::{DType, Result};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::files::{fault, open_file};
use super::manifest::{BLOCK_BYTES, Piece, StoredFile, dtype_name};
use super::snapshot::HeldPiece;

const _: () = assert!(cfg!(target_endian = "little"), "elements are stored as they lie in memory");

/// A file that is on disk, and its pieces by their tensors' paths.
#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    pub name: String,
    pub file: StoredFile,
    pub pieces: Vec<(String, Piece)>,
}

/// Frees each piece once it is written.
pub(super) fn write(folder: &Path, name: String, mut held: Vec<HeldPiece>) -> io::Result<Written> {
    let _working = Working::start();
    // With the widest elements first, all are aligned.
    held.sort_by_key(|piece| Reverse(piece.dtype.size()));
    let header = header(&held)?;
    let mut out = BufWriter::new(File::create_new(folder.join(&name))?);
    out.write_all(&header)?;
    let (mut offset, mut pieces) = (header.len() as u64, Vec::new());
    for HeldPiece { path, region, elements, .. } in held {
        let (bytes, mut crc32) = (elements.as_bytes().map_err(io::Error::other)?, Vec::new());
        for block in bytes.chunks(BLOCK_BYTES) {
            crc32.push(crc32fast::hash(block));
            out.write_all(block)?;
        }
        let (start, shape) = region.iter().map(|range| (range.start, range.len())).unzip();
        pieces.push((path, Piece { start, shape, file: name.clone(), offset, crc32 }));
        offset += bytes.len() as u64;
    }
    out.into_inner()?.sync_all()?;
    let (header_bytes, header_crc32) = (header.len() as u64, crc32fast::hash(&header));
    Ok(Written { name, file: StoredFile { bytes: offset, header_bytes, header_crc32 }, pieces })
}

fn header(pieces: &[HeldPiece]) -> io::Result<Vec<u8>> {
    let (mut end, mut tensors) = (0, Vec::new());
    for piece in pieces {
        let (start, shape) = (end, Vec::from_iter(piece.region.iter().map(Range::len)));
        end += shape.iter().product::<usize>() * piece.dtype.size();
        let dtype = serde_json::from_value(dtype_name::of(piece.dtype).into())?;
        tensors.push((piece.path.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let mut json = serde_json::to_vec(&Metadata::new(None, tensors).map_err(io::Error::other)?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// Fails unless the file has the length and the header that the manifest gives.
pub(super) fn check(path: &Path, stored: &StoredFile) -> Result<()> {
    let file = open_file(path).map_err(|cause| fault(path, cause))?;
    let (length, due) = (file.metadata().map_err(|cause| fault(path, cause))?.len(), stored.bytes);
    if length != due {
        let state = if length < due { "truncated" } else { "altered" };
        return Err(fault(path, format!("the file is {state}: it has {length} bytes, not {due}")));
    }
    let (mut hasher, mut block) = (crc32fast::Hasher::new(), Vec::new());
    for start in (0..stored.header_bytes).step_by(BLOCK_BYTES) {
        block.resize((stored.header_bytes - start).min(BLOCK_BYTES as u64) as usize, 0);
        file.read_exact_at(&mut block, start).map_err(|cause| fault(path, cause))?;
        hasher.update(&block);
    }
    match hasher.finalize() == stored.header_crc32 {
        true => Ok(()),
        false => Err(fault(path, "the file is altered: its header has the wrong checksum")),
    }
}

/// Reads from one piece, a whole checked block at a time.
pub(super) struct PieceReader<'a> {
    path: PathBuf,
    file: File,
    tensor: &'a str,
    dtype: DType,
    piece: &'a Piece,
    block: Vec<u8>,
    block_index: Option<usize>,
}

impl<'a> PieceReader<'a> {
    pub fn open(folder: &Path, tensor: &'a str, dtype: DType, piece: &'a Piece) -> Result<Self> {
        let path = folder.join(&piece.file);
        let file = open_file(&path).map_err(|cause| fault(&path, cause))?;
        Ok(PieceReader { path, file, tensor, dtype, piece, block: Vec::new(), block_index: None })
    }

    /// Fills `out` with the piece's bytes from `start` on.
    pub fn read(&mut self, mut start: usize, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let available = &self.block(start / BLOCK_BYTES)?[start % BLOCK_BYTES..];
            let (now, later) = out.split_at_mut(available.len().min(out.len()));
            now.copy_from_slice(&available[..now.len()]);
            (start, out) = (start + now.len(), later);
        }
        Ok(())
    }

    fn block(&mut self, index: usize) -> Result<&[u8]> {
        if self.block_index != Some(index) {
            let PieceReader { path, tensor, piece, block, .. } = self;
            let start = index * BLOCK_BYTES;
            block.resize(BLOCK_BYTES.min(piece.bytes(self.dtype) - start), 0);
            (self.file.read_exact_at(block, piece.offset + start as u64))
                .map_err(|cause| fault(path, format!("`{tensor}` cannot be read: {cause}")))?;
            if crc32fast::hash(block) != piece.crc32[index] {
                let message = format!("the file is altered: `{tensor}` has the wrong checksum");
                return Err(fault(path, message));
            }
            self.block_index = Some(index);
        }
        Ok(&self.block)
    }
}
