//! Gathers a layer's parameters in one collective, while the layer before it computes. So at most
//! two layers are whole at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::overlap::start_and_wait;
use super::{Action, Block, Node, Value};
use crate::spmd::bucket::{Kind, Pattern};
use crate::spmd::layout::Spec;

/// A layer with fewer bytes, such as a final norm, is gathered with the next.
const LEAST_BYTES: usize = 64 << 10;

/// For each input of a graph, and each cast or copy of one, the layer that has it.
pub(super) struct Layers<'a>(BTreeMap<Value, &'a str>);

/// Gathers that are made as one.
struct Group<'a> {
    layer: &'a str,
    pattern: Pattern,
    /// The positions of its nodes in their block.
    positions: Vec<usize>,
    /// The position from which all their operands are there.
    ready: usize,
    bytes: usize,
    elements: usize,
}

impl<'a> Layers<'a> {
    /// `paths` are those of the graph's inputs.
    pub fn new(graph: &Block, paths: &'a [String]) -> Layers<'a> {
        let inputs = graph.params.iter().zip(paths).map(|(it, path)| (it.value, layer_of(path)));
        let mut layers = BTreeMap::from_iter(inputs);
        for node in graph.nodes.iter().flat_map(Node::nested) {
            if let ([operand], [result]) = (&node.operands[..], &node.results[..]) {
                layers.extend(layers.get(operand).map(|&layer| (result.value, layer)));
            }
        }
        Layers(layers)
    }

    /// Works on the nodes of `block` itself. Each group's wait stands at its first use. Returns the
    /// number of elements of each layer that is gathered just for that use, by its first value.
    pub fn prefetch(
        &self,
        block: &mut Block,
        specs: &mut Vec<Arc<Spec>>,
    ) -> BTreeMap<Value, usize> {
        let groups = self.groups(&block.nodes, specs);
        // What stands in the place of each node. At a group's first use, that is starts and its wait.
        let mut places = Vec::from_iter(block.nodes.drain(..).map(|node| vec![node]));
        let (mut repeats, mut sizes, mut earlier) = (BTreeMap::new(), BTreeMap::new(), None);
        for Group { positions, ready, elements, .. } in groups {
            let mut moves = Vec::<Node>::new();
            for node in positions.iter().flat_map(|&it| std::mem::take(&mut places[it])) {
                match moves.iter().find(|it| it.operands == node.operands) {
                    Some(first) => repeats.extend(node.values().zip(first.values())),
                    None => moves.push(node),
                }
            }
            let (here, first) = (positions[0], &moves[0]);
            if let Action::Move { transient: true } = first.action {
                sizes.insert(first.results[0].value, elements);
            }
            let may_start = |&it: &usize| it >= ready && places[it][0].is_in_pass_of(first);
            let early = earlier.replace(here).filter(may_start).unwrap_or(here);
            let [start, wait] = start_and_wait(&moves, specs);
            places[here].push(wait);
            let place = &mut places[early];
            place.insert(place.len() - 1, Node { task: place[0].task, ..start });
        }
        block.nodes = places.into_iter().flatten().collect();
        block.rename(&repeats);
        sizes
    }

    /// In the order of their first use.
    fn groups(&self, nodes: &[Node], specs: &[Arc<Spec>]) -> Vec<Group<'a>> {
        let (mut groups, mut made) = (Vec::<Group>::new(), BTreeMap::new());
        for (position, node) in nodes.iter().enumerate() {
            made.extend(node.values().map(|value| (value, position + 1)));
            let Some((pattern, layer)) = self.gather_of_parameter(node, specs) else { continue };
            let ready = made.get(&node.operands[0]).copied().unwrap_or(0);
            let bytes = node.results[0].spec.largest_piece_bytes();
            let elements = bytes / pattern.dtype.size();
            let fits = |last: &&mut Group| {
                (last.layer == layer || last.bytes < LEAST_BYTES)
                    // Each is gathered as a vector of its own, so their dtypes may differ.
                    && last.pattern == pattern.with_dtype(last.pattern.dtype)
                    && last.positions[0] >= ready
                    && nodes[last.positions[0]].is_in_pass_of(node)
            };
            let group = match groups.last_mut().filter(fits) {
                Some(last) => last,
                None => {
                    let (positions, bytes, elements) = (Vec::new(), 0, 0);
                    groups.push_mut(Group { layer, pattern, positions, ready, bytes, elements })
                }
            };
            group.positions.push(position);
            (group.layer, group.ready) = (layer, group.ready.max(ready));
            group.bytes += bytes;
            group.elements += elements;
        }
        groups
    }

    /// A parameter is gathered for one use, or on request before the passes of a step.
    fn gather_of_parameter(&self, node: &Node, specs: &[Arc<Spec>]) -> Option<(Pattern, &'a str)> {
        let Action::Move { transient } = node.action else { return None };
        let is_parameter = !node.once && (transient || node.task.is_none() && node.is_allowed());
        let layer = self.0.get(&node.operands[0]).filter(|_| is_parameter)?;
        let pattern = Pattern::of(&specs[node.operands[0].index], &node.results[0].spec)?;
        (pattern.kind == Kind::AllGather).then_some((pattern, layer))
    }
}

/// A path up to its first index that follows a name, as in `model.h.3`. Without one, its parent.
fn layer_of(path: &str) -> &str {
    let (mut end, mut is_named) = (0, false);
    for part in path.split('.') {
        end += part.len() + 1;
        match part.parse::<usize>() {
            Ok(_) if is_named => return &path[..end - 1],
            parsed => is_named |= parsed.is_err(),
        }
    }
    path.rsplit_once('.').filter(|_| is_named).map_or(path, |(parent, _)| parent)
}
