//! The checks of a collective's arguments, and the arrays for its results, on any device.

use std::ops::Range;

use oarlock_core::spmd::Combine;
use oarlock_core::{Result, ensure};
use oarlock_kernels::{Array, DType, Device};

use super::Kind;
use super::call::PerPeer;

/// The arguments of calls in one group, whose arrays must lie on `device`.
pub(crate) struct Arguments<'a> {
    pub rank: usize,
    pub size: usize,
    pub device: &'a Device,
}

/// The sends and receives of an exchange or an all-to-all.
#[derive(Clone, Copy)]
pub(crate) struct Messages<'a> {
    pub kind: Kind,
    pub dtype: DType,
    pub sends: &'a [(usize, Array)],
    pub receives: &'a [(usize, usize)],
}

/// The byte range of each rank's piece, when the pieces lie one after another.
type Ranges = PerPeer<Range<usize>>;

impl Arguments<'_> {
    pub(crate) fn broadcast(&self, data: &Array, root: usize) -> Result<()> {
        let ranks = self.size;
        ensure!(root < ranks, "cannot broadcast from rank {root} of {ranks}");
        self.sendable(data, data.dtype())
    }

    pub(crate) fn reduce(&self, data: &Array, combine: Combine) -> Result<()> {
        ensure!(
            data.dtype() != DType::Bool || combine != Combine::Sum,
            "cannot sum bool over ranks"
        );
        self.sendable(data, data.dtype())
    }

    pub(crate) fn reduce_scatter(&self, data: &Array, counts: &[usize]) -> Result<Ranges> {
        self.reduce(data, Combine::Sum)?;
        let ranges = self.ranges(counts, data.dtype())?;
        ensure!(counts.iter().sum::<usize>() == data.len(), "cannot cut {data:?} into {counts:?}");
        Ok(ranges)
    }

    pub(crate) fn all_gather(&self, piece: &Array, counts: &[usize]) -> Result<Ranges> {
        self.sendable(piece, piece.dtype())?;
        let (me, ranges) = (self.rank, self.ranges(counts, piece.dtype())?);
        ensure!(counts[me] == piece.len(), "{piece:?} is not piece {me} of {counts:?}");
        Ok(ranges)
    }

    /// Has `exchange` carry out an all-to-all, as one send and one receive with each peer.
    pub(crate) fn all_to_all(
        &self,
        pieces: &[Array],
        counts: &[usize],
        exchange: impl FnOnce(Messages) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        let (me, ranks) = (self.rank, self.size);
        ensure!(
            pieces.len() == ranks && counts.len() == ranks && pieces[me].len() == counts[me],
            "{pieces:?} and the counts {counts:?} do not fit rank {me} of {ranks}"
        );
        let peers = || (me + 1..ranks).chain(0..me);
        let sends = &PerPeer::from_iter(peers().map(|to| (to, pieces[to].clone())));
        let receives = &PerPeer::from_iter(peers().map(|from| (from, counts[from])));
        let dtype = pieces[me].dtype();
        let mut results = exchange(Messages { kind: Kind::AllToAll, dtype, sends, receives })?;
        // The peers start after this rank.
        results.insert(0, pieces[me].clone());
        results.rotate_right(me);
        Ok(results)
    }

    /// Returns an array for each receive.
    pub(crate) fn exchange(&self, messages: Messages) -> Result<Vec<Array>> {
        let Messages { dtype, sends, receives, .. } = messages;
        let (me, ranks) = (self.rank, self.size);
        for &peer in sends.iter().map(|(to, _)| to).chain(receives.iter().map(|(from, _)| from)) {
            ensure!(peer < ranks && peer != me, "rank {me} of {ranks} has no peer {peer}");
        }
        sends.iter().try_for_each(|(_, array)| self.sendable(array, dtype))?;
        receives.iter().map(|&(_, elements)| self.vector(dtype, elements)).collect()
    }

    pub(crate) fn vector(&self, dtype: DType, elements: usize) -> Result<Array> {
        Ok(Array::scratch(self.device, dtype, &[elements])?)
    }

    fn sendable(&self, array: &Array, dtype: DType) -> Result<()> {
        ensure!(array.dtype() == dtype, "cannot send {array:?} as {dtype}");
        ensure!(array.device() == self.device, "cannot send {array:?} from {}", self.device);
        ensure!(array.is_contiguous(), "{array:?} is not contiguous");
        Ok(())
    }

    fn ranges(&self, counts: &[usize], dtype: DType) -> Result<Ranges> {
        let ranks = self.size;
        ensure!(counts.len() == ranks, "the counts {counts:?} do not fit {ranks} ranks");
        let mut ranges = PerPeer::new();
        let mut start = 0_usize;
        for count in counts {
            let end = start.saturating_add(count.saturating_mul(dtype.size()));
            ensure!(isize::try_from(end).is_ok(), "the counts {counts:?} overflow");
            ranges.push(std::mem::replace(&mut start, end)..end);
        }
        Ok(ranges)
    }
}
