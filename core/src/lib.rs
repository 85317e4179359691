//! The placement-aware tensor: its ops, sharding rules, gradients and compiled graphs.
//!
//! Programs use these items through the `oarlock` crate.

mod autodiff;
mod error;
mod graph;
mod ops;
pub mod progress;
pub mod spmd;
mod tensor;
mod tree;

pub use autodiff::{Accumulation, grad, value_and_grad};
pub use error::{Error, ErrorKind, Result};
pub use graph::control::{cond, scan, switch, while_loop};
pub use graph::trace;
pub use graph::{Compiled, Phase, PipelineSchedule, Spent, Timetable, compile, dry_run, recompute};
pub use oarlock_derive::Tree;
pub use oarlock_kernels::{DType, Element, MemoryUse, bf16, f16};
pub use ops::{
    AdamWStep, Attention, CustomOp, IGNORED_LABEL, Operand, concat, concat_by, einsum, stack,
};
pub use spmd::Combine;
pub use spmd::layout::{Layout, Placement};
pub use spmd::mesh::Mesh;
pub use spmd::shards::Shards;
pub use spmd::watch::{Explanation, Transfer};
pub use spmd::world::World;
pub use tensor::Tensor;
pub use tensor::array::TensorArray;
pub use tensor::int::{Int, Ints, Sizes};
pub use tensor::key::Key;
pub use tensor::ragged::Ragged;
pub use tensor::shape::Shape;
pub use tree::host_value::{HostValue, Stored};
pub use tree::{Tree, join_path};
