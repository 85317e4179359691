//! The clock of `--timeout`, which runs only while there is no progress.

use std::time::{Duration, Instant};

/// How often a rank reports its progress to its peers.
pub fn heartbeat_interval(timeout: Duration) -> Duration {
    (timeout / 8).max(Duration::from_millis(5))
}

/// Measures how long something has made no progress.
pub struct ProgressTimer {
    limit: Duration,
    interval: Duration,
    quiet: Duration,
    checked: Instant,
}

impl ProgressTimer {
    /// Expires after `timeout` without progress.
    pub fn new(timeout: Duration) -> ProgressTimer {
        let (interval, checked) = (heartbeat_interval(timeout), Instant::now());
        ProgressTimer { limit: timeout, interval, quiet: Duration::ZERO, checked }
    }

    /// Expires later than the timer of any waiting rank, since that rank's error says more.
    pub fn fallback(timeout: Duration) -> ProgressTimer {
        let margin = (timeout / 2).saturating_add(Duration::from_secs(2));
        ProgressTimer { limit: timeout.saturating_add(margin), ..ProgressTimer::new(timeout) }
    }

    /// The longest time that may pass between checks.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Records a check, which restarts the timer if it found progress. A long gap between checks
    /// counts as little more than one interval, so that a suspended job does not time out.
    pub fn has_expired(&mut self, has_progressed: bool) -> bool {
        let passed = std::mem::replace(&mut self.checked, Instant::now()).elapsed();
        let passed = passed.min(self.interval + Duration::from_millis(500));
        self.quiet = if has_progressed { Duration::ZERO } else { self.quiet + passed };
        self.quiet >= self.limit
    }
}
