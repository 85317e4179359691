//! The gradient of a mean loss, a micro-batch at a time.

use super::backward::{Order, Targets, placed_like, propagate_onto, zeros_like};
use super::sums::Sums;
use super::tape::Edge;
use crate::error::ensure;
use crate::graph::{Task, Timetable};
use crate::ops::apply::composite;
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::{DType, Result, Tensor, Tree};

/// Gradients are added up where they arise, partial as they are, and each is moved once, by the
/// last micro-batch. Totals over micro-batches have at least 32 bits.
#[doc(hidden)]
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

    /// `loss(index)` gives the sum of one micro-batch's losses, and how many it has summed. Returns
    /// the mean over all micro-batches, and its gradients.
    ///
    /// With `counts_ahead`, all are counted before the first gradient is taken. Each backward pass
    /// then starts from the mean, as that of an uncut step does, and not from the sum.
    #[track_caller]
    pub fn run(
        self,
        counts_ahead: bool,
        loss: impl Fn(usize) -> Result<(Tensor, Tensor)>,
    ) -> Result<(Tensor, T)> {
        let Accumulation { model: mut tree, timetable } = self;
        let is_alone = timetable.micro_batches == 1;
        let targets = Vec::from_iter(tree.leaves().into_iter().map(|(_, leaf)| leaf.clone()));
        let slots = Vec::from_iter(targets.iter().map(|it| it.origin.as_ref().map(Edge::slot)));
        let floor = slots.iter().flatten().map(|(id, _)| *id).min().unwrap_or(u64::MAX);
        ensure!(floor < u64::MAX, "there are no float parameters");
        let whole = targets[0].mesh().whole();
        let known_to_all = |total: &Tensor| {
            whole.world().allow_transfers(|| {
                total.clone().moved(whole.replicated().placements())?.sent_to(whole)
            })
        };

        let mut counted = Total::default();
        for micro_batch in (0..timetable.micro_batches).filter(|_| counts_ahead && !is_alone) {
            let (_, count) = loss(micro_batch)?;
            composite("value_and_grad", &[&count], || counted.add(&count))?;
        }
        let is_counted = counted.0.is_some();
        let (mut summed, mut dtype) = (Total::default(), DType::F32);
        let (mut sums, mut gradients) = (Sums::default(), Vec::new());
        for micro_batch in 0..timetable.micro_batches {
            let during = |backward| Task { timetable, micro_batch, backward };
            let (sum, count) = whole.world().in_task(during(false), || loss(micro_batch))?;
            let described = [sum.detach(), count.detach()];
            whole.world().in_task(during(true), || {
                composite("value_and_grad", &[&described[0], &described[1]], || {
                    let fits = sum.dtype().is_float() && sum.ndim() == 0 && count.ndim() == 0;
                    ensure!(fits, "the loss must give a float scalar, and a scalar count");
                    dtype = sum.dtype();
                    summed.add(&sum)?;
                    if !is_counted {
                        counted.add(&count)?;
                    }
                    let mut seed = sum.mesh().replicated().ones([], dtype.widened())?;
                    // Otherwise the count is known only after the last micro-batch.
                    if is_alone || is_counted {
                        seed = (seed / counted.get().cast(dtype.widened()))?;
                    }
                    let finish = &|index: usize, sum| placed_like(sum, &targets[index]);
                    let is_last = micro_batch + 1 == timetable.micro_batches;
                    let targets = Targets { slots: slots.clone(), floor, finish };
                    let seeds = Vec::from_iter({ sum }.origin.zip(Some(seed)));
                    gradients = propagate_onto(&mut sums, is_last, seeds, targets, Order::First)?;
                    Ok(())
                })
            })?;
        }
        drop((loss, sums));

        let (sum, count) = (summed.get(), counted.get());
        composite("value_and_grad", &[sum, count], || {
            let count = known_to_all(&count.cast(sum.dtype())?)?;
            for ((_, leaf), gradient) in tree.leaves_mut().into_iter().zip(gradients) {
                let mean = match gradient {
                    Some(gradient) if is_alone || is_counted => gradient,
                    Some(gradient) => (gradient / count.cast(leaf.dtype().widened()))?,
                    None => zeros_like(&leaf.spec)?,
                };
                *leaf = mean.into_dtype(leaf.dtype())?;
            }
            Ok(((known_to_all(sum)? / count)?.into_dtype(dtype)?, tree))
        })
    }
}

/// A sum over micro-batches, in a dtype in which it neither stalls nor wraps.
#[derive(Default)]
struct Total(Option<Tensor>);

impl Total {
    fn add(&mut self, term: &Tensor) -> Result<()> {
        let dtype = if term.dtype().is_float() { term.dtype().widened() } else { DType::I64 };
        let term = term.detach().into_dtype(dtype)?;
        self.0 = Some(match self.0.take() {
            Some(total) => (term + total)?,
            None => term,
        });
        Ok(())
    }

    fn get(&self) -> &Tensor {
        self.0.as_ref().expect("there is a micro-batch")
    }
}
