//! The placement-aware tensor: its ops, sharding rules and gradients.

mod error;
pub mod spmd;
mod world;

pub use error::{Error, ErrorKind, Result};
pub use world::World;
