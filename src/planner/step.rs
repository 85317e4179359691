//! One step of training: what the trainer runs, and what the planner dry-runs.

use oarlock_plan::{DryRun, Trace, Workload, rows_of, trace_loss};

use crate::optim::AdamW;
use crate::{DType, Key, Mesh, Plan, Result, Tensor, Tree, World, stack};

type Loss<'a, M, B> = &'a dyn Fn(&M, &B, Key) -> Result<(Tensor, Tensor)>;

/// All that a step changes.
#[derive(Clone, Tree)]
pub(crate) struct State<M> {
    pub model: M,
    pub optimizer: AdamW,
}

/// The state, the batch, the number of the step and the learning rate.
pub(crate) type Inputs<M, B> = (State<M>, B, Tensor, Tensor);
/// The new state, and a vector of the loss and the norm of the gradients.
pub(crate) type Outputs<M> = (State<M>, Tensor);

pub(crate) fn step<M: Tree, B: Tree>(
    plan: &Plan,
    (dtype, key, loss): (DType, Key, Loss<M, B>),
    (mut state, batch, number, lr): Inputs<M, B>,
) -> Result<Outputs<M>> {
    let (loss, gradients) =
        plan.value_and_grad(&state.model, &batch, key.varied(&number)?, dtype, loss)?;
    let norm = state.optimizer.step(&mut state.model, gradients, lr)?;
    Ok((state, stack(&[&loss.cast(norm.dtype())?, &norm], 0)?))
}

/// A model and a batch that have only types.
pub(crate) struct Training<'a, M, B> {
    pub model: M,
    batch: B,
    loss: Loss<'a, M, B>,
    dtype: DType,
}

impl<'a, M: Tree, B: Tree> Training<'a, M, B> {
    pub fn new(
        build: impl FnOnce(&Plan) -> Result<(M, B)>,
        loss: Loss<'a, M, B>,
        dtype: DType,
    ) -> Result<Self> {
        let (model, batch) = build(&Plan::new(&World::meta(0, 1).mesh([("rank", 1)])?))?;
        Ok(Training { model, batch, loss, dtype })
    }
}

impl<M: Tree, B: Tree> Workload for Training<'_, M, B> {
    fn rows(&self) -> Option<usize> {
        rows_of(&self.batch)
    }

    fn parameters(&self) -> Vec<String> {
        self.model.leaves().into_iter().map(|(path, _)| path).collect()
    }

    fn inputs(&self) -> usize {
        self.batch.leaves().len()
    }

    fn trace(&self, mesh: &Mesh) -> Result<Trace> {
        trace_loss(mesh, &self.model, &self.batch, self.dtype, self.loss)
    }

    fn dry_run(&self, run: &mut DryRun) -> Result<()> {
        let plan = &run.plan;
        let model = self.model.map_leaves(|path, leaf| {
            plan.stored(path, leaf.shape()).zeros(leaf.shape(), leaf.dtype())
        })?;
        let batch =
            self.batch.map_leaves(|_, leaf| plan.batch().zeros(leaf.shape(), leaf.dtype()))?;
        let (state, everywhere) =
            (State { optimizer: AdamW::new(&model)?, model }, plan.mesh().replicated());
        let inputs = (state, batch, everywhere.scalar(1i64)?, everywhere.scalar(0.0)?);
        run.step(|plan, inputs| step(plan, (self.dtype, Key::new(0), self.loss), inputs), inputs)
    }
}
