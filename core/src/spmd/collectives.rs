//! Every transfer of tensor data goes through here, to be admitted, counted and traced.

use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;

use oarlock_kernels::{Array, DType, lock};

use super::subject::Subject;
use super::{Collective, Combine, Communicator, Site};
use crate::{Error, ErrorKind, Mesh, Result, World};

/// The results of collectives, which another thread may still be working on.
pub(crate) enum Arriving {
    Here(Vec<Array>),
    Later(Receiver<Result<Vec<Array>>>),
}

impl Arriving {
    pub fn wait(self) -> Result<Vec<Array>> {
        let lost = |_| Error::new(ErrorKind::Transport, "the thread of a collective has died");
        match self {
            Arriving::Here(arrays) => Ok(arrays),
            Arriving::Later(result) => result.recv().map_err(lost)?,
        }
    }
}

impl World {
    /// Comes before any communication, so that collectives keep their order.
    pub(crate) fn finish_background(&self) {
        // Its result, or the lack of one, goes to whoever waits for it.
        let _ = lock(&self.state().background).take().map(|thread| thread.join());
    }
}

impl Mesh {
    /// Folds the arrays of the ranks along `axis`, and gives each the result.
    pub(crate) fn all_reduce(&self, axis: usize, array: Array, combine: Combine) -> Result<Array> {
        let Some(line) = self.line(axis) else { return Ok(array) };
        let (shape, flat) = (array.shape().to_vec(), array.flatten()?);
        // Let go of the buffer, so that the fold can happen in place.
        drop(array);
        let (kind, bytes) = sum_traffic(line, &flat, None);
        let total =
            self.transfer(line, kind, bytes, |site| line.all_reduce(flat, combine, site))?;
        Ok(total.reshape(&shape)?)
    }

    /// Makes one collective along an axis of several ranks, and waits for it.
    pub(crate) fn collective(&self, axis: usize, collective: Collective) -> Result<Array> {
        let line = &**self.shared_line(axis);
        let (kind, bytes) = traffic(line, &collective);
        self.transfer(line, kind, bytes, |site| collective.make(line, site))
    }

    /// Starts collectives of one kind along `axis`. If they `overlap` with kernels, and the back end
    /// has no stream of its own, they may get a thread, which first waits for the one before it.
    pub(crate) fn start(
        &self,
        axis: usize,
        all: Vec<Collective>,
        overlap: bool,
    ) -> Result<Arriving> {
        let line = self.shared_line(axis).clone();
        let kind = traffic(&*line, &all[0]).0;
        let bytes = all.iter().map(|it| traffic(&*line, it).1).sum();
        if !(overlap && line.gains_from_thread()) {
            return self.transfer(&*line, kind, bytes, |site| {
                line.coalesced(all, site).map(Arriving::Here)
            });
        }
        let world = self.world();
        world.admit(kind, bytes)?;
        let (site, digest) = (world.site(), world.subject().digest());
        let earlier = lock(&world.state().background).take();
        let (sender, receiver) = channel();
        let span = tracing::trace_span!("transfer", name = kind, bytes, line = %site);
        let work = move || {
            let _ = earlier.map(JoinHandle::join);
            line.set_subject(digest);
            drop(sender.send(span.in_scope(|| line.coalesced(all, site))));
        };
        let failed =
            |cause| Error::new(ErrorKind::Transport, format!("cannot start a thread: {cause}"));
        let thread = std::thread::Builder::new().spawn(work).map_err(failed)?;
        *lock(&world.state().background) = Some(thread);
        Ok(Arriving::Later(receiver))
    }

