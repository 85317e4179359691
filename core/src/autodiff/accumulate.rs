//! The gradient of a mean loss, a micro-batch at a time.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::backward::{Order, Targets, placed_like, propagate_onto};
use super::sums::Sums;
use super::tape::Edge;
use crate::error::ensure;
use crate::graph::control::micro_batches::{Carry, Partition, Rows};
use crate::graph::{Task, Timetable};
use crate::ops::apply::composite;
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::{DType, Mesh, PipelineSchedule, Result, Tensor, Tree};

/// What a loss gives for a batch, or for one micro-batch.
pub struct Objective {
    /// Pairs of a sum and a count. What is minimised is the sum of their quotients.
    pub terms: Vec<[Tensor; 2]>,
    /// Other values that add up over micro-batches. They have no gradient.
    pub totals: Vec<Tensor>,
}

/// Takes the gradients of a step, a micro-batch at a time.
///
/// Gradients are added up where they arise, partial as they are, and each is moved once, by the
/// last micro-batch. Those that must stay sharded are moved by every micro-batch, and added up
/// where they are stored. Totals over micro-batches have at least 32 bits.
pub struct Accumulation<T> {
    model: T,
    timetable: Timetable,
}

/// What the micro-batches so far have added up.
#[derive(Default)]
struct Progress {
    summed: Totals,
    counted: Totals,
    totals: Totals,
    sums: Sums,
    gradients: Vec<Option<Tensor>>,
}

impl Carry for Progress {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        let totals = [&mut self.summed, &mut self.counted, &mut self.totals]
            .into_iter()
            .flat_map(|it| &mut it.0);
        totals.chain(self.sums.tensors()).chain(self.gradients.iter_mut().flatten()).collect()
    }
}

impl<T: Tree> Accumulation<T> {
    /// For the gradient of each leaf of `model`.
    pub fn new(model: &T, timetable: Timetable) -> Result<Accumulation<T>> {
        let model = model.map_leaves(|_, leaf| {
            let is_alone = timetable.micro_batches == 1;
            let dtype = if is_alone { leaf.dtype() } else { leaf.dtype().widened() };
            let ty = Type { dtype, ..leaf.spec.ty.clone() };
            Ok(leaf.detach().watched_as(Spec { ty, layout: leaf.layout().clone() }.into()))
        })?;
        Ok(Accumulation { model, timetable })
    }

    /// What the loss must be computed from.
    pub fn model(&self) -> &T {
        &self.model
    }

