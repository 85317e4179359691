//! The placement-aware tensor: its ops, sharding rules and gradients.
//!
//! Programs use these items through the `oarlock` crate.

mod apply;
mod autodiff;
mod error;
mod faults;
mod key;
mod layout;
mod mesh;
mod ops;
mod ragged;
mod shape;
mod shards;
pub mod spmd;
mod tensor;
mod tree;
mod world;

pub use autodiff::{grad, value_and_grad};
pub use error::{Error, ErrorKind, Result};
pub use key::Key;
pub use layout::{Layout, Placement};
pub use mesh::Mesh;
pub use oarlock_derive::Tree;
pub use oarlock_kernels::{DType, Element, MemoryUse, bf16, f16};
pub use ops::{Attention, CustomOp, IGNORED_LABEL, Operand, concat, concat_by, einsum, stack};
pub use ragged::Ragged;
pub use shape::{Ints, Shape};
pub use shards::Shards;
pub use spmd::Combine;
pub use spmd::watch::{Explanation, Transfer};
pub use tensor::Tensor;
pub use tree::{Tree, join_path};
pub use world::World;
