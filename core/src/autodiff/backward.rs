//! The reverse pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::sums::Sums;
use super::tape::{Edge, Node, Slot, Step, ancestors};
use crate::Placement::{Partial, Replicate, Shard};
use crate::spmd::layout::{Placements, Spec};
use crate::spmd::rule::Destination;
use crate::spmd::world::Call;
use crate::tensor::array;
use crate::{Error, Result, Tensor};

/// A gradient, or none, for each operand. Trailing ones may be left out.
pub(crate) type Gradients = Vec<Option<Tensor>>;

/// What an op's gradient rule works from.
pub(crate) struct Backward<'a> {
    /// The operands as the kernel saw them.
    pub operands: &'a [Arc<Spec>],
    pub results: &'a [Arc<Spec>],
    pub order: Order,
    divided: &'a [bool],
    saved: Vec<Option<Tensor>>,
    cotangents: Vec<Option<Tensor>>,
    /// Where each operand's gradient goes, if it is wanted.
    slots: &'a [Option<Slot>],
    origins: &'a [Option<Edge>],
    sums: &'a mut Sums,
}

/// Whether the reverse pass is itself recorded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    First,
    Higher,
}

/// Where a reverse pass ends.
pub(super) struct Targets<'a> {
    pub slots: Vec<Option<Slot>>,
    /// Nodes with lower ids are not walked.
    pub floor: u64,
    /// Is given each target's index and gradient as soon as that is complete.
    pub finish: &'a dyn Fn(usize, Tensor) -> Result<Tensor>,
}

impl Backward<'_> {
    pub fn wants(&self, operand: usize) -> bool {
        self.slots.get(operand).is_some_and(Option::is_some)
    }

    /// Whether an operand has 16 bits and its gradient is summed in `f32`, as that of a parameter's
    /// working copy is. A kernel that sums in `f32` then need not round it on the way.
    pub fn is_summed_wider(&self, operand: usize) -> bool {
        let (own, origin) = (self.operands[operand].ty.dtype, self.origins[operand].as_ref());
        own != own.widened() && origin.is_some_and(|it| it.spec().ty.dtype == own.widened())
    }

    /// Computes one operand's gradient, if it is wanted.
    pub fn if_wanted(
        &self,
        operand: usize,
        gradient: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        self.wants(operand).then(gradient).transpose()
    }

    /// Puts the gradients of some operands in their places among the others.
    pub fn scattered(&self, operands: &[usize], gradients: Vec<Tensor>) -> Gradients {
        let mut all = vec![None; self.operands.len()];
        for (&operand, gradient) in operands.iter().zip(gradients) {
            all[operand] = Some(gradient);
        }
        all
    }

    /// Where each operand lay, on the mesh axes that divided it or the op. An op that fetched its
    /// operands sends their gradients straight back there.
    pub fn destinations(&self) -> Vec<Destination> {
        let of = |operand: &Arc<Spec>| {
            let axes = operand.layout.placements.iter().zip(self.divided);
            axes.map(|(&it, &divided)| (divided || matches!(it, Shard(_))).then_some(it)).collect()
        };
        self.operands.iter().map(of).collect()
    }

    /// Takes the gradient of a result.
    pub fn cotangent(&mut self, result: usize) -> Result<Tensor> {
        let spec = &self.results[result];
        self.cotangents[result].take().map_or_else(|| zeros_like(spec), Ok)
    }

    /// Takes the gradients of the results that have any.
    pub fn given(&mut self) -> Gradients {
        std::mem::take(&mut self.cotangents)
    }

    /// Takes the gradients of all results.
    pub fn cotangents(&mut self) -> Result<Vec<Tensor>> {
        (0..self.results.len()).map(|result| self.cotangent(result)).collect()
    }

    /// Takes a saved operand.
    pub fn operand(&mut self, index: usize) -> Result<Tensor> {
        self.saved[index].take().ok_or_else(|| Error::invalid("a gradient lacks a value it needs"))
    }

    /// Takes all operands, which were saved.
    pub fn saved_operands(&mut self) -> Result<Vec<Tensor>> {
        (0..self.operands.len()).map(|index| self.operand(index)).collect()
    }

    /// Takes all results, which were saved.
    pub fn saved_results(&mut self) -> Result<Vec<Tensor>> {
        (0..self.results.len()).map(|index| self.result(index)).collect()
    }

    /// Takes a saved result.
    pub fn result(&mut self, index: usize) -> Result<Tensor> {
        self.operand(self.operands.len() + index)
    }

    /// Takes what other uses of an operand have added to its gradient so far. The rule must
    /// include it in what it returns, which spares a sparse gradient a dense sum.
    pub fn gradient_so_far(&mut self, operand: usize) -> Option<Tensor> {
        self.sums.take_part(self.slots[operand]?, &self.results[0].layout.mesh)
    }
}

