//! Runs a trace on placed tensors, as a plan directs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Directive, MicroBatch, Trace};
use crate::error::ensure;
use crate::graph::execute::{Executor, Placer};
use crate::graph::{Action, Block, Node, Typed, Value, recompute};
use crate::ops::Op;
use crate::ops::apply::{apply_on, latest_mesh};
use crate::spmd::layout::Spec;
use crate::tensor::array;
use crate::tensor::symbolic::SymInt;
use crate::{Placement, Result, Tensor};

impl Trace {
    /// Gives a micro-batch's terms of the function's results. The directives only say where
    /// things lie. The segments in `recomputed` keep nothing for the gradient.
    pub fn replay(
        &self,
        mut inputs: Vec<Tensor>,
        directives: &[Directive],
        recomputed: &[usize],
        micro_batch: MicroBatch,
    ) -> Result<Vec<Tensor>> {
        let count = self.segments.len();
        for segment in recomputed {
            ensure!(
                *segment < count,
                "plan: it recomputes segment {segment}, but the loss has {count}"
            );
        }
        for (parameter, _) in inputs.iter_mut().zip(&self.trained).filter(|(_, is)| !**is) {
            parameter.origin = None;
        }
        inputs.extend(self.borrowed.iter().cloned());
        let placer = Directed { trace: self, directives: self.directed(directives)?, micro_batch };
        let mut executor = Executor::new(self.mesh.world(), self.specs.len(), Some(&placer));
        executor.store(&self.block.params, inputs);
        for (index, range) in self.segments.iter().enumerate() {
            let nodes = &self.block.nodes[range.clone()];
            if !recomputed.contains(&index) {
                executor.nodes(nodes, None)?;
                continue;
            }
            let mut passed_on = Vec::from_iter(nodes.iter().flat_map(|it| &it.results).cloned());
            let results = recompute(&SymInt::Known(0).tensor(&self.mesh), |_| {
                executor.nodes(nodes, None)?;
                passed_on.retain(|it| executor.has(it.value));
                Ok(executor.load(&Vec::from_iter(passed_on.iter().map(|it| it.value))))
            })?;
            executor.store(&passed_on, results);
        }
        placer.micro_batch.results(&self.block.results, executor.load(&self.block.results))
    }

    /// A micro-batch's terms of some values, from only the nodes that lead to them, with no gradient.
    pub(super) fn replay_for(
        &self,
        wanted: &[Value],
        inputs: Vec<Tensor>,
        directives: &[Directive],
        micro_batch: MicroBatch,
    ) -> Result<Vec<Tensor>> {
        let placer = Directed { trace: self, directives: self.directed(directives)?, micro_batch };
        let mut executor = Executor::new(self.mesh.world(), self.specs.len(), Some(&placer));
        let inputs = inputs.iter().chain(&self.borrowed).map(Tensor::detach);
        executor.store(&self.block.params, inputs.collect());
        let mut terms = BTreeMap::new();
        for node in self.leading_to(wanted).into_iter().map(|it| &self.block.nodes[it]) {
            executor.nodes(std::slice::from_ref(node), None)?;
            let own = Vec::from_iter(node.values().filter(|value| wanted.contains(value)));
            terms.extend(own.iter().copied().zip(executor.load(&own)));
        }
        Ok(wanted.iter().filter_map(|value| terms.remove(value)).collect())
    }

    /// The positions of the nodes that some values need, in order.
    pub(super) fn leading_to(&self, wanted: &[Value]) -> Vec<usize> {
        let (mut needed, mut positions) = (BTreeSet::from_iter(wanted.iter().copied()), Vec::new());
        for (position, node) in self.block.nodes.iter().enumerate().rev() {
            if node.values().any(|value| needed.contains(&value)) {
                needed.extend(node.uses());
                positions.push(position);
            }
        }
        positions.reverse();
        positions
    }
}

struct Directed<'a> {
    trace: &'a Trace,
    /// By the first result of their nodes.
    directives: BTreeMap<Value, &'a Directive>,
    micro_batch: MicroBatch<'a>,
}

impl Directed<'_> {
    /// Those of a node's operands and of its results. They are empty if it chooses its own.
    fn placements(&self, node: &Node) -> [&[Vec<Placement>]; 2] {
        let directive = node.values().next().and_then(|first| self.directives.get(&first));
        directive.map_or([&[], &[]], |it| [&it.operands, &it.results])
    }
}

impl Placer for Directed<'_> {
    fn operands(&self, node: &Node, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let operands = self.micro_batch.operands(node, operands)?;
        match node.action {
            Action::Loop { .. } => placed(operands, self.placements(node)[1]),
            _ => Ok(operands),
        }
    }

    fn apply(&self, node: &Node, op: Arc<dyn Op>, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [before, after] = self.placements(node);
        let mesh = latest_mesh(&operands).unwrap_or(&node.results[0].spec.layout.mesh).clone();
        let operands = operands.into_iter().map(|it| it.sent_to(&mesh)).collect::<Result<_>>()?;
        let (operands, apply) = (placed(operands, before)?, |op, all| apply_on(&mesh, op, all));
        let whole_types = self.trace.operand_types(node);
        placed(self.micro_batch.apply(node, &op, &whole_types, operands, apply)?, after)
    }

    fn results(&self, node: &Node, block: &Block, results: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let results = self.micro_batch.results_of_block(node, &block.results, results)?;
        placed(results, self.placements(node)[1])
    }

    fn empty_array(&self, Typed { value, spec }: &Typed) -> Tensor {
        let ty = self.micro_batch.type_of(*value, &spec.ty);
        array::empty(Spec { ty, layout: spec.layout.clone() })
    }
}

/// Moves the first tensors. A parameter is left to the op if that brings it there anyway.
fn placed(tensors: Vec<Tensor>, placements: &[Vec<Placement>]) -> Result<Vec<Tensor>> {
    let place = |(index, tensor): (usize, Tensor)| match placements.get(index) {
        Some(to) if tensor.compute.as_deref() != Some(to) && !tensor.spec.ty.is_array() => {
            tensor.mesh().place(to).check(&tensor.spec.ty)?;
            Tensor { compute: None, ..tensor }.moved(to)
        }
        _ => Ok(tensor),
    };
    tensors.into_iter().enumerate().map(place).collect()
}
