//! Moves each sum of squares up to the node that gives its operand, which a CPU then has in its cache.
//! The norm of the gradients would otherwise read them all from memory again.

use oarlock_kernels::Reduction;

use super::makers;
use crate::graph::{Block, Node};
use crate::ops::Reduce;

pub(in crate::graph) fn sum_while_cached(block: &mut Block) {
    let makers = makers(&block.nodes);
    let is_total = |node: &Node| {
        node.kernel_of::<Reduce>().is_some_and(|it| it.reduction == Reduction::WideSumOfSquares)
    };
    let mut nodes = Vec::<(usize, Node)>::new();
    for (position, node) in block.nodes.drain(..).enumerate() {
        let is_plain = is_total(&node) && !node.once && node.operands.len() == 1;
        nodes.push(match is_plain.then(|| makers.get(&node.operands[0])).flatten() {
            Some(&made) => (made, Node { task: nodes[made].1.task, ..node }),
            None => (position, node),
        });
    }
    nodes.sort_by_key(|(position, _)| *position);
    block.nodes = nodes.into_iter().map(|(_, node)| node).collect();
}
