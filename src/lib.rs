//! Distributed auto-parallel training.

// Lets `#[derive(Tree)]` name this crate from within it.
extern crate self as oarlock;

pub use oarlock_core::Placement::{Partial, Replicate, Shard};
pub use oarlock_core::{
    Attention, DType, Element, Error, ErrorKind, IGNORED_LABEL, Ints, Key, Layout, MemoryUse, Mesh,
    Operand, Placement, Result, Shape, Tensor, Tree, World, bf16, concat, einsum, f16, grad,
    join_path, stack, value_and_grad,
};
pub use oarlock_dist::{Device, init, run_on_threads};
