//! What the system can tell of whether processes are doing anything.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use sysinfo::ProcessStatus;

use crate::process;

/// A process that takes less of a core than this counts as idle: it is only polling.
const IDLE_SHARE: f64 = 0.01;

/// Watches the other threads of this process. One thread makes it and uses it.
pub struct Threads {
    checked: Instant,
    processor_time: Duration,
    bytes_moved: u64,
}

impl Threads {
    /// Starts to watch.
    pub fn watch() -> Threads {
        Threads {
            checked: Instant::now(),
            processor_time: process::time_of_other_threads(),
            bytes_moved: bytes_of_other_threads().unwrap_or(0),
        }
    }

    /// Whether they have computed, read or written since the last check.
    pub fn have_worked(&mut self) -> bool {
        let before = std::mem::replace(self, Threads::watch());
        let computed = self.processor_time.saturating_sub(before.processor_time);
        computed > (self.checked - before.checked).mul_f64(IDLE_SHARE)
            || self.bytes_moved != before.bytes_moved
    }
}

/// Watches the processes that this one has started, and theirs in turn.
#[derive(Default)]
pub struct Descendants {
    milliseconds: BTreeMap<u32, u64>,
    any_is_stopped: bool,
}

impl Descendants {
    /// Whether any has computed, started or ended since the last check.
    pub fn have_worked(&mut self) -> bool {
        let before = std::mem::take(self);
        let Some(all) = process::all() else { return true };
        let mut parents = vec![std::process::id()];
        while let Some(parent) = parents.pop() {
            for child in process::children(&all, parent) {
                let pid = child.pid().as_u32();
                if self.milliseconds.insert(pid, child.accumulated_cpu_time()).is_none() {
                    parents.push(pid);
                }
                self.any_is_stopped |= child.status() == ProcessStatus::Stop;
            }
        }
        self.milliseconds != before.milliseconds
    }

    /// Whether a signal had stopped any at the last check.
    pub(crate) fn any_is_stopped(&self) -> bool {
        self.any_is_stopped
    }
}

/// `sysinfo` counts only what reaches a local disk, and would miss a network file system.
fn bytes_of_other_threads() -> Option<u64> {
    let bytes = |report: &str| -> u64 {
        let fields = report.lines().filter_map(|line| line.split_once(": "));
        let moved = fields.filter(|(name, _)| ["rchar", "wchar"].contains(name));
        moved.filter_map(|(_, count)| count.parse::<u64>().ok()).sum()
    };
    let own = fs::read_to_string("/proc/thread-self/io").ok()?;
    let all = fs::read_to_string("/proc/self/io").ok()?;
    // The second report counts the reading of the first.
    bytes(&all).checked_sub(bytes(&own) + own.len() as u64)
}
