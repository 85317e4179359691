//! Tokens in memory, in token files and in the cache.
//!
//! Files are read a row at a time. Mapping them would count them toward resident memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::summary::Summary;
use crate::errors::{in_file, invalid};
use crate::{Error, Result};

/// A corpus as one sequence of tokens. A [`Corpus`](super::Corpus) reads one from files.
#[derive(Debug)]
pub struct Tokens {
    /// Each with the position of its first token.
    parts: Vec<(usize, Part)>,
    count: usize,
    files: usize,
}

#[derive(Debug)]
pub(super) struct Part {
    pub store: Store,
    pub count: usize,
    /// The number of pairs, whose bounds follow the tokens in a cache file.
    pub pairs: usize,
    pub summary: Summary,
    /// Whether another program chose the tokens and their width.
    pub is_given: bool,
}

#[derive(Debug)]
pub(super) enum Store {
    Memory(Vec<u32>),
    /// Little-endian tokens of `width` bytes from `start` on. `path` is what errors name.
    File {
        path: PathBuf,
        file: Option<File>,
        start: u64,
        width: usize,
    },
}

/// Where a pair's start tokens, its prompt and its completion start, and where that ends.
pub(super) type Pair = [usize; 4];

impl Tokens {
    /// The number of tokens.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Fails at the first token that a model with this many does not know.
    pub fn check_vocabulary(&self, size: usize) -> Result<()> {
        const CHUNK: usize = 1 << 18;
        let parts = self.parts.iter().map(|(_, part)| part);
        for part in parts.filter(|part| part.summary.largest as usize >= size) {
            for start in (0..part.count).step_by(CHUNK) {
                let tokens = part.get(start..part.count.min(start + CHUNK))?;
                if let Some(offset) = tokens.iter().position(|&token| token as usize >= size) {
                    let (token, position) = (tokens[offset], start + offset);
                    let hint = match part.store {
                        Store::File { width: 4, .. } if token as usize >= size.max(1 << 16) => {
                            "; if the tokens have 16 bits, end the file's name in .u16"
                        }
                        _ => "",
                    };
                    return Err(part.error(format!(
                        "token {token} at position {position} is outside the model's vocabulary of {size}{hint}"
                    )));
                }
            }
        }
        Ok(())
    }

    /// A checksum of all the tokens in order, and of the bounds of pairs. It does not depend on the
    /// files that they lie in. Checkpoints store it, so its definition must never change.
    pub fn digest(&self) -> u64 {
        let summaries = self.parts.iter().map(|(_, part)| part.summary);
        summaries.fold(Summary::default(), Summary::followed_by).digest()
    }

    /// The first token file whose tokens have only 16 bits.
    pub(crate) fn narrow_file(&self) -> Option<&Path> {
        self.parts.iter().find_map(|(_, part)| match &part.store {
            Store::File { path, width: 2, .. } if part.is_given => Some(&**path),
            _ => None,
        })
    }

    /// The number of files that they come from.
    pub(crate) fn files(&self) -> usize {
        self.files
    }

    /// The number of prompt and completion pairs, which is 0 for running text.
    pub(crate) fn pairs(&self) -> usize {
        self.parts.first().map_or(0, |(_, part)| part.pairs)
    }

    pub(super) fn of_parts(parts: Vec<Part>, files: usize) -> Result<Tokens> {
        if let Some(part) = parts.iter().find(|part| part.pairs > 0 && parts.len() > 1) {
            return Err(part.error("pairs cannot be mixed with token files".to_owned()));
        }
        let mut count = 0;
        let placed = |part: Part| {
            count += part.count;
            (count - part.count, part)
        };
        Ok(Tokens { parts: parts.into_iter().map(placed).collect(), count, files })
    }

    pub(super) fn get(&self, range: Range<usize>) -> Result<Vec<u32>> {
        let first = self.parts.partition_point(|(start, part)| start + part.count <= range.start);
        let mut tokens = Vec::with_capacity(range.len());
        for (start, part) in self.parts[first..].iter().take_while(|(it, _)| *it < range.end) {
            let within = range.start.saturating_sub(*start)..part.count.min(range.end - start);
            tokens.extend(part.get(within)?);
        }
        Ok(tokens)
    }

    pub(super) fn get_pairs(&self, range: Range<usize>) -> Result<Vec<Pair>> {
        let Some((_, part @ Part { store: Store::File { width, .. }, .. })) = self.parts.first()
        else {
            return Ok(Vec::new());
        };
        let mut pairs = vec![[[0; 8]; 4]; range.len()];
        let at = part.count * width + range.start * 32;
        part.read(pairs.as_flattened_mut().as_flattened_mut(), at)?;
        let pairs = pairs.into_iter().map(|pair| pair.map(|it| u64::from_le_bytes(it) as usize));
        let checked = |pair @ [start, _, completion, end]: Pair| {
            let is_in_order = pair.is_sorted() && start < completion && completion < end;
            (is_in_order && end <= part.count).then_some(pair)
        };
        pairs.map(checked).collect::<Option<_>>().ok_or_else(|| part.error(DAMAGED.to_owned()))
    }

    pub(super) fn error(&self, message: String) -> Error {
        match &self.parts[..] {
            [(_, part)] if self.files == 1 => part.error(message),
            _ => invalid(message),
        }
    }
}

pub(super) const DAMAGED: &str = "its tokens in the cache are damaged; delete the cache";

impl<T: Into<u32>> FromIterator<T> for Tokens {
    fn from_iter<I: IntoIterator<Item = T>>(tokens: I) -> Tokens {
        let tokens: Vec<u32> = tokens.into_iter().map(T::into).collect();
        let (count, mut summary) = (tokens.len(), Summary::default());
        tokens.chunks(1 << 16).for_each(|chunk| summary.add_tokens(chunk));
        let part = Part { store: Store::Memory(tokens), count, pairs: 0, summary, is_given: true };
        Tokens { parts: vec![(0, part)], count, files: 0 }
    }
}

impl Part {
    /// The same, opened by its path for each read.
    pub fn closed(mut self) -> Part {
        if let Store::File { file, .. } = &mut self.store {
            *file = None;
        }
        self
    }

    fn get(&self, range: Range<usize>) -> Result<Vec<u32>> {
        let width = match &self.store {
            Store::Memory(tokens) => return Ok(tokens[range].to_vec()),
            Store::File { width, .. } => *width,
        };
        let mut bytes = vec![0; range.len() * width];
        self.read(&mut bytes, range.start * width)?;
        Ok(widened(&bytes, width))
    }

    /// Reads from this many bytes after the first token.
    fn read(&self, bytes: &mut [u8], at: usize) -> Result<()> {
        let Store::File { path, file, start, .. } = &self.store else { return Ok(()) };
        let mut read = |file: &File| file.read_exact_at(bytes, start + at as u64);
        match file {
            Some(file) => read(file),
            None => File::open(path).and_then(|file| read(&file)),
        }
        .map_err(|error| in_file(path, error))
    }

    fn error(&self, message: String) -> Error {
        match &self.store {
            Store::Memory(_) => invalid(message),
            Store::File { path, .. } => in_file(path, message),
        }
    }
}

/// Little-endian tokens of 2 or 4 bytes.
pub(super) fn widened(bytes: &[u8], width: usize) -> Vec<u32> {
    match width {
        2 => bytes.as_chunks().0.iter().map(|&it| u16::from_le_bytes(it).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect(),
    }
}
