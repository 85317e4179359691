//! `+`, `-`, `*` and `/`, and what may stand beside a tensor in them.

use std::ops::{Add, Div, Mul, Neg, Sub};

use oarlock_kernels::{Binary, Element, Scalar, Unary, with_element};

use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::{Result, Tensor};

/// Where the other operand of a binary op stands.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Side {
    Left,
    Right,
}

/// The other operand of an elementwise op: a tensor, the `Result` of an op, or a number, which
/// takes the tensor's dtype. As in PyTorch, a factor or a divisor of 16-bit floats stays `f32`.
pub trait Operand {
    #[doc(hidden)]
    fn beside(self, like: &Tensor, op: &'static str) -> Result<Tensor>;

    #[doc(hidden)]
    fn tensor(&self) -> Option<&Tensor> {
        None
    }

    #[doc(hidden)]
    fn number(&self) -> Option<f64> {
        None
    }
}

impl Operand for Tensor {
    fn beside(self, _: &Tensor, _: &'static str) -> Result<Tensor> {
        Ok(self)
    }

    fn tensor(&self) -> Option<&Tensor> {
        Some(self)
    }
}

impl Operand for &Tensor {
    fn beside(self, _: &Tensor, _: &'static str) -> Result<Tensor> {
        Ok(self.clone())
    }

    fn tensor(&self) -> Option<&Tensor> {
        Some(self)
    }
}

impl Operand for Result<Tensor> {
    fn beside(self, _: &Tensor, _: &'static str) -> Result<Tensor> {
        self
    }

    fn tensor(&self) -> Option<&Tensor> {
        self.as_ref().ok()
    }
}

macro_rules! number {
    ($($type:ty),*) => {$(
        impl Operand for $type {
            fn number(&self) -> Option<f64> {
                Some(Scalar::from(*self).to_f64())
            }

            #[track_caller]
            fn beside(self, like: &Tensor, op: &'static str) -> Result<Tensor> {
                composite(op, &[like], || {
                    let value = like.representable(self.into())?;
                    like.mesh().replicated().filled([], like.dtype(), value)
                })
            }
        }
    )*};
}
number!(f64, f32, i64, i32, bool);

impl Tensor {
    /// Fails for a number that this tensor's dtype would turn into quite another.
    pub(super) fn representable(&self, value: Scalar) -> Result<Scalar> {
        let dtype = self.dtype();
        let kept = with_element!(dtype, T => T::from_scalar(value).to_scalar());
        let number = value.to_f64();
        ensure!(dtype.is_float() || kept.to_f64() == number, "{number} is not a value of {dtype}");
        Ok(value)
    }
}

macro_rules! operator {
    ($trait:ident $method:ident) => {
        impl<Y: Operand> $trait<Y> for Tensor {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, y: Y) -> Result<Tensor> {
                self.binary(Binary::$trait, y)
            }
        }

        impl<Y: Operand> $trait<Y> for &Tensor {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, y: Y) -> Result<Tensor> {
                self.clone().binary(Binary::$trait, y)
            }
        }

        operator!($trait $method, Result<Tensor>);
        operator!($trait $method, f64);
    };
    ($trait:ident $method:ident, $x:ty) => {
        impl $trait<Tensor> for $x {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, y: Tensor) -> Result<Tensor> {
                y.combined(Binary::$trait, self, Side::Left)
            }
        }

        impl $trait<&Tensor> for $x {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, y: &Tensor) -> Result<Tensor> {
                y.clone().combined(Binary::$trait, self, Side::Left)
            }
        }
    };
}
operator!(Add add);
operator!(Sub sub);
operator!(Mul mul);
operator!(Div div);

impl Neg for Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        apply(Unary::Neg, [self])
    }
}

impl Neg for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        apply(Unary::Neg, [self.clone()])
    }
}
