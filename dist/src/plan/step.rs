//! The forward and backward passes of one training step, as a plan arranges them.

use std::ops::Range;

use oarlock_core::sketch::Sketch;
use oarlock_core::{DType, Key, Mesh, Result, Tensor, Timetable, Tree, accumulate_gradients};

use super::{Plan, invalid};

/// From a model, some rows of a batch and a key, the sum of their losses and how many there are.
pub type Loss<'a, M, B> = &'a dyn Fn(&M, &B, Key) -> Result<(Tensor, Tensor)>;

impl Plan {
    /// The mean loss of a batch, and its gradient for each parameter in the layout that stores it.
    ///
    /// `loss` gives two scalars: a sum of losses, and how many it has summed. It sees the model as
    /// [`compute`](Plan::compute) gives it, and one micro-batch at a time: a range of the first
    /// dimension of each tensor in `batch`. Its rows must then not depend on each other. What it
    /// draws from the key continues along the first dimension, so the cut does not change the result.
    ///
    /// The stages of a pipeline work at once only in a compiled function.
    #[track_caller]
    pub fn value_and_grad<M: Tree, B: Tree>(
        &self,
        model: &M,
        batch: &B,
        key: Key,
        dtype: DType,
        loss: impl Fn(&M, &B, Key) -> Result<(Tensor, Tensor)>,
    ) -> Result<(Tensor, M)> {
        let parts = self.micro_batches_of(batch)?;
        let (schedule, stages) = (self.blueprint.schedule, self.blueprint.stages());
        let timetable = Timetable { schedule, stages, micro_batches: parts.len() };
        let (directives, recomputed) = (self.blueprint.directives(), &self.blueprint.recompute);
        let of_part = |model: &M, index: usize| {
            let (rows, first_row) = &parts[index];
            let key = key.for_rows_from(*first_row);
            if directives.is_empty() && recomputed.is_empty() {
                return loss(model, rows, key);
            }
            let sketch = sketch(&self.mesh, model, rows, key, &loss)?;
            let inputs =
                model.leaves().into_iter().chain(rows.leaves()).map(|(_, leaf)| leaf.clone());
            let results = sketch.replay(inputs.collect(), &directives, recomputed)?;
            Ok((results[0].clone(), results[1].clone()))
        };
        accumulate_gradients(model, timetable, &|model| self.compute(model, dtype), &of_part)
    }

    /// The batch in as many parts as the plan has micro-batches, each with the number of its first
    /// row. They lie as [`batch`](Plan::batch) says.
    #[doc(hidden)]
    #[track_caller]
    pub fn micro_batches_of<B: Tree>(&self, batch: &B) -> Result<Vec<(B, usize)>> {
        let count = self.blueprint.micro_batches;
        if count == 1 {
            return Ok(vec![(batch.clone(), 0)]);
        }
        let rows = rows_of(batch).ok_or_else(|| {
            invalid("micro-batches need a batch whose tensors have one known number of rows".into())
        })?;
        if count > rows {
            return Err(invalid(format!("{rows} rows are too few for {count} micro-batches")));
        }
        // Each part has rows of every shard, so it is cheapest to gather the inputs once.
        let whole =
            batch.map_leaves(|_, leaf| leaf.reshard(self.mesh.replicated().placements()))?;
        let part = |index: usize| {
            let start = |index: usize| (index * rows).div_ceil(count) as isize;
            let range: Range<isize> = start(index)..start(index + 1);
            let cut = |_: &str, leaf: &Tensor| {
                leaf.slice(0, range.clone())?.reshard(self.batch().placements())
            };
            Ok((whole.map_leaves(cut)?, range.start as usize))
        };
        match self.is_abridged {
            true => [0, 1, count - 1].into_iter().map(part).collect(),
            false => (0..count).map(part).collect(),
        }
    }
}

/// The first size of all its tensors, if they agree on one.
pub fn rows_of(batch: &impl Tree) -> Option<usize> {
    let leaves = batch.leaves();
    let mut rows =
        leaves.iter().map(|(_, leaf)| leaf.shape().first().filter(|_| leaf.shape().is_known()));
    let first = rows.next()?;
    first.copied().filter(|_| rows.all(|rows| rows == first))
}

/// The loss of a model whose parameters have the dtype in which they are computed.
pub fn sketch<M: Tree, B: Tree>(
    mesh: &Mesh,
    model: &M,
    batch: &B,
    key: Key,
    loss: Loss<M, B>,
) -> Result<Sketch> {
    let [parameters, others] = [model.leaves(), batch.leaves()]
        .map(|it| Vec::from_iter(it.into_iter().map(|it| it.1.clone())));
    Sketch::capture(mesh, &parameters, &others, &|inputs| {
        let mut inputs = inputs.into_iter();
        let mut next = |_: &str, _: &Tensor| Ok(inputs.next().expect("each leaf is an input"));
        let (sum, count) = loss(&model.map_leaves(&mut next)?, &batch.map_leaves(&mut next)?, key)?;
        Ok(vec![sum, count])
    })
}
