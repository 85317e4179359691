//! The caching allocator.
//!
//! All kernels of a device run on one stream, so a block can be handed out again as soon as it is
//! released: its next use is queued behind its last. Blocks go back to the driver only when it has
//! no room for a new one.

use std::collections::BTreeMap;

use super::Stream;
use super::nvidia::driver::Context;
use crate::{MemoryUse, Result};

#[derive(Default)]
pub(super) struct Pool {
    /// The addresses of the idle blocks of each size.
    idle: BTreeMap<usize, Vec<usize>>,
    pub usage: MemoryUse,
}

impl Pool {
    /// Returns `None` if the GPU has no room.
    pub(super) fn take(
        &mut self,
        bytes: usize,
        context: &Context,
        stream: &Stream,
    ) -> Result<Option<usize>> {
        let size = block_size(bytes);
        let mut address = self.idle.get_mut(&size).and_then(Vec::pop);
        if address.is_none() {
            address = context.allocate(size)?;
        }
        if address.is_none() {
            self.free_idle(context, stream)?;
            address = context.allocate(size)?;
        }
        if address.is_some() {
            self.usage.live_bytes += bytes;
            self.usage.peak_bytes = self.usage.peak_bytes.max(self.usage.live_bytes);
            self.usage.largest_buffer_bytes = self.usage.largest_buffer_bytes.max(bytes);
        }
        Ok(address)
    }

    pub(super) fn give_back(&mut self, address: usize, bytes: usize) {
        self.usage.live_bytes -= bytes;
        self.idle.entry(block_size(bytes)).or_default().push(address);
    }

    pub(super) fn free_idle(&mut self, context: &Context, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        let mut blocks = std::mem::take(&mut self.idle).into_values().flatten();
        // SAFETY: no buffer holds these blocks, and the work that used them has finished.
        blocks.try_for_each(|address| unsafe { context.free(address) })
    }
}

/// Rounds up by at most a sixteenth, so that buffers of similar sizes share blocks.
fn block_size(bytes: usize) -> usize {
    let step = (bytes.next_power_of_two() / 32).clamp(512, 64 << 20);
    bytes.next_multiple_of(step)
}
