//! The forward and backward passes of one training step, as a plan arranges them.

use std::ops::Range;

use oarlock_core::trace::{Cut, Function, Trace};
use oarlock_core::{Accumulation, DType, Key, Mesh, Result, Shape, Tensor, Timetable, Tree};

use super::{Plan, invalid};

/// From a model, a batch and a key, the sum of the losses and how many there are.
pub type Loss<'a, M, B> = &'a dyn Fn(&M, &B, Key) -> Result<(Tensor, Tensor)>;

impl Plan {
    /// The mean loss of a batch, and its gradient for each parameter in the layout that stores it.
    ///
    /// `loss` gives two scalars: a sum of losses, and how many it has summed. It sees the model as
    /// [`compute`](Plan::compute) gives it, and the whole batch, whose rows are its first dimension.
    ///
    /// With micro-batches, the loss is captured once, and its ops then run on a range of rows at a
    /// time, with the same random numbers. If rows depend on each other, the error names the op.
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
        let (model, parts) = (self.store(model)?, self.micro_batches_of(batch)?);
        let (schedule, stages) = (self.spec.schedule, self.spec.stages());
        let timetable = Timetable { schedule, stages, micro_batches: parts.len() };
        let (directives, recomputed) = (self.spec.directives(), &self.spec.recompute);
        let accumulation = Accumulation::new(&model, timetable)?;
        let model = self.compute(accumulation.model(), dtype)?;
        let is_directed = !(directives.is_empty() && recomputed.is_empty());
        if parts.len() == 1 && !is_directed {
            return accumulation.run(false, move |_| loss(&model, batch, key));
        }

        // A plan's ops and segments are those of a trace in which nothing is placed.
        let capture = if is_directed { Trace::capture } else { Trace::capture_as_placed };
        let trace = trace(capture, &self.mesh, (&model, batch, key), &loss)?;
        let cut = rows_of(batch).filter(|_| parts.len() > 1).map(|it| trace.cut(it)).transpose()?;
        accumulation.run(cut.as_ref().is_some_and(Cut::is_scale_sensitive), move |index| {
            let (part, rows) = &parts[index];
            let inputs = [leaves(&model), leaves(part)].concat();
            let micro_batch = cut.as_ref().map(|cut| cut.micro_batch(rows.clone()));
            let results = trace.replay(inputs, &directives, recomputed, micro_batch)?;
            Ok((results[0].clone(), results[1].clone()))
        })
    }

    /// The batch in as many parts as the plan has micro-batches, each with its rows. They lie as
    /// [`batch`](Plan::batch) says. A tensor that has another first size is in every part.
    #[doc(hidden)]
    #[track_caller]
    pub fn micro_batches_of<B: Tree>(&self, batch: &B) -> Result<Vec<(B, Range<usize>)>> {
        let (count, rows) = (self.spec.micro_batches, rows_of(batch));
        if count == 1 {
            return Ok(vec![(batch.clone(), 0..rows.unwrap_or(0))]);
        }
        let rows = rows.ok_or_else(|| {
            invalid("micro-batches need a batch with a known number of rows".into())
        })?;
        if count > rows {
            return Err(invalid(format!("{rows} rows are too few for {count} micro-batches")));
        }
        let has_rows = |leaf: &Tensor| leaf.shape().first() == Some(&rows);
        // Each part has rows of every shard, so it is cheapest to gather the inputs once.
        let whole = batch.map_leaves(|_, leaf| match has_rows(leaf) {
            true => leaf.reshard(self.mesh.replicated().placements()),
            false => Ok(leaf.clone()),
        })?;
        let part = |index: usize| {
            let [start, end] = [index, index + 1].map(|it| (it * rows).div_ceil(count));
            let cut = |_: &str, leaf: &Tensor| match has_rows(leaf) {
                true => {
                    leaf.slice(0, start as isize..end as isize)?.reshard(self.batch().placements())
                }
                false => Ok(leaf.clone()),
            };
            Ok((whole.map_leaves(cut)?, start..end))
        };
        match self.is_abridged {
            true => [0, 1, count - 1].into_iter().map(part).collect(),
            false => (0..count).map(part).collect(),
        }
    }
}

/// The first size of the first tensor that has any, if that is known.
pub fn rows_of(batch: &impl Tree) -> Option<usize> {
    let first = batch.leaves().into_iter().find_map(|(_, leaf)| leaf.shape().first().copied());
    first.filter(|&rows| rows != Shape::UNKNOWN)
}

/// One of the ways to make a [`Trace`].
type Capture = fn(&Mesh, &[Tensor], &[Tensor], Function) -> Result<Trace>;

/// The loss of a model whose parameters have the dtype in which they are computed.
pub fn trace<M: Tree, B: Tree>(
    capture: Capture,
    mesh: &Mesh,
    (model, batch, key): (&M, &B, Key),
    loss: Loss<M, B>,
) -> Result<Trace> {
    capture(mesh, &leaves(model), &leaves(batch), &mut |inputs| {
        let mut inputs = inputs.into_iter();
        let mut next = |_: &str, _: &Tensor| Ok(inputs.next().expect("each leaf is an input"));
        let (sum, count) = loss(&model.map_leaves(&mut next)?, &batch.map_leaves(&mut next)?, key)?;
        Ok(vec![sum, count])
    })
}

fn leaves(tree: &impl Tree) -> Vec<Tensor> {
    tree.leaves().into_iter().map(|(_, leaf)| leaf.clone()).collect()
}
