//! Joins neighbouring kernels into one, which keeps their intermediate values out of memory.
//!
//! The ops that these passes make are never captured, so they have no gradients, and their operands
//! lie where they must.

mod batches;
mod chains;
mod formula;
mod products;
mod residuals;
mod totals;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use batches::{batch, cast_for_each_gather};
use oarlock_kernels::Binary;
pub(super) use totals::sum_while_cached;

use super::{Action, Block, Node, Value, prune};
use crate::ops::Op;
use crate::spmd::layout::Spec;
use crate::{DType, Placement};

/// The most nodes that a kernel is moved past, so that no buffer lives much longer for it.
const REACH: usize = 16;

/// Works on one block, given the spec of each value of the graph and how often it is used.
type Pass = fn(&mut Block, &[Arc<Spec>], &[usize]);

/// A sum goes to the kernel that saves most by it: a product, a norm, or else a chain.
pub(super) fn fuse(graph: &mut Block, specs: &[Arc<Spec>]) {
    for pass in [products::add_in_place as Pass, residuals::add_within_norms] {
        let uses = graph.count_uses(specs.len());
        graph.for_each_block(&mut |block| pass(block, specs, &uses));
        prune(graph);
    }
    chains::join(graph, specs);
    prune(graph);
}

impl Node {
    /// Its op, if all its sizes are known.
    fn kernel(&self) -> Option<&dyn Op> {
        let Action::Kernel { op, sized: true, .. } = &self.action else { return None };
        Some(&**op)
    }

    fn kernel_of<T: Any>(&self) -> Option<&T> {
        (self.kernel()? as &dyn Any).downcast_ref()
    }

    /// Its two operands, if it adds floats that have its own type and layout.
    fn summands(&self, specs: &[Arc<Spec>]) -> Option<[Value; 2]> {
        let result = &self.results.first()?.spec;
        let is_plain = self.kernel_of() == Some(&Binary::Add)
            && result.ty.dtype.is_float()
            && !is_checked_for_overflow(result)
            && self.operands.iter().all(|it| specs[it.index] == *result);
        is_plain.then(|| [self.operands[0], self.operands[1]])
    }
}

fn kernel(op: impl Op, symbols: usize) -> Action {
    Action::Kernel { op: Arc::new(op), symbols, sized: true }
}

fn is_partial(spec: &Spec) -> bool {
    spec.layout.placements.contains(&Placement::Partial)
}

/// Whether even a sum that gives this must check its terms.
fn is_checked_for_overflow(spec: &Spec) -> bool {
    is_partial(spec) && spec.ty.dtype == DType::F16
}

/// The position of the node that gives each value.
fn makers(nodes: &[Node]) -> BTreeMap<Value, usize> {
    let made =
        nodes.iter().enumerate().flat_map(|(at, node)| node.values().map(move |it| (it, at)));
    made.collect()
}
