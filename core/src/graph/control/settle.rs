//! Finds the sizes and placements with which one capture of a body serves every iteration.

use super::{Site, decide};
use crate::autodiff::Carried;
use crate::graph::Frame;
use crate::spmd::layout::{Layout, Spec};
use crate::tensor::key::in_iteration;
use crate::tensor::symbolic::{SymInt, integer};
use crate::{Error, ErrorKind, Mesh, Result, Tensor};

pub(super) struct Loop<'a> {
    pub site: Site,
    /// What errors call the variables.
    pub paths: &'a [String],
    pub test: &'a mut dyn FnMut(&[Tensor]) -> Result<Tensor>,
    /// Gives the variables anew, and then any values to collect.
    pub body: &'a mut dyn FnMut(Vec<Tensor>) -> Result<Vec<Tensor>>,
}

pub(super) struct Settled {
    /// Those of the variables.
    pub specs: Vec<Spec>,
    pub test: Captured<()>,
    pub body: Captured<Vec<Tensor>>,
}

/// One capture of a test or a body.
pub(super) struct Captured<T> {
    pub frame: Frame,
    pub params: Vec<Tensor>,
    pub outcome: T,
}

/// Why no capture serves every iteration.
pub(super) enum Obstacle {
    /// The body cannot run on the first values of the variables.
    Failure(Error),
    /// It gives a variable another number of dimensions.
    Dimensions(Error),
}

/// Placements that still change after so many captures of a body stay as they are.
const PATIENCE: usize = 4;

impl Loop<'_> {
    pub fn goes_on(&mut self, variables: &[Tensor]) -> Result<SymInt> {
        let predicate = (self.test)(variables)?;
        let given = variables.iter().zip(self.paths);
        let given = given.map(|(it, path)| format!("{path} ({})", it.spec.ty));
        let explained = |error: Error| match error.kind() {
            ErrorKind::Invalid => self.site.error(format!(
                "{}; the test was given {}",
                error.message(),
                Vec::from_iter(given).join(", ")
            )),
            _ => error,
        };
        self.site.attribute(&predicate, || decide(&predicate).map_err(explained))
    }

    /// Captures the body again until it gives each variable the sizes and placements that it takes.
    /// The iterations count from `first`.
    pub fn settle(
        &mut self,
        first: i64,
        variables: &[Tensor],
    ) -> Result<Result<Settled, Obstacle>> {
        let mesh = variables[0].mesh();
        let mut specs = Vec::from_iter(variables.iter().map(|it| it.spec.outline()));
        let layouts = |specs: &[Spec]| Vec::from_iter(specs.iter().map(|spec| spec.layout.clone()));
        let mut tried: Vec<Vec<Layout>> = Vec::new();
        let body = loop {
            let body = match capture_block(mesh, first, &specs, &mut *self.body) {
                Err(error) if tried.is_empty() && error.can_wait() => {
                    return Ok(Err(Obstacle::Failure(error)));
                }
                body => body?,
            };
            let mut next = match self.widened(&specs, &body.outcome) {
                Ok(next) => next,
                Err(error) => return Ok(Err(Obstacle::Dimensions(error))),
            };
            tried.push(layouts(&specs));
            if tried.len() >= PATIENCE || tried.contains(&layouts(&next)) {
                // An array that has just learnt the shape of its items has no earlier layout.
                let known = next.iter_mut().zip(&specs).filter(|(a, b)| a.ty.form == b.ty.form);
                known.for_each(|(next, spec)| next.layout = spec.layout.clone());
            }
            if next == specs {
                break body;
            }
            specs = next;
        };
        let test = capture_block(mesh, first, &specs, |params| {
            mesh.world().give(&[self.goes_on(&params)?.tensor(mesh)])
        })?;
        let carried = Carried { firsts: variables, params: &body.params, nexts: &body.outcome };
        self.check_gradients(&test.frame, &test.params, &carried)?;
        self.check_gradients(&body.frame, &body.params, &carried)?;
        Ok(Ok(Settled { specs, test, body }))
    }

    /// Specs that fit the variables both before the body and after it.
    fn widened(&self, specs: &[Spec], results: &[Tensor]) -> Result<Vec<Spec>> {
        let widened = |((spec, result), path): ((&Spec, &Tensor), &String)| {
            spec.widened(&result.spec).ok_or_else(|| {
                let change = format!("{path} from {} to {}", spec.ty, result.spec.ty);
                let message = format!("the body changes the dimensions of {change}");
                self.site.error(message).of_capture()
            })
        };
        specs.iter().zip(results).zip(self.paths).map(widened).collect()
    }

    /// Refuses a gradient within a block to which eager mode would add terms from earlier iterations.
    fn check_gradients(&self, frame: &Frame, params: &[Tensor], carried: &Carried) -> Result<()> {
        for question in &frame.questions {
            let earlier = question.traced_back(frame.id, params, carried).map_err(|variable| {
                let message = format!(
                    "a gradient within a compiled loop cannot flow back through {} to earlier \
                     iterations; detach that, or take the gradient after the loop",
                    self.paths[variable]
                );
                self.site.error(message).of_capture()
            })?;
            // A loop around this one may carry the dependence instead.
            params[0].mesh().world().note(earlier);
        }
        Ok(())
    }
}

fn capture_block<T>(
    mesh: &Mesh,
    first: i64,
    specs: &[Spec],
    block: impl FnOnce(Vec<Tensor>) -> Result<T>,
) -> Result<Captured<T>> {
    let (world, mut frame) = (mesh.world(), Frame::new(mesh.world()));
    let (params, outcome) = world.within(&mut frame, || {
        let mut iteration = SymInt::held_by(&world.parameter(integer(mesh))?)?;
        if first > 0 {
            let terms = [iteration, SymInt::Known(first)];
            iteration = SymInt::compute(mesh, "offset", &terms, |it| Ok(it[0] + it[1]))?;
        }
        let params = specs.iter().map(|spec| Ok(world.parameter(spec.clone())?.watched()));
        let params = params.collect::<Result<Vec<_>>>()?;
        Ok((params.clone(), in_iteration(mesh, iteration, || block(params))?))
    })?;
    Ok(Captured { frame, params, outcome })
}
