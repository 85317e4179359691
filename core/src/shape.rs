use std::fmt;
use std::ops::Deref;

use oarlock_kernels::{DType, Dims};

use crate::error::ensure;
use crate::{Error, Result};

/// The global size of each dimension of a tensor. It reads as a slice of `usize`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Shape(Dims);

/// One integer or several, of any common integer type: axes, shifts or sizes.
pub trait Ints {
    #[doc(hidden)]
    fn to_ints(&self) -> Vec<i64>;
}

/// All that an op's type rule sees of a tensor.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

impl Shape {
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
            ensure!(
                *size == wanted || *size == 1 || wanted == 1,
                "the shapes {self} and {other} do not broadcast"
            );
            if *size == 1 {
                *size = wanted;
            }
        }
        Ok(result)
    }
}

pub(crate) fn resolve_axis(axis: i64, ndim: usize) -> Result<usize> {
    let dim = if axis < 0 { axis + ndim as i64 } else { axis };
    ensure!((0..ndim as i64).contains(&dim), "axis {axis} is out of range for {ndim} dimensions");
    Ok(dim as usize)
}

impl Type {
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Type {
        Type { dtype, shape: shape.into() }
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
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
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

impl From<&[usize]> for Shape {
    fn from(sizes: &[usize]) -> Shape {
        Shape(sizes.into())
    }
}

impl From<Vec<usize>> for Shape {
    fn from(sizes: Vec<usize>) -> Shape {
        Shape(sizes.into())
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
        write!(f, "{:?}", &**self)
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! ints {
    ($($int:ty),*) => {$(
        impl Ints for $int {
            fn to_ints(&self) -> Vec<i64> {
                vec![(*self as i128).min(i64::MAX.into()) as i64]
            }
        }
    )*};
}
ints!(i32, i64, isize, usize);

impl<T: Ints> Ints for [T] {
    fn to_ints(&self) -> Vec<i64> {
        self.iter().flat_map(T::to_ints).collect()
    }
}

impl<T: Ints, const N: usize> Ints for [T; N] {
    fn to_ints(&self) -> Vec<i64> {
        self[..].to_ints()
    }
}

impl<T: Ints> Ints for Vec<T> {
    fn to_ints(&self) -> Vec<i64> {
        self[..].to_ints()
    }
}

impl Ints for Shape {
    fn to_ints(&self) -> Vec<i64> {
        self[..].to_ints()
    }
}

impl<T: Ints + ?Sized> Ints for &T {
    fn to_ints(&self) -> Vec<i64> {
        T::to_ints(self)
    }
}
