//! The tape of a captured loop body starts at the variables. A gradient that is taken within the
//! body sees nothing of how earlier iterations made them, which matters only if they depend on
//! what it is taken for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::tape::{Edge, Node, ancestors};
use crate::Tensor;

/// A gradient that the program has asked for.
#[derive(Clone)]
pub(crate) struct Question {
    of: Vec<Edge>,
    /// The ids of the nodes that it was taken for.
    targets: BTreeSet<u64>,
}

/// The variables of a loop: before it, as its body takes them, and as the body gives them anew.
pub(crate) struct Carried<'a> {
    pub firsts: &'a [Tensor],
    pub params: &'a [Tensor],
    pub nexts: &'a [Tensor],
}

impl Question {
    pub(super) fn new(y: &Tensor, xs: &[&Tensor]) -> Question {
        let targets = xs.iter().filter_map(|x| Some(x.origin.as_ref()?.node.id)).collect();
        Question { of: y.origin.iter().cloned().collect(), targets }
    }

    /// The same question of all that went into the `params` that it reached in a frame. The error
    /// is the index of a variable that depends on a target.
    pub fn traced_back(
        &self,
        frame: u64,
        params: &[Tensor],
        carried: &Carried,
    ) -> Result<Question, usize> {
        let targets = BTreeSet::from_iter(self.targets.range(..frame).copied());
        let mut earlier = Question { of: Vec::new(), targets };
        let Some(&floor) = earlier.targets.first() else { return Ok(earlier) };
        let mut seen = BTreeSet::new();
        for used in among(params, &ancestors(&self.of, frame)) {
            let mut open = vec![used];
            while let Some(variable) = open.pop() {
                if !seen.insert(variable) {
                    continue;
                }
                let values = [&carried.firsts[variable], &carried.nexts[variable]];
                let origins = values.into_iter().filter_map(|value| value.origin.as_ref());
                let nodes = ancestors(origins.clone(), floor);
                if earlier.targets.iter().any(|target| nodes.contains_key(target)) {
                    return Err(used);
                }
                open.extend(among(carried.params, &nodes));
                earlier.of.extend(origins.cloned());
            }
        }
        Ok(earlier)
    }
}

/// The indices of the tensors that come from one of `nodes`.
fn among(tensors: &[Tensor], nodes: &BTreeMap<u64, Arc<Node>>) -> Vec<usize> {
    let is_among = |edge: &Edge| nodes.contains_key(&edge.node.id);
    (0..tensors.len()).filter(|&it| tensors[it].origin.as_ref().is_some_and(is_among)).collect()
}
