//! Buffers, allocators and compute kernels: everything that one rank does on its own.
//!
//! An [`Array`] is a strided view of memory on a [`Device`]. Its methods check their arguments,
//! allocate the results and call the device's back end. This crate knows nothing of ranks or
//! gradients.

mod array;
mod backend;
mod cpu;
pub mod cuda;
mod device;
mod dtype;
mod error;
mod holes;
mod meta;
mod ops;
mod view;

pub use array::{Array, Dims};
pub use cpu::{MemoryPool, memory_pools, trim_heap};
pub use cuda::memory::MemoryPlan;
pub use device::{Device, Fault, MemoryUse};
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use meta::{Event, Work};
pub use ops::*;

/// Takes a lock even if it is poisoned, since buffers are released while a panic unwinds.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
