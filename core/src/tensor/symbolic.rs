//! Whole numbers that an op needs on the host, and that a graph may learn only when it runs:
//! sizes, indices, shifts, and what varies a random key.

use derive_more::{Deref, Display};
use oarlock_kernels::Scalar;
use smallvec::SmallVec;

use crate::autodiff::Derivative;
use crate::error::ensure;
use crate::graph::Value;
use crate::graph::trace::RowRange;
use crate::ops::intrinsic::{Intrinsic, Passes, perform};
use crate::spmd::layout::Spec;
use crate::tensor::Data;
use crate::tensor::shape::Type;
use crate::{DType, Error, Mesh, Result, Shape, Tensor};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
pub enum SymInt {
    Known(i64),
    /// A value of a graph, which is a number on the host when the graph runs.
    #[display("?")]
    Captured(Value),
}

/// Gives what stands for a captured value.
pub(crate) type Binder<'a> = dyn FnMut(Value) -> Result<SymInt> + 'a;

/// The size of each dimension, with a way to learn those that a [`Shape`] calls unknown.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deref, Display)]
#[deref(forward)]
#[display("[{}]", Vec::from_iter(_0.iter().map(SymInt::to_string)).join(", "))]
pub struct SymShape(SmallVec<[SymInt; 6]>);

type Arithmetic = fn(&[i64]) -> Result<i64>;

impl SymInt {
    pub(crate) const ONE: SymInt = SymInt::Known(1);

    /// The one element of a tensor, which is then the same on every rank. A float gives its bits.
    pub(crate) fn read(tensor: &Tensor) -> Result<SymInt> {
        if let Data::Number(number) = tensor.data {
            return Ok(SymInt::Known(bits(number)));
        }
        let (world, everywhere) = (tensor.mesh().world(), tensor.mesh().replicated());
        let whole = world.allow_transfers(|| tensor.detach().moved(everywhere.placements()))?;
        Measure::Element.of(whole)
    }

    /// What an intrinsic that gives a number on the host has given.
    pub(crate) fn held_by(number: &Tensor) -> Result<SymInt> {
        match number.data {
            Data::Number(number) => Ok(SymInt::Known(bits(number))),
            Data::Captured(value) => Ok(SymInt::Captured(value)),
            _ => Err(Error::invalid(format!("expected a number on the host, not {number:?}"))),
        }
    }

    /// `function(arguments)`: now if they are known, or else when the graph runs. A name stands
    /// for one function.
    pub(crate) fn compute(
        mesh: &Mesh,
        name: &'static str,
        arguments: &[SymInt],
        function: Arithmetic,
    ) -> Result<SymInt> {
        let known: Option<SmallVec<[i64; 6]>> = arguments.iter().map(|it| it.known()).collect();
        if let Some(known) = known {
            return function(&known).map(SymInt::Known);
        }
        let operands = arguments.iter().map(|argument| argument.tensor(mesh)).collect();
        SymInt::held_by(&perform(Compute { name, function }, operands)?)
    }

    /// As a replicated `i64` scalar.
    pub(crate) fn tensor(self, mesh: &Mesh) -> Tensor {
        let data = match self {
            SymInt::Known(number) => Data::Number(Scalar::Int(number)),
            SymInt::Captured(value) => Data::Captured(value),
        };
        mesh.world().resolve(Tensor::holding(integer(mesh).into(), data))
    }

    pub(crate) fn known(self) -> Option<i64> {
        match self {
            SymInt::Known(number) => Some(number),
            SymInt::Captured(_) => None,
        }
    }

    /// The number, where the graph must have bound it already.
    pub(crate) fn get(self) -> Result<i64> {
        let unknown = || Error::invalid("a number is unknown until the graph runs").of_capture();
        self.known().ok_or_else(unknown)
    }

    pub(crate) fn bound(self, bind: &mut Binder) -> Result<SymInt> {
        match self {
            SymInt::Known(_) => Ok(self),
            SymInt::Captured(value) => bind(value),
        }
    }

    pub(crate) fn size(size: usize) -> SymInt {
        SymInt::Known(i64::try_from(size).unwrap_or(i64::MAX))
    }

    pub(crate) fn product(mesh: &Mesh, factors: &[SymInt]) -> Result<SymInt> {
        SymInt::compute(mesh, "product", factors, |factors| {
            Ok(factors.iter().fold(1i64, |product, &factor| product.saturating_mul(factor)))
        })
    }
}

impl SymShape {
    /// Fails if a size is negative.
    pub(crate) fn new(sizes: impl IntoIterator<Item = SymInt>) -> Result<SymShape> {
        let sizes = SymShape::from_iter(sizes);
        ensure!(
            sizes.iter().all(|it| it.known().is_none_or(|it| it >= 0)),
            "{sizes} has a negative size"
        );
        Ok(sizes)
    }

    /// What is known of the sizes now.
    pub(crate) fn outline(&self) -> Shape {
        self.iter().map(|size| size.known().map_or(Shape::UNKNOWN, |it| it as usize)).collect()
    }

