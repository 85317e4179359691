use std::f64::consts::PI;

/// A learning rate for each step.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Schedule {
    peak: f64,
    warmup: u64,
    /// The step at which a cosine decay ends, if there is one.
    last_step: Option<u64>,
}

/// The share of the peak rate at which a cosine decay ends.
const FLOOR: f64 = 0.1;

impl Schedule {
    /// Rises in a line to `peak` at step `warmup`, and stays there.
    pub fn constant(peak: f64, warmup: u64) -> Schedule {
        Schedule { peak, warmup, last_step: None }
    }

    /// Rises in a line to `peak` at step `warmup`. From the next step it falls along half a cosine,
    /// to a tenth of `peak` once `steps` are done.
    pub fn cosine(peak: f64, warmup: u64, steps: u64) -> Schedule {
        Schedule { peak, warmup, last_step: Some(steps) }
    }

    /// The rate for a step, counted from 1.
    pub fn at(&self, step: u64) -> f64 {
        if step <= self.warmup {
            return self.peak * step as f64 / self.warmup.max(1) as f64;
        }
        let Some(last_step) = self.last_step else { return self.peak };
        let span = last_step.saturating_sub(self.warmup).max(1);
        let progress = ((step - self.warmup - 1) as f64 / span as f64).min(1.0);
        self.peak * (FLOOR + (1.0 - FLOOR) * (1.0 + (PI * progress).cos()) / 2.0)
    }
}
