//! Functions of one, two or three elements.

use super::activation::{gelu_argument, gelu_slope, sigmoid, silu_slope};
use super::number::{Float, Number};
use super::simd::{fetching_next, vectorized};
use super::view::{BLOCK, Block, Line};
use super::walk::for_each_line;
use super::{Cpu, activation};
use crate::{Array, Binary, Fault, Result, Unary};

pub(super) fn unary<T: Functions>(cpu: &Cpu, op: Unary, x: &Array, out: &Array) -> Result<()> {
    cpu.threads.split(out.len(), 1, |range| {
        let (mut x_block, mut out_block) = (Block::<T>::new(), Block::new());
        for_each_line([x, out], range, BLOCK, |[x, out]| {
            let x = operand(x, out, &mut x_block);
            // SAFETY: threads write disjoint ranges, and `operand` has copied what overlaps.
            unsafe { out.write(out_block.first(x.len()), |out| T::unary(op, x, out)) };
        });
        Ok(())
    })
}

pub(super) fn binary<T: Functions>(
    cpu: &Cpu,
    op: Binary,
    [x, y]: [&Array; 2],
    tag: u32,
    out: &Array,
) -> Result<()> {
    cpu.threads.split(out.len(), 1, |range| {
        let (mut x_block, mut y_block) = (Block::<T>::new(), Block::new());
        let mut out_block = Block::new();
        for_each_line([x, y, out], range, BLOCK, |[x, y, out]| {
            let (x, y) = (operand(x, out, &mut x_block), operand(y, out, &mut y_block));
            if matches!(op, Binary::FloorDiv | Binary::Rem) && y.contains(&T::ZERO) {
                cpu.record(Fault { tag, value: 0 });
            }
            // SAFETY: threads write disjoint ranges, and `operand` has copied what overlaps.
            unsafe { out.write(out_block.first(x.len()), |out| T::binary(op, x, y, out)) };
        });
        Ok(())
    })
}

pub(super) fn select<T: Number>(cpu: &Cpu, inputs: [&Array; 3], out: &Array) -> Result<()> {
    let [condition, x, y] = inputs;
    cpu.threads.split(out.len(), 1, |range| {
        let (mut x_block, mut y_block) = (Block::<T>::new(), Block::new());
        let mut out_block = Block::new();
        for_each_line([condition, x, y, out], range, BLOCK, |[condition, x, y, out]| {
            let (x, y) = (operand(x, out, &mut x_block), operand(y, out, &mut y_block));
            let select = |out: &mut [T]| {
                condition.load(out);
                choose(x, y, out);
            };
            // SAFETY: threads write disjoint ranges of `out`.
            unsafe { out.write(out_block.first(x.len()), select) };
        });
        Ok(())
    })
}

/// Replaces each of the `conditions` by its element of `x`, or of `y` if it is zero.
pub(super) fn choose<T: Number>(x: &[T], y: &[T], conditions: &mut [T]) {
    vectorized!(for ((condition, &x), &y) in conditions.iter_mut().zip(x).zip(y) {
        *condition = if *condition == T::ZERO { y } else { x };
    });
}

/// An input's elements, copied aside if `out` is about to overwrite them.
pub(super) fn operand<'a, T: Number>(x: Line<'a>, out: Line, block: &'a mut Block<T>) -> &'a [T] {
    if x.address() != out.address()
        && let Some(values) = x.as_slice()
    {
        return values;
    }
    let values = block.first(x.len());
    x.load(values);
    values
}

/// The loops of every function that a type takes. True and false are one and zero.
pub(super) trait Functions: Number {
    fn unary(op: Unary, x: &[Self], out: &mut [Self]);
    fn binary(op: Binary, x: &[Self], y: &[Self], out: &mut [Self]);
}

/// Sets each element of `out` to the body's value for the elements of the named slices.
macro_rules! map {
    ($out:ident, |$x:ident| $body:expr) => {
        vectorized!(for part in fetching_next($out) {
            for (out, &$x) in $out[part.clone()].iter_mut().zip(&$x[part]) {
                *out = $body;
            }
        })
    };
    ($out:ident, |$x:ident, $y:ident| $body:expr) => {
        vectorized!(for part in fetching_next($out) {
            let operands = $x[part.clone()].iter().zip(&$y[part.clone()]);
            for (out, (&$x, &$y)) in $out[part].iter_mut().zip(operands) {
                *out = $body;
            }
        })
    };
}

/// Sets `out` to `finish(x, y, exp(-|argument(x)|))`. Three short loops take two thirds of the time of
/// one, whose long chain of instructions the processor cannot overlap with the next.
#[inline(always)]
fn gated<T: Float>(
    out: &mut [T],
    [x, y]: [&[T]; 2],
    argument: impl Fn(T) -> T,
    finish: impl Fn(T, T, T) -> T,
) {
    vectorized!(for part in fetching_next(out) {
        let (out, x, y) = (&mut out[part.clone()], &x[part.clone()], &y[part]);
        for (out, &x) in out.iter_mut().zip(x) {
            *out = -argument(x).abs();
        }
        for out in out.iter_mut() {
            *out = out.exp_weight();
        }
        for (out, (&x, &y)) in out.iter_mut().zip(x.iter().zip(y)) {
            *out = finish(x, y, *out);
        }
    });
}

