//! Cuts a step into micro-batches that add up to it.
//!
//! The loss is captured once, on the whole batch. So all that its Rust code takes from a shape,
//! such as the number of rows, is that of the uncut step. [`Cut`] follows the rows through the
//! graph, and a [`MicroBatch`] runs the graph on some of them.

mod infer;
mod micro_batch;
mod ops;
mod totals;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use micro_batch::MicroBatch;

use super::Trace;
use crate::graph::Value;
use crate::graph::control::micro_batches::Rows;
use crate::tensor::symbolic::{Binder, SymInt};
use crate::{Result, Tensor};

/// What a value of the uncut step is to a micro-batch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Each micro-batch has all of it.
    Shared,
    /// Each has its own rows of it.
    Rows(RowDim),
    /// Each has a term, and the terms add up to it.
    Sum,
}

/// Where rows lie in a tensor. Along `dim`, an index is `(outer * rows + row) * inner + i`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RowDim {
    pub dim: usize,
    pub inner: usize,
}

/// The rows of a micro-batch within a tensor of the uncut step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RowRange {
    pub along: RowDim,
    pub first: SymInt,
    pub count: usize,
    /// The rows of the whole batch.
    pub total: usize,
}

impl RowRange {
    /// What the micro-batch has of a size or an index along the dimension.
    pub fn shortened(self, size: usize) -> usize {
        size / self.total * self.count
    }

    /// The index at which its rows start.
    pub fn start(self) -> Result<usize> {
        Ok(self.first.get()? as usize * self.along.inner)
    }

    pub fn bound(self, bind: &mut Binder) -> Result<RowRange> {
        Ok(RowRange { first: self.first.bound(bind)?, ..self })
    }
}

/// The proof that the rows of a trace are independent: the role of each of its values. The
/// default cuts nothing, so its one micro-batch is the whole batch.
#[derive(Default)]
pub struct Cut {
    rows: usize,
    /// A value that is not listed is shared.
    roles: BTreeMap<Value, Role>,
    /// The roles in which a node takes its operands, by its first result. A shared operand that is
    /// taken as rows is sliced, and one that is taken as a sum counts in the first micro-batch.
    operands: BTreeMap<Value, Vec<Role>>,
    results: Vec<Role>,
    /// Those of custom ops, by their results.
    gradients: BTreeMap<Value, Arc<infer::CutGradient>>,
    is_scale_sensitive: bool,
    /// The sums whose totals some op takes, by the pass that adds them up.
    passes: Vec<Vec<Value>>,
    /// Those totals, once they have been [added up](Trace::add_up_totals).
    totals: BTreeMap<Value, Tensor>,
}

impl Trace {
    /// Finds how micro-batches add up to the results. The rows are the first dimension of each
    /// input that has so many there, parameters aside. An error names the op that needs them all.
    pub fn cut(&self, rows: usize) -> Result<Cut> {
        let role = |(index, input): (usize, &crate::graph::Typed)| {
            let ty = &input.spec.ty;
            match index >= self.trained.len() && !ty.is_array() && ty.shape.first() == Some(&rows) {
                true => Role::Rows(RowDim { dim: 0, inner: 1 }),
                false => Role::Shared,
            }
        };
        let own = self.block.params.len() - self.borrowed.len();
        let inputs = self.block.params[..own].iter().enumerate().map(role).collect();
        let results = vec![Role::Sum; self.block.results.len()];
        infer::cut(self, rows, [inputs, results], self.without_gradient())
    }
}

impl Cut {
    /// The micro-batch that has these rows.
    pub fn micro_batch(&self, rows: Rows) -> MicroBatch<'_> {
        MicroBatch { cut: self, rows }
    }

    /// Whether dividing the gradients of the sum may not give those of the mean. They may overflow
    /// `f16`, and the gradient of a custom op need not be linear.
    pub fn is_scale_sensitive(&self) -> bool {
        self.is_scale_sensitive
    }

    fn role(&self, value: Value) -> Role {
        self.roles.get(&value).copied().unwrap_or(Role::Shared)
    }
}
