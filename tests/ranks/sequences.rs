//! GPU ranks check a compiled graph's collectives once, and are still told what goes wrong later.

use std::time::{Duration, Instant};
use std::{env, thread};

use oarlock::{DType, Device, Replicate, Result, Shard, Tensor, World, compile, report_progress};
use oarlock_core::spmd::{Combine, Site};
use oarlock_kernels::Array;
use rustix::process::{Signal, getpid, kill_process};

use crate::failures::assert_says_once;
use crate::gpus::on_gpus;
use crate::harness::{Running, as_rank_on, assert_all_finish, here, run};

#[test]
fn sizes_may_change_between_runs_but_not_between_ranks() {
    as_rank_on(Device::Cuda, |world| {
        let mesh = world.mesh([("data", 3)])?;
        let gather =
            |(a, b): (Tensor, Tensor)| Ok((a.reshard([Replicate])?, b.reshard([Replicate])?));
        let gather = compile(gather).with_unknown_size("1", 0);
        let ones = |size| mesh.place([Shard(0)]).ones([size], DType::F32);
        for size in [6, 6, 6, 9, 9, 6, if world.rank() == 1 { 9 } else { 6 }] {
            let (_, b) = gather.call((ones(3)?, ones(size)?))?;
            assert_eq!(b.to_vec::<f32>()?, vec![1.0; size]);
            println!("gathered");
        }
        Ok(())
    });
    let Some(mut job) = on_gpus("nccl", 3, &[]) else { return };
    let job = run(&mut job);
    assert_eq!((job.status, job.stdout.matches("gathered").count()), (Some(1), 18), "{job:#?}");
    for call in ["all-gather of f32[6] at tests/ranks/seq", "rank 1 is in all-gather of f32[9] at"]
    {
        assert!(job.stderr.contains(call), "{job:#?}");
    }
}

const SITES: [Site; 2] = [std::panic::Location::caller(), std::panic::Location::caller()];

/// Runs two sums twice. Rank 1 does as `HOW` says before the last, for which rank 0 does not wait.
fn run_twice(world: World) -> Result<()> {
    let group = world.communicator();
    let sum = |length, site| -> Result<Vec<i32>> {
        let ones = Array::from_slice(world.device(), &vec![1; length], &[length])?;
        Ok(group.all_reduce(ones, Combine::Sum, site)?.to_vec()?)
    };
    for run in 0..2 {
        group.enter_graph(0);
        sum(1, here())?;
        let (mut site, began) = (SITES[0], Instant::now());
        match (run, world.rank(), &*env::var("HOW").unwrap()) {
            (1, 1, "disagree") => site = SITES[1],
            (1, 1, "stop") => kill_process(getpid(), Signal::STOP).unwrap(),
            (1, 1, "linger") => {
                while began.elapsed() < 2 * timeout() {
                    report_progress();
                    thread::sleep(Duration::from_millis(100));
                }
            }
            _ => {}
        }
        assert_eq!(sum(2, site)?, [2, 2]);
        group.leave_graph();
    }
    Ok(())
}

/// Long enough for the ranks to start.
fn timeout() -> Duration {
    Duration::from_secs(if crate::gpus::is_emulated() { 3 } else { 12 })
}

#[test]
fn a_rank_that_has_not_waited_names_a_peer_that_disagrees_or_stops_and_waits_for_a_slow_one() {
    as_rank_on(Device::Cuda, run_twice);
    let seconds = timeout().as_secs().to_string();
    let start = |how, seconds| {
        let mut job = on_gpus("nccl", 2, &["--timeout", seconds])?;
        job.env("HOW", how);
        Some(Running::start(job))
    };
    let jobs = [start("disagree", "60"), start("stop", &seconds), start("linger", &seconds)];
    let [Some(disagree), Some(stop), Some(linger)] = jobs else { return };
    let [a, b] = SITES.map(|site| format!("all-reduce (sum) of i32[2] at {site}"));
    assert_says_once(&disagree.finish(), 1, &format!("rank 0 is in {a}, but rank 1 is in {b}"));
    assert_says_once(&stop.finish(), 1, &format!("waiting for rank 1 to reach {a}"));
    assert_all_finish(&linger.finish(), 2);
}
