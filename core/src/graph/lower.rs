//! From a captured graph to one that is ready to run.

use std::collections::BTreeSet;

use super::execute::Program;
use super::prefetch::Layers;
use super::simplify::{Merging, simplify};
use super::{Block, Node, Value, fuse, hoist, inline, overlap, prune, schedule};
use crate::World;
use crate::progress::Working;

impl Program {
    /// `paths` are those of the inputs, and tell which parameters form a layer.
    pub fn lower(mut block: Block, world: &World, paths: &[String]) -> Program {
        let _working = Working::start();
        simplify(&mut block, Merging::Repeats);
        prune::prune(&mut block);
        block.for_each_block(&mut hoist::hoist);
        // What has left a loop may repeat what was outside it.
        let mut specs = simplify(&mut block, Merging::Repeats);
        prune::prune(&mut block);
        fuse::fuse(&mut block, &specs);
        block.for_each_block(&mut schedule::schedule);
        hoist::remember(&mut block);
        let overlaps = world.size() > 1 && world.communicator().overlaps();
        if overlaps {
            block.for_each_block(&mut inline::inline);
        }
        let layers = overlaps.then(|| Layers::new(&block, paths));
        block.for_each_block(&mut |block| {
            let prefetched = layers.as_ref().map(|it| it.prefetch(block, &mut specs));
            overlap::overlap(block, &mut specs, prefetched);
        });
        if world.device().acts_as_host() {
            fuse::sum_while_cached(&mut block);
        } else {
            fuse::cast_for_each_gather(&mut block, &mut specs);
            fuse::batch(&mut block);
        }
        // A dry run charges each send to its own stage.
        if !world.device().is_meta() {
            block.for_each_block(&mut schedule::join_sends);
        }
        block.for_each_block(&mut mark_last_uses);
        Program { block, values: specs.len(), memory: Default::default() }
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
