//! Joins elementwise nodes of one shape into chains, each a kernel with one result or several.
//!
//! A node joins those that give its operands, or that read the same. They move down to it if nothing
//! has used their results yet. Otherwise it moves up to them, with those that it has joined, if one of
//! their results then need not be written.

use std::collections::BTreeMap;
use std::sync::Arc;

use oarlock_kernels::{Binary, Chain, Link, Unary};

use super::formula::Formula;
use super::{REACH, kernel, makers};
use crate::graph::{Action, Block, Node, Typed, Value};
use crate::spmd::layout::Spec;
use crate::tensor::Data;

pub(super) fn join(graph: &mut Block, specs: &[Arc<Spec>]) {
    let (mut uses, mut numbers) = (graph.count_uses(specs.len()), BTreeMap::new());
    graph.for_each_block(&mut |block| numbers.extend(block.nodes.iter().filter_map(number)));
    graph.for_each_block(&mut |block| {
        let formulas = block.nodes.iter().map(|it| Formula::of(it, specs, &numbers)).collect();
        let (nodes, makers) = (&block.nodes[..], makers(&block.nodes));
        let mut pass = Pass { nodes, specs, makers, formulas, uses: &mut uses, groups: Vec::new() };
        pass.inline(&block.results);
        pass.recount_uses();
        pass.group();
        block.nodes = pass.joined();
    });
}

fn number(node: &Node) -> Option<(Value, f64)> {
    let Action::Constant(tensor) = &node.action else { return None };
    let Data::Number(number) = tensor.data else { return None };
    let is_plain = tensor.dtype().is_float() && number.to_f64().is_finite();
    is_plain.then(|| (node.results[0].value, number.to_f64()))
}

struct Pass<'a> {
    nodes: &'a [Node],
    specs: &'a [Arc<Spec>],
    /// The position at which each value is there.
    makers: BTreeMap<Value, usize>,
    /// Those of the elementwise nodes.
    formulas: Vec<Option<Formula>>,
    uses: &'a mut [usize],
    /// By the position at which each runs.
    groups: Vec<Option<Group>>,
}

#[derive(Clone)]
struct Group {
    formula: Formula,
    /// The positions of its nodes.
    members: Vec<usize>,
    /// Whether something outside it has used a result.
    is_pinned: bool,
}

