//! Tokens in memory, in token files and in the cache.
//!
//! Files are read a row at a time. Mapping them would count them toward resident memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::bounds::{Bounds, Census};
use super::selection::{Sample, Selection};
use super::summary::Summary;
use crate::errors::{in_file, invalid};
use crate::{Error, Result};

/// A corpus as one sequence of tokens. A [`Corpus`](super::Corpus) reads one from files.
#[derive(Debug, Clone)]
pub struct Tokens {
    /// Each with the position of its first token.
    parts: Arc<[(usize, Part)]>,
    files: usize,
    /// One side of a split has only some of the parts' records, or running text from `start` on.
    records: Selection,
    start: usize,
    count: usize,
    /// Tells such a side from the whole in the digest.
    side: Summary,
}

#[derive(Debug)]
pub(super) struct Part {
    pub store: Store,
    pub count: usize,
    /// Of the records, whose bounds and marks follow the tokens in a cache file.
    pub census: Census,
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

impl Tokens {
    /// The number of tokens.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The number of examples, such as pairs and conversations. It is 0 for running text.
    pub fn examples(&self) -> usize {
        if self.census().has_examples() { self.records() } else { 0 }
    }

    /// The tokens of the longest example or record of text, or 0 if there are none.
    pub fn longest(&self) -> Result<usize> {
        self.all_bounds().try_fold(0, |longest, it| Ok(it?.length.max(longest)))
    }

