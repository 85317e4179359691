//! Ranks that fail, leave or disagree end the job, with one message that names the cause.

use std::panic::Location;
use std::process::Command;
use std::time::Duration;
use std::{env, panic, thread};

use oarlock_core::spmd::{Combine, Site};
use oarlock_core::{Error, ErrorKind, Result, World};
use oarlock_dist::{Device, init, run_on_threads};
use oarlock_kernels::{Array, DType};
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{
    BACKENDS, Finished, Running, as_rank, assert_all_finish, here, is_rank, launch_self, run,
    run_self,
};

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

/// Each of three ranks waits for the next in a group of their own. Any others wait behind them.
pub fn wait_in_a_circle(world: &World) -> Result<()> {
    let (all, me) = (world.communicator(), world.rank());
    let data = Array::zeros(world.device(), DType::F32, &[4])?;
    match me {
        0 => all.split(&[0, 1], here())?.barrier(CIRCLE[0]),
        1 => all.split(&[1, 2], here())?.all_reduce(data, Combine::Sum, CIRCLE[1]).map(drop),
        2 => all.exchange(DType::F32, &[], &[(0, 4)], CIRCLE[2]).map(drop),
        _ => all.exchange(DType::F32, &[], &[(1, 4)], here()).map(drop),
    }
}

const CIRCLE: [Site; 3] = [Location::caller(), Location::caller(), Location::caller()];

#[track_caller]
pub fn assert_names_the_circle(text: &str) {
    let [a, b, c] = CIRCLE;
    let message = format!(
        "wait in a circle: rank 0 waits for rank 1 in barrier at {a}; rank 1 waits for rank 2 in \
         all-reduce (sum) of f32[4] at {b}; rank 2 waits for rank 0 in send or receive of f32[4] at {c}"
    );
    assert!(text.contains(&message), "{text}");
}

/// The time-out is a minute or more, and would give another message.
#[test]
fn ranks_that_wait_in_a_circle_are_named_with_their_lines() {
    as_rank(|world| wait_in_a_circle(&world));
    let error = run_on_threads(4, |world| wait_in_a_circle(&world)).unwrap_err();
    assert_names_the_circle(error.message());
    for backend in BACKENDS {
        let job = run(&mut launch_self(backend, 4, &[]));
        assert_says_once(&job, 1, "ranks disagree");
        assert_names_the_circle(&job.stderr);
    }
}

#[test]
fn ranks_that_only_send_to_each_other_are_named() {
    as_rank(|world| {
        let data = Array::zeros(world.device(), DType::U8, &[8 << 20])?;
        world.communicator().exchange(DType::U8, &[(1 - world.rank(), data)], &[], here()).map(drop)
    });
    for backend in BACKENDS {
        let job = run(&mut launch_self(backend, 2, &[]));
        assert_says_once(
            &job,
            1,
            "circle: rank 0 waits for rank 1 in send or receive of u8[8388608]",
        );
    }
}

/// Rank 0 waits for rank 1, which waits for rank 2.
fn wait_in_a_row(world: &World) -> Result<()> {
    let (all, me) = (world.communicator(), world.rank());
    let mut pairs = [[1, 2], [0, 1]].into_iter().filter(|pair| pair.contains(&me));
    pairs.try_for_each(|pair| all.split(&pair, here())?.barrier(here()))
}

#[test]
fn a_slow_rank_is_left_alone() {
    // Each rank in turn keeps the others long enough for them to look for a circle twice.
    as_rank(|world| {
        [2, 0].into_iter().try_for_each(|slow| {
            thread::sleep(Duration::from_millis(if world.rank() == slow { 1600 } else { 0 }));
            wait_in_a_row(&world).and_then(|()| world.barrier())
        })
    });
    let jobs = BACKENDS.iter().map(|backend| Running::start(launch_self(backend, 3, &[])));
    Vec::from_iter(jobs).into_iter().for_each(|job| assert_all_finish(&job.finish(), 3));
}

#[test]
fn a_stopped_rank_is_named_after_the_timeout() {
    as_rank(|world| {
        world.barrier()?;
        match world.rank() {
            // It must be rank 0 that gives up first.
            1 => thread::sleep(Duration::from_millis(300)),
            2 => loop {
                kill_process(getpid(), Signal::STOP).unwrap();
            },
            _ => {}
        }
        wait_in_a_row(&world)
    });
    for backend in BACKENDS {
        let job = run(&mut launch_self(backend, 3, &["--timeout", "2"]));
        assert_says_once(&job, 1, "rank 0 timed out after 2s waiting for rank 1 in barrier at");
        assert_says_once(
            &job,
            1,
            "; rank 1 waits for rank 2 in barrier at tests/ranks/failures.rs",
        );
        assert_says_once(&job, 1, "; rank 2 makes no progress");
    }
}

#[cfg(feature = "mpi")]
#[test]
fn a_rank_that_keeps_mpi_from_starting_is_named() {
    while is_rank() && env::var("RANK").unwrap() == "1" {
        thread::park();
    }
    as_rank(|_| Ok(()));
    let job = run(&mut launch_self("mpi", 2, &["--timeout", "1"]));
    assert_says_once(&job, 1, "rank 1 has not joined the job");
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
        oarlock_skip::skip("with no mpirun, only that message can be checked");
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
