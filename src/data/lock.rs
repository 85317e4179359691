//! The lock that spares processes from all making one cache file. Nothing else depends on it, since
//! some file systems have no locks, and others keep them to each host.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;
use oarlock_core::progress::{self, report_progress};
use oarlock_launcher::rank::{self, ProgressTimer};

use crate::host;

const TICK: Duration = Duration::from_millis(50);

/// Its file has two `u64`, the holder's position and its count of progress, and then its name.
pub(super) struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Waits for as long as the holder makes progress, which `bar` shows. `None` if there are no locks.
    pub fn take(path: PathBuf, bar: &ProgressBar) -> io::Result<Option<Lock>> {
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        let timeout = rank::timeout()?;
        let (mut timer, mut last) = (ProgressTimer::new(timeout), Vec::new());
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => thread::sleep(TICK),
                Err(TryLockError::Error(_)) => return Ok(None),
            }
            // This wait has a time-out of its own, whose error says more than a peer's would.
            report_progress();
            // Opening the file anew makes NFS fetch it.
            let news = fs::read(&path).unwrap_or_default();
            news.first_chunk().into_iter().for_each(|&it| bar.set_position(u64::from_le_bytes(it)));
            if timer.has_expired(news != last) {
                let holder = news.get(16..).map_or("its holder".into(), String::from_utf8_lossy);
                let message = format!(
                    "timed out after {timeout:?} waiting for the token cache: {holder} makes no progress"
                );
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            last = news;
        }
        bar.reset();
        file.set_len(0)?;
        Ok(Some(Lock { path, _file: file }))
    }

    /// Runs `work`, and keeps those who wait informed meanwhile.
    pub fn during<T>(&self, bar: &ProgressBar, work: impl FnOnce() -> T) -> T {
        let name = own_name();
        let tell = || {
            let figures = [bar.position(), progress::count()].map(u64::to_le_bytes);
            // Closing the file makes NFS send it.
            let file = File::options().write(true).open(&self.path)?;
            file.write_all_at(&[figures.as_flattened(), name.as_bytes()].concat(), 0)
        };
        // If this fails, so will the work.
        let _ = tell();
        thread::scope(|scope| {
            let (_working, done) = mpsc::channel::<()>();
            scope.spawn(move || {
                while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                    let _ = tell();
                }
            });
            work()
        })
    }
}

fn own_name() -> String {
    const RANKS: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];
    let process = format!("process {} on {}", std::process::id(), host::name());
    match RANKS.iter().find_map(|name| std::env::var(name).ok()) {
        Some(rank) => format!("rank {rank} ({process})"),
        None => process,
    }
}
