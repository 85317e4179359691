//! Joins sums into buckets, starts collectives early and waits for them late, so that kernels hide
//! them. A layer's gradients are summed as one, while the next layer computes.
//!
//! Where transfers cannot overlap with kernels, that would only cost memory, so just small sums are
//! joined.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use oarlock_kernels::Chain;

use super::{Action, Block, Node, Typed, Value};
use crate::spmd::bucket::{Kind, Pattern, SMALL_BYTES};
use crate::spmd::layout::Spec;
use crate::spmd::subject::Subject;

/// A bucket leaves once it has so much, unless it waits for the end of a layer.
const FULL_BYTES: usize = 1 << 20;
/// A large collective may start before so many kernels that do not need its operands.
const MOST_PASSED: usize = 4;

struct Bucket {
    pattern: Pattern,
    moves: Vec<Node>,
    bytes: usize,
}

/// Works on the nodes of `block` itself. `specs` has those of all values, and gets the new ones.
/// `layers` is what prefetching has found, and `None` if transfers do not overlap with kernels.
pub(super) fn overlap(
    block: &mut Block,
    specs: &mut Vec<Arc<Spec>>,
    layers: Option<BTreeMap<Value, usize>>,
) {
    let mut pass = Pass {
        nodes: Vec::new(),
        specs,
        overlaps: layers.is_some(),
        layer_elements: 0,
        filling: Vec::new(),
        waits: Vec::new(),
        deferred: Vec::new(),
        pending: BTreeSet::new(),
    };
    let mut stage = None;
    for node in std::mem::take(&mut block.nodes) {
        // A stage of a pipeline finishes its pass before it turns to another micro-batch.
        if let (Action::Kernel { .. }, Some(task), Some(own)) =
            (&node.action, node.task, node.stage())
            && stage.replace((own, task.backward)).is_some_and(|last| last != (own, task.backward))
        {
            let sums = pass.waits.iter().filter(|it| it.task.is_some()).flat_map(Node::values);
            let filling = pass.filling.iter().flat_map(|it| &it.moves).flat_map(Node::values);
            pass.finish(sums.chain(filling).collect());
        }
        let layer = node.values().next().and_then(|first| layers.as_ref()?.get(&first));
        layer.into_iter().for_each(|&elements| pass.enter_layer(elements));
        pass.add(node);
    }
    pass.finish(pass.pending.clone());
    block.nodes = pass.nodes;
}

/// The nodes that do the work of these moves, which have one [`Pattern`].
pub(super) fn start_and_wait(moves: &[Node], specs: &mut Vec<Arc<Spec>>) -> [Node; 2] {
    let results = Vec::from_iter(moves.iter().map(|node| node.results[0].clone()));
    let in_flight = Vec::from_iter(results.iter().map(|result| {
        specs.push(result.spec.clone());
        Typed { value: Value { frame: 0, index: specs.len() - 1 }, ..result.clone() }
    }));
    let wait =
        moves[0].beside(Action::Wait, in_flight.iter().map(|it| it.value).collect(), results);
    let calls = moves.iter().filter_map(|node| node.call);
    let lines = calls.fold(Subject::default(), |lines, call| lines.and_line(call.site));
    let operands = moves.iter().map(|node| node.operands[0]).collect();
    [moves[0].beside(Action::Start { overlaps: true, lines }, operands, in_flight), wait]
}

struct Pass<'a> {
    nodes: Vec<Node>,
    specs: &'a mut Vec<Arc<Spec>>,
    overlaps: bool,
    /// Those of the layer that is under way, if it was gathered.
    layer_elements: usize,
    filling: Vec<Bucket>,
    /// Those of the collectives that have started.
    waits: Vec<Node>,
    /// Elementwise nodes that use what is on its way, as when a gradient is added to a total.
    deferred: Vec<Node>,
    /// The results of all three.
    pending: BTreeSet<Value>,
}

