//! The tapes within a loop, a branch or a function.
//!
//! A block is captured with the tape running. Whatever its tape keeps is a *residual*, which the
//! block hands out in an array with an item for each time that it ran. Its gradient walks that same
//! tape, with those items standing for what was kept. The arrays are ordinary results, through
//! which gradients flow in turn, so every order works alike.

use std::collections::{BTreeMap, BTreeSet};

use super::backward::{Gradients, Order, Targets, propagate};
use super::tape::{Edge, Slot, ancestors};
use crate::graph::Aliases;
use crate::spmd::layout::Spec;
use crate::tensor::array::{read, read_or_zeros};
use crate::tensor::symbolic::SymInt;
use crate::{Mesh, Result, Tensor};

/// The blocks of one node. Gradients go to the *sources*: a block's parameters, and then the
/// tensors from outside that any of the blocks used.
pub(crate) struct Inner {
    mesh: Mesh,
    pub tapes: Vec<Tape>,
    outer: Vec<Edge>,
    /// What the tapes kept of the blocks around them.
    pub borrowed: Vec<Tensor>,
}

pub(crate) struct Tape {
    frame: u64,
    pub params: Vec<Tensor>,
    /// The results of the block, and then the residuals.
    pub outputs: Vec<Tensor>,
    /// How many of those are results.
    pub results: usize,
}

/// One run of a block, whose gradient is to be taken.
pub(crate) struct Run<'a> {
    pub block: usize,
    /// Which item of the arrays is this run's.
    pub index: SymInt,
    /// The cotangents of the first outputs, which the node gives as they are.
    pub direct: Gradients,
    /// The arrays that hold the other outputs, and their cotangents.
    pub arrays: &'a [Tensor],
    pub array_cotangents: &'a [Option<Tensor>],
    /// The sources whose gradients are wanted, and what to add each to.
    pub wanted: Vec<(usize, Option<Tensor>)>,
    pub order: Order,
}

impl Inner {
    pub fn new(mesh: &Mesh) -> Inner {
        Inner { mesh: mesh.clone(), tapes: Vec::new(), outer: Vec::new(), borrowed: Vec::new() }
    }

    /// Adds the tape of a finished frame.
    pub fn add(&mut self, frame: u64, params: Vec<Tensor>, results: Vec<Tensor>) {
        let nodes = ancestors(results.iter().filter_map(|it| it.origin.as_ref()), frame);
        let edges = nodes
            .values()
            .flat_map(|node| &node.origins)
            .chain(results.iter().map(|it| &it.origin));
        let mut known: BTreeSet<Slot> = self.outer.iter().map(Edge::slot).collect();
        let is_new = |edge: &&Edge| edge.slot().0 < frame && known.insert(edge.slot());
        self.outer.extend(edges.flatten().filter(is_new).cloned());

        let sizes = params.iter().chain(&results).flat_map(|it| it.spec.sym_sizes());
        let kept = nodes.values().flat_map(|node| node.kept()).chain(sizes);
        let kept: BTreeMap<_, _> = kept.map(|tensor| (tensor.identity(), tensor)).collect();
        let (count, mut outputs) = (results.len(), results);
        for ((value, slot), tensor) in kept {
            if value.is_some_and(|it| it.frame == frame) || slot.is_some_and(|it| it.0 > frame) {
                // A residual's own sizes are among those of the node that kept it.
                outputs.push(tensor);
            } else if (value, slot) != (None, None) {
                self.borrowed.push(tensor);
            }
        }
        self.tapes.push(Tape { frame, params, outputs, results: count });
    }

    /// Whether a block used a tensor from outside that wants a gradient.
    pub fn reaches_out(&self) -> bool {
        !self.outer.is_empty()
    }

    /// For each tensor from outside, an operand that stands for it on the tape around the node.
    /// Only its sizes and its origin matter.
    pub fn outer_operands(&self) -> Result<Vec<Tensor>> {
        let operand = |edge: &Edge| {
            // Without a name, a tape could not tell it from a number with the same origin.
            let zeros = self.mesh.world().named(edge.spec().zeros()?)?;
            Ok(Tensor { origin: Some(edge.clone()), ..zeros })
        };
        self.outer.iter().map(operand).collect()
    }

