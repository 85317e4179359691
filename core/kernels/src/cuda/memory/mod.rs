//! The memory pool.
//!
//! It splits and merges blocks within segments from the driver. All kernels run on one stream, so a
//! block can be handed out again as soon as it is released. One that a transfer still uses is
//! deferred until that stream has waited for the transfer.
//!
//! Best fit alone strands several percent of a training step's memory in holes. So the pool records
//! when each buffer of a compiled function was live, and later runs follow a layout made from that.
//! A layout is only advice: every block comes from a hole.
//!
//! Nothing here asks how far the GPU has got, so the same calls always get the same blocks.

mod driver;
mod layout;
mod segments;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::{MemoryUse, Result, lock};
pub(super) use driver::Driver;
use layout::{Layout, Lifetime};
use segments::{Class, PAGE, Segments};

const ALIGNMENT: usize = 512;
/// Smaller buffers share segments of [`SMALL_SEGMENT_BYTES`].
const LEAST_LARGE_BYTES: usize = 4 << 20;
const SMALL_SEGMENT_BYTES: usize = 32 << 20;
/// A run with more buffers, such as a long loop, gets no layout.
const MOST_RECORDED: usize = 1 << 20;

/// What a device has learnt of one function's buffers. See
/// [`Device::with_memory_plan`](crate::Device::with_memory_plan).
#[derive(Default)]
pub struct MemoryPlan(Mutex<Learnt>);

#[derive(Default)]
struct Learnt {
    layout: Option<Arc<Layout>>,
    /// For the next run to lay out, so that a function that runs once does not pay for it.
    record: Option<Vec<Lifetime>>,
    /// Of the latest record.
    peak_bytes: usize,
}

#[derive(Default)]
pub(super) struct Pool {
    pub usage: MemoryUse,
    segments: Segments,
    /// By address.
    live: HashMap<usize, Block>,
    /// By the last transfer that uses them, and their number.
    deferred: BTreeMap<(u64, usize), Block>,
    deferred_bytes: usize,
    /// How many buffers there have been.
    buffers: usize,
    run: Option<Run>,
}

struct Block {
    positions: Range<usize>,
    number: usize,
}

/// A run of a compiled function.
struct Run {
    layout: Option<Arc<Layout>>,
    first_buffer: usize,
    record: Vec<Lifetime>,
    /// The most live bytes since it began.
    peak_bytes: usize,
    /// Whether it has asked the driver for memory.
    has_grown: bool,
}

/// Where to look for a block.
#[derive(Clone, Copy, Default)]
struct Search {
    may_use_arena: bool,
    /// Leaves larger holes whole, so that their segments can be freed.
    is_exact: bool,
    /// Frees idle segments rather than hold much more than the peak of live bytes.
    is_frugal: bool,
}

impl Pool {
    /// Returns `None` if the GPU has no room.
    pub(super) fn take(&mut self, bytes: usize, driver: &impl Driver) -> Result<Option<usize>> {
        let (size, live_bytes) =
            (bytes.next_multiple_of(ALIGNMENT), self.usage.live_bytes.saturating_add(bytes));
        self.limit_deferred(live_bytes, driver);
        let found = match self.as_laid_out(size, driver) {
            None => self.find(size, driver)?,
            place => place,
        };
        let Some(Range { start, .. }) = found else { return Ok(None) };
        let (address, positions) = (self.segments.address(start), start..start + size);
        self.segments.take(positions.clone());
        self.live.insert(address, Block { positions, number: self.buffers });
        self.buffers += 1;
        self.usage.add(bytes);
        if let Some(run) = &mut self.run {
            run.peak_bytes = run.peak_bytes.max(live_bytes);
            if run.record.len() < MOST_RECORDED {
                run.record.push(Lifetime { bytes: size, end: None });
            }
        }
        Ok(Some(address))
    }

    /// `last_transfer` is the last that used the buffer, or else 0.
    pub(super) fn give_back(&mut self, address: usize, bytes: usize, last_transfer: u64) {
        self.usage.live_bytes -= bytes;
        let block = self.live.remove(&address).expect("a buffer is released once");
        if last_transfer == 0 {
            return self.reclaim(block);
        }
        self.deferred_bytes += block.positions.len();
        self.deferred.insert((last_transfer, block.number), block);
    }

    pub(super) fn idle_bytes(&self) -> usize {
        self.segments.idle_bytes()
    }

    /// Gives the driver all that it can, and returns whether there was any.
    pub(super) fn free_idle(&mut self, driver: &impl Driver) -> Result<bool> {
        self.await_deferred(|_| true, driver);
        self.segments.free_idle(driver)
    }

    /// Returns `false` within another run, of which this one is then a part.
    pub(super) fn begin_run(&mut self, plan: &MemoryPlan, driver: &impl Driver) -> Result<bool> {
        if self.run.is_some() {
            return Ok(false);
        }
        let mut learnt = lock(&plan.0);
        if let Some(record) = learnt.record.take() {
            learnt.layout = Some(Arc::new(Layout::new(record)));
        }
        let bytes = learnt.layout.as_ref().map_or(0, |layout| layout.bytes);
        if self.segments.arena().map_or(0, |arena| arena.len()) < bytes {
            self.segments.retire_arena();
            // With no room for an arena, the run does without.
            self.grow(Class::Arena, bytes, true, driver)?;
        }
        self.run = Some(Run {
            layout: learnt.layout.clone(),
            first_buffer: self.buffers,
            record: Vec::new(),
            peak_bytes: self.usage.live_bytes,
            has_grown: false,
        });
        Ok(true)
    }

