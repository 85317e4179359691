//! One save, in the background.
//!
//! A thread on each rank writes that rank's file into a draft directory, and then a receipt. A
//! thread on rank 0 waits for all the receipts, makes the manifest of them, and renames the draft.
//! The threads use only the file system, since the communicator belongs to the program.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oarlock_core::{Error, ErrorKind, Result};
use tempfile::NamedTempFile;

use super::directory::{self, Directory};
use super::files::{fault, warn};
use super::manifest::{self, Manifest};
use super::ranks::Ranks;
use super::retention::Retention;
use super::shard::{self, Written};
use super::snapshot::HeldPiece;

const RECEIPT: &str = ".receipt";
/// How long a network file system may take to show files that all ranks have written.
const FILE_SYSTEM_LAG: Duration = Duration::from_secs(90);
/// How long rank 0 waits for the others if the program drops the save unfinished.
const WAIT_ON_DROP: Duration = Duration::from_secs(1);

pub(super) struct Save {
    step: u64,
    writer: Task,
    committer: Task,
    /// Tells the committer how much longer to wait for receipts.
    time_left: Sender<Duration>,
}

/// Rank 0's part.
pub(super) struct Commit {
    pub directory: Directory,
    pub manifest: Manifest,
    pub ranks: usize,
    pub retention: Retention,
}

impl Save {
    pub fn start(
        step: u64,
        draft: PathBuf,
        rank: usize,
        pieces: Vec<HeldPiece>,
        commit: Option<Commit>,
    ) -> Result<Save> {
        let (time_left, orders) = mpsc::channel();
        let writer = Task::start(move || write(&draft, rank, pieces))?;
        let committer = match commit {
            Some(commit) => Task::start(move || commit.run(&orders))?,
            None => Task::Ended(Ok(())),
        };
        Ok(Save { step, writer, committer, time_left })
    }

    /// Whether some rank is still at work, and none has failed.
    pub fn is_running(&mut self, ranks: Ranks) -> Result<bool> {
        let outcomes = [self.writer.peek(), self.committer.peek()];
        let own = [outcomes.contains(&None), outcomes.contains(&Some(false))];
        let all = ranks.gather(&own.map(u8::from))?;
        Ok(all.iter().any(|flags| flags[0] == 1) && all.iter().all(|flags| flags[1] == 0))
    }

    /// Waits for the end, and returns the step.
    pub fn finish(mut self, ranks: Ranks) -> Result<u64> {
        let written = ranks.agree(self.writer.join());
        let _ = self.time_left.send(if written.is_ok() { FILE_SYSTEM_LAG } else { Duration::ZERO });
        let committed = self.committer.join();
        // The caller hears of a failure, so `drop` need not warn.
        self.committer = Task::Ended(Ok(()));
        let step = self.step;
        let reword = |error: Error| match error.kind() {
            ErrorKind::Transport => error,
            kind => Error::new(kind, format!("step {step} was not saved: {}", error.message())),
        };
        written.and_then(|()| ranks.agree(committed)).map(|()| step).map_err(reword)
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        let _ = self.writer.join();
        let _ = self.time_left.send(WAIT_ON_DROP);
        if let Err(cause) = self.committer.join() {
            warn(format_args!("step {} was not waited for, and is not saved: {cause}", self.step));
        }
    }
}

fn write(draft: &Path, rank: usize, pieces: Vec<HeldPiece>) -> Result<()> {
    let name = format!("rank-{rank}.safetensors");
    let path = draft.join(&name);
    let write = || -> io::Result<()> {
        let written = (!pieces.is_empty()).then(|| shard::write(draft, name, pieces));
        let text = serde_json::to_vec(&written.transpose()?)?;
        let mut unfinished = NamedTempFile::new_in(draft)?;
        unfinished.write_all(&text)?;
        Ok(unfinished.into_temp_path().persist(receipt(draft, rank))?)
    };
    write().map_err(|cause| fault(&path, cause))
}

fn receipt(draft: &Path, rank: usize) -> PathBuf {
    draft.join(format!("{rank}{RECEIPT}"))
}

impl Commit {
    fn run(mut self, orders: &Receiver<Duration>) -> Result<()> {
        let draft = self.directory.draft(self.manifest.step);
        let outcome = self.await_receipts(&draft, orders).and_then(|()| self.commit(&draft));
        if outcome.is_err() {
            directory::remove(&draft);
        }
        outcome
    }

    /// It lists the directory, since NFS remembers for long that a name was not there.
    fn await_receipts(&self, draft: &Path, orders: &Receiver<Duration>) -> Result<()> {
        let (mut pause, mut deadline) = (Duration::from_millis(1), None);
        loop {
            let names = directory::names(draft)?;
            let count = names.iter().filter(|name| name.ends_with(RECEIPT)).count();
            if count == self.ranks {
                return Ok(());
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                let message = format!("rank 0 sees the files of {count} of {} ranks", self.ranks);
                return Err(fault(draft, message));
            }
            match orders.recv_timeout(pause) {
                Ok(time_left) => deadline = Some(Instant::now() + time_left),
                Err(RecvTimeoutError::Disconnected) => deadline = Some(Instant::now()),
                Err(RecvTimeoutError::Timeout) => pause = (2 * pause).min(WAIT_ON_DROP / 10),
            }
        }
    }

    fn commit(&mut self, draft: &Path) -> Result<()> {
        for path in (0..self.ranks).map(|rank| receipt(draft, rank)) {
            let take = || -> io::Result<Option<Written>> {
                let written = serde_json::from_slice(&fs::read(&path)?)?;
                fs::remove_file(&path).map(|()| written)
            };
            let Some(Written { name, file, pieces }) = take().map_err(|it| fault(&path, it))?
            else {
                continue;
            };
            self.manifest.files.insert(name, file);
            for (path, piece) in pieces {
                self.manifest.tensors.entry(path).and_modify(|tensor| tensor.pieces.push(piece));
            }
        }
        let path = draft.join(manifest::NAME);
        let text = self.manifest.encode(&path)?;
        let write = |mut file: File| file.write_all(&text).and_then(|()| file.sync_all());
        File::create_new(&path).and_then(write).map_err(|cause| fault(&path, cause))?;
        self.directory.publish(self.manifest.step)?;
        self.retention.prune(&self.directory, self.manifest.step)
    }
}

/// A thread, or what came of it.
enum Task {
    Running(JoinHandle<Result<()>>),
    Ended(Result<()>),
}

impl Task {
    fn start(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Task> {
        let thread = thread::Builder::new().name("checkpoint".into()).spawn(work);
        thread.map(Task::Running).map_err(|cause| broken(&format!("cannot start: {cause}")))
    }

    /// Whether it succeeded, if it has ended.
    fn peek(&mut self) -> Option<bool> {
        match self {
            Task::Running(thread) if !thread.is_finished() => None,
            _ => Some(self.join().is_ok()),
        }
    }

    fn join(&mut self) -> Result<()> {
        let outcome = match std::mem::replace(self, Task::Ended(Ok(()))) {
            Task::Running(thread) => thread.join().unwrap_or_else(|_| Err(broken("panicked"))),
            Task::Ended(outcome) => outcome,
        };
        *self = Task::Ended(outcome.clone());
        outcome
    }
}

fn broken(how: &str) -> Error {
    Error::new(ErrorKind::Device, format!("the thread that writes a checkpoint {how}"))
}
