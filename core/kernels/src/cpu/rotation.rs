//! The chain `a b + c d`, which is a rotary embedding or its gradient. Its lines are half a head long,
//! and gathering them into blocks would take several times as long as the arithmetic.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::Cpu;
use super::number::Number;
use super::simd::vectorized;
use super::walk::Walk;
use crate::{Array, Binary, Chain, Link, Result};

/// The four factors, if the chain is of this form, rounds nothing to 16 bits, and overwrites no input.
pub(super) fn factors<'a, T: Number>(
    chain: &Chain,
    inputs: &'a [Array],
    outs: &[Array],
) -> Option<[&'a Array; 4]> {
    let (&[result], [out]) = (&chain.results[..], outs) else { return None };
    let operands = |index: usize, wanted| match chain.links[index] {
        (Link::Binary(op, x, y), dtype) if op == wanted && dtype == T::DTYPE => Some([x, y]),
        _ => None,
    };
    let input = |index: usize| match chain.links[index] {
        (Link::Input(input), dtype) if dtype == T::DTYPE => Some(&inputs[input]),
        _ => None,
    };
    let [first, second] = operands(result, Binary::Add)?;
    let ([a, b], [c, d]) = (operands(first, Binary::Mul)?, operands(second, Binary::Mul)?);
    let factors = [input(a)?, input(b)?, input(c)?, input(d)?];
    let suits = |it: &&Array| it.strides.last() == Some(&1) && it.address() != out.address();
    (!chain.swapped.is_empty() && factors.iter().all(suits)).then_some(factors)
}

pub(super) fn rotate<T: Number>(cpu: &Cpu, [a, b, c, d]: [&Array; 4], out: &Array) -> Result<()> {
    let (arrays, last) = ([a, b, c, d, out], out.ndim() - 1);
    let walk = Walk::new(&out.shape[..last], arrays.map(|it| &it.strides[..last]));
    let (addresses, pitches, width) = (arrays.map(Array::address), walk.strides(), out.shape[last]);
    cpu.threads.split(out.len() / width, 2 * width, |lines| {
        vectorized!(walk.for_each_inlined(
            lines,
            usize::MAX,
            #[inline(always)]
            |offsets, count| {
                for line in 0..count as isize {
                    let start = |at: usize| {
                        (addresses[at] as *mut T).wrapping_offset(offsets[at] + line * pitches[at])
                    };
                    // SAFETY: the walk stays within each array, whose lines have adjacent `T`.
                    // Threads write disjoint lines of `out`, which is no factor.
                    unsafe {
                        let factor = |at| from_raw_parts(start(at), width);
                        let out = from_raw_parts_mut(start(4), width);
                        add_products(factor(0), factor(1), factor(2), factor(3), out);
                    }
                }
            }
        ));
        Ok(())
    })
}

#[inline(always)]
fn add_products<T: Number>(a: &[T], b: &[T], c: &[T], d: &[T], out: &mut [T]) {
    for at in 0..out.len() {
        out[at] = a[at].times(b[at]).plus(c[at].times(d[at]));
    }
}
