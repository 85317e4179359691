//! Ranks on GPUs: emulated ones if `OARLOCK_EMULATED_GPUS` is set, or else this host's. Ranks share
//! a real GPU where there are too few.

use std::process::{self, Command};
use std::{env, thread};

use oarlock_core::spmd::Combine;
use oarlock_core::{Result, World};
use oarlock_dist::{Device, gpus_for};
use oarlock_kernels::{Array, Binary, DType, Reduction, Scalar, Unary};

use crate::collectives;
use crate::failures::{assert_names_the_circle, assert_says_once, wait_in_a_circle};
use crate::harness::{self, as_rank_on, assert_all_finish, here, launch_self, run};

#[test]
fn every_collective_gives_the_right_elements() {
    as_rank_on(Device::Cuda, |world| {
        assert_eq!((world.backend(), world.device().is_host()), ("nccl", false));
        collectives::every_collective(&world)
    });
    for ranks in [1, 2, 3, 4] {
        let Some(mut job) = on_gpus("nccl", ranks, &[]) else { return };
        assert_all_finish(&run(&mut job), ranks);
    }
}

/// The host never reads here, so it runs far ahead of a real GPU and reuses memory at once.
#[test]
fn transfers_keep_their_order_with_kernels() {
    as_rank_on(Device::Cuda, |world| {
        let (group, device, me) = (world.communicator(), world.device(), world.rank());
        let length = if is_emulated() { 1 << 8 } else { 1 << 21 };
        let full = |value: i64| Array::full(device, DType::I32, &[length], Scalar::Int(value));
        let (halves, mut results) = ([length / 2; 2], Vec::new());
        for round in 1..=20 {
            // Slow kernels hold the sources back.
            let slow = (0..20).try_fold(full(round)?, |array, _| array.unary(Unary::Neg))?;
            let piece = group.reduce_scatter(&slow, &halves, here())?;
            drop((slow, full(-1)?));
            // A result that nobody reads must not land in the array that gets its memory.
            drop(group.all_gather(&piece, &halves, here())?);
            let after = full(round)?;
            let sends = [(1 - me, full(round + me as i64)?)];
            let theirs = group.exchange(DType::I32, &sends, &[(1 - me, length)], here())?.remove(0);
            drop((sends, full(-1)?));
            let sum = theirs.binary(Binary::Add, after.clone(), &[length], 0)?;
            let sum = group.all_reduce(sum, Combine::Sum, here())?;
            results.extend([(piece, 2 * round), (after, round), (sum, 4 * round + 1)]);
        }
        for (array, expected) in results {
            for bound in [Reduction::Min, Reduction::Max] {
                assert_eq!(array.reduce(bound, &[0])?.to_vec::<i64>()?, [expected]);
            }
        }
        Ok(())
    });
    for backend in harness::BACKENDS {
        let Some(mut job) = on_gpus(backend, 2, &[]) else { return };
        assert_all_finish(&run(&mut job), 2);
    }
}

#[test]
fn a_rank_that_disagrees_or_leaves_ends_the_job() {
    as_rank_on(Device::Cuda, |world| {
        let (group, me) = (world.communicator(), world.rank());
        swap(&world)?;
        match (&*env::var("HOW").unwrap(), me) {
            ("size", _) => {
                let data = Array::zeros(world.device(), DType::F32, &[4 + me])?;
                group.all_reduce(data, Combine::Sum, here()).map(drop)
            }
            ("message", 1) => group.exchange(DType::U8, &[], &[(0, 5)], here()).map(drop),
            ("leave", 1) => process::exit(0),
            _ => send_in_vain(&world),
        }
    });
    for (how, message) in [
        ("size", "rank 1 is in all-reduce (sum) of f32[5]"),
        ("message", "rank 1 is in send or receive of u8[5]"),
        ("leave", "rank 1 has exited, but rank 0 waits for it in NCCL at tests/ranks/gpus.rs"),
    ] {
        let Some(mut job) = on_gpus("nccl", 2, &[]) else { return };
        assert_says_once(&run(job.env("HOW", how)), 1, message);
    }
    if cfg!(feature = "mpi") {
        let Some(mut job) = on_gpus("mpi", 2, &[]) else { return };
        assert_says_once(&run(job.env("HOW", "leave")), 1, "rank 1 has exited");
    }
}

#[test]
fn ranks_that_wait_in_a_circle_are_named() {
    as_rank_on(Device::Cuda, |world| wait_in_a_circle(&world));
    let Some(mut job) = on_gpus("nccl", 3, &[]) else { return };
    assert_names_the_circle(&run(&mut job).stderr);
}

#[test]
fn a_transfer_that_never_ends_times_out() {
    as_rank_on(Device::Cuda, |world| {
        swap(&world)?;
        while world.rank() == 1 {
            thread::park();
        }
        send_in_vain(&world)
    });
    // Long enough for the ranks to start.
    let seconds = if is_emulated() { "3" } else { "12" };
    let Some(mut job) = on_gpus("nccl", 2, &["--timeout", seconds]) else { return };
    assert_says_once(&run(&mut job), 1, &format!("timed out after {seconds}s waiting for NCCL"));
}

