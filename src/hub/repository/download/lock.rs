//! Letting one process download a file while the others wait.
//!
//! This only saves work, since each writes to a file of its own. So whoever cannot have the lock,
//! or has waited for a process that is stopped, goes ahead without it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const HEARTBEAT: Duration = Duration::from_millis(100);
/// A holder that gives no sign of life for so long is stopped, or has left its marker behind.
const SILENCE: Duration = Duration::from_secs(5);

/// While it lives, a thread holds the lock and keeps touching its file.
pub(super) struct DownloadLock {
    holder: Option<(Sender<()>, JoinHandle<()>)>,
    /// Stands for the lock on a file system that has none.
    marker: Option<PathBuf>,
}

impl DownloadLock {
    /// Waits for the lock. `position` tells how far its holder is, which may be another program.
    pub fn take(lock: &Path, mut position: impl FnMut() -> Option<u64>) -> Option<DownloadLock> {
        let (file, marker) = (create(lock).ok()?, lock.with_extension("lock.soft"));
        let (mut last_sign, mut since) = (None, Instant::now());
        loop {
            let is_silent = since.elapsed() > SILENCE;
            let watched = match file.try_lock() {
                Ok(()) => return DownloadLock::holding(file, None),
                Err(TryLockError::WouldBlock) if is_silent => return None,
                Err(TryLockError::WouldBlock) => lock,
                Err(TryLockError::Error(_)) => {
                    match File::options().write(true).create_new(!is_silent).open(&marker) {
                        Err(error) if error.kind() == ErrorKind::AlreadyExists => &marker,
                        opened => return DownloadLock::holding(opened.ok()?, Some(marker)),
                    }
                }
            };
            // Only opening a file makes NFS ask for its time again.
            let touched = File::open(watched).and_then(|it| it.metadata()?.modified()).ok();
            let sign = Some((touched, position()));
            if sign != last_sign {
                (last_sign, since) = (sign, Instant::now());
                crate::report_progress();
            }
            thread::sleep(HEARTBEAT / 2);
        }
    }

    fn holding(file: File, marker: Option<PathBuf>) -> Option<DownloadLock> {
        let (alive, ended) = mpsc::channel();
        let beat = move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                // Unlike setting its time, this is allowed on a file of another user.
                let _ = file.set_len(1).and_then(|()| file.set_len(0));
            }
        };
        let thread = thread::Builder::new().name("download".into()).spawn(beat).ok();
        Some(DownloadLock { holder: thread.map(|thread| (alive, thread)), marker })
    }
}

impl Drop for DownloadLock {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.holder.take() {
            drop(alive);
            let _ = thread.join();
        }
        if let Some(marker) = &self.marker {
            let _ = fs::remove_file(marker);
        }
    }
}

/// Opens a file for writing, and makes it and its folder if they are missing.
pub(super) fn create(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}
