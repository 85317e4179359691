//! The settings of a trainer, one call for each.

use std::fmt::Display;
use std::path::Path;

use oarlock_plan::rows_of;
use serde_json::Value;

use super::record::Record;
use super::report::Outputs;
use super::settings::Settings;
use super::trainer::{Batches, RealUnits, Trainer};
use crate::optim::{AdamW, Optimizer, Schedule};
use crate::planner::Recipe;
use crate::{Checkpoints, DType, Key, Layout, Loss, Plan, Planner, Result, Tree, World, freeze};

/// The settings of a [`Trainer`] that is still to be [built](TrainerBuilder::build).
#[must_use]
pub struct TrainerBuilder<'a, M, B, O = AdamW> {
    pub(super) recipe: Recipe<'a, M, B, O>,
    pub(super) job: Job<'a, M, B>,
}

/// All that does not depend on the type of the optimizer.
pub(super) struct Job<'a, M, B> {
    pub world: World,
    pub model: MakeModel<'a, M>,
    pub batches: Batches<'a, B>,
    pub largest_batch: Option<MakeBatch<'a, B>>,
    pub validation: Option<Batches<'a, B>>,
    pub plan: Option<Plan>,
    pub planner: Option<Planner>,
    pub checkpoints: Option<Checkpoints>,
    pub settings: Settings,
    pub outputs: Outputs,
    pub unit: String,
    pub units: Box<dyn Fn(&B) -> usize + 'a>,
    pub real_units: Option<RealUnits<'a>>,
    pub description: Option<String>,
    pub format: Option<Format<'a, M>>,
}

/// For `oarlock train`, whose checkpoints have metadata in a released format. It compares its files
/// itself, byte for byte, so the trainer takes no fingerprints.
pub(crate) struct Format<'a, M> {
    /// All that decides the planner's choice. A run that resumes keeps its plan unless this changes.
    pub question: Value,
    pub record: MakeRecord<'a, M>,
}

type MakeModel<'a, M> = Box<dyn Fn(&Plan) -> Result<M> + 'a>;
type MakeBatch<'a, B> = Box<dyn Fn(&Layout) -> Result<B> + 'a>;
/// From the model as a new run would start it, and its plan.
type MakeRecord<'a, M> = Box<dyn FnOnce(&M, &Plan) -> Result<Box<dyn Record + 'a>> + 'a>;

impl<'a, M: Tree + 'a, B: Tree + 'a> Trainer<'a, M, B> {
    /// Starts to describe a training job. Unless the builder is told otherwise, the [`Planner`]
    /// places it, and [`AdamW`] trains it in `f32` at a rate of `1e-3`, with no clipping.
    ///
    /// - `model` makes the starting weights under a plan, usually with
    ///   [`Params`](crate::nn::Params). The planner calls it once more on a device with no memory.
    /// - `batches` gives the batch of an index, from 0, in a layout. It must give the same batch
    ///   whenever it is asked, so that a resumed run finds its place. A caller who brings each batch
    ///   to [`step`](Trainer::step) need only give one of the usual shape here.
    /// - `loss` gives a `(sum, count)` or a [`Loss`]. In training it gets a new key for each step,
    ///   for dropout. In validation it gets none.
    pub fn builder<L: Into<Loss>>(
        world: &World,
        model: impl Fn(&Plan) -> Result<M> + 'a,
        batches: impl Fn(u64, &Layout) -> Result<B> + 'a,
        loss: impl Fn(&M, &B, Option<Key>) -> Result<L> + 'a,
    ) -> TrainerBuilder<'a, M, B> {
        let job = Job {
            world: world.clone(),
            model: Box::new(model),
            batches: Box::new(batches),
            largest_batch: None,
            validation: None,
            plan: None,
            planner: None,
            checkpoints: None,
            settings: Settings::default(),
            outputs: Outputs::default(),
            unit: "rows".to_owned(),
            units: Box::new(|batch| rows_of(batch).unwrap_or(1)),
            real_units: None,
            description: None,
            format: None,
        };
        TrainerBuilder { recipe: Recipe::new(loss, AdamW::default()), job }
    }
}

