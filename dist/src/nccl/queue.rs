//! A rank's communicators, and the transfers that they have queued.
//!
//! All groups share the GPU's one stream for transfers, so it never runs two NCCL kernels that could
//! wait for each other.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::mem::{Discriminant, discriminant};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use oarlock_core::spmd::Site;
use oarlock_core::{Error, Result};
use oarlock_kernels::cuda::{self, Gpu};
use oarlock_kernels::{Array, Device};

use super::api::{Action, Comm, Id, Op};
use super::watchdog::{LONG_GRACE, Limits, SHORT_GRACE, Wait, Watchdog, Watcher};
use crate::host::{exit, failure, lock};

/// How long NCCL gets to free its communicators.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// Left free whenever NCCL may allocate. A call that fails on one rank cannot be tried again.
const ROOM_FOR_NCCL: usize = 1 << 30;

pub(super) struct Queue {
    /// Inspects the transfers while the rank is busy elsewhere.
    _poller: Watcher,
    shared: Arc<Shared>,
}

struct Shared {
    device: Device,
    limits: Arc<Limits>,
    state: Mutex<State>,
    watchdog: Watchdog,
}

#[derive(Default)]
struct State {
    connections: BTreeMap<Vec<usize>, Connection>,
    /// Oldest first.
    pending: VecDeque<(Arc<cuda::Transfer>, Wait)>,
    failure: Option<Error>,
}

struct Connection {
    comm: Comm,
    /// The kind, peer and rough size of each op so far. NCCL allocates the buffers for a peer or an
    /// algorithm when an op first needs them.
    used: HashSet<(Discriminant<Action>, Option<usize>, u32)>,
}

impl Queue {
    /// `device` is a GPU. A transfer that breaks the `limits` ends them all.
    pub(super) fn start(device: &Device, limits: Limits) -> Result<Queue> {
        let limits = Arc::new(limits);
        let watchdog = Watchdog::start(limits.clone())?;
        let shared =
            Arc::new(Shared { device: device.clone(), limits, state: Mutex::default(), watchdog });
        let polled = shared.clone();
        // The rank's next call gets the error.
        let _poller = Watcher::start("oarlock-nccl", move || drop(polled.poll()))?;
        Ok(Queue { _poller, shared })
    }

    /// Whether these ranks have a communicator.
    pub(super) fn is_connected(&self, members: &[usize]) -> bool {
        lock(&self.shared.state).connections.contains_key(members)
    }

    /// Creates the communicator of these ranks, in which this one is at `place`.
    pub(super) fn connect(&self, members: &[usize], place: usize, id: Id) -> Result<()> {
        gpu(&self.shared.device).make_room(ROOM_FOR_NCCL)?;
        let call = Wait::new(self.peers(members.iter().copied()), LONG_GRACE, None);
        self.shared.attempt(Some(&call), |state| {
            let comm = Comm::join(id, place, members.len())?;
            state.connections.insert(members.into(), Connection { comm, used: HashSet::new() });
            Ok(())
        })
    }

    /// Queues ops as one transfer among connected `members`, which are ranks in the job. It does not
    /// wait for the GPU.
    ///
    /// # Safety
    ///
    /// The ops read only within the sources and results, and write only within the results,
    /// which nothing may share.
    pub(super) unsafe fn run(
        &self,
        members: &[usize],
        ops: &[Op],
        sources: &[Array],
        results: &mut [Array],
        site: Site,
    ) -> Result<()> {
        let (gpu, wait) = (gpu(&self.shared.device), self.wait_for(members, ops, site));
        if self.has_new(members, ops) {
            gpu.make_room(ROOM_FOR_NCCL)?;
        }
        self.shared.attempt(Some(&wait), |state| {
            let connection = state.connections.get_mut(members);
            let comm = &mut connection.ok_or_else(|| failure("NCCL is closed"))?.comm;
            // SAFETY: as the caller promises, and the GPU keeps kernels off those arrays meanwhile.
            let queued =
                gpu.transfer(sources, results, |stream| unsafe { comm.queue(ops, stream) })?;
            state.pending.push_back((queued, wait.again()));
            state.inspect(&self.shared.limits)
        })
    }

