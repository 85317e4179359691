//! The innermost loop for AVX-512: eight rows of 48 results, summed in 24 registers.

use std::arch::x86_64::*;

use super::ahead::Ahead;
use super::strip::{Strip, Tile};
use super::{Isa, LINE};

pub(super) struct Avx512;

impl Isa for Avx512 {
    const LANES: usize = 16;
    const ROWS: usize = 8;
    const BLOCK: [usize; 2] = [768, 144];
    const WIDE_BLOCK: [usize; 2] = [256, 528];

    #[inline(never)]
    #[target_feature(enable = "avx512f")]
    unsafe fn strip(strip: &Strip, ahead: &mut Ahead) {
        // SAFETY: as for this function.
        unsafe { strip.compute::<Avx512>(ahead) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn tile<const R: usize, const V: usize>(tile: Tile) {
        let Tile { depth, columns, mut a, mut b, out, mut ahead, .. } = tile;
        for row in 0..R {
            for vector in 0..V {
                _mm_prefetch::<_MM_HINT_T0>(out.at(row, vector * LINE + LINE - 1).cast());
            }
        }
        let mut sums = [[_mm512_setzero_ps(); V]; R];
        let mut left = depth;
        while left > 0 {
            _mm_prefetch::<_MM_HINT_T1>(ahead.first.cast());
            ahead.first = ahead.first.wrapping_offset(ahead.step);
            let steps = left.min(LINE);
            left -= steps;
            for _ in 0..steps {
                // SAFETY: it reads `depth` columns of `R` rows of `a`, and `V` vectors of `depth`
                // rows of `b`.
                unsafe {
                    let terms: [_; V] =
                        std::array::from_fn(|it| _mm512_loadu_ps(b.at(0, it * LINE)));
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor = _mm512_set1_ps(*a.first.at(row, 0));
                        for (sum, term) in sums.iter_mut().zip(terms) {
                            *sum = _mm512_fmadd_ps(factor, term, *sum);
                        }
                    }
                }
                a.first.first = a.first.first.wrapping_offset(a.step);
                b = b.from(1, 0);
            }
        }
        // SAFETY: only the tile's own columns are read and written.
        unsafe {
            let mask = |start: usize| (((1u64 << columns) - 1) >> start) as u16;
            tile.finish(
                sums,
                |sum, at, start| _mm512_add_ps(sum, _mm512_maskz_loadu_ps(mask(start), at)),
                |sum, at, start| _mm512_mask_storeu_ps(at, mask(start), sum),
            );
        }
    }
}
