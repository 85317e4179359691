//! The ranks of a job that is only a dry run. Nothing moves, and the device notes what would.

use std::collections::BTreeMap;
use std::sync::Arc;

use oarlock_kernels::{Array, DType, Device, Event};

use super::collectives::{from_others, sum_traffic};
use super::{Combine, Communicator, Site};
use crate::{Result, World};

/// Unless it is told otherwise, a dry run gives the busiest rank's experts so many times an even
/// share of the tokens.
pub const IMBALANCE: f64 = 1.25;

impl World {
    /// One of `size` ranks on the meta device, where tensors have types and placements but no
    /// memory or values. It needs no other rank, so it shows what any layout would move, at any
    /// scale. It plays its part in every stage of a pipeline.
    pub fn meta(rank: usize, size: usize) -> World {
        meta_world(rank, size, false, false, IMBALANCE)
    }
}

/// [`World::meta`], for CPUs or GPUs, for a back end on which transfers may overlap with kernels, and
/// for any [`IMBALANCE`].
pub fn meta_world(
    rank: usize,
    size: usize,
    is_host: bool,
    overlaps: bool,
    imbalance: f64,
) -> World {
    let device = Device::meta_for(is_host);
    let ranks = Meta { device: device.clone(), rank, size, reach: size, overlaps };
    World::assuming(device, Arc::new(ranks), imbalance)
}

struct Meta {
    device: Device,
    rank: usize,
    size: usize,
    /// From the lowest rank of the job in this group to the highest.
    reach: usize,
    overlaps: bool,
}

impl Meta {
    fn note(&self, bytes: usize) {
        self.note_among(self.size, self.reach, bytes);
    }

    fn note_among(&self, ranks: usize, reach: usize, bytes: usize) {
        self.device.note(Event::Transfer { bytes: bytes as f64, ranks, reach });
    }

    /// Notes bytes that pass straight between this rank and others, each at some distance in the job.
    /// There is a transfer for each doubling of the distance, so that each can take its own link.
    fn note_direct(&self, parts: impl Iterator<Item = (usize, usize)>) {
        let mut rings = BTreeMap::new();
        for (distance, bytes) in parts {
            let (farthest, total) = rings.entry(distance.max(1).ilog2()).or_insert((0, 0));
            (*farthest, *total) = (distance.max(*farthest), *total + bytes);
        }
        for (farthest, bytes) in rings.into_values() {
            self.note_among(2, farthest + 1, bytes);
        }
    }

    fn vectors(&self, dtype: DType, counts: impl Iterator<Item = usize>) -> Result<Vec<Array>> {
        counts.map(|count| Ok(Array::scratch(&self.device, dtype, &[count])?)).collect()
    }
}

impl Communicator for Meta {
    fn backend(&self) -> &'static str {
        "none"
    }

    fn overlaps(&self) -> bool {
        self.overlaps
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn split(&self, members: &[usize], _: Site) -> Result<Arc<dyn Communicator>> {
        let rank = members.iter().position(|&member| member == self.rank).unwrap_or_default();
        let reach = members[members.len() - 1].abs_diff(members[0]) + 1;
        Ok(Arc::new(Meta {
            device: self.device.clone(),
            rank,
            size: members.len(),
            reach,
            ..*self
        }))
    }

    fn barrier(&self, _: Site) -> Result<()> {
        self.note(0);
        Ok(())
    }

    fn any(&self, flag: bool, _: Site) -> Result<bool> {
        Ok(flag)
    }

    fn broadcast(&self, data: Array, _: usize, _: Site) -> Result<Array> {
        self.note(data.bytes());
        Ok(data)
    }

    fn all_reduce(&self, data: Array, _: Combine, _: Site) -> Result<Array> {
        self.note(sum_traffic(self, &data, None).1);
        Ok(data.into_writable()?)
    }

    fn reduce_scatter(&self, data: &Array, counts: &[usize], _: Site) -> Result<Array> {
        self.note(sum_traffic(self, data, Some(counts)).1);
        Ok(Array::scratch(&self.device, data.dtype(), &[counts[self.rank]])?)
    }

    fn all_gather(&self, piece: &Array, counts: &[usize], _: Site) -> Result<Array> {
        self.note(from_others(self, counts, piece.dtype()));
        Ok(Array::scratch(&self.device, piece.dtype(), &[counts.iter().sum()])?)
    }

    fn all_to_all(&self, pieces: &[Array], counts: &[usize], _: Site) -> Result<Vec<Array>> {
        let (stride, size) = ((self.reach - 1) / (self.size - 1).max(1), pieces[0].dtype().size());
        let others = counts.iter().enumerate().filter(|(peer, _)| *peer != self.rank);
        self.note_direct(others.map(|(peer, it)| (peer.abs_diff(self.rank) * stride, it * size)));
        self.vectors(pieces[0].dtype(), counts.iter().copied())
    }

    fn exchange(
        &self,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        _: Site,
    ) -> Result<Vec<Array>> {
        let distance = |peer: usize| peer.abs_diff(self.rank);
        let sent = Vec::from_iter(sends.iter().map(|(peer, it)| (distance(*peer), it.bytes())));
        let received =
            Vec::from_iter(receives.iter().map(|&(peer, it)| (distance(peer), it * dtype.size())));
        // The two directions pass at once, so only the busier one counts.
        let load = |parts: &Vec<(usize, usize)>| {
            (parts.iter().map(|it| it.1).sum::<usize>(), parts.iter().map(|it| it.0).max())
        };
        self.note_direct(std::cmp::max_by_key(sent, received, load).into_iter());
        self.vectors(dtype, receives.iter().map(|&(_, count)| count))
    }
}