/// Freeing memory waits for the stuck transfer, and holds up every other call into the driver.
#[test]
fn a_rank_that_is_stuck_in_the_driver_ends() {
    as_rank_on(Device::Cuda, |world| {
        swap(&world)?;
        if world.rank() == 1 {
            process::exit(0);
        }
        let scratch = |bytes| Array::scratch(world.device(), DType::U8, &[bytes]);
        let (data, idle) = (scratch(128 << 20)?, scratch(8 << 20)?);
        world.communicator().exchange(DType::U8, &[(1, data.clone())], &[], here())?;
        drop(idle);
        Ok(scratch(1 << 50).map(drop)?)
    });
    let seconds = if is_emulated() { "3" } else { "12" };
    let Some(mut job) = on_gpus("nccl", 2, &["--timeout", seconds]) else { return };
    assert_says_once(&run(&mut job), 1, "rank 1 has exited, but rank 0 waits for it in NCCL");
}

#[test]
fn whatever_is_missing_is_named_once() {
    as_rank_on(Device::Cuda, |_| Ok(()));
    for backend in ["auto", "nccl"] {
        let mut job = launch_self(backend, 2, &[]);
        job.env_remove(EMULATED).env("CUDA_VISIBLE_DEVICES", "");
        assert_says_once(&run(&mut job), 1, "NVIDIA's driver");
        if let Ok(gpus) = gpus_for(1) {
            let job = run(launch_self(backend, gpus + 1, &[]).env_remove(SHARE));
            assert_says_once(&job, 1, &format!("{} ranks on this host need a GPU each", gpus + 1));
        }
    }
}

#[test]
fn launch_gives_each_gpu_one_rank() {
    as_rank_on(Device::Cuda, |world| {
        assert_eq!(world.device().to_string(), format!("cuda:{}", world.rank()));
        Ok(())
    });
    let Some(gpus) = gpus() else { return };
    let job = run(harness::run_self(Command::new(harness::launcher()).args(["--nproc", "auto"])));
    assert_all_finish(&job, gpus);
}

#[test]
fn a_program_on_the_cpu_cannot_take_nccl() {
    as_rank_on(Device::Cpu, |_| Ok(()));
    let Some(mut job) = on_gpus("nccl", 1, &[]) else { return };
    assert_says_once(&run(&mut job), 1, "--backend nccl");
}

#[test]
fn the_doctor_has_a_line_for_everything() {
    let report = oarlock_dist::doctor();
    let line = |name| report.lines().find(|line| line.starts_with(name)).expect(name);
    assert_eq!(line("GPU").contains("compute capability"), gpus_for(1).is_ok(), "{report}");
    assert_eq!(line("MPI").contains("built in"), cfg!(feature = "mpi"), "{report}");
    for name in ["Driver", "NVRTC", "cuBLASLt", "NCCL"] {
        let (line, remedies) = (line(name), ["Install ", "pip install "]);
        let has_remedy = remedies.iter().any(|remedy| line.contains(remedy));
        assert!(if line.contains("missing") { has_remedy } else { line.ends_with(')') }, "{line}");
    }
}

const EMULATED: &str = "OARLOCK_EMULATED_GPUS";
const SHARE: &str = "OARLOCK_SHARE_GPU";

pub fn is_emulated() -> bool {
    cfg!(feature = "emulator") && env::var_os(EMULATED).is_some_and(|count| !count.is_empty())
}

/// The number of GPUs, or a notice that the test was skipped.
pub fn gpus() -> Option<usize> {
    let skip = |why: &_| {
        assert!(!is_emulated(), "{why}");
        oarlock_skip::skip(why);
    };
    gpus_for(1).inspect_err(skip).ok()
}

pub fn on_gpus(backend: &str, ranks: usize, options: &[&str]) -> Option<Command> {
    let mut job = launch_self(backend, ranks, options);
    if ranks > gpus()? {
        job.env(SHARE, "1");
    }
    Some(job)
}

/// Connects both ranks each way.
fn swap(world: &World) -> Result<()> {
    let (data, peer) = (Array::from_slice(world.device(), &[7i32], &[1])?, 1 - world.rank());
    let received =
        world.communicator().exchange(DType::I32, &[(peer, data)], &[(peer, 1)], here())?;
    assert_eq!(received[0].to_vec::<i32>()?, [7]);
    Ok(())
}

/// Sends rank 1 more than fits in any buffer on the way.
fn send_in_vain(world: &World) -> Result<()> {
    let data = Array::scratch(world.device(), DType::U8, &[128 << 20])?;
    world.communicator().exchange(DType::U8, &[(1, data)], &[], here())?;
    Ok(world.device().synchronize()?)
}
