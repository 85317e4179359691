//! Training data: a stream of tokens, and batches cut from it.

mod batches;
mod text;
mod tokens;

pub use batches::{Batch, Batches};
pub use text::Tokenizer;
pub(crate) use text::read_text;
pub use tokens::Tokens;
