//! Runs a graph: a lowered one as it stands, or a trace where a [`Placer`] puts its values.

mod micro_batches;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use oarlock_kernels::MemoryPlan;

use super::control::{switch, while_loop};
use super::{Action, Block, Node, Typed, Value, recompute};
use crate::ops::apply::{apply_on, compute};
use crate::ops::intrinsic::perform_all;
use crate::ops::{Op, with_symbols};
use crate::spmd::bucket::InFlight;
use crate::spmd::layout::Spec;
use crate::spmd::stage::send;
use crate::spmd::world::defer;
use crate::tensor::array::{self, Items};
use crate::tensor::symbolic::SymInt;
use crate::{Result, Tensor, World};

/// How often a loop is taken to run, where that depends on values that a plan cannot know.
pub(crate) const ASSUMED_TRIPS: usize = 8;

/// A loop whose test has come from such a value may never end.
const MOST_GUESSED_TRIPS: i64 = 1 << 12;

type Observer<'a, 'b> = Option<&'a mut (dyn FnMut(&Node, Option<usize>) + 'b)>;

/// A graph whose values are numbered from zero, and whose nodes say when each is last needed.
pub(crate) struct Program {
    pub(super) block: Block,
    pub(super) values: usize,
    pub(super) memory: MemoryPlan,
}

impl Program {
    pub fn run(&self, world: &World, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let run = || self.run_observed(world, arguments, None);
        world.device().with_memory_plan(&self.memory, run)
    }

    /// Shows `observer` each node of the outermost block once it has run, with the stage of its
    /// first operand. Of micro-batches that share a body, it then runs and shows only the first.
    pub fn run_observed(
        &self,
        world: &World,
        arguments: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        // This lets the back end check the graph's collectives once. It does not communicate.
        world.communicator().enter_graph(std::ptr::from_ref(self).addr());
        let _leave = defer(|| world.communicator().leave_graph());
        let mut executor = Executor::new(world, self.values, None);
        executor.store(&self.block.params, arguments);
        let outcome = executor.nodes(&self.block.nodes, observer);
        world.finish_background();
        outcome.map(|()| executor.load(&self.block.results))
    }
}

/// Says where the values of a trace lie. A trace runs through the tensors' own ops, which insert
/// the transfers, so that it can be differentiated and captured like the code that it came from.
pub(super) trait Placer {
    /// The operands as a node takes them.
    fn operands(&self, node: &Node, operands: Vec<Tensor>) -> Result<Vec<Tensor>>;

    fn apply(&self, node: &Node, op: Arc<dyn Op>, operands: Vec<Tensor>) -> Result<Vec<Tensor>>;

    /// What a block of a loop or a branch has given, as the node passes it on.
    fn results(&self, node: &Node, block: &Block, results: Vec<Tensor>) -> Result<Vec<Tensor>>;

    /// The array in which a loop starts to collect one of its results.
    fn empty_array(&self, result: &Typed) -> Tensor;
}

pub(super) struct Executor<'a> {
    world: &'a World,
    slots: Vec<Option<Tensor>>,
    /// The collectives that have been started, and the first value that each will give.
    in_flight: VecDeque<(Value, InFlight)>,
    placer: Option<&'a dyn Placer>,
}

