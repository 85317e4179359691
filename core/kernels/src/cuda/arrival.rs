//! Arrays that another stream is still writing.
//!
//! The kernels' stream waits for such an array only when it first needs it, so the kernels that
//! are queued before that run alongside the transfer.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Event;
use crate::Result;

/// The end of some work on a stream other than the kernels'.
#[derive(Debug)]
pub struct Arrival {
    pub(super) event: Event,
    pub(super) awaited: AtomicBool,
}

impl Arrival {
    /// Whether the work has finished. It does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.event.is_complete()
    }

    /// Whether all kernels queued from now on run after the work.
    pub fn is_awaited(&self) -> bool {
        self.awaited.load(Ordering::Acquire)
    }
}
