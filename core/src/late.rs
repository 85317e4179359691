//! Whole numbers that an op needs on the host, and that a graph may learn only when it runs:
//! sizes, indices, shifts, and what varies a random key.

use std::fmt;
use std::ops::Deref;

use oarlock_kernels::Scalar;
use smallvec::SmallVec;

use crate::autodiff::Derivative;
use crate::error::ensure;
use crate::graph::Value;
use crate::layout::Spec;
use crate::routine::{Routine, perform};
use crate::shape::Type;
use crate::sketch::RowRange;
use crate::tensor::Data;
use crate::{DType, Error, Mesh, Result, Shape, Tensor};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Late {
    Known(i64),
    /// A value of a graph, which is a number on the host when the graph runs.
    Captured(Value),
}

/// Gives what stands for a captured value.
pub(crate) type Binder<'a> = dyn FnMut(Value) -> Result<Late> + 'a;

/// The size of each dimension, with a way to learn those that a [`Shape`] calls unknown.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Extents(SmallVec<[Late; 6]>);

type Arithmetic = fn(&[i64]) -> Result<i64>;

impl Late {
    pub(crate) const ONE: Late = Late::Known(1);

    /// The one element of a tensor, which is then the same on every rank. A float gives its bits.
    pub(crate) fn read(tensor: &Tensor) -> Result<Late> {
        if let Data::Number(number) = tensor.data {
            return Ok(Late::Known(bits(number)));
        }
        let (world, everywhere) = (tensor.mesh().world(), tensor.mesh().replicated());
        let whole = world.allow_transfers(|| tensor.detach().moved(everywhere.placements()))?;
        Late::held_by(&perform(Read, vec![whole])?)
    }

    /// What a routine that gives a number on the host has given.
    pub(crate) fn held_by(number: &Tensor) -> Result<Late> {
        match number.data {
            Data::Number(number) => Ok(Late::Known(bits(number))),
            Data::Captured(value) => Ok(Late::Captured(value)),
            _ => Err(Error::invalid(format!("expected a number on the host, not {number:?}"))),
        }
    }

    /// `function(arguments)`: now if they are known, or else when the graph runs. A name stands
    /// for one function.
    pub(crate) fn compute(
        mesh: &Mesh,
        name: &'static str,
        arguments: &[Late],
        function: Arithmetic,
    ) -> Result<Late> {
        let known: Option<SmallVec<[i64; 6]>> = arguments.iter().map(|it| it.known()).collect();
        if let Some(known) = known {
            return function(&known).map(Late::Known);
        }
        let operands = arguments.iter().map(|argument| argument.tensor(mesh)).collect();
        Late::held_by(&perform(Compute { name, function }, operands)?)
    }

    /// As a replicated `i64` scalar.
    pub(crate) fn tensor(self, mesh: &Mesh) -> Tensor {
        let data = match self {
            Late::Known(number) => Data::Number(Scalar::Int(number)),
            Late::Captured(value) => Data::Captured(value),
        };
        mesh.world().resolve(Tensor::holding(integer(mesh).into(), data))
    }

    pub(crate) fn known(self) -> Option<i64> {
        match self {
            Late::Known(number) => Some(number),
            Late::Captured(_) => None,
        }
    }

    /// The number, where the graph must have bound it already.
    pub(crate) fn get(self) -> Result<i64> {
        let unknown = || Error::invalid("a number is unknown until the graph runs").of_capture();
        self.known().ok_or_else(unknown)
    }

    pub(crate) fn bound(self, bind: &mut Binder) -> Result<Late> {
        match self {
            Late::Known(_) => Ok(self),
            Late::Captured(value) => bind(value),
        }
    }

    pub(crate) fn size(size: usize) -> Late {
        Late::Known(i64::try_from(size).unwrap_or(i64::MAX))
    }

    pub(crate) fn product(mesh: &Mesh, factors: &[Late]) -> Result<Late> {
        Late::compute(mesh, "product", factors, |factors| {
            Ok(factors.iter().fold(1i64, |product, &factor| product.saturating_mul(factor)))
        })
    }
}

