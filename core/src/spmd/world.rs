use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use oarlock_kernels::{Array, Device, Element, MemoryUse, lock};

use crate::error::{Site, origin};
use crate::graph::Scopes;
use crate::spmd::Communicator;
use crate::spmd::faults::Suspect;
use crate::spmd::watch::Watch;
use crate::{Error, Mesh, Result};

/// This rank's handle on the job: its device, and its link to all the other ranks.
///
/// All state of a run lives here, so ranks can be threads of one process. Use a world, and its
/// tensors, from one thread at a time.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    device: Device,
    communicator: Arc<dyn Communicator>,
    /// What a dry run assumes of the busiest rank's experts.
    imbalance: f64,
    state: State,
}

/// All that changes during a run.
#[derive(Default)]
pub(super) struct State {
    pub bytes_received: AtomicU64,
    nodes_recorded: AtomicU64,
    /// How many values the meta device has been asked for, which it does not have.
    guesses: AtomicU64,
    /// What transfers are about at present.
    pub subject: AtomicU64,
    call: Mutex<Option<Call>>,
    source: Mutex<Option<&'static str>>,
    pub suspects: Mutex<Vec<Suspect>>,
    watch: Mutex<Watch>,
    scopes: Mutex<Scopes>,
    /// The thread of a collective that overlaps with kernels.
    pub background: Mutex<Option<JoinHandle<()>>>,
}

/// The user's call that is being carried out. Ops that others are composed of, and the ops of
/// gradients, are attributed to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Call {
    pub op: &'static str,
    pub site: Site,
    /// For an op of an imported model, its line and module there.
    pub source: Option<&'static str>,
    /// It was made within `allow_transfers`.
    pub allowed: bool,
    /// What is running is its gradient.
    pub gradient: bool,
}

impl World {
    /// Wraps a back end. Programs call `init` instead.
    #[doc(hidden)]
    pub fn new(device: Device, communicator: Arc<dyn Communicator>) -> World {
        World::assuming(device, communicator, 1.0)
    }

    pub(super) fn assuming(
        device: Device,
        communicator: Arc<dyn Communicator>,
        imbalance: f64,
    ) -> World {
        World(Arc::new(Shared { device, communicator, imbalance, state: State::default() }))
    }

    /// This rank's index, from 0.
    pub fn rank(&self) -> usize {
        self.0.communicator.rank()
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.0.communicator.size()
    }

