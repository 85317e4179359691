//! Writing into an existing tensor. Other handles, and what gradients have saved, keep the old value.

use std::ops::RangeBounds;

use oarlock_kernels::Array;

use super::movement::{Bounds, bounds_of, slice_length, slice_route};
use super::{Local, Op, Operand, exactly, same_dtype};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::ops::apply::{apply, attribute, composite};
use crate::spmd::layout::Placements;
use crate::spmd::route::{Route, Tiling, overwrite};
use crate::spmd::rule::Rule;
use crate::spmd::watch::Policy;
use crate::tensor::shape::Type;
use crate::{Result, Tensor};

impl Tensor {
    /// Replaces every element with `value`, which has this dtype and broadcasts to this shape. The
    /// layout stays as it is, and gradients flow on to `value`.
    ///
    /// This writes any op's result into an existing tensor: `out.assign(concat(&[&x, &y], 0))`.
    #[doc(alias("copy_", "out"))]
    #[track_caller]
    pub fn assign(&mut self, value: impl Operand) -> Result<()> {
        let value = value.beside(self, "assign")?;
        let new = composite("assign", &[self, &value], || {
            same_dtype(&[&self.spec.ty, &value.spec.ty])?;
            ensure!(value.mesh().is_kin(self.mesh()), "the value is on another mesh");
            let value = value.clone().sent_to(self.mesh())?;
            value.broadcast_to(self.extents())?.settled(self.placements())
        })?;
        *self = self.with_value(new);
        Ok(())
    }

    /// Replaces a [`slice`](Tensor::slice) with `value`, which has this dtype and broadcasts to the
    /// slice. Gradients flow to `value` there, and to the old elements elsewhere.
    ///
    /// It works in place unless the buffer is shared. So if the device or the transport fails
    /// midway, the tensor is left with no elements.
    #[doc(alias("set_item", "dynamic_update_slice"))]
    #[track_caller]
    pub fn assign_slice(
        &mut self,
        axis: isize,
        range: impl RangeBounds<isize>,
        value: impl Operand,
    ) -> Result<()> {
        let (value, old) = (value.beside(self, "assign_slice")?, self.spec.clone());
        let (world, specs) = (old.layout.mesh.world(), [&*old, &*value.spec].into_iter());
        attribute(world, "assign_slice", specs, || {
            same_dtype(&[&old.ty, &value.spec.ty])?;
            ensure!(value.mesh().is_kin(self.mesh()), "the value is on another mesh");
            let (dim, bounds) = (self.shape().dim_of(axis)?, bounds_of(range));
            let op = Overwrite { dim, bounds, placements: old.layout.placements.clone() };
            let sizes = self.extents();
            let length = slice_length(self.mesh(), sizes[dim], bounds)?;
            let value = value.broadcast_to(sizes.replacing(dim, &[length]))?;
            let stand_in = match world.policy() {
                Policy::Strict => self.clone(),
                _ => self.mesh().replicated().zeros([0], self.dtype())?,
            };
            let mut base = std::mem::replace(self, stand_in);
            let compute = base.compute.take();
            *self = Tensor { compute, ..apply(op, [base, value])? };
            Ok(())
        })
    }
}

/// Writes its second operand over a slice of its first, which has these placements.
#[derive(Debug, PartialEq)]
struct Overwrite {
    dim: usize,
    bounds: Bounds,
    placements: Placements,
}

impl Overwrite {
    fn route(&self, base: &Type) -> Route {
        slice_route(&base.shape, self.dim, self.bounds, 1).reversed()
    }
}

impl Op for Overwrite {
    fn name(&self) -> &'static str {
        "assign_slice"
    }

    fn reads_position(&self, _: &[&Type], dim: usize, _: usize) -> bool {
        dim == self.dim
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule { fetches: true, ..Rule::fixed(&self.placements) }
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        let [target, source] = [0, 1].map(|index| Tiling::of(&local.operands[index]));
        local.exchange(|| {
            Ok(self.route(&local.operands[0].ty).crosses(local.mesh, &source, &target))
        })
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [base, value] = exactly(operands)?;
        let [target, source] = [0, 1].map(|index| Tiling::of(&local.operands[index]));
        let route = self.route(&local.operands[0].ty);
        Ok(vec![overwrite(local.mesh, (source, value), (target, base), route)?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (mut dy, axis, [start, end]) = (backward.cotangent(0)?, self.dim as isize, self.bounds);
        let value = backward.if_wanted(1, || dy.slice(axis, start..end))?;
        let base = backward.if_wanted(0, || dy.assign_slice(axis, start..end, 0).map(|()| dy))?;
        Ok(vec![base, value])
    }
}
