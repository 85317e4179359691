//! The arithmetic that a model asks for, whatever the plan.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use oarlock_core::planning::{Event, Work};
use oarlock_core::{Mesh, Result, World};

use crate::Trace;

/// Of the five products in attention's gradient, one only computes the scores again.
const NOT_RECOMPUTED: f64 = 4.0 / 5.0;

/// The model FLOPs of a step: those of the matrix products in its forward and backward passes.
///
/// Attention counts only the scores within its causal mask and its window. Nothing counts twice
/// for being recomputed, or repeated on several ranks.
pub fn model_flops(trace_on: impl FnOnce(&Mesh) -> Result<Trace>) -> Result<f64> {
    let graph = trace_on(&World::meta(0, 1).mesh([("rank", 1)])?)?.op_graph(None);
    let flops = |event: &Event| match *event {
        Event::Kernel { flops, work: Work::Attention { is_gradient: true, .. }, .. } => {
            flops * NOT_RECOMPUTED
        }
        Event::Kernel { flops, .. } => flops,
        _ => 0.0,
    };
    let (mut cache, mut total) = (HashMap::new(), 0.0);
    for operation in &graph.operations {
        let Some(key) = &operation.key else { continue };
        let once: f64 = *match cache.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(key.events(&[], false, 1.0)?.iter().flatten().map(flops).sum())
            }
        };
        total += once * graph.tensors[operation.results[0]].repeats as f64;
    }
    Ok(total)
}
