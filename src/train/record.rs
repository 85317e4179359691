//! What a checkpoint says of its run, so that only the same run continues from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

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
    pub changeable: BTreeMap<String, String>,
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
        let setting = differences(&saved.fixed, &self.fixed).into_iter().next();
        let weights = || self.starting_weights.difference(&saved.starting_weights);
        let batch = || self.first_batch.difference(&saved.first_batch);
        setting
            .map(|[name, before, now]| format!("{name} was {before}, and is now {now}"))
            .or_else(|| Some(format!("its starting weights differ in {}", weights()?)))
            .or_else(|| Some(format!("its first batch differs in {}", batch()?)))
    }
}

/// A clause for each setting that is not as it was, with `prefix` before its name.
pub(crate) fn changes<M: Serialize>(prefix: &str, saved: &M, own: &M) -> String {
    let clause =
        |[name, before, now]: [_; 3]| format!("; {prefix}{name} was {before}, and is now {now}");
    differences(saved, own).into_iter().map(clause).collect()
}

/// Each name that has different values in two maps, with both values. What is absent is unset.
pub(crate) fn differences<M: Serialize>(before: &M, now: &M) -> Vec<[String; 3]> {
    let maps @ [before, now] = &[json!(before), json!(now)];
    let names =
        BTreeSet::from_iter(maps.iter().flat_map(Value::as_object).flat_map(|it| it.keys()));
    let changed = names.into_iter().filter(|&name| before[name] != now[name]);
    changed.map(|name| [name.clone(), plain(&before[name]), plain(&now[name])]).collect()
}

/// A value as a message shows it.
pub(crate) fn plain(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::changes;

    #[test]
    fn a_setting_that_is_added_or_dropped_is_a_change() {
        let (saved, own) = (json!({"a": 1, "b": 2}), json!({"b": 2, "c": "x"}));
        assert_eq!(
            changes("", &saved, &own),
            "; a was 1, and is now unset; c was unset, and is now x"
        );
    }
}
