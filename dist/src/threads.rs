//! A job whose ranks are threads of this process.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::thread;

use oarlock_core::{Result, World, ensure};
use oarlock_kernels::Device;
use oarlock_launcher::rank::{DEFAULT_TIMEOUT, cores};

use crate::host::{self, lock, shm::Segment};

/// Runs `body` on this many ranks, each a thread with a CPU device of its own, and returns their
/// results in rank order.
///
/// Once a rank has returned or panicked, any rank that waits for it gets an error. The caller sees
/// the first error or panic, never those that follow from it.
///
/// ```
/// let ranks = oarlock_dist::run_on_threads(3, |world| Ok(world.rank()))?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # Ok::<(), oarlock_core::Error>(())
/// ```
pub fn run_on_threads<T: Send>(
    ranks: usize,
    body: impl Fn(World) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results: Vec<_> = (0..ranks).map(|_| Mutex::new(None)).collect();
    run(ranks, &|world| {
        let result = &results[world.rank()];
        let value = body(world)?;
        *lock(result) = Some(value);
        Ok(())
    })?;
    Ok(results.into_iter().filter_map(|result| result.into_inner().ok()?).collect())
}

/// As much as a process's main thread usually has.
const STACK_BYTES: usize = 8 << 20;

fn run(ranks: usize, body: &(dyn Fn(World) -> Result<()> + Sync)) -> Result<()> {
    ensure!(ranks > 0, "a job needs at least one rank");
    let segment = Segment::private(ranks)?;
    let threads = (cores() / ranks).max(1);
    let first_failure = Mutex::new(None);
    // The failure is noted before the peers can tell, so it comes ahead of its consequences.
    let finish = |rank: usize, outcome: thread::Result<Result<()>>| {
        if !matches!(outcome, Ok(Ok(()))) {
            lock(&first_failure).get_or_insert(outcome);
        }
        segment.mark_gone(rank);
    };
    let run_rank = |rank: usize| {
        let work = || {
            let device = Device::cpu(threads)?;
            let group = host::Group::world(segment.link(rank), device.clone(), DEFAULT_TIMEOUT);
            body(World::new(device, Arc::new(group)))
        };
        finish(rank, panic::catch_unwind(AssertUnwindSafe(work)));
    };
    thread::scope(|scope| {
        for rank in 0..ranks {
            let builder = thread::Builder::new().name(format!("rank {rank}"));
            if let Err(cause) =
                builder.stack_size(STACK_BYTES).spawn_scoped(scope, move || run_rank(rank))
            {
                let error = host::failure(format_args!("cannot start rank {rank}: {cause}"));
                finish(rank, Ok(Err(error)));
            }
        }
    });
    let outcome = lock(&first_failure).take().unwrap_or(Ok(Ok(())));
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
