//! Copies short rows, for each of which a call to `memcpy` would take longer than the copy.

use std::arch::x86_64::*;

use super::LANES;
use crate::cpu::view::Matrix;

const LONGEST: usize = 128;

/// Copies the whole vectors at the left of short rows of adjacent 32-bit elements, and returns their
/// extent. Returns `None` for any other matrices.
///
/// # Safety
/// The two have one shape. Nothing else uses `to` meanwhile, and `from` has none of its elements.
#[target_feature(enable = "avx2")]
pub(in crate::cpu) unsafe fn copy_short_rows(from: Matrix, to: Matrix) -> Option<[usize; 2]> {
    let ([from_pitch, 1], [to_pitch, 1]) = (from.strides(), to.strides()) else { return None };
    let [rows, columns] = to.shape();
    if from.dtype() != to.dtype() || to.dtype().size() != size_of::<f32>() || columns > LONGEST {
        return None;
    }
    let (from, to, vectors) =
        (from.address() as *const f32, to.address() as *mut f32, columns / LANES);
    for row in 0..rows as isize {
        for column in (0..vectors).map(|it| it * LANES) {
            // SAFETY: the vector is within this row of both matrices.
            unsafe {
                let vector = _mm256_loadu_ps(from.offset(row * from_pitch).add(column));
                _mm256_storeu_ps(to.offset(row * to_pitch).add(column), vector);
            }
        }
    }
    Some([rows, vectors * LANES])
}
