//! Transposes 32-bit elements in squares of eight.

use std::arch::x86_64::*;

use super::LANES;
use crate::cpu::view::Matrix;

/// Copies the largest whole squares at the top left of a matrix with adjacent rows to one with
/// adjacent columns, and returns their extent. Copies nothing between any other matrices.
///
/// # Safety
/// The two have one shape. Nothing else uses `to` meanwhile, and `from` has none of its elements.
#[target_feature(enable = "avx2")]
pub(in crate::cpu) unsafe fn transpose(from: Matrix, to: Matrix) -> [usize; 2] {
    let ([1, from_pitch], [to_pitch, 1]) = (from.strides(), to.strides()) else { return [0, 0] };
    if from.dtype() != to.dtype() || to.dtype().size() != size_of::<f32>() {
        return [0, 0];
    }
    let [rows, columns] = to.shape().map(|size| (size - size % LANES) as isize);
    let (from, to) = (from.address() as *const f32, to.address() as *mut f32);
    // Two squares side by side fill whole cache lines of `to`.
    for strip in (0..columns).step_by(2 * LANES) {
        for row in (0..rows).step_by(LANES) {
            for column in (strip..columns).step_by(LANES).take(2) {
                // SAFETY: the square is within both matrices.
                unsafe {
                    let source = from.offset(column * from_pitch + row);
                    square(source, from_pitch, to.offset(row * to_pitch + column), to_pitch);
                }
            }
        }
    }
    [rows as usize, columns as usize]
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn square(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: isize) {
    for half in [0, 4] {
        // SAFETY: the caller gives eight lines of eight on each side.
        unsafe {
            let line = |index: isize| from.offset(index * from_pitch + half);
            let pair = |index: isize| _mm256_loadu2_m128(line(index + 4), line(index));
            let quads = transpose_quads([pair(0), pair(1), pair(2), pair(3)]);
            for (index, quad) in (half..).zip(quads) {
                _mm256_storeu_ps(to.offset(index * to_pitch), quad);
            }
        }
    }
}

/// Transposes the four low halves, and the four high halves.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn transpose_quads([a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
    let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    [
        _mm256_shuffle_ps::<0b01_00_01_00>(ab_low, cd_low),
        _mm256_shuffle_ps::<0b11_10_11_10>(ab_low, cd_low),
        _mm256_shuffle_ps::<0b01_00_01_00>(ab_high, cd_high),
        _mm256_shuffle_ps::<0b11_10_11_10>(ab_high, cd_high),
    ]
}