    /// The type of a tensor with these sizes.
    pub(crate) fn typed(&self, dtype: DType) -> Type {
        let ty = Type::new(dtype, self.outline());
        Type { extents: (!ty.shape.is_known()).then(|| self.clone().into()), ..ty }
    }

    pub(crate) fn bound(&self, bind: &mut Binder) -> Result<SymShape> {
        SymShape::new(self.iter().map(|size| size.bound(bind)).collect::<Result<Vec<_>>>()?)
    }

    /// These with `sizes` in place of one dimension.
    pub(crate) fn replacing(&self, dim: usize, sizes: &[SymInt]) -> SymShape {
        self[..dim].iter().chain(sizes).chain(&self[dim + 1..]).copied().collect()
    }

    /// Those of a micro-batch. The size of the dimension that has the rows is known.
    pub(crate) fn on_rows(&self, rows: RowRange) -> SymShape {
        let dim = rows.along.dim;
        self.replacing(dim, &[SymInt::size(rows.shortened(self.outline()[dim]))])
    }

    /// The sizes to which both broadcast.
    pub(crate) fn broadcast(&self, other: &SymShape, mesh: &Mesh) -> Result<SymShape> {
        let outline = self.outline().broadcast(&other.outline())?;
        let size = |(dim, &size): (usize, &usize)| {
            let of = |sizes: &SymShape| {
                (dim + sizes.len()).checked_sub(outline.len()).map_or(SymInt::ONE, |dim| sizes[dim])
            };
            match [of(self), of(other)] {
                _ if size != Shape::UNKNOWN => Ok(SymInt::size(size)),
                [SymInt::ONE, size] | [size, SymInt::ONE] => Ok(size),
                [a, b] if a == b => Ok(a),
                both => {
                    SymInt::compute(mesh, "broadcast", &both, |it| Ok(it[usize::from(it[0] == 1)]))
                }
            }
        };
        outline.iter().enumerate().map(size).collect()
    }
}

impl FromIterator<SymInt> for SymShape {
    fn from_iter<I: IntoIterator<Item = SymInt>>(sizes: I) -> SymShape {
        SymShape(sizes.into_iter().collect())
    }
}

/// The spec of a number on the host.
pub(crate) fn integer(mesh: &Mesh) -> Spec {
    Spec { ty: Type::new(DType::I64, []), layout: mesh.replicated() }
}

fn bits(number: Scalar) -> i64 {
    match number {
        Scalar::Int(number) => number,
        Scalar::Float(number) => number.to_bits() as i64,
    }
}

/// Brings a number about its operand to the host.
#[derive(Debug, PartialEq)]
pub(crate) enum Measure {
    /// The one element of a replicated tensor.
    Element,
    /// That of a dimension.
    Size(usize),
    /// That of an array.
    Length,
}

impl Measure {
    pub fn of(self, operand: Tensor) -> Result<SymInt> {
        SymInt::held_by(&perform(self, vec![operand])?)
    }
}

impl Derivative for Measure {}

impl Intrinsic for Measure {
    fn name(&self) -> &'static str {
        match self {
            Measure::Element => "read",
            Measure::Size(_) => "dim",
            Measure::Length => "array.length",
        }
    }

    fn attributes(&self) -> String {
        if let Measure::Size(dim) = self { dim.to_string() } else { String::new() }
    }

    fn passes(&self) -> Passes {
        if *self == Measure::Element { Passes::Nothing } else { Passes::NoElements }
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let operand = &operands[0];
        let number = match *self {
            Measure::Element => SymInt::Known(only_element(operand)?),
            Measure::Size(dim) => SymInt::size(operand.shape()[dim]),
            Measure::Length => SymInt::Known(operand.items()?.len()),
        };
        Ok(vec![number.tensor(operand.mesh())])
    }
}

fn only_element(tensor: &Tensor) -> Result<i64> {
    ensure!(tensor.shape().numel() == 1, "{} is not one element", tensor.spec.ty);
    if let Some(number) = tensor.number() {
        return Ok(bits(number));
    }
    let mesh = tensor.mesh();
    mesh.world().count_read();
    let own = match tensor.dtype().is_float() {
        true => bits(Scalar::Float(tensor.item()?)),
        false => tensor.item()?,
    };
    // Unlike processors may round a replica differently, and must not take different paths.
    Ok(if mesh.is_alone() { own } else { mesh.world().share(&[own])?[0] })
}

struct Compute {
    name: &'static str,
    function: Arithmetic,
}

impl PartialEq for Compute {
    fn eq(&self, other: &Compute) -> bool {
        self.name == other.name
    }
}

impl Derivative for Compute {}

impl Intrinsic for Compute {
    fn name(&self) -> &'static str {
        self.name
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let arguments = operands.iter().map(Tensor::integer).collect::<Result<Vec<_>>>()?;
        Ok(vec![SymInt::Known((self.function)(&arguments)?).tensor(operands[0].mesh())])
    }
}
