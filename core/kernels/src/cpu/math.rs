//! Elementary functions without branches or calls, so that loops over them vectorise.
//!
//! Each reduces its argument to a short interval and evaluates a polynomial there.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, TAU};

/// Adding this rounds a small float to an integer, and leaves that in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
const LN_2: f32 = std::f32::consts::LN_2;
const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;
const MANTISSA_BITS: u32 = 23;

// These two polynomials interpolate their functions at Chebyshev nodes, to within 1e-7 of each value.
/// `erf(x) / x` in `x²`, for `x` from 0 to 1.
const ERF: [f32; 7] = [
    FRAC_2_SQRT_PI,
    -0.37612626,
    0.11283594,
    -0.026854211,
    0.005189087,
    -0.0008016864,
    0.00007875875,
];
/// `erfc(x) exp(x²) / t` in `t - 1/2`, where `t = 2 / (2 + x)`, for `x` from 0 to 10.1.
const ERFC: [f32; 9] = [
    0.51079136,
    0.68716085,
    0.5589384,
    0.14574793,
    -0.17185257,
    -0.10312356,
    0.095328964,
    0.04895525,
    -0.059780326,
];

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let (n, rest) = reduce_exp(x.clamp(-104.0, 89.0));
    // Two factors reach the subnormal and the infinite results.
    (rest + 1.0) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

/// For arguments below 88. Gives zero instead of results near or below the least normal float,
/// which would slow the products that follow.
#[inline(always)]
pub(super) fn exp_weight(x: f32) -> f32 {
    let (n, rest) = reduce_exp(x);
    let scale = power_of_two(n);
    if x < -86.0 { 0.0 } else { rest.mul_add(scale, scale) }
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let (n, rest) = reduce_exp((2.0 * x.abs()).clamp(0.0, 20.0));
    let scale = power_of_two(n);
    let exp_minus_one = rest.mul_add(scale, scale - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = if subnormal { x * (1 << MANTISSA_BITS) as f32 } else { x }.to_bits() as i32;
    // x = 2^n m, with m between the roots of 1/2 and 2.
    let n = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> MANTISSA_BITS;
    let m = f32::from_bits(bits.wrapping_sub(n << MANTISSA_BITS) as u32);
    let n = n as f32 - if subnormal { MANTISSA_BITS as f32 } else { 0.0 };
    let z = (m - 1.0) / (m + 1.0);
    let series = polynomial(z * z, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let ordinary = n.mul_add(LN_2, z * series);
    let special = if x == 0.0 { f32::NEG_INFINITY } else { x.sqrt() };
    if (x > 0.0) & (x < f32::INFINITY) { ordinary } else { special }
}

#[inline(always)]
pub(super) fn ln_1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    // What the sum lost to rounding, times the slope of the logarithm.
    let correction = (x - (sum - 1.0)) / sum;
    let result = ln(sum) + if correction.is_nan() { 0.0 } else { correction };
    if sum == 1.0 { x } else { result }
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    let (near, far) = (x * polynomial(x * x, ERF), (1.0 - erfc(x.abs())).copysign(x));
    if x.abs() < 1.0 { near } else { far }
}

/// For arguments from zero up.
#[inline(always)]
pub(super) fn erfc(x: f32) -> f32 {
    let t = 2.0 / (2.0 + x);
    t * polynomial(t - 0.5, ERFC) * exp_weight(-x * x)
}

/// The cosine and sine of `turns` whole circles, for `turns` in `0.0..1.0`.
#[inline(always)]
pub(super) fn cos_sin(turns: f32) -> [f32; 2] {
    let rounded = turns.mul_add(4.0, ROUNDER);
    let quarter = rounded.to_bits();
    let t = (rounded - ROUNDER).mul_add(-0.25, turns) * TAU;
    let cos = polynomial(t * t, [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0]);
    let sin = t * polynomial(t * t, [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362880.0]);
    let [cos, sin] = if quarter & 1 == 0 { [cos, sin] } else { [-sin, cos] };
    if quarter & 2 == 0 { [cos, sin] } else { [-cos, -sin] }
}

/// Returns `n` and `rest` such that `e^x = 2^n (1 + rest)`.
#[inline(always)]
fn reduce_exp(x: f32) -> (i32, f32) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    let tail = polynomial(r, [0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    (rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, tail.mul_add(r * r, r))
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << MANTISSA_BITS)
}

/// The constant term comes first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut total = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        total = total.mul_add(x, coefficients[power]);
    }
    total
}