    fn has_new(&self, members: &[usize], ops: &[Op]) -> bool {
        let mut state = lock(&self.shared.state);
        let Some(Connection { used, .. }) = state.connections.get_mut(members) else {
            return false;
        };
        let before = used.len();
        for (action, span) in ops {
            used.insert((discriminant(action), action.peer(), span.elements.leading_zeros()));
        }
        used.len() > before
    }

    fn wait_for(&self, members: &[usize], ops: &[Op], site: Site) -> Wait {
        let ends: Option<Vec<_>> = ops.iter().map(|(it, _)| Some(members[it.peer()?])).collect();
        let peers = self.peers(ends.unwrap_or_else(|| members.into()));
        let is_short = peers.iter().all(|&peer| peer == peers[0])
            || ops.iter().any(|(it, _)| it.needs_everyone());
        Wait::new(peers, if is_short { SHORT_GRACE } else { LONG_GRACE }, Some(site))
    }

    fn peers(&self, ranks: impl IntoIterator<Item = usize>) -> Arc<[usize]> {
        ranks.into_iter().filter(|&rank| rank != self.shared.limits.rank).collect()
    }
}

impl Drop for Queue {
    /// Peers may still need what this rank has queued, so that is allowed to finish.
    fn drop(&mut self) {
        if thread::panicking() {
            let error = failure(format_args!("rank {} has panicked", self.shared.limits.rank));
            let _ = self.shared.attempt(None, |_| Err::<(), _>(error));
        }
        while let Ok(false) = self.shared.poll() {
            thread::sleep(Duration::from_millis(1));
        }
        lock(&self.shared.state).close(Comm::destroy);
    }
}

impl Shared {
    /// Runs `body` under the watchdog, unless something has failed. If it fails, everything does.
    ///
    /// `call` is what it may wait for. Without one, that is the oldest transfer.
    fn attempt<T>(
        &self,
        call: Option<&Wait>,
        body: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.failure {
            return Err(error.clone());
        }
        let wait = call.or(state.pending.front().map(|(_, oldest)| oldest));
        let watched = wait.map(|wait| self.watchdog.watch(wait));
        let result =
            gpu(&self.device).make_current().map_err(Error::from).and_then(|()| body(&mut state));
        drop(watched);
        result.inspect_err(|error| self.abort(&mut state, error))
    }

    /// Returns whether all transfers have ended.
    fn poll(&self) -> Result<bool> {
        if lock(&self.state).pending.is_empty() {
            return Ok(true);
        }
        self.attempt(None, |state| state.inspect(&self.limits).map(|()| state.pending.is_empty()))
    }

    /// Frees a host that waits for the GPU, and has it find the error in place of any result.
    fn abort(&self, state: &mut State, error: &Error) {
        gpu(&self.device).fail(oarlock_kernels::Error::Device(error.to_string()));
        state.failure = Some(error.clone());
        if !state.close(Comm::abort) {
            exit(error);
        }
    }
}

impl State {
    /// Forgets the transfers that have ended, and looks for errors and for one that never will.
    fn inspect(&mut self, limits: &Limits) -> Result<()> {
        self.connections.values_mut().try_for_each(|connection| connection.comm.poll())?;
        while let Some((oldest, wait)) = self.pending.front_mut() {
            if !oldest.is_complete()? {
                return wait.check(limits, || Ok(oldest.is_ready()?));
            }
            self.pending.pop_front();
            if let Some((_, next)) = self.pending.front_mut() {
                *next = next.again();
            }
        }
        Ok(())
    }

    /// Frees the communicators, and returns whether that ended in time. Each gets a thread, since
    /// freeing one can wait for the kernels of another.
    fn close(&mut self, how: fn(Comm) -> Result<()>) -> bool {
        let (working, all_done) = mpsc::channel::<()>();
        for Connection { comm, .. } in std::mem::take(&mut self.connections).into_values() {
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
