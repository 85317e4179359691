//! Every kernel that this processor can run, of which the public calls reach only the widest.

use std::sync::Mutex;

use super::{Avx2, Avx512, Isa, product_with};
use crate::cpu::Cpu;
use crate::cpu::allocator::Allocator;
use crate::cpu::threads::Threads;
use crate::cpu::view::Matrix;

/// Small whole numbers, whose sums are exact in any order.
fn whole_numbers(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * index + seed * index) % 13) as f32 - 6.0).collect()
}

fn matrix(values: &mut [f32], [rows, columns]: [usize; 2], is_transposed: bool) -> Matrix<'_> {
    match is_transposed {
        true => Matrix::in_slice(values, [columns, rows], rows).transposed(),
        false => Matrix::in_slice(values, [rows, columns], columns),
    }
}

fn check<I: Isa>(cpu: &Cpu, [m, k, n]: [usize; 3], transposed: [bool; 2]) {
    let (mut a, mut b) = (whole_numbers(m * k, 1), whole_numbers(k * n, 2));
    let (a, b) = (matrix(&mut a, [m, k], transposed[0]), matrix(&mut b, [k, n], transposed[1]));
    // One more column, which must stay as it is.
    let mut out = whole_numbers(m * (n + 1), 3);
    let (mut expected, mut terms) = (out.clone(), vec![0f32; n]);
    for depth in 0..k {
        b.row(depth).load(&mut terms);
        for (row, sums) in expected.chunks_mut(n + 1).enumerate() {
            let factor: f32 = a.row(row).get(depth);
            sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += factor * term);
        }
    }
    let sums = Matrix::in_slice(&mut out, [m, n], n + 1);
    // SAFETY: the caller has seen that the processor has `I`, and `out` is borrowed mutably.
    unsafe { product_with::<I>(cpu, [a, b], Some(sums), sums) }.unwrap();
    assert!(out == expected, "{m} by {k} by {n}, transposed {transposed:?}");
}

fn check_tiles_and_blocks<I: Isa>() {
    let threads = Threads::new(1).unwrap();
    let cpu = Cpu { allocator: Allocator::new(), threads, fault: Mutex::new(None) };
    let tiles = (1..=34).flat_map(|m| (1..=2 * I::COLUMNS + 20).map(move |n| [m, 19, n]));
    let blocks = [[70, 1101, 600], [1100, 300, 150], [20, 800, 64]];
    for sizes in tiles.chain(blocks) {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            check::<I>(&cpu, sizes, transposed);
        }
    }
}

#[test]
fn avx2_is_exact_at_every_edge() {
    match crate::cpu::x86::available() {
        true => check_tiles_and_blocks::<Avx2>(),
        false => oarlock_skip::skip_for_hardware("the processor has no AVX2"),
    }
}

#[test]
fn avx512_is_exact_at_every_edge() {
    match is_x86_feature_detected!("avx512f") {
        true => check_tiles_and_blocks::<Avx512>(),
        false => oarlock_skip::skip_for_hardware("the processor has no AVX-512"),
    }
}
