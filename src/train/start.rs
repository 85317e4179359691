//! From a builder to a trainer: the plan, the starting state, the checks, and resuming.

use std::collections::BTreeMap;

use oarlock_plan::{PlanSpec, rows_of, starts};
use serde_json::{Value, json};

use super::builder::{Job, TrainerBuilder};
use super::fingerprint::Fingerprint;
use super::frozen::{Frozen, Updated};
use super::placement;
use super::record::{ProgramRecord, Record, Run};
use super::recovery::Recovery;
use super::report::Reporter;
use super::settings::Settings;
use super::stepper::Stepper;
use super::trainer::{Phase, Trainer};
use super::utilisation::Utilisation;
use crate::agreement::Terms;
use crate::errors::ensure;
use crate::optim::{self, Optimizer};
use crate::planner::{Recipe, Training};
use crate::{Layout, Plan, Planner, Result, Shard, Tree, freeze};

impl<'a, M: Tree + 'a, B: Tree + 'a, O: Optimizer + 'a> TrainerBuilder<'a, M, B, O> {
    /// Plans, makes the model and the optimizer's state, and loads the newest checkpoint if there
    /// is one. Every rank must call it.
    ///
    /// It fails on all ranks if they differ in their settings, their plan, or their copies of the
    /// starting weights or the first batch. It also fails if the checkpoint is of another run.
    pub fn build(self) -> Result<Trainer<'a, M, B, O>> {
        let TrainerBuilder { recipe, mut job } = self;
        let updated = Updated::default();
        let recipe = updated.watch(recipe);
        let (world, dtype) = (job.world.clone(), recipe.dtype);
        let [fixed, mut changeable] = settings_by_name(&job.settings, &recipe);
        job.terms().and_all(&fixed).and_all(&changeable).agree(&world)?;
        job.check()?;
        let reporter = Reporter::new(&world, &job.outputs, job.settings.steps, &job.unit)?;

        // Before there is a model, measuring adds nothing to the peak of memory.
        let utilisation = Utilisation::measure(&world, dtype)?;

        let (plan, question, recipe) = match job.plan.take() {
            Some(plan) => (plan, Value::Null, recipe),
            None => job.ask_planner(recipe)?,
        };
        let (model, batch) = ((job.model)(&plan)?, (job.batches)(0, &plan.batch())?);
        let spec = PlanSpec::of(&plan, &model);
        let terms = Terms::default().and_fields("the plan", "", &spec.to_value());
        terms
            .and_all(types("the model", &model))
            .and_all(types("the batch", &batch))
            .agree(&world)?;
        let model = plan.store(&{ model })?;
        let (record, not_finite): (Box<dyn Record>, _) = match job.format.take() {
            Some(format) => ((format.record)(&model, &plan)?, Vec::new()),
            None => {
                let starting_weights = Fingerprint::agreed(&world, "the starting weights", &model)?;
                let first_batch = Fingerprint::agreed(&world, "the first batch", &batch)?;
                changeable.insert("the mesh".to_owned(), plan.mesh().to_string());
                let not_finite = starting_weights.not_finite();
                let run = Run { starting_weights, first_batch, fixed, changeable };
                let record = ProgramRecord { world: world.clone(), steps: job.settings.steps, run };
                (Box::new(record), not_finite)
            }
        };

        let trainable = job.trainable(&recipe, &plan, &model, &batch)?;
        let description = job.description.unwrap_or_else(|| describe(&model, &trainable, &batch));
        let state = recipe.start(model, &trainable)?;
        let (recovery, state) = match job.checkpoints {
            Some(checkpoints) => {
                let omits = job.settings.omits_frozen;
                let frozen =
                    Frozen::for_run(&world, &checkpoints, &state.model, &trainable, omits)?;
                let planned = placement::record(question, &spec);
                let (recovery, state) =
                    Recovery::resume(checkpoints, record, planned, (frozen, updated), state)?;
                (Some(recovery), state)
            }
            None => (None, state),
        };

        let (device, mesh, backend) = (world.device(), plan.mesh(), world.backend());
        let remarks = placement::remarks(&spec);
        let summary =
            format!("{description}; {dtype} on {device}, mesh {mesh} over {backend}{remarks}");
        Ok(Trainer {
            stepper: Stepper::new(plan, recipe, state, job.settings.is_eager),
            settings: job.settings,
            batches: job.batches,
            validation: job.validation,
            units: job.units,
            real_units: job.real_units,
            utilisation: Some(utilisation),
            reporter,
            steps_done: recovery.as_ref().and_then(|it| it.saved).unwrap_or(0),
            recovery,
            not_finite,
            by_rank: world.mesh([("ranks", world.size())])?.place([Shard(0)]),
            phase: Phase::Built(summary),
        })
    }
}

