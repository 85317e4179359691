//! A trace as a flat list of ops, and of the tensors that pass between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::directive::{is_directed, name};
use super::{MicroBatch, Trace, is_detach};
use crate::autodiff::Saves;
use crate::graph::{ASSUMED_TRIPS, Action, Block, Node, Typed, Value};
use crate::ops::Op;
use crate::tensor::shape::Type;
use crate::{DType, Shape};

/// The inputs are the first data, in order.
#[derive(Default)]
pub struct Flow {
    /// The tensors.
    pub data: Vec<Datum>,
    /// One for each directive of a plan.
    pub operations: Vec<Operation>,
    /// Pairs of data of which the second takes its elements from the first, with no op between:
    /// into and around a loop, out of a branch, through an array.
    pub handovers: Vec<[usize; 2]>,
    /// How many segments there are.
    pub segments: usize,
}

/// A tensor, or the items of an array.
#[derive(Clone)]
pub struct Datum {
    /// Its dtype.
    pub dtype: DType,
    /// With a guess for each size that is unknown.
    pub shape: Shape,
    /// Whether it depends on no input, so that every rank can have it for free.
    pub is_constant: bool,
    /// Whether it gets a gradient.
    pub is_tracked: bool,
    /// How often it is made in one call.
    pub repeats: usize,
    /// That of its op, or for an input that of its first use.
    pub segment: usize,
}

/// An op, a loop or a branch.
pub struct Operation {
    /// As in its directive.
    pub name: &'static str,
    /// Empty but for an op.
    pub operands: Vec<usize>,
    /// For a loop, its variables.
    pub results: Vec<usize>,
    /// Which operands, and then results, its gradient keeps.
    pub saves: Vec<bool>,
    /// Equal for ops that cost the same.
    pub signature: String,
    pub(super) kernel: Option<Kernel>,
}

/// An op, with the types of its operands and of its results.
type Kernel = (Arc<dyn Op>, Vec<Type>, Vec<Type>);

impl Trace {
    /// Lists its ops, also those within loops and branches, on the whole batch or on a part.
    pub fn flow(&self, micro_batch: Option<MicroBatch>) -> Flow {
        let mut lister = Lister {
            trace: self,
            micro_batch,
            flow: Flow { segments: self.segments.len(), ..Flow::default() },
            indices: BTreeMap::new(),
            segment: usize::MAX,
            repeats: 1,
        };
        for (index, input) in self.block.params.iter().enumerate() {
            lister.define(input, false, index < self.parameters);
        }
        for (segment, range) in self.segments.iter().enumerate() {
            lister.segment = segment;
            self.block.nodes[range.clone()].iter().for_each(|node| lister.node(node));
        }
        let unused = lister.flow.data.iter_mut().filter(|datum| datum.segment == usize::MAX);
        unused.for_each(|datum| datum.segment = 0);
        lister.flow
    }
}

struct Lister<'a> {
    trace: &'a Trace,
    micro_batch: Option<MicroBatch<'a>>,
    flow: Flow,
    indices: BTreeMap<Value, usize>,
    segment: usize,
    repeats: usize,
}

