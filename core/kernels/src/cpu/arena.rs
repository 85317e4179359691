//! Best-fit allocation from large mappings, with resident memory held near the peak of live bytes.
//!
//! Freed pages stay resident, so a training step takes no page faults. When no hole fits a
//! request, its pages are taken from the holes, and fragmentation costs only address space.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ops::Range;

use crate::holes::Holes;

/// A huge page.
const PAGE: usize = 2 << 20;
/// How much address space to reserve at a time.
const REGION: usize = 1 << 30;
/// How many resident pages beyond the peak's are left in holes, to save moving them.
const SLACK_PAGES: usize = 8;
/// Each page that has moved counts as a mapping, of which Linux allows a process 65,530.
const MOST_MOVABLE_PAGES: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Arena {
    mappings: Vec<Range<usize>>,
    holes: Holes,
    /// The numbers of the pages that may take up physical memory.
    resident: BTreeSet<usize>,
    live_bytes: usize,
    peak_bytes: usize,
}

impl Arena {
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        let best = self.holes.at_least(bytes).next().map(|hole| hole.start);
        let address =
            best.or_else(|| self.reserve(bytes.max(REGION))).or_else(|| self.reserve(bytes))?;
        self.holes.take(address..address + bytes);
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        self.make_resident(address / PAGE..(address + bytes).div_ceil(PAGE));
        Some(address)
    }

    pub(super) fn give_back(&mut self, address: usize, bytes: usize) {
        self.live_bytes -= bytes;
        self.holes.add(address..address + bytes);
    }

    /// Maps a new hole of at least `bytes`, and returns its address.
    fn reserve(&mut self, bytes: usize) -> Option<usize> {
        let size = bytes.next_multiple_of(PAGE);
        // The extra page allows for alignment, and keeps the holes of two mappings apart.
        let mapped = size + PAGE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping at an address of the system's choice affects no other.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), mapped, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        let start = start as usize;
        let address = start.next_multiple_of(PAGE);
        #[cfg(target_os = "linux")]
        {
            // A device that is barely used should not pay for clearing a huge page.
            let small = if self.mappings.is_empty() { PAGE } else { 0 };
            // SAFETY: the advice covers only the new mapping. If refused, pages are merely small.
            unsafe { libc::madvise((address + small) as _, size - small, libc::MADV_HUGEPAGE) };
        }
        self.mappings.push(start..start + mapped);
        self.holes.add(address..address + size);
        Some(address)
    }

    /// Accounts for the pages of a new buffer, and takes from the holes what exceeds the budget.
    fn make_resident(&mut self, pages: Range<usize>) {
        let fresh: Vec<usize> = pages.filter(|&page| self.resident.insert(page)).collect();
        let budget = self.peak_bytes.div_ceil(PAGE) + SLACK_PAGES;
        let excess = self.resident.len().saturating_sub(budget).min(fresh.len());
        if excess == 0 {
            return;
        }
        // Best fit uses the far ends of the largest holes last.
        let idle: Vec<usize> = (self.holes.at_least(PAGE).rev())
            .map(|hole| hole.start.div_ceil(PAGE)..hole.end / PAGE)
            .flat_map(|pages| self.resident.range(pages).rev().copied())
            .take(excess)
            .collect();
        let reserved: usize = self.mappings.iter().map(Range::len).sum();
        for (from, to) in idle.into_iter().zip(fresh) {
            self.resident.remove(&from);
            let to = (reserved / PAGE <= MOST_MOVABLE_PAGES).then_some((to * PAGE) as *mut c_void);
            // SAFETY: `from` lies wholly in a hole. No live buffer but the new one touches `to`,
            // or it would have been resident.
            unsafe { move_page((from * PAGE) as *mut c_void, to) };
        }
    }
}

/// Hands the physical memory of one page to another, or failing that to the system.
///
/// # Safety
/// Both are pages of an arena, and the contents of neither are needed.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
unsafe fn move_page(from: *mut c_void, to: Option<*mut c_void>) {
    #[cfg(target_os = "linux")]
    if let Some(to) = to {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        // SAFETY: both pages stay mapped, and only their contents change.
        if unsafe { libc::mremap(from, PAGE, PAGE, flags, to) } != libc::MAP_FAILED {
            return;
        }
    }
    // SAFETY: the page stays mapped, and only its contents change.
    unsafe { libc::madvise(from, PAGE, libc::MADV_DONTNEED) };
}

impl Drop for Arena {
    fn drop(&mut self) {
        for mapping in &self.mappings {
            // SAFETY: buffers keep their device alive, so none is left.
            unsafe { libc::munmap(mapping.start as *mut c_void, mapping.len()) };
        }
    }
}
