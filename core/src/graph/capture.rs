//! While a frame is open, ops add nodes to it instead of running.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Action, Block, Node, Task, Typed, Value};
use crate::autodiff::{Question, Slot};
use crate::ops::Op;
use crate::spmd::layout::Spec;
use crate::spmd::world::defer;
use crate::tensor::Data;
use crate::tensor::symbolic::{Measure, SymInt, integer};
use crate::{Error, Result, Shape, Tensor, World};

/// What a world's ops take from the calls around them.
#[derive(Default)]
pub(crate) struct Scopes {
    frames: Vec<Frame>,
    aliases: Vec<Aliases>,
    /// Stands for the iterations of all the loops that are under way.
    iteration: Option<SymInt>,
    task: Option<Task>,
}

/// A block in the making.
#[derive(Default)]
pub(crate) struct Frame {
    /// Less than the id of every tape node that is recorded within it.
    pub id: u64,
    pub block: Block,
    pub is_trace: bool,
    /// The gradients that were taken within it.
    pub questions: Vec<Question>,
    values: usize,
}

/// While the gradient of a finished block is taken, what stands for each tensor that it kept.
/// One value may have been kept with several origins.
#[derive(Default)]
pub(crate) struct Aliases(BTreeMap<(Option<Value>, Option<Slot>), Tensor>);

impl Frame {
    pub fn new(world: &World) -> Frame {
        Frame { id: world.next_node_id(), ..Frame::default() }
    }

    fn fresh(&mut self, spec: Spec) -> Typed {
        self.values += 1;
        Typed { value: Value { frame: self.id, index: self.values }, spec: Arc::new(spec) }
    }

    /// Gives a new value a way to learn each size that is unknown. The nodes for that go into
    /// `after`, and are pruned unless something asks.
    fn measured(&mut self, mut spec: Spec, after: &mut Vec<Node>) -> Typed {
        let (value, mesh) = (self.fresh(spec.clone()).value, spec.layout.mesh.clone());
        if !spec.ty.is_array() && !spec.ty.shape.is_known() && spec.ty.extents.is_none() {
            let extent = |(dim, &size): (usize, &usize)| {
                if size != Shape::UNKNOWN {
                    return SymInt::size(size);
                }
                let (action, size) =
                    (Action::Intrinsic(Arc::new(Measure::Size(dim))), self.fresh(integer(&mesh)));
                after.push(node(mesh.world(), action, vec![value], vec![size.clone()]));
                SymInt::Captured(size.value)
            };
            spec.ty.extents =
                Some(Arc::new(spec.ty.shape.iter().enumerate().map(extent).collect()));
        }
        Typed { value, spec: Arc::new(spec) }
    }
}

impl Aliases {
    pub fn insert(&mut self, kept: &Tensor, stand_in: Tensor) {
        if let Some(value) = kept.value() {
            self.0.entry((Some(value), None)).or_insert_with(|| stand_in.detach());
        }
        self.0.insert(kept.identity(), stand_in);
    }
}

impl World {
    pub(crate) fn is_capturing(&self) -> bool {
        !self.scopes().frames.is_empty()
    }

    pub(crate) fn is_tracing(&self) -> bool {
        self.scopes().frames.iter().any(|frame| frame.is_trace)
    }

    pub(crate) fn in_task<T>(&self, task: Task, body: impl FnOnce() -> T) -> T {
        let outer = self.scopes().task.replace(task);
        let _leave = self.afterwards(|scopes| scopes.task = outer);
        body()
    }

    /// Runs `body` with `frame` open.
    pub(crate) fn within<T>(
        &self,
        frame: &mut Frame,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.scopes().frames.push(std::mem::take(frame));
        let _close = self.afterwards(|scopes| *frame = scopes.frames.pop().unwrap_or_default());
        body()
    }

    /// Tells every open frame of a gradient that is taken within it.
    pub(crate) fn note(&self, question: Question) {
        self.scopes().frames.iter_mut().for_each(|frame| frame.questions.push(question.clone()));
    }

    pub(crate) fn with_aliases<T>(&self, aliases: Aliases, body: impl FnOnce() -> T) -> T {
        self.scopes().aliases.push(aliases);
        let _forget = self.afterwards(|scopes| drop(scopes.aliases.pop()));
        body()
    }

    /// Zero outside any loop.
    pub(crate) fn iteration(&self) -> SymInt {
        self.scopes().iteration.unwrap_or(SymInt::Known(0))
    }

    pub(crate) fn in_iteration<T>(&self, iteration: SymInt, body: impl FnOnce() -> T) -> T {
        let outer = self.scopes().iteration.replace(iteration);
        let _leave = self.afterwards(|scopes| scopes.iteration = outer);
        body()
    }

    /// What stands for a tensor that a finished block kept. Any other stands for itself.
    pub(crate) fn resolve(&self, tensor: Tensor) -> Tensor {
        let (scopes, identity) = (self.scopes(), tensor.identity());
        match scopes.aliases.iter().rev().find_map(|aliases| aliases.0.get(&identity)) {
            Some(alias) => Tensor { compute: tensor.compute, ..alias.clone() },
            None => tensor,
        }
    }

