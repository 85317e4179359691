//! Carries out a trace on placed tensors, op by op, as a plan directs.

use std::collections::{BTreeMap, BTreeSet};

use super::{Directive, MicroBatch, Trace, is_detach, last_uses};
use crate::error::ensure;
use crate::graph::{Action, Block, Node, Typed, Value};
use crate::ops::apply::{apply_on, latest_mesh};
use crate::ops::intrinsic::perform_all;
use crate::ops::with_symbols;
use crate::spmd::layout::Spec;
use crate::tensor::array;
use crate::tensor::symbolic::SymInt;
use crate::{Placement, Result, Tensor, recompute, switch, while_loop};

type Tensors = BTreeMap<Value, Tensor>;

impl Trace {
    /// Gives the function's results, or a micro-batch's terms of them. The directives only say where
    /// things lie. The segments in `recomputed` keep nothing for the gradient.
    pub fn replay(
        &self,
        inputs: Vec<Tensor>,
        directives: &[Directive],
        recomputed: &[usize],
        micro_batch: Option<MicroBatch>,
    ) -> Result<Vec<Tensor>> {
        let count = self.segments.len();
        for segment in recomputed {
            ensure!(
                *segment < count,
                "plan: it recomputes segment {segment}, but the loss has {count}"
            );
        }
        let player = Player { trace: self, directives: self.directed(directives)?, micro_batch };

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
                true => recompute(&SymInt::Known(0).tensor(&self.mesh), |_| play(given))?,
                false => play(given)?,
            };
            tensors.extend(outputs.iter().copied().zip(results));
        }
        let results = player.look_up(&self.block.results, &tensors);
        match &player.micro_batch {
            Some(micro_batch) => micro_batch.results(&self.block.results, results),
            None => Ok(results),
        }
    }
}

struct Player<'a> {
    trace: &'a Trace,
    /// By the first result of their nodes.
    directives: BTreeMap<Value, &'a Directive>,
    micro_batch: Option<MicroBatch<'a>>,
}

impl Player<'_> {
    /// A value that the trace lacks is one of the graph around it.
    fn look_up(&self, values: &[Value], tensors: &Tensors) -> Vec<Tensor> {
        let mesh = &self.trace.mesh;
        let outer = |value| {
            mesh.world().captured(value).unwrap_or_else(|_| SymInt::Captured(value).tensor(mesh))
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
        if let Some(error) = block.failure() {
            return Err(error.clone());
        }
        let mut tensors = around.clone();
        tensors.extend(block.params.iter().map(|it| it.value).zip(arguments));
        block.nodes.iter().try_for_each(|node| self.node(node, &mut tensors))?;
        Ok(self.look_up(&block.results, &tensors))
    }

    /// Plays a block whose results become those of its node.
    fn giving_block(
        &self,
        node: &Node,
        block: &Block,
        arguments: Vec<Tensor>,
        around: &Tensors,
    ) -> Result<Vec<Tensor>> {
        let results = self.block(block, arguments, around)?;
        match &self.micro_batch {
            Some(micro_batch) => micro_batch.results_of_block(node, &block.results, results),
            None => Ok(results),
        }
    }

    fn node(&self, node: &Node, tensors: &mut Tensors) -> Result<()> {
        let (mesh, world) = (&self.trace.mesh, self.trace.mesh.world());
        let directive = node.values().next().and_then(|first| self.directives.get(&first));
        let (before, after) =
            directive.map_or((&[][..], &[][..]), |it| (&it.operands, &it.results));
        let mut operands = self.look_up(&node.operands, tensors);
        let _call = node.call.map(|call| world.enter(call));
        if let Some(micro_batch) = &self.micro_batch {
            operands = micro_batch.operands(node, operands)?;
        }
        let results = world.with_policy(node.policy, || match &node.action {
            Action::Constant(tensor) => Ok(vec![Tensor::clone(tensor)]),
            Action::Kernel { op, symbols, .. } => {
                let op = with_symbols(op, operands.drain(operands.len() - symbols..))?;
                let mesh =
                    latest_mesh(&operands).unwrap_or(&node.results[0].spec.layout.mesh).clone();
                let operands =
                    operands.into_iter().map(|it| it.sent_to(&mesh)).collect::<Result<_>>()?;
                let operands = placed(operands, before)?;
                let apply = |op, operands| apply_on(&mesh, op, operands);
                let results = match &self.micro_batch {
                    Some(it) => {
                        it.apply(node, &op, &self.trace.operand_types(node), operands, apply)
                    }
                    None => apply(op, operands),
                };
                placed(results?, after)
            }
            Action::Intrinsic(_) if is_detach(node) => Ok(vec![operands[0].detach()]),
            Action::Intrinsic(intrinsic) => perform_all(intrinsic.clone(), operands),
            Action::Loop { test, body } => {
                let count = operands.len();
                let arrays = node.results[count..body.results.len()].iter();
                let empty = |it: &Typed| {
                    let own =
                        self.micro_batch.as_ref().map(|part| part.type_of(it.value, &it.spec.ty));
                    let ty = own.unwrap_or_else(|| it.spec.ty.outline());
                    array::empty(Spec { ty, layout: it.spec.layout.clone() })
                };
                let mut variables = vec![SymInt::Known(0).tensor(mesh)];
                variables.extend(placed(operands, after)?.into_iter().chain(arrays.map(empty)));
                let goes_on =
                    |all: &Vec<Tensor>| self.block(test, all[..=count].to_vec(), tensors)?[0].ne(0);
                let step = |mut all: Vec<Tensor>| {
                    let (arrays, trips) = (all.split_off(count + 1), all[0].clone());
                    let mut next = placed(self.giving_block(node, body, all, tensors)?, after)?;
                    for (item, array) in next[count..].iter_mut().zip(arrays) {
                        *item = array::write(&array, SymInt::held_by(&trips)?, item)?;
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
                    placed(self.giving_block(node, arm(case), Vec::new(), tensors)?, after)
                })
            }
            Action::Call(block) => {
                recompute(&SymInt::Known(0).tensor(mesh), |_| self.block(block, operands, tensors))
            }
            Action::Send if node.call.is_some_and(|call| call.op == "to_mesh") => {
                Ok(vec![operands.swap_remove(0).sent_to(&node.results[0].spec.layout.mesh)?])
            }
            // The ops say where their operands go.
            _ => Ok(operands),
        });
        let results = results.map_err(|error| node.blame(error))?;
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
