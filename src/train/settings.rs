//! The settings of a trainer that do not depend on its types.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::agreement::Terms;
use crate::errors::ensure;
use crate::optim::Schedule;

#[derive(Default)]
pub(super) struct Settings {
    pub steps: Option<u64>,
    pub schedule: Option<Schedule>,
    pub is_eager: bool,
    pub frozen: Vec<String>,
    pub validation_batches: Option<u64>,
    pub validate_every: Option<u64>,
    pub checkpoint_every: Option<u64>,
    pub omits_frozen: bool,
    pub stops_on_signal: bool,
    /// The caller handles them itself, even if there are checkpoints.
    pub leaves_signals: bool,
    /// The caller's own, which must be the same on every rank and in a checkpoint.
    pub named: BTreeMap<String, String>,
}

/// Steps between checkpoints, and between the validations of a run whose length is not known.
const USUAL_INTERVAL: u64 = 1000;

impl Settings {
    pub fn check(&self) -> Result<()> {
        let counts = [
            ("`steps`", self.steps),
            ("the number of validation batches", self.validation_batches),
            ("`validate_every`", self.validate_every),
            ("`checkpoint_every`", self.checkpoint_every),
        ];
        for (name, count) in counts {
            ensure!(count != Some(0), "{name} must be at least 1");
        }
        let is_idle = self.validate_every.is_some() && self.validation_batches.is_none();
        ensure!(!is_idle, "`validate_every` is set, but `validation` has given no batches");
        Ok(())
    }

    pub fn schedule(&self) -> Schedule {
        self.schedule.unwrap_or(Schedule::constant(1e-3, 0))
    }

    /// The indices of the batches to validate on, if that is due once so many steps are done.
    pub fn validation_after(&self, step: u64) -> Option<Range<u64>> {
        let usual = self.steps.map_or(USUAL_INTERVAL, |steps| steps.div_ceil(10));
        let is_due =
            step.is_multiple_of(self.validate_every.unwrap_or(usual)) || Some(step) == self.steps;
        self.validation_batches.filter(|_| is_due).map(|count| 0..count)
    }

    pub fn saves_after(&self, step: u64) -> bool {
        step.is_multiple_of(self.checkpoint_every.unwrap_or(USUAL_INTERVAL))
    }

    /// Those that no checkpoint records.
    pub fn terms(&self) -> Terms {
        Terms::default()
            .and("`eager`", self.is_eager)
            .and("the frozen parameters", format_args!("{:?}", self.frozen))
            .and_any("the number of validation batches", self.validation_batches)
            .and_any("`validate_every`", self.validate_every)
            .and_any("`checkpoint_every`", self.checkpoint_every)
            .and("`checkpoint_frozen`", !self.omits_frozen)
            .and("`stop_on_signal`", self.stops_on_signal)
    }
}