    /// Keeps the record of a run that outgrew both the pool and the function's earlier runs.
    pub(super) fn end_run(&mut self, plan: &MemoryPlan) {
        let Some(mut run) = self.run.take().filter(|run| run.has_grown) else { return };
        let mut learnt = lock(&plan.0);
        if run.record.len() == MOST_RECORDED {
            learnt.layout.get_or_insert_default();
            return;
        }
        self.deferred.values().for_each(|block| run.note_end(block));
        let peak_bytes = layout::peak_bytes(&run.record);
        if learnt.layout.is_none() || peak_bytes > learnt.peak_bytes {
            (learnt.record, learnt.peak_bytes) = (Some(run.record), peak_bytes);
        }
    }

    /// Kernels wait for a transfer's memory only if the peak would otherwise rise by more than a
    /// little. Within a run that is the run's own peak, so that each run does as the one before.
    fn limit_deferred(&mut self, live_bytes: usize, driver: &impl Driver) {
        let peak = self.run.as_ref().map_or(self.usage.peak_bytes, |run| run.peak_bytes);
        let peak = peak.max(live_bytes);
        let room = peak - live_bytes + (peak / 128).max(128 << 20);
        self.reclaim_awaited(driver);
        while self.deferred_bytes > room
            && let Some(&(oldest, _)) = self.deferred.keys().next()
        {
            driver.await_transfer(oldest);
            self.reclaim_awaited(driver);
        }
    }

    fn await_deferred(&mut self, is_wanted: impl Fn(&Block) -> bool, driver: &impl Driver) {
        if let Some((&(last, _), _)) = self.deferred.iter().rfind(|(_, block)| is_wanted(block)) {
            driver.await_transfer(last);
            self.reclaim_awaited(driver);
        }
    }

    fn reclaim_awaited(&mut self, driver: &impl Driver) {
        while let Some(oldest) = self.deferred.first_entry()
            && oldest.key().0 <= driver.last_awaited()
        {
            let block = oldest.remove();
            self.deferred_bytes -= block.positions.len();
            self.reclaim(block);
        }
    }

    fn reclaim(&mut self, block: Block) {
        if let Some(run) = &mut self.run {
            run.note_end(&block);
        }
        self.segments.give_back(block.positions);
    }

    /// The next buffer's place in the layout, if it fits there and that is free.
    fn as_laid_out(&mut self, size: usize, driver: &impl Driver) -> Option<Range<usize>> {
        let (run, arena) = (self.run.as_ref()?, self.segments.arena()?);
        let (layout, index) = (run.layout.as_ref()?, self.buffers - run.first_buffer);
        let start = arena.start + (*layout.offsets.get(index)?)?;
        let place = (size <= layout.buffers[index].bytes).then_some(start..start + size)?;
        let overlaps = |it: &Block| it.positions.start < place.end && start < it.positions.end;
        if !self.segments.is_free(&place) {
            self.await_deferred(overlaps, driver);
        }
        self.segments.is_free(&place).then_some(place)
    }

    fn search(&self, size: usize) -> Search {
        let Some(run) = &self.run else { return Search::default() };
        let index = self.buffers - run.first_buffer;
        let layout =
            run.layout.as_ref().filter(|it| it.bytes == 0 || self.segments.arena().is_some());
        match layout.map(|layout| layout.buffers.get(index)) {
            // Until there is a layout, the driver's page tables keep memory from fragmenting.
            None => Search { may_use_arena: true, is_exact: true, is_frugal: true },
            // A result is still there when the next run needs the arena.
            Some(Some(&Lifetime { bytes, end: None })) => {
                Search { is_exact: bytes == size, ..Search::default() }
            }
            Some(_) => Search { may_use_arena: true, ..Search::default() },
        }
    }

    /// A hole of at least this size.
    fn find(&mut self, size: usize, driver: &impl Driver) -> Result<Option<Range<usize>>> {
        let Search { may_use_arena, is_exact, is_frugal } = self.search(size);
        let best_fit = |class| self.segments.best_fit(class, size);
        let (class, segment_bytes, hole) = if size < LEAST_LARGE_BYTES {
            (Class::Small, SMALL_SEGMENT_BYTES, best_fit(Class::Small))
        } else {
            let large = best_fit(Class::Large).filter(|it| !is_exact || it.len() < size + PAGE);
            (Class::Large, size, best_fit(Class::Arena).filter(|_| may_use_arena).or(large))
        };
        if hole.is_some() {
            return Ok(hole);
        }
        let segment = self.grow(class, segment_bytes, is_frugal, driver)?;
        let any = [Class::Small, Class::Large, Class::Arena].into_iter();
        Ok(segment.or_else(|| any.filter_map(|it| self.segments.best_fit(it, size)).next()))
    }

    fn grow(
        &mut self,
        class: Class,
        bytes: usize,
        is_frugal: bool,
        driver: &impl Driver,
    ) -> Result<Option<Range<usize>>> {
        if let Some(run) = &mut self.run {
            run.has_grown = true;
        }
        let peak = self.usage.peak_bytes.max(self.usage.live_bytes.saturating_add(bytes));
        let excess = self.segments.held_bytes().saturating_add(bytes).saturating_sub(peak);
        if is_frugal && excess > (peak / 256).max(64 << 20) {
            self.segments.free_idle(driver)?;
        }
        match self.segments.grow(class, bytes, driver)? {
            None if self.free_idle(driver)? => self.segments.grow(class, bytes, driver),
            segment => Ok(segment),
        }
    }
}

impl Run {
    fn note_end(&mut self, block: &Block) {
        let (now, index) = (self.record.len(), block.number.checked_sub(self.first_buffer));
        if let Some(lifetime) = index.and_then(|index| self.record.get_mut(index)) {
            lifetime.end = Some(now);
        }
    }
}