    /// Sets this share of the corpus apart, and gives the rest and that share.
    ///
    /// Examples are taken from all over the corpus, and always the same ones. Text is taken from
    /// its end, in whole records if it has them.
    pub fn split(self, share: f64) -> Result<(Tokens, Tokens)> {
        if self.side.digest() != Summary::default().digest() {
            return Err(invalid("the tokens are one side of a split, and cannot be split again"));
        }
        let (all, noun) = match self.records() {
            0 => (self.count, "tokens"),
            records => (records, self.noun()),
        };
        let size = ((all as f64 * share).round() as usize).max(1);
        if !(share > 0.0 && size < all) {
            return Err(self.error(format!("the data's {all} {noun} cannot be split at {share}")));
        }
        let (sample, rest) = (Sample { all, size }, all - size);
        let [kept, held] = match (self.records(), self.examples()) {
            (0, _) => [self.text_within(0..rest), self.text_within(rest..all)],
            (_, 0) => [self.texts_within(0..rest)?, self.texts_within(rest..all)?],
            _ => [self.only(Selection::Unsampled(sample))?, self.only(Selection::Sampled(sample))?],
        };
        let named = |mut tokens: Tokens, side: u64| {
            tokens.side.add_bytes([side, size as u64].map(u64::to_le_bytes).as_flattened());
            tokens
        };
        Ok((named(kept, 0), named(held, 1)))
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

    /// A checksum of all the tokens in order, and of which of them count. It does not depend on
    /// the files that they lie in. Checkpoints store it, so its definition must never change.
    pub fn digest(&self) -> u64 {
        let summaries = self.parts.iter().map(|(_, part)| part.summary);
        summaries.fold(Summary::default(), Summary::followed_by).followed_by(self.side).digest()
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

    /// Whether it has examples other than pairs, such as conversations.
    pub(crate) fn has_marks(&self) -> bool {
        self.census().marked > 0
    }

    /// Whether any of it comes from records.
    pub(crate) fn has_records(&self) -> bool {
        self.parts.iter().any(|(_, part)| part.census.records() > 0)
    }

    /// The number of examples or records of text, or 0 if some tokens are in none.
    pub(crate) fn records(&self) -> usize {
        self.records.len()
    }

    /// What messages call its records.
    pub(crate) fn noun(&self) -> &'static str {
        match self.census() {
            Census { pairs: 0, marked: 0, .. } => "texts",
            Census { texts: 0, marked: 0, .. } => "pairs",
            _ => "examples",
        }
    }

    pub(super) fn of_parts(parts: Vec<Part>, files: usize) -> Result<Tokens> {
        let is_all_records = matches!(&parts[..], [only] if only.census.loose_tokens == 0);
        if let Some(part) = parts.iter().find(|it| it.census.has_examples() && !is_all_records) {
            let own = if part.census.marked > 0 { "examples" } else { "pairs" };
            let other = if parts.len() > 1 { "token files" } else { "text files" };
            return Err(part.error(format!("{own} cannot be mixed with {other}")));
        }
        let records = if is_all_records { parts[0].census.records() } else { 0 };
        Ok(Tokens::whole(parts, files, records))
    }

    /// Where its running text starts among the tokens that [`get`](Tokens::get) takes.
    pub(super) fn start(&self) -> usize {
        self.start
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

    /// Of the record of this index.
    pub(super) fn bounds(&self, index: usize) -> Result<Bounds> {
        let record = self.records.get(index);
        Ok(self.parts[0].1.bounds(record..record + 1)?[0])
    }

    /// Of all its records in order, read a few at a time.
    pub(super) fn all_bounds(&self) -> impl Iterator<Item = Result<Bounds>> {
        const CHUNK: usize = 1 << 14;
        let stored = if self.records() > 0 { self.census().records() } else { 0 };
        let chunk = move |first: usize| {
            let all = (first..).zip(self.parts[0].1.bounds(first..stored.min(first + CHUNK))?);
            Ok(all.filter(|(record, _)| self.records.contains(*record)).map(|(_, bounds)| bounds))
        };
        (0..stored).step_by(CHUNK).map(chunk).flatten_ok()
    }

    /// So many marks, from this byte of all of them on.
    pub(super) fn marks(&self, at: usize, count: usize) -> Result<Vec<bool>> {
        let (part, mut bits) = (&self.parts[0].1, vec![0; count.div_ceil(8)]);
        part.read(&mut bits, part.bounds_at(part.census.records()) + at)?;
        Ok((0..count).map(|position| bits[position / 8] >> (position % 8) & 1 == 1).collect())
    }

    pub(super) fn error(&self, message: String) -> Error {
        match &self.parts[..] {
            [(_, part)] if self.files == 1 => part.error(message),
            _ => invalid(message),
        }
    }

    fn whole(parts: Vec<Part>, files: usize, records: usize) -> Tokens {
        let mut count = 0;
        let placed = |part: Part| {
            count += part.count;
            (count - part.count, part)
        };
        let (parts, records) =
            (parts.into_iter().map(placed).collect(), Selection::Range(0..records));
        Tokens { parts, files, records, start: 0, count, side: Summary::default() }
    }

    fn census(&self) -> Census {
        self.parts.first().map_or_else(Census::default, |(_, part)| part.census)
    }

    fn text_within(&self, tokens: Range<usize>) -> Tokens {
        Tokens { start: tokens.start, count: tokens.len(), ..self.clone() }
    }

    fn texts_within(&self, records: Range<usize>) -> Result<Tokens> {
        let tokens = self.bounds(records.start)?.start..self.bounds(records.end - 1)?.end();
        Ok(Tokens { records: Selection::Range(records), ..self.text_within(tokens) })
    }

    fn only(&self, records: Selection) -> Result<Tokens> {
        let tokens = Tokens { records, ..self.clone() };
        let count = tokens.all_bounds().map(|it| Ok(it?.length)).sum::<Result<_>>()?;
        Ok(Tokens { count, ..tokens })
    }
}

pub(super) const DAMAGED: &str = "its tokens in the cache are damaged; delete the cache";

impl<T: Into<u32>> FromIterator<T> for Tokens {
    fn from_iter<I: IntoIterator<Item = T>>(tokens: I) -> Tokens {
        let tokens: Vec<u32> = tokens.into_iter().map(T::into).collect();
        let (count, mut summary) = (tokens.len(), Summary::default());
        tokens.chunks(1 << 16).for_each(|chunk| summary.add_tokens(chunk));
        let (store, census) = (Store::Memory(tokens), Census::default());
        Tokens::whole(vec![Part { store, count, census, summary, is_given: true }], 0, 0)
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

    fn bounds(&self, records: Range<usize>) -> Result<Vec<Bounds>> {
        let mut stored = vec![[[0; 8]; 4]; records.len()];
        self.read(stored.as_flattened_mut().as_flattened_mut(), self.bounds_at(records.start))?;
        let read = |words: [[u8; 8]; 4]| {
            Bounds::read(words.map(|it| u64::from_le_bytes(it) as usize), self.count)
        };
        let bounds: Option<_> = stored.into_iter().map(read).collect();
        bounds.ok_or_else(|| self.error(DAMAGED.to_owned()))
    }

    /// How many bytes after the first token a record's bounds lie.
    fn bounds_at(&self, record: usize) -> usize {
        let width = if let Store::File { width, .. } = self.store { width } else { 0 };
        self.count * width + record * Bounds::STORED_BYTES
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
