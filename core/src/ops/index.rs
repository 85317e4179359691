//! Look-ups by index. Along a sharded axis each rank looks up what it holds, and gives zero for
//! the rest, so the result is partial and the table never moves.

use std::sync::Arc;

use oarlock_kernels::{Array, Dims, Window};

use super::{Local, Op, exactly};
use crate::Placement::Shard;
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::spmd::faults::Hazard;
use crate::spmd::layout::Spec;
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Factors, Rule, factors};
use crate::tensor::shape::Type;
use crate::tensor::symbolic::SymInt;
use crate::{DType, Result, Shape, Tensor};

impl Tensor {
    /// The entries at `indices` along an axis, which the dimensions of `indices` replace.
    ///
    /// An index outside `0..size` is an error at the next read by the host.
    #[doc(alias("take", "gather"))]
    #[track_caller]
    pub fn index_select(&self, indices: &Tensor, axis: isize) -> Result<Tensor> {
        composite("index_select", &[self, indices], || {
            let lookup = Lookup { dim: self.shape().dim_of(axis)?, elementwise: false };
            lookup.apply(self.clone(), indices.as_indices()?)
        })
    }

    /// The rows of this table at `ids`, which have any shape.
    #[track_caller]
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        composite("embedding", &[self, ids], || self.index_select(ids, 0))
    }

    /// `out[.., j, ..] = x[.., indices[.., j, ..], ..]` along an axis, as in NumPy.
    /// The other dimensions broadcast.
    #[track_caller]
    pub fn take_along_axis(&self, indices: &Tensor, axis: isize) -> Result<Tensor> {
        composite("take_along_axis", &[self, indices], || {
            let dim = self.shape().dim_of(axis)?;
            ensure!(indices.ndim() == self.ndim(), "the numbers of dimensions differ");
            let [own, theirs] =
                [self, indices].map(|it| it.extents().replacing(dim, &[SymInt::ONE]));
            let others = own.broadcast(&theirs, self.mesh())?;
            let widen = |x: &Tensor| x.broadcast_to(others.replacing(dim, &[x.extents()[dim]]));
            Lookup { dim, elementwise: true }.apply(widen(self)?, widen(&indices.as_indices()?)?)
        })
    }

    pub(super) fn as_indices(&self) -> Result<Tensor> {
        ensure!(self.dtype().is_integer(), "indices must be integers, not {}", self.dtype());
        self.cast(DType::I64)
    }
}

/// How a table, its indices and the values at them line up.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Lookup {
    dim: usize,
    /// Whether there is an index for each value, rather than for each slice of the table.
    elementwise: bool,
}

impl Lookup {
    fn apply(self, table: Tensor, indices: Tensor) -> Result<Tensor> {
        // Booleans cannot be partial, but bytes can.
        let (dtype, is_cut) = (table.dtype(), table.placements().contains(&Shard(self.dim)));
        let summable = if dtype == DType::Bool && is_cut { DType::U8 } else { dtype };
        apply(Gather(self), [table.into_dtype(summable)?, indices])?.into_dtype(dtype)
    }

    fn values_shape(&self, table: &Shape, indices: &Shape) -> Shape {
        if self.elementwise { indices.clone() } else { table.replacing(self.dim, indices) }
    }

    /// Those of the table, the indices and the values.
    fn factors(&self, table: &Type, indices: &Type) -> [Factors; 3] {
        let (dim, ndim) = (self.dim, table.ndim());
        let picked = ndim..ndim + if self.elementwise { 1 } else { indices.ndim() };
        let values = factors((0..dim).chain(picked.clone()).chain(dim + 1..ndim));
        [factors(0..ndim), if self.elementwise { values.clone() } else { factors(picked) }, values]
    }

