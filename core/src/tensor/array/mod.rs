//! Arrays of tensors.
//!
//! Within the crate an array is a [`Tensor`] of an array type, so that trees, tapes and graphs need
//! to know only one kind of value.

mod items;
mod join;
mod slots;

use std::sync::Arc;

pub(crate) use items::Items;
pub(crate) use join::stacked;
pub(crate) use slots::{add, filled_like, read, read_or_zeros, write};

use crate::error::ensure;
use crate::ops::apply::composite;
use crate::spmd::layout::Spec;
use crate::tensor::Data;
use crate::tensor::shape::{Form, Type};
use crate::tensor::symbolic::{Measure, SymInt};
use crate::{DType, Error, Int, Mesh, Result, Tensor, Tree};
use join::Join;
use slots::Edit;

/// A list of tensors of one dtype, which may grow within a compiled loop.
///
/// The items may have any shapes and placements, and gradients flow through them. Like a tensor, an
/// array is a value: a clone is cheap, and does not see later changes. An index is an integer, or a
/// tensor of one. In a compiled function, items that are read must have one number of dimensions.
#[derive(derive_more::Debug, Clone)]
#[debug("{_0:?}")]
pub struct TensorArray(Tensor);

impl TensorArray {
    /// An array with no slots.
    pub fn new(mesh: &Mesh, dtype: DType) -> TensorArray {
        let ty = Type { depth: 1, form: Form::Unwritten, ..Type::new(dtype, []) };
        TensorArray(empty(Spec { ty, layout: mesh.replicated() }))
    }

    /// The number of slots, written or not, as an `i64` scalar.
    #[track_caller]
    pub fn length(&self) -> Result<Tensor> {
        composite("length", &[&self.0], || Ok(self.len()?.tensor(self.0.mesh())))
    }

    /// The item in a slot, which must have been written.
    #[track_caller]
    pub fn read(&self, index: impl Into<Int>) -> Result<Tensor> {
        composite("read", &[&self.0], || read(&self.0, index.into().sym_int()?))
    }

    /// Puts an item in a slot. Past the end, the array grows, and the slots between are unwritten.
    #[track_caller]
    pub fn write(&mut self, index: impl Into<Int>, item: &Tensor) -> Result<()> {
        let written = || write(&self.0, index.into().sym_int()?, item);
        self.0 = composite("write", &[&self.0, item], written)?;
        Ok(())
    }

    /// Adds an item at the end.
    #[track_caller]
    pub fn push(&mut self, item: &Tensor) -> Result<()> {
        self.0 = composite("push", &[&self.0, item], || write(&self.0, self.len()?, item))?;
        Ok(())
    }

    /// Takes an item out, so that the later ones move up. A negative index counts from the end.
    #[track_caller]
    pub fn pop(&mut self, index: impl Into<Int>) -> Result<Tensor> {
        let item;
        (item, self.0) = composite("pop", &[&self.0], || {
            let arguments = [index.into().sym_int()?, self.len()?];
            let index = SymInt::compute(self.0.mesh(), "from_end", &arguments, |it| {
                let (index, len) = (it[0], it[1]);
                ensure!(
                    (-len..len).contains(&index),
                    "index {index} is out of range for {len} slots"
                );
                Ok(index.rem_euclid(len))
            })?;
            Ok((read(&self.0, index)?, Edit::Remove.on(&self.0, &[index])?))
        })?;
        Ok(item)
    }

    /// The slots from `start` up to `stop`, by Python's rules: negative bounds count from the end,
    /// and bounds past either end are clamped.
    #[track_caller]
    pub fn slice(&self, start: impl Into<Int>, stop: impl Into<Int>) -> Result<TensorArray> {
        composite("slice", &[&self.0], || {
            let len = self.len()?;
            let clamped = |bound: Int| {
                SymInt::compute(self.0.mesh(), "clamp", &[bound.sym_int()?, len], |it| {
                    Ok((if it[0] < 0 { it[0] + it[1] } else { it[0] }).clamp(0, it[1]))
                })
            };
            let bounds = [clamped(start.into())?, clamped(stop.into())?];
            Edit::Cut.on(&self.0, &bounds).map(TensorArray)
        })
    }

    /// [`stack`](crate::stack) of all items. Every slot must have been written.
    #[track_caller]
    pub fn stack(&self, axis: isize) -> Result<Tensor> {
        composite("stack", &[&self.0], || Join::new(axis, true).on(self.0.clone()))
    }

    /// [`concat`](crate::concat()) of all items. Every slot must have been written.
    #[track_caller]
    pub fn concat(&self, axis: isize) -> Result<Tensor> {
        composite("concat", &[&self.0], || Join::new(axis, false).on(self.0.clone()))
    }

    fn len(&self) -> Result<SymInt> {
        Measure::Length.of(self.0.detach())
    }
}

/// One leaf, which no op of a tensor takes.
impl Tree for TensorArray {
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        visitor(prefix, &self.0);
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        visitor(prefix, &mut self.0);
    }
}

pub(crate) fn empty(spec: Spec) -> Tensor {
    holding(spec, Items::default())
}

pub(crate) fn holding(spec: impl Into<Arc<Spec>>, items: Items) -> Tensor {
    Tensor::holding(spec.into(), Data::Items(items))
}

impl Spec {
    /// That of an array of such values.
    pub fn collected(&self) -> Spec {
        let ty = Type { depth: self.ty.depth + 1, ..self.ty.outline() };
        Spec { ty, layout: self.layout.clone() }
    }

    /// That of an item of this array.
    fn item(&self) -> Result<Spec> {
        let ty = Type { depth: self.ty.depth - 1, ..self.ty.clone() };
        let known = |form| ty.is_array() || ty.form != form;
        ensure!(known(Form::Unwritten), "nothing has been written to the array");
        if !known(Form::Mixed) {
            let message = "in a graph, the items of an array must have one number of dimensions";
            return Err(Error::invalid(message).of_capture());
        }
        Ok(Spec { ty, layout: self.layout.clone() })
    }

    /// That of an array that may have the items of either. It expects them to lie as those of
    /// `later` do, and an item that does not is moved when a graph reads it.
    pub fn merged(&self, later: &Spec) -> Spec {
        let (ty, mesh) = (&self.ty, &self.layout.mesh);
        match (ty.form, later.ty.form, ty.shape.joined(&later.ty.shape)) {
            (Form::Unwritten, ..) => later.clone(),
            (_, Form::Unwritten, _) => self.clone(),
            (Form::Shaped, Form::Shaped, Some(shape)) => {
                Spec { ty: Type { shape, ..ty.clone() }, layout: later.layout.clone() }
            }
            _ => {
                let ty = Type { depth: ty.depth, form: Form::Mixed, ..Type::new(ty.dtype, []) };
                Spec { ty, layout: mesh.replicated() }
            }
        }
    }
}
