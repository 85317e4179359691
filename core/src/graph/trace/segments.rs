//! Cuts a trace into segments, at the places where one activation is all that passes on. Pipeline
//! stages and recomputation go by whole segments.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::graph::{Block, Node, Value};

/// A segment ends before a node that is the first to use a parameter, if only one large activation
/// is alive there and the segment has parameters of its own. What a layer only sets aside for the
/// loss, such as a router's scores, does not count.
pub(super) fn segments(block: &Block, parameters: usize) -> Vec<Range<usize>> {
    let last_use = last_uses(block, |_| true);
    let last_use_in_layers = last_uses_in_layers(block, parameters);
    let mut unused = BTreeSet::from_iter(block.params[..parameters].iter().map(|it| it.value));
    // What comes from parameters and other inputs together, and what comes from either alone.
    let (mut activations, mut weights) = (BTreeSet::<Value>::new(), unused.clone());
    let mut data = BTreeSet::from_iter(block.params[parameters..].iter().map(|it| it.value));
    let (mut starts, mut has_parameters) = (vec![0], false);
    for (index, node) in block.nodes.iter().enumerate() {
        let uses = Vec::from_iter(node.uses());
        let any_of = |set: &BTreeSet<Value>| uses.iter().any(|value| set.contains(value));
        if uses.iter().filter(|value| unused.remove(value)).count() > 0 {
            let goes_on = |it: &&Value| last_use_in_layers.get(it).is_some_and(|&it| it >= index);
            let passed_on = activations.iter().filter(goes_on).count();
            if has_parameters && (activations.len() == 1 || passed_on == 1) {
                starts.push(index);
            }
            has_parameters = true;
        }
        let is_active = any_of(&activations) || (any_of(&weights) && any_of(&data));
        let (is_weight, is_data) = (any_of(&weights), any_of(&data));
        activations.retain(|value| last_use.get(value).is_some_and(|&last| last > index));
        let alive = node.results.iter().filter(|it| it.spec.ty.ndim() > 0 || !is_active);
        let alive = alive.map(|it| it.value).filter(|value| last_use.contains_key(value));
        match (is_active, is_weight, is_data) {
            (true, ..) => activations.extend(alive),
            (_, true, _) => weights.extend(alive),
            (_, _, true) => data.extend(alive),
            _ => {}
        }
    }
    let ends = starts[1..].iter().copied().chain([block.nodes.len()]);
    starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
}

/// A node is within a layer if it uses a weight, or leads to one that does.
fn last_uses_in_layers(block: &Block, parameters: usize) -> BTreeMap<Value, usize> {
    let [mut weights, mut others] = [&block.params[..parameters], &block.params[parameters..]]
        .map(|inputs| BTreeSet::from_iter(inputs.iter().map(|it| it.value)));
    for node in &block.nodes {
        if node.uses().any(|it| others.contains(&it)) {
            others.extend(node.values());
        } else if node.uses().any(|it| weights.contains(&it)) {
            weights.extend(node.values());
        }
    }
    last_uses(block, |node| node.uses().any(|it| weights.contains(&it)))
}

/// The position of each value's last use by a node that `counts`, or that leads to one.
fn last_uses(block: &Block, counts: impl Fn(&Node) -> bool) -> BTreeMap<Value, usize> {
    let mut last_use = BTreeMap::new();
    for (index, node) in block.nodes.iter().enumerate().rev() {
        if counts(node) || node.values().any(|it| last_use.contains_key(&it)) {
            node.uses().for_each(|value| _ = last_use.entry(value).or_insert(index));
        }
    }
    last_use
}
