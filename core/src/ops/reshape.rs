//! Ops that only relabel elements: reshape, permute and broadcast.

use std::ops::Range;

use oarlock_kernels::{Array, Dims};

use super::{Local, Op};
use crate::apply::{apply, composite};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::shape::{Type, resolve_axis};
use crate::spmd::regroup::{Group, has_inner_shard, regroup};
use crate::spmd::rule::{Destination, Factors, Rule, factors};
use crate::{Ints, Result, Shape, Tensor};

impl Tensor {
    /// The same elements in row-major order, with other sizes. One size may be -1, for the rest.
    ///
    /// Where dimensions merge or split, the outermost of them stays sharded. However the tensor
    /// lies, only the elements that change owner move.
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
            let dim = resolve_axis(axis as i64, self.ndim() + 1)?;
            let (before, after) = self.shape().split_at(dim);
            apply(Reshape::new([before, &[1], after].concat().into(), Some(dim)), [self.clone()])
        })
    }

    /// Drops a dimension of size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Result<Tensor> {
        composite("squeeze", &[self], || {
            let dim = self.shape().dim_of(axis)?;
            ensure!(self.shape()[dim] == 1, "axis {axis} does not have size 1");
            apply(Reshape::new(self.shape().replacing(dim, &[]), Some(dim)), [self.clone()])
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
        if shape == *self.shape() { Ok(self) } else { apply(Reshape::new(shape, None), [self]) }
    }
}

struct Reshape {
    shape: Shape,
    /// The dimension of size 1 that it inserts or drops. Beside another of size 1, the shapes alone
    /// do not tell.
    unit: Option<usize>,
    destinations: Vec<Destination>,
}

impl Reshape {
    fn new(shape: Shape, unit: Option<usize>) -> Reshape {
        Reshape { shape, unit, destinations: Vec::new() }
    }

    /// The smallest groups. A dimension of size 1 with no counterpart is in a group alone.
    fn groups(&self, from: &[usize]) -> Vec<Group> {
        let (to, mut groups, mut i, mut j) = (&self.shape, Vec::new(), 0, 0);
        while i < from.len() || j < to.len() {
            let (starts, at_unit) = ((i, j), i == j && self.unit == Some(i));
            match (from.get(i), to.get(j)) {
                (Some(1), size) if size != Some(&1) || (at_unit && from.len() > to.len()) => i += 1,
                (size, Some(1)) if size != Some(&1) || at_unit => j += 1,
                (Some(&(mut a)), Some(&(mut b))) if a == b || !from.contains(&0) => {
                    (i, j) = (i + 1, j + 1);
                    while a != b {
                        if a < b {
                            (a, i) = (a * from[i], i + 1);
                        } else {
                            (b, j) = (b * to[j], j + 1);
                        }
                    }
                }
                // Without elements, only the dimensions that match from the start form groups.
                _ => break,
            }
            groups.push([starts.0..i, starts.1..j]);
        }
        groups
    }
}

impl Op for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (numel, shape) = (operands[0].shape.numel(), &self.shape);
        ensure!(shape.numel() == numel, "{shape} does not have {numel} elements");
        Ok(vec![Type::new(operands[0].dtype, shape)])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let mut groups = self.groups(&operands[0].shape);
        groups.retain(|group| !group.iter().any(Range::is_empty));
        let leading = |side: usize, ndim: usize| -> Factors {
            (0..ndim).map(|dim| groups.iter().position(|group| group[side].start == dim)).collect()
        };
        let rule = Rule::new([leading(0, operands[0].ndim())], [leading(1, self.shape.len())]);
        Rule { fetches: true, destinations: self.destinations.clone(), ..rule }.linear_in([0])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (from, to) = (&local.operands[0], &local.results[0]);
        if self.shape.contains(&0) {
            return Ok(vec![Array::scratch(local.device(), to.ty.dtype, &to.local_shape())?]);
        }
        Ok(vec![regroup([from, to], &self.groups(&from.ty.shape), &operands[0])?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let dy = backward.cotangent(0)?;
        let mut reversed = Reshape::new(backward.operands[0].ty.shape.clone(), self.unit);
        if !has_inner_shard(&dy.spec, &reversed.groups(dy.shape())) {
            reversed.destinations = backward.destinations();
        }
        Ok(vec![Some(apply(reversed, [dy])?)])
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
