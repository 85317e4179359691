//! Saving a run as it goes, resuming it, and stopping it on request.

mod record;

use std::fmt::Display;
use std::io::Write;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::Args;

use super::options::{Options, positive};
use super::step::State;
use crate::errors::{in_file, invalid};
use crate::optim::global_norm;
use crate::{Checkpoints, Error, ErrorKind, Result, StopRequest, World};
pub(super) use record::Record;

#[derive(Args)]
pub(super) struct RecoveryOptions {
    /// Save to DIR/step-N/, also at the end and on SIGTERM, SIGINT or SIGUSR1. Resume from the
    /// newest whole checkpoint there
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    pub checkpoint_dir: Option<PathBuf>,
    /// Steps from one checkpoint to the next
    #[arg(long, value_name = "N", default_value = "1000", value_parser = positive::<NonZeroU64>, requires = "checkpoint_dir", help_heading = "Checkpoints")]
    checkpoint_every: NonZeroU64,
    /// How many of the newest checkpoints are kept
    #[arg(long, value_name = "K", default_value = "2", value_parser = two_or_more, requires = "checkpoint_dir", help_heading = "Checkpoints")]
    checkpoint_keep: NonZeroUsize,
}

/// Every rank has one and calls it alike. With no `--checkpoint-dir`, it does nothing.
pub(super) struct Recovery {
    world: World,
    checkpoints: Option<Checkpoints>,
    every: NonZeroU64,
    last_step: u64,
    /// From the first step on. Before that, a signal may end the job at once.
    running: Option<(Record, StopRequest)>,
    stopped_at: Option<u64>,
}

impl Recovery {
    /// Takes the directory's lock.
    pub fn open(world: &World, options: &Options) -> Result<Recovery> {
        let RecoveryOptions { checkpoint_dir, checkpoint_every, checkpoint_keep } =
            &options.recovery;
        let open = |path| Ok::<_, Error>(Checkpoints::open(world, path)?.keep(*checkpoint_keep));
        Ok(Recovery {
            world: world.clone(),
            checkpoints: checkpoint_dir.as_ref().map(open).transpose()?,
            every: *checkpoint_every,
            last_step: options.steps.get(),
            running: None,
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
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(0) };
        let (record, mut done) = (describe(state)?, 0);
        if let Some(checkpoint) = checkpoints.resume(state)? {
            let (path, saved) = (checkpoint.path(), checkpoint.metadata()?);
            record.check_continues(&saved).map_err(|cause| in_file(path, cause))?;
            done = checkpoint.step();
            let (path, last) = (path.display(), self.last_step);
            if done > last {
                return Err(invalid(format!("{path} is already past --steps {last}")));
            }
            match done == last {
                true => self.note(format_args!("{path} is the end of the run")),
                false => self.note(format_args!("resuming from {path}{}", record.changes(&saved))),
            }
        }
        self.running = Some((record, StopRequest::watch(&self.world)?));
        Ok(done)
    }

    /// Starts a save if one is due, and returns whether the job was asked to stop here.
    pub fn after_step(&mut self, step: u64, state: &State) -> Result<bool> {
        let (Some(checkpoints), Some((record, stop))) = (&mut self.checkpoints, &mut self.running)
        else {
            return Ok(false);
        };
        // A save that failed ends the run now, and not only when the next is due.
        checkpoints.is_saving()?;
        let stops = stop.requested()? && step < self.last_step;
        if stops || step % self.every == 0 || step == self.last_step {
            // An update can overflow although its loss and gradients were finite.
            if !global_norm(state)?.item::<f64>()?.is_finite() {
                let message =
                    format!("step {step} diverged: the weights overflow; try a lower --lr");
                return Err(self.fail(Error::new(ErrorKind::Value, message)));
            }
            checkpoints.save(step, state, record.at(step))?;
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

    /// Waits for the last save, and returns whether the run has reached its end.
    pub fn finish(mut self) -> Result<bool> {
        self.checkpoints.as_mut().map(Checkpoints::wait).transpose()?;
        if let Some(step) = self.stopped_at {
            self.note(format_args!("stopped and saved at step {step}; the same command resumes"));
        }
        Ok(self.stopped_at.is_none())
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
