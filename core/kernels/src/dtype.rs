use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
// A whole word, since copying the padding after a byte costs a small op a tenth of its time.
#[repr(u64)]
pub enum DType {
    /// 64-bit float.
    F64,
    /// 32-bit float.
    F32,
    /// IEEE 16-bit float.
    F16,
    /// 16-bit float with the range of `f32`.
    BF16,
    /// 64-bit signed integer.
    I64,
    /// 32-bit signed integer.
    I32,
    /// 8-bit unsigned integer.
    U8,
    /// One byte that holds 0 or 1.
    Bool,
}

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] = {
        use DType::*;
        &[F64, F32, F16, BF16, I64, I32, U8, Bool]
    };

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            DType::F64 | DType::I64 => 8,
            DType::F32 | DType::I32 => 4,
            DType::F16 | DType::BF16 => 2,
            DType::U8 | DType::Bool => 1,
        }
    }

    /// Whether this is one of the four float types.
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F64 | DType::F32 | DType::F16 | DType::BF16)
    }

    /// Whether this is one of the three integer types.
    pub const fn is_integer(self) -> bool {
        matches!(self, DType::I64 | DType::I32 | DType::U8)
    }

    /// The type in which arithmetic on this one is done: `f32` for the 16-bit floats.
    pub const fn widened(self) -> DType {
        match self {
            DType::F16 | DType::BF16 => DType::F32,
            other => other,
        }
    }

    /// Whichever of the two is [`widened`](DType::widened) to the other, or is the other.
    pub(crate) fn narrower(self, other: DType) -> Option<DType> {
        match self == other || self.widened() == other {
            true => Some(self),
            false => (other.widened() == self).then_some(other),
        }
    }

    /// The name that Rust gives the type.
    pub const fn name(self) -> &'static str {
        match self {
            DType::F64 => "f64",
            DType::F32 => "f32",
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::I64 => "i64",
            DType::I32 => "i32",
            DType::U8 => "u8",
            DType::Bool => "bool",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One number on the host, wide enough for any dtype.
#[derive(Debug, Clone, Copy)]
pub enum Scalar {
    /// Any float.
    Float(f64),
    /// Any integer, or a boolean as 0 or 1.
    Int(i64),
}

/// By their bits, so that one can stand for the other: the two zeros differ, and a NaN equals itself.
impl PartialEq for Scalar {
    fn eq(&self, other: &Scalar) -> bool {
        match (self, other) {
            (Scalar::Float(a), Scalar::Float(b)) => a.to_bits() == b.to_bits(),
            (Scalar::Int(a), Scalar::Int(b)) => a == b,
            _ => false,
        }
    }
}

impl Scalar {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Scalar::Float(value) => value,
            Scalar::Int(value) => value as f64,
        }
    }

    /// Truncates toward zero and saturates, as `as` does.
    pub fn to_i64(self) -> i64 {
        match self {
            Scalar::Float(value) => value as i64,
            Scalar::Int(value) => value,
        }
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Scalar {
        value.to_scalar()
    }
}

/// A Rust type that tensors can hold.
pub trait Element:
    sealed::Sealed
    + bytemuck::NoUninit
    + bytemuck::CheckedBitPattern
    + Default
    + PartialOrd
    + fmt::Debug
    + Send
    + Sync
{
    /// The dtype of a tensor of these.
    const DTYPE: DType;

    /// Widens without loss.
    fn to_scalar(self) -> Scalar;

    /// Converts as `as` does. Anything but zero is `true`.
    fn from_scalar(scalar: Scalar) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! element {
    ($type:ty, $dtype:ident, $variant:ident, $from_float:expr, $from_int:expr) => {
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn to_scalar(self) -> Scalar {
                Scalar::$variant(self.into())
            }

            #[inline]
            fn from_scalar(scalar: Scalar) -> Self {
                match scalar {
                    Scalar::Float(value) => $from_float(value),
                    Scalar::Int(value) => $from_int(value),
                }
            }
        }
    };
}

element!(f64, F64, Float, |x| x, |n| n as f64);
element!(f32, F32, Float, |x| x as f32, |n| n as f32);
element!(f16, F16, Float, f16::from_f64, |n| f16::from_f64(n as f64));
element!(bf16, BF16, Float, bf16::from_f64, |n| bf16::from_f64(n as f64));
element!(i64, I64, Int, |x| x as i64, |n| n);
element!(i32, I32, Int, |x| x as i32, |n| n as i32);
element!(u8, U8, Int, |x| x as u8, |n| n as u8);
element!(bool, Bool, Int, |x| x != 0.0, |n| n != 0);

/// Evaluates the body with a type alias for the [`Element`] of a dtype known at run time.
#[macro_export]
macro_rules! with_element {
    (@as $type:ty, $alias:ident => $body:expr) => {{
        type $alias = $type;
        $body
    }};
    ($dtype:expr, $alias:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F64 => $crate::with_element!(@as f64, $alias => $body),
            $crate::DType::F32 => $crate::with_element!(@as f32, $alias => $body),
            $crate::DType::F16 => $crate::with_element!(@as $crate::f16, $alias => $body),
            $crate::DType::BF16 => $crate::with_element!(@as $crate::bf16, $alias => $body),
            $crate::DType::I64 => $crate::with_element!(@as i64, $alias => $body),
            $crate::DType::I32 => $crate::with_element!(@as i32, $alias => $body),
            $crate::DType::U8 => $crate::with_element!(@as u8, $alias => $body),
            _ => $crate::with_element!(@as bool, $alias => $body),
        }
    };
}
