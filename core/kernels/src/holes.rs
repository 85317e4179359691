//! The free ranges of an address space, for allocators that split and merge blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// No two holes touch, so regions that must stay apart need a gap between them.
#[derive(Default)]
pub(crate) struct Holes {
    /// The end of the hole at each start.
    by_start: BTreeMap<usize, usize>,
    /// The same holes, as size and start.
    by_size: BTreeSet<(usize, usize)>,
}

impl Holes {
    /// The holes of at least this size, smallest first.
    pub(crate) fn at_least(&self, bytes: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.by_size.range((bytes, 0)..).map(|&(size, start)| start..start + size)
    }

    /// The hole that has all of `block`.
    pub(crate) fn around(&self, block: &Range<usize>) -> Option<Range<usize>> {
        let (&start, &end) = self.by_start.range(..=block.start).next_back()?;
        (block.end <= end).then_some(start..end)
    }

    /// Cuts a block out of its hole, or returns `false` if some of it is in use.
    pub(crate) fn take(&mut self, block: Range<usize>) -> bool {
        let Some(hole) = self.around(&block) else { return false };
        self.remove(&hole);
        self.insert(hole.start..block.start);
        self.insert(block.end..hole.end);
        true
    }

    /// Frees a block, and merges it with the holes on either side.
    pub(crate) fn add(&mut self, mut block: Range<usize>) {
        if let Some(&end) = self.by_start.get(&block.end) {
            self.remove(&(block.end..end));
            block.end = end;
        }
        if let Some(before) = self.around(&(block.start..block.start)) {
            self.remove(&before);
            block.start = before.start;
        }
        self.insert(block);
    }

    fn insert(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.by_start.insert(hole.start, hole.end);
            self.by_size.insert((hole.len(), hole.start));
        }
    }

    fn remove(&mut self, hole: &Range<usize>) {
        self.by_start.remove(&hole.start);
        self.by_size.remove(&(hole.len(), hole.start));
    }
}
