use std::fmt;
use std::sync::Arc;

use derive_more::From;
use oarlock_kernels::{DType, Dims};

use crate::error::ensure;
use crate::tensor::symbolic::{SymInt, SymShape};
use crate::{Error, Placement, Result};

/// The global size of each dimension of a tensor. It reads as a slice of `usize`.
#[derive(derive_more::Debug, Clone, Default, PartialEq, Eq, Hash, From)]
#[debug("{}", self)]
#[from(&[usize], Vec<usize>)]
pub struct Shape(Dims);

impl std::ops::Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

/// All that an op's type rule sees of a tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Shape,
    /// For a captured tensor with unknown sizes, the values that give them.
    pub extents: Option<Arc<SymShape>>,
    /// 1 for an array of such tensors, 2 for an array of those, and so on.
    pub depth: u8,
    pub form: Form,
    /// Whether its rows are expected to lie with their experts. Only costs depend on that.
    pub routed: Option<Routed>,
}

/// Says that a tensor is `[tokens.., choices, features..]`, with each row kept by the expert of
/// that choice. To shard the choices is then to shard the experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Routed {
    /// That of the choices.
    pub dim: usize,
    /// How many experts there are.
    pub experts: usize,
}

/// What the shape says of the items of an array.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// All have it.
    Shaped,
    /// There are none.
    Unwritten,
    /// They have different numbers of dimensions.
    Mixed,
}

/// What an unknown size counts as, where placements are chosen.
const TYPICAL_SIZE: usize = 1021;

impl Shape {
    /// Stands for a size that a compiled function learns only when it runs. It prints as `?`.
    /// [`Tensor::dim`](crate::Tensor::dim) gives such a size as a value.
    pub const UNKNOWN: usize = usize::MAX;

    /// Whether no size is [`UNKNOWN`](Shape::UNKNOWN).
    pub fn is_known(&self) -> bool {
        !self.contains(&Shape::UNKNOWN)
    }

    /// What is known of two shapes that must be equal, unless they cannot be.
    pub(crate) fn agreed(&self, other: &[usize]) -> Option<Shape> {
        let sizes = self.iter().zip(other).map(|(&a, &b)| agreed(a, b));
        (self.len() == other.len()).then(|| sizes.collect())?
    }

    /// What is known of a shape that may be either, if they have as many dimensions.
    pub(crate) fn joined(&self, other: &Shape) -> Option<Shape> {
        let sizes =
            self.iter().zip(other.iter()).map(|(&a, &b)| if a == b { a } else { Shape::UNKNOWN });
        (self.len() == other.len()).then(|| sizes.collect())
    }

    /// With `size` for each that is unknown.
    pub(crate) fn assuming(&self, size: usize) -> Shape {
        self.iter().map(|&it| if it == Shape::UNKNOWN { size } else { it }).collect()
    }

    /// With a guess for each size that is unknown.
    pub(crate) fn typical(&self) -> Shape {
        self.assuming(TYPICAL_SIZE)
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The dimension that `axis` names. Negative axes count from the end.
    pub(crate) fn dim_of(&self, axis: isize) -> Result<usize> {
        resolve_axis(axis as i64, self.len())
    }

    /// The distinct dimensions that `axes` name, in the order given.
    pub(crate) fn dims_of(&self, axes: &[i64]) -> Result<Dims> {
        let mut dims = Dims::new();
        for &axis in axes {
            let dim = resolve_axis(axis, self.len())?;
            ensure!(!dims.contains(&dim), "the axes {axes:?} name dimension {dim} twice");
            dims.push(dim);
        }
        Ok(dims)
    }

    /// This shape with `sizes` in place of one dimension.
    pub(crate) fn replacing(&self, dim: usize, sizes: &[usize]) -> Shape {
        self[..dim].iter().chain(sizes).chain(&self[dim + 1..]).copied().collect()
    }

    /// The shape to which both broadcast, by NumPy's rules.
    pub(crate) fn broadcast(&self, other: &Shape) -> Result<Shape> {
        let (long, short) = if self.len() >= other.len() { (self, other) } else { (other, self) };
        let mut result = long.clone();
        for (size, &wanted) in result.0.iter_mut().rev().zip(short.iter().rev()) {
            let unfit =
                || Error::invalid(format!("the shapes {self} and {other} do not broadcast"));
            *size = match (*size, wanted) {
                (1, size) | (size, 1) => size,
                (size, wanted) => agreed(size, wanted).ok_or_else(unfit)?,
            };
        }
        Ok(result)
    }
}

/// What is known of two sizes that must be equal, unless they cannot be.
pub(crate) fn agreed(a: usize, b: usize) -> Option<usize> {
    (a == b || a.max(b) == Shape::UNKNOWN).then_some(a.min(b))
}

pub(crate) fn resolve_axis(axis: i64, ndim: usize) -> Result<usize> {
    let dim = if axis < 0 { axis + ndim as i64 } else { axis };
    ensure!((0..ndim as i64).contains(&dim), "axis {axis} is out of range for {ndim} dimensions");
    Ok(dim as usize)
}

impl Routed {
    /// Whether ranks have different rows under this placement.
    pub fn cuts_rows(self, placement: Placement) -> bool {
        matches!(placement, Placement::Shard(dim) if dim <= self.dim)
    }

