//! A captured block that keeps only its arguments, and runs again for its gradient.

use std::sync::{Arc, OnceLock};

use super::execute::Program;
use super::{Action, Aliases, Block, Frame, Typed};
use crate::autodiff::{Backward, Derivative, Gradients, Inner, Recording, Saves};
use crate::graph::control::wrapped;
use crate::ops::apply::composite;
use crate::spmd::layout::Spec;
use crate::tree::{Skeleton, into_leaves};
use crate::{Mesh, Result, Tensor, Tree};

/// `block(inputs)`, of which the backward pass keeps nothing but what went in. It runs the block
/// again when it needs more, with the same random numbers. That trades time for memory.
///
/// Gradients also flow to the tensors that the closure uses. The block is captured, so it cannot
/// read values, even outside a compiled function.
#[doc(alias("checkpoint", "remat"))]
#[track_caller]
pub fn recompute<I: Tree, O: Tree>(inputs: &I, block: impl FnOnce(&I) -> Result<O>) -> Result<O> {
    let Some(subject) = inputs.leaves().first().map(|(_, leaf)| leaf.detach()) else {
        return block(inputs);
    };
    let (mesh, mut frame) = (subject.mesh(), Frame::new(subject.mesh().world()));
    let outputs = mesh.world().within(&mut frame, || block(inputs))?;
    composite("recompute", &[&subject], || {
        let skeleton = Skeleton::of(&outputs);
        let mut function = Function::new(mesh, frame, Vec::new(), into_leaves(outputs))?;
        // The block may run again where the values around it go by other names.
        let free = function.block.free_values().into_iter();
        let arguments =
            free.map(|value| mesh.world().captured(value)).collect::<Result<Vec<_>>>()?;
        let typed = |it: &Tensor| Some(Typed { value: it.value()?, spec: it.spec.clone() });
        function.block.params = arguments.iter().filter_map(typed).collect();
        Ok(skeleton.filled(Arc::new(function).call(arguments)?))
    })
}

pub(super) struct Function {
    mesh: Mesh,
    /// It gives the results, and then the residuals if a gradient can be asked for.
    block: Block,
    results: Vec<Spec>,
    /// Those of its inputs, if they have any.
    pub paths: Vec<String>,
    inner: Inner,
    /// Without the residuals, and with them.
    programs: [OnceLock<Program>; 2],
}

impl Function {
    /// Finishes a frame, of whose parameters `params` are the first.
    pub fn new(
        mesh: &Mesh,
        mut frame: Frame,
        params: Vec<Tensor>,
        outputs: Vec<Tensor>,
    ) -> Result<Function> {
        let mut inner = Inner::new(mesh);
        let tracked = params.iter().any(|param| param.origin.is_some());
        inner.add(frame.id, params, outputs.clone());
        let residuals =
            if tracked || inner.reaches_out() { inner.tapes[0].residuals() } else { &[] };
        let results = mesh.world().within(&mut frame, || {
            let all = [outputs, wrapped(residuals, true)?].concat();
            mesh.world().give(&all)?;
            Ok(all.iter().map(|output| output.spec.outline()).collect())
        })?;
        Ok(Function {
            mesh: mesh.clone(),
            block: frame.block,
            results,
            paths: Vec::new(),
            inner,
            programs: Default::default(),
        })
    }

    pub fn call(self: &Arc<Function>, mut arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        // The sources of the tape come first among the operands.
        let sourced = self.inner.tapes[0].params.len();
        arguments.splice(sourced..sourced, self.inner.outer_operands()?);
        let mut results = Invocation::new(self, false, &self.inner.borrowed).on(arguments)?;
        for (result, output) in results.iter_mut().zip(&self.inner.tapes[0].outputs) {
            result.origin.take_if(|_| output.origin.is_none());
            result.compute = output.compute.clone();
        }
        Ok(results)
    }

    /// The block as it runs first, or as it runs again for its residuals.
    pub fn block(&self, again: bool) -> Block {
        let mut block = self.block.clone();
        match again {
            true => block.for_each_block(&mut |block| block.nodes.retain(|it| !it.has_effect())),
            false => block.results.truncate(self.inner.tapes[0].results),
        }
        block
    }

    pub fn program(&self, again: bool) -> &Program {
        self.programs[usize::from(again)]
            .get_or_init(|| Program::lower(self.block(again), self.mesh.world(), &self.paths))
    }
}

#[derive(Clone)]
struct Invocation {
    function: Arc<Function>,
    again: bool,
    /// What stood for each tensor that the function's tape borrowed, where this call was made. A
    /// gradient makes its call long after the blocks around the function have ended.
    borrowed: Vec<Tensor>,
}

impl Invocation {
    fn new(function: &Arc<Function>, again: bool, borrowed: &[Tensor]) -> Invocation {
        let world = function.mesh.world();
        let borrowed = borrowed.iter().map(|tensor| world.resolve(tensor.clone())).collect();
        Invocation { function: function.clone(), again, borrowed }
    }

    fn on(self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (function, world) = (&self.function, self.function.mesh.world());
        Recording::around(Arc::new(self.clone()), operands, |mut arguments| {
            let sourced = function.inner.tapes[0].params.len();
            arguments.drain(sourced..sourced + arguments.len() - function.block.params.len());
            if !world.is_capturing() {
                return function.program(self.again).run(world, arguments);
            }
            let block = function.block(self.again);
            let results = function.results[..block.results.len()].to_vec();
            world.record(Action::Call(block), &arguments, results)
        })
    }
}

impl Derivative for Invocation {
    fn saves(&self) -> Saves {
        if self.again { Saves::Results } else { Saves::Operands }
    }

    fn borrowed(&self) -> &[Tensor] {
        &self.borrowed
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let again = Invocation::new(&self.function, true, &self.borrowed);
        let (Function { inner, mesh, .. }, order) = (&*self.function, backward.order);
        let mut aliases = Aliases::default();
        for (kept, stand_in) in inner.borrowed.iter().zip(&again.borrowed) {
            aliases.insert(kept, stand_in.clone());
        }
        let results = match self.again {
            true => backward.saved_results()?,
            false => again.on(backward.saved_operands()?)?,
        };
        let sources = Vec::from_iter((0..backward.operands.len()).filter(|&it| backward.wants(it)));
        let cotangents = backward.given();
        let reverse = || inner.reverse_once(0, &results, &cotangents, &sources, order);
        let gradients = mesh.world().with_aliases(aliases, reverse)?;
        Ok(backward.scattered(&sources, gradients))
    }
}
