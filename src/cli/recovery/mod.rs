//! What `--checkpoint-dir` adds to the trainer's checkpoints: the run's options, and what is said
//! when they change.

mod record;
mod released;

use serde_json::{Value, json};

use super::inputs::Reading;
use super::options::Options;
use super::settings;
use crate::errors::{ensure, in_file};
use crate::progress::note;
use crate::{Checkpoint, Checkpoints, Result, World, train};
pub(super) use record::Record;
use record::{Tokenizing, changeable};

pub(super) struct Recovery<'a> {
    world: World,
    options: &'a Options,
    /// What the directory's `options.toml` had.
    earlier_options: toml::Table,
    /// How the run reads its data.
    pub reading: Reading,
}

const KEEP: &str = "checkpoint-keep";
/// Options that say where things are, those that a finished run still uses, and those whose change
/// is told with the record's.
const NOT_OF_TRAINING: [&str; 9] = [
    "merge",
    "model",
    "data",
    "checkpoint-dir",
    "export",
    "export-dtype",
    "export-shard-size",
    KEEP,
    "mesh",
];

impl<'a> Recovery<'a> {
    /// Takes the directory's lock, if there is a directory.
    pub fn open(
        world: &World,
        options: &'a Options,
    ) -> Result<(Recovery<'a>, Option<Checkpoints>)> {
        let (mut checkpoints, mut earlier_options) = (None, toml::Table::new());
        let mut reading = Reading::FRESH;
        if let Some(path) = &options.checkpoint_dir {
            let opened = Checkpoints::open(world, path)?;
            if let Some(newest) = opened.newest() {
                record::check_kind(options, &newest)?;
                reading = newest.metadata().map_or(reading, |it: Record| it.data.reading);
            }
            earlier_options = settings::saved(path);
            let kept = earlier_options.get(KEEP).and_then(|it| it.clone().try_into().ok());
            let opened = opened.assume_kept(kept);
            checkpoints = Some(options.checkpoint_keep.into_iter().fold(opened, Checkpoints::keep));
        }
        Ok((Recovery { world: world.clone(), options, earlier_options, reading }, checkpoints))
    }

    /// What the trainer stores in its checkpoints, and holds against the one that it resumes.
    pub fn with(&self, record: Record) -> Box<dyn train::Record + '_> {
        Box::new((self, record))
    }

    /// Writes `options.toml`, unless the run is finished, and was therefore trained with others.
    pub fn save_options(
        &self,
        mut resolved: toml::Table,
        steps: u64,
        checkpoints: &Checkpoints,
        was_finished: bool,
    ) -> Result<()> {
        if let Some(folder) = self.options.checkpoint_dir.as_ref().filter(|_| !was_finished) {
            resolved.insert(KEEP.to_owned(), (checkpoints.kept().1.get() as i64).into());
            return settings::save(&resolved, folder);
        }
        let told = changeable(self.options, steps);
        let is_new = |(name, value): &(&String, &toml::Value)| {
            let earlier = self.earlier_options.get(*name).unwrap_or(&toml::Value::Boolean(false));
            !told.contains_key(*name)
                && !NOT_OF_TRAINING.contains(&name.as_str())
                && earlier != *value
        };
        let unused = Vec::from_iter(resolved.iter().filter(is_new).map(|it| format!("--{}", it.0)));
        if !unused.is_empty() && !self.earlier_options.is_empty() {
            let unused = unused.join(", ");
            note(&self.world, format_args!("no step is left, so these were not used: {unused}"));
        }
        Ok(())
    }
}

impl train::Record for (&Recovery<'_>, Record) {
    fn at(&mut self, step: u64) -> Value {
        self.1.data.next_batch = step;
        json!(self.1)
    }

    fn continue_from(&self, checkpoint: &Checkpoint, checkpoints: &Checkpoints) -> Result<()> {
        let (Recovery { world, options, .. }, record) = self;
        let (path, saved) = (checkpoint.path(), checkpoint.metadata()?);
        let as_released = || released::outline(world, options, record.data.seq).ok();
        let tokenizing =
            record.check_continues(&saved, as_released).map_err(|cause| in_file(path, cause))?;
        let (path, last) = (path.display(), record.steps);
        let (end, given) = options.epochs.map_or(("--steps", last), |it| ("--epochs", it.get()));
        ensure!(checkpoint.step() <= last, "{path} is already past {end} {given}");
        let mut changes = record.changes(&saved);
        let (before, now) = checkpoints.kept();
        if options.checkpoint_keep.is_some() && before != Some(now) {
            let before = before.map_or("not recorded".into(), |count| count.to_string());
            changes += &format!("; --{KEEP} was {before}, and is now {now}");
        }
        let was_finished = checkpoint.step() == last;
        let line = match (was_finished, changes.is_empty()) {
            (false, _) => format!("resuming from {path}{changes}"),
            (true, true) => format!("{path} is the end of the run"),
            (true, false) => format!(
                "{path} is the end of the run, so the new options were not used{changes}; to train \
                 with them, raise {end}, or give a new run its own --checkpoint-dir"
            ),
        };
        note(world, line);
        if tokenizing == Tokenizing::Corrected && !was_finished {
            note(
                world,
                "tokenizing has been corrected since that was saved: the files are the same, and \
                 the run goes on with the corrected tokens",
            );
        }
        Ok(())
    }
}
