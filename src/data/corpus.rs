use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::cache::{self, Sources};
use super::encoder::{Encoder, Rules};
use super::files::decompressed;
use super::text::fingerprint;
use super::tokens::{Part, Writer};
use super::{RecordFields, Tokenizer, Tokens, open_file, user_cache};
use crate::Result;
use crate::errors::{in_file, invalid};

/// Files of training data, and how to read them.
///
/// | Name ends in | Holds |
/// |---|---|
/// | `.jsonl`, `.ndjson`, `.json` | A JSON object on each line: a text, or a prompt and a completion |
/// | `.bin` | Little-endian tokens: `u16`, or as llm.c's header says |
/// | `.u32` | Little-endian `u32` tokens |
/// | Anything else | Text |
///
/// Any of them may be compressed with gzip, and then end in `.gz` as well.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Corpus {
    /// Files and folders, in order. A folder stands for all below it that is not hidden, by name.
    pub paths: Vec<PathBuf>,
    /// What is taken from JSON records.
    pub fields: RecordFields,
    /// The token that follows each record, and stands between text files.
    pub end_of_text: Option<u32>,
    /// Where tokenized text is kept: by default `OARLOCK_CACHE`, or else `~/.cache/oarlock`.
    pub cache: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Hash)]
enum Format {
    Text,
    JsonLines,
    /// Raw tokens have this many bytes.
    Tokens {
        width: usize,
        compressed: bool,
    },
}

/// Token files past this many are opened for each read, to stay within the limit on open files.
const KEPT_OPEN: usize = 128;

impl Corpus {
    /// With the usual fields, no end-of-text token, and the default cache.
    pub fn new(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Corpus {
        let cache = std::env::var_os("OARLOCK_CACHE").filter(|it| !it.is_empty());
        Corpus {
            paths: paths.into_iter().map(|path| path.as_ref().into()).collect(),
            fields: RecordFields::default(),
            end_of_text: None,
            cache: cache.map_or_else(|| user_cache().join("oarlock"), PathBuf::from),
        }
    }

    /// Whether any of the files holds text, for which a tokenizer matters.
    pub fn has_text(&self) -> Result<bool> {
        Ok(self.files()?.iter().any(|(_, format)| format.is_text()))
    }

    /// All the tokens. Text is encoded with `tokenizer`, or else as its UTF-8 bytes, unless the
    /// cache has it. Of the processes that share a cache, one does that while the others wait.
    pub fn tokens(&self, tokenizer: Option<&Tokenizer>) -> Result<Tokens> {
        let (files, mut parts) = (self.files()?, Vec::new());
        let has_records = files.iter().any(|(_, format)| *format == Format::JsonLines);
        if self.fields != RecordFields::Usual && !has_records {
            return Err(invalid(
                "fields are named, but no data file ends in .jsonl, .ndjson or .json",
            ));
        }
        for group in files.chunk_by(|a, b| a.1.is_text() && b.1.is_text()) {
            let (path, format) = &group[0];
            parts.push(match *format {
                Format::Text | Format::JsonLines => self.encoded(group, tokenizer)?,
                Format::Tokens { width, compressed: true } => self.unpacked(path, width)?,
                Format::Tokens { width, compressed: false } => {
                    let file = open_file(path).map_err(|error| in_file(path, error))?;
                    let part = Part::of_token_file(path, file, 0, width)?;
                    if parts.len() < KEPT_OPEN { part } else { part.closed() }
                }
            });
        }
        Tokens::of_parts(parts, files.len())
    }

    fn encoded(&self, files: &[(PathBuf, Format)], tokenizer: Option<&Tokenizer>) -> Result<Part> {
        let (paths, formats): (Vec<&Path>, Vec<Format>) =
            files.iter().map(|(path, format)| (&**path, *format)).unzip();
        let settings =
            (formats, tokenizer.map(|it| it.fingerprint), &self.fields, self.end_of_text);
        let encode = |file: &File, sources: &Sources| {
            let start = tokenizer.map(Tokenizer::start_tokens).transpose()?.unwrap_or_default();
            let added = start.iter().copied().chain(self.end_of_text);
            let largest = added.chain(tokenizer.map(Tokenizer::largest_token)).max().unwrap_or(0);
            let mut writer = Writer::new(file, largest, &self.cache)?;
            let rules = Rules { tokenizer, fields: &self.fields, start, end: self.end_of_text };
            let mut encoder = Encoder::new(rules, &mut writer);
            let read = files.iter().try_for_each(|(path, format)| match format {
                Format::JsonLines => encoder.json_lines(path, sources.open(path)?),
                _ => encoder.text(path, sources.open(path)?),
            });
            // A fault in what is still queued comes before any that ended the reading.
            encoder.flush().and(read)?;
            writer.finish()
        };
        Part::of_cache(paths[0], cache::get(&self.cache, &paths, fingerprint(settings), encode)?)
    }

    fn unpacked(&self, path: &Path, width: usize) -> Result<Part> {
        let unpack = |mut file: &File, sources: &Sources| {
            let stream = sources.open(path)?;
            let copy = || {
                file.set_len(cache::HEADER_BYTES)?;
                file.seek(SeekFrom::End(0))?;
                io::copy(&mut decompressed(stream)?, &mut file)
            };
            copy().map(drop).map_err(|error| in_file(path, format!("unpacking failed: {error}")))
        };
        let file = cache::get(&self.cache, &[path], 0, unpack)?;
        Part::of_token_file(path, file, cache::HEADER_BYTES, width)
    }

    fn files(&self) -> Result<Vec<(PathBuf, Format)>> {
        let mut files = Vec::new();
        for path in &self.paths {
            let before = files.len();
            list(path, &mut files)?;
            if files.len() == before {
                return Err(in_file(path, "the folder has no files"));
            }
        }
        Ok(files)
    }
}

fn list(path: &Path, files: &mut Vec<(PathBuf, Format)>) -> Result<()> {
    let failed = |error| in_file(path, error);
    if !path.metadata().map_err(failed)?.is_dir() {
        files.push((path.into(), Format::of(path)?));
        return Ok(());
    }
    let names = path.read_dir().map_err(failed)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>().map_err(failed)?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    names.iter().try_for_each(|name| list(&path.join(name), files))
}

impl Format {
    fn of(path: &Path) -> Result<Format> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let (name, compressed) = name.strip_suffix(".gz").map_or((&*name, false), |it| (it, true));
        match name.rsplit_once('.').map_or("", |(_, ending)| ending) {
            "jsonl" | "ndjson" | "json" => Ok(Format::JsonLines),
            "bin" => Ok(Format::Tokens { width: 2, compressed }),
            "u32" => Ok(Format::Tokens { width: 4, compressed }),
            kind @ ("csv" | "tsv" | "parquet" | "arrow" | "npy" | "xlsx") => {
                Err(in_file(path, format!(".{kind} files are not read; convert it to JSON Lines")))
            }
            kind @ ("zip" | "tar" | "tgz" | "zst" | "xz" | "bz2") => {
                Err(in_file(path, format!(".{kind} files are not read; unpack it, or use gzip")))
            }
            _ => Ok(Format::Text),
        }
    }

    fn is_text(self) -> bool {
        matches!(self, Format::Text | Format::JsonLines)
    }
}
