//! Encoded text in the cache: a header, the tokens, and then the bounds of any pairs.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::cache::{self, unwritable, word};
use super::summary::Summary;
use super::tokens::{DAMAGED, Pair, Part, Store};
use crate::Result;
use crate::errors::in_file;

/// After the cache's own header come three `u64`, for width, count and pairs, and then the summary.
const SUMMARY_START: u64 = cache::HEADER_BYTES + 24;
const TOKENS_START: u64 = SUMMARY_START + Summary::STORED_BYTES;

pub(super) struct Writer {
    folder: PathBuf,
    tokens: BufWriter<File>,
    /// Kept aside until the tokens end.
    bounds: Option<BufWriter<File>>,
    width: usize,
    count: usize,
    pairs: usize,
    of_tokens: Summary,
    of_bounds: Summary,
}

impl Writer {
    /// For tokens up to `limit`. Errors name `folder`.
    pub fn new(file: &File, limit: u32, folder: &Path) -> Result<Writer> {
        let mut file = file.try_clone().map_err(|error| unwritable(folder, error))?;
        file.seek(SeekFrom::Start(TOKENS_START)).map_err(|error| unwritable(folder, error))?;
        Ok(Writer {
            folder: folder.into(),
            tokens: BufWriter::new(file),
            bounds: None,
            width: if limit > u16::MAX.into() { 4 } else { 2 },
            count: 0,
            pairs: 0,
            of_tokens: Summary::default(),
            of_bounds: Summary::default(),
        })
    }

    /// Adds running text, or a pair whose prompt and completion start at these of its tokens.
    pub fn push(&mut self, tokens: &[u32], pair: Option<[usize; 2]>) -> Result<()> {
        self.write(tokens, pair).map_err(|error| unwritable(&self.folder, error))
    }

    pub fn finish(self) -> Result<()> {
        let summary = self.of_tokens.followed_by(self.of_bounds).stored();
        let header = [words([self.width, self.count, self.pairs]), summary].concat();
        let finish = || {
            let mut file = self.tokens.into_inner()?;
            if let Some(bounds) = self.bounds {
                let mut bounds = bounds.into_inner()?;
                bounds.rewind()?;
                io::copy(&mut bounds, &mut file)?;
            }
            file.write_all_at(&header, cache::HEADER_BYTES)
        };
        finish().map_err(|error| unwritable(&self.folder, error))
    }

    fn write(&mut self, tokens: &[u32], pair: Option<[usize; 2]>) -> io::Result<()> {
        if let Some([prompt, completion]) = pair {
            let bounds = match &mut self.bounds {
                Some(bounds) => bounds,
                none => none.insert(BufWriter::new(tempfile::tempfile()?)),
            };
            let pair: Pair = [0, prompt, completion, tokens.len()].map(|it| self.count + it);
            let bytes = words(pair);
            bounds.write_all(&bytes)?;
            self.of_bounds.add_bytes(&bytes);
            self.pairs += 1;
        }
        self.count += tokens.len();
        self.of_tokens.add_tokens(tokens);
        let bytes = match self.width {
            2 => {
                Vec::from_iter(tokens.iter().map(|&it| (it as u16).to_le_bytes())).into_flattened()
            }
            _ => Vec::from_iter(tokens.iter().map(|it| it.to_le_bytes())).into_flattened(),
        };
        self.tokens.write_all(&bytes)
    }
}

/// What a [`Writer`] wrote. Errors name `source`.
pub(super) fn written(source: &Path, file: File) -> Result<Part> {
    let header = [0, 8, 16].map(|at| word(&file, cache::HEADER_BYTES + at).map(|it| it as usize));
    let ([Some(width @ (2 | 4)), Some(count), Some(pairs)], Some(summary)) =
        (header, Summary::read(&file, SUMMARY_START))
    else {
        return Err(in_file(source, DAMAGED));
    };
    let store = Store::File { path: source.into(), file: Some(file), start: TOKENS_START, width };
    Ok(Part { store, count, pairs, summary, is_given: false })
}

fn words<const N: usize>(values: [usize; N]) -> Vec<u8> {
    values.map(|value| (value as u64).to_le_bytes()).concat()
}
