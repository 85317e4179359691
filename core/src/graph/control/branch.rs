//! A choice among blocks, and its gradient, which is another.

use std::sync::Arc;

use super::Site;
use crate::autodiff::{Backward, Derivative, Gradients, Inner, Recording, Saves};
use crate::graph::{Action, Frame};
use crate::ops::intrinsic::{Intrinsic, perform_all};
use crate::spmd::layout::Spec;
use crate::spmd::reshard;
use crate::tensor::array;
use crate::tensor::symbolic::SymInt;
use crate::{Error, Result, Tensor};

/// Gives the results of the arm with some index, and what errors call them.
type Arm<'a> = dyn FnMut(usize) -> Result<(Vec<String>, Vec<Tensor>)> + 'a;

/// `taken` is a number on the host. An arm that cannot run with the types that it is given fails
/// when it is taken. Another iteration of a loop may give it other sizes, or an array with items.
pub(super) fn choose(
    site: Site,
    taken: &Tensor,
    arms: usize,
    arm: &mut Arm,
) -> Result<Vec<Tensor>> {
    if let SymInt::Known(taken) = SymInt::held_by(taken)? {
        return Ok(arm(taken as usize)?.1);
    }
    let (mesh, world) = (taken.mesh(), taken.mesh().world());
    let (mut frames, mut outcomes, mut paths) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..arms {
        let mut frame = Frame::new(world);
        outcomes.push(match world.within(&mut frame, || arm(index)) {
            Ok((names, outcome)) => {
                paths = names;
                Ok(outcome)
            }
            Err(error) if error.can_wait() => {
                let failure = Arc::new(Failure(error.clone()));
                world.within(&mut frame, || perform_all(failure, vec![taken.clone()]))?;
                Err(error)
            }
            Err(error) => return Err(error),
        });
        frames.push(frame);
    }
    if outcomes.iter().all(Result::is_err) {
        return outcomes.swap_remove(arms - 1);
    }
    site.attribute(taken, || {
        let reconcile = |(result, path): (usize, &String)| {
            let specs = Vec::from_iter(outcomes.iter().flatten().map(|it| &*it[result].spec));
            reconciled(&specs).ok_or_else(|| {
                let types =
                    Vec::from_iter(specs.iter().map(|spec| spec.ty.to_string())).join(" and ");
                site.error(format!(
                    "the branches give {path} different numbers of dimensions: {types}"
                ))
                .of_capture()
            })
        };
        let mut results = paths.iter().enumerate().map(reconcile).collect::<Result<Vec<_>>>()?;
        let (count, mut inner) = (results.len(), Inner::new(mesh));
        for (frame, outcome) in frames.iter_mut().zip(outcomes) {
            let place = |(it, spec): (Tensor, &Spec)| it.laid_out(&spec.layout);
            let placed: Vec<Tensor> = match outcome {
                Ok(it) => {
                    world.within(frame, || it.into_iter().zip(&results).map(place).collect())?
                }
                // An arm that fails never gives these.
                Err(_) => vec![taken.clone(); count],
            };
            world.within(frame, || world.give(&placed))?;
            inner.add(frame.id, Vec::new(), placed);
        }
        // Each arm hands out its own residuals, and empty arrays for those of the others.
        for (owner, tape) in inner.tapes.iter().enumerate().filter(|_| inner.reaches_out()) {
            results.extend(tape.residuals().iter().map(|residual| residual.spec.collected()));
            for (index, frame) in frames.iter_mut().enumerate() {
                world.within(frame, || world.give(&wrapped(tape.residuals(), index == owner)?))?;
            }
        }

        let operands = [inner.outer_operands()?, vec![taken.clone()]].concat();
        let action = Action::Branch(frames.into_iter().map(|frame| frame.block).collect());
        let mut results = Recording::around(Arc::new(Reversal { site, inner }), operands, |_| {
            world.record(action, std::slice::from_ref(taken), results)
        })?;
        results.truncate(count);
        Ok(results)
    })
}

/// An array for each residual, which holds it if the block has run.
pub(crate) fn wrapped(residuals: &[Tensor], has_run: bool) -> Result<Vec<Tensor>> {
    let wrap = |residual: &Tensor| {
        let empty = array::empty(residual.spec.collected());
        if has_run { array::write(&empty, SymInt::Known(0), &residual.detach()) } else { Ok(empty) }
    };
    residuals.iter().map(wrap).collect()
}

/// The spec of a result of all arms. It lies on the latest of their stages, as in the arm to which
/// the others move most cheaply.
fn reconciled(arms: &[&Spec]) -> Option<Spec> {
    let cost = |to: &&&Spec| {
        let (mesh, to) = (to.layout.mesh.sizes(), &to.layout.placements);
        let moves =
            arms.iter().map(|from| reshard::cost(&from.ty, mesh, &from.layout.placements, to));
        moves.fold(reshard::cost_to_sum(&arms[0].ty, mesh, to), usize::saturating_add)
    };
    let any = arms.iter().try_fold(arms[0].outline(), |spec, arm| spec.widened(arm))?;
    match any.ty.is_array() {
        true => Some(any),
        false => {
            let latest = arms.iter().map(|arm| arm.layout.mesh.stage_index()).max()?;
            let there = arms.iter().filter(|arm| arm.layout.mesh.stage_index() == latest);
            Some(Spec { layout: there.min_by_key(cost)?.layout.clone(), ..any })
        }
    }
}

/// Ends an arm with the error that its capture met.
struct Failure(Error);

impl PartialEq for Failure {
    fn eq(&self, other: &Failure) -> bool {
        self.0.message() == other.0.message()
    }
}

impl Derivative for Failure {}

impl Intrinsic for Failure {
    fn name(&self) -> &'static str {
        "fail"
    }

    fn attributes(&self) -> String {
        format!("{:?}", self.0.message())
    }

    fn infer(&self, _: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(Vec::new())
    }

    fn evaluate(&self, _: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Err(self.0.clone())
    }

    fn failure(&self) -> Option<&Error> {
        Some(&self.0)
    }

    fn has_effect(&self) -> bool {
        true
    }
}

/// The operands are what the arms used from outside, and then the index of the arm.
struct Reversal {
    site: Site,
    inner: Inner,
}

impl Derivative for Reversal {
    fn saves(&self) -> Saves {
        Saves::Everything
    }

    fn borrowed(&self) -> &[Tensor] {
        &self.inner.borrowed
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let last = backward.operands.len() - 1;
        let (taken, order) = (backward.operand(last)?, backward.order);
        let (cotangents, results) = (backward.given(), backward.saved_results()?);
        let sources = Vec::from_iter((0..last).filter(|&source| backward.wants(source)));
        let mut arm = |arm| {
            let gradients = self.inner.reverse_once(arm, &results, &cotangents, &sources, order)?;
            Ok((vec!["a gradient".to_owned(); sources.len()], gradients))
        };
        let gradients = choose(self.site, &taken, self.inner.tapes.len(), &mut arm)?;
        Ok(backward.scattered(&sources, gradients))
    }
}
