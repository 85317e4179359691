//! AVX-512's instructions as Intel's manual defines them, for tests on a processor that has only AVX2.

use super::ahead::Ahead;
use super::avx512::Wide;
use super::strip::Strip;

/// With one term in a word, it stands for AVX-512, and with two for AVX-512 BF16.
pub(super) struct Emulated<const TERMS: usize>;

type Vector = [f32; 16];

impl<const TERMS: usize> Wide for Emulated<TERMS> {
    type Vector = Vector;
    const TERMS: usize = TERMS;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn strip(strip: &Strip, ahead: &mut Ahead) {
        // SAFETY: as for this function.
        unsafe { strip.compute::<Self>(ahead) }
    }

    unsafe fn splat(word: f32) -> Vector {
        [word; 16]
    }

    unsafe fn load(mask: u16, at: *const f32) -> Vector {
        // SAFETY: the caller vouches for the words of the mask.
        std::array::from_fn(|it| if mask >> it & 1 == 1 { unsafe { *at.add(it) } } else { 0.0 })
    }

    #[inline(never)]
    unsafe fn store(mask: u16, at: *mut f32, vector: Vector) {
        for lane in (0..16).filter(|lane| mask >> lane & 1 == 1) {
            // SAFETY: the caller vouches for the words of the mask.
            unsafe { *at.add(lane) = vector[lane] };
        }
    }

    unsafe fn add(x: Vector, y: Vector) -> Vector {
        std::array::from_fn(|lane| x[lane] + y[lane])
    }

    /// `vdpbf16ps` adds the product of the high halves first, and takes subnormal numbers for zero.
    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn multiply_add(mut sums: Vector, x: Vector, y: Vector) -> Vector {
        let flushed = |x: f32| if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x };
        let high = |word: f32| flushed(f32::from_bits(word.to_bits() & 0xffff_0000));
        let low = |word: f32| flushed(f32::from_bits(word.to_bits() << 16));
        for ((sum, &x), &y) in sums.iter_mut().zip(&x).zip(&y) {
            *sum = match TERMS {
                1 => x.mul_add(y, *sum),
                _ => flushed(
                    low(x).mul_add(low(y), flushed(high(x).mul_add(high(y), flushed(*sum)))),
                ),
            };
        }
        sums
    }
}
