//! The forward and backward passes of one training step, as a plan arranges them.

use std::collections::BTreeMap;

use oarlock_core::Placement::{Replicate, Shard};
use oarlock_core::planning::{
    Accumulation, Cut, Directive, Partition, Rows, Totals, Trace, Traced,
};
use oarlock_core::{DType, Key, Mesh, Result, Shape, Tensor, Tree, World};

use crate::plan::computed_dtypes;
use crate::{Figure, Loss, Plan, invalid};

/// What the forward and backward passes of a step give.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The sum of the means of all terms. Every rank has it.
    pub loss: Tensor,
    /// The means of the extra terms and of the metrics, by their names. Every rank has them.
    pub figures: BTreeMap<String, Tensor>,
    /// The gradient of each parameter that trains, by its path, in the layout that stores it.
    pub gradients: BTreeMap<String, Tensor>,
    /// The next value of each leaf that the loss updates, likewise.
    pub updates: BTreeMap<String, Tensor>,
}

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
        let Outcome { loss, mut gradients, .. } = self.gradients(model, batch, key, dtype, loss)?;
        let zeros = |path: &str, leaf: &Tensor| {
            self.stored(path, leaf.shape()).zeros(leaf.shape(), leaf.dtype())
        };
        Ok((
            loss,
            model.map_leaves(|path, leaf| {
                gradients.remove(path).map_or_else(|| zeros(path, leaf), Ok)
            })?,
        ))
    }

    /// [`value_and_grad`](Plan::value_and_grad) for any [`Loss`]. A leaf has no gradient here if it
    /// is [frozen](crate::freeze), if the loss updates it, or if no term depends on it.
    #[track_caller]
    pub fn gradients<M: Tree, B: Tree, L: Into<Loss>>(
        &self,
        model: &M,
        batch: &B,
        key: Key,
        dtype: DType,
        loss: impl Fn(&M, &B, Key) -> Result<L>,
    ) -> Result<Outcome> {
        let stored = self.store(model)?;
        let parts = Parts::new(self, batch, self.spec.micro_batches)?;
        let Partition { rows, micro_batches } = parts.partition;
        let (directives, recomputed) = (self.spec.directives(), &self.spec.recompute);
        let accumulation = Accumulation::new(&stored, self.spec.timetable())?;
        self.check(model)?;
        // What is gathered for each use has a gradient that stays sharded too.
        let (model, stay_sharded) = self.computed(accumulation.model(), dtype)?;
        let is_directed = !(directives.is_empty() && recomputed.is_empty());
        let (given, (loss, objective, gradients)) = if micro_batches == 1 && !is_directed {
            let mut given = None;
            let slot = &mut given;
            let results = accumulation.run(rows, false, &stay_sharded, move |_| {
                let (loss, traced) = run(&loss, &model, batch, key)?;
                Ok(slot.insert(loss).objective(traced.results))
            })?;
            (given.expect("the loss has been called"), results)
        } else {
            // A plan's ops and segments are those of a trace in which nothing is placed.
            let (given, trace) = capture(&self.mesh, !is_directed, (&model, batch, key), loss)?;
            let (cut, form) = (parts.cut(&trace, &model, &directives)?, &given);
            let counts_ahead = given.terms() > 1 || cut.is_scale_sensitive();
            let results = accumulation.run(rows, counts_ahead, &stay_sharded, move |rows| {
                let (inputs, micro_batch) = (parts.inputs(&model, rows)?, cut.micro_batch(rows));
                Ok(form.objective(trace.replay(inputs, &directives, recomputed, micro_batch)?))
            })?;
            (given, results)
        };

        let (totals, leaves) = (objective.terms.into_iter().flatten(), stored.leaves());
        let (figures, updates) = given.finish(totals.chain(objective.totals), &leaves)?;
        let trained = |((path, _), gradient): ((String, _), Option<Tensor>)| {
            gradient.filter(|_| !updates.contains_key(&path)).map(|it| (path, it))
        };
        let gradients = leaves.into_iter().zip(gradients).filter_map(trained).collect();
        let mean = |it: Figure| Ok((it.name, (it.sum / it.count)?));
        let figures = figures.into_iter().skip(1).map(mean).collect::<Result<_>>()?;
        Ok(Outcome { loss, figures, gradients, updates })
    }

    /// The terms and metrics of a batch, the main term first, with no gradient and no update. Every
    /// rank has their sums and counts, so those of several batches can be added up.
    ///
    /// It takes the batch in micro-batches too. The loss need not be the one that was planned for.
    #[track_caller]
    pub fn evaluate<M: Tree, B: Tree, L: Into<Loss>>(
        &self,
        model: &M,
        batch: &B,
        key: Key,
        dtype: DType,
        loss: impl Fn(&M, &B, Key) -> Result<L>,
    ) -> Result<Vec<Figure>> {
        let count = self.spec.micro_batches.min(rows_of(batch).unwrap_or(1)).max(1);
        let (model, parts) = (self.compute(model, dtype)?, Parts::new(self, batch, count)?);
        let (given, totals) = if count == 1 {
            let (given, traced) = run(&loss, &model, batch, key)?;
            let terms = |_| Ok(traced.results.clone());
            (given, Totals::over(&self.mesh, parts.partition, None, terms)?)
        } else {
            let (given, trace) = capture(&self.mesh, true, (&model, batch, key), loss)?;
            let cut = parts.cut(&trace, &model, &[])?;
            let terms =
                |rows| trace.replay(parts.inputs(&model, rows)?, &[], &[], cut.micro_batch(rows));
            (given, Totals::over(&self.mesh, parts.partition, None, terms)?)
        };
        Ok(given.finish(totals, &[])?.0)
    }

    /// The paths of the parameters that [`gradients`](Plan::gradients) can give one, and that so need
    /// optimizer state. The loss is only traced, so it cannot read values.
    #[track_caller]
    pub fn trainable<M: Tree, B: Tree, L: Into<Loss>>(
        &self,
        model: &M,
        batch: &B,
        dtype: DType,
        loss: impl Fn(&M, &B, Key) -> Result<L>,
    ) -> Result<Vec<String>> {
        let trace = trace_loss(&self.mesh, model, batch, dtype, loss)?;
        let leaves = model.leaves().into_iter().zip(trace.trained());
        Ok(leaves.filter(|(_, is_trained)| **is_trained).map(|((path, _), _)| path).collect())
    }
}

