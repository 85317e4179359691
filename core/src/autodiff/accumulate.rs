//! The gradient of a mean loss, a micro-batch at a time.

use super::backward::{Order, Targets, placed_like, propagate_onto};
use super::sums::Sums;
use super::tape::Edge;
use crate::error::ensure;
use crate::graph::{Task, Timetable};
use crate::ops::apply::composite;
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::{DType, Result, Tensor, Tree};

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
/// last micro-batch. Totals over micro-batches have at least 32 bits.
pub struct Accumulation<T> {
    model: T,
    timetable: Timetable,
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

    /// `loss(index)` gives the objective of one micro-batch. Returns the loss of the whole batch on
    /// every rank, its objective, and the gradient of each leaf that one reaches.
    ///
    /// With `counts_ahead`, all are counted before the first gradient is taken. Each backward pass
    /// then starts from the means, as that of an uncut step does. Several terms need that.
    #[track_caller]
    pub fn run(
        self,
        counts_ahead: bool,
        loss: impl Fn(usize) -> Result<Objective>,
    ) -> Result<(Tensor, Objective, Vec<Option<Tensor>>)> {
        let Accumulation { model, timetable } = self;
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

        let [mut summed, mut counted, mut totals] = [const { Totals(Vec::new()) }; 3];
        for micro_batch in (0..timetable.micro_batches).filter(|_| counts_ahead && !is_alone) {
            let terms = loss(micro_batch)?.terms;
            composite("value_and_grad", &[&terms[0][1]], || {
                counted.add(terms.iter().map(|it| &it[1]))
            })?;
        }
        let is_counted = !counted.0.is_empty();
        let (mut sums, mut gradients, mut dtype) = (Sums::default(), Vec::new(), DType::F32);
        for micro_batch in 0..timetable.micro_batches {
            let during = |backward| Task { timetable, micro_batch, backward };
            let Objective { terms, totals: own } =
                whole.world().in_task(during(false), || loss(micro_batch))?;
            let described = terms[0].each_ref().map(Tensor::detach);
            whole.world().in_task(during(true), || {
                composite("value_and_grad", &described.each_ref(), || {
                    let fits = |[sum, count]: &[Tensor; 2]| {
                        sum.dtype().is_float() && sum.ndim() == 0 && count.ndim() == 0
                    };
                    ensure!(
                        terms.iter().all(fits),
                        "the loss must give a float scalar, and a scalar count"
                    );
                    dtype = terms[0][0].dtype();
                    summed.add(terms.iter().map(|it| &it[0]))?;
                    if !is_counted {
                        counted.add(terms.iter().map(|it| &it[1]))?;
                    }
                    totals.add(&{ own })?;
                    let mut seeds = Vec::new();
                    for ([sum, _], count) in terms.into_iter().zip(&counted.0) {
                        let mut seed = sum.mesh().replicated().ones([], sum.dtype().widened())?;
                        // Otherwise the count is known only after the last micro-batch.
                        if is_alone || is_counted {
                            seed = (seed / count.cast(sum.dtype().widened()))?;
                        }
                        seeds.extend(sum.origin.zip(Some(seed)));
                    }
                    let finish = &|index: usize, sum| placed_like(sum, &targets[index]);
                    let is_last = micro_batch + 1 == timetable.micro_batches;
                    let targets = Targets { slots: slots.clone(), floor, finish };
                    gradients = propagate_onto(&mut sums, is_last, seeds, targets, Order::First)?;
                    Ok(())
                })
            })?;
        }
        drop((loss, sums));

        composite("value_and_grad", &[&summed.0[0], &counted.0[0]], || {
            let term = |(sum, count): (&Tensor, &Tensor)| {
                let count = known_to_all(&count.cast(sum.dtype())?)?;
                Ok([known_to_all(sum)?, count])
            };
            let terms = summed.0.iter().zip(&counted.0).map(term).collect::<Result<Vec<_>>>()?;
            for (slot, leaf) in gradients.iter_mut().zip(&targets) {
                let Some(mut gradient) = slot.take() else { continue };
                if !is_alone && !is_counted {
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

/// Sums over micro-batches, in dtypes in which they neither stall nor wrap.
#[derive(Default)]
pub struct Totals(pub Vec<Tensor>);

impl Totals {
    /// Adds one micro-batch's term to each.
    pub fn add<'a>(&mut self, terms: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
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