    /// What carries tensors between ranks: `shm`, `mpi` or `nccl`.
    pub fn backend(&self) -> &'static str {
        self.0.communicator.backend()
    }

    /// Arranges all ranks in a grid with these named axes, the last varying fastest.
    /// Every rank must call it.
    #[track_caller]
    pub fn mesh<S: AsRef<str>>(&self, axes: impl IntoIterator<Item = (S, usize)>) -> Result<Mesh> {
        let axes = axes.into_iter().map(|(name, size)| (name.as_ref().to_owned(), size));
        let site = Location::caller();
        Mesh::new(self, axes.collect(), site)
            .map_err(|error| error.locate(site, |message| format!("mesh: {message}")))
    }

    /// Returns once every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.0.communicator.barrier(Location::caller())
    }

    /// The tensor bytes that this rank has received from others so far.
    ///
    /// An all-reduce of `n` bytes among `k` ranks counts as `2n(k - 1)/k`.
    pub fn bytes_received(&self) -> u64 {
        self.0.state.bytes_received.load(Relaxed)
    }

    /// Lets this rank's GPU round the factors of `f32` products to TF32, which keeps ten bits of the
    /// mantissa and runs on tensor cores. It is off at first, and a CPU has no such products.
    pub fn allow_tf32(&self, is_allowed: bool) {
        oarlock_kernels::cuda::Gpu::of(self.device()).inspect(|gpu| gpu.allow_tf32(is_allowed));
    }

    /// What this rank's tensors take up on its device.
    pub fn memory_use(&self) -> MemoryUse {
        self.0.device.memory_use()
    }

    /// Every rank's list, in rank order. Their lengths may differ. It does not count as traffic.
    #[doc(hidden)]
    pub fn gather_lists<T: Element>(&self, own: &[T], site: Site) -> Result<Vec<Vec<T>>> {
        let lengths = self.concatenated(&[own.len() as i64], &vec![1; self.size()], site)?;
        let lengths = Vec::from_iter(lengths.into_iter().map(|length| length as usize));
        let mut all = self.concatenated(own, &lengths, site)?.into_iter();
        Ok(lengths.iter().map(|&length| all.by_ref().take(length).collect()).collect())
    }

    fn concatenated<T: Element>(&self, own: &[T], lengths: &[usize], site: Site) -> Result<Vec<T>> {
        if lengths.iter().all(|&length| length == 0) {
            return Ok(Vec::new());
        }
        let (hosts, device) =
            self.communicator().hosts().unwrap_or((&**self.communicator(), self.device()));
        let own = Array::from_slice(device, own, &[own.len()])?;
        Ok(hosts.all_gather(&own, lengths, site)?.to_vec()?)
    }

    #[doc(hidden)]
    pub fn communicator(&self) -> &Arc<dyn Communicator> {
        &self.0.communicator
    }

    #[doc(hidden)]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn is(&self, other: &World) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn state(&self) -> &State {
        &self.0.state
    }

    /// A number greater than that of every node recorded before.
    pub(crate) fn next_node_id(&self) -> u64 {
        self.0.state.nodes_recorded.fetch_add(1, Relaxed)
    }

    pub(crate) fn count_read(&self) {
        self.0.state.guesses.fetch_add(self.device().is_meta().into(), Relaxed);
    }

    pub(crate) fn imbalance(&self) -> f64 {
        self.0.imbalance
    }

    pub(crate) fn guesses(&self) -> u64 {
        self.0.state.guesses.load(Relaxed)
    }

    pub(crate) fn current_call(&self) -> Option<Call> {
        *lock(&self.0.state.call)
    }

    /// The line to which a transfer is attributed.
    #[track_caller]
    pub(crate) fn site(&self) -> Site {
        self.current_call().map_or(Location::caller(), |call| call.site)
    }

    /// Until the result is dropped, this is the current call.
    pub(crate) fn enter(&self, call: Call) -> impl Drop + use<> {
        let (shared, earlier) = (self.0.clone(), lock(&self.0.state.call).replace(call));
        defer(move || *lock(&shared.state.call) = earlier)
    }

    /// Attributes the errors and transfers of the ops in `body` to a line of an imported model.
    #[doc(hidden)]
    pub fn with_source<T>(&self, source: &str, body: impl FnOnce() -> T) -> T {
        let earlier = lock(&self.0.state.source).replace(interned(source));
        let _restore = defer(|| *lock(&self.0.state.source) = earlier);
        body()
    }

    pub(crate) fn source(&self) -> Option<&'static str> {
        *lock(&self.0.state.source)
    }

    pub(crate) fn watch(&self) -> MutexGuard<'_, Watch> {
        lock(&self.0.state.watch)
    }

    pub(crate) fn scopes(&self) -> MutexGuard<'_, Scopes> {
        lock(&self.0.state.scopes)
    }
}

impl Call {
    /// Gives an error this call's op and line, unless it has a line already.
    pub fn blame(self, error: Error) -> Error {
        let of = if self.gradient { "gradient of " } else { "" };
        error.locate_call((self.site, self.source), |it| format!("{of}{}: {it}", self.op))
    }

    pub fn origin(self) -> String {
        origin(self.site, self.source)
    }
}

/// Like Rust's own lines, those of a model last as long as the process. Each is stored once.
fn interned(text: &str) -> &'static str {
    static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut texts = lock(&TEXTS);
    let kept = texts.get(text).copied().unwrap_or_else(|| text.to_owned().leak());
    texts.insert(kept);
    kept
}

/// Calls `undo` when the result is dropped, so also after an error or a panic.
#[must_use]
pub(crate) fn defer(undo: impl FnMut()) -> impl Drop {
    struct Guard<F: FnMut()>(F);
    impl<F: FnMut()> Drop for Guard<F> {
        fn drop(&mut self) {
            (self.0)();
        }
    }
    Guard(undo)
}
