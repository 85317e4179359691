//! One step of training: what the trainer runs, and what the planner dry-runs.

use std::cell::OnceCell;

use oarlock_plan::{DryRun, Outcome, Step, StepCost, Trace, Workload, rows_of, trace_loss};

use crate::errors::invalid;
use crate::optim::{self, Optimizer};
use crate::{DType, Key, Loss, Mesh, Plan, Result, Tensor, Tree, World, stack};

/// With a key in training, and without one in evaluation.
pub(crate) type LossFn<'a, M, B> = Box<dyn Fn(&M, &B, Option<Key>) -> Result<Loss> + 'a>;

/// All that defines a step, apart from its plan and its tensors.
pub(crate) struct Recipe<'a, M, B, O> {
    pub loss: LossFn<'a, M, B>,
    /// It has settings, and no state yet.
    pub optimizer: O,
    pub clip: Option<f64>,
    pub dtype: DType,
    /// Varied by the number of the step, it is the key of the loss.
    pub key: Key,
}

/// All that a step changes.
#[derive(Clone, Tree)]
pub(crate) struct State<M, O> {
    pub model: M,
    pub optimizer: O,
}

/// What a step reports, in one tensor so that the host waits only once.
#[derive(Clone, Tree)]
pub(crate) struct Figures {
    /// The loss, the norm of the gradients, and then the loss's extra terms and metrics.
    pub values: Tensor,
    /// Those of the extra terms and metrics.
    pub names: Vec<String>,
}

/// The state, the batch, the number of the step and the learning rate.
pub(crate) type Inputs<M, B, O> = (State<M, O>, B, Tensor, Tensor);
pub(crate) type Outputs<M, O> = (State<M, O>, Figures);

impl<'a, M: Tree, B: Tree, O: Optimizer> Recipe<'a, M, B, O> {
    /// In `f32`, with no clipping.
    pub fn new<L: Into<Loss>>(
        loss: impl Fn(&M, &B, Option<Key>) -> Result<L> + 'a,
        optimizer: O,
    ) -> Self {
        let loss = Box::new(move |model: &M, batch: &B, key| loss(model, batch, key).map(L::into));
        Recipe { loss, optimizer, clip: None, dtype: DType::F32, key: Key::new(0) }
    }

    /// The paths of the parameters that can get a gradient.
    pub fn trainable(&self, plan: &Plan, model: &M, batch: &B) -> Result<Vec<String>> {
        plan.trainable(model, batch, self.dtype, self.training_loss())
    }

    /// The state before the first step. The optimizer has state only for what trains.
    pub fn start(&self, model: M, trainable: &[String]) -> Result<State<M, O>> {
        let (mut optimizer, mut all) = (self.optimizer.clone(), optim::parameters(&model));
        let trained =
            optim::Tensors::from_iter(trainable.iter().filter_map(|it| all.remove_entry(it)));
        if trained.is_empty() {
            return Err(invalid(
                "nothing can be trained: no parameter gets a gradient from the loss",
            ));
        }
        optimizer.init(&trained).map(|()| State { model, optimizer })
    }

    /// [`update`](Recipe::update) as a function that can be compiled.
    pub fn step(&self, plan: &Plan, inputs: Inputs<M, B, O>) -> Result<Outputs<M, O>> {
        let (mut state, batch, number, lr) = inputs;
        self.update(plan, &mut state, &batch, &number, lr).map(|figures| (state, figures))
    }

    pub fn update(
        &self,
        plan: &Plan,
        State { model, optimizer }: &mut State<M, O>,
        batch: &B,
        number: &Tensor,
        lr: Tensor,
    ) -> Result<Figures> {
        let Outcome { loss, figures, gradients, mut updates, .. } = plan.gradients(
            model,
            batch,
            self.key.varied(number)?,
            self.dtype,
            self.training_loss(),
        )?;
        let norm = optim::step(optimizer, model, gradients, lr, self.clip)?;
        model.visit_mut("", &mut |path, leaf| {
            updates.remove(path).into_iter().for_each(|it| *leaf = it)
        });
        let values = [&loss, &norm].into_iter().chain(figures.values());
        let values = values.map(|it| it.cast(norm.dtype())).collect::<Result<Vec<_>>>()?;
        Ok(Figures {
            values: stack(&Vec::from_iter(&values), 0)?,
            names: figures.into_keys().collect(),
        })
    }

