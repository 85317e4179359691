//! Models, and the Hugging Face files that they are read from.

mod files;
pub mod gpt2;
mod hub;
mod weights;

pub use files::ModelFiles;
pub use weights::Weights;
