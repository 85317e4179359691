//! The memory that the pool has from the driver, and which parts of it are free.
//!
//! Blocks go by positions of the pool's own, in which segments lie apart in the order of their
//! creation. So no choice depends on the addresses that the driver gives.

use std::collections::BTreeMap;
use std::ops::Range;

use super::driver::Driver;
use crate::Result;
use crate::holes::Holes;

/// The driver rounds large allocations up to this.
pub(super) const PAGE: usize = 2 << 20;

/// What a segment is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Small buffers, each of which would keep a large segment from being freed.
    Small,
    Large,
    /// The buffers that live within one run of a compiled function. There is at most one.
    Arena,
}

struct Segment {
    address: usize,
    bytes: usize,
    class: Class,
}

#[derive(Default)]
pub(super) struct Segments {
    by_position: BTreeMap<usize, Segment>,
    /// For each class.
    holes: [Holes; 3],
    arena: Option<Range<usize>>,
    next_position: usize,
}

impl Segments {
    pub(super) fn held_bytes(&self) -> usize {
        self.by_position.values().map(|segment| segment.bytes).sum()
    }

    /// The bytes that [`free_idle`](Segments::free_idle) would give back.
    pub(super) fn idle_bytes(&self) -> usize {
        self.idle().map(|segment| segment.len()).sum()
    }

    pub(super) fn arena(&self) -> Option<Range<usize>> {
        self.arena.clone()
    }

    pub(super) fn address(&self, position: usize) -> usize {
        let (start, segment) = self.segment(position);
        segment.address + (position - start)
    }

    /// The smallest hole that is large enough.
    pub(super) fn best_fit(&self, class: Class, bytes: usize) -> Option<Range<usize>> {
        self.holes[class as usize].at_least(bytes).next()
    }

    pub(super) fn is_free(&self, block: &Range<usize>) -> bool {
        self.holes.iter().any(|holes| holes.around(block).is_some())
    }

    /// The block is free.
    pub(super) fn take(&mut self, block: Range<usize>) {
        assert!(self.holes_at(block.start).take(block), "a block is taken twice");
    }

    pub(super) fn give_back(&mut self, block: Range<usize>) {
        self.holes_at(block.start).add(block);
    }

    /// Adds a segment and returns it, unless the GPU has no room.
    pub(super) fn grow(
        &mut self,
        class: Class,
        bytes: usize,
        driver: &impl Driver,
    ) -> Result<Option<Range<usize>>> {
        let bytes = bytes.next_multiple_of(PAGE);
        let Some(address) = driver.allocate(bytes)? else { return Ok(None) };
        let positions = self.next_position..self.next_position + bytes;
        self.next_position = positions.end + PAGE;
        self.by_position.insert(positions.start, Segment { address, bytes, class });
        self.give_back(positions.clone());
        if class == Class::Arena {
            self.arena = Some(positions.clone());
        }
        Ok(Some(positions))
    }

    /// Makes the arena an ordinary segment, since buffers may still be in it.
    pub(super) fn retire_arena(&mut self) {
        let Some(arena) = self.arena.take() else { return };
        for hole in std::mem::take(&mut self.holes[Class::Arena as usize]).at_least(0) {
            self.holes[Class::Large as usize].add(hole);
        }
        self.by_position.entry(arena.start).and_modify(|segment| segment.class = Class::Large);
    }

    /// Gives the driver the segments that have no buffer, and returns whether there were any.
    pub(super) fn free_idle(&mut self, driver: &impl Driver) -> Result<bool> {
        let idle = Vec::from_iter(self.idle());
        for segment in &idle {
            // SAFETY: the segment is all one hole, and is forgotten below.
            unsafe { driver.free(self.address(segment.start)) }?;
            self.take(segment.clone());
            self.by_position.remove(&segment.start);
            self.arena.take_if(|arena| arena == segment);
        }
        Ok(!idle.is_empty())
    }

    fn idle(&self) -> impl Iterator<Item = Range<usize>> {
        let holes = self.holes.iter().flat_map(|holes| holes.at_least(PAGE));
        holes.filter(|hole| self.segment(hole.start).1.bytes == hole.len())
    }

    fn segment(&self, position: usize) -> (&usize, &Segment) {
        self.by_position.range(..=position).next_back().expect("a block is in a segment")
    }

    fn holes_at(&mut self, position: usize) -> &mut Holes {
        let class = self.segment(position).1.class;
        &mut self.holes[class as usize]
    }
}