impl Pass<'_> {
    fn add(&mut self, node: Node) {
        let needed = BTreeSet::from_iter(node.uses().filter(|it| self.pending.contains(it)));
        if self.overlaps && !needed.is_empty() && is_elementwise(&node) {
            self.pending.extend(node.values());
            return self.deferred.push(node);
        }
        if !needed.is_empty() {
            self.finish(needed);
        }
        let pattern = match node.action {
            Action::Wait => {
                self.pending.extend(node.values());
                return self.waits.push(node);
            }
            // The size of a routed tensor's rows depends on the data.
            Action::Move { .. } if !node.once && node.results[0].spec.ty.routed.is_none() => {
                Pattern::of(&self.specs[node.operands[0].index], &node.results[0].spec)
            }
            _ => None,
        };
        let Some(pattern) = pattern.filter(|it| self.overlaps || it.kind != Kind::AllGather) else {
            return self.nodes.push(node);
        };
        self.pending.extend(node.values());
        let bytes = self.specs[node.operands[0].index].largest_piece_bytes();
        // Not all of a layer's parameters are gathered for its backward pass.
        let full = FULL_BYTES.max(2 * self.layer_elements * pattern.dtype.size());
        if pattern.kind == Kind::AllGather || bytes > SMALL_BYTES && self.layer_elements == 0 {
            return self.start(Bucket { pattern, moves: vec![node], bytes });
        }
        let fits =
            |it: &Bucket| it.pattern == pattern && it.moves[0].is_allowed() == node.is_allowed();
        let index = self.filling.iter().position(fits).unwrap_or_else(|| {
            self.filling.push(Bucket { pattern, moves: Vec::new(), bytes: 0 });
            self.filling.len() - 1
        });
        self.filling[index].moves.push(node);
        self.filling[index].bytes += bytes;
        if self.filling[index].bytes >= full {
            let full = self.filling.remove(index);
            self.start(full);
        }
    }

    /// The gradients of the layer before last have had time to leave, and so can be freed. Those of
    /// the last layer now start.
    fn enter_layer(&mut self, elements: usize) {
        let is_scattered = |wait: &&Node| {
            let start = self.nodes.iter().rfind(|it| it.values().next() == Some(wait.operands[0]));
            let pattern = start
                .and_then(|it| Pattern::of(&self.specs[it.operands[0].index], &it.results[0].spec));
            pattern.is_some_and(|it| it.kind == Kind::ReduceScatter)
        };
        self.finish(self.waits.iter().filter(is_scattered).flat_map(Node::values).collect());
        let is_due =
            |it: &mut Bucket| it.pattern.kind == Kind::ReduceScatter || it.bytes >= FULL_BYTES;
        Vec::from_iter(self.filling.extract_if(.., is_due))
            .into_iter()
            .for_each(|it| self.start(it));
        self.layer_elements = elements;
    }

    fn start(&mut self, Bucket { moves, bytes, .. }: Bucket) {
        let [start, wait] = start_and_wait(&moves, self.specs);
        let can_pass = |it: &&Node| {
            matches!(it.action, Action::Kernel { .. })
                && it.is_in_pass_of(&start)
                && !it.values().chain(it.uses()).any(|value| start.operands.contains(&value))
        };
        let most = if self.overlaps && bytes > SMALL_BYTES { MOST_PASSED } else { 0 };
        let passed = self.nodes.iter().rev().take(most).take_while(can_pass).count();
        self.nodes.insert(self.nodes.len() - passed, start);
        self.waits.push(wait);
    }

    /// Completes what gives these values.
    fn finish(&mut self, mut needed: BTreeSet<Value>) {
        for node in self.deferred.iter().rev() {
            if node.values().any(|it| needed.contains(&it)) {
                needed.extend(&node.operands);
            }
        }
        let gives = |node: &Node| node.values().any(|it| needed.contains(&it));
        for bucket in Vec::from_iter(self.filling.extract_if(.., |it| it.moves.iter().any(gives))) {
            self.start(bucket);
        }
        for wait in Vec::from_iter(self.waits.extract_if(.., |wait| gives(wait))) {
            wait.values().for_each(|it| _ = self.pending.remove(&it));
            match self
                .nodes
                .last_mut()
                .filter(|last| last.values().next() == Some(wait.operands[0]))
            {
                // With nothing to join or to overlap with, it is the move that it was.
                Some(start) if wait.results.len() == 1 => {
                    (start.action, start.results) =
                        (Action::Move { transient: false }, wait.results);
                    continue;
                }
                Some(Node { action: Action::Start { overlaps, .. }, .. }) => *overlaps = false,
                _ => {}
            }
            self.nodes.push(wait);
        }
        let is_ready = |node: &mut Node| {
            !node.operands.iter().any(|it| self.pending.contains(it))
                && node.values().all(|it| self.pending.remove(&it))
        };
        self.nodes.extend(self.deferred.extract_if(.., is_ready));
    }
}

fn is_elementwise(node: &Node) -> bool {
    let Action::Kernel { op, .. } = &node.action else { return false };
    let is_chain = (&**op as &dyn Any).is::<Chain>();
    !node.once && (is_chain || op.is_pointwise_within(node.results[0].spec.ty.dtype))
}
