//! Drops the nodes, loop variables and results of blocks that nothing needs.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Action, Block, Node, Value};

/// No two values of the graph may have one name.
pub(crate) fn prune(block: &mut Block) {
    let mut live = BTreeSet::from_iter(block.results.iter().copied());
    mark(block, &mut live);
    sweep(block, &live);
}

fn is_needed(node: &Node, live: &BTreeSet<Value>) -> bool {
    node.values().any(|value| live.contains(&value)) || node.has_effect()
}

fn mark(block: &Block, live: &mut BTreeSet<Value>) {
    for node in block.nodes.iter().rev() {
        if !is_needed(node, live) {
            continue;
        }
        let mark_results = |block: &Block, live: &mut BTreeSet<Value>| {
            for (result, &given) in node.values().zip(&block.results) {
                if live.contains(&result) {
                    live.insert(given);
                }
            }
            mark(block, live);
        };
        if let Action::MicroBatches { bodies, runs, .. } = &node.action {
            mark_micro_batches(node, bodies, runs, live);
            continue;
        }
        let Action::Loop { test, body } = &node.action else {
            node.blocks().for_each(|block| mark_results(block, live));
            live.extend(&node.operands);
            continue;
        };
        live.extend(&test.results);
        mark(test, live);
        // A variable is needed after the loop, by the test, or by what else the body must give.
        let variables =
            || node.values().zip(&test.params[1..]).zip(&body.params[1..]).zip(&node.operands);
        loop {
            let before = live.len();
            mark_results(body, live);
            for (((last, tested), param), &first) in variables() {
                if [last, tested.value, param.value].iter().any(|value| live.contains(value)) {
                    live.extend([last, first]);
                }
            }
            if live.len() == before {
                break;
            }
        }
    }
}

/// What a body gives is needed if the next takes it. A body that repeats takes it too.
fn mark_micro_batches(
    node: &Node,
    bodies: &[Block],
    runs: &[Range<usize>],
    live: &mut BTreeSet<Value>,
) {
    let carried = |body: &Block| Vec::from_iter(body.params[1..].iter().map(|it| it.value));
    loop {
        let (before, mut taken) = (live.len(), Vec::from_iter(node.values()));
        for (body, run) in bodies.iter().zip(runs).rev() {
            let own = carried(body);
            for (index, &given) in body.results.iter().enumerate() {
                let takers = || {
                    [taken[index]]
                        .into_iter()
                        .chain(own.get(index).copied().filter(|_| run.len() > 1))
                };
                if takers().any(|it| live.contains(&it)) {
                    live.extend(takers().chain([given]));
                }
            }
            mark(body, live);
            taken = own;
        }
        if live.len() == before {
            return;
        }
    }
}

fn sweep(block: &mut Block, live: &BTreeSet<Value>) {
    block.nodes.retain(|node| is_needed(node, live));
    for node in &mut block.nodes {
        let mut kept = Vec::from_iter(node.values().map(|value| live.contains(&value)));
        match &mut node.action {
            Action::Loop { test, body } => {
                kept.last_mut().into_iter().for_each(|trips| *trips = true);
                let params = [&[true], &kept[..]].concat();
                keep(&mut test.params, &params);
                keep(&mut body.params, &params);
                keep(&mut body.results, &kept);
                keep(&mut node.operands, &kept);
            }
            Action::Branch(arms) => arms.iter_mut().for_each(|arm| keep(&mut arm.results, &kept)),
            Action::Call(block) => keep(&mut block.results, &kept),
            Action::MicroBatches { bodies, .. } => {
                let mut taken = kept.clone();
                for body in bodies.iter_mut().rev() {
                    keep(&mut body.results, &taken);
                    taken = body.params[1..].iter().map(|it| live.contains(&it.value)).collect();
                    keep(&mut body.params, &[&[true], &taken[..]].concat());
                }
            }
            _ => continue,
        }
        keep(&mut node.results, &kept);
        node.blocks_mut().for_each(|block| sweep(block, live));
    }
}

fn keep<T>(items: &mut Vec<T>, kept: &[bool]) {
    let mut kept = kept.iter();
    items.retain(|_| kept.next() == Some(&true));
}
