//! The ranks' output on its way to the launcher's own, and to log files.
//!
//! Writing happens on a thread of its own, so that signals still work when a reader stalls.

mod printer;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::control::{Ending, Report};
use crate::error::context;
use crate::options::Options;
use printer::Printer;

/// How often lines that were held back are looked at.
const TICK: Duration = Duration::from_millis(50);

/// A log file, if any, for each rank.
pub(crate) type Logs = Vec<Option<Arc<(PathBuf, File)>>>;

pub(crate) struct Output {
    reports: mpsc::Sender<(usize, Report)>,
    culprit: oneshot::Sender<Option<usize>>,
    closed: watch::Receiver<bool>,
    thread: JoinHandle<()>,
}

impl Output {
    pub(crate) fn start(mut logs: Logs) -> Output {
        let (reports, mut queue) = mpsc::channel(64);
        let (culprit, verdict) = oneshot::channel();
        let (close, closed) = watch::channel(false);
        let thread = spawn_blocking(move || {
            let terminals = [io::stdout().is_terminal(), io::stderr().is_terminal()];
            let (mut stdout, mut stderr) = (io::stdout(), io::stderr());
            let mut printer = Printer::new(logs.len(), [&mut stdout, &mut stderr], terminals);
            let runtime = Handle::current();
            loop {
                match runtime.block_on(async { tokio::time::timeout(TICK, queue.recv()).await }) {
                    Ok(Some((rank, Report::Output(stream, bytes)))) => {
                        log(&mut logs[rank], &bytes);
                        printer.write(rank, stream, &bytes, Instant::now());
                    }
                    Ok(Some((rank, Report::Ended(ending)))) => printer.end(rank, ending),
                    Ok(None) => break,
                    Err(_) => {}
                }
                printer.tick(Instant::now());
                if printer.is_closed() {
                    close.send_replace(true);
                }
            }
            printer.finish(verdict.blocking_recv().ok().flatten());
        });
        Output { reports, culprit, closed, thread }
    }

    /// Where to send what each rank's watchdog reports.
    pub(crate) fn reports(&self) -> mpsc::Sender<(usize, Report)> {
        self.reports.clone()
    }

    /// Records how a rank of another node ended, with no wait for a stalled reader.
    pub(crate) fn note_end(&self, rank: usize, ending: Ending) {
        let reports = self.reports();
        tokio::spawn(async move { reports.send((rank, Report::Ended(ending))).await });
    }

    /// Waits until the reader of standard output has left.
    pub(crate) async fn closed(&mut self) {
        let _ = self.closed.wait_for(|&closed| closed).await;
    }

    /// Prints all that is left, once no sender remains, and how the `culprit` rank failed.
    pub(crate) async fn finish(self, culprit: Option<usize>) {
        drop(self.reports);
        // Both fail only if the thread has panicked, which it has said itself.
        let _ = self.culprit.send(culprit);
        let _ = self.thread.await;
    }
}

/// Only this launcher's own ranks get one.
pub(crate) fn open_logs(options: &Options) -> io::Result<Logs> {
    let (ranks, own) = (options.size(), options.own_ranks());
    let Some(directory) = &options.log_dir else { return Ok(vec![None; ranks]) };
    let cannot_create = |path: &Path| context(format!("cannot create {}", path.display()));
    fs::create_dir_all(directory).map_err(cannot_create(directory))?;
    let open = |rank| {
        let path = directory.join(format!("rank-{rank}.log"));
        let file = File::create(&path).map_err(cannot_create(&path))?;
        Ok(Some(Arc::new((path, file))))
    };
    (0..ranks).map(|rank| if own.contains(&rank) { open(rank) } else { Ok(None) }).collect()
}

/// Prints a message of the launcher's own. Unlike `eprintln!`, it survives a closed stream.
pub(crate) fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("launch: {message}\n").as_bytes());
}

/// A full disk ends the log, not the job.
fn log(log: &mut Option<Arc<(PathBuf, File)>>, bytes: &[u8]) {
    if let Some((path, file)) = log.as_deref()
        && let Err(cause) = (&*file).write_all(bytes)
    {
        say(format_args!("no longer writing {}: {cause}", path.display()));
        *log = None;
    }
}
