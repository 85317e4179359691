//! The second stream, on which arrays travel between GPUs.
//!
//! A transfer starts after the kernels queued before it. Later kernels wait for it only when they
//! first use its results or overwrite its sources, so the others run alongside it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::{Event, Stream, lock};
use crate::{Error, Result};

/// Work that is queued on a GPU's second stream.
#[derive(Debug)]
pub struct Transfer {
    pub(super) ready: Event,
    pub(super) done: Event,
}

impl Transfer {
    /// Whether the kernels before it have finished. It does not wait.
    pub fn is_ready(&self) -> Result<bool> {
        self.ready.is_complete()
    }

    /// Whether it has finished. It does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.done.is_complete()
    }
}

/// Transfers are numbered from 1. They end in order, so a wait for one covers all before it.
pub(super) struct Transfers {
    stream: Stream,
    last_awaited: AtomicU64,
    /// Those after it.
    unawaited: Mutex<VecDeque<Arc<Transfer>>>,
}

impl Transfers {
    pub(super) fn new(stream: Stream) -> Transfers {
        Transfers { stream, last_awaited: 0.into(), unawaited: Mutex::default() }
    }

    pub(super) fn last_awaited(&self) -> u64 {
        self.last_awaited.load(Ordering::Acquire)
    }

    /// Has `queue` put work behind the `kernels` so far, and returns the transfer's number.
    pub(super) fn start<E: From<Error>>(
        &self,
        transfer: &Arc<Transfer>,
        kernels: &Stream,
        queue: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<u64, E> {
        let mut unawaited = lock(&self.unawaited);
        kernels.record(&transfer.ready)?;
        self.stream.wait(&transfer.ready)?;
        queue(&self.stream)?;
        self.stream.record(&transfer.done)?;
        unawaited.push_back(transfer.clone());
        Ok(self.last_awaited() + unawaited.len() as u64)
    }

    /// Holds later `kernels` back until the transfers up to this one have ended.
    pub(super) fn await_up_to(&self, number: u64, kernels: &Stream) -> Result<()> {
        if number <= self.last_awaited() {
            return Ok(());
        }
        let mut unawaited = lock(&self.unawaited);
        let count = number.saturating_sub(self.last_awaited()).min(unawaited.len() as u64);
        let last = unawaited.drain(..count as usize).next_back();
        let waited = last.map_or(Ok(()), |last| kernels.wait(&last.done));
        self.last_awaited.fetch_add(count, Ordering::Release);
        waited
    }
}
