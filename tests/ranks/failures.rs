//! Ranks that fail, leave or disagree end the job, with one message that names the cause.

use std::process::Command;
use std::{env, panic, thread};

use oarlock_core::spmd::Combine;
use oarlock_core::{Error, ErrorKind, Result, World};
use oarlock_dist::{Device, init, run_on_threads};
use oarlock_kernels::{Array, DType};
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{BACKENDS, Finished, as_rank, here, is_rank, launch_self, run, run_self};

/// Rank 1 does as `how` says while the others wait for it.
fn misbehave(world: World, how: &str) -> Result<()> {
    let group = world.communicator();
    group.barrier(here())?;
    if world.rank() == 1 {
        match how {
            "panic" => panic!("the root cause"),
            "error" => return Err(Error::new(ErrorKind::Input, "the root cause")),
            "die" => kill_process(getpid(), Signal::KILL).unwrap(),

            "disagree" => group.barrier(here())?,
            "return" => return Ok(()),
            _ => {}
        }
    }
    group.barrier(here())
}

#[track_caller]
pub fn assert_says_once(job: &Finished, status: i32, message: &str) {
    let as_expected = job.status == Some(status) && job.stderr.matches(message).count() == 1;
    assert!(as_expected, "expected status {status} and one `{message}`: {job:#?}");
}

