//! Ops on the slots of an array.
//!
//! The gradient of an array is an array in which an unwritten slot means zero. Each op here is
//! linear, and its gradient is another of them.

use super::{Items, holding};
use crate::autodiff::{Backward, Derivative, Gradients, Saves};
use crate::error::ensure;
use crate::ops::intrinsic::{Intrinsic, Passes, perform};
use crate::spmd::layout::Spec;
use crate::tensor::shape::Form;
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
    perform(Edit::Write, vec![array.clone(), item.clone(), index.tensor(array.mesh())])
}

/// The sum of two gradients, of tensors or of arrays.
pub(crate) fn add(a: Tensor, b: Tensor) -> Result<Tensor> {
    if a.spec.ty.is_array() { perform(Edit::Add, vec![a, b]) } else { a + b }
}

/// A gradient with the very slots of its array, and zeros where it had none.
pub(crate) fn filled_like(gradient: Tensor, array: &Tensor) -> Result<Tensor> {
    perform(Edit::Fill, vec![gradient, array.detach()])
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

/// From an array and what is listed here, to another array.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Edit {
    /// An item and an index.
    Write,
    /// An index, whose slot it empties.
    Erase,
    /// An index, whose slot it takes out.
    Remove,
    /// An index, at which it inserts an empty slot.
    Open,
    /// The two ends of a range, whose slots it keeps.
    Cut,
    /// The two ends of a range, to which it moves the first slots.
    Paste,
    /// Another array.
    Add,
    /// The array whose very slots it is to have.
    Fill,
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
            Edit::Write => "array.write",
            Edit::Erase => "array.erase",
            Edit::Remove => "array.remove",
            Edit::Open => "array.open",
            Edit::Cut => "array.slice",
            Edit::Paste => "array.paste",
            Edit::Add => "array.add",
            Edit::Fill => "array.fill",
        }
    }

    fn passes(&self) -> Passes {
        let merges = matches!(self, Edit::Write | Edit::Add | Edit::Fill);
        Passes::Operands(if merges { &[0, 1] } else { &[0] })
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        let (array, other) = (operands[0], operands[1]);
        Ok(vec![match self {
            Edit::Write => {
                let fits = array.ty.dtype == other.ty.dtype && array.ty.depth == other.ty.depth + 1;
                ensure!(fits, "an array of {} cannot hold {}", array.ty.dtype, other.ty);
                ensure!(
                    array.layout.mesh.is_kin(&other.layout.mesh),
                    "the item is on another mesh"
                );
                array.merged(&other.collected())
            }
            Edit::Erase | Edit::Remove | Edit::Open | Edit::Cut | Edit::Paste => array.clone(),
            // A replicated item takes any other placements for free.
            Edit::Add if other.layout == other.layout.mesh.replicated() => other.merged(array),
            Edit::Add => array.merged(other),
            Edit::Fill => {
                let is_alike = array.ty.form == Form::Shaped && array.ty.ndim() == other.ty.ndim();
                let layout = if is_alike { &array.layout } else { &other.layout };
                Spec { ty: other.ty.clone(), layout: layout.clone() }
            }
        }])
    }

    fn evaluate(&self, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let spec = self.infer(&[&operands[0].spec, &operands[1].spec])?.swap_remove(0);
        let mut items = operands.remove(0).into_items()?;
        match self {
            Edit::Write => {
                let index = operands[1].integer()?;
                ensure!((0..=Items::LAST_INDEX).contains(&index), "no array has a slot {index}");
                items.set(index, Tensor { compute: None, ..operands.swap_remove(0) });
            }
            Edit::Erase => items.erase(operands[0].integer()?),
            Edit::Remove => items.remove(operands[0].integer()?),
            Edit::Open => items.open(operands[0].integer()?),
            Edit::Cut | Edit::Paste => {
                let (start, end) = (operands[0].integer()?, operands[1].integer()?);
                let (from, to) = if *self == Edit::Cut { (start, 0) } else { (0, start) };
                items = moved(&items, from, to, (end - start).max(0));
            }
            Edit::Add => items = sum([items, operands.swap_remove(0).into_items()?])?,
            Edit::Fill => items = filled(&items, operands[0].items()?)?,
        }
        Ok(vec![holding(spec, items)])
    }
}

impl Derivative for Edit {
    fn saves(&self) -> Saves {
        match self {
            Edit::Write => Saves::Operand(2),
            Edit::Add | Edit::Fill => Saves::Nothing,
            _ => Saves::OperandsFrom(1),
        }
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let dy = backward.cotangent(0)?;
        let reverse = match self {
            Edit::Write => {
                let index = SymInt::held_by(&backward.operand(2)?)?;
                let item =
                    backward.if_wanted(1, || read_or_zeros(&dy, index, &backward.operands[1]))?;
                return Ok(vec![backward.if_wanted(0, || Edit::Erase.on(&dy, &[index]))?, item]);
            }
            Edit::Add => return Ok(vec![Some(dy); 2]),
            Edit::Fill => return Ok(vec![Some(dy)]),
            Edit::Erase => Edit::Erase,
            Edit::Remove => Edit::Open,
            Edit::Open => Edit::Remove,
            Edit::Cut => Edit::Paste,
            Edit::Paste => Edit::Cut,
        };
        let indices =
            (1..backward.operands.len()).map(|it| SymInt::held_by(&backward.operand(it)?));
        Ok(vec![Some(reverse.on(&dy, &indices.collect::<Result<Vec<_>>>()?)?)])
    }
}

/// Only `count` slots, which start at `from`, and will at `to`.
fn moved(items: &Items, from: i64, to: i64, count: i64) -> Items {
    let mut moved = Items::default();
    for (index, item) in items.within(from..from + count) {
        moved.set(index - from + to, item.clone());
    }
    moved.grow_to(to + count);
    moved
}

fn sum(mut both: [Items; 2]) -> Result<Items> {
    both.sort_by_key(Items::written);
    let [terms, mut sum] = both;
    for (index, term) in terms.iter() {
        let so_far = sum.get(index).cloned();
        sum.erase(index);
        sum.set(index, so_far.map_or_else(|| Ok(term.clone()), |it| add(it, term.clone()))?);
    }
    Ok(sum)
}

fn filled(gradient: &Items, array: &Items) -> Result<Items> {
    let mut filled = Items::default();
    for (index, item) in array.iter() {
        filled.set(index, gradient.get(index).cloned().map_or_else(|| item.spec.zeros(), Ok)?);
    }
    filled.grow_to(array.len());
    Ok(filled)
}
