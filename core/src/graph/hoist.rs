//! Runs once what does not depend on the iteration: before its loop if it cannot fail, or else in
//! the first iteration that reaches it.

use std::collections::BTreeSet;

use super::simplify::is_worth_recomputing;
use super::{Action, Block, Node, Value};

/// Works on the loops that stand in `block` itself.
pub(super) fn hoist(block: &mut Block) {
    for mut node in std::mem::take(&mut block.nodes) {
        if let Action::Loop { .. } = node.action {
            for inner in node.blocks_mut() {
                extract(inner, &mut BTreeSet::new(), false, &mut block.nodes);
            }
        }
        if let Action::MicroBatches { bodies, .. } = &mut node.action {
            bodies.iter_mut().for_each(|body| extract_shared(body, &mut block.nodes));
        }
        block.nodes.push(node);
    }
}

/// Takes out what all micro-batches compute alike, such as a weight that is sent to another stage.
fn extract_shared(body: &mut Block, before: &mut Vec<Node>) {
    let mut varying = BTreeSet::from_iter(body.params.iter().map(|param| param.value));
    let is_shared = |node: &mut Node| {
        let may_leave = match &node.action {
            Action::Move { transient } => !transient,
            Action::Constant(_) | Action::Send => true,
            Action::Kernel { .. } => !is_worth_recomputing(node),
            Action::Intrinsic(intrinsic) => !intrinsic.has_effect(),
            _ => false,
        };
        let stays = !may_leave || node.operands.iter().any(|operand| varying.contains(operand));
        varying.extend(node.values().filter(|_| stays));
        !stays
    };
    before.extend(body.nodes.extract_if(.., is_shared).map(|node| Node { task: None, ..node }));
}

/// Marks what could not leave its loop, for the outermost loop in which it stays the same.
pub(super) fn remember(block: &mut Block) {
    for node in &mut block.nodes {
        if let Action::Loop { .. } = node.action {
            let mut kept = Vec::new();
            node.blocks_mut().for_each(|inner| mark(inner, &mut BTreeSet::new(), &mut kept));
            node.releases.extend(kept);
        }
        node.blocks_mut().for_each(remember);
    }
}

fn mark(block: &mut Block, varying: &mut BTreeSet<Value>, kept: &mut Vec<Value>) {
    varying.extend(block.params.iter().map(|param| param.value));
    for node in block.nodes.iter_mut().filter(|node| !node.once) {
        // These are there to let go of memory.
        let is_brief = matches!(node.action, Action::Move { transient: true } | Action::Call(_));
        node.once = !is_brief && !node.has_effect() && !node.uses().any(|it| varying.contains(&it));
        if node.once {
            kept.extend(node.values());
            continue;
        }
        if !is_brief {
            node.blocks_mut().for_each(|inner| mark(inner, varying, kept));
        }
        varying.extend(node.values());
    }
}

/// `varying` has the values that stay in the loop. Of a block that may not run, only moves leave.
fn extract(block: &mut Block, varying: &mut BTreeSet<Value>, is_arm: bool, before: &mut Vec<Node>) {
    varying.extend(block.params.iter().map(|param| param.value));
    for mut node in std::mem::take(&mut block.nodes) {
        // The loop may have no iterations, so nothing that can fail may leave it.
        let is_safe = match &node.action {
            Action::Move { transient } => !transient,
            Action::Constant(_) => true,
            Action::Kernel { op, symbols, sized } => {
                !is_arm && *sized && *symbols == 0 && !op.may_fault()
            }
            _ => false,
        };
        if is_safe && !node.operands.iter().any(|operand| varying.contains(operand)) {
            before.push(node);
            continue;
        }
        if let Action::Branch(arms) = &mut node.action {
            arms.iter_mut().for_each(|arm| extract(arm, varying, true, before));
        }
        varying.extend(node.values());
        block.nodes.push(node);
    }
}
