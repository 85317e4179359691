//! Folding the ranks' elements into one, always in rank order.

use std::iter::zip;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use oarlock_core::spmd::Combine;
use oarlock_core::{Error, ErrorKind, Result};
use oarlock_kernels::{DType, bf16, f16};

/// Writes the elementwise fold of the inputs, which are as long as the output. An input of `None`
/// stands for what the output holds on entry.
pub(super) type Fold = fn(&mut [u8], &[Option<&[u8]>]);

/// There is no sum of `bool`, which the caller has checked.
pub(super) fn select(dtype: DType, combine: Combine) -> Result<Fold> {
    match dtype {
        DType::F64 => Ok(of::<f64>(combine)),
        DType::F32 => Ok(of::<f32>(combine)),
        DType::F16 => Ok(of::<f16>(combine)),
        DType::BF16 => Ok(of::<bf16>(combine)),
        DType::I64 => Ok(of::<i64>(combine)),
        DType::I32 => Ok(of::<i32>(combine)),
        DType::U8 | DType::Bool => Ok(of::<u8>(combine)),
        _ => Err(Error::new(ErrorKind::Invalid, format!("cannot fold {dtype} over ranks"))),
    }
}

/// Elements folded at a time, so that the running values stay in the first-level cache.
const BLOCK: usize = 256;

fn of<T: Lane>(combine: Combine) -> Fold {
    match combine {
        Combine::Sum => |out, inputs| fold::<T>(out, inputs, T::add),
        Combine::Max => {
            |out, inputs| fold::<T>(out, inputs, |a, b| if b > a || unordered(b) { b } else { a })
        }
        Combine::Min => {
            |out, inputs| fold::<T>(out, inputs, |a, b| if b < a || unordered(b) { b } else { a })
        }
    }
}

/// Whether this is a NaN.
fn unordered<T: PartialOrd>(x: T) -> bool {
    x.partial_cmp(&x).is_none()
}

fn fold<T: Lane>(
    out: &mut [u8],
    inputs: &[Option<&[u8]>],
    op: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    let out = cast_slice_mut::<u8, T>(out);
    let pair = |a: T, b: T| T::narrow(op(a.into(), b.into()));
    // Two inputs need no running values, and one pass takes a quarter less time.
    match *inputs {
        [None, Some(b)] => zip(out, cast_slice(b)).for_each(|(a, &b)| *a = pair(*a, b)),
        [Some(a), None] => zip(cast_slice(a), out).for_each(|(&a, b)| *b = pair(a, *b)),
        [Some(a), Some(b)] => {
            zip(out, zip(cast_slice(a), cast_slice(b))).for_each(|(to, (&a, &b))| *to = pair(a, b))
        }
        _ => fold_blocks(out, inputs, op),
    }
}

fn fold_blocks<T: Lane>(
    out: &mut [T],
    inputs: &[Option<&[u8]>],
    op: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    let mut running = [T::Wide::default(); BLOCK];
    for (block, out) in out.chunks_mut(BLOCK).enumerate() {
        for (rank, input) in inputs.iter().enumerate() {
            let input = input.map_or(&*out, |bytes| &cast_slice(bytes)[block * BLOCK..]);
            let pairs = running.iter_mut().zip(input);
            if rank == 0 {
                pairs.for_each(|(value, &x)| *value = x.into());
            } else {
                pairs.for_each(|(value, &x)| *value = op(*value, x.into()));
            }
        }
        out.iter_mut().zip(&running).for_each(|(to, &value)| *to = T::narrow(value));
    }
}

/// An element, and the type that it is folded in: 16-bit floats are rounded only once.
trait Lane: Pod + Into<Self::Wide> {
    type Wide: Copy + Default + PartialOrd;

    fn narrow(wide: Self::Wide) -> Self;
    fn add(a: Self::Wide, b: Self::Wide) -> Self::Wide;
}

macro_rules! lane {
    ($type:ty, $wide:ty, $narrow:expr, $add:expr) => {
        impl Lane for $type {
            type Wide = $wide;

            fn narrow(wide: $wide) -> $type {
                $narrow(wide)
            }

            fn add(a: $wide, b: $wide) -> $wide {
                $add(a, b)
            }
        }
    };
}

lane!(f64, f64, f64::from, std::ops::Add::add);
lane!(f32, f32, f32::from, std::ops::Add::add);
lane!(f16, f32, f16::from_f32, std::ops::Add::add);
lane!(bf16, f32, bf16::from_f32, std::ops::Add::add);
lane!(i64, i64, i64::from, i64::wrapping_add);
lane!(i32, i32, i32::from, i32::wrapping_add);
lane!(u8, u8, u8::from, u8::wrapping_add);
