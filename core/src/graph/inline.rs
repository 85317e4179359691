//! Puts the nodes of each recomputed block in its place. The block only kept them from being merged
//! with their twins, and a layer's parameters can be prefetched only across its edge.

use std::collections::BTreeMap;

use super::{Action, Block, Node};

/// Works on the calls that stand in `block` itself.
pub(super) fn inline(block: &mut Block) {
    let mut names = BTreeMap::new();
    for node in std::mem::take(&mut block.nodes) {
        match node.action {
            Action::Call(called) if !node.once => {
                names.extend(called.params.iter().map(|it| it.value).zip(node.operands));
                names.extend(node.results.iter().map(|it| it.value).zip(called.results));
                block
                    .nodes
                    .extend(called.nodes.into_iter().map(|it| Node { task: node.task, ..it }));
            }
            _ => block.nodes.push(node),
        }
    }
    block.rename(&names);
}
