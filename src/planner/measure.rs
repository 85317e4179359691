//! The speeds of a job's own devices and links. They are measured once, and kept in the user's cache.

use std::path::PathBuf;
use std::time::Instant;

use oarlock_kernels::cuda::Gpu;
use oarlock_launcher::rank::cores;
use oarlock_plan::{CoreSpeeds, Link, Processor, RESERVE_UNIT};

use super::timings::{Timings, largest, measure};
use crate::files::user_cache;
use crate::host::{self, resident_bytes};
use crate::{Cluster, Result, World};

/// A process with no tensors: its code, its stacks and the back end's buffers.
const RESERVED_ON_CPU: u64 = 22 << 20;
/// The heap that capturing and lowering a step takes, for each node that is left.
const NODE_BYTES: f64 = 2500.0;
/// What training adds to a process that is about to start it.
const STILL_TO_COME: u64 = 6 << 20;
/// Timings are not kept if other programs held a rank back for more than this share of the time.
const DISTURBED: f64 = 0.1;

/// The same on every rank.
pub(crate) fn measured(world: &World) -> Result<Cluster> {
    let per_host = ranks_on_host(world)?;
    let unmeasured = unmeasured(world)?;
    let [f32_flop, bf16_flop, byte, kernel_seconds, near, near_byte, far, far_byte, core @ ..] =
        cached_timings(world, per_host)?;
    let [packed_byte, operation, line, attention_flop, score] = core;
    let core = CoreSpeeds { packed_byte, operation, line, attention_flop, score };
    let link = |latency_seconds, byte: f64| Link { latency_seconds, bytes_per_second: 1.0 / byte };
    let (ranks, kind, backend) = (world.size(), kind(world), world.backend());
    Ok(Cluster {
        name: format!("{ranks} ranks on {kind} over {backend}, measured"),
        hosts: Some(ranks / per_host),
        devices_per_host: per_host,
        device: Processor {
            f32_flops: 1.0 / f32_flop,
            bf16_flops: 1.0 / bf16_flop,
            bytes_per_second: 1.0 / byte,
            efficiency: 1.0,
            kernel_seconds,
            core: world.device().is_host().then_some(core),
            ..unmeasured.device
        },
        within_host: link(near, near_byte),
        between_hosts: link(far, far_byte),
    })
}

/// [`typical`] speeds, with the memory that this job's ranks take besides their tensors.
pub(crate) fn unmeasured(world: &World) -> Result<Cluster> {
    let mut typical = typical(world);
    if world.device().is_host() {
        let taken =
            (resident_bytes() + STILL_TO_COME).next_multiple_of(RESERVE_UNIT).max(RESERVED_ON_CPU);
        // Ranks that are threads share one process, whose size says nothing of theirs.
        let own = if std::env::var_os("RANK").is_some()
            || world.backend() == "mpi"
            || world.size() == 1
        {
            taken
        } else {
            RESERVED_ON_CPU
        };
        typical.device.reserved_bytes = largest(world, &[own as f64])?[0];
    }
    Ok(typical)
}

/// Stands for any device of this kind, where only the ratios of its speeds matter.
pub(crate) fn typical(world: &World) -> Cluster {
    if !world.device().is_host() {
        return Cluster::h100();
    }
    let link = Link { latency_seconds: 5e-6, bytes_per_second: 4e9 };
    let device = Processor {
        memory_bytes: (16u64 << 30) as f64,
        reserved_bytes: RESERVED_ON_CPU as f64,
        node_bytes: NODE_BYTES,
        f32_flops: 70e9,
        bf16_flops: 60e9,
        bytes_per_second: 15e9,
        efficiency: 1.0,
        kernel_seconds: 3e-6,
        overlaps: world.communicator().overlaps(),
        core: None,
    };
    let name = "a typical core".to_owned();
    Cluster {
        name,
        hosts: Some(1),
        devices_per_host: world.size(),
        device,
        within_host: link,
        between_hosts: link,
    }
}

/// The same cluster, for a step that keeps so many graphs of one size.
pub(crate) fn with_graphs(mut cluster: Cluster, count: usize) -> Cluster {
    cluster.device.node_bytes *= count.max(1) as f64;
    cluster
}

/// The least that any rank may count on. Ranks on one host's processors share its memory.
pub(crate) fn free_bytes(world: &World) -> Result<u64> {
    let own = match world.device().is_host() {
        true => (host::shared_memory(world)?.iter())
            .map(|(pool, ranks)| pool.free_bytes / *ranks as u64)
            .fold(i64::MAX as u64, u64::min) as f64,
        false => world.device().free_bytes()? as f64,
    };
    Ok(-largest(world, &[-own])?[0] as u64)
}

fn ranks_on_host(world: &World) -> Result<usize> {
    let most = largest(world, &[host::ranks(world)? as f64])?[0] as usize;
    Ok((1..=most.max(1)).rfind(|&it| world.size().is_multiple_of(it)).unwrap_or(1))
}

fn cached_timings(world: &World, per_host: usize) -> Result<Timings> {
    let file = cache_file(world, per_host)?;
    // A file from an older version has fewer timings, and is replaced.
    let read = || serde_json::from_slice::<Timings>(&std::fs::read(&file).ok()?).ok();
    let is_sane = |it: &Timings| it.iter().all(|seconds| (1e-18..1e3).contains(seconds));
    let own = (world.rank() == 0).then(read).flatten().filter(is_sane).unwrap_or_default();
    let mut timings = largest(world, &own)?;
    if timings[0] == 0.0 {
        let (started, waited) = (Instant::now(), seconds_held_back());
        timings = measure(world, per_host)?.into();
        let held_back = (seconds_held_back() - waited) / started.elapsed().as_secs_f64();
        let is_fair = largest(world, &[held_back])?[0] < DISTURBED || per_host > cores();
        if world.rank() == 0 && is_fair {
            // Without the file, the next job measures again.
            let _ = file.parent().map(std::fs::create_dir_all);
            let _ = std::fs::write(&file, format!("{timings:?}\n"));
        }
    }
    Ok(std::array::from_fn(|index| timings[index]))
}

/// How long this thread has been ready to run, and not running. Zero where the system does not say.
fn seconds_held_back() -> f64 {
    let report = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    report.split(' ').nth(1).and_then(|it| it.parse::<f64>().ok()).unwrap_or(0.0) / 1e9
}

fn cache_file(world: &World, per_host: usize) -> Result<PathBuf> {
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = processors.lines().find(|line| line.starts_with("model name")).unwrap_or_default();
    let threads = world.device().threads();
    let gpu =
        Gpu::of(world.device()).map(|gpu| format!("{} {}", gpu.info().name, gpu.allows_tf32()));
    let instructions = std::env::var_os("OARLOCK_CPU_ISA").unwrap_or_default();
    let setting = format!(
        "{} {model} {instructions:?} {} {threads} {}",
        env!("CARGO_PKG_VERSION"),
        gpu.unwrap_or_else(|| world.device().to_string()),
        cfg!(debug_assertions)
    );
    let name = format!(
        "{}-{}x{per_host}-{:08x}.json",
        world.backend(),
        world.size() / per_host,
        crc32fast::hash(setting.as_bytes())
    );
    Ok(user_cache().join("oarlock/speeds").join(name))
}

fn kind(world: &World) -> &'static str {
    if world.device().is_host() { "CPUs" } else { "GPUs" }
}
