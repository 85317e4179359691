//! Ops that only relabel elements: reshape, permute and broadcast.

use std::ops::Range;

use oarlock_kernels::{Array, Dims, Scalar};

use super::{Local, Op};
use crate::apply::{apply, composite};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::layout::{Spec, extents};
use crate::shape::{Type, resolve_axis};
use crate::spmd::route::{Route, Tiling, deliver};
use crate::spmd::rule::{Factors, Rule, factors};
use crate::{Ints, Placement, Result, Shape, Tensor};

impl Tensor {
    /// The same elements in row-major order, with other sizes. One size may be -1, for the rest.
    ///
    /// Where dimensions merge or split, the outermost of them stays sharded. If its cuts shift,
    /// only the elements that change owner move.
    #[track_caller]
    pub fn reshape(&self, sizes: impl Ints) -> Result<Tensor> {
        composite("reshape", &[self], || {
            let (sizes, numel) = (sizes.to_ints(), self.shape().numel());
            let unknown = sizes.iter().filter(|&&size| size < 0).count();
            let valid = unknown <= 1 && sizes.iter().all(|&size| size >= -1);
            ensure!(valid, "{sizes:?} may have no negative size but one -1");
            let known =
                Shape::from_iter(sizes.iter().map(|size| size.unsigned_abs() as usize)).numel();
            let divides = unknown == 0 || (known > 0 && numel % known == 0);
            ensure!(divides, "no size for the -1 in {sizes:?} gives exactly {numel} elements");
            let size = |&size: &i64| usize::try_from(size).unwrap_or_else(|_| numel / known);
            self.clone().into_shape(sizes.iter().map(size).collect())
        })
    }

    /// Inserts a dimension of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Tensor> {
        composite("unsqueeze", &[self], || {
            let (before, after) =
                self.shape().split_at(resolve_axis(axis as i64, self.ndim() + 1)?);
            self.clone().into_shape([before, &[1], after].concat().into())
        })
    }

    /// Drops a dimension of size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Result<Tensor> {
        composite("squeeze", &[self], || {
            let dim = self.shape().dim_of(axis)?;
            ensure!(self.shape()[dim] == 1, "axis {axis} does not have size 1");
            self.clone().into_shape(self.shape().replacing(dim, &[]))
        })
    }

    /// Dimension `i` of the result is dimension `axes[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, axes: impl Ints) -> Result<Tensor> {
        composite("permute", &[self], || {
            let order = self.shape().dims_of(&axes.to_ints())?;
            ensure!(order.len() == self.ndim(), "{order:?} does not name every dimension");
            apply(Permute(order), [self.clone()])
        })
    }

    /// Swaps two dimensions.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Result<Tensor> {
        composite("transpose", &[self], || {
            let mut order: Dims = (0..self.ndim()).collect();
            order.swap(self.shape().dim_of(a)?, self.shape().dim_of(b)?);
            apply(Permute(order), [self.clone()])
        })
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules, without copying them.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        if shape == *self.shape() {
            Ok(self.clone())
        } else {
            apply(Broadcast(shape), [self.clone()])
        }
    }

    pub(super) fn into_shape(self, shape: Shape) -> Result<Tensor> {
        if shape == *self.shape() { Ok(self) } else { apply(Reshape(shape), [self]) }
    }
}

struct Reshape(Shape);

/// Consecutive dimensions of the operand, and those of the result that hold the same elements.
type Group = [Range<usize>; 2];

/// The smallest such groups. Dimensions of size 1 with no counterpart are in none.
fn groups(from: &[usize], to: &[usize]) -> Vec<Group> {
    let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
    while i < from.len() && j < to.len() {
        match (from[i], to[j]) {
            (1, size) if size != 1 => i += 1,
            (size, 1) if size != 1 => j += 1,
            (mut a, mut b) => {
                let starts = (i, j);
                (i, j) = (i + 1, j + 1);
                // Without elements, only the dimensions that match from the start form groups.
                if a != b && from.contains(&0) {
                    break;
                }
                while a != b {
                    if a < b {
                        (a, i) = (a * from[i], i + 1);
                    } else {
                        (b, j) = (b * to[j], j + 1);
                    }
                }
                groups.push([starts.0..i, starts.1..j]);
            }
        }
    }
    groups
}

