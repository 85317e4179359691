//! Which rank stores which box of each tensor, and holding those values while they are written.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use oarlock_core::Placement::{Partial, Replicate};
use oarlock_core::{DType, Element, Error, ErrorKind, Result, Tensor};
use oarlock_kernels::{Array, with_element};

use super::ranks::Ranks;

/// A box of one tensor, as it was when the snapshot was taken.
pub(super) struct HeldPiece {
    pub path: String,
    pub dtype: DType,
    pub region: Vec<Range<usize>>,
    pub elements: Box<dyn Elements>,
}

/// Row-major elements in the host's memory.
pub(super) trait Elements: Send {
    fn as_bytes(&self) -> Result<&[u8]>;
}

impl Elements for Array {
    fn as_bytes(&self) -> Result<&[u8]> {
        Ok(self.host_bytes()?)
    }
}

impl<T: Element> Elements for Vec<T> {
    fn as_bytes(&self) -> Result<&[u8]> {
        Ok(bytemuck::cast_slice(self))
    }
}

/// Stands for the position of a box that has no elements.
const EMPTY: i64 = -1;

/// The pieces that this rank is to write.
pub(super) fn take(
    ranks: Ranks,
    step: u64,
    leaves: &[(String, &Tensor)],
) -> Result<Vec<HeldPiece>> {
    let mut pieces = Ok(Vec::new());
    for ((path, leaf), writes) in leaves.iter().zip(assign(ranks, step, leaves)?) {
        // A rank that has failed still takes part in the sums.
        let leaf = summed(leaf)?;
        if writes {
            pieces = pieces.and_then(|mut pieces| {
                let (dtype, region, elements) = (leaf.dtype(), leaf.local_region(), hold(&leaf)?);
                pieces.push(HeldPiece { path: path.clone(), dtype, region, elements });
                Ok(pieces)
            });
        }
    }
    ranks.agree(pieces)
}

/// For each leaf, whether this rank writes its box. Of the ranks that hold the same box, that is
/// the one with the least to write so far. Meshes play no part.
fn assign(ranks: Ranks, step: u64, leaves: &[(String, &Tensor)]) -> Result<Vec<bool>> {
    let types = leaves.iter().map(|(path, leaf)| (path, leaf.dtype(), leaf.shape().to_vec()));
    let outline = crc32fast::hash(format!("{step} {:?}", Vec::from_iter(types)).as_bytes());
    let boxes = leaves.iter().flat_map(|(_, leaf)| position_and_bytes(leaf));
    let all = ranks.gather(&Vec::from_iter([outline.into()].into_iter().chain(boxes)))?;
    let differs = |words: &Vec<i64>| (words[0], words.len()) != (all[0][0], all[0].len());
    if let Some(rank) = all.iter().position(differs) {
        return Err(invalid(format!("ranks 0 and {rank} differ in the step or the tensors")));
    }
    check_paths(leaves)?;

    let (mut loads, own) = (vec![0; all.len()], ranks.world.rank());
    let mut writes = vec![false; leaves.len()];
    for (index, writes) in writes.iter_mut().enumerate() {
        let mut writers = BTreeMap::new();
        for (rank, words) in all.iter().enumerate() {
            let writer = writers.entry(words[1 + 2 * index]).or_insert(rank);
            if loads[rank] < loads[*writer] {
                *writer = rank;
            }
        }
        writers.remove(&EMPTY);
        for writer in writers.into_values() {
            loads[writer] += all[writer][2 + 2 * index];
            *writes |= writer == own;
        }
    }
    Ok(writes)
}

/// Where this rank's box starts among all the elements, and its size.
fn position_and_bytes(leaf: &Tensor) -> [i64; 2] {
    let region = leaf.local_region();
    let first = leaf.shape().runs(&region).next().filter(|_| leaf.mesh().has_this_rank());
    let position = first.map_or(EMPTY, |run| run.start as i64);
    [position, (region.iter().map(Range::len).product::<usize>() * leaf.dtype().size()) as i64]
}

fn check_paths(leaves: &[(String, &Tensor)]) -> Result<()> {
    // Safetensors keeps this name for itself.
    let mut taken = BTreeSet::from(["__metadata__"]);
    match leaves.iter().find(|(path, _)| !taken.insert(path)) {
        Some((path, _)) => Err(invalid(format!("the path `{path}` is taken: rename that tensor"))),
        None => Ok(()),
    }
}

/// A partial tensor is stored as its total, which any layout can load.
fn summed(leaf: &Tensor) -> Result<Tensor> {
    if !leaf.placements().contains(&Partial) {
        return Ok(leaf.clone());
    }
    let placements = leaf.placements().iter().map(|&it| if it == Partial { Replicate } else { it });
    leaf.detach().reshard(Vec::from_iter(placements))
}

/// Only the sole owner of an array writes to it, so on the host a second handle is a snapshot.
/// On a GPU that would have the next update allocate a copy, so the elements come to the host now.
fn hold(leaf: &Tensor) -> Result<Box<dyn Elements>> {
    let array = leaf.local_array()?;
    Ok(match array.device().is_host() {
        true => Box::new(array.contiguous()?),
        false => with_element!(array.dtype(), T => Box::new(array.to_vec::<T>()?)),
    })
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, format!("save: {message}"))
}
