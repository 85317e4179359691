//! A program that has opted in learns of a request to stop, on all ranks at the same step.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use oarlock::{Result, StopRequest, World};
use rustix::process::Signal;

use crate::harness::{BACKENDS, Running, as_rank, launch, launch_self, run_self, signal};

/// Steps until it is asked to stop. With `LINGER` set, it then never finishes saving.
pub fn step_until_stopped(world: World) -> Result<()> {
    let stop = StopRequest::watch(&world)?;
    world.barrier()?;
    println!("watching in {}", process::id());
    let mut steps = 0;
    while !stop.requested()? {
        steps += 1;
        thread::sleep(Duration::from_millis(1));
    }
    assert!(stop.requested()? && world.bytes_received() == 0);
    println!("stopped after {steps}");
    while env::var_os("LINGER").is_some() {
        thread::park();
    }
    Ok(())
}

#[track_caller]
pub fn assert_stop_together(job: &mut Running, ranks: usize) {
    let steps = job.expect(ranks, "stopped after ");
    assert!(steps.iter().all(|count| *count == steps[0]), "{steps:?}");
}

#[test]
fn a_signal_to_the_launcher_or_a_rank_or_both_stops_all_at_one_step() {
    as_rank(step_until_stopped);
    for backend in BACKENDS {
        for (kind, to_launcher, to_rank) in
            [(Signal::USR1, true, false), (Signal::INT, false, true), (Signal::TERM, true, true)]
        {
            let mut job = Running::start(launch_self(backend, 3, &[]));
            let pids = job.expect(3, "watching in ");
            if to_rank {
                signal(&pids[1], kind);
            }
            if to_launcher {
                job.signal(kind);
            }
            assert_stop_together(&mut job, 3);
            assert_eq!(job.status(), Some(0));
        }
    }
}

#[test]
fn a_script_around_the_program_does_not_get_in_the_way() {
    as_rank(step_until_stopped);
    let mut command = launch("shm", 2, &[]);
    run_self(command.args(["sh", "-c", "\"$@\"; exit $?", "sh"]));
    let mut job = Running::start(command);
    job.expect(2, "watching in ");
    job.signal(Signal::TERM);
    assert_stop_together(&mut job, 2);
    assert_eq!(job.status(), Some(0));
}

#[test]
fn a_second_signal_ends_all_with_no_restart() {
    as_rank(step_until_stopped);
    for (to_launcher, status) in [(true, 137), (false, 143)] {
        let mut command = launch_self("shm", 2, &["--max-restarts", "1"]);
        command.env("LINGER", "1");
        let mut job = Running::start(command);
        let pids = job.expect(2, "watching in ");
        let target = if to_launcher { job.pid() } else { pids[0].clone() };
        signal(&target, Signal::USR1);
        assert_stop_together(&mut job, 2);
        // Any sooner, it could pass for the first one, delivered twice.
        thread::sleep(Duration::from_millis(100));
        signal(&target, Signal::TERM);
        assert_eq!(job.status(), Some(status));
    }
}

#[test]
fn it_works_alone_and_directly_under_mpirun() {
    as_rank(step_until_stopped);
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "2"]);
    let under_mpirun = cfg!(feature = "mpi").then_some((mpirun, 2));
    for (mut command, ranks) in [(Command::new("env"), 1)].into_iter().chain(under_mpirun) {
        run_self(&mut command);
        let mut job = Running::start(command);
        job.expect(ranks, "watching in ");
        job.signal(Signal::USR1);
        assert_stop_together(&mut job, ranks);
        assert_eq!(job.status(), Some(0));
    }
}
