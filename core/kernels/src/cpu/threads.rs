//! Shares a kernel's work among a device's threads, in a way that depends only on their number.

use std::ops::Range;
use std::sync::Mutex;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::lock;
use crate::error::ensure;
use crate::{Error, Result};

/// Waking a thread takes about as long as this many cheap element operations.
const LEAST_WORK: usize = 1 << 16;

const MOST_THREADS: usize = 4096;

pub(super) struct Threads {
    count: usize,
    /// The threads other than the caller's.
    workers: Option<ThreadPool>,
}

impl Threads {
    pub(super) fn new(count: usize) -> Result<Threads> {
        let allowed = (1..=MOST_THREADS).contains(&count);
        ensure!(allowed, "a CPU device takes 1 to {MOST_THREADS} threads, not {count}");
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(count - 1);
            builder.thread_name(|index| format!("oarlock-cpu-{index}")).build()
        };
        let workers = ((count > 1).then(start).transpose())
            .map_err(|error| Error::Device(format!("cannot start {count} threads: {error}")))?;
        Ok(Threads { count, workers })
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// How many threads `items` are worth, if each costs `work` cheap element operations.
    pub(super) fn parts(&self, items: usize, work: usize) -> usize {
        (items.saturating_mul(work) / LEAST_WORK).min(self.count).min(items).max(1)
    }

    /// Runs `task` on disjoint ranges that cover `0..items`.
    pub(super) fn split(
        &self,
        items: usize,
        work: usize,
        task: impl Fn(Range<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        let parts = self.parts(items, work);
        self.run(parts, &|part| task(share(items, parts, part)))
    }

    /// Runs `task` once for each of `0..parts`.
    pub(super) fn run(
        &self,
        parts: usize,
        task: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        let Some(workers) = self.workers.as_ref().filter(|_| parts > 1) else {
            return (0..parts).try_for_each(task);
        };
        let outcome = Mutex::new(Ok(()));
        let attempt = &|part| {
            if let Err(error) = task(part) {
                *lock(&outcome) = Err(error);
            }
        };
        workers.in_place_scope(|scope| {
            (1..parts).for_each(|part| scope.spawn(move |_| attempt(part)));
            attempt(0);
        });
        lock(&outcome).clone()
    }
}

/// One of `parts` nearly equal ranges of `0..items`.
pub(super) fn share(items: usize, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| part * (items / parts) + part.min(items % parts);
    start(part)..start(part + 1)
}

/// Cuts a range into pieces of `size`, and a shorter last one.
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
