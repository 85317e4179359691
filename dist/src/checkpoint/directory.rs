//! The directory of checkpoints: its names, its lock, and the renames that change what it holds.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use oarlock_core::Result;
use serde::{Deserialize, Serialize};

use super::files::{fault, open_file, refusal, warn};
use super::manifest::{self, Manifest};
use super::ranks::Ranks;

const LOCK: &str = ".lock";
/// Starts the name of a checkpoint that is being written or deleted.
const UNFINISHED: &str = ".unfinished-";
/// The time that a killed job gets to let go of the lock, and a new file to show on another host.
const GRACE: Duration = Duration::from_secs(2);

/// A directory that this job has locked.
#[derive(Clone)]
pub(super) struct Directory {
    path: PathBuf,
    /// Names this job's drafts, so that a straggler from an earlier job cannot write into them.
    job: u64,
    _lock: Option<Arc<File>>,
}

/// Something that is named as a checkpoint.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub step: u64,
    pub name: String,
}

impl Directory {
    pub fn claim(ranks: Ranks, path: &Path) -> Result<Directory> {
        let mut held = None;
        let job = ranks.on_rank_0(|| {
            let job = RandomState::new().hash_one(std::process::id());
            held = Some(Arc::new(lock(path, job)?));
            Ok(job)
        })?;
        let is_ours = || {
            let mut mark = [0; 16];
            let read = open_file(&path.join(LOCK)).and_then(|mut it| it.read_exact(&mut mark));
            read.is_ok() && mark == *format!("{job:016x}").as_bytes()
        };
        let rank = ranks.world.rank();
        ranks.agree(match rank == 0 || eventually(is_ours) {
            true => Ok(()),
            false => Err(fault(
                path,
                format!(
                    "rank {rank} does not see what rank 0 writes here: checkpoints need a file \
                     system that all hosts share"
                ),
            )),
        })?;
        Ok(Directory { path: path.into(), job, _lock: held })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where a checkpoint lies until it is whole.
    pub fn draft(&self, step: u64) -> PathBuf {
        self.path.join(format!("{UNFINISHED}{:016x}-{step}", self.job))
    }

    /// Sets damaged checkpoints aside, clears what killed jobs left, and creates an empty draft.
    pub fn prepare(&self, step: u64, damaged: &[Entry]) -> Result<()> {
        for Entry { name, .. } in damaged.iter().filter(|entry| self.has_written(entry)) {
            self.set_aside(name, format!("damaged-{name}"))?;
        }
        // Move aside whatever has the new checkpoint's name, so that the save cannot fail on it.
        let name = name_of(step);
        if self.path.join(&name).symlink_metadata().is_ok() {
            let (path, aside) = (self.path.join(&name), self.set_aside(&name, format!("{name}~"))?);
            warn(format_args!("{} is in a checkpoint's way, and is now {aside}", path.display()));
        }
        for name in names(&self.path)?.iter().filter(|name| is_draft(name)) {
            remove(&self.path.join(name));
        }
        let draft = self.draft(step);
        fs::create_dir(&draft).map_err(|cause| fault(&draft, cause))
    }

    /// Makes a draft, whose files are on disk, a checkpoint.
    pub fn publish(&self, step: u64) -> Result<()> {
        let (draft, path) = (self.draft(step), self.path.join(name_of(step)));
        (sync(&draft).and_then(|()| fs::rename(&draft, &path)).and_then(|()| sync(&self.path)))
            .map_err(|cause| fault(&path, cause))
    }

    /// Whether it is a checkpoint, intact or not, with exactly a save's name, and not a link.
    pub fn has_written(&self, entry: &Entry) -> bool {
        let path = self.path.join(&entry.name);
        entry.name == name_of(entry.step) && !path.is_symlink() && is_checkpoint(&path)
    }

    /// Deletes a checkpoint. What others have put in its folder stays there.
    pub fn delete(&self, entry: &Entry, manifest: &Manifest) {
        let path = self.path.join(&entry.name);
        let own = || [manifest::NAME].into_iter().chain(manifest.files.keys().map(String::as_str));
        let is_own = |name: &String| name == manifest::NAME || manifest.files.contains_key(name);
        let deleted = if names(&path).is_ok_and(|names| names.iter().all(is_own)) {
            // A checkpoint that is half deleted should not have a checkpoint's name.
            let doomed = self.draft(entry.step);
            fs::rename(&path, &doomed).map(|()| remove(&doomed))
        } else {
            own().try_for_each(|name| unless_gone(fs::remove_file(path.join(name))))
        };
        if let Err(cause) = deleted {
            warn(format_args!("cannot delete {}: {cause}", path.display()));
        }
    }

    /// Renames to `aside`, or to the first longer name that is free, which it returns.
    fn set_aside(&self, name: &str, mut aside: String) -> Result<String> {
        while self.path.join(&aside).symlink_metadata().is_ok() {
            aside.push('~');
        }
        let path = self.path.join(name);
        unless_gone(fs::rename(&path, self.path.join(&aside)))
            .map_err(|cause| fault(&path, format!("cannot be set aside: {cause}")))?;
        Ok(aside)
    }
}

/// The checkpoints in a directory, newest first.
pub(super) fn list(path: &Path) -> Result<Vec<Entry>> {
    let entry = |name: String| Some(Entry { step: step_of(&name)?, name });
    let mut entries = Vec::from_iter(names(path)?.into_iter().filter_map(entry));
    entries.sort_by_key(|entry| (Reverse(entry.step), entry.name.clone()));
    Ok(entries)
}

pub(super) fn names(path: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    path.read_dir().and_then(|all| all.map(name).collect()).map_err(|cause| fault(path, cause))
}

/// Whether this is one checkpoint, whole or not, and not a directory of them.
pub(super) fn is_checkpoint(path: &Path) -> bool {
    let is_part = |name: &String| name.starts_with("rank-") && name.ends_with(".safetensors");
    names(path).is_ok_and(|names| names.iter().any(is_part)) || manifest::is_in(path)
}

/// What cannot be deleted only takes up room, which is no reason to stop a job.
pub(super) fn remove(path: &Path) {
    if let Err(cause) = unless_gone(fs::remove_dir_all(path)) {
        warn(format_args!("cannot delete {}: {cause}", path.display()));
    }
}

fn is_draft(name: &str) -> bool {
    let parts = name.strip_prefix(UNFINISHED).and_then(|rest| rest.split_once('-'));
    parts.is_some_and(|(job, step)| {
        job.len() == 16 && u64::from_str_radix(job, 16).is_ok() && step.parse::<u64>().is_ok()
    })
}

fn name_of(step: u64) -> String {
    format!("step-{step}")
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok()
}

/// Takes the lock, and writes the job's number into its file.
fn lock(path: &Path, job: u64) -> Result<File> {
    if is_checkpoint(path) {
        return Err(refusal(path, "this is one checkpoint; give the directory that holds it"));
    }
    let unwritable = |cause| fault(path, format!("checkpoints cannot be written here: {cause}"));
    create(path).map_err(unwritable)?;
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).open(path.join(LOCK));
    let file = file.map_err(unwritable)?;
    let try_lock = || match file.try_lock() {
        Ok(()) => true,
        Err(TryLockError::WouldBlock) => false,
        Err(TryLockError::Error(cause)) => {
            let path = path.display();
            warn(format_args!("{path} cannot be locked, so start no other job on it: {cause}"));
            true
        }
    };
    if !eventually(try_lock) {
        return Err(fault(path, "another job is writing its checkpoints here"));
    }
    let mark = format!("{job:016x}\n");
    file.write_all_at(mark.as_bytes(), 0).and_then(|()| file.sync_data()).map_err(unwritable)?;
    Ok(file)
}

/// Creates a directory and its parents so that they outlast a loss of power.
fn create(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|it| !it.exists()).count();
    fs::create_dir_all(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

fn sync(directory: &Path) -> io::Result<()> {
    match File::open(directory)?.sync_all() {
        // Some network and FUSE file systems have no such call for directories.
        Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => Ok(()),
        outcome => outcome,
    }
}

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) })
}

fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > GRACE {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}