impl Lister<'_> {
    fn define(&mut self, typed: &Typed, is_constant: bool, is_tracked: bool) -> usize {
        let own = self.micro_batch.as_ref().map(|it| it.type_of(typed.value, &typed.spec.ty));
        let Type { dtype, shape, .. } = own.as_ref().unwrap_or(&typed.spec.ty);
        let datum = Datum {
            dtype: *dtype,
            shape: shape.typical(),
            is_constant,
            is_tracked: is_tracked && dtype.is_float(),
            repeats: self.repeats,
            segment: self.segment,
        };
        self.flow.data.push(datum);
        self.indices.insert(typed.value, self.flow.data.len() - 1);
        self.flow.data.len() - 1
    }

    /// `None` for a value from outside the trace.
    fn used(&mut self, value: Value) -> Option<usize> {
        let index = *self.indices.get(&value)?;
        self.flow.data[index].segment = self.flow.data[index].segment.min(self.segment);
        Some(index)
    }

    fn hand_over(&mut self, from: Value, to: usize) {
        let from = self
            .used(from)
            .filter(|&it| self.flow.data[it].shape.len() == self.flow.data[to].shape.len());
        self.flow.handovers.extend(from.map(|from| [from, to]));
    }

    fn block(&mut self, block: &Block, arguments: &[usize], results: &[usize]) {
        self.indices.extend(block.params.iter().map(|it| it.value).zip(arguments.iter().copied()));
        block.nodes.iter().for_each(|node| self.node(node));
        block.results.iter().zip(results).for_each(|(&from, &to)| self.hand_over(from, to));
    }

    fn node(&mut self, node: &Node) {
        let uses = Vec::from_iter(node.uses().filter_map(|value| self.used(value)));
        let is_pinned =
            node.results.iter().any(|it| it.spec.layout != it.spec.layout.mesh.replicated());
        let is_constant = !is_pinned && uses.iter().all(|&it| self.flow.data[it].is_constant);
        let is_tracked = !is_detach(node) && uses.iter().any(|&it| self.flow.data[it].is_tracked);
        if let Action::Move { .. } | Action::Send = node.action {
            return self.indices.extend(node.values().zip(uses));
        }
        let outer = self.repeats;
        if let Action::Loop { .. } = node.action {
            self.repeats = outer.saturating_mul(ASSUMED_TRIPS);
        }
        let results =
            Vec::from_iter(node.results.iter().map(|it| self.define(it, is_constant, is_tracked)));
        if is_directed(node) {
            let operation = self.operation(node, &results);
            self.flow.operations.push(operation);
        }
        match &node.action {
            Action::Loop { test, body } => {
                node.operands
                    .iter()
                    .zip(&results)
                    .for_each(|(&from, &to)| self.hand_over(from, to));
                let arguments =
                    [&results[results.len() - 1..], &results[..node.operands.len()]].concat();
                self.block(test, &arguments, &[]);
                self.block(body, &arguments, &results);
            }
            Action::Branch(_) | Action::Call(_) => {
                node.blocks().for_each(|it| self.block(it, &[], &results))
            }
            Action::Intrinsic(_) => {
                for (&from, &to) in
                    node.operands.iter().flat_map(|from| results.iter().map(move |to| (from, to)))
                {
                    self.hand_over(from, to);
                }
            }
            _ => {}
        }
        self.repeats = outer;
    }

    fn operation(&mut self, node: &Node, results: &[usize]) -> Operation {
        let (name, mut results) = (name(node), results.to_vec());
        let mut operation = Operation {
            name,
            operands: Vec::new(),
            results: Vec::new(),
            saves: Vec::new(),
            signature: String::new(),
            kernel: None,
        };
        match &node.action {
            Action::Kernel { op, .. } => {
                let operands = node.tensor_operands().iter().map(|&it| self.used(it));
                let operands: Vec<usize> = operands.collect::<Option<_>>().unwrap_or_default();
                let tracked =
                    Vec::from_iter(operands.iter().map(|&it| self.flow.data[it].is_tracked));
                let keeps = |index: usize| match op.saves() {
                    Saves::Nothing => false,
                    Saves::Operands => index < operands.len(),
                    Saves::Operand(only) => index == only,
                    Saves::OperandsFrom(first) => (first..operands.len()).contains(&index),
                    Saves::Results => index >= operands.len(),
                    Saves::Everything => true,
                };
                operation.saves = (0..operands.len() + results.len())
                    .map(|it| keeps(it) && tracked.contains(&true))
                    .collect();
                if !operands.is_empty() {
                    let kernel = self.kernel(node, op, &results);
                    operation.signature = signature(node, &kernel, &tracked);
                    operation.kernel = Some(kernel);
                }
                operation.operands = operands;
            }
            Action::Loop { .. } => results.truncate(node.operands.len()),
            _ => {}
        }
        Operation { results, ..operation }
    }

    fn kernel(&self, node: &Node, op: &Arc<dyn Op>, results: &[usize]) -> Kernel {
        let whole = self.trace.operand_types(node);
        let operand = |(index, ty): (usize, &&Type)| {
            let own = self.micro_batch.as_ref().map(|it| it.type_of_operand(node, index, ty));
            Type::new(ty.dtype, own.as_ref().unwrap_or(ty).shape.typical())
        };
        let result = |&it: &usize| Type::new(self.flow.data[it].dtype, &self.flow.data[it].shape);
        (
            self.micro_batch.as_ref().map_or_else(|| op.clone(), |it| it.op(node, op, &whole)),
            whole.iter().enumerate().map(operand).collect(),
            results.iter().map(result).collect(),
        )
    }
}

/// It has the op's rule, since two custom ops may share a name.
fn signature(node: &Node, (op, operands, results): &Kernel, tracked: &[bool]) -> String {
    let types = Vec::from_iter(operands.iter().chain(results).map(Type::to_string));
    let rule = op.rule(&Vec::from_iter(operands), results);
    let rule = (rule.operands, rule.results, rule.linear);
    let pins = &node.results[0].spec.layout.placements;
    format!("{} {} {types:?} {rule:?} {tracked:?} {pins:?}", op.name(), op.attributes())
}