#[test]
fn on_threads_the_caller_sees_the_root_cause() {
    let outcome = |how| run_on_threads(3, |world| misbehave(world, how));
    assert_eq!(outcome("error").unwrap_err().to_string(), "the root cause");
    let payload = panic::catch_unwind(|| outcome("panic")).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"the root cause"));
    let error = outcome("return").unwrap_err();
    assert!(error.to_string().starts_with("rank 1 has exited, but rank"), "{error}");
    assert_eq!(run_on_threads(0, |_| Ok(())).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn in_processes_the_user_sees_the_root_cause() {
    as_rank(|world| misbehave(world, &env::var("HOW").unwrap()));
    for backend in BACKENDS {
        for (how, status, message) in [
            ("panic", 101, "[rank 1] the root cause"),
            ("error", 1, "[rank 1] error: the root cause"),
            ("die", 137, "launch: rank 1 was killed by signal 9 (SIGKILL)"),
            ("return", 1, "rank 1 has exited, but rank 0 waits for it in barrier at tests/ranks/"),
            ("disagree", 1, "ranks disagree: rank 0 is in barrier at tests/ranks/failures.rs:"),
        ] {
            let job = run(launch_self(backend, 2, &[]).env("HOW", how));
            assert_says_once(&job, status, message);
            assert!(job.stderr.matches("error:").count() <= 1, "{job:#?}");
        }
    }
}

#[test]
fn a_rank_that_makes_no_progress_is_named_after_the_timeout() {
    as_rank(|world| match world.rank() {
        0 => world.communicator().barrier(here()),
        _ => loop {
            thread::park();
        },
    });
    for backend in BACKENDS {
        let job = run(&mut launch_self(backend, 2, &["--timeout", "0.2"]));
        assert_says_once(&job, 1, "rank 0 timed out after 200ms waiting for rank 1 in barrier");
    }
}

#[test]
fn a_rank_that_never_joins_is_named() {
    if is_rank() && env::var("RANK").unwrap() == "1" {
        return;
    }
    as_rank(|world| world.communicator().barrier(here()));
    for backend in BACKENDS {
        assert_says_once(&run(&mut launch_self(backend, 2, &[])), 1, "rank 1 has exited");
    }
}

#[test]
fn a_rank_joins_only_once() {
    as_rank(|_| init(Device::Cpu).map(drop));
    assert_says_once(&run(&mut launch_self("shm", 1, &[])), 1, "call init only once");
}

#[test]
fn every_kind_of_disagreement_is_an_error_on_every_rank() {
    let sites = [here(), here()];
    let site = sites[0];
    let cases = [
        ("site", &*format!("failures.rs:{}:{}, but rank 1", site.line(), site.column())),
        ("kind", "rank 1 is in barrier"),
        ("size", "rank 1 is in all-reduce (sum) of f32[0]"),
        ("dtype", "rank 1 is in all-reduce (sum) of i32[4]"),
        ("combine", "rank 1 is in all-reduce (max)"),
        ("root", "from another root"),
        ("counts", "cut otherwise"),
        ("group", "in another group"),
        ("message", "rank 1 is in send or receive of f32["),
    ];
    for (case, expected) in cases {
        run_on_threads(2, |world| {
            let (group, me) = (world.communicator(), world.rank());
            let zeros = |dtype, length| Array::zeros(world.device(), dtype, &[length]);
            let data = zeros(DType::F32, 4)?;
            let sum = |data, site| group.all_reduce(data, Combine::Sum, site).map(drop);
            let result = match (case, me) {
                ("site", _) => sum(data, sites[me]),
                ("kind", 1) => group.barrier(site),
                ("size", 1) => sum(zeros(DType::F32, 0)?, site),
                ("dtype", 1) => sum(zeros(DType::I32, 4)?, site),
                ("combine", 1) => group.all_reduce(data, Combine::Max, site).map(drop),
                ("root", _) => group.broadcast(data, me, site).map(drop),
                ("counts", _) => group.reduce_scatter(&data, &[me, 4 - me], site).map(drop),
                ("group", _) => group.split(&[me, 1 - me], site)?.barrier(site),
                ("message", _) => {
                    group.exchange(DType::F32, &[(1 - me, data)], &[(1 - me, 5)], here()).map(drop)
                }
                _ => sum(data, site),
            };
            let error = result.expect_err(case);
            assert_eq!(error.kind(), ErrorKind::Transport);
            assert!(error.to_string().contains(expected), "{case}: {error}");
            assert_eq!(group.barrier(site).unwrap_err().to_string(), error.to_string());
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn alone_a_program_is_one_rank_but_as_one_of_several_tasks_it_never_is() {
    as_rank(|world| {
        println!(
            "rank {} of {}, terminal: {}",
            world.rank(),
            world.size(),
            oarlock_dist::on_terminal()
        );
        Ok(())
    });
    let with = |variables: &[&str]| run(run_self(Command::new("env").args(variables)));
    assert!(with(&[]).stdout.contains("rank 0 of 1, terminal: false"));
    assert!(with(&["OARLOCK_TERMINAL=1"]).stdout.contains("terminal: true"));
    assert_says_once(&with(&["RANK=0", "WORLD_SIZE=2"]), 1, "launch --nproc 2");
    assert_says_once(&with(&["OARLOCK_THREADS=many"]), 1, "OARLOCK_THREADS=many");
    let advice = if cfg!(feature = "mpi") { "MPI joined 1 of 2" } else { "--features mpi" };
    assert_says_once(&with(&["PMI_SIZE=2"]), 1, advice);
    assert_says_once(&with(&["SLURM_STEP_NUM_TASKS=2"]), 1, advice);
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_says_how_to_get_it() {
    as_rank(|_| Ok(()));
    let job = run(&mut launch_self("mpi", 2, &[]));
    let has_mpirun = Command::new("mpirun").arg("--version").output().is_ok();
    if !has_mpirun {
        eprintln!("skipped in part: with no mpirun, only that message can be checked");
    }
    assert_says_once(&job, 1, if has_mpirun { "--features mpi" } else { "needs Open MPI" });
}

#[cfg(feature = "mpi")]
#[test]
fn directly_under_mpirun_ranks_join_and_a_failure_ends_the_job() {
    as_rank(|world| {
        println!("rank {} of {} over {}", world.rank(), world.size(), world.backend());
        misbehave(world, &env::var("HOW").unwrap())
    });
    let mpirun = |how| {
        let mut command = Command::new("mpirun");
        command.args(["--allow-run-as-root", "--oversubscribe", "-n", "2"]);
        run(run_self(&mut command).env("HOW", how).env("OARLOCK_TIMEOUT", "60"))
    };
    let job = mpirun("behave");
    assert!(job.status == Some(0) && job.stdout.contains("rank 1 of 2 over mpi"), "{job:#?}");
    for (how, status) in [("panic", 101), ("error", 1)] {
        let job = mpirun(how);
        assert_says_once(&job, status, "the root cause");
        assert!(!job.stderr.contains("timed out"), "{job:#?}");
    }
}
