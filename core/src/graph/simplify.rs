//! Numbers a graph's values from zero, and lets a node that repeats an earlier one use its results.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Action, Block, Node, Typed, Value};
use crate::spmd::layout::Spec;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Merging {
    Nothing,
    Repeats,
    /// Only drops the moves, for a view of the graph that cannot run.
    Moves,
}

/// The backward pass computes anew what has more elements, rather than keep it from the forward pass.
const CHEAP_TO_KEEP: usize = 1 << 10;

pub(super) fn is_worth_recomputing(node: &Node) -> bool {
    matches!(node.action, Action::Kernel { .. })
        && node.call.is_some_and(|call| call.gradient)
        && node.results[0].spec.ty.shape.numel() > CHEAP_TO_KEEP
}

/// Returns the spec of each value.
pub(super) fn simplify(block: &mut Block, merging: Merging) -> Vec<Arc<Spec>> {
    let mut pass = Pass { merging, specs: Vec::new(), names: Vec::new(), known: Vec::new() };
    pass.block(block, &[]);
    pass.specs
}

/// The maps are only looked up, so their order decides nothing. There is one of each for each block
/// that is open.
struct Pass {
    merging: Merging,
    specs: Vec<Arc<Spec>>,
    names: Vec<HashMap<Value, Value>>,
    known: Vec<HashMap<NodeKey, Vec<Value>>>,
}

impl Pass {
    /// `fixed` has, for some parameters, the value that each always has.
    fn block(&mut self, block: &mut Block, fixed: &[Option<Value>]) {
        self.names.push(HashMap::new());
        self.known.push(HashMap::new());
        for (index, param) in block.params.iter_mut().enumerate() {
            self.define(param, fixed.get(index).copied().flatten());
        }
        block.nodes.retain_mut(|node| self.node(node));
        block.results.iter_mut().for_each(|result| *result = self.name(*result));
        self.names.pop();
        self.known.pop();
    }

    /// Returns whether the node stays.
    fn node(&mut self, node: &mut Node) -> bool {
        node.operands.iter_mut().for_each(|operand| *operand = self.name(*operand));
        let key = if self.merging == Merging::Repeats { NodeKey::of(node) } else { None };
        let earlier = match (&node.action, &key) {
            (Action::Move { .. }, _) if self.merging == Merging::Moves => {
                Some(node.operands.clone())
            }
            (_, Some(key)) => self.known.iter().find_map(|known| known.get(key)).cloned(),
            _ => None,
        };
        if let Some(earlier) = earlier {
            node.values().zip(earlier).for_each(|(old, new)| self.rename(old, new));
            return false;
        }
        // A variable that the body passes on unchanged is its first value throughout.
        let mut fixed = Vec::new();
        if let Action::Loop { body, .. } = &node.action {
            let variables = body.params[1..].iter().zip(&body.results).zip(&node.operands);
            let first = variables
                .map(|((param, result), &first)| (param.value == *result).then_some(first));
            fixed.extend([None].into_iter().chain(first));
        }
        node.blocks_mut().for_each(|block| self.block(block, &fixed));
        for (index, result) in node.results.iter_mut().enumerate() {
            self.define(result, fixed.get(index + 1).copied().flatten());
        }
        if let Some((key, known)) = key.zip(self.known.last_mut()) {
            known.insert(key, node.values().collect());
        }
        true
    }

    /// Gives a value its number. If it has a `twin`, its uses go to that.
    fn define(&mut self, typed: &mut Typed, twin: Option<Value>) {
        let value = Value { frame: 0, index: self.specs.len() };
        self.specs.push(typed.spec.clone());
        let old = std::mem::replace(&mut typed.value, value);
        self.rename(old, twin.unwrap_or(value));
    }

    fn rename(&mut self, old: Value, new: Value) {
        self.names.last_mut().expect("a block is open").insert(old, new);
    }

    fn name(&self, value: Value) -> Value {
        *self
            .names
            .iter()
            .rev()
            .find_map(|names| names.get(&value))
            .expect("a value precedes its uses")
    }
}

/// Equal for nodes that give the same results.
struct NodeKey {
    action: Action,
    operands: Vec<Value>,
    results: Vec<Spec>,
    /// Whether the backward pass computes it anew.
    is_recomputed: bool,
}

impl NodeKey {
    /// `None` for a node that must run each time.
    fn of(node: &Node) -> Option<NodeKey> {
        match &node.action {
            Action::Kernel { .. } | Action::Move { transient: false } | Action::Send => {}
            Action::Constant(tensor) if tensor.number().is_some() => {}
            Action::Intrinsic(intrinsic) if !intrinsic.has_effect() => {}
            _ => return None,
        }
        Some(NodeKey {
            action: node.action.clone(),
            operands: node.operands.clone(),
            results: node.results.iter().map(|it| it.spec.outline()).collect(),
            is_recomputed: is_worth_recomputing(node),
        })
    }
}

impl PartialEq for NodeKey {
    fn eq(&self, other: &NodeKey) -> bool {
        let acts_alike = match (&self.action, &other.action) {
            (Action::Constant(a), Action::Constant(b)) => a.number() == b.number(),
            (Action::Kernel { op: a, .. }, Action::Kernel { op: b, .. }) => a.dyn_eq(&**b),
            (Action::Intrinsic(a), Action::Intrinsic(b)) => a.dyn_eq(&**b),
            (a, b) => std::mem::discriminant(a) == std::mem::discriminant(b),
        };
        let [own, others] = [self, other].map(|it| (&it.operands, &it.results, it.is_recomputed));
        acts_alike && own == others
    }
}

impl Eq for NodeKey {}

impl Hash for NodeKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.operands.hash(state);
        self.results.iter().for_each(|it| it.ty.shape.hash(state));
        match &self.action {
            Action::Constant(tensor) => tensor.number().map(|it| it.to_f64().to_bits()).hash(state),
            Action::Kernel { op, .. } => op.key().hash(state),
            _ => {}
        }
    }
}
