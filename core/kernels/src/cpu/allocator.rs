//! A device's memory: small buffers from short free lists, and the others from an [`Arena`].

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use bytemuck::Pod;

use super::arena::Arena;
use super::{NAME, lock, memory};
use crate::{Error, MemoryUse, Result};

/// Every buffer starts on a cache line and takes whole ones.
const LINE: usize = 64;
const LARGEST_SMALL: usize = 4096;
/// How many free small buffers of each size are kept.
const SPARES: usize = 32;

pub(super) struct Allocator(Mutex<State>);

struct State {
    usage: MemoryUse,
    /// Free small buffers, by their number of lines less one.
    spares: [Vec<usize>; LARGEST_SMALL / LINE],
    arena: Arena,
    /// Read when first needed, which keeps a device cheap to open.
    capacity: Option<usize>,
}

/// A kernel's working memory, with arbitrary contents.
pub(super) struct Scratch<'a, T> {
    allocator: &'a Allocator,
    values: &'a mut [T],
}

impl Allocator {
    pub(super) fn new() -> Allocator {
        Allocator(Mutex::new(State {
            usage: MemoryUse::default(),
            spares: [const { Vec::new() }; _],
            arena: Arena::default(),
            capacity: None,
        }))
    }

    pub(super) fn memory_use(&self) -> MemoryUse {
        lock(&self.0).usage
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<usize> {
        let state = &mut *lock(&self.0);
        let Some(address) = state.take(bytes) else {
            let (in_use, capacity) = (state.usage.live_bytes, state.capacity());
            let device = NAME.into();
            return Err(Error::OutOfMemory { device, requested: bytes, in_use, capacity });
        };
        state.usage.add(bytes);
        Ok(address)
    }

    pub(super) fn release(&self, address: usize, bytes: usize) {
        let state = &mut *lock(&self.0);
        state.usage.live_bytes -= bytes;
        let lines = bytes.div_ceil(LINE);
        match state.spares.get_mut(lines - 1) {
            None => state.arena.give_back(address, lines * LINE),
            Some(spares) if spares.len() < SPARES => spares.push(address),
            // SAFETY: `take` allocated it with this layout, and its owner is done with it.
            Some(_) => unsafe { alloc::dealloc(address as *mut u8, small_layout(lines)) },
        }
    }

    pub(super) fn scratch<T: Pod>(&self, len: usize) -> Result<Scratch<'_, T>> {
        let address = self.allocate(len.saturating_mul(size_of::<T>()).max(1))?;
        // SAFETY: the buffer is large enough, aligned, initialised and unshared until `drop`,
        // and any bits are a `Pod` value.
        let values = unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) };
        Ok(Scratch { allocator: self, values })
    }
}

impl State {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let lines = bytes.div_ceil(LINE);
        if let Some(spares) = self.spares.get_mut(lines - 1) {
            // SAFETY: the layout has at least one line.
            let fresh = || unsafe { alloc::alloc_zeroed(small_layout(lines)) } as usize;
            return Some(spares.pop().unwrap_or_else(fresh)).filter(|&address| address != 0);
        }
        // The system would grant more than it has, and kill the process for touching it.
        let fits = self.usage.live_bytes.checked_add(bytes)? <= self.capacity();
        fits.then(|| self.arena.take(lines * LINE))?
    }

    fn capacity(&mut self) -> usize {
        *self.capacity.get_or_insert_with(|| memory::least(|pool| pool.total_bytes))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for (spares, lines) in self.spares.iter().zip(1..) {
            for &address in spares {
                // SAFETY: `take` allocated it with this layout, and it is free.
                unsafe { alloc::dealloc(address as *mut u8, small_layout(lines)) };
            }
        }
    }
}

fn small_layout(lines: usize) -> Layout {
    Layout::from_size_align(lines * LINE, LINE).expect("a small buffer has a valid layout")
}

/// Hands the free pages of the process's heap back to the system, where the C library can.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

impl<T> Deref for Scratch<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.values
    }
}

impl<T> DerefMut for Scratch<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.values
    }
}

impl<T> Drop for Scratch<'_, T> {
    fn drop(&mut self) {
        self.allocator.release(self.values.as_ptr() as usize, size_of_val(self.values).max(1));
    }
}
