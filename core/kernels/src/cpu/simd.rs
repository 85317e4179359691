//! Run-time choice of vector instructions, and loops shaped for the compiler to use them.

use std::hint::black_box;
use std::ops::Range;

use super::number::Number;
use super::threads::pieces;

/// Evaluates the body, compiled for AVX-512, for AVX2 with FMA and for the baseline. Whatever its
/// loops call must be `#[inline(always)]`.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;

#[inline(always)]
pub(super) fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        use super::isa::{Level, level};
        // SAFETY: the level is at most what `pulp` has found the processor to have.
        unsafe {
            match level() {
                Level::Baseline => {}
                Level::Avx2 => return pulp::x86::V3::new_unchecked().vectorize(body),
                _ => return pulp::x86::V4::new_unchecked().vectorize(body),
            }
        }
    }
    body()
}

/// Asks for the cache lines of so many bytes. Any address may be asked for.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn fetch(address: usize, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (address..address + bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and this reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line as *const i8) };
    }
}

/// Short ranges that cover `block`, during each of which the same part of the next block is fetched.
/// The processor fetches nothing by itself while a loop works on a copy, or passes a second time.
#[inline(always)]
pub(super) fn fetching_next<T>(block: &[T]) -> impl Iterator<Item = Range<usize>> + use<T> {
    let next = block.as_ptr_range().end as usize;
    pieces(0..block.len(), 128).inspect(
        #[inline(always)]
        move |part| fetch(next + part.start * size_of::<T>(), part.len() * size_of::<T>()),
    )
}

/// Copies half a head's elements faster than a call to `memcpy` does.
#[inline(always)]
pub(super) fn copy_short<T: Copy>(from: &[T], to: &mut [T]) {
    match from.len() {
        32 => to[..32].copy_from_slice(&from[..32]),
        64 => to[..64].copy_from_slice(&from[..64]),
        _ => to.copy_from_slice(from),
    }
}

/// Independent partial results, enough to hide the latency of an addition.
const LANES: usize = 32;

/// Folds pairs from two slices of one length, in an order that is the same on every processor.
#[inline(always)]
fn fold<T: Copy>(
    [x, y]: [&[T]; 2],
    identity: T,
    step: impl Fn(T, T, T) -> T,
    merge: impl Fn(T, T) -> T,
) -> T {
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
    let mut total = identity;
    if !x.is_empty() {
        let mut lanes = [identity; LANES];
        for (x, y) in x.iter().zip(y) {
            for lane in 0..LANES {
                lanes[lane] = step(lanes[lane], x[lane], y[lane]);
            }
        }
        // Seeing each next halving, the compiler would narrow the vectors before it.
        let sixteen: [T; 16] = halved(&black_box(lanes), &merge);
        let eight: [T; 8] = halved(&sixteen, &merge);
        let [a, b, c, d] = black_box(halved(&eight, &merge));
        total = merge(merge(a, c), merge(b, d));
    }
    for (&x, &y) in x_rest.iter().zip(y_rest) {
        total = step(total, x, y);
    }
    total
}

#[inline(always)]
fn halved<T: Copy, const HALF: usize>(lanes: &[T], merge: impl Fn(T, T) -> T) -> [T; HALF] {
    let mut merged = [lanes[0]; HALF];
    for lane in 0..HALF {
        merged[lane] = merge(lanes[lane], lanes[lane + HALF]);
    }
    merged
}

#[inline(always)]
pub(super) fn sum<T: Number>(x: &[T]) -> T {
    sum_by(x, |x| x)
}

#[inline(always)]
pub(super) fn sum_by<T: Number>(x: &[T], term: impl Fn(T) -> T) -> T {
    fold([x, x], T::ZERO, |total, x, _| total.plus(term(x)), T::plus)
}

#[inline(always)]
pub(super) fn dot<T: Number>(x: &[T], y: &[T]) -> T {
    fold([x, y], T::ZERO, |total, x, y| total.plus(x.times(y)), T::plus)
}

/// NaN wins.
#[inline(always)]
pub(super) fn maximum<T: Number>(x: &[T]) -> T {
    fold([x, x], T::LOWEST, |most, x, _| most.larger(x), T::larger)
}

/// NaN wins.
#[inline(always)]
pub(super) fn minimum<T: Number>(x: &[T]) -> T {
    fold([x, x], T::HIGHEST, |least, x, _| least.smaller(x), T::smaller)
}

/// Passes over NaN, which takes a third of the instructions of [`maximum`].
#[inline(always)]
pub(super) fn largest_number<T: Number>(x: &[T]) -> T {
    let larger = |most: T, x: T| if x > most { x } else { most };
    fold([x, x], T::LOWEST, |most, x, _| larger(most, x), larger)
}
