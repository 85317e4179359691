//! Files that one process makes while any others wait, and that later runs use again.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::ProgressBar;
use oarlock_core::progress::Working;
use tempfile::NamedTempFile;

use super::lock::Lock;
use super::text::fingerprint;
use crate::errors::in_file;
use crate::files::open_file;
use crate::{Error, Result, host, progress, report_progress};

/// A cache file starts with two `u64`: a fingerprint of its sources' sizes and times, and its length.
pub(super) const HEADER_BYTES: u64 = 16;
/// Sources of fewer bytes than this are quicker to read again than to keep.
const WORTH_KEEPING: u64 = 1 << 16;

/// Ends the name of a file that is being made, after its key, its maker's host and process, and more.
const INCOMPLETE: &str = ".incomplete";
/// No maker leaves its file alone for this long.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

/// Opens the sources of a cache file that is being made, and shows how far they have been read.
pub(super) struct Sources(ProgressBar);

/// The file that `make` writes, after the header, from `sources` as `settings` say. There is one
/// for each list of sources and settings, which is made anew when a source has changed.
pub(super) fn get(
    folder: &Path,
    sources: &[&Path],
    settings: u64,
    make: impl FnOnce(&File, &Sources) -> Result<()>,
) -> Result<File> {
    let _working = Working::start();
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
        return make(&file, &Sources(ProgressBar::hidden())).map(|()| file);
    }

    let key = format!("{:016x}", fingerprint((env!("CARGO_PKG_VERSION"), paths, settings)));
    let path = folder.join(&key);
    if let Some(file) = current(&path, stamp) {
        return Ok(file);
    }
    let failed = |error| unwritable(folder, error);
    let template = "tokenizing [{bar:24}] {bytes}/{total_bytes}, {eta} left";
    let bar = progress::bar(bytes, template);
    fs::create_dir_all(folder).map_err(failed)?;
    let lock =
        Lock::take(path.with_extension("lock"), &bar).map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => in_file(folder, error),
            _ => failed(error),
        })?;
    if let Some(file) = current(&path, stamp) {
        return Ok(file);
    }

    // Others may be making it too, where locks do not reach them. So each has a file of its own.
    let host = format!("{:016x}", fingerprint(host::name()));
    remove_abandoned(folder, &key, &host);
    let partial = tempfile::Builder::new()
        .prefix(&format!("{key}.{host}.{}.", std::process::id()))
        .suffix(INCOMPLETE)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        .map_err(failed)?;
    let work = || {
        make(partial.as_file(), &Sources(bar.clone()))?;
        publish(partial, &path, stamp).map_err(failed)
    };
    match lock {
        Some(lock) => lock.during(&bar, work),
        None => work(),
    }
}

fn publish(partial: NamedTempFile, path: &Path, stamp: u64) -> io::Result<File> {
    let file = partial.as_file();
    let header = [stamp, file.metadata()?.len()].map(u64::to_le_bytes);
    file.write_all_at(header.as_flattened(), 0)?;
    file.sync_all()?;
    // NFS would take a file that is replaced away from the other hosts that read it.
    current(path, stamp).map_or_else(|| Ok(partial.persist(path)?), Ok)
}

/// Removes what killed processes have left. Whether one on another host lives cannot be seen.
fn remove_abandoned(folder: &Path, key: &str, host: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Some(stem) = name.strip_suffix(INCOMPLETE) else { continue };
        let has_ended = matches!(Vec::from_iter(stem.split('.'))[..], [_, place, process, _]
            if place == host && !Path::new("/proc").join(process).exists());
        let age = entry.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        if stem.starts_with(key) && (has_ended || age.is_some_and(|age| age > ABANDONED)) {
            // It only takes up room.
            let _ = fs::remove_file(entry.path());
        }
    }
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

impl Sources {
    pub fn open(&self, path: &Path) -> Result<impl Read + '_> {
        Ok(Counted(open_file(path).map_err(|error| in_file(path, error))?, self))
    }

    /// Says that so many more bytes have been read.
    pub fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
        report_progress();
    }
}

struct Counted<'a>(File, &'a Sources);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.advance(count as u64);
        Ok(count)
    }
}
