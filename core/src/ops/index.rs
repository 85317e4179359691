//! Reading and adding at indices. Along a sharded axis each rank looks up what it holds, and gives
//! zero for the rest, so the result is partial and the table never moves.

use std::sync::Arc;

use oarlock_kernels::{Array, Dims, Scalar, Window};

use super::{Local, Op, exactly, same_dtype};
use crate::Placement::Shard;
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::spmd::faults::Hazard;
use crate::spmd::layout::Spec;
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Rule, factors};
use crate::tensor::shape::Type;
use crate::tensor::symbolic::SymInt;
use crate::{DType, Int, Result, Shape, Tensor};

impl Tensor {
    /// The entries at `indices` along an axis, which the dimensions of `indices` replace.
    ///
    /// An index outside `0..size` is an error at the next read by the host.
    #[doc(alias("take", "gather"))]
    #[track_caller]
    pub fn index_select(&self, indices: &Tensor, axis: isize) -> Result<Tensor> {
        composite("index_select", &[self, indices], || {
            let lookup =
                Lookup { dim: self.shape().dim_of(axis)?, elementwise: false, adds: false };
            lookup.gather(self.clone(), indices.as_indices()?)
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
            let lookup = Lookup { dim, elementwise: true, adds: false };
            lookup.gather(widen(self)?, widen(&indices.as_indices()?)?)
        })
    }

    /// This tensor with `out[.., indices[.., j, ..], ..] += values[.., j, ..]` along an axis.
    ///
    /// As in PyTorch, nothing broadcasts. All three have the same number of dimensions, and values
    /// beyond the shape of `indices` are left out. An index outside `0..size` is an error at the
    /// next read by the host.
    #[track_caller]
    pub fn scatter_add(&self, indices: &Tensor, values: &Tensor, axis: isize) -> Result<Tensor> {
        composite("scatter_add", &[self, indices, values], || {
            let dim = self.shape().dim_of(axis)?;
            let have_all_dims = [indices.ndim(), values.ndim()] == [self.ndim(); 2];
            ensure!(have_all_dims, "the numbers of dimensions differ");
            let (indices, values) = self.lined_up(indices.clone(), values.clone(), dim)?;
            Lookup { dim, elementwise: true, adds: true }.add(self, &indices, values)
        })
    }

    /// This tensor with each slice of `values` added at its index along an axis. `values` has the
    /// shape that [`index_select`](Tensor::index_select) would give.
    #[doc(alias = "segment_sum")]
    #[track_caller]
    pub fn index_add(&self, indices: &Tensor, values: &Tensor, axis: isize) -> Result<Tensor> {
        composite("index_add", &[self, indices, values], || {
            let lookup = Lookup { dim: self.shape().dim_of(axis)?, elementwise: false, adds: true };
            lookup.add(self, indices, values.clone())
        })
    }

    /// For each of these indices, a vector of `classes` zeros with a one at the index.
    ///
    /// An index outside `0..classes` is an error at the next read by the host.
    #[track_caller]
    pub fn one_hot(&self, classes: impl Into<Int>, dtype: DType) -> Result<Tensor> {
        composite("one_hot", &[self], || {
            let all = self.mesh().replicated().arange(classes)?;
            // Looking each index up among the classes gives it back, and checks its range.
            all.index_select(self, 0)?.unsqueeze(-1)?.eq(all)?.into_dtype(dtype)
        })
    }

    /// Cuts the values down to the indices, and pads both to this table's sizes off the axis.
    /// Sizes that are unknown stay, and must turn out to be equal.
    fn lined_up(
        &self,
        mut indices: Tensor,
        mut values: Tensor,
        along: usize,
    ) -> Result<(Tensor, Tensor)> {
        for (dim, &size) in indices.shape().clone().iter().enumerate() {
            let excess = |x: &Tensor| match x.shape()[dim] {
                Shape::UNKNOWN => 0,
                own => own.saturating_sub(size),
            };
            let axis = dim as isize;
            if excess(&values) > 0 {
                values = values.slice(axis, ..size as isize)?;
            }
            if dim != along && excess(self) > 0 {
                // Adding -0 changes no element.
                indices = indices.pad(axis, 0, excess(self), 0)?;
                values = values.pad(axis, 0, excess(self), -0.0)?;
            }
        }
        Ok((indices, values))
    }

    pub(super) fn as_indices(&self) -> Result<Tensor> {
        ensure!(self.dtype().is_integer(), "indices must be integers, not {}", self.dtype());
        self.cast(DType::I64)
    }
}

/// The reverse of a `take_along_axis` whose indices are a permutation of each row.
pub(super) fn unpermuted(values: Tensor, indices: Tensor, dim: usize) -> Result<Tensor> {
    // Adding to -0 changes no value.
    let zeros = indices.layout().filled(indices.extents(), values.dtype(), Scalar::Float(-0.0))?;
    apply(Lookup { dim, elementwise: true, adds: true }, [zeros, indices, values])
}

/// From a table and indices, gives the values at them.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Lookup {
    dim: usize,
    /// Whether there is an index for each value, rather than for each slice of the table.
    elementwise: bool,
    /// Whether it takes such values instead, and adds them into the table. Each of the two is the
    /// gradient of the other.
    adds: bool,
}

