//! The face of a compiled function, and its cache of graphs.

use std::cell::RefCell;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;

use super::function::Function;
use super::{Frame, text};
use crate::error::ensure;
use crate::spmd::layout::Spec;
use crate::tensor::shape::resolve_axis;
use crate::tensor::symbolic::{SymInt, integer};
use crate::tree::{Skeleton, describe_path, into_leaves};
use crate::{Error, Mesh, Placement, Result, Shape, Tensor, Tree};

/// Makes a function that captures `function` into a graph when first called, and runs that graph
/// from then on.
///
/// The graph gives the results of the same ops run eagerly. It skips work that is unused or
/// repeated, fuses elementwise chains, sums small gradients together, and frees or overwrites each
/// value at its last use. While it is captured, tensors have types and placements but no values.
/// Tensors that the closure itself holds become constants.
pub fn compile<'a, I: Tree, O: Tree>(function: impl Fn(I) -> Result<O> + 'a) -> Compiled<'a, I, O> {
    Compiled { function: Box::new(function), unknown: Vec::new(), graphs: RefCell::default() }
}

/// A function from [`compile`].
///
/// It keeps a graph for each of the last 16 kinds of input. Inputs are of one kind if they agree in
/// structure, host values, dtypes, placements, and all sizes but those marked as unknown.
pub struct Compiled<'a, I, O> {
    function: Box<dyn Fn(I) -> Result<O> + 'a>,
    unknown: Vec<(String, isize)>,
    /// The one that was used last comes last.
    graphs: RefCell<Vec<Rc<Graph<I, O>>>>,
}

const GRAPHS_KEPT: usize = 16;

struct Graph<I, O> {
    inputs: Skeleton<I>,
    signature: Vec<Leaf>,
    outputs: Skeleton<O>,
    function: Arc<Function>,
}

/// All that a capture sees of an input.
#[derive(PartialEq)]
struct Leaf {
    spec: Spec,
    compute: Option<Arc<[Placement]>>,
    tracked: bool,
}

