//! Ops that only relabel elements: reshape, permute and broadcast.

use std::ops::Range;
use std::sync::Arc;

use oarlock_kernels::{Array, Dims};

use super::{Local, Op};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::{apply, composite};
use crate::spmd::regroup::{Group, crosses, has_inner_shard, regroup};
use crate::spmd::rule::{Destination, Factors, Rule, factors};
use crate::tensor::int::{known_ints, sym_ints};
use crate::tensor::shape::{Type, agreed, resolve_axis};
use crate::tensor::symbolic::{Binder, SymInt, SymShape};
use crate::{Ints, Result, Shape, Sizes, Tensor};

impl Tensor {
    /// The same elements in row-major order, with other sizes. One size may be -1, for the rest.
    ///
    /// Where dimensions merge or split, the outermost of them stays sharded. However the tensor
    /// lies, only the elements that change owner move.
    #[track_caller]
    pub fn reshape(&self, sizes: impl Ints) -> Result<Tensor> {
        composite("reshape", &[self], || {
            let mut sizes = sym_ints(&sizes)?;
            let rest = sizes.iter().position(|&size| size == SymInt::Known(-1));
            let is_valid = |(dim, size): (usize, &SymInt)| {
                Some(dim) == rest || size.known().is_none_or(|it| it >= 0)
            };
            let shown = SymShape::from_iter(sizes.clone());
            ensure!(
                sizes.iter().enumerate().all(is_valid),
                "{shown} may have no negative size but one -1"
            );
            if let Some(dim) = rest {
                sizes[dim] = self.remaining_size(sizes.clone())?;
            }
            self.clone().into_shape(sizes.into_iter().collect())
        })
    }

    /// The size for the -1 among `sizes`.
    fn remaining_size(&self, mut sizes: Vec<SymInt>) -> Result<SymInt> {
        // An unknown size that both sides have cancels, which may leave the rest known.
        let mut own = self.extents().to_vec();
        own.retain(|size| {
            let twin = sizes.iter().position(|it| it == size).filter(|_| size.known().is_none());
            twin.map(|dim| sizes.remove(dim)).is_none()
        });
        sizes.push(SymInt::product(self.mesh(), &own)?);
        SymInt::compute(self.mesh(), "remaining_size", &sizes, |it| {
            let (sizes, numel) = (&it[..it.len() - 1], it[it.len() - 1]);
            let others = sizes
                .iter()
                .fold(1i64, |product, size| product.saturating_mul(size.saturating_abs()));
            ensure!(
                others > 0 && numel % others == 0,
                "no size for the -1 in {sizes:?} gives exactly {numel} elements"
            );
            Ok(numel / others)
        })
    }

