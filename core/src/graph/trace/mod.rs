//! The forward pass of a function before anything is placed: what a planner works from, and what a
//! plan is carried out on.
//!
//! A trace is cut into *segments*, at the places where one activation is all that passes on.
//! Pipeline stages and recomputation go by whole segments.

mod directive;
mod flow;
mod probe;
mod replay;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

pub use directive::Directive;
pub use flow::{Datum, Flow, Operation};
pub use probe::{Probes, Strategy};
pub(crate) use rows::RowRange;
pub use rows::{Cut, MicroBatch};

use crate::autodiff::Derivative;
use crate::graph::{Action, Block, Frame, Node, Value, prune};
use crate::ops::intrinsic::{Intrinsic, Passes};
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::integer;
use crate::{Mesh, Result, Tensor};

/// What a trace is made of. It is called once.
pub type Function<'a> = &'a mut dyn FnMut(Vec<Tensor>) -> Result<Vec<Tensor>>;

/// A function of tensors, captured as a graph whose ops can be placed anew.
pub struct Trace {
    mesh: Mesh,
    block: Block,
    /// How many of the inputs are parameters. They come first.
    parameters: usize,
    /// Ranges of the block's nodes.
    segments: Vec<Range<usize>>,
    /// Those of its values, and of the values of a graph around it that it uses.
    specs: BTreeMap<Value, Arc<Spec>>,
}

impl Trace {
    /// Captures `function` for inputs with the dtypes and shapes of these, replicated on `mesh`.
    /// Its ops then do not depend on any plan.
    pub fn capture(
        mesh: &Mesh,
        parameters: &[Tensor],
        others: &[Tensor],
        function: Function,
    ) -> Result<Trace> {
        let replicated = |it: &Tensor| {
            Tensor::absent(Spec { ty: it.spec.ty.outline(), layout: mesh.replicated() }.into())
        };
        let [parameters, others] =
            [parameters, others].map(|it| Vec::from_iter(it.iter().map(replicated)));
        Trace::capture_as_placed(mesh, &parameters, &others, function)
    }

    /// Captures `function` for inputs that also lie as these do.
    pub fn capture_as_placed(
        mesh: &Mesh,
        parameters: &[Tensor],
        others: &[Tensor],
        function: Function,
    ) -> Result<Trace> {
        let (world, mut frame) = (mesh.world(), Frame::new(mesh.world()));
        frame.is_trace = true;
        world.within(&mut frame, || {
            let input = |it: &Tensor| {
                Ok(Tensor { compute: it.compute.clone(), ..world.parameter(it.spec.outline())? })
            };
            let inputs = parameters
                .iter()
                .map(|it| Ok(input(it)?.watched()))
                .chain(others.iter().map(input));
            world.give(&function(inputs.collect::<Result<_>>()?)?)
        })?;
        let mut block = frame.block;
        prune(&mut block);
        let outer =
            |value| world.captured(value).map_or_else(|_| integer(mesh).into(), |it| it.spec);
        let mut specs =
            BTreeMap::from_iter(block.free_values().into_iter().map(|it| (it, outer(it))));
        block.for_each_block(&mut |it| {
            specs.extend(it.defined().map(|it| (it.value, it.spec.clone())))
        });
        let segments = segments(&block, parameters.len());
        Ok(Trace { mesh: mesh.clone(), block, parameters: parameters.len(), segments, specs })
    }

    fn operand_types(&self, node: &Node) -> Vec<&Type> {
        node.tensor_operands().iter().map(|value| &self.specs[value].ty).collect()
    }
}

/// A segment ends before a node that is the first to use a parameter, if only one large activation
/// is alive there and the segment has parameters of its own.
fn segments(block: &Block, parameters: usize) -> Vec<Range<usize>> {
    let last_use = last_uses(block);
    let mut unused = BTreeSet::from_iter(block.params[..parameters].iter().map(|it| it.value));
    // What comes from parameters and other inputs together, and what comes from either alone.
    let (mut activations, mut weights) = (BTreeSet::<Value>::new(), unused.clone());
    let mut data = BTreeSet::from_iter(block.params[parameters..].iter().map(|it| it.value));
    let (mut starts, mut has_parameters) = (vec![0], false);
    for (index, node) in block.nodes.iter().enumerate() {
        let uses = Vec::from_iter(node.uses());
        let any_of = |set: &BTreeSet<Value>| uses.iter().any(|value| set.contains(value));
        if uses.iter().filter(|value| unused.remove(value)).count() > 0 {
            if has_parameters && activations.len() == 1 {
                starts.push(index);
            }
            has_parameters = true;
        }
        let is_active = any_of(&activations) || (any_of(&weights) && any_of(&data));
        let (is_weight, is_data) = (any_of(&weights), any_of(&data));
        activations.retain(|value| last_use.get(value).is_some_and(|&last| last > index));
        let alive = node.results.iter().filter(|it| it.spec.ty.ndim() > 0 || !is_active);
        let alive = alive.map(|it| it.value).filter(|value| last_use.contains_key(value));
        match (is_active, is_weight, is_data) {
            (true, ..) => activations.extend(alive),
            (_, true, _) => weights.extend(alive),
            (_, _, true) => data.extend(alive),
            _ => {}
        }
    }
    let ends = starts[1..].iter().copied().chain([block.nodes.len()]);
    starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
}

/// The position of the last node that uses each value.
fn last_uses(block: &Block) -> BTreeMap<Value, usize> {
    let mut last_use = BTreeMap::new();
    for (index, node) in block.nodes.iter().enumerate() {
        last_use.extend(node.uses().map(|value| (value, index)));
    }
    last_use
}

/// Marks where a trace's gradient stops, which the graph alone does not show.
#[derive(Debug)]
pub(crate) struct Detach;

impl Detach {
    pub fn record(tensor: &Tensor) -> Result<Tensor> {
        let (action, spec) = (Action::Intrinsic(Arc::new(Detach)), Spec::clone(&tensor.spec));
        let mut results =
            tensor.mesh().world().record(action, std::slice::from_ref(tensor), vec![spec])?;
        Ok(results.swap_remove(0))
    }
}

impl Derivative for Detach {}

impl Intrinsic for Detach {
    fn name(&self) -> &'static str {
        "detach"
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![operands[0].clone()])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(operands)
    }

    fn passes(&self) -> Passes {
        Passes::Operands(&[0])
    }
}

fn is_detach(node: &Node) -> bool {
    matches!(&node.action, Action::Intrinsic(intrinsic) if intrinsic.name() == Detach.name())
}
