//! The stream on which a rank's transfers run, and the watch over them.
//!
//! All groups share the one stream, so a GPU never runs two NCCL kernels that could wait for each
//! other. A transfer starts after the kernels queued before it, and later kernels wait for it only
//! once they touch its results.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oarlock_core::spmd::Site;
use oarlock_core::{Error, Result};
use oarlock_kernels::cuda::{Arrival, Event, Gpu, Stream};
use oarlock_kernels::{Array, Device};

use super::api::{Comm, Id, Op};
use crate::host::{exit, failure};

/// How often the watchdog looks.
const ROUND: Duration = Duration::from_millis(50);
/// How long NCCL gets to free its communicators.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// The host runs ahead of the GPU, so the sources of unfinished transfers would pile up. Beyond
/// this many bytes, the kernels wait for the oldest instead.
const MOST_HELD_BYTES: usize = 256 << 20;

pub(super) struct Queue {
    shared: Arc<Shared>,
    /// Dropping the sender ends the thread.
    watchdog: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// One group of calls into NCCL.
pub(super) struct Transfer<'a> {
    /// The communicator's ranks in the job.
    pub members: &'a [usize],
    pub ops: Vec<Op>,
    /// What the ops read. They are kept until the transfer is over.
    pub sources: Vec<Array>,
    /// What they write, which nothing may share.
    pub results: &'a mut [Array],
    pub site: Site,
}

struct Shared {
    device: Device,
    rank: usize,
    timeout: Duration,
    /// Set while a peer has yet to queue its part. The hosts time that wait, and name the peer.
    is_ahead: Arc<AtomicBool>,
    state: Mutex<State>,
    /// Counts the times that the rank has taken the lock.
    entries: AtomicU64,
}

struct State {
    stream: Stream,
    /// Follows the kernels that come before a transfer.
    ready: Event,
    comms: BTreeMap<Vec<usize>, Comm>,
    /// Oldest first.
    pending: VecDeque<Pending>,
    /// When a transfer last ended, or the stream last had none.
    progress: Instant,
    failure: Option<Error>,
}

struct Pending {
    arrival: Arc<Arrival>,
    sources: Vec<Array>,
    site: Site,
}

impl Queue {
    /// `device` is a GPU. A transfer that takes longer than `timeout` ends them all.
    pub(super) fn start(
        device: &Device,
        rank: usize,
        timeout: Duration,
        is_ahead: Arc<AtomicBool>,
    ) -> Result<Queue> {
        let state = Mutex::new(State {
            stream: gpu(device).new_stream()?,
            ready: gpu(device).new_event()?,
            comms: BTreeMap::new(),
            pending: VecDeque::new(),
            progress: Instant::now(),
            failure: None,
        });
        let shared = Arc::new(Shared {
            device: device.clone(),
            rank,
            timeout,
            is_ahead,
            state,
            entries: 0.into(),
        });
        let (watched, (stop, stopped)) = (shared.clone(), mpsc::channel());
        let thread = (thread::Builder::new().name("oarlock-nccl".into()))
            .spawn(move || watched.watch(&stopped))
            .map_err(|cause| failure(format_args!("cannot start NCCL's watchdog: {cause}")))?;
        Ok(Queue { shared, watchdog: Some((stop, thread)) })
    }

    /// Whether these ranks have a communicator.
    pub(super) fn is_connected(&self, members: &[usize]) -> bool {
        self.shared.enter().comms.contains_key(members)
    }

    /// Creates the communicator of these ranks, in which this one is at `place`.
    pub(super) fn connect(&self, members: &[usize], place: usize, id: Id) -> Result<()> {
        self.shared.attempt(|state| {
            state.comms.insert(members.into(), Comm::join(id, place, members.len())?);
            Ok(())
        })
    }

    /// Queues a transfer between ranks that are connected. It does not wait for the GPU.
    ///
    /// # Safety
    ///
    /// The ops read only within the sources and results, and write only within the results.
    pub(super) unsafe fn run(&self, transfer: Transfer) -> Result<()> {
        let Transfer { members, ops, sources, results, site } = transfer;
        let gpu = gpu(&self.shared.device);
        self.shared.attempt(|state| {
            let comm = state.comms.get_mut(members).ok_or_else(|| failure("NCCL is closed"))?;
            gpu.stream().record(&state.ready)?;
            state.stream.wait(&state.ready)?;
            // SAFETY: the sources are held, and so not written, until the kernels' stream is past
            // the arrival. The results wait for it before any use, and before they are freed.
            unsafe { comm.queue(&ops, &state.stream) }?;
            let arrival = gpu.expect_arrival(&state.stream, results)?;
            state.release_sources(gpu);
            if state.pending.is_empty() {
                state.progress = Instant::now();
            }
            state.pending.push_back(Pending { arrival, sources, site });
            self.shared.inspect(state)
        })
    }
}

