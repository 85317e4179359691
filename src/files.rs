//! Reading files, whole or line by line, and replacing them atomically.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use tempfile::NamedTempFile;

use crate::Result;
use crate::errors::in_file;

/// The most bytes in a file of settings, such as `config.json`.
pub(crate) const LARGEST_SETTINGS: u64 = 1 << 20;
/// The most bytes in a file that lists tokens or tensors.
pub(crate) const LARGEST_TABLE: u64 = 128 << 20;
/// The most bytes in a line of data.
pub(crate) const LONGEST_LINE: usize = 16 << 20;
/// What follows a file's name in the names of its temporary files.
pub(crate) const TEMPORARY: &str = ".draft-";

/// Opens a file that every rank can read for itself. From a pipe, each would get another part.
pub(crate) fn open_file(path: &Path) -> io::Result<File> {
    // Asked before opening, which waits for ever on a pipe that has no writer.
    match path.metadata()? {
        found if found.is_file() => File::open(path),
        found if found.is_dir() => Err(io::Error::other("this is a folder, not a file")),
        _ => Err(io::Error::other("this is a pipe or a device; save its contents to a file")),
    }
}

/// A whole file of at most `limit` bytes.
pub(crate) fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let failed = |error| in_file(path, error);
    let (file, mut bytes) = (open_file(path).map_err(failed)?, Vec::new());
    if file.metadata().map_err(failed)?.len() > limit {
        return Err(in_file(path, format!("the file is past the limit of {} MiB", limit >> 20)));
    }
    file.take(limit).read_to_end(&mut bytes).map_err(failed).map(|_| bytes)
}

/// Reads UTF-8, or whatever a byte-order mark announces, with CRLF as LF.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    let (text, encoding, malformed) = UTF_8.decode(&bytes);
    let bad = |it: char| it == '\0' || (malformed && it == char::REPLACEMENT_CHARACTER);
    match text.find(bad) {
        Some(position) => {
            Err(in_file(path, not_text(text[..position].matches('\n').count() + 1, encoding)))
        }
        None => Ok(text.replace("\r\n", "\n")),
    }
}

/// An empty file beside `path`, to be persisted there. It has the permissions of any new file.
pub(crate) fn temporary_for(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(TEMPORARY);
    fs::create_dir_all(folder)?;
    tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(".incomplete")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

/// The folder in which this user's programs keep their caches.
pub(crate) fn user_cache() -> PathBuf {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|it| !it.is_empty());
    chosen.map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
}

/// What a stream holds, whether or not gzip has compressed it.
pub(crate) fn decompressed<'a>(stream: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut stream = BufReader::with_capacity(1 << 16, stream);
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(stream))),
        _ => Box::new(stream),
    })
}

/// The text of a stream, decoded as by [`read_text`], with one line in memory at a time.
pub(crate) struct Lines<'a> {
    reader: Box<dyn BufRead + 'a>,
    encoding: &'static Encoding,
    line: Vec<u8>,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn new(stream: impl Read + 'a) -> Result<Lines<'a>, String> {
        let failed = |error| unreadable(1, error);
        let mut bytes = decompressed(stream).map_err(failed)?;
        let mark = Encoding::for_bom(bytes.fill_buf().map_err(failed)?);
        let encoding = mark.map_or(UTF_8, |(encoding, _)| encoding);
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Lines { reader: Box::new(BufReader::new(text)), encoding, line: Vec::new(), number: 0 })
    }

    /// The next line's number and text, with its line end.
    pub fn next(&mut self) -> Result<Option<(usize, &str)>, String> {
        self.line.clear();
        self.number += 1;
        let number = self.number;
        match (&mut self.reader).take(LONGEST_LINE as u64 + 1).read_until(b'\n', &mut self.line) {
            Ok(0) => return Ok(None),
            Ok(..=LONGEST_LINE) => {}
            Ok(_) => {
                return Err(format!(
                    "line {number} is past the limit of {} MiB",
                    LONGEST_LINE >> 20
                ));
            }
            Err(error) => return Err(unreadable(number, error)),
        }
        if self.line.ends_with(b"\r\n") {
            self.line.swap_remove(self.line.len() - 2);
        }
        // The decoder of UTF-16 reports a fault only by this character.
        let replaced =
            |line: &str| self.encoding != UTF_8 && line.contains(char::REPLACEMENT_CHARACTER);
        match str::from_utf8(&self.line) {
            Ok(line) if !line.contains('\0') && !replaced(line) => Ok(Some((number, line))),
            _ => Err(not_text(number, self.encoding)),
        }
    }
}

fn unreadable(line: usize, error: io::Error) -> String {
    format!("line {line} cannot be read: {error}")
}

fn not_text(line: usize, encoding: &'static Encoding) -> String {
    format!("line {line} is not {} text; save the file as UTF-8", encoding.name())
}