    /// An op of a finished block's gradient, with what stands for its symbolic attributes.
    pub(crate) fn resolve_op(&self, op: Arc<dyn Op>, mesh: &crate::Mesh) -> Result<Arc<dyn Op>> {
        if self.scopes().aliases.is_empty() {
            return Ok(op);
        }
        Ok(op
            .bound(&mut |value| SymInt::held_by(&SymInt::Captured(value).tensor(mesh)))?
            .unwrap_or(op))
    }

    /// Adds a parameter to the open frame.
    pub(crate) fn parameter(&self, spec: Spec) -> Result<Tensor> {
        self.in_frame(|frame| {
            let mut sizes = Vec::new();
            let param = frame.measured(spec, &mut sizes);
            frame.block.params.push(param.clone());
            frame.block.nodes.append(&mut sizes);
            param.into()
        })
    }

    /// Adds a node to the open frame.
    pub(crate) fn record(
        &self,
        action: Action,
        operands: &[Tensor],
        results: Vec<Spec>,
    ) -> Result<Vec<Tensor>> {
        crate::progress::report_progress();
        let task = self.scopes().task;
        let mut node = node(self, action, self.values_of(operands)?, Vec::new());
        self.in_frame(|frame| {
            let mut sizes = Vec::new();
            node.results = results.into_iter().map(|it| frame.measured(it, &mut sizes)).collect();
            let results = node.results.iter().cloned().map(Tensor::from).collect();
            frame
                .block
                .nodes
                .extend([node].into_iter().chain(sizes).map(|node| Node { task, ..node }));
            results
        })
    }

    /// Adds to the results of the open frame.
    pub(crate) fn give(&self, results: &[Tensor]) -> Result<()> {
        let values = self.values_of(results)?;
        self.in_frame(|frame| frame.block.results.extend(values))
    }

    /// The same tensor, with a name of its own in the open frame if there is one.
    pub(crate) fn named(&self, tensor: Tensor) -> Result<Tensor> {
        if tensor.value().is_some() || !self.is_capturing() {
            return Ok(tensor);
        }
        let value = self.values_of(std::slice::from_ref(&tensor))?[0];
        Ok(Tensor { data: Data::Captured(value), ..tensor })
    }

    /// The spec of a value of a frame that is open.
    pub(crate) fn captured(&self, value: Value) -> Result<Tensor> {
        let scopes = self.scopes();
        let frame = scopes.frames.iter().find(|frame| frame.id == value.frame);
        let typed = frame.and_then(|frame| frame.block.defined().find(|it| it.value == value));
        typed.map(|typed| typed.clone().into()).ok_or_else(escaped)
    }

    /// Why a captured tensor cannot be read.
    pub(crate) fn unreadable(&self, value: Value) -> Error {
        match self.is_open(value) {
            true => Error::invalid(
                "a tensor has no value while its function is captured; return it, `print` it, or \
                 decide with `cond`",
            )
            .of_capture(),
            false => escaped(),
        }
    }

    fn is_open(&self, value: Value) -> bool {
        self.scopes().frames.iter().any(|frame| frame.id == value.frame)
    }

    /// A tensor that has a value already becomes a constant.
    fn values_of(&self, tensors: &[Tensor]) -> Result<Vec<Value>> {
        let value_of = |tensor: &Tensor| {
            if !tensor.mesh().world().is(self) {
                return Err(Error::invalid("a tensor belongs to another job"));
            }
            match tensor.value() {
                Some(value) if self.is_open(value) => Ok(value),
                Some(_) => Err(escaped()),
                None => {
                    let constant = Tensor::holding(tensor.spec.clone(), tensor.data.clone());
                    let spec = vec![Spec::clone(&tensor.spec)];
                    let recorded = self.record(Action::Constant(Box::new(constant)), &[], spec)?;
                    recorded[0].value().ok_or_else(escaped)
                }
            }
        };
        tensors.iter().map(value_of).collect()
    }

    fn in_frame<T>(&self, change: impl FnOnce(&mut Frame) -> T) -> Result<T> {
        self.scopes().frames.last_mut().map(change).ok_or_else(escaped)
    }

    /// Undoes a change to the scopes when dropped.
    fn afterwards(&self, mut undo: impl FnMut(&mut Scopes)) -> impl Drop {
        defer(move || undo(&mut self.scopes()))
    }
}

impl From<Typed> for Tensor {
    fn from(typed: Typed) -> Tensor {
        Tensor::holding(typed.spec, Data::Captured(typed.value))
    }
}

fn node(world: &World, action: Action, operands: Vec<Value>, results: Vec<Typed>) -> Node {
    let (call, policy) = (world.current_call(), world.policy());
    Node {
        action,
        operands,
        results,
        call,
        policy,
        task: None,
        once: false,
        consumes: Vec::new(),
        releases: Vec::new(),
    }
}

fn escaped() -> Error {
    Error::invalid(
        "a captured tensor is used outside the function, loop or branch that made it; return it \
         from there",
    )
    .of_capture()
}
