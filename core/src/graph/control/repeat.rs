//! A loop over a list of variables, and its gradient, which is another.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::settle::{Captured, Loop, Obstacle, Settled};
use super::{Site, choose};
use crate::autodiff::{Backward, Derivative, Gradients, Inner, Recording, Run, Saves};
use crate::graph::Action;
use crate::tensor::array;
use crate::tensor::key::in_iteration;
use crate::tensor::symbolic::{SymInt, integer};
use crate::{Error, Result, Tensor};

/// So many iterations may stand before a captured loop, to give its variables their dimensions.
const MOST_PEELED: i64 = 3;

impl Loop<'_> {
    /// Runs or records a loop that collects nothing.
    pub fn run(&mut self, variables: Vec<Tensor>) -> Result<Vec<Tensor>> {
        match variables[0].mesh().world().is_capturing() {
            true => self.capture_from(0, variables, None),
            false => self.collect(variables),
        }
    }

    /// Runs or records any loop. It gives the variables, and then an array of each collected value.
    pub fn collect(&mut self, mut variables: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mesh = variables[0].mesh().clone();
        if mesh.world().is_capturing() {
            return match self.settle(0, &variables)? {
                Ok(settled) => self.record(variables, settled),
                Err(Obstacle::Failure(error) | Obstacle::Dimensions(error)) => Err(error),
            };
        }
        let (count, mut collected) = (variables.len(), Vec::new());
        for iteration in (0..).map(SymInt::Known) {
            if in_iteration(&mesh, iteration, || self.goes_on(&variables))? == SymInt::Known(0) {
                break;
            }
            variables = in_iteration(&mesh, iteration, || (self.body)(variables))?;
            for (index, item) in variables.split_off(count).into_iter().enumerate() {
                if index == collected.len() {
                    collected.push(array::empty(item.spec.collected()));
                }
                collected[index] = array::write(&collected[index], iteration, &item)?;
            }
        }
        Ok([variables, collected].concat())
    }

    /// Records the iterations from `first` on. If no one body can serve them all, the first of them
    /// becomes a branch. `change` is the first change of dimensions that has led here.
    fn capture_from(
        &mut self,
        first: i64,
        variables: Vec<Tensor>,
        change: Option<Error>,
    ) -> Result<Vec<Tensor>> {
        let obstacle = match self.settle(first, &variables)? {
            Ok(settled) => return self.record(variables, settled),
            Err(Obstacle::Dimensions(error)) if first == MOST_PEELED => {
                return Err(change.unwrap_or(error));
            }
            Err(obstacle) => obstacle,
        };
        let (mesh, iteration) = (variables[0].mesh().clone(), SymInt::Known(first));
        let goes_on = in_iteration(&mesh, iteration, || self.goes_on(&variables))?;
        if goes_on == SymInt::Known(0) {
            return Ok(variables);
        }
        choose(self.site, &goes_on.tensor(&mesh), 2, &mut |arm| {
            let last = match (&obstacle, arm) {
                (Obstacle::Failure(_), 0) => variables.clone(),
                (Obstacle::Failure(error), _) => return Err(error.clone()),
                (Obstacle::Dimensions(error), 0) => {
                    let early = ", so a compiled loop cannot end before that iteration";
                    let message = |_: &str| format!("{}{early}", error.message());
                    return Err(Error::invalid("").locate(self.site.location, message));
                }
                (Obstacle::Dimensions(error), _) => {
                    let next = in_iteration(&mesh, iteration, || (self.body)(variables.clone()))?;
                    self.capture_from(first + 1, next, change.clone().or(Some(error.clone())))?
                }
            };
            Ok((self.paths.to_vec(), last))
        })
    }

    fn record(&self, variables: Vec<Tensor>, settled: Settled) -> Result<Vec<Tensor>> {
        let Settled { specs, test, body: Captured { mut frame, params, outcome } } = settled;
        let (site, subject, count) = (self.site, variables[0].detach(), variables.len());
        let (mesh, world) = (subject.mesh(), subject.mesh().world());
        site.attribute(&subject, || {
            let placed = |mut tensors: Vec<Tensor>| -> Result<Vec<Tensor>> {
                for (tensor, spec) in tensors.iter_mut().zip(&specs) {
                    *tensor = tensor.clone().laid_out(&spec.layout)?;
                }
                Ok(tensors)
            };
            let (id, given, mut inner) = (frame.id, outcome.len(), Inner::new(mesh));
            let outputs = world.within(&mut frame, || {
                inner.add(id, params, placed(outcome)?);
                let tracked = inner.reaches_out() || variables.iter().any(|it| it.origin.is_some());
                let outputs = &inner.tapes[0].outputs;
                let outputs = outputs[..if tracked { outputs.len() } else { given }].to_vec();
                world.give(&outputs).map(|()| outputs)
            })?;

            let arrays = outputs[count..].iter().map(|output| output.spec.collected());
            let results = specs.iter().cloned().chain(arrays).chain([integer(mesh)]).collect();
            let operands = [placed(variables)?, inner.outer_operands()?].concat();
            let action = Action::Loop { test: test.frame.block, body: frame.block };
            let reversal = Arc::new(Reversal { site, inner, count });
            let mut results = Recording::around(reversal, operands, |operands| {
                world.record(action, &operands[..count], results)
            })?;
            results.truncate(given);
            Ok(results)
        })
    }
}

