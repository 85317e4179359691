//! Running sums, the largest elements, and sorting. Along a sharded axis, ranks exchange only
//! summaries for the first two.

use oarlock_kernels::{Array, Binary, Dims, Reduction, Window};

use super::index::unpermuted;
use super::{Local, Op, exactly};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, apply_all, composite};
use crate::spmd::layout::{Spec, piece};
use crate::spmd::rule::{Rule, factors};
use crate::tensor::shape::Type;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// The running sums along an axis. Integers and booleans are summed as `i64`.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Result<Tensor> {
        composite("cumsum", &[self], || {
            let dtype = if self.dtype().is_float() { self.dtype() } else { DType::I64 };
            let op = Cumsum { dim: self.shape().dim_of(axis)?, from_end: false };
            apply(op, [self.cast(dtype.widened())?])?.into_dtype(dtype)
        })
    }

    /// The `k` largest elements along an axis, and their `i64` indices: largest first, and the
    /// lowest index first in a tie.
    #[track_caller]
    pub fn topk(&self, k: usize, axis: isize) -> Result<(Tensor, Tensor)> {
        composite("topk", &[self], || {
            let indices = apply(TopK { k, dim: self.shape().dim_of(axis)? }, [self.clone()])?;
            Ok((self.take_along_axis(&indices, axis)?, indices))
        })
    }

    /// The `i64` index of the largest element along an axis, which is dropped.
    /// The lowest index wins a tie.
    #[track_caller]
    pub fn argmax(&self, axis: isize) -> Result<Tensor> {
        composite("argmax", &[self], || {
            let dim = self.shape().dim_of(axis)?;
            ensure!(self.shape()[dim] > 0, "the axis is empty");
            apply(TopK { k: 1, dim }, [self.clone()])?.squeeze(axis)
        })
    }

    /// The elements in ascending order along an axis, and their `i64` indices. Equal elements keep
    /// their order, and NaN comes last.
    #[doc(alias = "argsort")]
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Result<(Tensor, Tensor)> {
        self.sorted(axis, false)
    }

    /// [`sort`](Tensor::sort) in descending order. Equal elements still keep their order, and NaN
    /// comes first.
    #[track_caller]
    pub fn sort_descending(&self, axis: isize) -> Result<(Tensor, Tensor)> {
        self.sorted(axis, true)
    }

    #[track_caller]
    fn sorted(&self, axis: isize, descending: bool) -> Result<(Tensor, Tensor)> {
        composite("sort", &[self], || {
            let op = Sort { dim: self.shape().dim_of(axis)?, descending };
            exactly(apply_all(op, [self.clone()])?).map(<(Tensor, Tensor)>::from)
        })
    }
}

/// The ranks that share a dimension.
struct Sharers {
    axes: Dims,
    /// The length of each one's piece, in order.
    lengths: Vec<usize>,
    /// Which piece is this rank's.
    own: usize,
}

impl Sharers {
    fn of(spec: &Spec, dim: usize) -> Sharers {
        let (mesh, axes) = (&spec.layout.mesh, Dims::from_iter(spec.layout.axes_sharding(dim)));
        let (mut lengths, mut own) = (vec![spec.ty.shape[dim]], 0);
        for &axis in &axes {
            let count = mesh.sizes()[axis];
            let cut = |length: usize| {
                (0..count).map(move |index| piece(&(0..length), count, index).len())
            };
            lengths = lengths.into_iter().flat_map(cut).collect();
            own = own * count + mesh.coordinates()[axis];
        }
        Sharers { axes, lengths, own }
    }
}

#[derive(Debug, PartialEq)]
struct Cumsum {
    dim: usize,
    from_end: bool,
}

impl Op for Cumsum {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn attributes(&self) -> String {
        format!("{}{}", self.dim, if self.from_end { ", from the end" } else { "" })
    }

    fn reads_position(&self, _: &[&Type], dim: usize, _: usize) -> bool {
        dim == self.dim
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results).linear_in([0])
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        local.collectives("all_gather", &[self.dim])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (x, dim) = (&operands[0], self.dim);
        let sums =
            if self.from_end { x.flip(dim)?.cumsum(dim)?.flip(dim)? } else { x.cumsum(dim)? };
        let Sharers { axes, lengths, own } = Sharers::of(&local.operands[0], dim);
        if lengths.len() == 1 {
            return Ok(vec![sums]);
        }
        let totals = local.mesh.stack_summaries(&axes, &x.reduce(Reduction::Sum, &[dim])?)?;
        let earlier = if self.from_end { own + 1..lengths.len() } else { 0..own };
        let mut carry_shape = Dims::from(x.shape());
        carry_shape[dim] = 1;
        let carry =
            totals.narrow(0, earlier)?.reduce(Reduction::Sum, &[0])?.reshape(&carry_shape)?;
        Ok(vec![sums.binary(Binary::Add, carry, x.shape(), 0)?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let reversed = Cumsum { from_end: !self.from_end, ..*self };
        Ok(vec![Some(apply(reversed, [backward.cotangent(0)?])?)])
    }
}

/// Gives the indices alone.
#[derive(Debug, PartialEq)]
struct TopK {
    k: usize,
    dim: usize,
}

impl Op for TopK {
    fn name(&self) -> &'static str {
        "topk"
    }

