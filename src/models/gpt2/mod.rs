//! GPT-2.

mod config;
mod model;
mod names;
mod plan;

pub use config::{Config, Dropout};
pub use model::Gpt2;
pub use plan::plan;
