//! What the cost model adds to a hand-written plan: its stages, and what it recomputes.

use itertools::Itertools;
use oarlock_core::Result;

use super::arrange::balanced;
use super::configuration::Configuration;
use super::{Request, Search};
use crate::{PlanSpec, Workload};

/// How much of the forward pass a hand-written plan runs again in the backward pass.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Recompute {
    /// Nothing.
    None,
    /// Every segment but the last, with which the backward pass begins.
    Layers,
    /// The least that fits the memory limit, or the most if nothing does.
    Auto,
}

/// Gives the parameters their stages, so that these take equal times. Only the ratios of the ops'
/// costs matter, so the request's speeds need not be measured.
pub fn complete(workload: &dyn Workload, request: &Request, spec: &mut PlanSpec) -> Result<()> {
    let mut search = Search::new(workload, request)?;
    let stages = balanced(&search.segment_seconds(&spec.mesh)?, spec.slices());
    let graph = search.op_graph(&Configuration::new(&spec.mesh, 1))?;
    for (path, tensor) in search.paths.iter().zip(&graph.tensors) {
        spec.parameters.entry(path.clone()).and_modify(|it| it.stage = stages[tensor.segment]);
    }
    Ok(())
}

/// Sets the segments that a plan recomputes.
pub fn recompute(
    workload: &dyn Workload,
    request: &Request,
    spec: &mut PlanSpec,
    wanted: Recompute,
) -> Result<()> {
    let mut search = Search::new(workload, request)?;
    let graph = search.op_graph(&Configuration::new(&spec.mesh, 1))?;
    let mut stages = vec![0; graph.segments];
    for (path, tensor) in search.paths.iter().zip(&graph.tensors) {
        let stage = spec.parameters.get(path).map_or(0, |it| it.stage);
        stages[tensor.segment] = stages[tensor.segment].max(stage);
    }
    // Each stage gives up its earliest activations first, since it would hold those longest.
    let mut order = Vec::from_iter(0..graph.segments - 1);
    order.sort_by_key(|&segment| {
        stages[..segment].iter().filter(|&&it| it == stages[segment]).count()
    });
    let with = |count: usize| {
        let recompute = order[..count].iter().copied().sorted().collect();
        PlanSpec { recompute, ..spec.clone() }
    };
    let (mut least, mut most) = match wanted {
        Recompute::None => (0, 0),
        Recompute::Layers => (order.len(), order.len()),
        Recompute::Auto => (0, order.len()),
    };
    // Most plans fit as they are, so that is tried first.
    let mut count = least;
    while least < most {
        match request.predict(workload, &with(count))?.peak_bytes <= request.memory_limit {
            true => most = count,
            false => least = count + 1,
        }
        count = (least + most) / 2;
    }
    *spec = with(most);
    Ok(())
}
