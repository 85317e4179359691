//! A loop over a list of variables, and its gradient, which is another.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Site, decide};
use crate::autodiff::{Backward, Derivative, Gradients, Inner, Recording, Run, Saves, scattered};
use crate::graph::{Action, Frame};
use crate::key::in_iteration;
use crate::late::{Late, integer};
use crate::layout::{Layout, Spec};
use crate::{Mesh, Result, Tensor, array};

type Test<'a> = dyn FnMut(&[Tensor]) -> Result<Tensor> + 'a;
/// Gives the variables anew, and then any values to collect.
type Body<'a> = dyn FnMut(Vec<Tensor>) -> Result<Vec<Tensor>> + 'a;

pub(super) struct Looped {
    pub variables: Vec<Tensor>,
    /// An array for each value that the body gave to collect.
    pub collected: Vec<Tensor>,
}

/// Placements that still change after so many captures of a body stay as they are.
const PATIENCE: usize = 4;

pub(super) fn repeat(
    site: Site,
    mut variables: Vec<Tensor>,
    paths: &[String],
    test: &mut Test,
    body: &mut Body,
) -> Result<Looped> {
    let mesh = variables[0].mesh().clone();
    if mesh.world().is_capturing() {
        return capture(site, variables, paths, test, body);
    }
    let (count, mut collected) = (variables.len(), Vec::new());
    for iteration in (0..).map(Late::Known) {
        if in_iteration(&mesh, iteration, || goes_on(site, &variables, paths, test))?
            == Late::Known(0)
        {
            break;
        }
        variables = in_iteration(&mesh, iteration, || body(variables))?;
        for (index, item) in variables.split_off(count).into_iter().enumerate() {
            if index == collected.len() {
                collected.push(array::empty(item.spec.collected()));
            }
            collected[index] = array::write(&collected[index], iteration, &item)?;
        }
    }
    Ok(Looped { variables, collected })
}

fn goes_on(site: Site, variables: &[Tensor], paths: &[String], test: &mut Test) -> Result<Late> {
    let predicate = test(variables)?;
    let given = variables.iter().zip(paths).map(|(it, path)| format!("{path} ({})", it.spec.ty));
    let explained = |error: crate::Error| match error.kind() {
        crate::ErrorKind::Invalid => site.error(format!(
            "{}; the test was given {}",
            error.message(),
            Vec::from_iter(given).join(", ")
        )),
        _ => error,
    };
    site.attribute(&predicate, || decide(&predicate).map_err(explained))
}

/// One capture of a test or a body.
struct Captured<T> {
    frame: Frame,
    params: Vec<Tensor>,
    outcome: T,
}

fn capture_block<T>(
    mesh: &Mesh,
    specs: &[Spec],
    block: impl FnOnce(Vec<Tensor>) -> Result<T>,
) -> Result<Captured<T>> {
    let (world, mut frame) = (mesh.world(), Frame::new(mesh.world()));
    let (params, outcome) = world.within(&mut frame, || {
        let iteration = Late::held_by(&world.parameter(integer(mesh))?)?;
        let params = specs.iter().map(|spec| Ok(world.parameter(spec.clone())?.watched()));
        let params = params.collect::<Result<Vec<_>>>()?;
        Ok((params.clone(), in_iteration(mesh, iteration, || block(params))?))
    })?;
    Ok(Captured { frame, params, outcome })
}

/// Captures the body again until it gives each variable the sizes and placements that it takes.
fn settle(
    site: Site,
    variables: &[Tensor],
    paths: &[String],
    body: &mut Body,
) -> Result<(Vec<Spec>, Captured<Vec<Tensor>>)> {
    let mut specs = Vec::from_iter(variables.iter().map(|it| it.spec.outline()));
    let layouts = |specs: &[Spec]| Vec::from_iter(specs.iter().map(|spec| spec.layout.clone()));
    let mut tried: Vec<Vec<Layout>> = Vec::new();
    loop {
        let captured = capture_block(variables[0].mesh(), &specs, &mut *body)?;
        let widened = |((spec, result), path): ((&Spec, &Tensor), &String)| {
            spec.widened(&result.spec).ok_or_else(|| {
                let (from, to) = (&spec.ty, &result.spec.ty);
                site.error(format!("the body changes {path} from {from} to {to}, which has another number of dimensions"))
            })
        };
        let next = specs.iter().zip(&captured.outcome).zip(paths).map(widened);
        let mut next = next.collect::<Result<Vec<_>>>()?;
        tried.push(layouts(&specs));
        if tried.len() >= PATIENCE || tried.contains(&layouts(&next)) {
            // An array that has just learnt the shape of its items has no earlier layout.
            for (next, spec) in
                next.iter_mut().zip(&specs).filter(|(next, spec)| next.ty.form == spec.ty.form)
            {
                next.layout = spec.layout.clone();
            }
        }
        if next == specs {
            return Ok((specs, captured));
        }
        specs = next;
    }
}

fn capture(
    site: Site,
    variables: Vec<Tensor>,
    paths: &[String],
    test: &mut Test,
    body: &mut Body,
) -> Result<Looped> {
    let (subject, count) = (variables[0].detach(), variables.len());
    let (mesh, world) = (subject.mesh(), subject.mesh().world());
    let (specs, Captured { mut frame, params, outcome }) = settle(site, &variables, paths, body)?;
    let test = capture_block(mesh, &specs, |params| {
        world.give(&[goes_on(site, &params, paths, test)?.tensor(mesh)])
    })?;
    site.attribute(&subject, || {
        let placed = |mut tensors: Vec<Tensor>| -> Result<Vec<Tensor>> {
            for (tensor, spec) in tensors.iter_mut().zip(&specs) {
                *tensor = tensor.clone().moved(&spec.layout.placements)?;
            }
            Ok(tensors)
        };
        let (id, given, mut inner) = (frame.id, outcome.len(), Inner::new(mesh));
        let outputs = world.within(&mut frame, || {
            inner.add(id, params, placed(outcome)?);
            let tracked = inner.reaches_out() || variables.iter().any(|it| it.origin.is_some());
            let outputs = &inner.tapes()[0].outputs;
            let outputs = outputs[..if tracked { outputs.len() } else { given }].to_vec();
            world.give(&outputs).map(|()| outputs)
        })?;

        let arrays = outputs[count..].iter().map(|output| output.spec.collected());
        let results = specs.iter().cloned().chain(arrays).chain([integer(mesh)]).collect();
        let operands = [placed(variables)?, inner.outer_operands()?].concat();
        let action = Action::Loop { test: test.frame.block, body: frame.block };
        let mut variables =
            Recording::around(Arc::new(Reversal { site, inner, count }), operands, |operands| {
                world.record(action, &operands[..count], results)
            })?;
        variables.truncate(given);
        let collected = variables.split_off(count);
        Ok(Looped { variables, collected })
    })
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
            let index = Late::read(&left)?;
            let run = Run { block: 0, index, direct, arrays, array_cotangents, wanted, order };
            Ok([self.inner.reverse(run)?, vec![left]].concat())
        };
        let looped = repeat(self.site, variables, &paths, &mut test, &mut body)?;
        Ok(scattered(backward, &sources, looped.variables))
    }
}
