//! Runs a lowered graph.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Action, Block, Node, Typed, Value};
use crate::ops::apply::{apply_on, compute};
use crate::ops::with_symbols;
use crate::spmd::bucket::Sums;
use crate::spmd::layout::Spec;
use crate::spmd::stage::send;
use crate::tensor::array::{self, Items};
use crate::tensor::symbolic::SymInt;
use crate::{Result, Tensor, World};

/// How often a loop is taken to run, where that depends on values that a plan cannot know.
pub(crate) const ASSUMED_TRIPS: usize = 8;

/// A loop whose test has come from such a value may never end.
const MOST_GUESSED_TRIPS: i64 = 1 << 12;

type Observer<'a> = &'a mut dyn FnMut(&Node, Option<usize>);

/// A graph whose values are numbered from zero, and whose nodes say when each is last needed.
pub(crate) struct Program {
    pub(super) block: Block,
    pub(super) values: usize,
}

impl Program {
    pub fn block(&self) -> &Block {
        &self.block
    }

    pub fn run(&self, world: &World, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.run_observed(world, arguments, &mut |_, _| {})
    }

    /// Shows `observer` each node of the outermost block once it has run, with the stage of its
    /// first operand.
    pub fn run_observed(
        &self,
        world: &World,
        arguments: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let mut machine = Machine { world, slots: vec![None; self.values], sums: VecDeque::new() };
        let results = machine.observed(&self.block, arguments, observer);
        world.finish_background();
        results
    }
}

struct Machine<'a> {
    world: &'a World,
    slots: Vec<Option<Tensor>>,
    /// The sums that have been started, and the first value that each will give.
    sums: VecDeque<(Value, Sums)>,
}

impl Machine<'_> {
    fn block(&mut self, block: &Block, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.observed(block, arguments, &mut |_, _| {})
    }

    fn observed(
        &mut self,
        block: &Block,
        arguments: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        self.store(&block.params, arguments);
        for node in &block.nodes {
            if node.once && self.slots[node.results[0].value.index].is_some() {
                self.forget(&node.consumes);
                continue;
            }
            let first = node.operands.first().and_then(|value| self.slots[value.index].as_ref());
            let source = first.and_then(|operand| operand.mesh().stage_index());
            let _call = node.call.map(|call| self.world.enter(call));
            let results = self.world.with_policy(node.policy, || self.node(node));
            let results = results
                .or_else(|error| {
                    self.stand_ins(node).filter(|_| error.can_wait()).unwrap_or(Err(error))
                })
                .map_err(|error| node.blame(error))?;
            self.store(&node.results, results);
            self.forget(&node.releases);
            observer(node, source);
        }
        let results = self.load(&block.results);
        self.forget(&block.releases);
        Ok(results)
    }

    fn node(&mut self, node: &Node) -> Result<Vec<Tensor>> {
        if let Action::Wait = node.action {
            let started = self.sums.iter().position(|(first, _)| *first == node.operands[0]);
            let (_, sums) =
                started.and_then(|it| self.sums.remove(it)).expect("a sum precedes its wait");
            return sums.wait();
        }
        let mut operands = self.load(&node.operands);
        self.forget(&node.consumes);
        match &node.action {
            Action::Constant(tensor) => Ok(vec![Tensor::clone(tensor)]),
            Action::Kernel { op, symbols, sized } => {
                let op = with_symbols(op, operands.drain(operands.len() - symbols..))?;
                let mesh = &node.results[0].spec.layout.mesh;
                match sized {
                    true => compute(mesh, &*op, operands, &specs(&node.results)),
                    false => as_promised(apply_on(mesh, op, operands)?, node),
                }
            }
            Action::Intrinsic(intrinsic) => as_promised(intrinsic.evaluate(operands)?, node),
            Action::Move { .. } => as_promised(operands, node),
            Action::Send => {
                send(operands, &Vec::from_iter(node.results.iter().map(|it| &it.spec.layout.mesh)))
            }
            Action::Loop { test, body } => self.repeat(node, test, body, operands),
            Action::Branch(arms) => self.block(&arms[operands[0].integer()? as usize], Vec::new()),
            Action::Call(block) => self.block(block, operands),
            Action::Sum { overlaps, lines } => {
                let _subject = self.world.concern(|it| it.and_subject(*lines));
                let sums = Sums::start(operands, specs(&node.results), *overlaps)?;
                self.sums.push_back((node.results[0].value, sums));
                Ok(Vec::new())
            }
            Action::Wait => unreachable!("it is handled above"),
        }
    }

    /// Once a meta has made up a value, an error may come from that alone, as when a made-up size
    /// is zero. So the run goes on with results of the right types, which count as made up too.
    fn stand_ins(&self, node: &Node) -> Option<Result<Vec<Tensor>>> {
        let stand_in = |Typed { spec, .. }: &Typed| match spec.ty.is_array() {
            true => Ok(array::empty(spec.outline())),
            false => spec.layout.zeros(spec.ty.shape.assuming(1), spec.ty.dtype),
        };
        (self.world.guesses() > 0).then(|| {
            self.world.count_read();
            node.results.iter().map(stand_in).collect()
        })
    }

    fn repeat(
        &mut self,
        node: &Node,
        test: &Block,
        body: &Block,
        mut variables: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (count, mesh) = (variables.len(), &body.params[0].spec.layout.mesh);
        let mut collected = vec![Items::default(); body.results.len() - count];
        let mut trips = 0;
        loop {
            variables.insert(0, SymInt::Known(trips).tensor(mesh));
            let guesses = self.world.guesses();
            let goes_on = self.block(test, variables.clone())?[0].integer()? != 0;
            let goes_on = match self.world.guesses() {
                0 => goes_on,
                so_far if so_far == guesses => goes_on && trips < MOST_GUESSED_TRIPS,
                _ => trips < ASSUMED_TRIPS as i64,
            };
            if !goes_on {
                break;
            }
            variables = self.block(body, variables)?;
            collected
                .iter_mut()
                .zip(variables.drain(count..))
                .for_each(|(all, item)| all.push(item));
            trips += 1;
        }
        let trips = variables.remove(0);
        let arrays = node.results[count..].iter().zip(collected);
        variables.extend(arrays.map(|(result, items)| array::holding(result.spec.clone(), items)));
        variables.push(trips);
        Ok(variables)
    }

    fn load(&self, values: &[Value]) -> Vec<Tensor> {
        let load =
            |value: &Value| self.slots[value.index].clone().expect("a value precedes its uses");
        values.iter().map(load).collect()
    }

    fn store(&mut self, names: &[Typed], tensors: Vec<Tensor>) {
        for (name, tensor) in names.iter().zip(tensors) {
            self.slots[name.value.index] = Some(Tensor { compute: None, ..tensor });
        }
    }

    fn forget(&mut self, values: &[Value]) {
        values.iter().for_each(|value| self.slots[value.index] = None);
    }
}

fn specs(results: &[Typed]) -> Vec<Arc<Spec>> {
    results.iter().map(|result| result.spec.clone()).collect()
}

/// Moves results to the layouts that the rest of the graph was solved for.
fn as_promised(results: Vec<Tensor>, node: &Node) -> Result<Vec<Tensor>> {
    let place = |(result, promise): (Tensor, &Typed)| match result.number() {
        // A number on the host serves any mesh.
        Some(_) if *result.mesh() != promise.spec.layout.mesh => Ok(result),
        _ => result.laid_out(&promise.spec.layout),
    };
    results.into_iter().zip(&node.results).map(place).collect()
}