    fn attributes(&self) -> String {
        format!("{} along {}", self.k, self.dim)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (k, shape) = (self.k, &operands[0].shape);
        ensure!(k <= shape[self.dim], "k is {k}, but the axis has {} elements", shape[self.dim]);
        Ok(vec![Type::new(DType::I64, shape.replacing(self.dim, &[k]))])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let operand = factors(0..operands[0].ndim());
        let mut result = operand.clone();
        result[self.dim] = None;
        Rule { combines: true, ..Rule::new([operand], [result]) }
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        local.collectives("all_gather", &[self.dim])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let last = operands[0].ndim() - 1;
        let swapped = swapped_with_last(self.dim, last);
        let x = operands[0].permute(&swapped)?;
        let best = x.top_k(self.k.min(x.shape()[last]))?;
        let sharers = Sharers::of(&local.operands[0], self.dim);
        if sharers.lengths.len() == 1 {
            return Ok(vec![best.permute(&swapped)?]);
        }
        // Each rank puts up its own best. In piece order, a tie still goes to the lowest index.
        let start = local.operands[0].region()[self.dim].start;
        let values = self.pool(local, &sharers, &pick(&x, &best)?)?;
        let indices = pick(
            &Array::iota(x.device(), start..start + x.shape()[last])?.broadcast_to(x.shape())?,
            &best,
        )?;
        let indices = self.pool(local, &sharers, &indices)?;
        Ok(vec![pick(&indices, &values.top_k(self.k)?)?.permute(&swapped)?])
    }
}

impl TopK {
    /// Joins all sharers' candidates along the last dimension.
    fn pool(&self, local: &Local, sharers: &Sharers, own: &Array) -> Result<Array> {
        let counts: Vec<usize> = sharers.lengths.iter().map(|&length| length.min(self.k)).collect();
        let (last, rows) = (own.ndim() - 1, &own.shape()[..own.ndim() - 1]);
        let blank =
            |count: usize| Array::zeros(own.device(), own.dtype(), &[rows, &[count]].concat());
        let columns = |range| Vec::from_iter(rows.iter().map(|&size| 0..size).chain([range]));
        let padded = blank(counts[0])?.write(&columns(0..counts[sharers.own]), own)?;
        let all = local.mesh.stack_summaries(&sharers.axes, &padded)?;
        let (mut pooled, mut start) = (blank(counts.iter().sum())?, 0);
        for (sharer, count) in counts.into_iter().enumerate() {
            let candidates = all.narrow(0, sharer..sharer + 1)?.reshape(padded.shape())?;
            pooled = pooled
                .write(&columns(start..start + count), &candidates.narrow(last, 0..count)?)?;
            start += count;
        }
        Ok(pooled)
    }
}

/// Gives the values and the indices. Each rank needs whole rows.
#[derive(Debug, PartialEq)]
struct Sort {
    dim: usize,
    descending: bool,
}

impl Op for Sort {
    fn name(&self) -> &'static str {
        "sort"
    }

    fn attributes(&self) -> String {
        format!("{}{}", self.dim, if self.descending { ", descending" } else { "" })
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![operands[0].clone(), Type { dtype: DType::I64, ..operands[0].clone() }])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let mut rows = factors(0..operands[0].ndim());
        rows[self.dim] = None;
        Rule::new([rows.clone()], [rows.clone(), rows])
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let swapped = swapped_with_last(self.dim, operands[0].ndim() - 1);
        let x = operands[0].permute(&swapped)?.contiguous()?;
        let order = x.argsort(self.descending)?;
        Ok(vec![pick(&x, &order)?.permute(&swapped)?, order.permute(&swapped)?])
    }

    fn saves(&self) -> Saves {
        Saves::Results
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(unpermuted(backward.cotangent(0)?, backward.result(1)?, self.dim)?)])
    }
}

/// The permutation that swaps `dim` and the last dimension, and so also swaps them back.
fn swapped_with_last(dim: usize, last: usize) -> Dims {
    let mut order: Dims = (0..=last).collect();
    order.swap(dim, last);
    order
}

/// The elements at valid `positions` along the last dimension.
fn pick(array: &Array, positions: &Array) -> Result<Array> {
    let last = array.ndim() - 1;
    Ok(array.gather(last, positions, Window { start: 0, total: array.shape()[last], tag: 0 })?)
}