impl Drop for Queue {
    /// Peers may still need what this rank has queued, so that is allowed to finish.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.watchdog.take() {
            drop(stop);
            let _ = thread.join();
        }
        let idle = |state: &mut State| match thread::panicking() {
            true => Err(failure(format_args!("rank {} has panicked", self.shared.rank))),
            false => self.shared.inspect(state).map(|()| state.pending.is_empty()),
        };
        while let Ok(false) = self.shared.attempt(idle) {
            thread::sleep(Duration::from_millis(1));
        }
        self.shared.enter().close(Comm::destroy);
    }
}

impl Shared {
    fn enter(&self) -> MutexGuard<'_, State> {
        self.entries.fetch_add(1, Ordering::Relaxed);
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `body`, unless something has failed. If it fails, everything does.
    fn attempt<T>(&self, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.enter();
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
        gpu(&self.device).make_current()?;
        body(&mut state).inspect_err(|error| self.abort(&mut state, error))
    }

    /// Forgets the transfers that have ended, and looks for errors and for one that never does.
    fn inspect(&self, state: &mut State) -> Result<()> {
        state.comms.values_mut().try_for_each(Comm::poll)?;
        while let Some(oldest) = state.pending.front() {
            if oldest.arrival.is_complete()? {
                state.pending.pop_front();
                state.progress = Instant::now();
            } else if self.is_ahead.load(Ordering::Relaxed) {
                state.progress = Instant::now();
                break;
            } else if state.progress.elapsed() >= self.timeout {
                return Err(self.timed_out(Some(oldest.site)));
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Frees a host that waits for the GPU, and has it find the error in place of any result.
    fn abort(&self, state: &mut State, error: &Error) {
        gpu(&self.device).fail(oarlock_kernels::Error::Device(error.to_string()));
        state.failure = Some(error.clone());
        if !state.close(Comm::abort) {
            exit(error);
        }
    }

    fn watch(&self, stopped: &mpsc::Receiver<()>) {
        let mut last_entry = (0, Instant::now());
        while let Err(RecvTimeoutError::Timeout) = stopped.recv_timeout(ROUND) {
            let entries = self.entries.load(Ordering::Relaxed);
            if entries != last_entry.0 || self.is_ahead.load(Ordering::Relaxed) {
                last_entry = (entries, Instant::now());
            }
            match self.state.try_lock() {
                Ok(mut state) if state.failure.is_none() => {
                    if let Err(error) = self.inspect(&mut state) {
                        self.abort(&mut state, &error);
                    }
                    last_entry.1 = Instant::now();
                }
                // The rank is within NCCL, which no other thread may abort meanwhile.
                Err(TryLockError::WouldBlock) if last_entry.1.elapsed() >= self.timeout => {
                    exit(&self.timed_out(None))
                }
                Err(TryLockError::WouldBlock) => {}
                _ => return,
            }
        }
    }

    fn timed_out(&self, site: Option<Site>) -> Error {
        let (rank, limit) = (self.rank, self.timeout);
        let place = site.map(|site| format!(" at {site}")).unwrap_or_default();
        failure(format_args!("rank {rank} timed out after {limit:?} waiting for NCCL{place}"))
    }
}

impl State {
    /// Lets go of the sources that later kernels cannot overwrite too soon.
    fn release_sources(&mut self, gpu: &Gpu) {
        let (mut held_bytes, mut passed) = (0, false);
        for pending in self.pending.iter_mut().rev() {
            held_bytes += pending.sources.iter().map(Array::bytes).sum::<usize>();
            if held_bytes > MOST_HELD_BYTES && !passed {
                gpu.await_arrival(&pending.arrival);
            }
            passed |= pending.arrival.is_awaited();
            if passed {
                pending.sources.clear();
            }
        }
    }

    /// Frees the communicators, and returns whether that ended in time. Each gets a thread, since
    /// freeing one can wait for the kernels of another.
    fn close(&mut self, how: fn(Comm) -> Result<()>) -> bool {
        let (working, all_done) = mpsc::channel::<()>();
        for comm in std::mem::take(&mut self.comms).into_values() {
            let working = working.clone();
            let _ = thread::Builder::new().spawn(move || drop((how(comm), working)));
        }
        drop(working);
        all_done.recv_timeout(CLOSING_TIME) != Err(RecvTimeoutError::Timeout)
    }
}

fn gpu(device: &Device) -> &Gpu {
    Gpu::of(device).expect("a queue is started on a GPU")
}
