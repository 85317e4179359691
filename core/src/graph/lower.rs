//! From a captured graph to one that is ready to run.

use std::collections::BTreeSet;

use super::execute::Program;
use super::simplify::{Merging, simplify};
use super::{Block, Node, Value, bucket, fuse, hoist, prune, schedule};
use crate::progress::Working;

impl Program {
    pub fn lower(mut block: Block) -> Program {
        let _working = Working::start();
        simplify(&mut block, Merging::Repeats);
        prune::prune(&mut block);
        block.for_each_block(&mut hoist::hoist);
        // What has left a loop may repeat what was outside it.
        let mut specs = simplify(&mut block, Merging::Repeats);
        prune::prune(&mut block);
        fuse::fuse(&mut block, &specs);
        prune::prune(&mut block);
        schedule::schedule(&mut block);
        hoist::remember(&mut block);
        block.for_each_block(&mut |block| bucket::bucket(block, &mut specs));
        // A dry run charges each send to its own stage.
        if !specs.first().is_some_and(|spec| spec.layout.mesh.world().device().is_meta()) {
            schedule::join_sends(&mut block);
        }
        block.for_each_block(&mut mark_last_uses);
        Program { block, values: specs.len() }
    }
}

/// A value that a node is the last to use is its to overwrite.
pub(super) fn mark_last_uses(block: &mut Block) {
    let results = block.nodes.iter().filter(|node| !node.once).flat_map(Node::values);
    let own: BTreeSet<Value> = block.params.iter().map(|it| it.value).chain(results).collect();
    let mut needed: BTreeSet<Value> = block.results.iter().copied().collect();
    block.releases = needed.intersection(&own).copied().collect();
    for node in block.nodes.iter_mut().rev() {
        let mut is_last = |value: &Value| own.contains(value) && needed.insert(*value);
        let releases = Vec::from_iter(node.values().chain(node.borrowed()).filter(&mut is_last));
        node.releases.extend(releases);
        node.consumes = node.operands.iter().copied().filter(is_last).collect();
    }
    let unused = block.params.iter().map(|param| param.value).filter(|it| !needed.contains(it));
    match block.nodes.first_mut() {
        Some(first) => first.consumes.extend(unused),
        None => block.releases.extend(unused),
    }
}
