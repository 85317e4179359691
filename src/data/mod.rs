//! Training data: a stream of tokens, and batches cut from it.

mod batches;
mod text;
mod tokens;

use std::fs::File;
use std::io;
use std::path::Path;

pub use batches::{Batch, Batches};
pub use text::Tokenizer;
pub(crate) use text::read_text;
pub use tokens::Tokens;

/// Opens a file that every rank can read for itself. From a pipe, each would get another part.
pub(crate) fn open_file(path: &Path) -> io::Result<File> {
    // Asked before opening, which waits for ever on a pipe that has no writer.
    match path.metadata()? {
        found if found.is_file() => File::open(path),
        found if found.is_dir() => Err(io::Error::other("this is a folder, not a file")),
        _ => Err(io::Error::other("this is a pipe or a device; save its contents to a file")),
    }
}