impl<I: Tree, O: Tree> Compiled<'_, I, O> {
    /// Leaves the size of an axis unknown until each call, so that one graph serves all sizes. It
    /// applies to the input at `path`, or to all inputs below it. The path of the whole input is `""`.
    pub fn with_unknown_size(mut self, path: &str, axis: isize) -> Self {
        self.unknown.push((path.to_owned(), axis));
        self
    }

    /// Runs the function on inputs with at least one tensor. An input that nothing else holds may
    /// be overwritten in place.
    ///
    /// A gradient may be taken inside the function, or through the call, which then runs again.
    #[track_caller]
    pub fn call(&self, inputs: I) -> Result<O> {
        let mesh = mesh_of(&inputs)?;
        if mesh.world().is_capturing() {
            return (self.function)(inputs);
        }
        let graph = self.graph(&mesh, &inputs)?;
        let mut arguments = into_leaves(inputs);
        arguments.push(mesh.world().iteration().tensor(&mesh));
        Ok(graph.outputs.filled(graph.function.call(arguments)?))
    }

    /// Captures the graph for such inputs now, if it is new, and runs nothing. So an error in the
    /// function shows while the caller still has the inputs.
    #[track_caller]
    pub fn prepare(&self, inputs: &I) -> Result<()> {
        self.function_for(inputs).map(drop)
    }

    /// The graph for such inputs as it was captured: ops on global tensors, and their placements.
    #[track_caller]
    pub fn logical(&self, inputs: &I) -> Result<String> {
        Ok(text::logical(self.function_for(inputs)?.block(false)))
    }

    /// The graph for such inputs as this rank runs it: kernels on its pieces, and collectives.
    #[track_caller]
    pub fn lowered(&self, inputs: &I) -> Result<String> {
        Ok(text::lowered(&self.function_for(inputs)?.program(false).block))
    }

    #[track_caller]
    pub(super) fn function_for(&self, inputs: &I) -> Result<Arc<Function>> {
        Ok(self.graph(&mesh_of(inputs)?, inputs)?.function.clone())
    }

    #[track_caller]
    fn graph(&self, mesh: &Mesh, inputs: &I) -> Result<Rc<Graph<I, O>>> {
        let site = Location::caller();
        let signature = self.signature(inputs).map_err(|error| located(error, site))?;
        let fits = |graph: &Rc<Graph<I, O>>| {
            graph.signature == signature && graph.inputs.difference(inputs).is_none()
        };
        let known = self.graphs.borrow().iter().rposition(fits);
        let graph = match known {
            Some(index) => self.graphs.borrow_mut().remove(index),
            None => {
                let graph = mesh.world().without_policy(|| self.capture(mesh, inputs, signature));
                Rc::new(graph.map_err(|error| located(error, site))?)
            }
        };
        let mut graphs = self.graphs.borrow_mut();
        if graphs.len() == GRAPHS_KEPT {
            graphs.remove(0);
        }
        graphs.push(graph.clone());
        Ok(graph)
    }

    fn signature(&self, inputs: &I) -> Result<Vec<Leaf>> {
        let leaves = inputs.leaves();
        let leaf = |(_, leaf): &(String, &Tensor)| match leaf.value() {
            Some(value) => Err(leaf.mesh().world().unreadable(value)),
            None => Ok(Leaf {
                spec: leaf.spec.outline(),
                compute: leaf.compute.clone(),
                tracked: leaf.origin.is_some(),
            }),
        };
        let mut signature = leaves.iter().map(leaf).collect::<Result<Vec<_>>>()?;
        for (prefix, axis) in &self.unknown {
            let is_below = |path: &str| {
                path.strip_prefix(prefix)
                    .is_some_and(|it| prefix.is_empty() || it.is_empty() || it.starts_with('.'))
            };
            let below = leaves.iter().zip(&mut signature).filter(|((path, _), _)| is_below(path));
            let mut below = below.peekable();
            ensure!(below.peek().is_some(), "no input has the path `{prefix}`");
            for ((path, _), Leaf { spec, .. }) in below {
                let named = |error: Error| {
                    Error::invalid(format!("{}: {}", describe_path(path), error.message()))
                };
                let dim = resolve_axis(*axis as i64, spec.ty.ndim()).map_err(named)?;
                spec.ty.shape = spec.ty.shape.replacing(dim, &[Shape::UNKNOWN]);
            }
        }
        Ok(signature)
    }

    fn capture(&self, mesh: &Mesh, inputs: &I, signature: Vec<Leaf>) -> Result<Graph<I, O>> {
        let paths = inputs.leaves().into_iter().map(|(path, _)| path).collect();
        let (world, inputs) = (mesh.world(), Skeleton::of(inputs));
        let mut frame = Frame::new(world);
        let (params, outputs) = world.within(&mut frame, || {
            let param = |leaf: &Leaf| {
                let param =
                    Tensor { compute: leaf.compute.clone(), ..world.parameter(leaf.spec.clone())? };
                Ok(if leaf.tracked { param.watched() } else { param })
            };
            let params = signature.iter().map(param).collect::<Result<Vec<_>>>()?;
            // Random ops must know if the call is made in a loop.
            let iteration = SymInt::held_by(&world.parameter(integer(mesh))?)?;
            let outputs =
                world.in_iteration(iteration, || (self.function)(inputs.filled(params.clone())))?;
            Ok((params, outputs))
        })?;
        let skeleton = Skeleton::of(&outputs);
        let mut function = Function::new(mesh, frame, params, into_leaves(outputs))?;
        function.paths = paths;
        Ok(Graph { inputs, signature, outputs: skeleton, function: Arc::new(function) })
    }
}

#[track_caller]
fn mesh_of(inputs: &impl Tree) -> Result<Mesh> {
    let (mut mesh, site) = (None, Location::caller());
    inputs.visit("", &mut |_, leaf| mesh = mesh.take().or_else(|| Some(leaf.mesh().clone())));
    mesh.ok_or_else(|| located(Error::invalid("the inputs must have at least one tensor"), site))
}

fn located(error: Error, site: crate::error::Site) -> Error {
    error.locate(site, |message| format!("compile: {message}"))
}
