//! The host's memory: what it has, and what this process has used.

/// `None` where the system does not say.
pub(crate) fn total_bytes() -> Option<u64> {
    reported("/proc/meminfo", "MemTotal:")
}

/// Zero where the system does not say.
pub(crate) fn resident_bytes() -> u64 {
    reported("/proc/self/status", "VmRSS:").unwrap_or(0)
}

/// Zero where the system does not say.
pub(crate) fn peak_resident_bytes() -> u64 {
    reported("/proc/self/status", "VmHWM:").unwrap_or(0)
}

/// The bytes in a field of one of Linux's reports.
fn reported(file: &str, field: &str) -> Option<u64> {
    let report = std::fs::read_to_string(file).ok()?;
    let size = report.lines().find_map(|line| line.strip_prefix(field))?;
    Some(size.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
