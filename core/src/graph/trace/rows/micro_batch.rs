//! What changes in the graph of a whole batch when it runs on some of the rows.

use std::sync::Arc;

use super::{Cut, Role, RowDim, RowRange};
use crate::graph::control::micro_batches::Rows;
use crate::graph::{Node, Value};
use crate::ops::{Op, custom};
use crate::tensor::shape::Type;
use crate::tensor::symbolic::SymInt;
use crate::{Error, Result, Tensor};

/// Some rows of a batch that has been [cut](crate::planning::Trace::cut).
#[derive(Clone)]
pub struct MicroBatch<'a> {
    pub(super) cut: &'a Cut,
    pub(super) rows: Rows,
}

impl MicroBatch<'_> {
    /// The operands of a node, as it takes them.
    pub(crate) fn operands(&self, node: &Node, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.converted(&node.operands, self.taken(node), tensors)
    }

    /// What a block of a node has given, as the node gives it on.
    pub(crate) fn results_of_block(
        &self,
        node: &Node,
        values: &[Value],
        tensors: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        self.converted(values, &Vec::from_iter(node.values().map(|it| self.cut.role(it))), tensors)
    }

    /// The results of the whole trace.
    pub(crate) fn results(&self, values: &[Value], tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.converted(values, &self.cut.results, tensors)
    }

    /// The type that a value has here.
    pub(crate) fn type_of(&self, value: Value, ty: &Type) -> Type {
        self.shortened(ty, self.cut.role(value))
    }

    /// The type in which a node takes one of its operands.
    pub(crate) fn type_of_operand(&self, node: &Node, index: usize, ty: &Type) -> Type {
        self.shortened(ty, self.taken(node).get(index).copied().unwrap_or(Role::Shared))
    }

    /// The op of a node, for these rows. `operands` are those of the whole batch.
    pub(crate) fn op(&self, node: &Node, op: &Arc<dyn Op>, operands: &[&Type]) -> Arc<dyn Op> {
        let result = node.results[0].value;
        // A batch that is not cut lists no operands, and leaves a custom op its own rows.
        let Some(custom) = custom(op).filter(|_| !self.taken(node).is_empty()) else {
            let rows = self.range(self.cut.role(result));
            return rows.and_then(|it| op.on_rows(operands, it)).unwrap_or_else(|| op.clone());
        };
        let custom = custom.on_rows(self.taken(node).iter().map(|&it| self.range(it)).collect());
        let Some(gradient) = self.cut.gradients.get(&result).cloned() else {
            return Arc::new(custom);
        };
        let rows = self.rows;
        Arc::new(custom.with_gradient(move |operands, result, cotangent| {
            let inputs = operands.iter().chain([result, cotangent]).cloned().collect();
            let micro_batch = gradient.cut.micro_batch(rows);
            let mut all = gradient.trace.replay(inputs, &[], &[], micro_batch)?.into_iter();
            Ok(gradient.gives.iter().map(|&gives| gives.then(|| all.next()).flatten()).collect())
        }))
    }

    /// Applies the op of a node. Rows that recur along their dimension, as in tokens that were
    /// flattened with time first, get a dimension of their own while random numbers are drawn.
    pub(crate) fn apply(
        &self,
        node: &Node,
        op: &Arc<dyn Op>,
        whole_types: &[&Type],
        mut operands: Vec<Tensor>,
        apply: impl FnOnce(Arc<dyn Op>, Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let rows = self.range(self.cut.role(node.results[0].value));
        let recurs = |it: &RowRange| whole_types[0].shape[it.along.dim] > it.total * it.along.inner;
        let Some(rows) = rows.filter(|it| op.key().is_some() && operands.len() == 1 && recurs(it))
        else {
            return apply(self.op(node, op, whole_types), operands);
        };
        let x = operands.swap_remove(0);
        let (sizes, RowDim { dim, inner }) = (x.extents(), rows.along);
        let apart = self.apart(x, rows.along, rows.count)?;
        let rows = RowRange { along: RowDim { dim: dim + 1, inner }, ..rows };
        let op = op.on_rows(whole_types, rows).expect("an op that draws continues its draws");
        Ok(vec![apply(op, vec![apart])?.swap_remove(0).into_shape(sizes)?])
    }

    fn taken(&self, node: &Node) -> &[Role] {
        let taken = node.values().next().and_then(|first| self.cut.operands.get(&first));
        taken.map_or(&[], Vec::as_slice)
    }

    fn range(&self, role: Role) -> Option<RowRange> {
        let Role::Rows(along) = role else { return None };
        Some(RowRange {
            along,
            first: self.rows.first,
            count: self.rows.count,
            total: self.cut.rows,
        })
    }

    fn shortened(&self, ty: &Type, role: Role) -> Type {
        let mut ty = ty.outline();
        if let Some(rows) = self.range(role).filter(|it| it.along.dim < ty.ndim()) {
            let dim = rows.along.dim;
            ty.shape = ty.shape.replacing(dim, &[rows.shortened(ty.shape[dim])]);
        }
        ty
    }

    fn converted(
        &self,
        values: &[Value],
        roles: &[Role],
        mut tensors: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        for ((tensor, &value), &role) in tensors.iter_mut().zip(values).zip(roles) {
            // An array changes its role only while it is empty.
            if self.cut.role(value) == role || tensor.spec.ty.is_array() {
                continue;
            }
            if self.cut.takes_total(value, role) {
                let missing =
                    || Error::invalid("a micro-batch needs a total that was not added up");
                *tensor = self.cut.totals.get(&value).ok_or_else(missing)?.clone();
            }
            match role {
                Role::Rows(along) => *tensor = self.sliced(tensor, along)?,
                Role::Sum if !self.rows.is_first => *tensor = tensor.spec.zeros()?,
                Role::Sum | Role::Shared => {}
            }
        }
        Ok(tensors)
    }

    /// These rows of a tensor that has them all.
    fn sliced(&self, whole: &Tensor, along: RowDim) -> Result<Tensor> {
        let RowDim { dim, inner } = along;
        whole.mesh().world().allow_transfers(|| {
            if whole.shape()[dim] == self.cut.rows * inner {
                return self.rows.of(whole, dim, inner);
            }
            let own =
                self.rows.of(&self.apart(whole.clone(), along, self.cut.rows)?, dim + 1, inner)?;
            let size = own.shape()[dim] * own.shape()[dim + 1];
            own.into_shape(whole.extents().replacing(dim, &[SymInt::size(size)]))
        })
    }

    /// Splits the dimension of so many rows into their recurrences, and one run of them.
    fn apart(&self, x: Tensor, RowDim { dim, inner }: RowDim, rows: usize) -> Result<Tensor> {
        let split = [x.shape()[dim] / (rows * inner), rows * inner].map(SymInt::size);
        let sizes = x.extents().replacing(dim, &split);
        x.mesh().world().clone().allow_transfers(|| x.into_shape(sizes))
    }
}
