//! Every transfer of tensor data goes through here, to be admitted, counted and traced.

use oarlock_kernels::{Array, DType};

use super::{Combine, Communicator, Site};
use crate::{Mesh, Result};

impl Mesh {
    /// Folds the arrays of the ranks along `axis`, and gives each the result.
    pub(crate) fn all_reduce(&self, axis: usize, array: Array, combine: Combine) -> Result<Array> {
        let Some(line) = self.line(axis) else { return Ok(array) };
        let (shape, flat) = (array.shape().to_vec(), array.flatten()?);
        // Let go of the buffer, so that the fold can happen in place.
        drop(array);
        let bytes = 2 * share_of_others(flat.bytes(), line.size());
        let total =
            self.transfer("all_reduce", bytes, |site| line.all_reduce(flat, combine, site))?;
        Ok(total.reshape(&shape)?)
    }

    /// Sums the ranks' vectors, and returns this rank's piece of `counts`.
    pub(crate) fn reduce_scatter(
        &self,
        line: &dyn Communicator,
        flat: &Array,
        counts: &[usize],
    ) -> Result<Array> {
        let bytes = counts[line.rank()] * flat.dtype().size() * (line.size() - 1);
        self.transfer("reduce_scatter", bytes, |site| line.reduce_scatter(flat, counts, site))
    }

    /// Returns the elements of the ranks' pieces as one vector.
    pub(crate) fn all_gather(
        &self,
        line: &dyn Communicator,
        piece: &Array,
        counts: &[usize],
    ) -> Result<Array> {
        let (flat, bytes) = (piece.flatten()?, from_others(line, counts, piece.dtype()));
        self.transfer("all_gather", bytes, |site| line.all_gather(&flat, counts, site))
    }

    /// Sends each rank its piece, and returns a vector from each.
    pub(crate) fn all_to_all(
        &self,
        line: &dyn Communicator,
        pieces: &[Array],
        counts: &[usize],
    ) -> Result<Vec<Array>> {
        let bytes = from_others(line, counts, pieces[0].dtype());
        let flat = pieces.iter().map(Array::flatten).collect::<Result<Vec<_>, _>>()?;
        self.transfer("all_to_all", bytes, |site| line.all_to_all(&flat, counts, site))
    }

    /// Sends and receives vectors between any ranks of the mesh. A rank that does neither may ask
    /// `elsewhere` whether any other does.
    pub(crate) fn exchange(
        &self,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        elsewhere: impl FnOnce() -> bool,
    ) -> Result<Vec<Array>> {
        if sends.is_empty() && receives.is_empty() {
            if self.world().is_watched() && elsewhere() {
                self.world().admit("exchange", 0)?;
            }
            return Ok(Vec::new());
        }
        let bytes = receives.iter().map(|(_, count)| count * dtype.size()).sum();
        let everyone = self.world().communicator();
        self.transfer("exchange", bytes, |site| everyone.exchange(dtype, sends, receives, site))
    }

    /// Stacks the equally shaped summaries of the ranks along `axes` on a new first dimension,
    /// the last of `axes` varying fastest.
    pub(crate) fn stack_summaries(&self, axes: &[usize], summary: &Array) -> Result<Array> {
        let (mut all, mut count) = (summary.clone(), 1);
        for line in axes.iter().rev().filter_map(|&axis| self.line(axis)) {
            all = self.all_gather(line, &all, &vec![all.len(); line.size()])?;
            count *= line.size();
        }
        Ok(all.reshape(&[&[count], summary.shape()].concat())?)
    }

    fn transfer<T>(
        &self,
        kind: &'static str,
        bytes: usize,
        run: impl FnOnce(Site) -> Result<T>,
    ) -> Result<T> {
        let (world, site) = (self.world(), self.world().site());
        world.admit(kind, bytes)?;
        let _span = tracing::trace_span!("transfer", name = kind, bytes, line = %site).entered();
        world.count_received(bytes);
        run(site)
    }
}

/// The part of `bytes` that is not one of `ranks` equal shares.
pub(crate) fn share_of_others(bytes: usize, ranks: usize) -> usize {
    bytes - bytes / ranks
}

fn from_others(line: &dyn Communicator, counts: &[usize], dtype: DType) -> usize {
    (counts.iter().sum::<usize>() - counts[line.rank()]) * dtype.size()
}