impl<'a, M: Tree + 'a, B: Tree + 'a, O: Optimizer + 'a> TrainerBuilder<'a, M, B, O> {
    /// The number of the step at which the run ends.
    pub fn steps(mut self, steps: u64) -> Self {
        self.job.settings.steps = Some(steps);
        self
    }

    /// Trains with this optimizer, which needs only its settings. The trainer makes its state.
    pub fn optimizer<P: Optimizer>(self, optimizer: P) -> TrainerBuilder<'a, M, B, P> {
        let Recipe { loss, clip, dtype, key, .. } = self.recipe;
        TrainerBuilder { recipe: Recipe { loss, optimizer, clip, dtype, key }, job: self.job }
    }

    /// The learning rate of each step.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.job.settings.schedule = Some(schedule);
        self
    }

    /// Scales gradients down to this global norm if theirs is larger.
    pub fn clip(mut self, max_norm: impl Into<Option<f64>>) -> Self {
        self.recipe.clip = max_norm.into();
        self
    }

    /// Leaves the parameters under these paths as they are, with no gradient and no optimizer
    /// state. In a path, `*` stands for any one name or index.
    pub fn freeze(mut self, paths: &[impl AsRef<str>]) -> Self {
        let paths = Vec::from_iter(paths.iter().map(|it| it.as_ref().to_owned()));
        self.job.settings.frozen.extend(paths.clone());
        let loss = self.recipe.loss;
        self.recipe.loss =
            Box::new(move |model, batch, key| loss(&freeze(model, &paths)?, batch, key));
        self
    }

    /// The dtype of the forward and backward passes. Weights and optimizer state keep theirs.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.recipe.dtype = dtype;
        self
    }

    /// The key from which each step's key for the loss is derived.
    pub fn key(mut self, key: Key) -> Self {
        self.recipe.key = key;
        self
    }

    /// Whether to run op by op, and not to compile the step. Under a given [`plan`](Self::plan)
    /// with no micro-batches, the loss may then read and print values.
    pub fn eager(mut self, is_eager: bool) -> Self {
        self.job.settings.is_eager = is_eager;
        self
    }

    /// Uses this plan, and does not ask the planner.
    pub fn plan(mut self, plan: Plan) -> Self {
        self.job.plan = Some(plan);
        self
    }

    /// Asks a planner that has constraints, such as a memory limit. It plans for the trainer's dtype.
    pub fn planner(mut self, planner: Planner) -> Self {
        self.job.planner = Some(planner);
        self
    }

    /// Plans for a batch of this shape, and not for the first. Give it if the batches differ in
    /// size. Its values do not matter.
    pub fn largest_batch(mut self, batch: impl Fn(&Layout) -> Result<B> + 'a) -> Self {
        self.job.largest_batch = Some(Box::new(batch));
        self
    }

    /// Evaluates the first `count` of these batches before the first step, at intervals, and after
    /// the last step.
    pub fn validation(
        mut self,
        count: u64,
        batches: impl Fn(u64, &Layout) -> Result<B> + 'a,
    ) -> Self {
        self.job.settings.validation_batches = Some(count);
        self.job.validation = Some(Box::new(batches));
        self
    }

    /// The steps from one validation to the next. The default is a tenth of the
    /// [`steps`](Self::steps), or 1,000 without those.
    pub fn validate_every(mut self, steps: u64) -> Self {
        self.job.settings.validate_every = Some(steps);
        self
    }

    /// Resumes from the newest of these checkpoints. Saves there at intervals, after the last step,
    /// and when the job is [asked to stop](crate::StopRequest).
    pub fn checkpoints(mut self, checkpoints: Checkpoints) -> Self {
        self.job.checkpoints = Some(checkpoints);
        self
    }

    /// The steps from one checkpoint to the next. The default is 1,000.
    pub fn checkpoint_every(mut self, steps: u64) -> Self {
        self.job.settings.checkpoint_every = Some(steps);
        self
    }

    /// Whether the checkpoints of a new run hold the frozen parameters too, as they do by default.
    ///
    /// If not, they have a checksum of each, and a resumed run fails unless its `model` gives the
    /// same values. A resumed run goes on as its checkpoint began.
    pub fn checkpoint_frozen(mut self, holds_them: bool) -> Self {
        self.job.settings.omits_frozen = !holds_them;
        self
    }

    /// Whether a run that has no checkpoints also finishes its step and returns when the job is
    /// [asked to stop](crate::StopRequest). Otherwise the signal ends the process.
    pub fn stop_on_signal(mut self, stops: bool) -> Self {
        self.job.settings.stops_on_signal = stops;
        self
    }

    /// Names something that must be the same on every rank, and in a checkpoint that is resumed.
    /// Use it for what the trainer cannot see, such as the version of the data or a constant in the loss.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.job.settings.named.insert(format!("`{name}`"), value.to_string());
        self
    }

    /// Appends a line of JSON to this file when each step ends.
    pub fn metrics(mut self, file: impl AsRef<Path>) -> Self {
        self.job.outputs.metrics = Some(file.as_ref().into());
        self
    }

    /// Writes event files for TensorBoard to this folder.
    pub fn tensorboard(mut self, folder: impl AsRef<Path>) -> Self {
        self.job.outputs.tensorboard = Some(folder.as_ref().into());
        self
    }

    /// Whether to show a progress bar on a terminal, and a line for each step elsewhere. It is on
    /// by default.
    pub fn progress(mut self, shows: bool) -> Self {
        self.job.outputs.is_quiet = !shows;
        self
    }

    /// Reports the speed in this unit, such as `tokens`, of which `count` tells how many a batch
    /// has. The default unit is `rows`.
    pub fn throughput(mut self, unit: &str, count: impl Fn(&B) -> usize + 'a) -> Self {
        (self.job.unit, self.job.units) = (unit.to_owned(), Box::new(count));
        self
    }

    /// Reports how many of the [throughput](Self::throughput)'s unit are not padding, in a field of
    /// the metrics file that is named after the unit. `count` gets the index of the step's batch.
    pub fn unpadded(mut self, count: impl Fn(u64) -> Result<usize> + 'a) -> Self {
        self.job.real_units = Some(Box::new(count));
        self.job.outputs.has_real_units = true;
        self
    }

    /// Reports the epoch, given the steps in one pass over the data.
    pub fn steps_per_epoch(mut self, steps: u64) -> Self {
        self.job.outputs.steps_per_epoch = Some(steps.max(1));
        self
    }

    /// Whether the validation before the first step gets a line of the metrics file, with a `step`
    /// of 0 and no `loss`. Otherwise the first step's line has its figures, as `val_NAME_at_0`.
    pub fn metrics_at_step_zero(mut self, has_line: bool) -> Self {
        self.job.outputs.has_line_zero = has_line;
        self
    }

    /// Reports a validation's perplexity too, which is the exponential of its loss.
    pub fn perplexity(mut self) -> Self {
        self.job.outputs.has_perplexity = true;
        self
    }

    /// What the run's first line says of the model and the data.
    pub fn description(mut self, text: impl Display) -> Self {
        self.job.description = Some(text.to_string());
        self
    }

    pub(crate) fn format(mut self, format: Format<'a, M>) -> Self {
        self.job.format = Some(format);
        self
    }
}
