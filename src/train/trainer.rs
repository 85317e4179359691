//! The training loop.

use std::fmt::Display;
use std::time::Instant;

use super::evaluate::evaluate;
use super::figures::{Evaluation, Step};
use super::recovery::Recovery;
use super::report::{Reporter, Usage};
use super::settings::Settings;
use super::stepper::Stepper;
use super::utilisation::Utilisation;
use crate::agreement::Terms;
use crate::errors::{ensure, invalid};
use crate::host::peak_resident_bytes;
use crate::optim::{AdamW, Optimizer, global_norm};
use crate::progress::{note, remark};
use crate::{
    Checkpoints, Error, ErrorKind, Layout, Plan, Result, StopRequest, Tensor, Tree, World,
};

/// Gives the batch of an index, in a layout.
pub(super) type Batches<'a, B> = Box<dyn Fn(u64, &Layout) -> Result<B> + 'a>;
/// Gives the number of tokens, or other units, that are not padding in the batch of an index.
pub(super) type RealUnits<'a> = Box<dyn Fn(u64) -> Result<usize> + 'a>;

/// Trains a model `M` on batches `B` with an optimizer `O`. [`Trainer::builder`] makes one.
///
/// [`run`](Trainer::run) trains to the end, and [`step`](Trainer::step) takes one step from the
/// caller's own loop. Both validate, report, save and stop on request. Every rank makes the same
/// calls.
pub struct Trainer<'a, M, B, O = AdamW> {
    pub(super) settings: Settings,
    pub(super) stepper: Stepper<'a, M, B, O>,
    pub(super) batches: Batches<'a, B>,
    pub(super) validation: Option<Batches<'a, B>>,
    /// Counts what the throughput is reported in.
    pub(super) units: Box<dyn Fn(&B) -> usize + 'a>,
    pub(super) real_units: Option<RealUnits<'a>>,
    pub(super) utilisation: Option<Utilisation>,
    pub(super) reporter: Reporter,
    pub(super) recovery: Option<Recovery<'a>>,
    /// The paths of the model's tensors that held infinities from the start, as a mask may.
    pub(super) not_finite: Vec<String>,
    /// One row for each rank.
    pub(super) by_rank: Layout,
    pub(super) steps_done: u64,
    pub(super) phase: Phase,
}

pub(super) enum Phase {
    /// Nothing has been printed yet, and a signal ends the job at once. It holds the first line.
    Built(String),
    Running(Option<StopRequest>),
    Stopped,
    /// The model may hold a bad update, which must reach no checkpoint.
    Failed(Error),
}

