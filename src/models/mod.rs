//! Models, and the Hugging Face files that they are read from and written to.

mod cache;
mod ends;
mod export;
mod fields;
mod files;
mod generate;
pub mod gpt2;
mod hub;
mod language;
pub mod llama;
mod names;
mod plan;
mod tokenizer;
mod weights;

pub(crate) use ends::Ends;
pub use export::Export;
pub use files::ModelFiles;
pub use generate::{Continuation, Decoding, Generation, Sampling};
pub use language::{LanguageModel, ModelConfig};
pub(crate) use plan::axis_kind;
pub(crate) use weights::HEAD;
pub use weights::Weights;
