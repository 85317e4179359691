//! Tokens in memory, in token files and in the cache.
//!
//! Files are read a row at a time. Mapping them would count them toward resident memory.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::cache::{self, unwritable, word};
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
    store: Store,
    count: usize,
    /// The number of pairs, whose bounds follow the tokens in a cache file.
    pairs: usize,
    /// The largest token, if that is known without reading them all.
    largest: Option<u32>,
}

#[derive(Debug)]
enum Store {
    Memory(Vec<u32>),
    /// Little-endian tokens of `width` bytes from `start` on. `path` is what errors name.
    File {
        path: PathBuf,
        file: Option<File>,
        start: u64,
        width: usize,
    },
}

/// Where a prompt starts, where its completion starts, and where that ends.
pub(super) type Pair = [usize; 3];

/// llm.c's header is 256 `i32`: one of these numbers, a version, the count of tokens, and zeros.
const LLMC_MAGIC: u32 = 20240520;
const LLMC_MAGIC_OF_U32: u32 = 20240801;
const LLMC_HEADER_BYTES: u64 = 1024;
/// After the cache's own header come four `u64`: width, count, pairs and the largest token.
const CACHED_TOKENS_START: u64 = cache::HEADER_BYTES + 32;

impl Tokens {
    /// The number of tokens.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Fails at the first token that a model with this many does not know.
    pub fn check_vocabulary(&self, size: usize) -> Result<()> {
        const CHUNK: usize = 1 << 18;
        let parts = self.parts.iter().map(|(_, part)| part);
        for part in parts.filter(|part| part.largest.is_none_or(|it| it as usize >= size)) {
            for start in (0..part.count).step_by(CHUNK) {
                let tokens = part.get(start..part.count.min(start + CHUNK))?;
                if let Some(offset) = tokens.iter().position(|&token| token as usize >= size) {
                    let (token, position) = (tokens[offset], start + offset);
                    return Err(part.error(format!(
                        "token {token} at position {position} is outside the model's vocabulary of {size}"
                    )));
                }
            }
        }
        Ok(())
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
        let mut pairs = vec![[[0; 8]; 3]; range.len()];
        let at = part.count * width + range.start * 24;
        part.read(pairs.as_flattened_mut().as_flattened_mut(), at)?;
        let pairs = pairs.into_iter().map(|pair| pair.map(|it| u64::from_le_bytes(it) as usize));
        let checked = |pair @ [start, middle, end]: Pair| {
            (start < middle && middle < end && end <= part.count).then_some(pair)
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

const DAMAGED: &str = "its tokens in the cache are damaged; delete the cache";

impl<T: Into<u32>> FromIterator<T> for Tokens {
    fn from_iter<I: IntoIterator<Item = T>>(tokens: I) -> Tokens {
        let tokens: Vec<u32> = tokens.into_iter().map(T::into).collect();
        let count = tokens.len();
        let part = Part { store: Store::Memory(tokens), count, pairs: 0, largest: None };
        Tokens { parts: vec![(0, part)], count, files: 0 }
    }
}

impl Part {
    /// A token file that begins at `offset`: raw tokens of `width` bytes, or with llm.c's header.
    pub fn of_token_file(path: &Path, file: File, offset: u64, width: usize) -> Result<Part> {
        let length = file.metadata().map_err(|error| in_file(path, error))?.len() - offset;
        let mut words = [[0; 4]; 3];
        let header = (file.read_exact_at(words.as_flattened_mut(), offset))
            .map(|()| words.map(u32::from_le_bytes));
        let promised = |count: u32, width: usize| match length
            == LLMC_HEADER_BYTES + u64::from(count) * width as u64
        {
            true => Ok((LLMC_HEADER_BYTES, width)),
            false => {
                Err(format!("the header promises {count} tokens, but the file has {length} bytes"))
            }
        };
        let layout = match header {
            Ok([LLMC_MAGIC, 1, count]) => promised(count, 2),
            Ok([LLMC_MAGIC_OF_U32, 7, count]) => promised(count, 4),
            Ok([LLMC_MAGIC | LLMC_MAGIC_OF_U32, version, _]) => {
                Err(format!("the header has version {version}, which is unknown for its kind"))
            }
            _ if !length.is_multiple_of(width as u64) => {
                Err(format!("{length} bytes are not a whole number of {}-bit tokens", 8 * width))
            }
            _ => Ok((0, width)),
        };
        let (header, width) = layout.map_err(|message| in_file(path, message))?;
        let store =
            Store::File { path: path.into(), file: Some(file), start: offset + header, width };
        Ok(Part { store, count: (length - header) as usize / width, pairs: 0, largest: None })
    }

    /// What a [`Writer`] wrote.
    pub fn of_cache(source: &Path, file: File) -> Result<Part> {
        let header =
            [0, 8, 16, 24].map(|at| word(&file, cache::HEADER_BYTES + at).map(|it| it as usize));
        let [Some(width @ (2 | 4)), Some(count), Some(pairs), Some(largest)] = header else {
            return Err(in_file(source, DAMAGED));
        };
        let store = Store::File {
            path: source.into(),
            file: Some(file),
            start: CACHED_TOKENS_START,
            width,
        };
        Ok(Part { store, count, pairs, largest: Some(largest as u32) })
    }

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
        Ok(match width {
            2 => bytes.as_chunks().0.iter().map(|&it| u16::from_le_bytes(it).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect(),
        })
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

/// Writes tokens, and then the bounds of any pairs, to a file of the cache.
pub(super) struct Writer {
    folder: PathBuf,
    tokens: BufWriter<File>,
    /// Kept aside until the tokens end.
    bounds: Option<BufWriter<File>>,
    width: usize,
    count: usize,
    pairs: usize,
    largest: u32,
}

impl Writer {
    /// For tokens up to `limit`. Errors name `folder`.
    pub fn new(file: &File, limit: u32, folder: &Path) -> Result<Writer> {
        let mut file = file.try_clone().map_err(|error| unwritable(folder, error))?;
        file.seek(SeekFrom::Start(CACHED_TOKENS_START))
            .map_err(|error| unwritable(folder, error))?;
        let (tokens, width) = (BufWriter::new(file), if limit > u16::MAX.into() { 4 } else { 2 });
        Ok(Writer {
            folder: folder.into(),
            tokens,
            bounds: None,
            width,
            count: 0,
            pairs: 0,
            largest: 0,
        })
    }

    /// Adds running text, or a pair with so many tokens in its prompt.
    pub fn push(&mut self, tokens: &[u32], prompt: Option<usize>) -> Result<()> {
        self.write(tokens, prompt).map_err(|error| unwritable(&self.folder, error))
    }

    pub fn finish(self) -> Result<()> {
        let header = [self.width, self.count, self.pairs, self.largest as usize];
        let finish = || {
            let mut file = self.tokens.into_inner()?;
            if let Some(bounds) = self.bounds {
                let mut bounds = bounds.into_inner()?;
                bounds.rewind()?;
                io::copy(&mut bounds, &mut file)?;
            }
            file.write_all_at(words(header).as_flattened(), cache::HEADER_BYTES)
        };
        finish().map_err(|error| unwritable(&self.folder, error))
    }

    fn write(&mut self, tokens: &[u32], prompt: Option<usize>) -> io::Result<()> {
        if let Some(prompt) = prompt {
            let bounds = match &mut self.bounds {
                Some(bounds) => bounds,
                none => none.insert(BufWriter::new(tempfile::tempfile()?)),
            };
            bounds.write_all(
                words([0, prompt, tokens.len()].map(|it| self.count + it)).as_flattened(),
            )?;
            self.pairs += 1;
        }
        self.count += tokens.len();
        self.largest = tokens.iter().copied().fold(self.largest, u32::max);
        match self.width {
            2 => self.tokens.write_all(
                Vec::from_iter(tokens.iter().map(|&it| (it as u16).to_le_bytes())).as_flattened(),
            ),
            _ => self
                .tokens
                .write_all(Vec::from_iter(tokens.iter().map(|it| it.to_le_bytes())).as_flattened()),
        }
    }
}

fn words<const N: usize>(values: [usize; N]) -> [[u8; 8]; N] {
    values.map(|value| (value as u64).to_le_bytes())
}
