//! NCCL's types and operators, by their numbers in `nccl.h`.

use std::ffi::c_int;
use std::ops::Add;

use half::{bf16, f16};

/// Folds the second's elements into the first's.
pub(super) type Fold = fn(&mut [u8], &[u8]);

pub(super) fn size_of(dtype: c_int) -> Option<usize> {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(usize::try_from(dtype).ok()?).copied()
}

pub(super) fn select(dtype: c_int, op: c_int) -> Option<Fold> {
    macro_rules! fold {
        ($type:ty, $op:expr) => {
            Some(|out, input| {
                let (out, input) = (out.as_chunks_mut().0, input.as_chunks().0);
                for (a, &b) in out.iter_mut().zip(input) {
                    *a = $op(<$type>::from_ne_bytes(*a), <$type>::from_ne_bytes(b)).to_ne_bytes();
                }
            })
        };
    }
    macro_rules! of {
        ($type:ty, $add:ident) => {
            match op {
                0 => fold!($type, <$type>::$add),
                2 => fold!($type, <$type>::max),
                3 => fold!($type, <$type>::min),
                _ => None,
            }
        };
    }
    match dtype {
        1 => of!(u8, wrapping_add),
        2 => of!(i32, wrapping_add),
        4 => of!(i64, wrapping_add),
        6 => of!(f16, add),
        7 => of!(f32, add),
        8 => of!(f64, add),
        9 => of!(bf16, add),
        _ => None,
    }
}
