//! What a checkpoint says of its run, so that only the same run continues from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fingerprint::Fingerprint;
use crate::errors::in_file;
use crate::progress::note;
use crate::{Checkpoint, Checkpoints, Result, World};

/// The metadata of a run's checkpoints. `oarlock train` has its own, in its released format.
pub(crate) trait Record {
    /// A JSON object for the checkpoint of this step.
    fn at(&mut self, step: u64) -> Value;

    /// Fails unless this run continues the checkpoint's, and otherwise says what has changed.
    fn continue_from(&self, checkpoint: &Checkpoint, checkpoints: &Checkpoints) -> Result<()>;
}

/// The record of a run of the user's own program.
pub(super) struct ProgramRecord {
    pub world: World,
    pub steps: Option<u64>,
    pub run: Run,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    pub starting_weights: Fingerprint,
    pub first_batch: Fingerprint,
    /// The settings that must stay the same.
    pub fixed: BTreeMap<String, String>,
    /// The settings that may change, with a note.
    pub changeable: Map<String, Value>,
}

#[derive(Deserialize)]
struct Metadata {
    run: Run,
}

impl Record for ProgramRecord {
    fn at(&mut self, _: u64) -> Value {
        json!({ "run": self.run })
    }

    fn continue_from(&self, checkpoint: &Checkpoint, _: &Checkpoints) -> Result<()> {
        let (path, saved) = (checkpoint.path(), checkpoint.metadata::<Metadata>()?.run);
        if let Some(difference) = self.run.difference(&saved) {
            let message = format!(
                "the checkpoint belongs to another run: {difference}; give a new run its own directory"
            );
            return Err(in_file(path, message));
        }
        let changes = changes("", &saved.changeable, &self.run.changeable);
        let shown = path.display();
        let line = match self.steps {
            Some(steps) if checkpoint.step() > steps => {
                return Err(in_file(path, format!("it is already past the last step, {steps}")));
            }
            Some(steps) if checkpoint.step() == steps => match changes.is_empty() {
                true => format!("{shown} is the end of the run"),
                false => format!("{shown} is the end of the run, so nothing is trained{changes}"),
            },
            _ => format!("resuming from {shown}{changes}"),
        };
        note(&self.world, line);
        Ok(())
    }
}

impl Run {
    fn difference(&self, saved: &Run) -> Option<String> {
        let setting = |name: &String| {
            let [before, now] = [saved, self].map(|it| it.fixed.get(name).map_or("unset", |it| it));
            (before != now).then(|| format!("{name} was {before}, and is now {now}"))
        };
        let weights = || self.starting_weights.difference(&saved.starting_weights);
        let batch = || self.first_batch.difference(&saved.first_batch);
        (self.fixed.keys().chain(saved.fixed.keys()).find_map(setting))
            .or_else(|| Some(format!("its starting weights differ in {}", weights()?)))
            .or_else(|| Some(format!("its first batch differs in {}", batch()?)))
    }
}

/// A clause for each setting that is not as it was, with `prefix` before its name.
pub(crate) fn changes(
    prefix: &str,
    saved: &Map<String, Value>,
    own: &Map<String, Value>,
) -> String {
    let clause = |(name, now): (&String, &Value)| {
        let before = saved.get(name).filter(|&before| before != now)?;
        Some(format!("; {prefix}{name} was {}, and is now {}", plain(before), plain(now)))
    };
    own.iter().filter_map(clause).collect()
}

/// A value as a message shows it.
pub(crate) fn plain(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
