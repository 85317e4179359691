//! From an array to one tensor, and back for the gradient.

use super::slots::missing;
use super::{Items, filled_like, holding};
use crate::Placement::{self, Replicate, Shard};
use crate::autodiff::{Backward, Derivative, Gradients, Saves};
use crate::error::ensure;
use crate::ops::intrinsic::{Intrinsic, Passes, perform};
use crate::spmd::layout::{Layout, Spec};
use crate::tensor::shape::{Form, Type, resolve_axis};
use crate::{Result, Shape, Tensor, concat, stack};

/// The items on a new first dimension, which may be empty if their shape is known.
pub(crate) fn stacked(array: Tensor) -> Result<Tensor> {
    Join { may_be_empty: true, ..Join::new(0, true) }.on(array)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Join {
    axis: isize,
    /// Whether the axis is a new one.
    stacks: bool,
    may_be_empty: bool,
}

impl Join {
    pub fn new(axis: isize, stacks: bool) -> Join {
        Join { axis, stacks, may_be_empty: false }
    }

    pub fn on(self, array: Tensor) -> Result<Tensor> {
        perform(self, vec![array])
    }

    /// The dimension of the joined tensor.
    fn dim(&self, item: &Type) -> Result<usize> {
        resolve_axis(self.axis as i64, item.ndim() + usize::from(self.stacks))
    }

    fn joined(&self, item: &Spec, size: usize) -> Result<Spec> {
        let (dim, mut shape) = (self.dim(&item.ty)?, item.ty.shape.to_vec());
        shape.splice(dim..dim + usize::from(!self.stacks), [size]);
        let layout =
            renumbered(&item.layout, |it| Shard(it + usize::from(self.stacks && it >= dim)));
        Ok(Spec { ty: Type::new(item.ty.dtype, shape), layout })
    }
}

impl Intrinsic for Join {
    fn name(&self) -> &'static str {
        if self.stacks { "array.stack" } else { "array.concat" }
    }

    fn attributes(&self) -> String {
        self.axis.to_string()
    }

    fn passes(&self) -> Passes {
        if self.stacks { Passes::Stacked { axis: self.axis } } else { Passes::Operands(&[0]) }
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![self.joined(&operands[0].item()?, Shape::UNKNOWN)?])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (array, items) = (&operands[0].spec, operands[0].items()?);
        if items.len() == 0 {
            ensure!(self.may_be_empty, "there are no tensors to join");
            let Spec { ty, layout } = self.joined(&array.item()?, 0)?;
            return Ok(vec![layout.zeros(ty.shape.assuming(0), ty.dtype)?]);
        }
        let parts = (0..items.len()).map(|it| items.get(it).ok_or_else(|| missing(items, it)));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Ok(vec![if self.stacks { stack(&parts, self.axis) } else { concat(&parts, self.axis) }?])
    }
}

impl Derivative for Join {
    fn saves(&self) -> Saves {
        Saves::Operands
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let operands = vec![backward.cotangent(0)?, backward.operand(0)?.detach()];
        Ok(vec![Some(perform(Part(*self), operands)?)])
    }
}

/// Cuts a tensor into items with the shapes of those of an array.
#[derive(Debug, PartialEq)]
struct Part(Join);

impl Intrinsic for Part {
    fn name(&self) -> &'static str {
        "array.part"
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        let (whole, ty) = (operands[0], &operands[1].ty);
        // An empty array may not know the shape of its items.
        if ty.form != Form::Shaped {
            return Ok(vec![operands[1].clone()]);
        }
        let dim = self.0.dim(ty)?;
        let layout = renumbered(&whole.layout, |it| match self.0.stacks {
            true if it == dim => Replicate,
            true if it > dim => Shard(it - 1),
            _ => Shard(it),
        });
        Ok(vec![Spec { ty: ty.clone(), layout }])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let spec = self.infer(&[&operands[0].spec, &operands[1].spec])?.swap_remove(0);
        let (Join { axis, stacks, .. }, whole) = (self.0, &operands[0]);
        let dim = whole.shape().dim_of(axis)?;
        let size = |(_, item): (i64, &Tensor)| if stacks { 1 } else { item.shape()[dim] };
        let (sizes, mut items) =
            (Vec::from_iter(operands[1].items()?.iter().map(size)), Items::default());
        if !sizes.is_empty() {
            // Each item would otherwise be fetched on its own, from the one rank that has it.
            let uncut =
                renumbered(
                    whole.layout(),
                    |it| if stacks && it == dim { Replicate } else { Shard(it) },
                );
            for part in whole.clone().moved(uncut.placements())?.split(&sizes, axis)? {
                items.push(if stacks { part.squeeze(axis)? } else { part });
            }
        }
        Ok(vec![holding(spec, items)])
    }
}

impl Derivative for Part {
    fn saves(&self) -> Saves {
        Saves::Operand(1)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(self.0.on(filled_like(backward.cotangent(0)?, &backward.operand(1)?)?)?)])
    }
}

/// A layout with another placement for each sharded dimension.
fn renumbered(layout: &Layout, shard: impl Fn(usize) -> Placement) -> Layout {
    let placement = |&it: &Placement| if let Shard(dim) = it { shard(dim) } else { it };
    layout.mesh.place(Vec::from_iter(layout.placements.iter().map(placement)))
}
