//! Joins what a GPU does to each parameter in turn, so that one launch does it to many.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::kernel;
use crate::graph::{Action, Block, Node, Typed, Value};
use crate::ops::{AdamWUpdates, Cast, Casts};
use crate::spmd::bucket::{Kind, Pattern};
use crate::spmd::layout::Spec;

/// Joins runs of AdamW's updates, and of casts of the graph's inputs. Their operands are held anyway.
pub(in crate::graph) fn batch(graph: &mut Block) {
    let inputs = BTreeSet::from_iter(graph.params.iter().map(|it| it.value));
    let kind = |node: &Node| {
        let is_cast = node.kernel_of::<Cast>().is_some() && inputs.contains(&node.operands[0]);
        let mesh = node.results.first()?.spec.layout.mesh.clone();
        let is_plain = !node.once && node.results[0].spec.ty.routed.is_none();
        ((is_cast || node.kernel_of::<AdamWUpdates>().is_some()) && is_plain)
            .then_some((is_cast, mesh, node.task))
    };
    graph.for_each_block(&mut |block| {
        let (mut run, mut given) = (Vec::new(), BTreeSet::new());
        for node in std::mem::take(&mut block.nodes) {
            let is_scalar = node.blocks().next().is_none()
                && node.results.iter().all(|it| it.spec.ty.ndim() == 0)
                && !matches!(node.action, Action::Send);
            let goes_on = match (kind(&node), run.first()) {
                (Some(own), Some(first)) => Some(own) == kind(first),
                _ => is_scalar,
            };
            if !goes_on || node.uses().any(|it| given.contains(&it)) {
                block.nodes.extend(joined(std::mem::take(&mut run)));
                given.clear();
            }
            if kind(&node).is_none() {
                block.nodes.push(node);
                continue;
            }
            given.extend(node.values());
            run.push(node);
        }
        block.nodes.extend(joined(run));
    });
}

fn joined(mut run: Vec<Node>) -> Option<Node> {
    if run.len() < 2 {
        return run.pop();
    }
    let tensors = run.iter().flat_map(Node::tensor_operands);
    let symbols = run.iter().flat_map(|it| &it.operands[it.tensor_operands().len()..]);
    let action = match run[0].kernel_of::<Cast>() {
        Some(_) => kernel(Casts, 0),
        None => {
            let updates = run.iter().filter_map(Node::kernel_of::<AdamWUpdates>);
            kernel(
                AdamWUpdates(updates.flat_map(|it| it.0.clone()).collect()),
                symbols.clone().count(),
            )
        }
    };
    let results = run.iter().flat_map(|it| it.results.clone()).collect();
    Some(run[0].beside(action, tensors.chain(symbols).copied().collect(), results))
}

/// Has micro-batches cast a sharded parameter each time that they gather it. They hold its gradient
/// throughout, and so would otherwise hold both that and the narrow copy.
pub(in crate::graph) fn cast_for_each_gather(graph: &mut Block, specs: &mut Vec<Arc<Spec>>) {
    let inputs = BTreeSet::from_iter(graph.params.iter().map(|it| it.value));
    let of_input =
        |it: &&Node| it.kernel_of::<Cast>().is_some() && inputs.contains(&it.operands[0]);
    let casts = graph.nodes.iter().filter(of_input).map(|it| (it.results[0].value, it.clone()));
    let casts = BTreeMap::from_iter(casts);
    let loops =
        graph.nodes.iter_mut().filter(|it| matches!(it.action, Action::MicroBatches { .. }));
    for body in loops.flat_map(Node::blocks_mut) {
        for mut node in std::mem::take(&mut body.nodes) {
            let gathers = matches!(node.action, Action::Start { .. } | Action::Move { .. })
                && !node.once
                && Pattern::of(&specs[node.operands[0].index], &node.results[0].spec)
                    .is_some_and(|it| it.kind == Kind::AllGather);
            for operand in node.operands.iter_mut().filter(|_| gathers) {
                let Some(mut cast) = casts.get(operand).cloned() else { continue };
                *operand = Value { frame: 0, index: specs.len() };
                specs.push(cast.results[0].spec.clone());
                cast.results[0] = Typed { value: *operand, ..cast.results[0].clone() };
                body.nodes.push(Node { task: node.task, ..cast });
            }
            body.nodes.push(node);
        }
    }
    let uses = graph.count_uses(specs.len());
    graph.nodes.retain(|it| {
        !it.values().any(|value| casts.contains_key(&value) && uses[value.index] == 0)
    });
}