/// A batch that is taken in micro-batches.
struct Parts<'a> {
    plan: &'a Plan,
    partition: Partition,
    /// Its leaves. Each part has rows of every shard, so it is cheapest to gather the rows once.
    whole: Vec<Tensor>,
}

impl<'a> Parts<'a> {
    #[track_caller]
    fn new(plan: &'a Plan, batch: &impl Tree, micro_batches: usize) -> Result<Parts<'a>> {
        let Some(rows) = rows_of(batch).or((micro_batches == 1).then_some(0)) else {
            return Err(invalid("micro-batches need a batch with a known number of rows".into()));
        };
        if micro_batches > rows.max(1) {
            return Err(invalid(format!(
                "{rows} rows are too few for {micro_batches} micro-batches"
            )));
        }
        let mut parts =
            Parts { plan, partition: Partition { rows, micro_batches }, whole: Vec::new() };
        for leaf in leaves(batch) {
            let placed = plan.batch().for_ndim(leaf.ndim());
            let all_rows =
                placed.placements().iter().map(|&it| if it == Shard(0) { Replicate } else { it });
            let all_rows = Vec::from_iter(all_rows);
            parts.whole.push(if parts.cuts(&leaf) { leaf.reshard(all_rows)? } else { leaf });
        }
        Ok(parts)
    }

    /// How the parts add up to the results of a trace, with any totals over all rows that they need.
    #[track_caller]
    fn cut(&self, trace: &Trace, model: &impl Tree, directives: &[Directive]) -> Result<Cut> {
        if self.partition.micro_batches == 1 {
            return Ok(Cut::default());
        }
        let mut cut = trace.cut(self.partition.rows)?;
        let inputs = |rows| self.inputs(model, rows);
        let order = (self.partition, self.plan.spec.timetable());
        trace.add_up_totals(&mut cut, order, directives, inputs).map(|()| cut)
    }

    /// The leaves of the model, and then those of a part, which lie as [`Plan::batch`] says. One that
    /// has another first size is in every part.
    fn inputs(&self, model: &impl Tree, rows: Rows) -> Result<Vec<Tensor>> {
        let part = |leaf: &Tensor| match self.cuts(leaf) {
            true => {
                rows.of(leaf, 0, 1)?.reshard(self.plan.batch().for_ndim(leaf.ndim()).placements())
            }
            false => Ok(leaf.clone()),
        };
        leaves(model).into_iter().map(Ok).chain(self.whole.iter().map(part)).collect()
    }

    fn cuts(&self, leaf: &Tensor) -> bool {
        self.partition.micro_batches > 1 && leaf.shape().first() == Some(&self.partition.rows)
    }
}

/// The first size of the first tensor that has any, if that is known.
pub fn rows_of(batch: &impl Tree) -> Option<usize> {
    let first = batch.leaves().into_iter().find_map(|(_, leaf)| leaf.shape().first().copied());
    first.filter(|&rows| rows != Shape::UNKNOWN)
}

/// Traces a loss that computes in `dtype`, on replicated tensors with the types of these.
pub fn trace_loss<M: Tree, B: Tree, L: Into<Loss>>(
    mesh: &Mesh,
    model: &M,
    batch: &B,
    dtype: DType,
    loss: impl Fn(&M, &B, Key) -> Result<L>,
) -> Result<Trace> {
    let meta = World::meta(0, 1).mesh([("rank", 1)])?.replicated();
    let dtype_of = computed_dtypes(model, dtype);
    let computed = |path: &str, leaf: &Tensor| meta.zeros(leaf.shape(), dtype_of(path, leaf));
    Ok(capture(mesh, false, (&model.map_leaves(computed)?, batch, Key::new(0)), loss)?.1)
}

fn capture<M: Tree, B: Tree, L: Into<Loss>>(
    mesh: &Mesh,
    keeps_layouts: bool,
    (model, batch, key): (&M, &B, Key),
    loss: impl Fn(&M, &B, Key) -> Result<L>,
) -> Result<(Loss, Trace)> {
    let mut given = None;
    let trace = Trace::capture(mesh, [&leaves(model), &leaves(batch)], keeps_layouts, |inputs| {
        let mut inputs = inputs.into_iter();
        let mut next = |_: &str, _: &Tensor| Ok(inputs.next().expect("each leaf is an input"));
        let (loss, traced) =
            run(&loss, &model.map_leaves(&mut next)?, &batch.map_leaves(&mut next)?, key)?;
        given = Some(loss);
        Ok(traced)
    })?;
    Ok((given.expect("the loss has been called"), trace))
}

/// Calls the loss, and takes its tensors out, so that it does not keep their graph alive.
fn run<M: Tree, B: Tree, L: Into<Loss>>(
    loss: &impl Fn(&M, &B, Key) -> Result<L>,
    model: &M,
    batch: &B,
    key: Key,
) -> Result<(Loss, Traced)> {
    let mut loss: Loss = loss(model, batch, key)?.into();
    let untrained =
        loss.check(&Vec::from_iter(model.leaves().into_iter().map(|(path, _)| path)))?;
    let differentiated = (0..loss.terms()).map(|term| 2 * term).collect();
    let results = loss.tensors().map(|it| std::mem::replace(it, it.detach())).collect();
    Ok((loss, Traced { results, differentiated, untrained }))
}

fn leaves(tree: &impl Tree) -> Vec<Tensor> {
    tree.leaves().into_iter().map(|(_, leaf)| leaf.clone()).collect()
}
