//! Saving a run as it goes, and resuming it.

use serde_json::Value;

use super::record::Record;
use crate::{Checkpoints, Result, Tree};

/// Every rank has one and calls it alike.
pub(super) struct Recovery<'a> {
    pub checkpoints: Checkpoints,
    record: Box<dyn Record + 'a>,
    /// The run's plan, and what the planner was asked.
    planned: Value,
    /// The step of the newest checkpoint, whether or not that has reached the disk yet.
    pub saved: Option<u64>,
}

impl<'a> Recovery<'a> {
    /// Loads the newest checkpoint into `state`, if there is one.
    pub fn resume(
        mut checkpoints: Checkpoints,
        record: Box<dyn Record + 'a>,
        planned: Value,
        state: &mut impl Tree,
    ) -> Result<Recovery<'a>> {
        let found = checkpoints.resume(state)?;
        found.iter().try_for_each(|it| record.continue_from(it, &checkpoints))?;
        Ok(Recovery { checkpoints, record, planned, saved: found.map(|it| it.step()) })
    }

    /// Starts to save, unless this step is saved already.
    pub fn save(&mut self, step: u64, state: &impl Tree) -> Result<()> {
        if self.saved != Some(step) {
            let mut metadata = self.record.at(step);
            metadata["planned"] = self.planned.clone();
            self.checkpoints.save(step, state, &metadata)?;
            self.saved = Some(step);
        }
        Ok(())
    }

    /// Fails if a save has failed. It waits for the one under way only if `waits`.
    pub fn check(&mut self, waits: bool) -> Result<()> {
        let outcome = match waits {
            true => self.checkpoints.wait(),
            false => self.checkpoints.is_saving().map(drop),
        };
        outcome.inspect_err(|_| self.saved = None)
    }
}