impl Extents {
    /// Fails if a size is negative.
    pub(crate) fn new(sizes: impl IntoIterator<Item = Late>) -> Result<Extents> {
        let sizes = Extents::from_iter(sizes);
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

    pub(crate) fn bound(&self, bind: &mut Binder) -> Result<Extents> {
        Extents::new(self.iter().map(|size| size.bound(bind)).collect::<Result<Vec<_>>>()?)
    }

    /// These with `sizes` in place of one dimension.
    pub(crate) fn replacing(&self, dim: usize, sizes: &[Late]) -> Extents {
        self[..dim].iter().chain(sizes).chain(&self[dim + 1..]).copied().collect()
    }

    /// Those of a micro-batch. The size of the dimension that has the rows is known.
    pub(crate) fn on_rows(&self, rows: RowRange) -> Extents {
        let dim = rows.along.dim;
        self.replacing(dim, &[Late::size(rows.shortened(self.outline()[dim]))])
    }

    /// The sizes to which both broadcast.
    pub(crate) fn broadcast(&self, other: &Extents, mesh: &Mesh) -> Result<Extents> {
        let outline = self.outline().broadcast(&other.outline())?;
        let size = |(dim, &size): (usize, &usize)| {
            let of = |sizes: &Extents| {
                (dim + sizes.len()).checked_sub(outline.len()).map_or(Late::ONE, |dim| sizes[dim])
            };
            match [of(self), of(other)] {
                _ if size != Shape::UNKNOWN => Ok(Late::size(size)),
                [Late::ONE, size] | [size, Late::ONE] => Ok(size),
                [a, b] if a == b => Ok(a),
                both => {
                    Late::compute(mesh, "broadcast", &both, |it| Ok(it[usize::from(it[0] == 1)]))
                }
            }
        };
        outline.iter().enumerate().map(size).collect()
    }
}

impl Deref for Extents {
    type Target = [Late];

    fn deref(&self) -> &[Late] {
        &self.0
    }
}

impl FromIterator<Late> for Extents {
    fn from_iter<I: IntoIterator<Item = Late>>(sizes: I) -> Extents {
        Extents(sizes.into_iter().collect())
    }
}

impl fmt::Display for Late {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Late::Known(number) => write!(f, "{number}"),
            Late::Captured(_) => f.write_str("?"),
        }
    }
}

impl fmt::Display for Extents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", Vec::from_iter(self.iter().map(Late::to_string)).join(", "))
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

/// Brings the one element of a replicated tensor to the host.
#[derive(Debug)]
struct Read;

impl Derivative for Read {}

impl Routine for Read {
    fn name(&self) -> &'static str {
        "read"
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![integer(&operands[0].layout.mesh)])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (tensor, mesh) = (&operands[0], operands[0].mesh());
        ensure!(tensor.shape().numel() == 1, "{} is not one element", tensor.spec.ty);
        if let Data::Number(number) = tensor.data {
            return Ok(vec![Late::Known(bits(number)).tensor(mesh)]);
        }
        mesh.world().count_read();
        let own = match tensor.dtype().is_float() {
            true => bits(Scalar::Float(tensor.item()?)),
            false => tensor.item()?,
        };
        // Unlike processors may round a replica differently, and must not take different paths.
        let agreed = if mesh.is_alone() { own } else { mesh.world().share(&[own])?[0] };
        Ok(vec![Late::Known(agreed).tensor(mesh)])
    }
}

struct Compute {
    name: &'static str,
    function: Arithmetic,
}

impl fmt::Debug for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Derivative for Compute {}

impl Routine for Compute {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![integer(&operands[0].layout.mesh)])
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let arguments = operands.iter().map(Tensor::integer).collect::<Result<Vec<_>>>()?;
        Ok(vec![Late::Known((self.function)(&arguments)?).tensor(operands[0].mesh())])
    }
}
