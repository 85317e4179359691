//! Saving a run as it goes, resuming it, and stopping it on request.

mod record;
mod released;

use std::fmt::Display;
use std::io::Write;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use clap::Args;

use super::options::{Options, positive};
use super::settings;
use super::step::State;
use crate::errors::{in_file, invalid};
use crate::optim::global_norm;
use crate::{Checkpoint, Checkpoints, Error, ErrorKind, Result, StopRequest, World};
use record::Tokenizing;
pub(super) use record::{PROVENANCE, Record};

#[derive(Args)]
pub(super) struct RecoveryOptions {
    /// Save to DIR/step-N/, also at the end and on SIGTERM, SIGINT or SIGUSR1. Resume from the
    /// newest whole checkpoint there
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    pub checkpoint_dir: Option<PathBuf>,
    /// Steps from one checkpoint to the next
    #[arg(long, value_name = "N", default_value = "1000", value_parser = positive::<NonZeroU64>, requires = "checkpoint_dir", help_heading = "Checkpoints")]
    checkpoint_every: NonZeroU64,
    /// How many of the newest checkpoints are kept [default: 2, or as many as the run has kept]
    #[arg(long, value_name = "K", value_parser = two_or_more, requires = "checkpoint_dir", help_heading = "Checkpoints")]
    checkpoint_keep: Option<NonZeroUsize>,
}

/// Every rank has one and calls it alike. With neither `--checkpoint-dir` nor `--export`, it does
/// nothing.
pub(super) struct Recovery<'a> {
    world: World,
    options: &'a Options,
    checkpoints: Option<Checkpoints>,
    /// What the directory's `options.toml` had.
    earlier_options: toml::Table,
    record: Option<Record>,
    /// From the first step on. Before that, a signal may end the job at once.
    stop: Option<StopRequest>,
    was_finished: bool,
    /// Whether the folder of `--export` held a model at the start.
    had_export: bool,
    stopped_at: Option<u64>,
}

const KEEP: &str = "checkpoint-keep";
/// Options that say where things are, and those that a finished run still uses.
const NOT_OF_TRAINING: [&str; 5] = ["model", "data", "checkpoint-dir", "export", "export-dtype"];