    /// The sources on which these outputs of a block depend.
    pub fn sources_of(
        &self,
        block: usize,
        outputs: impl Iterator<Item = usize>,
    ) -> BTreeSet<usize> {
        let tape = &self.tapes[block];
        let roots = Vec::from_iter(outputs.filter_map(|it| tape.outputs[it].origin.as_ref()));
        let nodes = ancestors(roots.iter().copied(), tape.frame);
        let edges = nodes.values().flat_map(|node| node.origins.iter().flatten()).chain(roots);
        let reached: BTreeSet<Slot> = edges.map(Edge::slot).collect();
        let count = tape.params.len() + self.outer.len();
        let is_reached =
            |&it: &usize| self.source(tape, it).is_some_and(|it| reached.contains(&it.slot()));
        (0..count).filter(is_reached).collect()
    }

    /// The gradient of each wanted source.
    pub fn reverse(&self, run: Run) -> Result<Vec<Tensor>> {
        let (tape, direct) = (&self.tapes[run.block], run.direct.len());
        let mut aliases = Aliases::default();
        for (kept, array) in
            tape.outputs[tape.results..].iter().zip(&run.arrays[tape.results - direct..])
        {
            let item = read(array, run.index)?;
            aliases.insert(kept, if kept.origin.is_some() { item } else { item.detach() });
        }
        self.mesh.world().with_aliases(aliases, || {
            let mut seeds = Vec::new();
            for (output, cotangent) in tape.outputs.iter().zip(run.direct) {
                seeds.extend(output.origin.clone().zip(cotangent));
            }
            for (output, array) in tape.outputs[direct..].iter().zip(run.array_cotangents) {
                if let (Some(edge), Some(array)) = (&output.origin, array) {
                    seeds.push((edge.clone(), read_or_zeros(array, run.index, &output.spec)?));
                }
            }
            let mut edges = Vec::new();
            for (source, so_far) in run.wanted {
                let edge = self.source(tape, source).expect("only floats are wanted");
                seeds.extend(so_far.map(|sum| (edge.clone(), sum)));
                edges.push(edge);
            }
            let slots = Vec::from_iter(edges.iter().map(|edge| Some(edge.slot())));
            let targets = Targets { slots, floor: tape.frame, finish: &|_, sum| Ok(sum) };
            let gradients = propagate(seeds, targets, run.order)?.into_iter().zip(edges);
            gradients
                .map(|(gradient, edge)| gradient.map_or_else(|| edge.spec().zeros(), Ok))
                .collect()
        })
    }

    /// The same for a block that has run once. Its node gave the block's results, and then the
    /// residuals of each of its blocks in turn.
    pub fn reverse_once(
        &self,
        block: usize,
        results: &[Tensor],
        cotangents: &[Option<Tensor>],
        sources: &[usize],
        order: Order,
    ) -> Result<Vec<Tensor>> {
        let count = self.tapes[block].results;
        let first = count + self.tapes[..block].iter().flat_map(Tape::residuals).count();
        self.reverse(Run {
            block,
            index: SymInt::Known(0),
            direct: cotangents[..count].to_vec(),
            arrays: &results[first..],
            array_cotangents: cotangents.get(first..).unwrap_or_default(),
            wanted: sources.iter().map(|&source| (source, None)).collect(),
            order,
        })
    }

    fn source<'a>(&'a self, tape: &'a Tape, index: usize) -> Option<&'a Edge> {
        match tape.params.get(index) {
            Some(param) => param.origin.as_ref(),
            None => self.outer.get(index - tape.params.len()),
        }
    }
}

impl Tape {
    pub fn residuals(&self) -> &[Tensor] {
        &self.outputs[self.results..]
    }
}

impl Spec {
    /// A gradient of zero, which takes no memory, and takes any placements with no transfer.
    pub fn zeros(&self) -> Result<Tensor> {
        let everywhere = self.layout.mesh.replicated();
        match self.ty.is_array() {
            true => {
                Ok(crate::tensor::array::empty(Spec { ty: self.ty.clone(), layout: everywhere }))
            }
            false => everywhere.zeros([], self.ty.dtype)?.broadcast_to(self.ty.extents()),
        }
    }

    /// The numbers that give its unknown sizes.
    pub(super) fn sym_sizes(&self) -> impl Iterator<Item = Tensor> {
        let sizes = self.ty.extents.iter().flat_map(|extents| extents.iter());
        sizes.filter(|size| size.known().is_none()).map(|size| size.tensor(&self.layout.mesh))
    }
}
