//! Llama, and the models that differ from it only in options: Mistral and Qwen2.

mod config;
mod model;
mod names;
mod plan;
mod rope;

pub use config::{Biases, Config};
pub use model::Llama;
pub use plan::plan;
pub use rope::RopeScaling;