    /// Whether such a change of placement takes the rows away from their experts.
    pub fn moves_rows(self, from: Placement, to: Placement) -> bool {
        from != to && (self.cuts_rows(from) || self.cuts_rows(to))
    }

    /// The part of all rows that so many experts get, at `imbalance` times an even share.
    pub fn share(self, experts: usize, imbalance: f64) -> f64 {
        (imbalance * experts as f64 / self.experts as f64).min(1.0)
    }

    /// Into how many parts ranks can cut a dimension of a tensor that may be routed.
    pub fn divisible(routed: Option<Routed>, shape: &[usize], dim: usize) -> usize {
        routed.filter(|it| it.dim == dim).map_or(shape[dim], |it| it.experts)
    }
}

impl Type {
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Type {
        let shape = shape.into();
        Type { dtype, shape, extents: None, depth: 0, form: Form::Shaped, routed: None }
    }

    /// Without the values that give its unknown sizes, so that it may describe another tensor.
    pub fn outline(&self) -> Type {
        Type { extents: None, ..self.clone() }
    }

    pub fn extents(&self) -> SymShape {
        match &self.extents {
            Some(extents) => SymShape::clone(extents),
            None => self.shape.iter().map(|&size| SymInt::size(size)).collect(),
        }
    }

    pub fn is_array(&self) -> bool {
        self.depth > 0
    }

    pub fn may_be_one_element(&self) -> bool {
        !self.is_array() && self.shape.iter().all(|&size| agreed(size, 1).is_some())
    }

    pub fn ndim(&self) -> usize {
        self.shape.len()
    }

    /// Fails if the size in bytes cannot be represented, which all later arithmetic relies on.
    pub fn check_size(&self) -> Result<()> {
        (self.shape.iter())
            .try_fold(self.dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)))
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .map(drop)
            .ok_or_else(|| Error::invalid(format!("the size of {self} overflows")))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", "array of ".repeat(self.depth.into()), self.dtype)?;
        let routed = if self.routed.is_some() { " by expert" } else { "" };
        if self.form == Form::Shaped { write!(f, "{}{routed}", self.shape) } else { Ok(()) }
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(sizes: I) -> Shape {
        Shape(sizes.into_iter().collect())
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    fn from(sizes: [usize; N]) -> Shape {
        sizes.into_iter().collect()
    }
}

impl From<&Shape> for Shape {
    fn from(shape: &Shape) -> Shape {
        shape.clone()
    }
}

impl<const N: usize> PartialEq<[usize; N]> for Shape {
    fn eq(&self, sizes: &[usize; N]) -> bool {
        **self == *sizes
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size =
            |&size: &usize| if size == Shape::UNKNOWN { "?".to_owned() } else { size.to_string() };
        write!(f, "[{}]", Vec::from_iter(self.iter().map(size)).join(", "))
    }
}
