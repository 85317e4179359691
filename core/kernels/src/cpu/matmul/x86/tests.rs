//! Every kernel that this processor can run or emulate, of which the public calls reach only one.

use super::avx2::Avx2;
use super::avx512::{Avx512, Avx512Bf16};
use super::choice::is_far_faster;
use super::emulated::Emulated;
use super::{Isa, Kernel, product_with};
use crate::cpu::allocator::Allocator;
use crate::cpu::isa::{Level, present};
use crate::cpu::view::Matrix;
use crate::{Element, Scalar, bf16};

/// Small whole numbers, whose sums are exact in any order.
fn whole_numbers<E: Element>(len: usize, seed: usize) -> Vec<E> {
    let number = |index: usize| ((index * index + seed * index) % 13) as i64 - 6;
    (0..len).map(|index| E::from_scalar(Scalar::Int(number(index)))).collect()
}

fn matrix<E: Element>(
    values: &mut [E],
    [rows, columns]: [usize; 2],
    is_transposed: bool,
) -> Matrix<'_> {
    match is_transposed {
        true => Matrix::in_slice(values, [columns, rows], rows).transposed(),
        false => Matrix::in_slice(values, [rows, columns], columns),
    }
}

/// Adds a product of `E` to sums of `S`, which must be rounded only once.
fn check<I: Isa, E: Element, S: Element>(
    on: &Allocator,
    [m, k, n]: [usize; 3],
    transposed: [bool; 2],
) {
    let (mut a, mut b) = (whole_numbers::<E>(m * k, 1), whole_numbers::<E>(k * n, 2));
    let (a, b) = (matrix(&mut a, [m, k], transposed[0]), matrix(&mut b, [k, n], transposed[1]));
    // One more column, which must stay as it is.
    let (mut out, mut expected) =
        (whole_numbers::<S>(m * (n + 1), 3), whole_numbers(m * (n + 1), 3));
    let mut terms = vec![0f32; n];
    for depth in 0..k {
        b.row(depth).load(&mut terms);
        for (row, sums) in expected.chunks_mut(n + 1).enumerate() {
            let factor: f32 = a.row(row).get(depth);
            sums.iter_mut()
                .zip(&terms)
                .for_each(|(sum, term): (&mut f32, _)| *sum += factor * term);
        }
    }
    let sums = Matrix::in_slice(&mut out, [m, n], n + 1);
    // SAFETY: the caller has seen that the processor has `I`, and `out` is borrowed mutably.
    unsafe { product_with::<I>(on, [a, b], Some(sums), sums, &[]) }.unwrap();
    let expected = Vec::from_iter(expected.into_iter().map(|it| S::from_scalar(it.to_scalar())));
    let dtypes = [E::DTYPE, S::DTYPE];
    assert!(out == expected, "{m} by {k} by {n} in {dtypes:?}, transposed {transposed:?}");
}

fn check_tiles_and_blocks<I: Isa>(needs: Level) {
    if present() < needs {
        return oarlock_skip::skip_for_hardware(format!("the processor has no {needs:?}"));
    }
    let allocator = Allocator::new();
    let tiles = (1..=34).flat_map(|m| (1..=2 * I::COLUMNS + 20).map(move |n| [m, 19 + m % 2, n]));
    let blocks = [[35, 2201, 600], [1100, 300, 50], [20, 800, 64], [3, 1, 5]];
    for sizes in tiles.chain(blocks) {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            check::<I, f32, f32>(&allocator, sizes, transposed);
            check::<I, bf16, f32>(&allocator, sizes, transposed);
            check::<I, bf16, bf16>(&allocator, sizes, transposed);
        }
    }
}

#[test]
fn avx2_is_exact_at_every_edge() {
    check_tiles_and_blocks::<Avx2>(Level::Avx2);
}

#[test]
fn avx512_is_exact_at_every_edge() {
    check_tiles_and_blocks::<Avx512>(Level::Avx512);
}

#[test]
fn avx512_bf16_is_exact_at_every_edge() {
    check_tiles_and_blocks::<Avx512Bf16>(Level::Avx512Bf16);
}

#[test]
fn emulated_avx512_is_exact_at_every_edge() {
    check_tiles_and_blocks::<Emulated<1>>(Level::Avx2);
}

#[test]
fn emulated_avx512_bf16_is_exact_at_every_edge() {
    check_tiles_and_blocks::<Emulated<2>>(Level::Avx2);
}

#[test]
fn pairs_round_wide_factors_to_the_nearest_even() {
    if present() < Level::Avx2 {
        return oarlock_skip::skip_for_hardware("the processor has no AVX2");
    }
    let step = 2f32.powi(-8);
    let mut a = [1.0 + step, 1.0 + 3.0 * step, 1.0 + 1.01 * step, f32::MAX, f32::from_bits(!0)];
    let (mut one, mut out) = ([1f32], [0f32; 5]);
    let operands = [matrix(&mut a, [5, 1], false), matrix(&mut one, [1, 1], false)];
    let sums = matrix(&mut out, [5, 1], false);
    // SAFETY: the processor has AVX2, and `out` is borrowed mutably.
    unsafe { product_with::<Emulated<2>>(&Allocator::new(), operands, None, sums, &[]) }.unwrap();
    assert_eq!(out[..4], [1.0, 1.0 + 4.0 * step, 1.0 + 2.0 * step, f32::INFINITY]);
    assert!(out[4].is_nan());
}

#[test]
fn the_kernel_that_does_less_is_chosen() {
    let idle: Kernel = |_, _, _, _, _| Ok(());
    let busy: Kernel = |_, _, _, _, _| {
        std::thread::sleep(std::time::Duration::from_micros(100));
        Ok(())
    };
    // SAFETY: neither needs any instructions.
    assert!(unsafe { is_far_faster([idle, busy]) && !is_far_faster([busy, idle]) });
}
