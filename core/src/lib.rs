//! The placement-aware tensor: its ops, sharding rules, gradients and compiled graphs.
//!
//! Programs use these items through the `oarlock` crate.

mod apply;
mod array;
mod autodiff;
mod control;
mod error;
mod faults;
mod graph;
mod host_value;
mod int;
mod key;
mod late;
mod layout;
mod mesh;
mod ops;
#[doc(hidden)]
pub mod progress;
mod ragged;
mod routine;
mod shape;
mod shards;
#[doc(hidden)]
pub mod sketch;
pub mod spmd;
mod stage;
mod tensor;
mod tree;
mod world;

pub use array::TensorArray;
pub use autodiff::{Accumulation, grad, value_and_grad};
pub use control::{cond, scan, switch, while_loop};
pub use error::{Error, ErrorKind, Result};
pub use graph::{
    Compiled, Phase, PipelineSchedule, Spent, Timetable, compile, recompute, rehearse,
};
pub use host_value::{HostValue, Stored};
pub use int::{Int, Ints, Sizes};
pub use key::Key;
pub use layout::{Layout, Placement};
pub use mesh::Mesh;
pub use oarlock_derive::Tree;
pub use oarlock_kernels::{DType, Element, MemoryUse, bf16, f16};
pub use ops::{
    AdamWStep, Attention, CustomOp, IGNORED_LABEL, Operand, concat, concat_by, einsum, stack,
};
pub use ragged::Ragged;
pub use shape::Shape;
pub use shards::Shards;
pub use spmd::Combine;
pub use spmd::watch::{Explanation, Transfer};
pub use tensor::Tensor;
pub use tree::{Tree, join_path};
pub use world::World;