impl<M: Tree, B: Tree, O: Optimizer> Trainer<'_, M, B, O> {
    /// Trains on the builder's batches until the last step, or until the job is asked to stop.
    /// [`was_stopped`](Trainer::was_stopped) tells which.
    pub fn run(&mut self) -> Result<()> {
        let has_end = self.settings.steps.is_some();
        ensure!(has_end, "`run` needs to know when to end: give the builder `steps`");
        self.begin()?;
        while !self.is_done() {
            let started = Instant::now();
            let batch = (self.batches)(self.steps_done, &self.plan().batch())?;
            self.advance(batch, self.settings.schedule().at(self.steps_done + 1), started)?;
        }
        self.reporter.finish();
        Ok(())
    }

    /// Takes one step on a batch that lies as [`Plan::batch`] says, at the schedule's rate.
    ///
    /// A batch of a new shape is compiled anew. If the loss refuses a batch, the error leaves the
    /// trainer as it was. A loss or a gradient that is not finite ends the training.
    pub fn step(&mut self, batch: B) -> Result<Step> {
        self.begin()?;
        self.advance(batch, self.settings.schedule().at(self.steps_done + 1), Instant::now())
    }

    /// As [`step`](Trainer::step), at this learning rate, which must be the same on every rank.
    /// A new rate compiles nothing.
    pub fn step_with_lr(&mut self, batch: B, lr: f64) -> Result<Step> {
        self.begin()?;
        Terms::default().and("the learning rate", lr).agree(self.world())?;
        self.advance(batch, lr, Instant::now())
    }

    /// The mean loss and metrics over these batches. The loss gets no key, nothing is
    /// differentiated, and the model does not change.
    pub fn evaluate(&self, batches: impl IntoIterator<Item = Result<B>>) -> Result<Evaluation> {
        let recipe = &self.stepper.recipe;
        evaluate(self.plan(), self.model()?, recipe.dtype, batches, &recipe.loss)
    }

    /// Saves a checkpoint now, and waits until it is on disk. A loop that ends before the
    /// builder's `steps`, or has none, calls this at its end.
    pub fn save(&mut self) -> Result<()> {
        ensure!(
            self.recovery.is_some(),
            "there is nowhere to save: give the builder `checkpoints`"
        );
        self.check_health()?;
        self.start_save()?;
        self.check_saves(true)
    }

    /// The model, in the layout in which the plan stores it. It fails only if an error in the
    /// middle of a step has lost the weights.
    pub fn model(&self) -> Result<&M> {
        Ok(&self.stepper.state()?.model)
    }

    /// The plan that was given, chosen or resumed.
    pub fn plan(&self) -> &Plan {
        &self.stepper.plan
    }

    /// The number of steps taken, counting those of a run that was resumed. It is the index of the
    /// next batch.
    pub fn steps_done(&self) -> u64 {
        self.steps_done
    }

    /// Whether the last step has been taken, or the job has stopped on request.
    pub fn is_done(&self) -> bool {
        self.was_stopped() || Some(self.steps_done) == self.settings.steps
    }

    /// Whether the job was asked to stop before its last step.
    pub fn was_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped)
    }

    /// Prints a line on rank 0, without disturbing the progress bar.
    pub fn print(&self, line: impl Display) {
        self.reporter.print(line);
    }

    pub(crate) fn checkpoints(&self) -> Option<&Checkpoints> {
        self.recovery.as_ref().map(|it| &it.checkpoints)
    }

    fn world(&self) -> &World {
        self.plan().mesh().world()
    }

    /// Announces the run and validates its starting weights, the first time that it is called.
    fn begin(&mut self) -> Result<()> {
        let Phase::Built(summary) = &self.phase else { return self.check_health() };
        let watches = self.settings.stops_on_signal || self.recovery.is_some();
        let watches = watches && !self.settings.leaves_signals;
        let stop = watches.then(|| StopRequest::watch(self.world())).transpose()?;
        self.reporter.start(self.steps_done, summary);
        self.phase = Phase::Running(stop);
        if self.steps_done == 0
            && let Some(evaluation) = self.validate()?
        {
            self.reporter.check_names(evaluation.metrics.keys())?;
            self.reporter.first_validation(&evaluation);
        }
        Ok(())
    }

    fn advance(&mut self, batch: B, lr: f64, started: Instant) -> Result<Step> {
        let done = self.steps_done;
        ensure!(
            !self.was_stopped(),
            "the run was asked to stop at step {done}; check `is_done` first"
        );
        ensure!(!self.is_done(), "the run has ended at step {done}; check `is_done` first");
        let (number, units) = (self.steps_done + 1, (self.units)(&batch));
        let real_units = self.real_units.as_ref().map(|it| it(self.steps_done)).transpose()?;
        let (recipe, model) = (&self.stepper.recipe, &self.stepper.state()?.model);
        let work = self.utilisation.as_mut().and_then(|it| it.work(recipe, model, &batch));
        let received = self.world().bytes_received();
        let mut step = match self.stepper.run(batch, number, lr) {
            Ok(step) => Step { seconds: started.elapsed().as_secs_f64(), ..step },
            // The step was refused before it changed anything.
            Err(error) if error.kind() == ErrorKind::Invalid && self.model().is_ok() => {
                return Err(error);
            }
            Err(error) => return Err(self.fail(error)),
        };
        self.reporter.check_names(step.metrics.keys()).map_err(|error| self.fail(error))?;
        let usage = self.usage(received)?;
        self.steps_done = number;
        step.validation = self.validate()?;
        self.reporter.step(&step, units, real_units, work, usage);
        self.save_or_stop()?;
        Ok(step)
    }

    fn usage(&self, received_before: u64) -> Result<Usage> {
        let world = self.world();
        let received = world.bytes_received() - received_before;
        let own = [peak_resident_bytes(), world.memory_use().peak_bytes as u64, received];
        let own = own.map(|it| it as i64);
        let all = self.by_rank.from_fn([world.size(), own.len()], |_| Ok(own.into()))?;
        let largest = all.max(0)?.to_vec()?;
        Ok(Usage {
            peak_rss_bytes: largest[0],
            peak_tensor_bytes: largest[1],
            comm_bytes: largest[2],
        })
    }

    fn validate(&self) -> Result<Option<Evaluation>> {
        let due = self.validation.as_ref().zip(self.settings.validation_after(self.steps_done));
        let layout = self.plan().batch();
        due.map(|(batches, indices)| self.evaluate(indices.map(|it| batches(it, &layout))))
            .transpose()
    }

    fn save_or_stop(&mut self) -> Result<()> {
        // A save that failed ends the run now, and not only when the next is due.
        self.check_saves(false)?;
        let Phase::Running(stop) = &self.phase else { return Ok(()) };
        let (step, is_watching) = (self.steps_done, stop.is_some() || self.recovery.is_some());
        if stop.as_ref().map_or(Ok(false), StopRequest::requested)? && !self.is_done() {
            self.phase = Phase::Stopped;
        }
        if is_watching && (self.is_done() || self.settings.saves_after(step)) {
            self.start_save()?;
        }
        if self.is_done() {
            self.reporter.finish();
            self.check_saves(true)?;
        }
        if self.was_stopped() && self.recovery.is_some() {
            let line = format_args!("stopped and saved at step {step}; the same command resumes");
            note(self.world(), line);
        }
        Ok(())
    }

    /// An update can overflow although its loss and gradients were finite, so this checks first.
    fn start_save(&mut self) -> Result<()> {
        let (state, step) = (self.stepper.state()?, self.steps_done);
        let is_omitted = |path: &str| self.recovery.as_ref().is_some_and(|it| it.omits(path));
        let weights = state.model.leaves().into_iter();
        let weights = weights.filter(|it| !self.not_finite.contains(&it.0) && !is_omitted(&it.0));
        let checked: Vec<Tensor> =
            weights.chain(state.optimizer.leaves()).map(|(_, leaf)| leaf.clone()).collect();
        if !global_norm(&checked)?.item::<f64>()?.is_finite() {
            let message =
                format!("step {step} diverged: the weights overflow; try a lower learning rate");
            return Err(self.fail(Error::new(ErrorKind::Value, message)));
        }
        self.recovery.as_mut().map_or(Ok(()), |it| it.save(step, state))
    }

    fn check_saves(&mut self, waits: bool) -> Result<()> {
        self.recovery.as_mut().map_or(Ok(()), |it| it.check(waits))
    }

    fn check_health(&self) -> Result<()> {
        match &self.phase {
            Phase::Failed(cause) => Err(invalid(format!("the trainer has failed: {cause}"))),
            _ => Ok(()),
        }
    }

    /// Lets the last good state reach the disk, if all ranks have met this same error.
    fn fail(&mut self, error: Error) -> Error {
        if error.kind() == ErrorKind::Value
            && let Err(unsaved) = self.check_saves(true)
        {
            remark(self.world(), unsaved);
        }
        self.phase = Phase::Failed(error.clone());
        error
    }
}
