use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Tokenizer, open_file, read_text};
use crate::errors::{in_file, invalid};
use crate::{Error, Result};

/// A corpus as one sequence of tokens.
#[derive(Debug)]
pub struct Tokens {
    store: Store,
    count: usize,
    /// The file that errors name.
    path: Option<PathBuf>,
}

#[derive(Debug)]
enum Store {
    Memory(Vec<u32>),
    /// Little-endian `u16` tokens from this byte on, read as they are needed.
    File(File, u64),
}

/// llm.c's header is 256 `i32`: this number, a version, the count of tokens, and zeros.
const LLMC_MAGIC: u32 = 20240520;
const LLMC_MAGIC_OF_U32: u32 = 20240801;
const LLMC_HEADER_BYTES: u64 = 1024;

impl Tokens {
    /// Reads a file of text, and encodes it with `tokenizer`, or else as its UTF-8 bytes.
    pub fn read_text(path: impl AsRef<Path>, tokenizer: Option<&Tokenizer>) -> Result<Tokens> {
        let (path, text) = (path.as_ref(), read_text(path.as_ref())?);
        let tokens = match tokenizer {
            Some(tokenizer) => tokenizer.encode(&text).map_err(|error| in_file(path, error))?,
            None => text.bytes().map(u32::from).collect(),
        };
        Ok(Tokens { path: Some(path.into()), ..Tokens::from_iter(tokens) })
    }

    /// Opens a file of little-endian `u16` tokens, raw or with llm.c's header.
    pub fn open(path: impl AsRef<Path>) -> Result<Tokens> {
        let path = path.as_ref();
        let file = open_file(path).map_err(|error| in_file(path, error))?;
        let length = file.metadata().map_err(|error| in_file(path, error))?.len();
        let mut words = [[0; 4]; 3];
        let header =
            file.read_exact_at(words.as_flattened_mut(), 0).map(|()| words.map(u32::from_le_bytes));
        let start = match header {
            Ok([LLMC_MAGIC, 1, count]) if length == LLMC_HEADER_BYTES + 2 * u64::from(count) => {
                Ok(LLMC_HEADER_BYTES)
            }
            Ok([LLMC_MAGIC, 1, count]) => {
                Err(format!("the header promises {count} tokens, but the file has {length} bytes"))
            }
            Ok([LLMC_MAGIC | LLMC_MAGIC_OF_U32, version, _]) => Err(format!(
                "the header has version {version}; only version 1, with 16-bit tokens, is read"
            )),
            _ if length % 2 == 1 => {
                Err(format!("{length} bytes are not a whole number of 16-bit tokens"))
            }
            _ => Ok(0),
        };
        let start = start.map_err(|message| in_file(path, message))?;
        let count = ((length - start) / 2) as usize;
        Ok(Tokens { store: Store::File(file, start), count, path: Some(path.into()) })
    }

    /// The number of tokens.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Fails at the first token that a model with this many does not know.
    pub fn check_vocabulary(&self, size: usize) -> Result<()> {
        const CHUNK: usize = 1 << 18;
        for start in (0..self.count).step_by(CHUNK) {
            let tokens = self.get(start..self.count.min(start + CHUNK))?;
            if let Some(offset) = tokens.iter().position(|&token| token as usize >= size) {
                let (token, position) = (tokens[offset], start + offset);
                return Err(self.error(format!(
                    "token {token} at position {position} is outside the model's vocabulary of {size}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn get(&self, range: Range<usize>) -> Result<Vec<u32>> {
        match &self.store {
            Store::Memory(tokens) => Ok(tokens[range].to_vec()),
            Store::File(file, start) => {
                let mut pairs = vec![[0; 2]; range.len()];
                (file.read_exact_at(pairs.as_flattened_mut(), start + 2 * range.start as u64))
                    .map_err(|error| self.error(error.to_string()))?;
                Ok(pairs.into_iter().map(|pair| u16::from_le_bytes(pair).into()).collect())
            }
        }
    }

    pub(super) fn error(&self, message: String) -> Error {
        self.path.as_ref().map_or_else(|| invalid(&message), |path| in_file(path, &message))
    }
}

impl<T: Into<u32>> FromIterator<T> for Tokens {
    fn from_iter<I: IntoIterator<Item = T>>(tokens: I) -> Tokens {
        let tokens: Vec<u32> = tokens.into_iter().map(T::into).collect();
        Tokens { count: tokens.len(), store: Store::Memory(tokens), path: None }
    }
}