impl Op for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (numel, shape) = (operands[0].shape.numel(), &self.0);
        ensure!(shape.numel() == numel, "{shape} does not have {numel} elements");
        Ok(vec![Type::new(operands[0].dtype, shape)])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let groups = groups(&operands[0].shape, &self.0);
        let leading = |side: usize, ndim: usize| -> Factors {
            (0..ndim).map(|dim| groups.iter().position(|group| group[side].start == dim)).collect()
        };
        Rule::new([leading(0, operands[0].ndim())], [leading(1, self.0.len())]).linear_in([0])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (mesh, from, to) = (local.mesh, &local.operands[0], &local.results[0]);
        if self.0.contains(&0) {
            return Ok(vec![Array::scratch(local.device(), to.ty.dtype, &to.local_shape())?]);
        }
        // With each group as one dimension, the two sides differ only in where it is cut.
        let groups = groups(&from.ty.shape, &self.0);
        let (source, target) = (merged(from, &groups, 0), merged(to, &groups, 1));
        let [held, wanted] = [&source, &target].map(|it| it.region(mesh, mesh.coordinates()));
        // Other ranks may still have elements to trade, which a watched world must hear of.
        if held == wanted && (source == target || !mesh.world().is_watched()) {
            return Ok(vec![operands[0].reshape(&to.local_shape())?]);
        }
        let whole: Dims =
            groups.iter().map(|[_, dims]| self.0[dims.clone()].iter().product()).collect();
        let sources = [(source, operands[0].reshape(&extents(&held))?)];
        let moved = deliver(mesh, &sources, &[target], &[Route::whole(&whole)], Scalar::Int(0))?;
        Ok(vec![moved[0].reshape(&to.local_shape())?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?.into_shape(backward.operands[0].ty.shape.clone())?)])
    }
}

/// How one side lies when each group is taken as one dimension.
fn merged(spec: &Spec, groups: &[Group], side: usize) -> Tiling {
    let sizes = || groups.iter().map(|group| &spec.ty.shape[group[side].clone()]);
    let placement = |&placement: &Placement| match placement {
        Placement::Shard(dim) => {
            Placement::Shard(groups.partition_point(|it| it[side].start < dim))
        }
        other => other,
    };
    Tiling {
        blocks: sizes().map(|sizes| sizes[0]).collect(),
        block_sizes: sizes().map(|sizes| sizes[1..].iter().product()).collect(),
        placements: spec.layout.placements.iter().map(placement).collect(),
    }
}

struct Permute(Dims);

impl Op for Permute {
    fn name(&self) -> &'static str {
        "permute"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let shape: Shape = self.0.iter().map(|&dim| operands[0].shape[dim]).collect();
        Ok(vec![Type::new(operands[0].dtype, shape)])
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::new([factors(0..self.0.len())], [factors(self.0.clone())]).linear_in([0])
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![operands[0].permute(&self.0)?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let mut inverse: Dims = (0..self.0.len()).collect();
        inverse.sort_by_key(|&position| self.0[position]);
        Ok(vec![Some(apply(Permute(inverse), [backward.cotangent(0)?])?)])
    }
}

struct Broadcast(Shape);

impl Op for Broadcast {
    fn name(&self) -> &'static str {
        "broadcast_to"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (from, to) = (&operands[0].shape, &self.0);
        ensure!(from.broadcast(to)? == *to, "{from} does not broadcast to {to}");
        Ok(vec![Type::new(operands[0].dtype, to)])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results).linear_in([0])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![operands[0].broadcast_to(&local.results[0].local_shape())?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?.sum_to(&backward.operands[0].ty.shape)?)])
    }
}