impl Recovery<'_> {
    /// Takes the directory's lock.
    pub fn open<'a>(world: &World, options: &'a Options) -> Result<Recovery<'a>> {
        let RecoveryOptions { checkpoint_dir, checkpoint_keep, .. } = &options.recovery;
        let (mut checkpoints, mut earlier_options) = (None, toml::Table::new());
        if let Some(path) = checkpoint_dir {
            let opened = Checkpoints::open(world, path)?;
            earlier_options = settings::saved(path);
            let kept = earlier_options.get(KEEP).and_then(|it| it.clone().try_into().ok());
            let opened = opened.assume_kept(kept);
            checkpoints = Some(checkpoint_keep.iter().copied().fold(opened, Checkpoints::keep));
        }
        Ok(Recovery {
            world: world.clone(),
            options,
            checkpoints,
            earlier_options,
            record: None,
            stop: None,
            was_finished: false,
            had_export: options
                .export
                .as_ref()
                .is_some_and(|it| it.join("model.safetensors").exists()),
            stopped_at: None,
        })
    }

    /// Loads the newest checkpoint, if there is one, and returns the number of steps done.
    /// `describe` sees the state that a new run would start from.
    pub fn resume(
        &mut self,
        state: &mut State,
        describe: impl FnOnce(&State) -> Result<Record>,
    ) -> Result<u64> {
        let mut done = 0;
        if let Some(checkpoints) = &mut self.checkpoints {
            let record = describe(state)?;
            if let Some(checkpoint) = checkpoints.resume(state)? {
                done = checkpoint.step();
                self.go_on_from(&checkpoint, &record)?;
            }
            self.record = Some(record);
        }
        if self.checkpoints.is_some() || self.options.export.is_some() {
            self.stop = Some(StopRequest::watch(&self.world)?);
        }
        Ok(done)
    }

    /// Writes `options.toml`, unless the run is finished, and was therefore trained with others.
    pub fn save_options(&self, mut resolved: toml::Table, folder: &Path) -> Result<()> {
        if !self.was_finished {
            let kept = self.checkpoints.as_ref().map(|it| it.kept().1.get() as i64);
            resolved.extend(kept.map(|count| (KEEP.to_owned(), count.into())));
            return settings::save(&resolved, folder);
        }
        let is_new = |(name, value): &(&String, &toml::Value)| {
            let is_told =
                *name == KEEP || self.record.as_ref().is_some_and(|it| it.has_option(name));
            let earlier = self.earlier_options.get(*name).unwrap_or(&toml::Value::Boolean(false));
            !is_told && !NOT_OF_TRAINING.contains(&name.as_str()) && earlier != *value
        };
        let unused = Vec::from_iter(resolved.iter().filter(is_new).map(|it| format!("--{}", it.0)));
        if !unused.is_empty() && !self.earlier_options.is_empty() {
            self.note(format_args!(
                "no step is left, so these were not used: {}",
                unused.join(", ")
            ));
        }
        Ok(())
    }

    /// Starts a save if one is due, and returns whether the job was asked to stop here.
    pub fn after_step(&mut self, step: u64, state: &State) -> Result<bool> {
        let Some(stop) = &self.stop else { return Ok(false) };
        // A save that failed ends the run now, and not only when the next is due.
        self.checkpoints.as_mut().map(Checkpoints::is_saving).transpose()?;
        let is_last = step == self.options.steps.get();
        let stops = stop.requested()? && !is_last;
        if stops || is_last || step % self.options.recovery.checkpoint_every == 0 {
            // An update can overflow although its loss and gradients were finite.
            if !global_norm(state)?.item::<f64>()?.is_finite() {
                let message =
                    format!("step {step} diverged: the weights overflow; try a lower --lr");
                return Err(self.fail(Error::new(ErrorKind::Value, message)));
            }
            if let (Some(checkpoints), Some(record)) = (&mut self.checkpoints, &mut self.record) {
                checkpoints.save(step, state, record.at(step))?;
            }
        }
        self.stopped_at = stops.then_some(step);
        Ok(stops)
    }

    /// Lets the last good state reach the disk, if all ranks have met this same error.
    pub fn fail(&mut self, error: Error) -> Error {
        if error.kind() == ErrorKind::Value
            && let Some(Err(unsaved)) = self.checkpoints.as_mut().map(Checkpoints::wait)
        {
            self.note(format_args!("warning: {unsaved}"));
        }
        error
    }

    /// Waits for the last save, and returns the folder to export to, if an export is due.
    pub fn finish(mut self) -> Result<Option<PathBuf>> {
        self.checkpoints.as_mut().map(Checkpoints::wait).transpose()?;
        let Some(step) = self.stopped_at else { return Ok(self.options.export.clone()) };
        let Some(folder) = self.options.export.as_ref().filter(|_| self.checkpoints.is_none())
        else {
            self.note(format_args!("stopped and saved at step {step}; the same command resumes"));
            return Ok(None);
        };
        let steps = self.options.steps;
        self.note(format_args!(
            "stopped at step {step} of {steps}, and exporting the model as it is; only a run with \
             --checkpoint-dir can be resumed"
        ));
        // An unfinished model must not replace one that may be finished.
        let mut folder = folder.clone();
        if self.had_export {
            folder = folder.canonicalize().unwrap_or(folder);
            folder.as_mut_os_string().push(format!("-step-{step}"));
        }
        Ok(Some(folder))
    }

    /// Fails unless this run continues the checkpoint's, and says what has changed.
    fn go_on_from(&mut self, checkpoint: &Checkpoint, record: &Record) -> Result<()> {
        let (path, saved) = (checkpoint.path(), checkpoint.metadata()?);
        let as_released = || released::outline(&self.world, self.options, record.seq()).ok();
        let tokenizing =
            record.check_continues(&saved, as_released).map_err(|cause| in_file(path, cause))?;
        let (path, last) = (path.display(), self.options.steps.get());
        if checkpoint.step() > last {
            return Err(invalid(format!("{path} is already past --steps {last}")));
        }
        let mut changes = record.changes(&saved);
        if let Some((before, now)) = self.checkpoints.as_ref().map(Checkpoints::kept)
            && self.options.recovery.checkpoint_keep.is_some()
            && before != Some(now)
        {
            let before = before.map_or("not recorded".into(), |count| count.to_string());
            changes += &format!("; --{KEEP} was {before}, and is now {now}");
        }
        self.was_finished = checkpoint.step() == last;
        match (self.was_finished, changes.is_empty()) {
            (false, _) => self.note(format_args!("resuming from {path}{changes}")),
            (true, true) => self.note(format_args!("{path} is the end of the run")),
            (true, false) => self.note(format_args!(
                "{path} is the end of the run, so the new options were not used{changes}; to train \
                 with them, raise --steps, or give a new run its own --checkpoint-dir"
            )),
        }
        if tokenizing == Tokenizing::Corrected && !self.was_finished {
            self.note(
                "tokenizing has been corrected since that was saved: the files are the same, and \
                 the run goes on with the corrected tokens",
            );
        }
        Ok(())
    }

    fn note(&self, line: impl Display) {
        if self.world.rank() == 0 {
            let _ = writeln!(std::io::stderr(), "{line}");
        }
    }
}

fn two_or_more(text: &str) -> Result<NonZeroUsize, String> {
    let count = positive::<NonZeroUsize>(text)?;
    (count.get() >= 2).then_some(count).ok_or("keep at least 2, in case one is damaged".into())
}
