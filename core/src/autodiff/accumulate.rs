//! The gradient of a mean loss, a micro-batch at a time.

use super::backward::{Order, Targets, placed_like, propagate_onto, zeros_like};
use super::sums::Sums;
use super::tape::Edge;
use crate::apply::composite;
use crate::error::ensure;
use crate::graph::{Task, Timetable};
use crate::{Placement, Result, Tensor, Tree};

type SumAndCount = (Tensor, Tensor);

/// `loss(prepared, index)` gives the sum of one micro-batch's losses, and how many it has summed.
/// Returns the mean over all micro-batches, and its gradient for each leaf of `model`.
///
/// `prepare` sees the model once, and must keep the origins of its leaves. Gradients are added up
/// where they arise, partial as they are, and each is moved once, by the last micro-batch.
#[doc(hidden)]
#[track_caller]
pub fn accumulate_gradients<T: Tree>(
    model: &T,
    timetable: Timetable,
    prepare: &dyn Fn(&T) -> Result<T>,
    loss: &dyn Fn(&T, usize) -> Result<SumAndCount>,
) -> Result<(Tensor, T)> {
    let mut tree = model.map_leaves(|_, leaf| Ok(leaf.detach().watched()))?;
    let prepared = prepare(&tree)?;
    let targets = Vec::from_iter(tree.leaves().into_iter().map(|(_, leaf)| leaf.clone()));
    let slots = Vec::from_iter(targets.iter().map(|it| it.origin.as_ref().map(Edge::slot)));
    let floor = slots.iter().flatten().map(|(id, _)| *id).min().unwrap_or(u64::MAX);
    ensure!(floor < u64::MAX, "there are no float parameters");
    let (whole, is_alone) = (targets[0].mesh().whole(), timetable.micro_batches == 1);
    let (mut sums, mut gradients, mut totals) = (Sums::default(), Vec::new(), None);

    for micro_batch in 0..timetable.micro_batches {
        let during = |backward| Task { timetable, micro_batch, backward };
        let (sum, count) = whole.world().in_task(during(false), || loss(&prepared, micro_batch))?;
        let described = [sum.detach(), count.detach()];
        whole.world().in_task(during(true), || {
            composite("value_and_grad", &[&described[0], &described[1]], || {
                let fits = sum.dtype().is_float() && sum.ndim() == 0 && count.ndim() == 0;
                ensure!(fits, "the loss must give a float scalar, and a scalar count");
                // With several micro-batches, the count is known only after the last.
                let one = sum.mesh().replicated().ones([], sum.dtype())?;
                let seed =
                    if is_alone { (one / count.detach().into_dtype(sum.dtype()))? } else { one };
                totals = Some(match totals.take() {
                    Some((all, counted)) => {
                        ((described[0].clone() + all)?, (described[1].clone() + counted)?)
                    }
                    None => described.clone().into(),
                });
                let finish = &|index: usize, sum| placed_like(sum, &targets[index]);
                let is_last = micro_batch + 1 == timetable.micro_batches;
                let targets = Targets { slots: slots.clone(), floor, finish };
                let seeds = Vec::from_iter({ sum }.origin.zip(Some(seed)));
                gradients = propagate_onto(&mut sums, is_last, seeds, targets, Order::First)?;
                Ok(())
            })
        })?;
    }
    drop((prepared, sums));

    let (sum, count) = totals.expect("there is a micro-batch");
    composite("value_and_grad", &[&sum, &count], || {
        let known_to_all = |total: &Tensor| {
            let placements = vec![Placement::Replicate; whole.sizes().len()];
            whole.world().allow_transfers(|| total.clone().moved(&placements)?.sent_to(whole))
        };
        let count = known_to_all(&count.cast(sum.dtype())?)?;
        for ((_, leaf), gradient) in tree.leaves_mut().into_iter().zip(gradients) {
            *leaf = match gradient {
                Some(gradient) if is_alone => gradient,
                Some(gradient) => (gradient / count.cast(leaf.dtype()))?,
                None => zeros_like(&leaf.spec)?,
            };
        }
        Ok(((known_to_all(&sum)? / count)?, tree))
    })
}