    /// Sends each rank along an axis of several its piece, and returns a vector from each.
    pub(crate) fn all_to_all(
        &self,
        axis: usize,
        pieces: &[Array],
        counts: &[usize],
    ) -> Result<Vec<Array>> {
        let line = &**self.shared_line(axis);
        let bytes = from_others(line, counts, pieces[0].dtype());
        let flat = pieces.iter().map(Array::flatten).collect::<Result<Vec<_>, _>>()?;
        self.transfer(line, "all_to_all", bytes, |site| line.all_to_all(&flat, counts, site))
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
        let (world, everyone) = (self.world(), &**self.world().communicator());
        let sends = Vec::from_iter(
            sends.iter().map(|(rank, flat)| (self.rank_in_job(*rank), flat.clone())),
        );
        let receives =
            Vec::from_iter(receives.iter().map(|&(rank, count)| (self.rank_in_job(rank), count)));
        // A back end does not compare the lines of a send and its receive.
        let line = world.current_call().map(|call| call.site);
        let _subject = world.concern(|it| line.into_iter().fold(it, Subject::and_line));
        self.transfer(everyone, "exchange", bytes, |site| {
            everyone.exchange(dtype, &sends, &receives, site)
        })
    }

    /// Gives the ranks along `axis` the array of the one at `root`.
    pub(crate) fn broadcast(&self, axis: usize, array: Array, root: usize) -> Result<Array> {
        let Some(line) = self.line(axis) else { return Ok(array) };
        // A dry run plays the receivers too.
        let receives = line.rank() != root || self.world().device().is_meta();
        let (flat, bytes) = (array.flatten()?, if receives { array.bytes() } else { 0 });
        Ok(self
            .transfer(line, "broadcast", bytes, |site| line.broadcast(flat, root, site))?
            .reshape(array.shape())?)
    }

    /// Stacks the equally shaped summaries of the ranks along `axes` on a new first dimension,
    /// the last of `axes` varying fastest.
    pub(crate) fn stack_summaries(&self, axes: &[usize], summary: &Array) -> Result<Array> {
        let (mut all, mut count) = (summary.clone(), 1);
        for &axis in axes.iter().rev().filter(|&&axis| self.sizes()[axis] > 1) {
            let counts = vec![all.len(); self.sizes()[axis]];
            all = self.collective(axis, Collective::AllGather { piece: all.flatten()?, counts })?;
            count *= self.sizes()[axis];
        }
        Ok(all.reshape(&[&[count], summary.shape()].concat())?)
    }

    fn transfer<T>(
        &self,
        group: &dyn Communicator,
        kind: &'static str,
        bytes: usize,
        run: impl FnOnce(Site) -> Result<T>,
    ) -> Result<T> {
        let (world, site) = (self.world(), self.world().site());
        world.admit(kind, bytes)?;
        world.finish_background();
        let _span = tracing::trace_span!("transfer", name = kind, bytes, line = %site).entered();
        group.set_subject(world.subject().digest());
        run(site)
    }
}

/// The part of `bytes` that is not one of `ranks` equal shares.
pub(crate) fn share_of_others(bytes: usize, ranks: usize) -> usize {
    bytes - bytes / ranks
}

/// The kind of a collective, and the bytes that this rank receives in it.
fn traffic(line: &dyn Communicator, collective: &Collective) -> (&'static str, usize) {
    match collective {
        Collective::AllGather { piece, counts } => {
            ("all_gather", from_others(line, counts, piece.dtype()))
        }
        Collective::ReduceScatter { data, counts } => sum_traffic(line, data, Some(counts)),
        Collective::AllReduce { data } => sum_traffic(line, data, None),
    }
}

/// The kind of a sum, and the bytes that this rank receives in it.
pub(super) fn sum_traffic(
    line: &dyn Communicator,
    flat: &Array,
    counts: Option<&[usize]>,
) -> (&'static str, usize) {
    match counts {
        Some(counts) => {
            ("reduce_scatter", counts[line.rank()] * flat.dtype().size() * (line.size() - 1))
        }
        None => ("all_reduce", 2 * share_of_others(flat.bytes(), line.size())),
    }
}

pub(super) fn from_others(line: &dyn Communicator, counts: &[usize], dtype: DType) -> usize {
    (counts.iter().sum::<usize>() - counts[line.rank()]) * dtype.size()
}
