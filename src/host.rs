//! The host: its memory, the ranks that share it, and what this process has used.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;

use oarlock_kernels::{MemoryPool, memory_pools};
use sysinfo::System;

use crate::{Result, World};

pub(crate) fn name() -> String {
    System::host_name().unwrap_or_default()
}

/// The ranks on this host, this one included. Every rank must call it.
pub(crate) fn ranks(world: &World) -> Result<usize> {
    Ok(sharers(world, &[name()])?[0])
}

/// Each pool of memory that this rank draws on, and how many ranks do. Every rank must call it.
pub(crate) fn shared_memory(world: &World) -> Result<Vec<(MemoryPool, usize)>> {
    let pools = memory_pools();
    let groups = Vec::from_iter(pools.iter().map(|pool| pool.group));
    Ok(pools.into_iter().zip(sharers(world, &groups)?).collect())
}

/// For each of these things, how many ranks under this kernel have it too. The ranks are asked,
/// since each way to start them has other variables, or none.
fn sharers(world: &World, things: &[impl Hash]) -> Result<Vec<usize>> {
    // Containers on one host have names of their own, and hosts may have one name.
    let kernel =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| name());
    let digest = |thing| {
        let mut hasher = DefaultHasher::new();
        (&kernel, thing).hash(&mut hasher);
        hasher.finish() as i64
    };
    let own = Vec::from_iter(things.iter().map(digest));
    let all = world.gather_lists(&own, Location::caller())?;
    Ok(own.iter().map(|thing| all.iter().filter(|theirs| theirs.contains(thing)).count()).collect())
}

pub(crate) fn resident_bytes() -> u64 {
    own_bytes("VmRSS:")
}

pub(crate) fn peak_resident_bytes() -> u64 {
    own_bytes("VmHWM:")
}

/// A size in this process's status, or zero where the system does not say. `sysinfo` has no peak.
fn own_bytes(field: &str) -> u64 {
    let read = || {
        let report = std::fs::read_to_string("/proc/self/status").ok()?;
        let size = report.lines().find_map(|line| line.strip_prefix(field))?;
        size.trim().strip_suffix(" kB")?.parse::<u64>().ok()
    };
    read().unwrap_or(0) * 1024
}
