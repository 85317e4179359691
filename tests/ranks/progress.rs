//! `--timeout` runs only while a rank makes no progress, and then it runs wherever the rank is.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, hint, thread};

use oarlock::report_progress;
use oarlock_core::{DType, Result, World};
use rustix::process::{Signal, getpid, kill_process};

use crate::failures::assert_says_once;
use crate::harness::{BACKENDS, Running, as_rank, assert_all_finish, here, launch, launch_self};

/// Twice the time-out of the jobs that must go on.
const LONG: Duration = Duration::from_secs(4);

/// Keeps this rank occupied as `HOW` says.
fn linger(world: &World) -> Result<()> {
    let (how, began) = (env::var("HOW").unwrap(), Instant::now());
    let ones = world.mesh([("all", world.size())])?.replicated().ones([4], DType::F32)?;
    loop {
        match &*how {
            "report" | "compute" if began.elapsed() > LONG => return Ok(()),
            "report" => report_progress(),
            "compute" => drop(ones.exp()?),
            "stop" => kill_process(getpid(), Signal::STOP).unwrap(),
            "spin" => {
                hint::spin_loop();
                continue;
            }
            _ => {}
        }
        thread::sleep(Duration::from_millis(100));
    }
}

fn start(mut command: Command, how: &str) -> Running {
    command.env("HOW", how);
    Running::start(command)
}

#[test]
fn a_rank_that_makes_progress_is_waited_for_also_through_another() {
    as_rank(|world| {
        world.barrier()?;
        let (all, me) = (world.communicator(), world.rank());
        if me == 2 {
            linger(&world)?;
        }
        let mut pairs = [[1, 2], [0, 1]].into_iter().filter(|pair| pair.contains(&me));
        pairs.try_for_each(|pair| all.split(&pair, here())?.barrier(here()))
    });
    let jobs = (BACKENDS.iter().zip(["compute", "report"]))
        .map(|(backend, how)| start(launch_self(backend, 3, &["--timeout", "2"]), how));
    Vec::from_iter(jobs).into_iter().for_each(|job| assert_all_finish(&job.finish(), 3));
}

#[test]
fn a_rank_that_spins_or_sleeps_in_its_own_code_is_named() {
    as_rank(|world| {
        if world.rank() == 1 {
            linger(&world)?;
        }
        world.barrier()
    });
    let jobs = ["spin", "sleep"].map(|how| start(launch_self("shm", 2, &["--timeout", "1"]), how));
    for job in jobs {
        assert_says_once(&job.finish(), 1, "rank 0 timed out after 1s waiting for rank 1");
    }
}

#[test]
fn the_last_rank_is_named_if_it_hangs_and_left_alone_if_it_works() {
    as_rank(|world| {
        world.barrier()?;
        if world.rank() + 1 == world.size() { linger(&world) } else { Ok(()) }
    });
    let job = |backend, ranks, how| start(launch_self(backend, ranks, &["--timeout", "2"]), how);
    let mut hung = vec![
        (job("shm", 1, "stop"), "rank 0 timed out: it has been stopped"),
        (job("shm", 1, "sleep"), "rank 0 timed out: it has made no progress"),
        (job("shm", 2, "stop"), "rank 1 timed out: it has been stopped"),
    ];
    let mut working = Vec::new();
    for backend in BACKENDS {
        hung.push((job(backend, 2, "sleep"), "rank 1 timed out: it has made no progress"));
        working.push(job(backend, 2, "report"));
    }
    if cfg!(feature = "mpi") {
        hung.push((job("mpi", 2, "stop"), "waiting for rank 1 to exit"));
    }
    hung.into_iter().for_each(|(job, message)| assert_says_once(&job.finish(), 1, message));
    working.into_iter().for_each(|job| assert_all_finish(&job.finish(), 2));
}

#[test]
fn any_program_is_named_if_it_is_stopped_or_idles_after_its_peers() {
    let jobs = [
        ("sh -c 'kill -STOP $$'; true", "rank 1 timed out: it has been stopped"),
        ("sleep 600", "rank 1 timed out: others have finished"),
    ]
    .map(|(script, message)| {
        let mut command = launch("shm", 2, &["--timeout", "0.5"]);
        command.args(["sh", "-c", &format!("[ $RANK = 0 ] && exit; {script}")]);
        (Running::start(command), message)
    });
    jobs.into_iter().for_each(|(job, message)| assert_says_once(&job.finish(), 1, message));
}
