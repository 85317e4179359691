//! The memory that this process can draw on: the host's, and that of each control group around it.
//!
//! The groups are read here because `sysinfo` finds no limit at all unless every group on the way
//! up has the memory controller, and counts the page cache, which gives way, as used.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Memory that several processes may share.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MemoryPool {
    /// Tells a control group from the host's other groups. `None` is the host itself.
    pub group: Option<u64>,
    /// All that it has.
    pub total_bytes: u64,
    /// What it could give now without swapping.
    pub free_bytes: u64,
}

/// The names that one version of control groups uses.
struct Version {
    file_system: &'static str,
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        file_system: "cgroup",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
    Version {
        file_system: "cgroup2",
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
];

/// Every pool that an allocation by this process counts against.
pub fn memory_pools() -> Vec<MemoryPool> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(ram).ok().filter(|it| it.total_memory() > 0);
    let host = system.map(|system| MemoryPool {
        group: None,
        total_bytes: system.total_memory(),
        free_bytes: system.available_memory(),
    });
    host.into_iter().chain(control_groups(Path::new("/proc/self"))).collect()
}

/// The least of some figure over all pools.
pub(super) fn least(bytes: impl Fn(&MemoryPool) -> u64) -> usize {
    memory_pools().iter().map(bytes).fold(isize::MAX as u64 / 2, u64::min) as usize
}

/// Those with a limit, around the process that has this folder in `/proc`.
fn control_groups(process: &Path) -> Vec<MemoryPool> {
    let (memberships, mounts) = (text(&process.join("cgroup")), text(&process.join("mountinfo")));
    let mut pools = Vec::new();
    for version in &VERSIONS {
        if let Some((mount, own)) = version.locate(&memberships, &mounts) {
            pools.extend(own.ancestors().filter_map(|group| version.pool(&mount.join(group))));
        }
    }
    pools
}

impl Version {
    /// Where the groups are mounted, and the process's own below that.
    fn locate(&self, memberships: &str, mounts: &str) -> Option<(PathBuf, PathBuf)> {
        let has_controller = |list: &str| list.split(',').any(|name| name == self.controller);
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            has_controller(controllers).then_some(Path::new(path))
        })?;
        mounts.lines().find_map(|line| {
            let (place, kind) = line.split_once(" - ")?;
            let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
            let (root, mount) = (place.next()?, place.next()?);
            let fits = kind.next()? == self.file_system
                && (self.controller.is_empty() || has_controller(kind.nth(1)?));
            Some((mount.into(), own.strip_prefix(root).ok().filter(|_| fits)?.into()))
        })
    }

    fn pool(&self, group: &Path) -> Option<MemoryPool> {
        let limit = File::open(group.join(self.limit)).ok()?;
        let total_bytes: u64 = io::read_to_string(&limit).ok()?.trim().parse().ok()?;
        let usage: u64 = text(&group.join(self.usage)).trim().parse().unwrap_or(0);
        let cached: u64 = (text(&group.join("memory.stat")).lines())
            .filter_map(|line| line.split_once(' '))
            .filter(|(name, _)| self.page_cache.contains(name))
            .filter_map(|(_, bytes)| bytes.parse::<u64>().ok())
            .sum();
        Some(MemoryPool {
            group: Some(limit.metadata().ok()?.ino()),
            total_bytes,
            free_bytes: total_bytes.saturating_sub(usage.saturating_sub(cached)),
        })
    }
}

/// Empty if there is no such file.
fn text(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total and free bytes of each pool. `MOUNT` stands for the folder that has the files.
    fn pools(membership: &str, mounts: &str, files: &[(&str, &str)]) -> Vec<(u64, u64)> {
        let folder = tempfile::tempdir().unwrap();
        let mounts = mounts.replace("MOUNT", folder.path().to_str().unwrap());
        for (name, text) in [("cgroup", membership), ("mountinfo", &mounts)].iter().chain(files) {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        control_groups(folder.path()).iter().map(|it| (it.total_bytes, it.free_bytes)).collect()
    }

    #[test]
    fn limits_above_a_group_with_no_controller_count_and_the_page_cache_is_free() {
        let files = [
            ("slurm/memory.max", "5000\n"),
            ("slurm/job/memory.max", "1000\n"),
            ("slurm/job/memory.current", "900\n"),
            ("slurm/job/memory.stat", "anon 200\nactive_file 300\ninactive_file 400\n"),
            ("slurm/job/step/memory.max", "max\n"),
            ("slurm/other/memory.max", "1\n"),
        ];
        let mounts = "30 20 0:26 / MOUNT rw shared:4 - cgroup2 cgroup2 rw\n";
        assert_eq!(pools("0::/slurm/job/step/task\n", mounts, &files), [(1000, 800), (5000, 5000)]);
    }

    #[test]
    fn a_container_finds_its_groups_below_the_root_of_its_mount() {
        let files = [
            ("memory/memory.limit_in_bytes", "700\n"),
            ("memory/job/memory.limit_in_bytes", "600\n"),
            ("memory/job/memory.usage_in_bytes", "100\n"),
        ];
        let mounts = "1 0 0:1 /docker/a MOUNT/cpu rw - cgroup cgroup rw,cpu\n\
                      2 0 0:2 /docker/a MOUNT/memory rw - cgroup cgroup rw,memory\n\
                      3 0 0:3 / MOUNT/unified rw - cgroup2 cgroup2 rw\n";
        let membership = "5:cpu:/docker/a\n4:memory:/docker/a/job\n0::/\n";
        assert_eq!(pools(membership, mounts, &files), [(600, 500), (700, 700)]);
    }
}