/// The same values as [`Unary::Silu`] gives, and as [`Binary::SiluGrad`] multiplies by.
pub(super) fn silu_with_slope<T: Float>(x: &[T], out: &mut [T], slopes: &mut [T]) {
    gated(slopes, [x, x], |x| x, |_, _, small| small);
    vectorized!(for ((out, slope), &x) in out.iter_mut().zip(slopes).zip(x) {
        (*out, *slope) = (x * sigmoid(x, *slope), silu_slope(x, *slope));
    });
}

impl<T: Float> Functions for T {
    fn unary(op: Unary, x: &[T], out: &mut [T]) {
        match op {
            Unary::Neg => map!(out, |x| -x),
            Unary::Abs => map!(out, |x| x.abs()),
            Unary::Sign => map!(out, |x| truth::<T>(x > T::ZERO) - truth(x < T::ZERO)),
            Unary::SignedZero => map!(out, |x| T::ZERO.copysign(x)),
            Unary::Relu => map!(out, |x| if x < T::ZERO { T::ZERO } else { x }),
            Unary::Floor => map!(out, |x| x.floor()),
            Unary::Exp => map!(out, |x| x.exp()),
            Unary::Log => map!(out, |x| x.ln()),
            Unary::Log1p => map!(out, |x| x.ln_1p()),
            Unary::Sqrt => map!(out, |x| x.sqrt()),
            Unary::Rsqrt => map!(out, |x| T::ONE / x.sqrt()),
            Unary::Tanh => map!(out, |x| x.tanh()),
            Unary::Sigmoid => gated(out, [x, x], |x| x, |x, _, small| sigmoid(x, small)),
            Unary::Gelu => gated(out, [x, x], gelu_argument, |x, _, small| x * sigmoid(x, small)),
            Unary::GeluExact => map!(out, |x| x * activation::normal_cdf(x)),
            Unary::Erf => map!(out, |x| x.erf()),
            Unary::Softplus => map!(out, |x| activation::softplus(x)),
            Unary::Silu => gated(out, [x, x], |x| x, |x, _, small| x * sigmoid(x, small)),
            Unary::Sin => map!(out, |x| x.sin()),
            Unary::Cos => map!(out, |x| x.cos()),
            Unary::Not => unreachable!("floats do not take {op:?}"),
        }
    }

    fn binary(op: Binary, x: &[T], y: &[T], out: &mut [T]) {
        match op {
            Binary::Div => map!(out, |x, y| x / y),
            Binary::Pow => map!(out, |x, y| x.powf(y)),
            Binary::GeluGrad => {
                gated(out, [x, y], gelu_argument, |x, y, small| gelu_slope(x, small) * y)
            }
            Binary::SiluGrad => gated(out, [x, y], |x| x, |x, y, small| silu_slope(x, small) * y),
            Binary::GeluExactGrad => map!(out, |x, y| activation::gelu_exact_slope(x) * y),
            _ => common_binary(op, x, y, out),
        }
    }
}

impl Functions for i64 {
    fn unary(op: Unary, x: &[i64], out: &mut [i64]) {
        match op {
            Unary::Neg => map!(out, |x| x.wrapping_neg()),
            Unary::Abs => map!(out, |x| x.wrapping_abs()),
            Unary::Sign => map!(out, |x| x.signum()),
            Unary::Relu => map!(out, |x| x.max(0)),
            Unary::Floor => out.copy_from_slice(x),
            Unary::Not => map!(out, |x| x ^ 1),
            _ => unreachable!("integers do not take {op:?}"),
        }
    }

    fn binary(op: Binary, x: &[i64], y: &[i64], out: &mut [i64]) {
        match op {
            Binary::FloorDiv => map!(out, |x, y| floor_div_rem(x, y).0),
            Binary::Rem => map!(out, |x, y| floor_div_rem(x, y).1),
            Binary::And => map!(out, |x, y| x & y),
            Binary::Or => map!(out, |x, y| x | y),
            _ => common_binary(op, x, y, out),
        }
    }
}

fn common_binary<T: Number>(op: Binary, x: &[T], y: &[T], out: &mut [T]) {
    match op {
        Binary::Add => map!(out, |x, y| x.plus(y)),
        Binary::Sub => map!(out, |x, y| x.minus(y)),
        Binary::Mul => map!(out, |x, y| x.times(y)),
        Binary::Maximum => map!(out, |x, y| x.larger(y)),
        Binary::Minimum => map!(out, |x, y| x.smaller(y)),
        Binary::Lt => map!(out, |x, y| truth(x < y)),
        Binary::Le => map!(out, |x, y| truth(x <= y)),
        Binary::Gt => common_binary(Binary::Lt, y, x, out),
        Binary::Ge => common_binary(Binary::Le, y, x, out),
        Binary::Eq => map!(out, |x, y| truth(x == y)),
        Binary::Ne => map!(out, |x, y| truth(x != y)),
        _ => unreachable!("{} does not take {op:?}", T::DTYPE),
    }
}

#[inline(always)]
fn truth<T: Number>(holds: bool) -> T {
    if holds { T::ONE } else { T::ZERO }
}

fn floor_div_rem(x: i64, y: i64) -> (i64, i64) {
    if y == 0 {
        return (0, 0);
    }
    let (quotient, rest) = (x.wrapping_div(y), x.wrapping_rem(y));
    if rest != 0 && (rest < 0) != (y < 0) { (quotient - 1, rest + y) } else { (quotient, rest) }
}