    /// Inserts a dimension of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Tensor> {
        composite("unsqueeze", &[self], || {
            let dim = resolve_axis(axis as i64, self.ndim() + 1)?;
            let mut sizes = self.extents().to_vec();
            sizes.insert(dim, SymInt::ONE);
            apply(Reshape::new(sizes.into_iter().collect(), Some(dim)), [self.clone()])
        })
    }

    /// Drops a dimension of size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Result<Tensor> {
        composite("squeeze", &[self], || {
            let dim = self.shape().dim_of(axis)?;
            ensure!(agreed(self.shape()[dim], 1).is_some(), "axis {axis} does not have size 1");
            apply(Reshape::new(self.extents().replacing(dim, &[]), Some(dim)), [self.clone()])
        })
    }

    /// Dimension `i` of the result is dimension `axes[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, axes: impl Ints) -> Result<Tensor> {
        composite("permute", &[self], || {
            let order = self.shape().dims_of(&known_ints(&axes)?)?;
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
    pub fn broadcast_to(&self, shape: impl Sizes) -> Result<Tensor> {
        composite("broadcast_to", &[self], || {
            let sizes = shape.extents()?;
            if sizes == self.extents() {
                Ok(self.clone())
            } else {
                apply(Broadcast(sizes), [self.clone()])
            }
        })
    }

    pub(crate) fn into_shape(self, sizes: SymShape) -> Result<Tensor> {
        if sizes == self.extents() { Ok(self) } else { apply(Reshape::new(sizes, None), [self]) }
    }
}

#[derive(Debug, Clone, PartialEq)]
struct Reshape {
    sizes: SymShape,
    /// The dimension of size 1 that it inserts or drops. Beside another of size 1, the shapes alone
    /// do not tell.
    unit: Option<usize>,
    destinations: Vec<Destination>,
}

impl Reshape {
    fn new(sizes: SymShape, unit: Option<usize>) -> Reshape {
        Reshape { sizes, unit, destinations: Vec::new() }
    }

    /// If a size is unknown, the groups that are likely.
    fn groups(&self, from: &Shape) -> Vec<Group> {
        let (from, to) = (from.typical(), self.sizes.outline().typical());
        if from.numel() == to.numel() {
            return self.smallest_groups(&from, &to);
        }
        let same = from.iter().rev().zip(to.iter().rev()).take_while(|(a, b)| a == b).count();
        let (i, j) = (from.len() - same, to.len() - same);
        [[0..i, 0..j]]
            .into_iter()
            .chain((0..same).map(|it| [i + it..i + it + 1, j + it..j + it + 1]))
            .collect()
    }

    /// A dimension of size 1 with no counterpart is in a group alone.
    fn smallest_groups(&self, from: &[usize], to: &[usize]) -> Vec<Group> {
        let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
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

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(Reshape { sizes: self.sizes.bound(bind)?, ..self.clone() })))
    }

    fn is_reshape(&self) -> bool {
        true
    }

    fn on_rows(&self, _: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Reshape::new(self.sizes.on_rows(rows), self.unit)))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (from, shape) = (&operands[0].shape, self.sizes.outline());
        let fits = shape.numel() == from.numel() || !(from.is_known() && shape.is_known());
        ensure!(fits, "{shape} does not have {} elements", from.numel());
        Ok(vec![self.sizes.typed(operands[0].dtype)])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let mut groups = self.groups(&operands[0].shape);
        groups.retain(|group| !group.iter().any(Range::is_empty));
        let leading = |side: usize, ndim: usize| -> Factors {
            (0..ndim).map(|dim| groups.iter().position(|group| group[side].start == dim)).collect()
        };
        let rule = Rule::new([leading(0, operands[0].ndim())], [leading(1, self.sizes.len())]);
        Rule { fetches: true, destinations: self.destinations.clone(), ..rule }.linear_in([0])
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        let (from, to) = (&local.operands[0], &local.results[0]);
        let has_elements = !to.ty.shape.contains(&0);
        local.exchange(|| Ok(has_elements && crosses([from, to], &self.groups(&from.ty.shape))))
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (from, to) = (&local.operands[0], &local.results[0]);
        if to.ty.shape.contains(&0) {
            return Ok(vec![Array::scratch(local.device(), to.ty.dtype, &to.local_shape())?]);
        }
        Ok(vec![regroup([from, to], &self.groups(&from.ty.shape), &operands[0])?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let dy = backward.cotangent(0)?;
        let mut reversed = Reshape::new(backward.operands[0].ty.extents(), self.unit);
        if !has_inner_shard(&dy.spec, &reversed.groups(dy.shape())) {
            reversed.destinations = backward.destinations();
        }
        Ok(vec![Some(apply(reversed, [dy])?)])
    }
}

#[derive(Debug, PartialEq)]
struct Permute(Dims);

impl Op for Permute {
    fn name(&self) -> &'static str {
        "permute"
    }

    fn attributes(&self) -> String {
        format!("{:?}", self.0)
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

#[derive(Debug, PartialEq)]
struct Broadcast(SymShape);

impl Op for Broadcast {
    fn name(&self) -> &'static str {
        "broadcast_to"
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(Broadcast(self.0.bound(bind)?))))
    }

    fn on_rows(&self, _: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Broadcast(self.0.on_rows(rows))))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (from, to) = (&operands[0].shape, self.0.outline());
        ensure!(from.broadcast(&to)?.agreed(&to).is_some(), "{from} does not broadcast to {to}");
        Ok(vec![self.0.typed(operands[0].dtype)])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results).linear_in([0])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![operands[0].broadcast_to(&local.results[0].local_shape())?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?.sum_to(backward.operands[0].ty.extents())?)])
    }
}
