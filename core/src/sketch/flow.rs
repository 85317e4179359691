//! A sketch as a flat list of ops, and of the tensors that pass between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Sketch, is_detach, is_directed, name};
use crate::autodiff::Saves;
use crate::graph::{ASSUMED_TRIPS, Action, Block, Node, Typed, Value};
use crate::ops::Op;
use crate::shape::Type;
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
    /// What the function gives. `None` is a value from outside it.
    pub results: Vec<Option<usize>>,
    /// How many segments there are.
    pub segments: usize,
    /// Whether it has a loop, a branch or an array, which no pipeline can cut.
    pub stays_on_one_stage: bool,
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
    /// Its value, if it is a number that the host knows.
    pub number: Option<f64>,
    /// Equal if ops made them that do the same to each element, whatever the sizes. Empty if no op
    /// made it.
    pub meaning: String,
    /// If its op draws random numbers, the row that their key starts from.
    pub drawn_from_row: Option<usize>,
    /// The data that its op's attributes wait for, such as a shift or what varies a key.
    pub attributes: Vec<usize>,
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

impl Sketch {
    /// Lists its ops, also those within loops and branches.
    pub fn flow(&self) -> Flow {
        let flow = Flow { segments: self.segments.len(), ..Flow::default() };
        let mut lister = Lister { flow, indices: BTreeMap::new(), segment: usize::MAX, repeats: 1 };
        for (index, input) in self.block.params.iter().enumerate() {
            lister.define(input, false, index < self.parameters);
        }
        for (segment, range) in self.segments.iter().enumerate() {
            lister.segment = segment;
            self.block.nodes[range.clone()].iter().for_each(|node| lister.node(node));
        }
        lister.flow.results =
            self.block.results.iter().map(|it| lister.indices.get(it).copied()).collect();
        let unused = lister.flow.data.iter_mut().filter(|datum| datum.segment == usize::MAX);
        unused.for_each(|datum| datum.segment = 0);
        lister.flow
    }
}

struct Lister {
    flow: Flow,
    indices: BTreeMap<Value, usize>,
    segment: usize,
    repeats: usize,
}

impl Lister {
    fn define(&mut self, typed: &Typed, is_constant: bool, is_tracked: bool) -> usize {
        let (Type { dtype, shape, .. }, Lister { segment, repeats, .. }) = (&typed.spec.ty, &*self);
        let is_tracked = is_tracked && dtype.is_float();
        let datum = Datum {
            dtype: *dtype,
            shape: shape.typical(),
            is_constant,
            number: None,
            meaning: String::new(),
            drawn_from_row: None,
            attributes: Vec::new(),
            is_tracked,
            repeats: *repeats,
            segment: *segment,
        };
        self.flow.data.push(datum);
        self.indices.insert(typed.value, self.flow.data.len() - 1);
        self.flow.data.len() - 1
    }

    /// `None` for a value from outside the sketch.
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
        if let Action::Move { .. } = node.action {
            return self.indices.extend(node.values().zip(uses));
        }
        let is_control = matches!(node.action, Action::Loop { .. } | Action::Branch(_));
        self.flow.stays_on_one_stage |=
            is_control || node.results.iter().any(|it| it.spec.ty.is_array());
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
            Action::Constant(tensor) => {
                self.flow.data[results[0]].number = tensor.number().map(|it| it.to_f64());
            }
            Action::Kernel { op, late, .. } => {
                let attributes = node.operands.iter().rev().take(*late);
                let datum = &mut self.flow.data[results[0]];
                datum.attributes =
                    attributes.filter_map(|it| self.indices.get(it).copied()).collect();
                datum.meaning = op.meaning();
                datum.drawn_from_row = op.key().map(|key| key.first_row);
            }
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
            Action::Routine(_) => {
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
            Action::Kernel { op, late, .. } => {
                let operands =
                    node.operands[..node.operands.len() - late].iter().map(|&it| self.used(it));
                let operands: Vec<usize> = operands.collect::<Option<_>>().unwrap_or_default();
                let types =
                    |data: &[usize]| {
                        Vec::from_iter(data.iter().map(|&it| {
                            Type::new(self.flow.data[it].dtype, &self.flow.data[it].shape)
                        }))
                    };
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
                let (given, made) = (types(&operands), types(&results));
                let shown = Vec::from_iter(given.iter().chain(&made).map(Type::to_string));
                let pins = &node.results[0].spec.layout.placements;
                operation.signature =
                    format!("{name} {} {shown:?} {tracked:?} {pins:?}", op.attributes());
                operation.kernel = (!operands.is_empty()).then(|| (op.clone(), given, made));
                operation.operands = operands;
            }
            Action::Loop { .. } => results.truncate(node.operands.len()),
            _ => {}
        }
        Operation { results, ..operation }
    }
}