impl<'a> Executor<'a> {
    pub fn new(world: &'a World, values: usize, placer: Option<&'a dyn Placer>) -> Executor<'a> {
        Executor { world, slots: vec![None; values], in_flight: VecDeque::new(), placer }
    }

    fn block(&mut self, block: &Block, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.store(&block.params, arguments);
        self.nodes(&block.nodes, None)?;
        let results = self.load(&block.results);
        self.forget(&block.releases);
        Ok(results)
    }

    pub fn nodes(&mut self, nodes: &[Node], mut observer: Observer) -> Result<()> {
        for node in nodes {
            if node.once && self.has(node.results[0].value) {
                self.forget(&node.consumes);
                continue;
            }
            if let Action::MicroBatches { bodies, runs, timetable } = &node.action {
                let results =
                    self.micro_batches(bodies, runs, timetable, observer.as_deref_mut())?;
                self.store(&node.results, results);
                self.forget(&node.consumes);
                self.forget(&node.releases);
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
            observer.iter_mut().for_each(|observe| observe(node, source));
        }
        Ok(())
    }

    fn node(&mut self, node: &Node) -> Result<Vec<Tensor>> {
        if let Action::Wait = node.action {
            let started = self.in_flight.iter().position(|(first, _)| *first == node.operands[0]);
            let (_, started) = started
                .and_then(|it| self.in_flight.remove(it))
                .expect("a start precedes its wait");
            return started.wait();
        }
        let mut operands = self.load(&node.operands);
        self.forget(&node.consumes);
        if let Some(placer) = self.placer {
            operands = placer.operands(node, operands)?;
        }
        let mesh = || &node.results[0].spec.layout.mesh;
        match (&node.action, self.placer) {
            (Action::Constant(tensor), _) => Ok(vec![Tensor::clone(tensor)]),
            (Action::Kernel { op, symbols, sized }, placer) => {
                let op = with_symbols(op, operands.drain(operands.len() - symbols..))?;
                match placer {
                    Some(placer) => placer.apply(node, op, operands),
                    None if *sized => compute(mesh(), &*op, operands, &specs(&node.results)),
                    None => as_promised(apply_on(mesh(), op, operands)?, node),
                }
            }
            (Action::Intrinsic(it), None) => as_promised(it.evaluate(operands)?, node),
            (Action::Intrinsic(it), Some(_)) => perform_all(it.clone(), operands),
            (Action::Detach, _) => Ok(vec![operands[0].detach()]),
            (Action::Move { .. }, None) => as_promised(operands, node),
            (Action::Send, None) => {
                send(operands, &Vec::from_iter(node.results.iter().map(|it| &it.spec.layout.mesh)))
            }
            (Action::Send, Some(_)) => Ok(vec![operands.swap_remove(0).sent_to(mesh())?]),
            // The ops say anew where their operands go.
            (Action::Move { .. }, Some(_)) => Ok(operands),
            (Action::Loop { test, body }, None) => self.repeat(node, test, body, operands),
            (Action::Loop { test, body }, Some(placer)) => {
                self.retrace_loop(placer, node, [test, body], operands)
            }
            (Action::Branch(arms), None) => {
                self.block(&arms[operands[0].integer()? as usize], Vec::new())
            }
            (Action::Branch(arms), Some(placer)) => {
                let last = arms.len() as i64 - 1;
                switch(&operands[0], &Vec::from_iter(0..last), |case| {
                    let arm = &arms[case.unwrap_or(last) as usize];
                    arm.failure().map_or(Ok(()), |error| Err(error.clone()))?;
                    placer.results(node, arm, self.block(arm, Vec::new())?)
                })
            }
            (Action::Call(block), None) => self.block(block, operands),
            (Action::Call(block), Some(_)) => {
                recompute(&SymInt::Known(0).tensor(mesh()), |_| self.block(block, operands))
            }
            (Action::Start { overlaps, lines }, _) => {
                let _subject = self.world.concern(|it| it.and_subject(*lines));
                let started = InFlight::start(operands, specs(&node.results), *overlaps)?;
                self.in_flight.push_back((node.results[0].value, started));
                Ok(Vec::new())
            }
            (Action::Wait | Action::MicroBatches { .. }, _) => unreachable!("it is handled above"),
        }
    }

    /// Once the meta device has made up a value, an error may come from that alone, as when a
    /// size is zero. So the run goes on with results of the right types, which count as made up too.
    fn stand_ins(&self, node: &Node) -> Option<Result<Vec<Tensor>>> {
        let stand_in = |Typed { spec, .. }: &Typed| match spec.ty.is_array() {
            true => Ok(array::empty(spec.outline())),
            false => spec.layout.zeros(spec.ty.shape.assuming(1), spec.ty.dtype),
        };
        // An arm that cannot run has no results of the right types, so its branch stands in for it.
        let ends_arm = matches!(&node.action, Action::Intrinsic(it) if it.failure().is_some());
        (self.placer.is_none() && self.world.guesses() > 0 && !ends_arm).then(|| {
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

    /// Its variables are the number of the iteration, the node's own, and the arrays that it fills.
    fn retrace_loop(
        &mut self,
        placer: &dyn Placer,
        node: &Node,
        [test, body]: [&Block; 2],
        operands: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (count, this) = (operands.len(), RefCell::new(self));
        let arrays =
            node.results[count..body.results.len()].iter().map(|it| placer.empty_array(it));
        let zero = SymInt::Known(0).tensor(&body.params[0].spec.layout.mesh);
        let variables = Vec::from_iter([zero].into_iter().chain(operands).chain(arrays));
        let goes_on =
            |all: &Vec<Tensor>| this.borrow_mut().block(test, all[..=count].to_vec())?[0].ne(0);
        let step = |mut all: Vec<Tensor>| {
            let (arrays, trips) = (all.split_off(count + 1), all[0].clone());
            let mut next = placer.results(node, body, this.borrow_mut().block(body, all)?)?;
            for (item, array) in next[count..].iter_mut().zip(arrays) {
                *item = array::write(&array, SymInt::held_by(&trips)?, item)?;
            }
            Ok([vec![(trips + 1)?], next].concat())
        };
        let mut results = while_loop(variables, goes_on, step)?;
        results.rotate_left(1);
        Ok(results)
    }

    pub fn has(&self, value: Value) -> bool {
        self.slots[value.index].is_some()
    }

    pub fn load(&self, values: &[Value]) -> Vec<Tensor> {
        let load =
            |value: &Value| self.slots[value.index].clone().expect("a value precedes its uses");
        values.iter().map(load).collect()
    }

    /// A lowered graph has the moves of its parameters already, so it drops their marks.
    pub fn store(&mut self, names: &[Typed], tensors: Vec<Tensor>) {
        for (name, mut tensor) in names.iter().zip(tensors) {
            tensor.compute.take_if(|_| self.placer.is_none());
            self.slots[name.value.index] = Some(tensor);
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