    /// `loss` gives the objective of some of the batch's `rows`. Returns the loss of the whole batch on
    /// every rank, its objective, and the gradient of each leaf that one reaches. `stay_sharded` has an
    /// entry for each leaf.
    ///
    /// With `counts_ahead`, all are counted before the first gradient is taken. Each backward pass
    /// then starts from the means, as that of an uncut step does. Several terms need that.
    #[track_caller]
    pub fn run(
        self,
        rows: usize,
        counts_ahead: bool,
        stay_sharded: &[bool],
        mut loss: impl FnMut(Rows) -> Result<Objective>,
    ) -> Result<(Tensor, Objective, Vec<Option<Tensor>>)> {
        let Accumulation { model, timetable } = self;
        let partition = Partition { rows, micro_batches: timetable.micro_batches };
        let is_alone = timetable.micro_batches == 1;
        let targets = Vec::from_iter(model.leaves().into_iter().map(|(_, leaf)| leaf.clone()));
        let slots = Vec::from_iter(targets.iter().map(|it| it.origin.as_ref().map(Edge::slot)));
        let floor = slots.iter().flatten().map(|(id, _)| *id).min().unwrap_or(u64::MAX);
        ensure!(floor < u64::MAX, "there are no float parameters");
        let whole = targets[0].mesh().whole();
        let known_to_all = |total: &Tensor| {
            whole.world().allow_transfers(|| {
                total.clone().moved(whole.replicated().placements())?.sent_to(whole)
            })
        };

        let counts = |rows| Ok(loss(rows)?.terms.into_iter().map(|[_, count]| count).collect());
        let ahead = (counts_ahead && !is_alone)
            .then(|| Totals::over(whole, partition, None, counts))
            .transpose()?;
        let is_counted = is_alone || ahead.is_some();
        let unsharded =
            slots.iter().zip(stay_sharded).filter_map(|(slot, stays)| slot.filter(|_| !stays));
        let (unsharded, mut dtype) = (BTreeSet::from_iter(unsharded), DType::F32);
        let mut progress = Progress { gradients: vec![None; targets.len()], ..Progress::default() };
        partition.for_each(whole, timetable, &mut progress, |progress, micro_batch, rows| {
            let during = |backward| Task { timetable, micro_batch, backward };
            let Objective { terms, totals } =
                whole.world().in_task(during(false), || loss(rows))?;
            let described = terms[0].each_ref().map(Tensor::detach);
            let backward = || {
                let fits = |[sum, count]: &[Tensor; 2]| {
                    sum.dtype().is_float() && sum.ndim() == 0 && count.ndim() == 0
                };
                ensure!(
                    terms.iter().all(fits),
                    "the loss must give a float scalar, and a scalar count"
                );
                dtype = terms[0][0].dtype();
                progress.summed.add(terms.iter().map(|it| &it[0]))?;
                progress.counted.add(terms.iter().map(|it| &it[1]).filter(|_| ahead.is_none()))?;
                progress.totals.add(&{ totals })?;
                let mut seeds = Vec::new();
                for ([sum, _], count) in
                    terms.into_iter().zip(ahead.as_ref().unwrap_or(&progress.counted.0))
                {
                    let mut seed = sum.mesh().replicated().ones([], sum.dtype().widened())?;
                    // Otherwise the count is known only after the last micro-batch.
                    if is_counted {
                        seed = (seed / divisor(count, count.cast(sum.dtype().widened())?))?;
                    }
                    seeds.extend(sum.origin.zip(Some(seed)));
                }
                let so_far = RefCell::new(std::mem::take(&mut progress.gradients));
                let finish = &|index: usize, sum| {
                    let placed = placed_like(sum, &targets[index])?;
                    match so_far.borrow_mut()[index].take() {
                        Some(total) => total + placed,
                        None => Ok(placed),
                    }
                };
                let is_last = micro_batch + 1 == timetable.micro_batches;
                let delivers = &|index: usize| is_last || stay_sharded[index];
                let targets = Targets { slots: slots.clone(), floor, finish };
                let delivered =
                    propagate_onto(&mut progress.sums, delivers, seeds, targets, Order::First)?;
                progress.gradients = delivered
                    .into_iter()
                    .zip(so_far.take())
                    .map(|(new, old)| new.or(old))
                    .collect();
                progress.sums.retain(|slot| !is_last && unsharded.contains(slot));
                Ok(())
            };
            whole.world().in_task(during(true), || {
                composite("value_and_grad", &described.each_ref(), backward)
            })
        })?;
        drop(loss);

        let Progress { summed, counted, totals, mut gradients, .. } = progress;
        let counted = ahead.map_or(counted, Totals);
        composite("value_and_grad", &[&summed.0[0], &counted.0[0]], || {
            let term = |(sum, count): (&Tensor, &Tensor)| {
                let count = divisor(count, known_to_all(&count.cast(sum.dtype())?)?)?;
                Ok([known_to_all(sum)?, count])
            };
            let terms = summed.0.iter().zip(&counted.0).map(term).collect::<Result<Vec<_>>>()?;
            for (slot, leaf) in gradients.iter_mut().zip(&targets) {
                let Some(mut gradient) = slot.take() else { continue };
                if !is_counted {
                    gradient = (gradient / terms[0][1].cast(leaf.dtype().widened()))?;
                }
                *slot = Some(gradient.into_dtype(leaf.dtype())?);
            }
            let add =
                |loss: Tensor, [sum, count]: &[Tensor; 2]| (sum / count)?.cast(loss.dtype()) + loss;
            let loss = terms[1..].iter().try_fold((&terms[0][0] / &terms[0][1])?, add)?;
            Ok((loss.into_dtype(dtype)?, Objective { terms, totals: totals.0 }, gradients))
        })
    }
}

/// A count's `value` as a float, made 1 if it is the integer 0. So a batch in which nothing counts
/// has a mean of 0 and no gradient.
fn divisor(count: &Tensor, value: Tensor) -> Result<Tensor> {
    if count.dtype().is_float() { Ok(value) } else { value.maximum(1) }
}

/// Sums over micro-batches, in dtypes in which they neither stall nor wrap.
#[derive(Default)]
pub struct Totals(Vec<Tensor>);

impl Carry for Totals {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        self.0.iter_mut().collect()
    }
}

impl Totals {
    /// The sums of what `terms` gives for each micro-batch.
    ///
    /// Given the timetable of a `step`, it is a forward pass ahead of that. The stages then work at
    /// once, and a dry run counts each micro-batch's part with its own forward pass.
    #[track_caller]
    pub fn over(
        mesh: &Mesh,
        partition: Partition,
        step: Option<Timetable>,
        mut terms: impl FnMut(Rows) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let (mut totals, micro_batches) = (Totals::default(), partition.micro_batches);
        let (stages, virtual_stages) = step.map_or((1, 1), |it| (it.stages, it.virtual_stages));
        let timetable =
            Timetable { schedule: PipelineSchedule::GPipe, stages, virtual_stages, micro_batches };
        partition.for_each(mesh, timetable, &mut totals, |totals, micro_batch, rows| {
            let task = Task { timetable, micro_batch, backward: false };
            let mut add = || totals.add(&terms(rows)?);
            if step.is_some() { mesh.world().in_task(task, add) } else { add() }
        })?;
        Ok(totals.0)
    }

    /// Adds one micro-batch's term to each.
    fn add<'a>(&mut self, terms: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let mut so_far = std::mem::take(&mut self.0).into_iter();
        for term in terms {
            let dtype = if term.dtype().is_float() { term.dtype().widened() } else { DType::I64 };
            let term = term.detach().into_dtype(dtype)?;
            self.0.push(match so_far.next() {
                Some(total) => (term + total)?,
                None => term,
            });
        }
        Ok(())
    }
}
