//! Copies to the GPU through pinned memory, so that the host does not wait for the stream.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::nvidia::driver::Context;
use super::{Event, Stream};
use crate::Result;

const SMALLEST_SLOT: usize = 4 << 10;
const LARGEST_SLOT: usize = 4 << 20;
/// With this much in flight in slots of one size, the host waits for the oldest.
const MOST_IN_FLIGHT: usize = 64 << 20;

/// The slots of each size, oldest copy first.
#[derive(Default)]
pub(super) struct Staging(BTreeMap<usize, VecDeque<Slot>>);

struct Slot {
    context: Arc<Context>,
    address: usize,
    /// Follows the last copy out of this slot.
    copied: Event,
}

impl Staging {
    /// # Safety
    ///
    /// The GPU has `data.len()` live bytes at `to`.
    pub(super) unsafe fn upload(
        &mut self,
        data: &[u8],
        to: usize,
        context: &Arc<Context>,
        stream: &Stream,
    ) -> Result<()> {
        for (piece, to) in data.chunks(LARGEST_SLOT).zip((to..).step_by(LARGEST_SLOT)) {
            let size = piece.len().next_power_of_two().max(SMALLEST_SLOT);
            let slots = self.0.entry(size).or_default();
            let slot = idle_slot(slots, size, context)?;
            // SAFETY: the slot is idle and large enough, and its event keeps it from being reused
            // before this copy has finished.
            unsafe {
                std::ptr::copy_nonoverlapping(piece.as_ptr(), slot.address as _, piece.len());
                stream.upload(slot.address as _, to, piece.len())?;
            }
            stream.record(&slot.copied)?;
            slots.push_back(slot);
        }
        Ok(())
    }
}

fn idle_slot(slots: &mut VecDeque<Slot>, size: usize, context: &Arc<Context>) -> Result<Slot> {
    let full = slots.len() * size >= MOST_IN_FLIGHT;
    if let Some(oldest) = slots.pop_front() {
        if full {
            oldest.copied.synchronize()?;
        }
        if oldest.copied.is_complete()? {
            return Ok(oldest);
        }
        slots.push_front(oldest);
    }
    let copied = Event::new(context)?;
    Ok(Slot { address: context.allocate_pinned(size)?, context: context.clone(), copied })
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.copied.synchronize().is_ok() {
            // SAFETY: the last copy has finished.
            let _ = unsafe { self.context.free_pinned(self.address) };
        }
    }
}
