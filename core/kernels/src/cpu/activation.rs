//! Activation functions and their slopes, for any float.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::number::Float;

/// `sqrt(2 / π)`, doubled because `(1 + tanh u) / 2` is the sigmoid of `2u`.
const GELU_LINEAR: f64 = FRAC_2_SQRT_PI * std::f64::consts::SQRT_2;
const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;
/// Beyond this, GELU's slope is exactly 0 or 1 even in `f64`.
const GELU_FLAT: f64 = 30.0;

// Those that have a sigmoid take `small`, which is `exp(-|u|)` for the sigmoid's argument `u`.

#[inline(always)]
pub(super) fn sigmoid<T: Float>(x: T, small: T) -> T {
    (if x < T::ZERO { small } else { T::ONE }) / (T::ONE + small)
}

#[inline(always)]
pub(super) fn silu_slope<T: Float>(x: T, small: T) -> T {
    let gate = sigmoid(x, small);
    (x * (T::ONE - gate) + T::ONE) * gate
}

/// GELU is `x` times the sigmoid of this, which has the sign of `x`.
#[inline(always)]
pub(super) fn gelu_argument<T: Float>(x: T) -> T {
    x * (T::of(GELU_LINEAR) + T::of(GELU_CUBIC) * x * x)
}

#[inline(always)]
pub(super) fn gelu_slope<T: Float>(x: T, small: T) -> T {
    let flat = T::of(GELU_FLAT);
    let x = if x > flat { flat } else { x };
    let x = if x < -flat { -flat } else { x };
    let high = T::ONE / (T::ONE + small);
    let low = small * high;
    let gate = if x < T::ZERO { low } else { high };
    gate + high * low * x * (T::of(GELU_LINEAR) + T::of(3.0 * GELU_CUBIC) * x * x)
}

/// The probability that a standard normal variable is below `x`. `1 + erf` would cancel for
/// negative `x`.
#[inline(always)]
pub(super) fn normal_cdf<T: Float>(x: T) -> T {
    let tail = T::of(0.5) * (x.abs() * T::of(FRAC_1_SQRT_2)).erfc();
    if x < T::ZERO { tail } else { T::ONE - tail }
}

#[inline(always)]
pub(super) fn gelu_exact_slope<T: Float>(x: T) -> T {
    let density = (T::of(-0.5) * x * x).exp_weight() * T::of(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    normal_cdf(x) + x * density
}

#[inline(always)]
pub(super) fn softplus<T: Float>(x: T) -> T {
    let curved = x.exp().ln_1p();
    if x > T::of(20.0) { x } else { curved }
}
