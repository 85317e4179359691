//! The integers and sizes that methods take.

use std::ops::{Add, Mul, Sub};

use crate::error::ensure;
use crate::ops::apply::composite;
use crate::tensor::symbolic::{SymInt, SymShape};
use crate::{Error, Mesh, Operand, Result, Shape, Tensor};

/// A whole number, such as a size or an index, that may be unknown until a compiled function runs.
///
/// [`Tensor::dim`] gives one, and any integer or integer tensor of one element converts to one.
/// It takes `+`, `-` and `*`, and may stand beside a tensor in an elementwise op. It prints as `?`
/// while it is not known.
#[derive(derive_more::Debug, Clone)]
#[debug("{_0:?}")]
pub struct Int(Source);

#[derive(derive_more::Debug, Clone)]
enum Source {
    #[debug("{_0}")]
    Known(i64),
    #[debug("?")]
    SymInt(SymInt, Mesh),
    /// It is read when it is used.
    #[debug("{_0:?}")]
    Tensor(Box<Tensor>),
}

/// One integer or several: axes, shifts or sizes. Write a mix of types as a tuple, as in
/// `(-1, x.dim(1)?)`.
pub trait Ints {
    #[doc(hidden)]
    fn to_ints(&self) -> Vec<Int>;
}

/// The sizes of a new tensor: whatever converts to a [`Shape`], a tuple like `(x.dim(0)?, 1)`, or
/// [`Tensor::dims`].
pub trait Sizes {
    #[doc(hidden)]
    fn extents(self) -> Result<SymShape>;
}

impl Int {
    /// The number. It is an error to ask for one that a graph learns only when it runs.
    #[track_caller]
    pub fn get(&self) -> Result<i64> {
        match &self.0 {
            Source::Tensor(tensor) => composite("get", &[tensor], || self.sym_int()?.get()),
            _ => self.sym_int()?.get(),
        }
    }

    pub(crate) fn of(number: SymInt, mesh: &Mesh) -> Int {
        Int(number.known().map_or_else(|| Source::SymInt(number, mesh.clone()), Source::Known))
    }

    pub(crate) fn sym_int(&self) -> Result<SymInt> {
        match &self.0 {
            Source::Known(number) => Ok(SymInt::Known(*number)),
            Source::SymInt(number, _) => Ok(*number),
            Source::Tensor(tensor) => {
                let fits = tensor.dtype().is_integer() && tensor.spec.ty.may_be_one_element();
                ensure!(fits, "expected one integer, not {}", tensor.spec.ty);
                SymInt::read(tensor)
            }
        }
    }

    /// `function` of this number and another.
    pub(crate) fn with(
        &self,
        other: &Int,
        name: &'static str,
        function: fn(&[i64]) -> Result<i64>,
    ) -> Result<Int> {
        let arguments = [self.sym_int()?, other.sym_int()?];
        match self.mesh().or(other.mesh()) {
            Some(mesh) => Ok(Int::of(SymInt::compute(mesh, name, &arguments, function)?, mesh)),
            None => function(&[arguments[0].get()?, arguments[1].get()?]).map(Int::from),
        }
    }

    fn mesh(&self) -> Option<&Mesh> {
        match &self.0 {
            Source::Known(_) => None,
            Source::SymInt(_, mesh) => Some(mesh),
            Source::Tensor(tensor) => Some(tensor.mesh()),
        }
    }
}

pub(crate) fn sym_ints(ints: &impl Ints) -> Result<Vec<SymInt>> {
    ints.to_ints().iter().map(Int::sym_int).collect()
}

pub(crate) fn known_ints(ints: &impl Ints) -> Result<Vec<i64>> {
    ints.to_ints().iter().map(|int| int.sym_int()?.get()).collect()
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $checked:ident),*) => {$(
        impl<Y: Into<Int>> $trait<Y> for Int {
            type Output = Result<Int>;

            fn $method(self, y: Y) -> Result<Int> {
                self.with(&y.into(), stringify!($method), |it| {
                    let overflow = || Error::invalid(format!("{} of {it:?} overflows", stringify!($method)));
                    it[0].$checked(it[1]).ok_or_else(overflow)
                })
            }
        }
    )*};
}
arithmetic!(Add add checked_add, Sub sub checked_sub, Mul mul checked_mul);

impl Operand for Int {
    #[track_caller]
    fn beside(self, like: &Tensor, op: &'static str) -> Result<Tensor> {
        composite(op, &[like], || match self.sym_int()? {
            SymInt::Known(number) => number.beside(like, op),
            number => number.tensor(like.mesh()).into_dtype(like.dtype()),
        })
    }
}

impl From<&Tensor> for Int {
    fn from(tensor: &Tensor) -> Int {
        Int::from(tensor.clone())
    }
}

impl From<Tensor> for Int {
    fn from(tensor: Tensor) -> Int {
        Int(Source::Tensor(Box::new(tensor)))
    }
}

impl From<&Int> for Int {
    fn from(int: &Int) -> Int {
        int.clone()
    }
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl From<$int> for Int {
            fn from(number: $int) -> Int {
                Int(Source::Known((number as i128).min(i64::MAX.into()) as i64))
            }
        }

        impl Ints for $int {
            fn to_ints(&self) -> Vec<Int> {
                vec![Int::from(*self)]
            }
        }
    )*};
}
integers!(i32, i64, isize, usize);

impl Ints for Int {
    fn to_ints(&self) -> Vec<Int> {
        vec![self.clone()]
    }
}

impl<T: Ints> Ints for [T] {
    fn to_ints(&self) -> Vec<Int> {
        self.iter().flat_map(T::to_ints).collect()
    }
}

impl<T: Ints, const N: usize> Ints for [T; N] {
    fn to_ints(&self) -> Vec<Int> {
        self[..].to_ints()
    }
}

impl<T: Ints> Ints for Vec<T> {
    fn to_ints(&self) -> Vec<Int> {
        self[..].to_ints()
    }
}

impl Ints for Shape {
    fn to_ints(&self) -> Vec<Int> {
        self[..].to_ints()
    }
}

impl<T: Ints + ?Sized> Ints for &T {
    fn to_ints(&self) -> Vec<Int> {
        T::to_ints(self)
    }
}

impl<T: Into<Shape>> Sizes for T {
    fn extents(self) -> Result<SymShape> {
        let shape = self.into();
        ensure!(shape.is_known(), "{shape} overflows, or has a size that only `dims` can give");
        Ok(shape.iter().map(|&size| SymInt::size(size)).collect())
    }
}

impl Sizes for Vec<Int> {
    fn extents(self) -> Result<SymShape> {
        SymShape::new(sym_ints(&self)?)
    }
}

impl Sizes for SymShape {
    fn extents(self) -> Result<SymShape> {
        Ok(self)
    }
}

macro_rules! tuple {
    ($($index:tt $type:ident),+) => {
        impl<$($type: Ints),+> Ints for ($($type,)+) {
            fn to_ints(&self) -> Vec<Int> {
                [$(self.$index.to_ints()),+].concat()
            }
        }

        impl<$($type: Ints),+> Sizes for ($($type,)+) {
            fn extents(self) -> Result<SymShape> {
                self.to_ints().extents()
            }
        }
    };
}
tuple!(0 A);
tuple!(0 A, 1 B);
tuple!(0 A, 1 B, 2 C);
tuple!(0 A, 1 B, 2 C, 3 D);
tuple!(0 A, 1 B, 2 C, 3 D, 4 E);
tuple!(0 A, 1 B, 2 C, 3 D, 4 E, 5 F);
