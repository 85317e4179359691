//! Ops on the slots of an array.
//!
//! The gradient of an array is an array in which an unwritten slot means zero. Each op here is
//! linear, and its gradient is another of them.

use super::{Items, holding};
use crate::autodiff::{Backward, Derivative, Gradients, Saves};
use crate::error::ensure;
use crate::ops::intrinsic::{Intrinsic, Passes, perform};
use crate::spmd::layout::Spec;
use crate::tensor::shape::{Form, Type};
use crate::tensor::symbolic::SymInt;
use crate::{Error, Result, Tensor};

pub(crate) fn read(array: &Tensor, index: SymInt) -> Result<Tensor> {
    perform(Read, vec![array.clone(), index.tensor(array.mesh())])
}

/// Of a gradient, whose item would be like `item`.
pub(crate) fn read_or_zeros(array: &Tensor, index: SymInt, item: &Spec) -> Result<Tensor> {
    perform(Read, vec![array.clone(), index.tensor(array.mesh()), item.zeros()?])
}

pub(crate) fn write(array: &Tensor, index: SymInt, item: &Tensor) -> Result<Tensor> {
    perform(Write, vec![array.clone(), item.clone(), index.tensor(array.mesh())])
}

pub(super) fn length(array: &Tensor) -> Result<SymInt> {
    SymInt::held_by(&perform(Length, vec![array.detach()])?)
}

/// The sum of two gradients, of tensors or of arrays.
pub(crate) fn add(a: Tensor, b: Tensor) -> Result<Tensor> {
    if a.spec.ty.is_array() { perform(Add, vec![a, b]) } else { a + b }
}

/// A gradient with the very slots of its array, and zeros where it had none.
pub(crate) fn filled_like(gradient: Tensor, array: &Tensor) -> Result<Tensor> {
    perform(Fill, vec![gradient, array.detach()])
}

/// From an array and an index. A third operand is what an unwritten slot gives.
#[derive(Debug, PartialEq)]
struct Read;

impl Intrinsic for Read {
    fn name(&self) -> &'static str {
        "array.read"
    }

    fn passes(&self) -> Passes {
        Passes::Operands(&[0, 2])
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        let (item, Some(zeros)) = (operands[0].item(), operands.get(2)) else {
            return Ok(vec![operands[0].item()?]);
        };
        let alike = item.ok().filter(|item| item.ty.ndim() == zeros.ty.ndim());
        let layout = alike.map_or_else(|| zeros.layout.clone(), |item| item.layout);
        Ok(vec![Spec { ty: zeros.ty.clone(), layout }])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (items, index) = (operands[0].items()?, operands[1].integer()?);
        Ok(vec![items.get(index).or(operands.get(2)).ok_or_else(|| missing(items, index))?.clone()])
    }
}

impl Derivative for Read {
    fn saves(&self) -> Saves {
        Saves::Operand(1)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let index = SymInt::held_by(&backward.operand(1)?)?;
        Ok(vec![Some(write(&backward.operands[0].zeros()?, index, &backward.cotangent(0)?)?)])
    }
}

pub(super) fn missing(items: &Items, index: i64) -> Error {
    Error::invalid(match (0..items.len()).contains(&index) {
        true => format!("slot {index} was never written"),
        false => format!("index {index} is out of range for {} slots", items.len()),
    })
}

/// From an array, an item and an index.
#[derive(Debug, PartialEq)]
struct Write;

impl Intrinsic for Write {
    fn name(&self) -> &'static str {
        "array.write"
    }

    fn passes(&self) -> Passes {
        Passes::Operands(&[0, 1])
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        let (array, item) = (operands[0], operands[1]);
        let fits = array.ty.dtype == item.ty.dtype && array.ty.depth == item.ty.depth + 1;
        ensure!(fits, "an array of {} cannot hold {}", array.ty.dtype, item.ty);
        ensure!(array.layout.mesh.is_kin(&item.layout.mesh), "the item is on another mesh");
        Ok(vec![array.merged(&item.collected())])
    }

    fn evaluate(&self, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let spec = self.infer(&[&operands[0].spec, &operands[1].spec])?.swap_remove(0);
        let index = operands[2].integer()?;
        ensure!((0..=Items::LAST_INDEX).contains(&index), "no array has a slot {index}");
        let item = Tensor { compute: None, ..operands.swap_remove(1) };
        let mut items = operands.swap_remove(0).into_items()?;
        items.set(index, item);
        Ok(vec![holding(spec, items)])
    }
}

impl Derivative for Write {
    fn saves(&self) -> Saves {
        Saves::Operand(2)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (index, dy) = (SymInt::held_by(&backward.operand(2)?)?, backward.cotangent(0)?);
        let item = backward.if_wanted(1, || read_or_zeros(&dy, index, &backward.operands[1]))?;
        Ok(vec![backward.if_wanted(0, || Edit::Erase.on(&dy, &[index]))?, item])
    }
}

