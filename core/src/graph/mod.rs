//! Compiled functions: capturing ops into a graph, improving the graph, and running it.

mod capture;
mod compile;
pub(crate) mod control;
mod dry_run;
mod execute;
mod function;
mod fuse;
mod hoist;
mod inline;
mod ledger;
mod lower;
mod overlap;
mod prefetch;
mod prune;
mod schedule;
mod simplify;
mod text;
pub(crate) mod trace;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

pub(crate) use capture::{Aliases, Frame, Scopes};
pub use compile::{Compiled, compile};
pub use dry_run::{PhaseCost, StepCost, dry_run};
pub(crate) use execute::ASSUMED_TRIPS;
pub use function::recompute;
pub use ledger::{Activations, BytesByKind, MemoryKind, Phase};
pub(crate) use prune::prune;
pub(crate) use schedule::Task;
pub use schedule::{PipelineSchedule, Timetable};

use crate::ops::Op;
use crate::ops::intrinsic::Intrinsic;
use crate::spmd::layout::Spec;
use crate::spmd::subject::Subject;
use crate::spmd::watch::Policy;
use crate::spmd::world::Call;
use crate::{Error, Tensor};

/// Names a parameter of a block, or a result of a node. Lowering numbers them from zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value {
    /// The frame in which it was captured.
    pub(crate) frame: u64,
    pub(crate) index: usize,
}

#[derive(Clone)]
pub(crate) struct Typed {
    pub value: Value,
    pub spec: Arc<Spec>,
}

/// Nodes in the order in which they run. They may use the values of the blocks around them.
#[derive(Clone, Default)]
pub(crate) struct Block {
    pub params: Vec<Typed>,
    pub nodes: Vec<Node>,
    pub results: Vec<Value>,
    /// Lowering lists the values that nothing needs once the block has given its results.
    pub releases: Vec<Value>,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub action: Action,
    pub operands: Vec<Value>,
    pub results: Vec<Typed>,
    pub call: Option<Call>,
    pub policy: Policy,
    pub task: Option<Task>,
    /// It gives the same in each iteration of a loop, which keeps its results from its first run.
    pub once: bool,
    /// Lowering lists the values that nothing needs once the node has its operands, and those
    /// that nothing needs once it has run.
    pub consumes: Vec<Value>,
    pub releases: Vec<Value>,
}

#[derive(Clone)]
pub(crate) enum Action {
    Constant(Box<Tensor>),
    /// The last `symbols` operands are numbers that the op's attributes wait for. Unless it is
    /// `sized`, some size is unknown, so types and placements are settled when it runs.
    Kernel {
        op: Arc<dyn Op>,
        symbols: usize,
        sized: bool,
    },
    Intrinsic(Arc<dyn Intrinsic>),
    /// Stops the gradient. Only a trace has it, since other graphs have their gradients already.
    Detach,
    /// Brings a value to the placements of the result. A `transient` one gathers a parameter for
    /// one use, and only prefetching may make it live longer.
    Move {
        transient: bool,
    },
    /// Brings values to the meshes of the results, which are other stages of a pipeline.
    Send,
    /// Both blocks take the number of the iteration, and the variables. The body gives the
    /// variables anew, then values to collect. The node gives the last variables, an array of each
    /// collected value, and the number of iterations.
    Loop {
        test: Block,
        body: Block,
    },
    /// Runs the block that the operand counts to.
    Branch(Vec<Block>),
    /// Runs a block that shares no work with the rest of the graph.
    Call(Block),
    /// Runs each body on its micro-batches, in the order of the timetable. A body takes the number of
    /// the micro-batch and what the one before has given, and the last gives the node's results.
    MicroBatches {
        bodies: Vec<Block>,
        runs: Vec<Range<usize>>,
        timetable: Timetable,
    },
    /// Starts to sum or to gather several values in one collective. Its results are used by a `Wait`
    /// alone, and if it `overlaps`, other nodes stand before that.
    Start {
        overlaps: bool,
        /// Those of all its values, which ranks compare.
        lines: Subject,
    },
    /// Gives what a `Start` has moved.
    Wait,
}

