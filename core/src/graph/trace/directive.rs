//! Pairs the placements that a plan lists with the nodes of a trace.

use std::collections::{BTreeMap, BTreeSet};

use super::Trace;
use crate::graph::{Action, Node, Value};
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::{Error, Placement, Result};

/// The placements that a plan gives one op, loop or branch.
#[derive(Debug, Clone, PartialEq)]
pub struct Directive {
    /// Its name.
    pub op: String,
    /// Where an op's operands go before it runs.
    pub operands: Vec<Vec<Placement>>,
    /// Where its results go after it, or where a loop keeps its variables.
    pub results: Vec<Vec<Placement>>,
}

/// A call of one of these that would change nothing adds no op. So they come and go with a
/// probability, a dtype or a size, while the loss stays the same.
const ELIDED: [&str; 4] = ["dropout", "cast", "reshape", "broadcast_to"];

impl Trace {
    /// The directive of each node that has one, by its first result.
    ///
    /// The directives are in the order of the nodes. A node that has none, because the loss has
    /// gained it, chooses its own placements. A directive that has no node is an error.
    pub(super) fn directed<'a>(
        &self,
        directives: &'a [Directive],
    ) -> Result<BTreeMap<Value, &'a Directive>> {
        let nodes = self.block.nodes.iter().flat_map(Node::nested);
        let nodes = Vec::from_iter(nodes.filter(|node| is_directed(node)));
        let (mut paired, mut next, mut first_miss) = (BTreeMap::new(), 0, None);
        let fused = fused_since(directives, &nodes);
        for (index, directive) in directives.iter().enumerate().filter(|it| !fused.contains(&it.0))
        {
            let is_elided = ELIDED.contains(&&*directive.op);
            let mut ahead = nodes[next..].iter().take(if is_elided { 1 } else { usize::MAX });
            let found = ahead.position(|node| self.suits(directive, node));
            if !is_elided && found != Some(0) {
                first_miss.get_or_insert(index);
            }
            match (found, first_miss) {
                (Some(skipped), _) => {
                    paired.extend(nodes[next + skipped].values().next().zip(Some(directive)));
                    next += skipped + 1;
                }
                // A directive that skips ahead takes the place of a later one, which then fails.
                (None, Some(miss)) if !is_elided => {
                    return Err(Error::invalid(format!(
                        "plan: its `ops` are for another loss: op {miss}, `{}`, is not the next of \
                         this one; plan again, or remove the `ops`",
                        directives[miss].op
                    )));
                }
                (None, _) => {}
            }
        }
        Ok(paired)
    }

    fn suits(&self, directive: &Directive, node: &Node) -> bool {
        let fits = |placements: &Vec<Placement>, spec: &Spec| {
            let ty = Type::new(spec.ty.dtype, spec.ty.shape.assuming(1));
            spec.ty.is_array() || self.mesh.place(placements).check(&ty).is_ok()
        };
        let Directive { op, operands, results } = directive;
        let count = node.tensor_operands().len();
        *op == name(node)
            && [0, count].contains(&operands.len())
            && results.len() <= node.results.len()
            && operands
                .iter()
                .zip(&node.operands)
                .all(|(it, value)| fits(it, &self.specs[value.index]))
            && results.iter().zip(&node.results).all(|(it, result)| fits(it, &result.spec))
    }
}

/// The positions of the directives whose ops the loss now has as one, which chooses its own placements.
fn fused_since(directives: &[Directive], nodes: &[&Node]) -> BTreeSet<usize> {
    let (names, mut fused) = (Vec::from_iter(directives.iter().map(|it| &*it.op)), BTreeSet::new());
    for node in nodes {
        if let Action::Kernel { op, .. } = &node.action
            && let parts @ [_, ..] = op.replaces()
            && !names.contains(&op.name())
            && let Some(first) = names.windows(parts.len()).rposition(|it| it == parts)
        {
            fused.extend(first..first + parts.len());
        }
    }
    fused
}

/// Whether a plan has a [`Directive`] for the node.
pub(super) fn is_directed(node: &Node) -> bool {
    match &node.action {
        Action::Kernel { .. } => !node.tensor_operands().is_empty(),
        Action::Loop { .. } | Action::Branch(_) => true,
        _ => false,
    }
}

pub(super) fn name(node: &Node) -> &'static str {
    match &node.action {
        Action::Kernel { op, .. } => op.name(),
        Action::Loop { .. } => "while",
        _ => "branch",
    }
}
