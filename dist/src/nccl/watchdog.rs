//! Decides when a wait for NCCL will never end.
//!
//! NCCL does not report that a peer on the same host has exited, so that is learnt from the hosts'
//! link. And any call into NCCL or the driver can block behind a transfer that is stuck, so the
//! thread that watches over those calls makes none itself.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oarlock_core::Result;
use oarlock_core::spmd::Site;

use crate::host::{exit, failure, lock};

/// How often a [`Watcher`] looks.
const ROUND: Duration = Duration::from_millis(50);
/// A peer may exit as soon as its own part of a transfer is done. This rank's then ends shortly.
pub(super) const SHORT_GRACE: Duration = Duration::from_secs(3);
/// For a wait that may also be for something else, such as a third rank that is late.
pub(super) const LONG_GRACE: Duration = Duration::from_secs(30);

pub(super) struct Limits {
    pub rank: usize,
    pub timeout: Duration,
    /// Takes a rank of the job.
    pub has_exited: Box<dyn Fn(usize) -> bool + Send + Sync>,
    /// Set while a peer has yet to queue its part. The hosts time that wait, and name the peer.
    pub is_ahead: Arc<AtomicBool>,
}

/// A transfer that has yet to end, or a call that has yet to return.
pub(super) struct Wait {
    began: Instant,
    /// When its time-out started.
    since: Instant,
    /// How long it may go on after one of its peers has exited.
    grace: Duration,
    peers: Arc<[usize]>,
    site: Option<Site>,
    /// The first of them that was found to have exited, and when.
    exited: Option<(usize, Instant)>,
}

impl Wait {
    pub(super) fn new(peers: Arc<[usize]>, grace: Duration, site: Option<Site>) -> Wait {
        let now = Instant::now();
        Wait { began: now, since: now, grace, peers, site, exited: None }
    }

    /// The same wait, starting now.
    pub(super) fn again(&self) -> Wait {
        Wait::new(self.peers.clone(), self.grace, self.site)
    }

    /// Fails if it is hopeless. Until it `is_ready`, it waits for this rank's kernels, not for peers.
    pub(super) fn check(
        &mut self,
        limits: &Limits,
        is_ready: impl FnOnce() -> Result<bool>,
    ) -> Result<()> {
        let Limits { rank, timeout, has_exited, is_ahead } = limits;
        if is_ahead.load(Ordering::Relaxed) {
            self.since = Instant::now();
        }
        let waited = self.since.elapsed();
        if self.exited.is_none() && self.began.elapsed() >= ROUND && is_ready()? {
            let peer = self.peers.iter().find(|&&peer| has_exited(peer));
            self.exited = peer.map(|&peer| (peer, Instant::now()));
        }
        let place = || self.site.map(|site| format!(" at {site}")).unwrap_or_default();
        match self.exited {
            Some((peer, when)) if when.elapsed() >= self.grace || waited >= *timeout => {
                Err(failure(format_args!(
                    "rank {peer} has exited, but rank {rank} waits for it in NCCL{}",
                    place()
                )))
            }
            None if waited >= *timeout => Err(failure(format_args!(
                "rank {rank} timed out after {timeout:?} waiting for NCCL{}",
                place()
            ))),
            _ => Ok(()),
        }
    }
}

/// Ends the process if a call is stuck, since no other thread may abort NCCL during one.
pub(super) struct Watchdog {
    call: Arc<Mutex<Option<Wait>>>,
    _watcher: Watcher,
}

/// A call that the [`Watchdog`] watches until this is dropped.
pub(super) struct Watched<'a>(&'a Watchdog);

impl Watchdog {
    pub(super) fn start(limits: Arc<Limits>) -> Result<Watchdog> {
        let call = Arc::new(Mutex::new(None::<Wait>));
        let watched = call.clone();
        let _watcher = Watcher::start("oarlock-watchdog", move || {
            let verdict = lock(&watched).as_mut().map(|wait| wait.check(&limits, || Ok(true)));
            if let Some(Err(error)) = verdict {
                exit(&error);
            }
        })?;
        Ok(Watchdog { call, _watcher })
    }

    /// It watches one call at a time. That may also block behind this rank's own kernels.
    pub(super) fn watch(&self, call: &Wait) -> Watched<'_> {
        *lock(&self.call) = Some(Wait { grace: LONG_GRACE, ..call.again() });
        Watched(self)
    }
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        *lock(&self.0.call) = None;
    }
}

/// A thread that looks at something once a round, until this is dropped.
pub(super) struct Watcher(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub(super) fn start(name: &str, look: impl Fn() + Send + 'static) -> Result<Watcher> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            while let Err(RecvTimeoutError::Timeout) = stopped.recv_timeout(ROUND) {
                look();
            }
        });
        let failed = |cause| failure(format_args!("cannot start NCCL's watchdog: {cause}"));
        Ok(Watcher(Some((stop, thread.map_err(failed)?))))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
