//! Files that one process makes while any others wait, and that later runs use again.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

use super::text::fingerprint;
use crate::errors::in_file;
use crate::{Error, Result, progress};

/// A cache file starts with two `u64`: a fingerprint of its sources' sizes and times, and its length.
pub(super) const HEADER_BYTES: u64 = 16;
/// Sources of fewer bytes than this are quicker to read again than to keep.
const WORTH_KEEPING: u64 = 1 << 16;

/// Opens the sources of a cache file that is being made, and shows how far they have been read.
pub(super) struct Sources {
    bar: ProgressBar,
    /// Carries the position to the processes that wait.
    lock: Option<File>,
}

/// The file that `make` writes, after the header, from `sources` as `settings` say. There is one
/// for each list of sources and settings, which is made anew when a source has changed.
pub(super) fn get(
    folder: &Path,
    sources: &[&Path],
    settings: u64,
    make: impl FnOnce(&File, &Sources) -> Result<()>,
) -> Result<File> {
    let describe = |path: &&Path| {
        let found = || Ok::<_, io::Error>((path.canonicalize()?, path.metadata()?));
        let (path, it) = found().map_err(|error| in_file(path, error))?;
        Ok((path, (it.len(), [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()])))
    };
    let (paths, states): (Vec<PathBuf>, Vec<_>) =
        sources.iter().map(describe).collect::<Result<_>>()?;
    let (bytes, stamp) = (states.iter().map(|(bytes, _)| bytes).sum(), fingerprint(states));
    if bytes < WORTH_KEEPING {
        let file =
            tempfile::tempfile().map_err(|error| unwritable(&std::env::temp_dir(), error))?;
        return make(&file, &Sources { bar: ProgressBar::hidden(), lock: None }).map(|()| file);
    }

    let path =
        folder.join(format!("{:016x}", fingerprint((env!("CARGO_PKG_VERSION"), paths, settings))));
    if let Some(file) = current(&path, stamp) {
        return Ok(file);
    }
    let failed = |error| unwritable(folder, error);
    let template = "tokenizing [{bar:24}] {bytes}/{total_bytes}, {eta} left";
    let bar = progress::bar(bytes, template).unwrap_or_else(ProgressBar::hidden);
    fs::create_dir_all(folder).map_err(failed)?;
    let lock = open(&path.with_extension("lock")).map_err(failed)?;
    progress::wait_for_lock(&lock, &bar, || word(&lock, 0)).map_err(failed)?;
    if let Some(file) = current(&path, stamp) {
        return Ok(file);
    }

    // With one name, a killed process leaves nothing that the next does not replace.
    let partial = path.with_extension("incomplete");
    let (file, sources) = (open(&partial).map_err(failed)?, Sources { bar, lock: Some(lock) });
    let finish = || {
        let header = [stamp, file.metadata()?.len()].map(u64::to_le_bytes);
        file.write_all_at(header.as_flattened(), 0)?;
        file.sync_all()?;
        fs::rename(&partial, &path)
    };
    (file.set_len(0).map_err(failed))
        .and_then(|()| make(&file, &sources))
        .and_then(|()| finish().map_err(failed))
        .inspect_err(|_| drop(fs::remove_file(&partial)))?;
    Ok(file)
}

pub(super) fn unwritable(folder: &Path, error: io::Error) -> Error {
    in_file(folder, format!("the token cache cannot be written: {error}"))
}

/// The little-endian `u64` at this byte of a file.
pub(super) fn word(file: &File, at: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, at).ok().map(|()| u64::from_le_bytes(bytes))
}

fn current(path: &Path, stamp: u64) -> Option<File> {
    let file = File::open(path).ok()?;
    (word(&file, 0)? == stamp && word(&file, 8)? == file.metadata().ok()?.len()).then_some(file)
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

impl Sources {
    pub fn open(&self, path: &Path) -> Result<impl Read + '_> {
        Ok(Counted(super::open_file(path).map_err(|error| in_file(path, error))?, self))
    }
}

struct Counted<'a>(File, &'a Sources);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, Sources { bar, lock }) = (self.0.read(buffer)?, self.1);
        bar.inc(count as u64);
        if let Some(lock) = lock {
            // Only a display depends on it.
            let _ = lock.write_all_at(&bar.position().to_le_bytes(), 0);
        }
        Ok(count)
    }
}
