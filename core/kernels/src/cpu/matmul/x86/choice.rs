//! Which kernel multiplies each dtype on this processor.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::avx2::Avx2;
use super::avx512::{Avx512, Avx512Bf16};
use super::{Kernel, product_with};
use crate::cpu::allocator::Allocator;
use crate::cpu::isa::{self, Choice, Level};
use crate::cpu::view::Matrix;
use crate::{Result, bf16};

/// AMD's cores multiply `bf16` twice as fast as `f32`, and Intel's at most as fast. The line between
/// them is far from both, so that every rank and every run decides alike.
const LEAST_SPEEDUP: f64 = 1.3;
const ROUNDS: usize = 32;

/// For `f32`, and for `bf16` that it widens. The processor must have AVX2.
pub(super) fn widening() -> Kernel {
    if isa::level() >= Level::Avx512 { product_with::<Avx512> } else { product_with::<Avx2> }
}

/// The one that multiplies `bf16` as it is, if that is the faster way.
pub(super) fn pairing() -> Option<Kernel> {
    static CHOSEN: LazyLock<Option<Kernel>> = LazyLock::new(|| {
        let kernel: Kernel = product_with::<Avx512Bf16>;
        match isa::choice() {
            #[cfg(feature = "emulator")]
            Ok(Choice::EmulatedBf16) => Some(product_with::<super::emulated::Emulated<2>>),
            _ if isa::level() < Level::Avx512Bf16 => None,
            // SAFETY: the processor has the instructions of both.
            Ok(Choice::Fastest) => unsafe { is_far_faster([kernel, widening()]) }.then_some(kernel),
            _ => Some(kernel),
        }
    });
    *CHOSEN
}

/// Whether the first is, each at its best. A round is so short that some are undisturbed.
///
/// # Safety
/// The processor has the instructions of both.
pub(super) unsafe fn is_far_faster(kernels: [Kernel; 2]) -> bool {
    let ([m, k, n], allocator) = ([96, 256, 192], Allocator::new());
    let (mut a, mut b) = (vec![bf16::ONE; m * k], vec![bf16::ONE; k * n]);
    let operands = [Matrix::in_slice(&mut a, [m, k], k), Matrix::in_slice(&mut b, [k, n], n)];
    let (mut out, mut best) = (vec![0f32; m * n], [Duration::MAX; 2]);
    let timed: Result<()> = (0..2 * ROUNDS).try_for_each(|turn| {
        let started = Instant::now();
        // SAFETY: the shapes agree, and `out` is borrowed mutably.
        unsafe {
            kernels[turn % 2](
                &allocator,
                operands,
                None,
                Matrix::in_slice(&mut out, [m, n], n),
                &[],
            )
        }?;
        best[turn % 2] = best[turn % 2].min(started.elapsed());
        Ok(())
    });
    timed.is_ok() && best[0].mul_f64(LEAST_SPEEDUP) < best[1]
}