/// The operands are `count` variables, and then what the body used from outside.
struct Reversal {
    site: Site,
    inner: Inner,
    count: usize,
}

impl Reversal {
    /// The sources that have a gradient in some iteration, given the results that have one.
    fn active(&self, cotangents: &[Option<Tensor>]) -> BTreeSet<usize> {
        let given = || (0..cotangents.len()).filter(|&it| cotangents[it].is_some());
        let mut active: BTreeSet<usize> = given().filter(|&it| it < self.count).collect();
        loop {
            let reached =
                self.inner.sources_of(0, given().chain(active.range(..self.count).copied()));
            if reached.is_subset(&active) {
                return active;
            }
            active.extend(reached);
        }
    }
}

impl Derivative for Reversal {
    fn saves(&self) -> Saves {
        Saves::Results
    }

    fn borrowed(&self) -> &[Tensor] {
        &self.inner.borrowed
    }

    /// Its variables are the gradients of the active sources, and the iterations still to undo.
    /// Those of tensors from outside are sums, which stay partial until the loop ends.
    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (count, order) = (self.count, backward.order);
        let (mut cotangents, mut results) = (backward.given(), backward.saved_results()?);
        let trips = results.pop().expect("a loop counts its iterations");
        let mut sources = Vec::from_iter(self.active(&cotangents));
        sources.retain(|&source| source < count || backward.wants(source));
        let start = |&source: &usize| match source < count {
            true => cotangents[source].take().map_or_else(|| backward.results[source].zeros(), Ok),
            false => backward.operands[source].zeros(),
        };
        let variables = sources.iter().map(start).chain([Ok(trips)]).collect::<Result<Vec<_>>>()?;
        let paths = vec!["a gradient".to_owned(); variables.len()];

        let mut test = |variables: &[Tensor]| variables[sources.len()].gt(0);
        let mut body = |mut variables: Vec<Tensor>| {
            let left = (variables.swap_remove(sources.len()) - 1)?;
            let (mut direct, mut wanted) = (vec![None; count], Vec::new());
            for (&source, gradient) in sources.iter().zip(variables) {
                if source < count {
                    direct[source] = Some(gradient);
                    wanted.push((source, None));
                } else {
                    wanted.push((source, Some(gradient)));
                }
            }
            let (arrays, array_cotangents) = (&results[count..], &cotangents[count..]);
            let index = SymInt::read(&left)?;
            let run = Run { block: 0, index, direct, arrays, array_cotangents, wanted, order };
            Ok([self.inner.reverse(run)?, vec![left]].concat())
        };
        let mut reversed =
            Loop { site: self.site, paths: &paths, test: &mut test, body: &mut body };
        Ok(backward.scattered(&sources, reversed.collect(variables)?))
    }
}