    fn training_loss(&self) -> impl Fn(&M, &B, Key) -> Result<Loss> {
        |model, batch, key| (self.loss)(model, batch, Some(key))
    }
}

/// A recipe, with a model and a batch that have only types.
pub(crate) struct Training<'a, M, B, O> {
    pub recipe: Recipe<'a, M, B, O>,
    pub model: M,
    pub batch: B,
    /// A loss may name the axes of its mesh, so these are found only once there is one.
    trainable: OnceCell<Vec<String>>,
}

impl<'a, M: Tree, B: Tree, O: Optimizer> Training<'a, M, B, O> {
    pub fn new(
        recipe: Recipe<'a, M, B, O>,
        build: impl FnOnce(&Plan) -> Result<(M, B)>,
    ) -> Result<Self> {
        let (model, batch) = build(&on_one_rank()?)?;
        Ok(Training { recipe, model, batch, trainable: OnceCell::new() })
    }

    /// A batch of the same types that lies as `plan` says.
    pub(super) fn blank_batch(&self, plan: &Plan) -> Result<B> {
        self.batch.map_leaves(|_, leaf| {
            plan.batch().for_ndim(leaf.ndim()).zeros(leaf.shape(), leaf.dtype())
        })
    }
}

impl<M: Tree, B: Tree, O: Optimizer> Workload for Training<'_, M, B, O> {
    fn rows(&self) -> Option<usize> {
        rows_of(&self.batch)
    }

    fn parameters(&self) -> Vec<String> {
        self.model.leaves().into_iter().map(|(path, _)| path).collect()
    }

    fn inputs(&self) -> usize {
        self.batch.leaves().len()
    }

    fn moments(&self, trace: &Trace) -> Result<f64> {
        let trained = self.model.leaves().into_iter().zip(trace.trained()).filter(|(_, is)| **is);
        let (paths, leaves): (Vec<_>, Vec<_>) = trained.map(|(leaf, _)| leaf).unzip();
        let state = self.recipe.start(stored_zeros(&on_one_rank()?, &self.model)?, &paths)?;
        let size = |it: &Tensor| it.shape().numel() as f64;
        let kept: f64 = optim::parameters(&state.optimizer).values().map(size).sum();
        Ok(kept / leaves.into_iter().map(size).sum::<f64>().max(1.0))
    }

    fn stores_frozen_as_computed(&self, trace: &Trace) -> bool {
        let mut leaves = self.model.leaves().into_iter().zip(trace.trained());
        leaves.all(|((_, leaf), is_trained)| *is_trained || leaf.dtype() == self.recipe.dtype)
    }

    fn trace(&self, mesh: &Mesh) -> Result<Trace> {
        trace_loss(mesh, &self.model, &self.batch, self.recipe.dtype, self.recipe.training_loss())
    }
}

impl<M: Tree, B: Tree, O: Optimizer> Step for Training<'_, M, B, O> {
    fn dry_run(&self, run: &DryRun) -> Result<StepCost> {
        let plan = &run.plan;
        let trainable = match self.trainable.get() {
            Some(known) => known,
            None => self
                .recipe
                .trainable(plan, &self.model, &self.batch)
                .map(|it| self.trainable.get_or_init(|| it))?,
        };
        let state = self.recipe.start(stored_zeros(plan, &self.model)?, trainable)?;
        let batch = self.blank_batch(plan)?;
        let everywhere = plan.mesh().replicated();
        let counts = [state.model.leaves().len(), state.optimizer.leaves().len()];
        let inputs = (state, batch, everywhere.scalar(1i64)?, everywhere.scalar(0.0)?);
        run.step(|plan, inputs| self.recipe.step(plan, inputs), inputs, counts)
    }
}

fn on_one_rank() -> Result<Plan> {
    Ok(Plan::new(&World::meta(0, 1).mesh([("rank", 1)])?))
}

fn stored_zeros<M: Tree>(plan: &Plan, model: &M) -> Result<M> {
    model.map_leaves(|path, leaf| plan.stored(path, leaf.shape()).zeros(leaf.shape(), leaf.dtype()))
}