    /// The kernel's arguments: an index for each value, and the part of the table held here.
    fn for_kernel(&self, local: &Local, table: &Array, indices: Array) -> Result<(Array, Window)> {
        let (dim, spec) = (self.dim, &local.operands[0]);
        let total = spec.ty.shape[dim];
        let tag = local.fault_tag(Hazard::Index { size: total });
        let window = Window { start: spec.region()[dim].start, total, tag };
        if self.elementwise {
            return Ok((indices, window));
        }
        let (mut flat, mut full) = (Dims::from_elem(1, table.ndim()), Dims::from(table.shape()));
        (flat[dim], full[dim]) = (indices.len(), indices.len());
        Ok((indices.reshape(&flat)?.broadcast_to(&full)?, window))
    }
}

#[derive(Debug, PartialEq)]
struct Gather(Lookup);

impl Op for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn attributes(&self) -> String {
        self.0.dim.to_string()
    }

    fn may_fault(&self) -> bool {
        true
    }

    fn hazard(&self, operands: &[Arc<Spec>]) -> Option<Hazard> {
        Some(Hazard::Index { size: operands[0].ty.shape[self.0.dim] })
    }

    fn reads_position(&self, _: &[&Type], dim: usize, _: usize) -> bool {
        dim == self.0.dim
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let shape = self.0.values_shape(&operands[0].shape, &operands[1].shape);
        Ok(vec![Type::new(operands[0].dtype, shape)])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let [mut table, indices, values] = self.0.factors(operands[0], operands[1]);
        if operands[0].dtype == DType::Bool {
            table[self.0.dim] = None;
        }
        Rule::new([table, indices], [values]).linear_in([0])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [table, indices] = exactly(operands)?;
        let (spread, window) = self.0.for_kernel(local, &table, indices.clone())?;
        if local.results[0].ty.shape.contains(&0) {
            // Slices with no elements are never looked up, but their indices must still be valid.
            Array::zeros(local.device(), table.dtype(), &[0])?.gather(
                0,
                &indices.flatten()?,
                window,
            )?;
        }
        let values = table.gather(self.0.dim, &spread, window)?;
        Ok(vec![values.reshape(&local.results[0].local_shape())?])
    }

    fn saves(&self) -> Saves {
        Saves::Operand(1)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let table = &backward.operands[0];
        let zeros = || table.layout.summed().zeros(table.ty.extents(), table.ty.dtype.widened());
        let sums = backward.gradient_so_far(0).map_or_else(zeros, Ok)?;
        let values = backward.cotangent(0)?.into_dtype(sums.dtype())?;
        Ok(vec![Some(apply(ScatterAdd(self.0), [sums, backward.operand(1)?, values])?)])
    }
}

/// Adds values into a table, where the indices point.
#[derive(Debug, PartialEq)]
struct ScatterAdd(Lookup);

impl Op for ScatterAdd {
    fn name(&self) -> &'static str {
        "scatter_add"
    }

    fn attributes(&self) -> String {
        self.0.dim.to_string()
    }

    fn may_fault(&self) -> bool {
        true
    }

    fn hazard(&self, operands: &[Arc<Spec>]) -> Option<Hazard> {
        Some(Hazard::Index { size: operands[0].ty.shape[self.0.dim] })
    }

    fn reads_position(&self, _: &[&Type], dim: usize, _: usize) -> bool {
        dim == self.0.dim
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![operands[0].clone()])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let factors = self.0.factors(operands[0], operands[1]);
        let table = factors[0].clone();
        Rule { addend: Some(0), ..Rule::new(factors, [table]) }.linear_in([0, 2])
    }

    fn terms(&self, _: &[Tensor]) -> Terms {
        Terms::Grown
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [table, indices, values] = exactly(operands)?;
        let (indices, window) = self.0.for_kernel(local, &table, indices)?;
        Ok(vec![table.scatter_add(
            self.0.dim,
            &indices,
            &values.reshape(indices.shape())?,
            window,
        )?])
    }

    fn saves(&self) -> Saves {
        Saves::Operand(1)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (indices, dy) = (backward.operand(1)?, backward.cotangent(0)?);
        let values = backward.if_wanted(2, || apply(Gather(self.0), [dy.clone(), indices]))?;
        Ok(vec![Some(dy), None, values])
    }
}
