//! Sums small partial values in one collective, and waits for a sum only when it is needed.

use std::sync::Arc;

use super::{Action, Block, Node, Typed, Value};
use crate::spmd::bucket::Summation;
use crate::spmd::layout::Spec;
use crate::spmd::subject::Subject;

/// A larger value is worth a collective of its own, which needs no copy.
const SMALL_BYTES: usize = 256 << 10;
/// A bucket leaves once it has so much.
const FULL_BYTES: usize = 1 << 20;

struct Bucket {
    summation: Summation,
    moves: Vec<Node>,
    bytes: usize,
}

/// Works on the nodes of `block` itself. `specs` has those of all values, and gets the new ones.
pub(super) fn bucket(block: &mut Block, specs: &mut Vec<Arc<Spec>>) {
    let nodes = std::mem::take(&mut block.nodes);
    let mut pass = Pass { nodes: &mut block.nodes, specs, filling: Vec::new(), waits: Vec::new() };
    for node in nodes {
        if !(pass.filling.is_empty() && pass.waits.is_empty()) {
            let used = Vec::from_iter(node.uses());
            pass.finish(|value| used.contains(&value));
        }
        pass.add(node);
    }
    pass.finish(|_| true);
}

struct Pass<'a> {
    nodes: &'a mut Vec<Node>,
    specs: &'a mut Vec<Arc<Spec>>,
    filling: Vec<Bucket>,
    /// Those of the sums that have started.
    waits: Vec<Node>,
}

impl Pass<'_> {
    fn add(&mut self, node: Node) {
        if node.once || !matches!(node.action, Action::Move { .. }) {
            return self.nodes.push(node);
        }
        let from = &self.specs[node.operands[0].index];
        let Some(summation) = Summation::of(from, &node.results[0].spec) else {
            return self.nodes.push(node);
        };
        let bytes = from.largest_piece_bytes();
        if bytes > SMALL_BYTES {
            return self.start(vec![node]);
        }
        let fits = |it: &Bucket| {
            it.summation == summation && it.moves[0].is_allowed() == node.is_allowed()
        };
        let index = self.filling.iter().position(fits).unwrap_or_else(|| {
            self.filling.push(Bucket { summation, moves: Vec::new(), bytes: 0 });
            self.filling.len() - 1
        });
        self.filling[index].moves.push(node);
        self.filling[index].bytes += bytes;
        if self.filling[index].bytes >= FULL_BYTES {
            let full = self.filling.remove(index);
            self.start(full.moves);
        }
    }

    fn start(&mut self, moves: Vec<Node>) {
        let results = Vec::from_iter(moves.iter().map(|node| node.results[0].clone()));
        let mut pending = |result: &Typed| {
            self.specs.push(result.spec.clone());
            Typed { value: Value { frame: 0, index: self.specs.len() - 1 }, ..result.clone() }
        };
        let pending = Vec::from_iter(results.iter().map(&mut pending));
        let operands = moves.iter().map(|node| node.operands[0]).collect();
        self.waits.push(moves[0].beside(
            Action::Wait,
            pending.iter().map(|it| it.value).collect(),
            results,
        ));
        let calls = moves.iter().filter_map(|node| node.call);
        let lines = calls.fold(Subject::default(), |lines, call| lines.and_line(call.site));
        self.nodes.push(moves[0].beside(Action::Sum { overlaps: true, lines }, operands, pending));
    }

    /// Completes the sums of which a result is needed.
    fn finish(&mut self, is_needed: impl Fn(Value) -> bool) {
        let needed =
            |bucket: &mut Bucket| bucket.moves.iter().flat_map(Node::values).any(&is_needed);
        for bucket in Vec::from_iter(self.filling.extract_if(.., needed)) {
            self.start(bucket.moves);
        }
        for wait in Vec::from_iter(self.waits.extract_if(.., |wait| wait.values().any(&is_needed)))
        {
            match self
                .nodes
                .last_mut()
                .filter(|last| last.values().next() == Some(wait.operands[0]))
            {
                // With nothing to join or to overlap with, it is the move that it was.
                Some(sum) if wait.results.len() == 1 => {
                    (sum.action, sum.results) = (Action::Move { transient: false }, wait.results);
                    continue;
                }
                Some(Node { action: Action::Sum { overlaps, .. }, .. }) => *overlaps = false,
                _ => {}
            }
            self.nodes.push(wait);
        }
    }
}
