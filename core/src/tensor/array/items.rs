//! What a tensor array holds.

use std::ops::Range;

use rpds::RedBlackTreeMapSync;

use crate::Tensor;

/// Slots, of which any may be unwritten. Versions of an array share their structure, so a change
/// takes logarithmic time and memory even while the old version lives on.
#[derive(Clone, Default)]
pub(crate) struct Items {
    written: RedBlackTreeMapSync<i64, Tensor>,
    /// The key of slot 0, which grows as items are popped from the front.
    first: i64,
    len: i64,
}

impl Items {
    /// No index is larger, which keeps all sums of indices far from overflow.
    pub const LAST_INDEX: i64 = 1 << 60;

    pub fn len(&self) -> i64 {
        self.len
    }

    pub fn written(&self) -> usize {
        self.written.size()
    }

    pub fn get(&self, index: i64) -> Option<&Tensor> {
        self.written.get(&index.checked_add(self.first)?)
    }

    /// The written slots of a range, with their indices.
    pub fn within(&self, range: Range<i64>) -> impl Iterator<Item = (i64, &Tensor)> {
        let keys = range.start + self.first..range.end.max(range.start) + self.first;
        self.written.range(keys).map(|(key, item)| (key - self.first, item))
    }

    pub fn iter(&self) -> impl Iterator<Item = (i64, &Tensor)> {
        self.within(0..self.len)
    }

    pub fn set(&mut self, index: i64, item: Tensor) {
        self.written.insert_mut(index + self.first, item);
        self.grow_to(index + 1);
    }

    pub fn push(&mut self, item: Tensor) {
        self.set(self.len, item);
    }

    pub fn grow_to(&mut self, len: i64) {
        self.len = self.len.max(len);
    }

    /// Makes a slot unwritten.
    pub fn erase(&mut self, index: i64) {
        self.written.remove_mut(&(index + self.first));
    }

    /// Takes a slot out, so that the later ones move up.
    pub fn remove(&mut self, index: i64) {
        self.grow_to(index + 1);
        self.erase(index);
        self.shift(index, -1);
    }

    /// Puts an unwritten slot in, so that the later ones move back.
    pub fn open(&mut self, index: i64) {
        self.grow_to(index);
        self.shift(index, 1);
    }

    /// Adds `distance` to each index from `from` on, by giving the shorter side new keys.
    fn shift(&mut self, from: i64, distance: i64) {
        let front = from < self.len - from;
        let (side, step) = if front { (0..from, -distance) } else { (from..self.len, distance) };
        let moved = Vec::from_iter(self.within(side).map(|(index, item)| (index, item.clone())));
        moved.iter().for_each(|(index, _)| self.erase(*index));
        for (index, item) in moved {
            self.written.insert_mut(index + self.first + step, item);
        }
        self.first -= if front { distance } else { 0 };
        self.len += distance;
    }
}
