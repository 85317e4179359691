//! Carries out a sketch on placed tensors, op by op, as a plan directs.

use std::collections::{BTreeMap, BTreeSet};

use super::{Sketch, is_detach, is_directed, last_uses, name};
use crate::apply::{apply_on, latest_mesh};
use crate::graph::{Action, Block, Node, Value};
use crate::late::Late;
use crate::ops::with_late_numbers;
use crate::routine::perform_all;
use crate::{Placement, Result, Tensor, array, recompute, switch, while_loop};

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

type Tensors = BTreeMap<Value, Tensor>;

impl Sketch {
    /// Gives the function's results. The segments in `recomputed` keep nothing for the gradient.
    ///
    /// The directives only say where things lie. If they are for other ops than these, each op
    /// chooses for itself.
    pub fn replay(
        &self,
        inputs: Vec<Tensor>,
        directives: &[Directive],
        recomputed: &[usize],
    ) -> Result<Vec<Tensor>> {
        let mut directed = Vec::new();
        list_directed(&self.block, &mut directed);
        let fits = directed.len() == directives.len()
            && directed.iter().zip(directives).all(|(node, directive)| name(node) == directive.op);
        let firsts =
            directed.iter().filter(|_| fits).map(|node| node.results.first().map(|it| it.value));
        let player = Player {
            sketch: self,
            directives: firsts
                .zip(directives)
                .filter_map(|(value, it)| Some((value?, it)))
                .collect(),
        };

        let mut last_use = last_uses(&self.block);
        last_use.extend(self.block.results.iter().map(|&value| (value, usize::MAX)));
        let mut tensors =
            Tensors::from_iter(self.block.params.iter().map(|it| it.value).zip(inputs));
        for (index, range) in self.segments.iter().enumerate() {
            let nodes = &self.block.nodes[range.clone()];
            let used = BTreeSet::from_iter(nodes.iter().flat_map(Node::uses));
            let given = Tensors::from_iter(
                used.iter().filter_map(|&it| Some((it, tensors.get(&it)?.clone()))),
            );
            let lives_on =
                |value: &Value, from: usize| last_use.get(value).is_some_and(|&last| last >= from);
            used.iter()
                .filter(|it| !lives_on(it, range.end))
                .for_each(|it| drop(tensors.remove(it)));
            let outputs = Vec::from_iter(
                nodes.iter().flat_map(Node::values).filter(|it| lives_on(it, range.end)),
            );
            let play = |mut tensors: Tensors| {
                for (position, node) in range.clone().zip(nodes) {
                    player.node(node, &mut tensors)?;
                    node.uses()
                        .filter(|it| !lives_on(it, position + 1))
                        .for_each(|it| drop(tensors.remove(&it)));
                }
                Ok(player.look_up(&outputs, &tensors))
            };
            let results = match recomputed.contains(&index) {
                true => recompute(&Late::Known(0).tensor(&self.mesh), |_| play(given))?,
                false => play(given)?,
            };
            tensors.extend(outputs.iter().copied().zip(results));
        }
        Ok(player.look_up(&self.block.results, &tensors))
    }
}

fn list_directed<'a>(block: &'a Block, list: &mut Vec<&'a Node>) {
    for node in &block.nodes {
        list.extend(is_directed(node).then_some(node));
        node.blocks().for_each(|block| list_directed(block, list));
    }
}

struct Player<'a> {
    sketch: &'a Sketch,
    /// By the first result of their nodes.
    directives: BTreeMap<Value, &'a Directive>,
}

impl Player<'_> {
    /// A value that the sketch lacks is one of the graph around it.
    fn look_up(&self, values: &[Value], tensors: &Tensors) -> Vec<Tensor> {
        let mesh = &self.sketch.mesh;
        let outer = |value| {
            mesh.world().captured(value).unwrap_or_else(|_| Late::Captured(value).tensor(mesh))
        };
        values
            .iter()
            .map(|value| tensors.get(value).cloned().unwrap_or_else(|| outer(*value)))
            .collect()
    }

    fn block(
        &self,
        block: &Block,
        arguments: Vec<Tensor>,
        around: &Tensors,
    ) -> Result<Vec<Tensor>> {
        let mut tensors = around.clone();
        tensors.extend(block.params.iter().map(|it| it.value).zip(arguments));
        block.nodes.iter().try_for_each(|node| self.node(node, &mut tensors))?;
        Ok(self.look_up(&block.results, &tensors))
    }

    fn node(&self, node: &Node, tensors: &mut Tensors) -> Result<()> {
        let (mesh, world) = (&self.sketch.mesh, self.sketch.mesh.world());
        let directive = node.values().next().and_then(|first| self.directives.get(&first));
        let (before, after) =
            directive.map_or((&[][..], &[][..]), |it| (&it.operands, &it.results));
        let mut operands = self.look_up(&node.operands, tensors);
        let _call = node.call.map(|call| world.enter(call));
        let results = world.with_policy(node.policy, || match &node.action {
            Action::Constant(tensor) => Ok(vec![Tensor::clone(tensor)]),
            Action::Kernel { op, late, .. } => {
                let op = with_late_numbers(op, operands.drain(operands.len() - late..))?;
                let mesh = latest_mesh(&operands).unwrap_or(mesh).clone();
                let operands =
                    operands.into_iter().map(|it| it.sent_to(&mesh)).collect::<Result<_>>()?;
                placed(apply_on(&mesh, op, placed(operands, before)?)?, after)
            }
            Action::Routine(_) if is_detach(node) => Ok(vec![operands[0].detach()]),
            Action::Routine(routine) => perform_all(routine.clone(), operands),
            Action::Loop { test, body } => {
                let count = operands.len();
                let arrays = node.results[count..body.results.len()].iter();
                let mut variables = vec![Late::Known(0).tensor(mesh)];
                variables.extend(
                    placed(operands, after)?
                        .into_iter()
                        .chain(arrays.map(|it| array::empty(it.spec.outline()))),
                );
                let goes_on =
                    |all: &Vec<Tensor>| self.block(test, all[..=count].to_vec(), tensors)?[0].ne(0);
                let step = |mut all: Vec<Tensor>| {
                    let (arrays, trips) = (all.split_off(count + 1), all[0].clone());
                    let mut next = placed(self.block(body, all, tensors)?, after)?;
                    for (item, array) in next[count..].iter_mut().zip(arrays) {
                        *item = array::write(&array, Late::held_by(&trips)?, item)?;
                    }
                    Ok([vec![(trips + 1)?], next].concat())
                };
                let mut results = while_loop(variables, goes_on, step)?;
                results.rotate_left(1);
                Ok(results)
            }
            Action::Branch(arms) => {
                let (last, cases) = (arms.len() - 1, Vec::from_iter(0..arms.len() as i64 - 1));
                let arm = |case: Option<i64>| &arms[case.map_or(last, |it| it as usize)];
                switch(&operands[0], &cases, |case| {
                    placed(self.block(arm(case), Vec::new(), tensors)?, after)
                })
            }
            Action::Call(block) => {
                recompute(&Late::Known(0).tensor(mesh), |_| self.block(block, operands, tensors))
            }
            // The ops say where their operands go.
            _ => Ok(operands),
        });
        let results = results
            .map_err(|error| node.call.into_iter().fold(error, |error, call| call.blame(error)))?;
        tensors.extend(node.values().zip(results));
        Ok(())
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
