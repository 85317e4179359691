//! An evaluation, as the cost model dry-runs it.

use oarlock_plan::{DryRun, Step, StepCost};

use super::step::Training;
use crate::optim::Optimizer;
use crate::{Plan, Result, Tensor, Tree};

/// The forward pass of a training step alone, with the weights stored in the dtype of the pass.
pub(crate) struct Forward<'t, 'a, M, B, O>(pub &'t Training<'a, M, B, O>);

impl<M: Tree, B: Tree, O: Optimizer> Step for Forward<'_, '_, M, B, O> {
    fn dry_run(&self, run: &DryRun) -> Result<StepCost> {
        let (Training { recipe, model, .. }, plan) = (self.0, &run.plan);
        let stored = |path: &str, leaf: &Tensor| {
            let dtype = if leaf.dtype().is_float() { recipe.dtype } else { leaf.dtype() };
            plan.stored(path, leaf.shape()).zeros(leaf.shape(), dtype)
        };
        let inputs = (model.map_leaves(stored)?, self.0.blank_batch(plan)?);
        let evaluate = |plan: &Plan, (model, batch): (M, B)| {
            let loss = |model: &M, batch: &B, _| (recipe.loss)(model, batch, None);
            let figures = plan.evaluate(&model, &batch, recipe.key, recipe.dtype, loss)?;
            // The model is returned, so that no weight is freed after its last use.
            Ok((model, Vec::from_iter(figures.into_iter().map(|it| it.sum))))
        };
        run.step(evaluate, inputs, [model.leaves().len(), 0])
    }
}
