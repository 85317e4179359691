//! What the forward pass leaves for the backward pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::layout::Spec;
use crate::ops::Op;
use crate::world::Call;
use crate::{Placement, Result, Tensor};

/// One result of a recorded op.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(super) node: Arc<Node>,
    pub(super) result: usize,
}

/// The values that an op's gradient reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Saves {
    Nothing,
    Operands,
    /// Only this operand.
    Operand(usize),
    Results,
    Everything,
}

/// One application of an op to operands of which some want gradients.
pub(super) struct Node {
    /// Greater than those of all the nodes that this one depends on.
    pub id: u64,
    /// `None` for a tensor that gradients are asked for: it passes its own on unchanged.
    pub op: Option<Arc<dyn Op>>,
    pub call: Option<Call>,
    pub origins: Vec<Option<Edge>>,
    /// The operands as the kernel saw them.
    pub operands: Vec<Arc<Spec>>,
    pub results: Vec<Arc<Spec>>,
    /// For each mesh axis, whether its ranks divided the work.
    pub divided: SmallVec<[bool; 3]>,
    /// Operands, then results. They have no origins, which would make a cycle of a result.
    pub saved: Vec<Option<Tensor>>,
}

/// A node in the making.
pub(crate) struct Recording {
    op: Arc<dyn Op>,
    origins: Vec<Option<Edge>>,
    saved: Vec<Option<Tensor>>,
}

impl Recording {
    /// Returns `None` if no gradient can flow through the op.
    pub fn start(
        op: &Arc<dyn Op>,
        operands: &[Tensor],
        results: &[Arc<Spec>],
    ) -> Option<Recording> {
        let flows = operands.iter().any(|operand| operand.origin.is_some())
            && results.iter().any(|result| result.ty.dtype.is_float());
        flows.then(|| Recording { op: op.clone(), origins: Vec::new(), saved: Vec::new() })
    }

    /// Moves the next operand to where the kernel needs it, and keeps it if the gradient will.
    pub fn place(&mut self, index: usize, mut operand: Tensor, to: &[Placement]) -> Result<Tensor> {
        self.origins.push(operand.origin.take());
        let needed = match self.op.saves() {
            Saves::Operands | Saves::Everything => true,
            Saves::Operand(only) => only == index,
            Saves::Nothing | Saves::Results => false,
        };
        // A parameter is kept as it is stored, and gathered again when the gradient needs it.
        // Anything else is kept as it was moved, so that it moves only once.
        let stored = (needed && operand.compute.is_some()).then(|| operand.clone());
        let placed = operand.moved(to)?;
        self.saved.push(stored.or_else(|| needed.then(|| placed.clone())));
        Ok(placed)
    }

    /// Makes the node the origin of the float results.
    pub fn finish(mut self, operands: Vec<Arc<Spec>>, divided: &[bool], results: &mut [Tensor]) {
        let needed = matches!(self.op.saves(), Saves::Results | Saves::Everything);
        self.saved.extend(results.iter().map(|result| needed.then(|| result.clone())));
        let world = results[0].mesh().world();
        let node = Arc::new(Node {
            id: world.next_node_id(),
            op: Some(self.op),
            call: world.current_call(),
            origins: self.origins,
            operands,
            results: results.iter().map(|result| result.spec.clone()).collect(),
            divided: divided.into(),
            saved: self.saved,
        });
        for (result, tensor) in results.iter_mut().enumerate() {
            tensor.origin = tensor.dtype().is_float().then(|| Edge { node: node.clone(), result });
        }
    }
}

impl Tensor {
    /// The same value with a node of its own, so that a gradient for it counts only its own uses.
    pub(super) fn watched(&self) -> Tensor {
        if !self.dtype().is_float() {
            return self.clone();
        }
        let node = Arc::new(Node {
            id: self.mesh().world().next_node_id(),
            op: None,
            call: None,
            origins: vec![self.origin.clone()],
            operands: vec![self.spec.clone()],
            results: vec![self.spec.clone()],
            divided: self.placements().iter().map(|_| false).collect(),
            saved: Vec::new(),
        });
        Tensor { origin: Some(Edge { node, result: 0 }), ..self.clone() }
    }

    /// Whether `targets` are the only marked tensors that this one was computed from.
    pub(super) fn depends_only_on(&self, targets: &[&Tensor]) -> bool {
        let ids = targets.iter().filter_map(|target| Some(target.origin.as_ref()?.node.id));
        let ids: std::collections::BTreeSet<u64> = ids.collect();
        let is_source = |node: &Node| node.origins.iter().all(Option::is_none);
        ancestors(&self.origin, 0).iter().all(|(id, node)| !is_source(node) || ids.contains(id))
    }
}

/// The nodes that `edges` come from, directly or not, with an id of `oldest` or more.
pub(super) fn ancestors<'a>(
    edges: impl IntoIterator<Item = &'a Edge>,
    oldest: u64,
) -> BTreeMap<u64, Arc<Node>> {
    let (mut found, mut open) = (BTreeMap::new(), Vec::from_iter(edges));
    while let Some(Edge { node, .. }) = open.pop() {
        if node.id >= oldest && found.insert(node.id, node.clone()).is_none() {
            open.extend(node.origins.iter().flatten());
        }
    }
    found
}

impl Drop for Node {
    /// Unlinks in a loop, since dropping a long chain by recursion overflows the stack.
    fn drop(&mut self) {
        let mut open = std::mem::take(&mut self.origins);
        while let Some(origin) = open.pop() {
            if let Some(mut node) = origin.and_then(|edge| Arc::into_inner(edge.node)) {
                open.append(&mut node.origins);
            }
        }
    }
}
