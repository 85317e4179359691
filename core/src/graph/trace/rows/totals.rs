//! Totals over all rows that a micro-batch needs, such as how many tokens chose each expert.
//!
//! If no gradient flows through such a total, an earlier forward pass over the micro-batches can
//! add it up. That pass runs only the ops that lead to it, and keeps nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cut, MicroBatch, Role};
use crate::autodiff::Totals;
use crate::graph::control::micro_batches::{Partition, Rows};
use crate::graph::trace::{Directive, Trace};
use crate::graph::{Action, Node, Timetable, Value};
use crate::{Result, Tensor};

impl Trace {
    /// Gives `cut` the totals that its micro-batches need, from what `inputs` gives for each.
    #[track_caller]
    pub fn add_up_totals(
        &self,
        cut: &mut Cut,
        (partition, timetable): (Partition, Timetable),
        directives: &[Directive],
        inputs: impl Fn(Rows) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        for wanted in cut.passes.clone() {
            let terms =
                |rows| self.replay_for(&wanted, inputs(rows)?, directives, cut.micro_batch(rows));
            let totals = Totals::over(self.mesh.whole(), partition, Some(timetable), terms)?;
            for (value, total) in wanted.into_iter().zip(totals) {
                cut.totals.insert(value, total.into_dtype(self.type_of(value).dtype)?);
            }
        }
        Ok(())
    }

    /// For each node, how many of the passes ahead run it.
    pub(in crate::graph::trace) fn passes_of_nodes(&self, micro_batch: &MicroBatch) -> Vec<usize> {
        let mut counts = vec![0; self.block.nodes.len()];
        let positions = micro_batch.cut.passes.iter().flat_map(|wanted| self.leading_to(wanted));
        positions.for_each(|position| counts[position] += 1);
        counts
    }

    /// The values outside all loops and branches through which no gradient flows.
    pub(super) fn without_gradient(&self) -> BTreeSet<Value> {
        let parameters = self.block.params.iter().zip(&self.trained);
        let mut varied: BTreeSet<_> = parameters.filter(|it| *it.1).map(|it| it.0.value).collect();
        let mut free = BTreeSet::new();
        for node in &self.block.nodes {
            let varies = !matches!(node.action, Action::Detach)
                && node.uses().any(|it| varied.contains(&it));
            for result in &node.results {
                let (value, ty) = (result.value, &result.spec.ty);
                let flows = varies && ty.dtype.is_float() && varied.insert(value);
                let is_plain = !ty.is_array() && ty.shape.is_known();
                if is_plain && !(flows && self.differentiated.contains(&value)) {
                    free.insert(value);
                }
            }
        }
        free
    }
}

impl Cut {
    /// How many times the micro-batches must be gone through for totals, before the step itself.
    pub fn passes_ahead(&self) -> usize {
        self.passes.len()
    }

    /// Whether a use of this value in that role needs the sum of all its terms.
    pub(super) fn takes_total(&self, value: Value, wanted: Role) -> bool {
        self.role(value) == Role::Sum && wanted != Role::Sum
    }
}

/// The totals that each pass adds up. One whose terms need another total comes in a later pass.
pub(super) fn passes(nodes: &[Node], taken_by: impl Fn(&Node) -> Vec<Value>) -> Vec<Vec<Value>> {
    // For each value, how many passes must come before a term of it can be computed.
    let (mut after, mut passes) = (BTreeMap::<Value, usize>::new(), Vec::<BTreeSet<Value>>::new());
    for node in nodes {
        let of = |value: Value| after.get(&value).copied().unwrap_or(0);
        let mut own = node.uses().map(of).max().unwrap_or(0);
        for total in taken_by(node) {
            passes.resize_with(passes.len().max(of(total) + 1), BTreeSet::new);
            passes[of(total)].insert(total);
            own = own.max(of(total) + 1);
        }
        after.extend(node.values().map(|value| (value, own)));
    }
    passes.into_iter().map(Vec::from_iter).collect()
}