impl Pass<'_> {
    /// A swap of halves moves to the inputs of the node that it alone reads. And a node computes an
    /// operand anew from values that are still there, if that lets the operand go long before.
    fn inline(&mut self, results: &[Value]) {
        let (mut last_use, mut last_whole_use) = (BTreeMap::new(), BTreeMap::new());
        for (position, (node, formula)) in self.nodes.iter().zip(&self.formulas).enumerate() {
            let is_chained = formula.as_ref().is_some_and(|it| it.functions().count() > 0);
            last_use.extend(node.uses().map(|it| (it, position)));
            last_whole_use.extend(node.uses().filter(|_| !is_chained).map(|it| (it, position)));
        }
        last_whole_use.extend(results.iter().map(|&it| (it, usize::MAX)));
        let plain = self.formulas.clone();
        for (position, formula) in plain.iter().enumerate() {
            for input in formula.iter().flat_map(|it| &it.inputs) {
                let made =
                    self.makers.get(&input.value).filter(|&&it| self.are_alike(it, position));
                let Some((&made, inner)) = made.and_then(|it| Some((it, plain[*it].as_ref()?)))
                else {
                    continue;
                };
                let is_near = position - made <= REACH;
                let frees_memory =
                    last_whole_use.get(&input.value).is_none_or(|&it| it <= made + REACH)
                        && inner.inputs.iter().all(|it| last_use[&it.value] >= position);
                if input.is_swapped && is_near && self.uses[input.value.index] == 1 {
                    let has_halves = |it: Value| self.specs[it.index].ty.shape.last() > Some(&1);
                    let mut swapped = inner.clone().swapped(has_halves);
                    swapped.results[0].0 = self.nodes[position].results[0].value;
                    self.formulas[position] = Some(swapped);
                } else if !input.is_swapped && !is_near && frees_memory && is_cheap(inner) {
                    let own = self.formulas[position].take();
                    let joined = own.as_ref().map(|it| it.inlining(inner));
                    self.formulas[position] = joined.filter(|it| fits(it, &it.results)).or(own);
                }
            }
        }
    }

    /// Counts the inputs of formulas in place of their nodes' operands. An unused one has none.
    fn recount_uses(&mut self) {
        for (node, formula) in self.nodes.iter().zip(&mut self.formulas).rev() {
            let Some(formula) = formula else { continue };
            node.operands.iter().for_each(|it| self.uses[it.index] -= 1);
            if self.uses[node.results[0].value.index] == 0 {
                *formula = Formula::default();
            }
            formula.inputs.iter().for_each(|it| self.uses[it.value.index] += 1);
        }
    }

    fn group(&mut self) {
        for (position, node) in self.nodes.iter().enumerate() {
            self.groups.push(None);
            let used = match self.formulas[position].clone() {
                None => Vec::from_iter(node.uses()),
                Some(formula) if formula.results.is_empty() => continue,
                Some(formula) => {
                    let own = Group { formula, members: vec![position], is_pinned: false };
                    let (place, group) = self.with_neighbours(own, position);
                    self.makers.extend(group.formula.results.iter().map(|it| (it.0, place)));
                    let inputs = group.formula.inputs.iter().map(|it| it.value).collect();
                    self.groups[place] = Some(group);
                    inputs
                }
            };
            for made in used.iter().filter_map(|it| self.makers.get(it)) {
                self.groups[*made].iter_mut().for_each(|group| group.is_pinned = true);
            }
        }
    }

    /// The group that a node ends up in, and where that runs.
    fn with_neighbours(&mut self, mut own: Group, position: usize) -> (usize, Group) {
        for earlier in (position.saturating_sub(REACH)..position).rev() {
            // Operands would be held while its blocks allocate.
            if self.nodes[earlier].blocks().next().is_some() {
                break;
            }
            let Some(other) = &self.groups[earlier] else { continue };
            let is_there = |value| self.makers.get(&value).is_none_or(|&it| it <= earlier);
            let is_freed =
                |value| self.makers.get(&value) == Some(&earlier) && !self.is_needed(value, &own);
            let inputs = || own.formula.inputs.iter().map(|it| it.value);
            let may_rise = inputs().all(is_there) && inputs().any(is_freed);
            let Some(joined) =
                (!other.is_pinned || may_rise).then(|| self.merged(other, &own)).flatten()
            else {
                continue;
            };
            self.groups[earlier] = None;
            if joined.is_pinned {
                return (earlier, joined);
            }
            own = joined;
        }
        (position, own)
    }

    /// One group of both, if that saves reading a value and one kernel can do it.
    fn merged(&self, first: &Group, second: &Group) -> Option<Group> {
        let ([earlier, later], node) = ([&first.formula, &second.formula], second.members[0]);
        let is_made = |value| earlier.results.iter().any(|it| it.0 == value);
        let shape = &self.nodes[node].results[0].spec.ty.shape;
        let is_shared = |value: Value| {
            earlier.inputs.iter().any(|it| it.value == value)
                && self.specs[value.index].ty.shape == *shape
        };
        let is_worthwhile = self.are_alike(first.members[0], node)
            && self.nodes[first.members[0]].task == self.nodes[node].task
            && later.inputs.iter().any(|it| is_made(it.value) || is_shared(it.value))
            && !later.inputs.iter().any(|it| it.is_swapped && is_made(it.value));
        let group = is_worthwhile.then(|| Group {
            formula: earlier.clone().followed_by(later),
            members: [&first.members[..], &second.members].concat(),
            is_pinned: first.is_pinned,
        })?;
        fits(&group.formula, &self.needed(&group)).then_some(group)
    }

    /// Whether two nodes have formulas that work on the same elements, in the same precision.
    fn are_alike(&self, first: usize, second: usize) -> bool {
        let kind = |position: usize| {
            let (formula, spec) =
                (self.formulas[position].as_ref()?, &self.nodes[position].results[0].spec);
            Some((formula.is_f64(), &spec.ty.shape, spec.ty.routed, &spec.layout))
        };
        kind(first).is_some() && kind(first) == kind(second)
    }

    /// The results of a group that are used outside it.
    fn needed(&self, group: &Group) -> Vec<(Value, usize)> {
        group.formula.results.iter().copied().filter(|it| self.is_needed(it.0, group)).collect()
    }

    /// Whether a value is used outside a group.
    fn is_needed(&self, value: Value, group: &Group) -> bool {
        let formulas = group.members.iter().flat_map(|&it| &self.formulas[it]);
        let within = formulas.flat_map(|it| &it.inputs).filter(|it| it.value == value).count();
        self.uses[value.index] > within
    }

    fn joined(&self) -> Vec<Node> {
        let at = |(position, node): (usize, &Node)| {
            let Some(group) = &self.groups[position] else {
                return self.formulas[position].is_none().then(|| node.clone());
            };
            let Group { formula, members, .. } = group;
            let is_unchanged = members.len() == 1
                && formula.functions().count() == 1
                && formula
                    .inputs
                    .iter()
                    .all(|it| !it.is_swapped && node.operands.contains(&it.value));
            if is_unchanged {
                return Some(node.clone());
            }
            let results = self.needed(group);
            let typed =
                |&(value, _): &(Value, _)| Typed { value, spec: self.specs[value.index].clone() };
            let operands = formula.inputs.iter().map(|it| it.value).collect();
            let (chain, results) = (formula.chain(&results), results.iter().map(typed).collect());
            Some(node.beside(kernel(chain, 0), operands, results))
        };
        self.nodes.iter().enumerate().filter_map(at).collect()
    }
}

/// Whether one kernel can give these results of a formula.
fn fits(formula: &Formula, results: &[(Value, usize)]) -> bool {
    let is_repeated = |at: usize| results[..at].iter().any(|it| it.1 == results[at].1);
    formula.inputs.len() <= Chain::MOST_INPUTS
        && formula.links.len() <= Chain::MOST_LINKS
        && results.len() <= Chain::MOST_RESULTS
        && !(0..results.len()).any(is_repeated)
}

/// A CPU computes the others one element at a time.
fn is_cheap(formula: &Formula) -> bool {
    let is_slow =
        |it| matches!(it, Link::Unary(Unary::Sin | Unary::Cos, _) | Link::Binary(Binary::Pow, ..));
    !formula.functions().any(is_slow)
}