/// The gradients of `f(inputs)` for each input, given those of its results.
pub(crate) fn pullback(
    inputs: &[Tensor],
    cotangents: Vec<Tensor>,
    f: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Gradients> {
    let tracked = inputs.iter().chain(&cotangents).any(|tensor| tensor.origin.is_some());
    let inputs: Vec<Tensor> = inputs.iter().map(Tensor::watched).collect();
    let seeds = f(&inputs)?.into_iter().zip(cotangents).collect();
    backpropagate(
        seeds,
        &Vec::from_iter(&inputs),
        if tracked { Order::Higher } else { Order::First },
    )
}

/// Runs the reverse pass from results and their cotangents, but moves no finished gradient.
pub(crate) fn unplaced_gradients(
    seeds: impl Iterator<Item = (Tensor, Tensor)>,
    targets: &[Tensor],
) -> Result<Gradients> {
    let slots = targets.iter().map(|it| it.origin.as_ref().map(Edge::slot)).collect();
    let seeds = seeds.filter_map(|(tensor, gradient)| Some((tensor.origin?, gradient))).collect();
    propagate(seeds, Targets { slots, floor: 0, finish: &|_, sum| Ok(sum) }, Order::First)
}

/// Carries each seed's gradient from its tensor back to `targets`.
pub(super) fn backpropagate(
    seeds: Vec<(Tensor, Tensor)>,
    targets: &[&Tensor],
    order: Order,
) -> Result<Gradients> {
    let slots = Vec::from_iter(targets.iter().map(|it| it.origin.as_ref().map(Edge::slot)));
    let floor = slots.iter().flatten().map(|(id, _)| *id).min().unwrap_or(u64::MAX);
    let seeds = seeds.into_iter().filter_map(|(tensor, gradient)| Some((tensor.origin?, gradient)));
    let finish = &|index: usize, sum| placed_like(sum, targets[index]);
    propagate(seeds.collect(), Targets { slots, floor, finish }, order)
}

pub(super) fn propagate(
    seeds: Vec<(Edge, Tensor)>,
    targets: Targets,
    order: Order,
) -> Result<Gradients> {
    propagate_onto(&mut Sums::default(), &|_| true, seeds, targets, order)
}

/// Adds to `sums`. The gradients of the targets that it does not deliver stay there.
pub(super) fn propagate_onto(
    sums: &mut Sums,
    delivers: &dyn Fn(usize) -> bool,
    seeds: Vec<(Edge, Tensor)>,
    targets: Targets,
    order: Order,
) -> Result<Gradients> {
    let Targets { slots: target_slots, floor, finish } = targets;
    let ends: BTreeSet<Slot> = target_slots.iter().flatten().copied().collect();
    let mut nodes = nodes_between(&seeds, &ends, floor);
    // For each result, how many uses have yet to add to its gradient.
    let mut uses = BTreeMap::<Slot, usize>::new();
    for edge in nodes.values().flat_map(|node| node.origins.iter().flatten()) {
        *uses.entry(edge.slot()).or_default() += 1;
    }
    for (edge, gradient) in seeds {
        sums.add(&edge, gradient)?;
    }

    let mut gradients = vec![None; target_slots.len()];
    let mut waiting = BTreeMap::<Slot, Vec<usize>>::new();
    for (index, target) in target_slots.iter().enumerate().filter(|(index, _)| delivers(*index)) {
        target.iter().for_each(|&target| waiting.entry(target).or_default().push(index));
    }
    let mut deliver = |complete: Slot, sums: &mut Sums| -> Result<()> {
        for index in waiting.remove(&complete).unwrap_or_default() {
            if let Some(sum) = sums.take(complete)? {
                let gradient = finish(index, sum)?;
                sums.put(complete, gradient.clone());
                gradients[index] = Some(gradient);
            }
        }
        Ok(())
    };
    for &unused in target_slots.iter().flatten().filter(|slot| !uses.contains_key(slot)) {
        deliver(unused, sums)?;
    }

    while let Some((_, node)) = nodes.pop_last() {
        let wanted = |edge: &Edge| {
            Some(edge.slot()).filter(|slot| nodes.contains_key(&slot.0) || ends.contains(slot))
        };
        let slots: Vec<_> =
            node.origins.iter().map(|edge| edge.as_ref().and_then(wanted)).collect();
        let world = node.results[0].layout.mesh.world();
        let call = node.call.map(|call| Call { gradient: true, ..call });
        let _call = call.map(|call| world.enter(call));
        reverse(node, &slots, sums, order)
            .map_err(|error| call.into_iter().fold(error, |error, call| call.blame(error)))?;
        for &slot in slots.iter().flatten() {
            if *uses.entry(slot).and_modify(|count| *count -= 1).or_default() == 0 {
                deliver(slot, sums)?;
            }
        }
    }
    Ok(gradients)
}

/// The nodes on some path from a target to a seed, by id.
fn nodes_between(
    seeds: &[(Edge, Tensor)],
    targets: &BTreeSet<Slot>,
    floor: u64,
) -> BTreeMap<u64, Arc<Node>> {
    let mut reached = BTreeSet::new();
    let mut nodes = ancestors(seeds.iter().map(|(edge, _)| edge), floor);
    nodes.retain(|&id, node| {
        let leads_on =
            |edge: &Edge| reached.contains(&edge.node.id) || targets.contains(&edge.slot());
        node.origins.iter().flatten().any(leads_on) && reached.insert(id)
    });
    nodes
}

/// Runs one node's gradient rule, and adds what it gives to the sums of the operands.
fn reverse(
    mut node: Arc<Node>,
    slots: &[Option<Slot>],
    sums: &mut Sums,
    order: Order,
) -> Result<()> {
    let cotangents = (0..node.results.len()).map(|it| sums.take((node.id, it)));
    let cotangents: Gradients = cotangents.collect::<Result<_>>()?;
    if cotangents.iter().all(Option::is_none) || slots.iter().all(Option::is_none) {
        return Ok(());
    }
    let saved = saved_values(&mut node, order);
    let align = |(cotangent, result): (Option<Tensor>, &Arc<Spec>)| {
        cotangent.map(|cotangent| aligned(cotangent, result, &node.divided)).transpose()
    };
    let cotangents = cotangents.into_iter().zip(&node.results).map(align).collect::<Result<_>>()?;
    let Node { operands, results, divided, origins, .. } = &*node;
    let mut backward =
        Backward { operands, results, order, divided, saved, cotangents, slots, origins, sums };
    let gradients = match &node.step {
        Step::Op(op) => op.gradient(&mut backward)?,
        Step::Other(derivative) => derivative.gradient(&mut backward)?,
        Step::Watch => backward.given(),
    };
    for ((gradient, edge), slot) in gradients.into_iter().zip(&node.origins).zip(slots) {
        if let (Some(gradient), Some(edge), Some(_)) = (gradient, edge, slot) {
            sums.add(edge, gradient)?;
        }
    }
    Ok(())
}

fn saved_values(node: &mut Arc<Node>, order: Order) -> Vec<Option<Tensor>> {
    let saved = match (order, Arc::get_mut(node)) {
        // Once nobody else can reach the node, the rule may reuse the buffers.
        (Order::First, Some(node)) => std::mem::take(&mut node.saved),
        (Order::First, None) => node.saved.clone(),
        (Order::Higher, _) => node.connected(),
    };
    let world = node.results[0].layout.mesh.world();
    saved.into_iter().map(|saved| saved.map(|it| world.resolve(it))).collect()
}

/// Where the ranks divided an op, its gradient divides the same way with no further transfers,
/// once each rank has the cotangent of just the elements that it computed a term of.
fn aligned(cotangent: Tensor, result: &Spec, divided: &[bool]) -> Result<Tensor> {
    if divided.is_empty() {
        return Ok(cotangent);
    }
    let placements: Placements = (result.layout.placements.iter().zip(cotangent.placements()))
        .zip(divided)
        .map(|((&forward, &current), &divided)| match (divided, forward) {
            (false, _) => current,
            (true, Shard(dim)) => Shard(dim),
            (true, Partial | Replicate) => Replicate,
        })
        .collect();
    cotangent.moved(&placements)
}

/// Moves a finished gradient to its tensor's placements. It stays partial only if both are.
pub(super) fn placed_like(gradient: Tensor, target: &Tensor) -> Result<Tensor> {
    if target.spec.ty.is_array() {
        return array::filled_like(gradient, target);
    }
    let placements: Placements = (target.placements().iter().zip(gradient.placements()))
        .map(
            |(&wanted, &current)| {
                if wanted == Partial && current != Partial { Replicate } else { wanted }
            },
        )
        .collect();
    target.mesh().world().allow_transfers(|| gradient.moved(&placements))
}

/// Zeros that lie as a tensor does.
pub(super) fn zeros_like(spec: &Spec) -> Result<Tensor> {
    match spec.ty.is_array() {
        true => spec.zeros(),
        false => spec.layout.summed().zeros(spec.ty.extents(), spec.ty.dtype),
    }
}
