//! Layer and RMS norm.

use std::sync::Mutex;

use super::simd::{self, vectorized};
use super::threads::{pieces, share};
use super::view::{Line, Matrix, round};
use super::{Cpu, lock};
use crate::ops::Residual;
use crate::{Array, Norm, Result};

/// How many rows add to the `f32` gradients of a norm's parameters before those move to `f64`.
const ROWS_PER_SUM: usize = 128;

pub(super) fn norm(
    cpu: &Cpu,
    norm: Norm,
    x: &Array,
    residual: Option<Residual>,
    weight: &Array,
    bias: Option<&Array>,
    out: &Array,
) -> Result<()> {
    let (rows, width) = (x.shape[0], x.shape[1]);
    let [x, out] = [x, out].map(|array| Matrix::of(array, &[]));
    let residual = residual.map(|it| [it.branch, it.sum].map(|array| Matrix::of(array, &[])));
    cpu.threads.split(rows, 2 * width, |rows| {
        let mut scratch = cpu.allocator.scratch::<f32>(5 * width)?;
        let [weights, biases, x_buffer, sums, out_buffer] = equal_parts(&mut scratch);
        Line::of(weight).load(weights);
        match bias {
            Some(bias) => Line::of(bias).load(biases),
            // Adding +0 would turn -0 into it.
            None => biases.fill(-0.0),
        }
        for row in rows {
            let mut x = x.row(row).read(x_buffer);
            if let Some([branch, sum]) = residual {
                branch.row(row).load(sums);
                add_to(sums, x);
                round(sums, sum.dtype());
                // SAFETY: threads write disjoint rows, and that of the branch has been read.
                unsafe { sum.row(row).store(sums) };
                x = sums;
            }
            let normalise = |out: &mut [f32]| {
                vectorized!({
                    let scale = center(norm, x, out);
                    for ((out, weight), bias) in out.iter_mut().zip(&*weights).zip(&*biases) {
                        *out = (*out * scale).mul_add(*weight, *bias);
                    }
                });
            };
            // SAFETY: threads write disjoint rows of `out`.
            unsafe { out.row(row).write(out_buffer, normalise) };
        }
        Ok(())
    })
}

pub(super) fn norm_grad(
    cpu: &Cpu,
    norm: Norm,
    [x, weight, dy]: [&Array; 3],
    addend: Option<&Array>,
    [dx, of_parameters]: [&Array; 2],
) -> Result<()> {
    let (rows, width) = (x.shape[0], x.shape[1]);
    let [x, dy, dx] = [x, dy, dx].map(|array| Matrix::of(array, &[]));
    let addend = addend.map(|array| Matrix::of(array, &[]));
    // Each thread sums the gradients of the weight and the bias over its own rows.
    let parts = cpu.threads.parts(rows, 4 * width);
    let mut totals = cpu.allocator.scratch::<f64>(parts * 2 * width)?;
    totals.fill(0.0);
    let shares: Vec<_> = totals.chunks_mut(2 * width).map(Mutex::new).collect();
    cpu.threads.run(parts, &|part| {
        let mut scratch = cpu.allocator.scratch::<f32>(8 * width)?;
        let (sums, buffers) = scratch.split_at_mut(2 * width);
        let [weights, unit, x_buffer, dy_buffer, terms, dx_buffer] = equal_parts(buffers);
        Line::of(weight).load(weights);
        for rows in pieces(share(rows, parts, part), ROWS_PER_SUM) {
            sums.fill(0.0);
            for row in rows {
                let (x, dy) = (x.row(row).read(x_buffer), dy.row(row).read(dy_buffer));
                let [dweight, dbias] = equal_parts(sums);
                addend.into_iter().for_each(|addend| addend.row(row).load(terms));
                let differentiate = |dx: &mut [f32]| {
                    vectorized!(norm_grad_row(norm, [x, dy, weights], unit, dx, dweight, dbias));
                    if let Some(addend) = addend {
                        round(dx, addend.dtype());
                        add_to(dx, terms);
                    }
                };
                // SAFETY: threads write disjoint rows, and that of the addend has been read.
                unsafe { dx.row(row).write(dx_buffer, differentiate) };
            }
            let mut totals = lock(&shares[part]);
            totals.iter_mut().zip(&*sums).for_each(|(total, &sum)| *total += f64::from(sum));
        }
        Ok(())
    })?;
    drop(shares);
    let (first, others) = totals.split_at_mut(2 * width);
    for other in others.chunks(2 * width) {
        first.iter_mut().zip(other).for_each(|(total, other)| *total += other);
    }
    // SAFETY: the result is this call's alone.
    unsafe { Line::of(of_parameters).store(first) };
    Ok(())
}

/// Writes `x` less its mean, and returns the factor that gives it unit variance.
#[inline(always)]
fn center(norm: Norm, x: &[f32], centered: &mut [f32]) -> f32 {
    let width = x.len() as f32;
    let mean = if norm.centered { simd::sum(x) / width } else { 0.0 };
    subtract(x, mean, centered);
    let mut squares = simd::dot(centered, centered);
    // Far from zero, the rounding of the mean would pass for a deviation. Differences between
    // the elements have no such error.
    let is_near_zero = mean * mean < squares && squares.is_finite();
    if norm.centered && !is_near_zero {
        subtract(x, x[0], centered);
        let rest = simd::sum(centered) / width;
        centered.iter_mut().for_each(|centered| *centered -= rest);
        squares = simd::dot(centered, centered);
    }
    1.0 / (squares / width + norm.eps as f32).sqrt()
}

#[inline(always)]
fn subtract(x: &[f32], offset: f32, out: &mut [f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = x - offset;
    }
}

#[inline(always)]
fn norm_grad_row(
    norm: Norm,
    [x, dy, weight]: [&[f32]; 3],
    unit: &mut [f32],
    dx: &mut [f32],
    dweight: &mut [f32],
    dbias: &mut [f32],
) {
    let (width, scale) = (x.len() as f32, center(norm, x, unit));
    for (((unit, dweight), dbias), dy) in unit.iter_mut().zip(dweight).zip(dbias).zip(dy) {
        *unit *= scale;
        *dweight = dy.mul_add(*unit, *dweight);
        *dbias += dy;
    }
    for ((dx, dy), weight) in dx.iter_mut().zip(dy).zip(weight) {
        *dx = dy * weight;
    }
    let mean = if norm.centered { simd::sum(dx) / width } else { 0.0 };
    let along_unit = simd::dot(dx, unit) / width;
    for (dx, unit) in dx.iter_mut().zip(unit) {
        *dx = unit.mul_add(-along_unit, *dx - mean) * scale;
    }
}

#[inline(always)]
fn add_to(sums: &mut [f32], terms: &[f32]) {
    vectorized!(sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term));
}

fn equal_parts<const N: usize>(values: &mut [f32]) -> [&mut [f32]; N] {
    let mut parts = values.chunks_exact_mut(values.len() / N);
    std::array::from_fn(|_| parts.next().expect("there are `N` parts"))
}