impl Node {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        let (first, rest) = match &self.action {
            Action::Loop { test, body } => (Some(test), std::slice::from_ref(body)),
            Action::Branch(all) | Action::MicroBatches { bodies: all, .. } => (None, &all[..]),
            Action::Call(block) => (Some(block), &[][..]),
            _ => (None, &[][..]),
        };
        first.into_iter().chain(rest)
    }

    pub fn blocks_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        let (first, rest) = match &mut self.action {
            Action::Loop { test, body } => (Some(test), std::slice::from_mut(body)),
            Action::Branch(all) | Action::MicroBatches { bodies: all, .. } => (None, &mut all[..]),
            Action::Call(block) => (Some(block), &mut [][..]),
            _ => (None, &mut [][..]),
        };
        first.into_iter().chain(rest)
    }

    /// Itself, and then the nodes within it, in the order of the program.
    pub fn nested(&self) -> Vec<&Node> {
        let inner = self.blocks().flat_map(|block| &block.nodes).flat_map(Node::nested);
        [self].into_iter().chain(inner).collect()
    }

    /// The values from outside that its blocks use.
    pub fn borrowed(&self) -> BTreeSet<Value> {
        self.blocks().flat_map(Block::free_values).collect()
    }

    /// Its operands, without the numbers that an op's attributes wait for.
    pub fn tensor_operands(&self) -> &[Value] {
        let symbols = if let Action::Kernel { symbols, .. } = self.action { symbols } else { 0 };
        &self.operands[..self.operands.len() - symbols]
    }

    /// Its operands, and what its blocks borrow.
    pub fn uses(&self) -> impl Iterator<Item = Value> {
        self.operands.iter().copied().chain(self.borrowed())
    }

    pub fn values(&self) -> impl Iterator<Item = Value> {
        self.results.iter().map(|result| result.value)
    }

    pub fn has_effect(&self) -> bool {
        matches!(&self.action, Action::Intrinsic(intrinsic) if intrinsic.has_effect())
            || self.blocks().flat_map(|block| &block.nodes).any(Node::has_effect)
    }

    /// Gives an error the op and line of the call that made the node.
    pub fn blame(&self, error: Error) -> Error {
        self.call.into_iter().fold(error, |error, call| call.blame(error))
    }

    /// Whether the program has asked for its transfers.
    pub fn is_allowed(&self) -> bool {
        self.policy == Policy::Allowed || self.call.is_some_and(|call| call.allowed)
    }

    /// A node that stands where this one does in the program.
    pub fn beside(&self, action: Action, operands: Vec<Value>, results: Vec<Typed>) -> Node {
        let (consumes, releases) = (Vec::new(), Vec::new());
        Node { action, operands, results, consumes, releases, ..*self }
    }
}

impl Block {
    /// Its parameters and the results of its own nodes.
    pub fn defined(&self) -> impl Iterator<Item = &Typed> {
        self.params.iter().chain(self.nodes.iter().flat_map(|node| &node.results))
    }

    /// The error that it ends with, if it is an arm whose ops cannot take their operands.
    pub fn failure(&self) -> Option<&Error> {
        self.nodes.iter().find_map(|node| match &node.action {
            Action::Intrinsic(intrinsic) => intrinsic.failure(),
            _ => None,
        })
    }

    /// The values of the blocks around it that it uses.
    pub fn free_values(&self) -> BTreeSet<Value> {
        let mut used: BTreeSet<Value> = self.nodes.iter().flat_map(Node::uses).collect();
        used.extend(&self.results);
        for typed in self.defined() {
            used.remove(&typed.value);
        }
        used
    }

    /// Has each use of a value take the one that it is mapped to, for as long as there is one.
    pub fn rename(&mut self, names: &BTreeMap<Value, Value>) {
        self.for_each_block(&mut |block| {
            let uses = block.nodes.iter_mut().flat_map(|node| &mut node.operands);
            for value in uses.chain(&mut block.results) {
                while let Some(&name) = names.get(value) {
                    *value = name;
                }
            }
        });
    }

    /// Calls `pass` on each block within this one, innermost first, and then on this one.
    pub fn for_each_block(&mut self, pass: &mut dyn FnMut(&mut Block)) {
        for block in self.nodes.iter_mut().flat_map(Node::blocks_mut) {
            block.for_each_block(pass);
        }
        pass(self);
    }

    /// How often each of the graph's `count` values is an operand or a result, in any block.
    pub fn count_uses(&mut self, count: usize) -> Vec<usize> {
        let mut uses = vec![0; count];
        self.for_each_block(&mut |block| {
            let operands = block.nodes.iter().flat_map(|node| &node.operands);
            operands.chain(&block.results).for_each(|value| uses[value.index] += 1);
        });
        uses
    }
}
