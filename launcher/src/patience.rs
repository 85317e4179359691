//! The clock of `--timeout`, which runs only while there is no progress.

use std::time::{Duration, Instant};

/// How often a rank tells its peers of its progress.
pub fn pulse_interval(timeout: Duration) -> Duration {
    (timeout / 8).max(Duration::from_millis(5))
}

/// A clock for how long something has made no progress.
pub struct Patience {
    limit: Duration,
    interval: Duration,
    quiet: Duration,
    looked: Instant,
}

impl Patience {
    /// Runs out after `timeout`.
    pub fn new(timeout: Duration) -> Patience {
        let (interval, looked) = (pulse_interval(timeout), Instant::now());
        Patience { limit: timeout, interval, quiet: Duration::ZERO, looked }
    }

    /// Runs out later than that of any rank that waits, whose error says more.
    pub fn of_last_resort(timeout: Duration) -> Patience {
        let margin = (timeout / 2).saturating_add(Duration::from_secs(2));
        Patience { limit: timeout.saturating_add(margin), ..Patience::new(timeout) }
    }

    /// The longest time that may pass between looks.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Notes a look, and whether it found progress. Time during which this process was itself
    /// suspended, as with all of its job, hardly counts.
    pub fn runs_out(&mut self, has_progressed: bool) -> bool {
        let passed = std::mem::replace(&mut self.looked, Instant::now()).elapsed();
        let passed = passed.min(self.interval + Duration::from_millis(500));
        self.quiet = if has_progressed { Duration::ZERO } else { self.quiet + passed };
        self.quiet >= self.limit
    }
}