impl Lookup {
    fn gather(self, table: Tensor, indices: Tensor) -> Result<Tensor> {
        // Booleans cannot be partial, but bytes can.
        let (dtype, is_cut) = (table.dtype(), table.placements().contains(&Shard(self.dim)));
        let summable = if dtype == DType::Bool && is_cut { DType::U8 } else { dtype };
        apply(self, [table.into_dtype(summable)?, indices])?.into_dtype(dtype)
    }

    /// 16-bit values move as they are, but the ranks' sums are added before they are rounded.
    fn add(self, table: &Tensor, indices: &Tensor, values: Tensor) -> Result<Tensor> {
        let dtype = same_dtype(&[&table.spec.ty, &values.spec.ty])?;
        ensure!(dtype != DType::Bool, "it is not defined on bool");
        let operands = [table.cast(dtype.widened())?, indices.as_indices()?, values];
        apply(self, operands)?.into_dtype(dtype)
    }
}

impl Op for Lookup {
    fn name(&self) -> &'static str {
        if self.adds { "scatter_add" } else { "gather" }
    }

    fn attributes(&self) -> String {
        self.dim.to_string()
    }

    fn may_fault(&self) -> bool {
        true
    }

    fn hazard(&self, operands: &[Arc<Spec>]) -> Option<Hazard> {
        Some(Hazard::Index { size: operands[0].ty.shape[self.dim] })
    }

    fn reads_position(&self, _: &[&Type], dim: usize, _: usize) -> bool {
        dim == self.dim
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (dim, table, indices) = (self.dim, &operands[0].shape, &operands[1].shape);
        let wanted = if self.elementwise { indices.clone() } else { table.replacing(dim, indices) };
        if !self.adds {
            return Ok(vec![Type::new(operands[0].dtype, wanted)]);
        }
        if self.elementwise {
            let fits = table.replacing(dim, &[indices[dim]]).agreed(indices).is_some();
            ensure!(fits, "the indices {indices} do not fit the tensor {table} off the axis");
        }
        let values = &operands[2].shape;
        ensure!(wanted.agreed(values).is_some(), "the values must be {wanted}, not {values}");
        Ok(vec![operands[0].clone()])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let (dim, ndim) = (self.dim, operands[0].ndim());
        let picked = ndim..ndim + if self.elementwise { 1 } else { operands[1].ndim() };
        let values = factors((0..dim).chain(picked.clone()).chain(dim + 1..ndim));
        let indices = if self.elementwise { values.clone() } else { factors(picked) };
        let mut table = factors(0..ndim);
        if self.adds {
            let rule = Rule::new([table.clone(), indices, values], [table]);
            return Rule { addend: Some(0), ..rule }.linear_in([0, 2]);
        }
        if operands[0].dtype == DType::Bool {
            table[dim] = None;
        }
        Rule::new([table, indices], [values]).linear_in([0])
    }

    fn terms(&self, _: &[Tensor]) -> Terms {
        if self.adds { Terms::Grown } else { Terms::Bounded }
    }

    fn run(&self, local: &Local, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let values = operands.drain(2..).next();
        let [table, mut indices] = exactly(operands)?;
        let (dim, spec) = (self.dim, &local.operands[0]);
        let total = spec.ty.shape[dim];
        let tag = local.fault_tag(Hazard::Index { size: total });
        let window = Window { start: spec.region()[dim].start, total, tag };
        if spec.ty.shape.contains(&0) {
            // No kernel reads the indices into a table without elements, but they must be valid.
            let nothing = Array::zeros(local.device(), table.dtype(), &[0])?;
            nothing.gather(0, &indices.flatten()?, window)?;
        }
        if !self.elementwise {
            // The kernels take an index for each value.
            let (mut flat, mut full) =
                (Dims::from_elem(1, table.ndim()), Dims::from(table.shape()));
            (flat[dim], full[dim]) = (indices.len(), indices.len());
            indices = indices.reshape(&flat)?.broadcast_to(&full)?;
        }
        Ok(vec![match values {
            None => {
                table.gather(dim, &indices, window)?.reshape(&local.results[0].local_shape())?
            }
            Some(values) => {
                let values = values.cast(table.dtype())?.reshape(indices.shape())?;
                table.scatter_add(dim, &indices, &values, window)?
            }
        }])
    }

    fn saves(&self) -> Saves {
        Saves::Operand(1)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (reversed, indices) = (Lookup { adds: !self.adds, ..*self }, backward.operand(1)?);
        if self.adds {
            let dy = backward.cotangent(0)?;
            let values = backward.if_wanted(2, || apply(reversed, [dy.clone(), indices]))?;
            return Ok(vec![Some(dy), None, values]);
        }
        let table = &backward.operands[0];
        let zeros = || table.layout.summed().zeros(table.ty.extents(), table.ty.dtype.widened());
        let sums = backward.gradient_so_far(0).map_or_else(zeros, Ok)?;
        let values = backward.cotangent(0)?.into_dtype(sums.dtype())?;
        Ok(vec![Some(apply(reversed, [sums, indices, values])?)])
    }
}