impl<'a, M: Tree, B: Tree> Job<'a, M, B> {
    /// What decides the calls that a rank makes.
    fn terms(&self) -> Terms {
        let planner = self.planner.as_ref().map(Planner::constraints);
        (self.settings.terms())
            .and("whether a plan is given", self.plan.is_some())
            .and("whether there are checkpoints", self.checkpoints.is_some())
            .and_fields("the planner", "", &planner.unwrap_or_default())
    }

    fn check(&self) -> Result<()> {
        let has_both = self.plan.is_some() && self.planner.is_some();
        ensure!(!has_both, "give the trainer a `plan` or a `planner`, not both");
        let is_idle = self.settings.checkpoint_every.is_some() && self.checkpoints.is_none();
        ensure!(!is_idle, "`checkpoint_every` is set, but there are no `checkpoints`");
        self.settings.check()
    }

    /// The plan, and what the planner was asked. A run that resumes keeps the earlier answer.
    fn ask_planner<O: Optimizer>(
        &self,
        recipe: Recipe<'a, M, B, O>,
    ) -> Result<(Plan, Value, Recipe<'a, M, B, O>)> {
        let planner = self.planner.clone().unwrap_or_else(|| Planner::new(&self.world));
        let batch = |layout: &Layout| match &self.largest_batch {
            Some(largest) => largest(layout),
            None => (self.batches)(0, layout),
        };
        let build = |plan: &Plan| Ok(((self.model)(plan)?, batch(&plan.batch())?));
        let training = Training::new(recipe, build)?;
        let question = self.format.as_ref().map(|it| it.question.clone()).unwrap_or_else(|| {
            json!({
                "ranks": self.world.size(),
                "on_host": self.world.device().is_host(),
                "dtype": training.recipe.dtype.name(),
                "batch": types("the batch", &training.batch),
                "constraints": planner.constraints(),
            })
        });
        let earlier =
            self.checkpoints.as_ref().and_then(|it| placement::earlier(it, &question, &training));
        // A program's loss may have been edited since, and a plan lists the ops of its loss.
        let earlier = earlier.filter(|it| self.format.is_some() || planner.can_run(&training, it));
        let spec = earlier.map_or_else(|| planner.choose(&training), Ok)?;
        Ok((spec.on(&self.world)?, question, training.recipe))
    }

    /// A loss that reads values cannot be traced. All that is not frozen may then get a gradient.
    fn trainable<O: Optimizer>(
        &self,
        recipe: &Recipe<M, B, O>,
        plan: &Plan,
        model: &M,
        batch: &B,
    ) -> Result<Vec<String>> {
        let is_free = |path: &String| !self.settings.frozen.iter().any(|it| starts(it, path));
        match recipe.trainable(plan, model, batch) {
            Err(_) if self.settings.is_eager => {
                freeze(model, &self.settings.frozen)?;
                Ok(optim::parameters(model).into_keys().filter(is_free).collect())
            }
            traced => traced,
        }
    }
}

/// Those that a resumed run must keep, and those that it may change.
fn settings_by_name<M, B, O: Optimizer>(
    settings: &Settings,
    recipe: &Recipe<M, B, O>,
) -> [BTreeMap<String, String>; 2] {
    let key = ("the key".to_owned(), format!("{:016x}", recipe.key.bits()));
    let or_unset = |value: Option<String>| value.unwrap_or("unset".to_owned());
    let own = [
        ("`steps`", or_unset(settings.steps.map(|it| it.to_string()))),
        ("`schedule`", format!("{:?}", settings.schedule())),
        ("`clip`", or_unset(recipe.clip.map(|it| it.to_string()))),
        ("`dtype`", recipe.dtype.to_string()),
    ];
    let optimizer = recipe.optimizer.settings().into_iter();
    let optimizer = optimizer.map(|(name, value)| (format!("the optimizer's `{name}`"), value));
    [
        settings.named.clone().into_iter().chain([key]).collect(),
        own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(optimizer).collect(),
    ]
}

/// The dtype and shape of each tensor, by a name for it.
fn types(name: &str, tree: &impl Tree) -> BTreeMap<String, String> {
    let leaves = tree.leaves().into_iter();
    leaves
        .map(|(path, it)| (format!("`{path}` in {name}"), format!("{}{}", it.dtype(), it.shape())))
        .collect()
}

fn describe(model: &impl Tree, trainable: &[String], batch: &impl Tree) -> String {
    let parameters = optim::parameters(model);
    let all: usize = parameters.values().map(|it| it.shape().numel()).sum();
    let trained = trainable.iter().filter_map(|path| parameters.get(path));
    let trained: usize = trained.map(|it| it.shape().numel()).sum();
    let share = if trained < all { format!(", of which {trained} train") } else { String::new() };
    let rows = rows_of(batch).map_or(String::new(), |rows| format!(", batches of {rows} rows"));
    format!("{all} parameters{share}{rows}")
}
