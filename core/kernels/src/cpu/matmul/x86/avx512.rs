//! The innermost loop for AVX-512: eight rows of 48 results, summed in 24 registers.

use std::arch::x86_64::*;

use super::ahead::Ahead;
use super::strip::{Strip, Tile};
use super::{Isa, LINE};

/// Instructions on vectors of sixteen words. Each is safe on a processor that has it, with an
/// address whose unmasked words may be used.
pub(super) trait Wide {
    type Vector: Copy;
    /// As [`Isa::TERMS`].
    const TERMS: usize;

    /// As [`Isa::strip`].
    unsafe fn strip(strip: &Strip, ahead: &mut Ahead);
    unsafe fn splat(word: f32) -> Self::Vector;
    /// The words that the mask leaves out are zero.
    unsafe fn load(mask: u16, at: *const f32) -> Self::Vector;
    unsafe fn store(mask: u16, at: *mut f32, vector: Self::Vector);
    unsafe fn add(x: Self::Vector, y: Self::Vector) -> Self::Vector;
    /// Adds to each sum the products of the terms in its two words.
    unsafe fn multiply_add(sums: Self::Vector, x: Self::Vector, y: Self::Vector) -> Self::Vector;
}

pub(super) struct Avx512;
pub(super) struct Avx512Bf16;

macro_rules! native {
    ($name:ident, $features:literal, $terms:literal, |$sums:ident, $x:ident, $y:ident| $product:expr) => {
        impl Wide for $name {
            type Vector = __m512;
            const TERMS: usize = $terms;

            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn strip(strip: &Strip, ahead: &mut Ahead) {
                // SAFETY: as for this function.
                unsafe { strip.compute::<$name>(ahead) }
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn splat(word: f32) -> __m512 {
                _mm512_set1_ps(word)
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn load(mask: u16, at: *const f32) -> __m512 {
                // SAFETY: as for this function.
                unsafe { _mm512_maskz_loadu_ps(mask, at) }
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn store(mask: u16, at: *mut f32, vector: __m512) {
                // SAFETY: as for this function.
                unsafe { _mm512_mask_storeu_ps(at, mask, vector) }
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn add(x: __m512, y: __m512) -> __m512 {
                _mm512_add_ps(x, y)
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn multiply_add($sums: __m512, $x: __m512, $y: __m512) -> __m512 {
                $product
            }
        }
    };
}

native!(Avx512, "avx512f", 1, |sums, x, y| _mm512_fmadd_ps(x, y, sums));
native!(Avx512Bf16, "avx512f,avx512bf16", 2, |sums, x, y| {
    _mm512_dpbf16_ps(sums, as_pairs(x), as_pairs(y))
});

#[inline]
#[target_feature(enable = "avx512f")]
fn as_pairs(words: __m512) -> __m512bh {
    // SAFETY: both are 64 bytes, of which any are valid.
    unsafe { std::mem::transmute(words) }
}

impl<W: Wide> Isa for W {
    const LANES: usize = 16;
    const ROWS: usize = 8;
    const TERMS: usize = W::TERMS;
    const BLOCK: [usize; 2] = [768, 144];
    const WIDE_BLOCK: [usize; 2] = [256, 528];

    unsafe fn strip(strip: &Strip, ahead: &mut Ahead) {
        // SAFETY: as for this function.
        unsafe { <W as Wide>::strip(strip, ahead) }
    }

    #[inline(always)]
    unsafe fn tile<const R: usize, const V: usize>(tile: Tile) {
        let Tile { depth, columns, mut a, mut b, addend, out, mut ahead } = tile;
        // SAFETY: the processor has `W`. It reads `depth` columns of `R` rows of `a`, and `V` vectors
        // of `depth` rows of `b`. Of the addend and `out`, it uses only the tile's own columns.
        unsafe {
            for row in 0..R {
                for vector in 0..V {
                    _mm_prefetch::<_MM_HINT_T0>(out.at(row, vector * LINE + LINE - 1).cast());
                }
            }
            let zero = W::splat(0.0);
            let (mut sums, mut terms, mut left) = ([[zero; V]; R], [zero; V], depth);
            while left > 0 {
                for run in &mut ahead {
                    _mm_prefetch::<_MM_HINT_T1>(run.first.cast());
                    run.first = run.first.wrapping_offset(run.step);
                }
                let steps = left.min(LINE);
                left -= steps;
                for _ in 0..steps {
                    for (vector, term) in terms.iter_mut().enumerate() {
                        *term = W::load(!0, b.at(0, vector * LINE));
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor = W::splat(*a.first.at(row, 0));
                        for (sum, &term) in sums.iter_mut().zip(&terms) {
                            *sum = W::multiply_add(*sum, factor, term);
                        }
                    }
                    a.first.first = a.first.first.wrapping_offset(a.step);
                    b = b.from(1, 0);
                }
            }
            let mask = |start: usize| (((1u64 << columns) - 1) >> start) as u16;
            for (row, sums) in sums.into_iter().enumerate() {
                for (vector, mut sum) in sums.into_iter().enumerate() {
                    let start = vector * LINE;
                    if let Some(addend) = addend {
                        sum = W::add(sum, W::load(mask(start), addend.at(row, start)));
                    }
                    W::store(mask(start), out.at(row, start), sum);
                }
            }
        }
    }
}