/// From an array, and one index or the two ends of a range.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Edit {
    Erase,
    Remove,
    Open,
    /// Keeps a range of slots.
    Cut,
    /// Moves the first slots to a range.
    Paste,
}

impl Edit {
    pub fn on(self, array: &Tensor, indices: &[SymInt]) -> Result<Tensor> {
        let indices = indices.iter().map(|index| index.tensor(array.mesh()));
        perform(self, [array.clone()].into_iter().chain(indices).collect())
    }
}

impl Intrinsic for Edit {
    fn name(&self) -> &'static str {
        match self {
            Edit::Erase => "array.erase",
            Edit::Remove => "array.remove",
            Edit::Open => "array.open",
            Edit::Cut => "array.slice",
            Edit::Paste => "array.paste",
        }
    }

    fn passes(&self) -> Passes {
        Passes::Operands(&[0])
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![operands[0].clone()])
    }

    fn evaluate(&self, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (index, end) = (operands[1].integer()?, operands[operands.len() - 1].integer()?);
        let (spec, count) = (operands[0].spec.clone(), (end - index).max(0));
        let mut items = operands.swap_remove(0).into_items()?;
        let moved = |items: &Items, from: i64, to: i64| {
            let mut moved = Items::default();
            for (index, item) in items.within(from..from + count) {
                moved.set(index - from + to, item.clone());
            }
            moved.grow_to(to + count);
            moved
        };
        match self {
            Edit::Erase => items.erase(index),
            Edit::Remove => items.remove(index),
            Edit::Open => items.open(index),
            Edit::Cut => items = moved(&items, index, 0),
            Edit::Paste => items = moved(&items, 0, index),
        }
        Ok(vec![holding(spec, items)])
    }
}

impl Derivative for Edit {
    fn saves(&self) -> Saves {
        Saves::OperandsFrom(1)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let reverse = match self {
            Edit::Erase => Edit::Erase,
            Edit::Remove => Edit::Open,
            Edit::Open => Edit::Remove,
            Edit::Cut => Edit::Paste,
            Edit::Paste => Edit::Cut,
        };
        let indices =
            (1..backward.operands.len()).map(|it| SymInt::held_by(&backward.operand(it)?));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        Ok(vec![Some(reverse.on(&backward.cotangent(0)?, &indices)?)])
    }
}

#[derive(Debug, PartialEq)]
struct Add;

impl Intrinsic for Add {
    fn name(&self) -> &'static str {
        "array.add"
    }

    fn passes(&self) -> Passes {
        Passes::Operands(&[0, 1])
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        // A replicated item takes any other placements for free.
        let yields = operands[1].layout == operands[1].layout.mesh.replicated();
        let [earlier, later] = if yields { [1, 0] } else { [0, 1] }.map(|index| operands[index]);
        Ok(vec![earlier.merged(later)])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let spec = self.infer(&[&operands[0].spec, &operands[1].spec])?.swap_remove(0);
        let mut both = operands.into_iter().map(Tensor::into_items).collect::<Result<Vec<_>>>()?;
        both.sort_by_key(Items::written);
        let mut sum = both.swap_remove(1);
        for (index, term) in both[0].iter() {
            let so_far = sum.get(index).cloned();
            sum.erase(index);
            sum.set(index, so_far.map_or_else(|| Ok(term.clone()), |it| add(it, term.clone()))?);
        }
        Ok(vec![holding(spec, sum)])
    }
}

impl Derivative for Add {
    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?); 2])
    }
}

#[derive(Debug, PartialEq)]
struct Fill;

impl Intrinsic for Fill {
    fn name(&self) -> &'static str {
        "array.fill"
    }

    fn passes(&self) -> Passes {
        Passes::Operands(&[0, 1])
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        let (gradient, array) = (operands[0], operands[1]);
        let alike = |ty: &Type| ty.form == Form::Shaped && ty.ndim() == array.ty.ndim();
        let layout = if alike(&gradient.ty) { &gradient.layout } else { &array.layout };
        Ok(vec![Spec { ty: array.ty.clone(), layout: layout.clone() }])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let spec = self.infer(&[&operands[0].spec, &operands[1].spec])?.swap_remove(0);
        let (gradient, array, mut filled) =
            (operands[0].items()?, operands[1].items()?, Items::default());
        for (index, item) in array.iter() {
            filled.set(index, gradient.get(index).cloned().map_or_else(|| item.spec.zeros(), Ok)?);
        }
        filled.grow_to(array.len());
        Ok(vec![holding(spec, filled)])
    }
}

impl Derivative for Fill {
    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?)])
    }
}

#[derive(Debug, PartialEq)]
struct Length;

impl Derivative for Length {}

impl Intrinsic for Length {
    fn name(&self) -> &'static str {
        "array.length"
    }

    fn passes(&self) -> Passes {
        Passes::NoElements
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(vec![SymInt::Known(operands[0].items()?.len()).tensor(operands[0].mesh())])
    }
}
