//! Streams and events, which only keep track of what is known to come after what.
//!
//! Work is done at once, so a missing wait would still give right results. Instead each stream has
//! a vector clock, and memory that NCCL uses is refused to any work whose clock is behind that use.
//! A query of an event orders nothing, since on a GPU its answer would depend on timing.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A stream's number, and how many pieces of work it has been given.
type Moment = (u64, u64);

/// The last piece of each stream's work that is known to come first.
#[derive(Clone, Default)]
struct Clock(BTreeMap<u64, u64>);

/// A range of a GPU's memory that some work reads or writes. As in `cuda.hpp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Access {
    pub start: usize,
    pub bytes: usize,
    pub writes: bool,
}

/// A stream or an event.
pub(crate) struct Marker {
    pub context: usize,
    number: u64,
    clock: Mutex<Clock>,
}

/// What the host has waited for. All that it queues later comes after that.
static HOST: Mutex<Clock> = Mutex::new(Clock(BTreeMap::new()));
/// The accesses of the transfers that the host has not waited for.
static TRANSFERS: Mutex<Vec<(Moment, Access)>> = Mutex::new(Vec::new());
/// The transfers that wait for a lost peer, with the address of their communicator.
static STUCK: Mutex<Vec<(Moment, usize)>> = Mutex::new(Vec::new());
/// Like the real driver's own lock, it is held by a call that waits for the whole GPU.
static DRIVER: Mutex<()> = Mutex::new(());

thread_local! {
    /// The last work that this thread queued, other than a transfer.
    static LAST_WORK: Cell<Moment> = const { Cell::new((0, 0)) };
}

impl Clock {
    fn has(&self, (stream, count): Moment) -> bool {
        self.0.get(&stream).copied().unwrap_or(0) >= count
    }

    fn merge(&mut self, other: &Clock) {
        for (&stream, &count) in &other.0 {
            let own = self.0.entry(stream).or_default();
            *own = count.max(*own);
        }
    }
}

impl Access {
    pub(crate) fn reading(start: usize, bytes: usize) -> Access {
        Access { start, bytes, writes: false }
    }

    pub(crate) fn writing(start: usize, bytes: usize) -> Access {
        Access { start, bytes, writes: true }
    }

    fn conflicts_with(&self, other: &Access) -> bool {
        let end = (self.start + self.bytes).min(other.start + other.bytes);
        (self.writes || other.writes) && self.start.max(other.start) < end
    }
}

pub(crate) const RACE: &str = "two streams use the same memory with no event between them";

impl Marker {
    pub(crate) fn new(context: usize) -> Marker {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        Marker { context, number: COUNT.fetch_add(1, Ordering::Relaxed), clock: Mutex::default() }
    }

    /// Moves an event to the end of a stream.
    pub(crate) fn record(&self, stream: &Marker) {
        *lock(&self.clock) = stream.now();
    }

    pub(crate) fn wait(&self, event: &Marker) {
        let other = event.now();
        lock(&self.clock).merge(&other);
    }

    pub(crate) fn is_complete(&self) -> bool {
        drop(lock(&DRIVER));
        let clock = self.now();
        !lock(&STUCK).iter().any(|&(moment, _)| clock.has(moment))
    }

    pub(crate) fn synchronize(&self) {
        while !self.is_complete() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let (clock, mut host) = (self.now(), lock(&HOST));
        host.merge(&clock);
        lock(&TRANSFERS).retain(|&(moment, _)| !host.has(moment));
    }

    /// Queues a kernel, and returns the accesses of the transfers that could run beside it.
    pub(crate) fn launch(&self) -> Vec<Access> {
        LAST_WORK.set(self.advance());
        self.concurrent()
    }

    /// Queues work whose accesses are known.
    pub(crate) fn queue(&self, accesses: &[Access]) -> Result<(), &'static str> {
        check(&self.launch(), accesses)
    }

    /// Queues a transfer. Nothing lists what earlier kernels used, so it must follow them all.
    pub(crate) fn transfer(&self, accesses: &[Access]) -> Result<(), &'static str> {
        if !(self.now().has(LAST_WORK.get()) || lock(&HOST).has(LAST_WORK.get())) {
            return Err("a transfer does not wait for the kernels that were queued before it");
        }
        check(&self.concurrent(), accesses)?;
        let moment = self.advance();
        lock(&TRANSFERS).extend(accesses.iter().map(|&access| (moment, access)));
        Ok(())
    }

    /// The stream's last work will not end until this communicator is [`abort`]ed.
    pub(crate) fn get_stuck(&self, comm: usize) {
        let moment = self.advance();
        lock(&STUCK).push((moment, comm));
    }

    fn concurrent(&self) -> Vec<Access> {
        let clock = self.now();
        let transfers = lock(&TRANSFERS);
        transfers.iter().filter(|(moment, _)| !clock.has(*moment)).map(|it| it.1).collect()
    }

    fn advance(&self) -> Moment {
        let mut clock = lock(&self.clock);
        let count = clock.0.entry(self.number).or_default();
        *count += 1;
        (self.number, *count)
    }

    fn now(&self) -> Clock {
        lock(&self.clock).clone()
    }
}

pub(crate) fn abort(comm: usize) {
    lock(&STUCK).retain(|&(_, other)| other != comm);
}

/// Waits for the whole GPU, as freeing memory may. It also may not, so that orders nothing.
pub(crate) fn free(start: usize, bytes: usize) -> Result<(), &'static str> {
    let _driver = lock(&DRIVER);
    while !lock(&STUCK).is_empty() {
        std::thread::sleep(Duration::from_millis(1));
    }
    let transfers = Vec::from_iter(lock(&TRANSFERS).iter().map(|it| it.1));
    check(&transfers, &[Access::writing(start, bytes)])
        .or(Err("memory is freed before the host has waited for a transfer that uses it"))
}

fn check(concurrent: &[Access], accesses: &[Access]) -> Result<(), &'static str> {
    let races = accesses.iter().any(|own| concurrent.iter().any(|it| it.conflicts_with(own)));
    if races { Err(RACE) } else { Ok(()) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
