//! Loops that keep one core's multipliers, or its path to memory, fully busy.

use std::hint::black_box;

use pulp::{Arch, Simd, WithSimd};

/// Enough independent sums to hide the latency of a multiply-add on two units.
const SUMS: usize = 12;
const ROUNDS: usize = 1 << 22;
/// 256 MiB, far more than any cache.
const STREAM: usize = 64 << 20;

/// Multiplies and adds in the widest registers, and returns how many operations that was.
pub fn multiply_add() -> f64 {
    Arch::new().dispatch(MultiplyAdd)
}

struct MultiplyAdd;

impl WithSimd for MultiplyAdd {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        let (factor, term) = black_box((simd.splat_f32s(0.5), simd.splat_f32s(1.0)));
        let mut sums = black_box([term; SUMS]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_f32s(*sum, factor, term);
            }
        }
        black_box(sums);
        (2 * ROUNDS * SUMS * S::F32_LANES) as f64
    }
}

pub struct Streams([Vec<f32>; 2]);

impl Streams {
    pub fn new() -> Streams {
        Streams([vec![1.0; STREAM], vec![1.0; STREAM]])
    }

    /// Adds one vector to the other, and returns how many bytes that read and wrote.
    pub fn pass(&mut self) -> f64 {
        let [sums, terms] = &mut self.0;
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += *term);
        (3 * size_of_val(&sums[..])) as f64
    }
}
