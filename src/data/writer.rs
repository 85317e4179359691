//! Encoded data in the cache: a header, the tokens, the bounds of the records, and then the marks of
//! the tokens that count.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::Example;
use super::bounds::{Bounds, Census, Kind};
use super::cache::{self, unwritable, word};
use super::summary::Summary;
use super::tokens::{DAMAGED, Part, Store};
use crate::Result;
use crate::errors::{ensure, in_file};

/// After the cache's own header come the width, the count and the census, and then the summary.
const HEADER_WORDS: usize = 6;
const SUMMARY_START: u64 = cache::HEADER_BYTES + 8 * HEADER_WORDS as u64;
const TOKENS_START: u64 = SUMMARY_START + Summary::STORED_BYTES;

pub(super) struct Writer {
    folder: PathBuf,
    tokens: BufWriter<File>,
    bounds: Aside,
    marks: Aside,
    width: usize,
    count: usize,
    census: Census,
    of_tokens: Summary,
    /// Of what says which tokens count. The bounds of texts are not in it.
    of_targets: Summary,
}

/// Bytes that wait in a file of their own until the tokens end.
#[derive(Default)]
struct Aside {
    file: Option<BufWriter<File>>,
    length: usize,
}

impl Writer {
    /// For tokens up to `limit`. Errors name `folder`.
    pub fn new(file: &File, limit: u32, folder: &Path) -> Result<Writer> {
        let mut file = file.try_clone().map_err(|error| unwritable(folder, error))?;
        file.seek(SeekFrom::Start(TOKENS_START)).map_err(|error| unwritable(folder, error))?;
        Ok(Writer {
            folder: folder.into(),
            tokens: BufWriter::new(file),
            bounds: Aside::default(),
            marks: Aside::default(),
            width: if limit > u16::MAX.into() { 4 } else { 2 },
            count: 0,
            census: Census::default(),
            of_tokens: Summary::default(),
            of_targets: Summary::default(),
        })
    }

    /// Adds running text that is no record, or a pair whose prompt and completion start at these of
    /// its tokens.
    pub fn push(&mut self, tokens: &[u32], pair: Option<[usize; 2]>) -> Result<()> {
        let Some([prompt, completion]) = pair else {
            self.census.loose_tokens += tokens.len();
            return self.write_tokens(tokens);
        };
        let positions = [0, prompt, completion, tokens.len()].map(|it| self.count + it);
        self.of_targets.add_bytes(&words(positions));
        self.census.pairs += 1;
        self.record(self.count, tokens, Kind::Pair { prompt, completion })
    }

    /// Adds a record of running text. If it `shares_start`, its first token is the last that was
    /// written, and is not among `tokens`.
    pub fn text(&mut self, tokens: &[u32], shares_start: bool) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        self.census.texts += 1;
        self.record(self.count - usize::from(shares_start), tokens, Kind::Text { shares_start })
    }

    /// Adds an example in which any tokens may count. Its first has nothing before it, and cannot.
    pub fn example(&mut self, Example { tokens, counted }: &Example) -> Result<()> {
        let mut marks = vec![0u8; tokens.len().div_ceil(8)];
        let targets = (1..tokens.len()).filter(|&position| counted[position]);
        targets.clone().for_each(|position| marks[position / 8] |= 1 << (position % 8));
        let first_target = targets.min().unwrap_or(tokens.len());
        let kind = Kind::Marked { first_target, marks: self.marks.length };
        self.marks.write(&marks).map_err(|error| unwritable(&self.folder, error))?;
        self.of_targets.add_bytes(&words([self.count, tokens.len()]));
        self.of_targets.add_bytes(&marks);
        self.census.marked += 1;
        self.record(self.count, tokens, kind)
    }

    pub fn finish(self) -> Result<()> {
        let Census { texts, pairs, marked, loose_tokens } = self.census;
        let sizes = words([self.width, self.count, texts, pairs, marked, loose_tokens]);
        let header = [sizes, self.of_tokens.followed_by(self.of_targets).stored()].concat();
        let finish = || {
            let mut file = self.tokens.into_inner()?;
            self.bounds.append_to(&mut file)?;
            self.marks.append_to(&mut file)?;
            file.write_all_at(&header, cache::HEADER_BYTES)
        };
        finish().map_err(|error| unwritable(&self.folder, error))
    }

    fn record(&mut self, start: usize, tokens: &[u32], kind: Kind) -> Result<()> {
        self.write_tokens(tokens)?;
        let bounds = Bounds { start, length: self.count - start, kind };
        self.bounds.write(&words(bounds.stored())).map_err(|error| unwritable(&self.folder, error))
    }

    fn write_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        self.count += tokens.len();
        self.of_tokens.add_tokens(tokens);
        let bytes = match self.width {
            2 => {
                let token = self.of_tokens.largest;
                ensure!(
                    token <= u16::MAX.into(),
                    "token {token} is outside the model's vocabulary"
                );
                Vec::from_iter(tokens.iter().map(|&it| (it as u16).to_le_bytes())).into_flattened()
            }
            _ => Vec::from_iter(tokens.iter().map(|it| it.to_le_bytes())).into_flattened(),
        };
        self.tokens.write_all(&bytes).map_err(|error| unwritable(&self.folder, error))
    }
}

impl Aside {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length += bytes.len();
        match &mut self.file {
            Some(file) => file.write_all(bytes),
            none => none.insert(BufWriter::new(tempfile::tempfile()?)).write_all(bytes),
        }
    }

    fn append_to(self, target: &mut File) -> io::Result<()> {
        let Some(file) = self.file else { return Ok(()) };
        let mut file = file.into_inner()?;
        file.rewind()?;
        io::copy(&mut file, target).map(drop)
    }
}

/// What a [`Writer`] wrote. Errors name `source`.
pub(super) fn written(source: &Path, file: File) -> Result<Part> {
    let size = |index| word(&file, cache::HEADER_BYTES + 8 * index as u64).map(|it| it as usize);
    let header: Option<Vec<usize>> = (0..HEADER_WORDS).map(size).collect();
    let (Some(&[width @ (2 | 4), count, texts, pairs, marked, loose_tokens]), Some(summary)) =
        (header.as_deref(), Summary::read(&file, SUMMARY_START))
    else {
        return Err(in_file(source, DAMAGED));
    };
    let store = Store::File { path: source.into(), file: Some(file), start: TOKENS_START, width };
    let census = Census { texts, pairs, marked, loose_tokens };
    Ok(Part { store, count, census, summary, is_given: false })
}

fn words<const N: usize>(values: [usize; N]) -> Vec<u8> {
    values.map(|value| (value as u64).to_le_bytes()).concat()
}
