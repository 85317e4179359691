//! A thread that tells a rank's peers of its progress while it is busy with other things, and ends
//! a rank that hangs where no peer waits for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread;
use std::time::Duration;

use oarlock_core::Result;
use oarlock_core::progress::{self, Working};
use oarlock_launcher::activity::{Descendants, Threads};
use oarlock_launcher::rank::ProgressTimer;

use super::call::{CHECK_INTERVAL, Endpoint};
use super::{exit, failure};

/// Runs until the process ends, since a rank can hang after it has dropped its world.
pub(super) fn start(endpoint: Arc<Mutex<Endpoint>>, rank: usize, timeout: Duration) -> Result<()> {
    let beat = move || {
        let (mut threads, mut descendants) = (Threads::watch(), Descendants::default());
        let (mut timer, mut last) = (ProgressTimer::fallback(timeout), None);
        loop {
            thread::sleep(timer.interval());
            let is_busy = threads.have_worked();
            let progress = match endpoint.try_lock() {
                Ok(mut endpoint) => {
                    if is_busy && Working::is_under_way() {
                        progress::report_progress();
                    }
                    // The rank's next call reports any error in the link.
                    let _ = endpoint.announce();
                    // A rank that is ahead of a peer has a time-out of its own too.
                    (!endpoint.is_ahead()).then(|| endpoint.progress())
                }
                // A call has a time-out of its own, and tells the peers itself.
                Err(TryLockError::WouldBlock) => None,
                Err(TryLockError::Poisoned(_)) => Some(progress::count()),
            };
            let has_moved = std::mem::replace(&mut last, progress) != progress || last.is_none();
            // While no peer waits for it, a rank may be busy in its own code for any time.
            if timer.has_expired(has_moved || is_busy || descendants.have_worked()) {
                exit(&failure(format_args!(
                    "rank {rank} timed out: it has made no progress for more than {timeout:?}"
                )));
            }
        }
    };
    spawn("oarlock-heartbeat", beat)
}

/// Watches the peers of a rank that has skipped handshakes, and may be stuck waiting for its GPU.
/// `is_ahead` is set while one of them lags.
pub(super) fn watch_skipped(
    endpoint: Arc<Mutex<Endpoint>>,
    is_ahead: Arc<AtomicBool>,
    timeout: Duration,
) -> Result<()> {
    spawn("oarlock-skipped", move || {
        loop {
            // A call watches its peers itself.
            if let Ok(mut endpoint) = endpoint.try_lock() {
                endpoint.check_skipped().unwrap_or_else(|error| exit(&error));
                is_ahead.store(endpoint.is_ahead(), Ordering::Relaxed);
            }
            thread::sleep(CHECK_INTERVAL.min(timeout / 4));
        }
    })
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into()).spawn(body);
    thread.map(drop).map_err(|cause| failure(format_args!("cannot start a thread: {cause}")))
}
