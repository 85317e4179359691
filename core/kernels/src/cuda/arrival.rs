//! Arrays that another stream is still writing.
//!
//! The kernels' stream waits for such an array only when it first needs it, so the kernels that
//! are queued before that run alongside the transfer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Event, Gpu, Stream, lock};
use crate::error::ensure;
use crate::{Array, Result};

/// The end of some work on a stream other than the kernels'.
#[derive(Debug)]
pub struct Arrival {
    event: Event,
    awaited: AtomicBool,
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

impl Gpu {
    /// Marks the end of the work queued on `stream`, which writes `results`. Any use of those
    /// comes after it, as does the reuse of their memory, and the device's `synchronize`.
    pub fn expect_arrival(&self, stream: &Stream, results: &mut [Array]) -> Result<Arc<Arrival>> {
        let arrival = Arc::new(Arrival { event: self.new_event()?, awaited: false.into() });
        stream.record(&arrival.event)?;
        *lock(&self.last_arrival) = Some(arrival.clone());
        for result in results {
            let marked = result.set_arrival(arrival.clone());
            ensure!(marked, "{result:?} shares its buffer");
        }
        Ok(arrival)
    }

    /// Holds later kernels back until the work has finished. The host does not wait.
    pub fn await_arrival(&self, arrival: &Arrival) {
        if !arrival.is_awaited() {
            self.stream().wait(&arrival.event).unwrap_or_else(|error| self.fail(error));
            arrival.awaited.store(true, Ordering::Release);
        }
    }
}
