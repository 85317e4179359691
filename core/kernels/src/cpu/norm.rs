//! Layer and RMS norm.

use std::sync::Mutex;

use super::simd::{self, vectorized};
use super::threads::{pieces, share};
use super::view::{BLOCK, Line, round};
use super::{Cpu, lock};
use crate::ops::Residual;
use crate::{Array, Norm, Result};

/// How many rows add to the `f32` gradients of a norm's parameters before those move to `f64`.
const ROWS_PER_SUM: usize = 128;
/// The most rows that take each step together. A short row's sum ends in a long chain of dependent
/// instructions, which the processor then overlaps with those of the next.
const TOGETHER: usize = 16;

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
    let ([x, out], together) = ([x, out].map(Line::of), rows_together(width));
    let residual = residual.map(|it| [it.branch, it.sum].map(Line::of));
    cpu.threads.split(rows, 2 * width, |rows| {
        let mut scratch = cpu.allocator.scratch::<f32>((2 + 3 * together) * width)?;
        let (parameters, buffers) = scratch.split_at_mut(2 * width);
        let [weights, biases] = equal_parts(parameters);
        let [x_buffer, sums, out_buffer] = equal_parts(buffers);
        Line::of(weight).load(weights);
        match bias {
            Some(bias) => Line::of(bias).load(biases),
            // Adding +0 would turn -0 into it.
            None => biases.fill(-0.0),
        }
        for part in pieces(rows.start * width..rows.end * width, together * width) {
            let mut x = x.part(part.clone()).read(x_buffer);
            if let Some([branch, sum]) = residual {
                let sums = &mut sums[..x.len()];
                branch.part(part.clone()).load(sums);
                add_to(sums, x);
                round(sums, sum.dtype());
                // SAFETY: threads write disjoint rows, and those of the branch have been read.
                unsafe { sum.part(part.clone()).store(sums) };
                x = sums;
            }
            let normalise =
                |out: &mut [f32]| vectorized!(norm_rows(norm, x, [weights, biases], out));
            // SAFETY: threads write disjoint rows of `out`.
            unsafe { out.part(part).write(out_buffer, normalise) };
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
    let ([x, dy, dx], addend) = ([x, dy, dx].map(Line::of), addend.map(Line::of));
    let together = rows_together(width);
    // Each thread sums the gradients of the weight and the bias over its own rows.
    let parts = cpu.threads.parts(rows, 4 * width);
    let mut totals = cpu.allocator.scratch::<f64>(parts * 2 * width)?;
    totals.fill(0.0);
    let shares: Vec<_> = totals.chunks_mut(2 * width).map(Mutex::new).collect();
    cpu.threads.run(parts, &|part| {
        let mut scratch = cpu.allocator.scratch::<f32>((3 + 5 * together) * width)?;
        let (sums, buffers) = scratch.split_at_mut(2 * width);
        let (weights, buffers) = buffers.split_at_mut(width);
        let [units, x_buffer, dy_buffer, terms, dx_buffer] = equal_parts(buffers);
        Line::of(weight).load(weights);
        for rows in pieces(share(rows, parts, part), ROWS_PER_SUM) {
            sums.fill(0.0);
            for part in pieces(rows.start * width..rows.end * width, together * width) {
                let x = x.part(part.clone()).read(x_buffer);
                let (dy, terms) = (dy.part(part.clone()).read(dy_buffer), &mut terms[..x.len()]);
                addend.into_iter().for_each(|addend| addend.part(part.clone()).load(terms));
                let differentiate = |dx: &mut [f32]| {
                    vectorized!(norm_grad_rows(norm, [x, dy, weights], units, dx, sums));
                    if let Some(addend) = addend {
                        round(dx, addend.dtype());
                        add_to(dx, terms);
                    }
                };
                // SAFETY: threads write disjoint rows, and those of the addend have been read.
                unsafe { dx.part(part).write(dx_buffer, differentiate) };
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

/// How many rows fit a block.
fn rows_together(width: usize) -> usize {
    (BLOCK / width).clamp(1, TOGETHER)
}

#[inline(always)]
fn norm_rows(norm: Norm, x: &[f32], [weights, biases]: [&[f32]; 2], out: &mut [f32]) {
    let width = weights.len();
    let moments = Moments::of(norm, x, width);
    for ((x, out), moments) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)).zip(moments) {
        for (((out, &x), weight), bias) in out.iter_mut().zip(x).zip(weights).zip(biases) {
            *out = moments.standardize(x).mul_add(*weight, *bias);
        }
    }
}

/// Adds to the `sums` for the weight and the bias. `units` takes the standardised rows.
#[inline(always)]
fn norm_grad_rows(
    norm: Norm,
    [x, dy, weights]: [&[f32]; 3],
    units: &mut [f32],
    dx: &mut [f32],
    sums: &mut [f32],
) {
    let (width, [dweight, dbias]) = (weights.len(), equal_parts(sums));
    let moments = Moments::of(norm, x, width);
    let rows = || (0..x.len()).step_by(width).map(|start| start..start + width);
    for (row, moments) in rows().zip(moments) {
        let (x, dy, units) = (&x[row.clone()], &dy[row.clone()], &mut units[row.clone()]);
        for (((unit, &x), dweight), dy) in units.iter_mut().zip(x).zip(&mut *dweight).zip(dy) {
            *unit = moments.standardize(x);
            *dweight = dy.mul_add(*unit, *dweight);
        }
        for (((dx, dbias), dy), weight) in dx[row].iter_mut().zip(&mut *dbias).zip(dy).zip(weights)
        {
            *dx = dy * weight;
            *dbias += dy;
        }
    }
    let mut projections = [[0.0; 2]; TOGETHER];
    for (row, projections) in rows().zip(&mut projections) {
        let mean = if norm.centered { simd::sum(&dx[row.clone()]) } else { 0.0 };
        *projections = [mean, simd::dot(&dx[row.clone()], &units[row])].map(|it| it / width as f32);
    }
    for ((row, [mean, along_unit]), moments) in rows().zip(projections).zip(moments) {
        for (dx, unit) in dx[row.clone()].iter_mut().zip(&units[row]) {
            *dx = unit.mul_add(-along_unit, *dx - mean) * moments.scale;
        }
    }
}

/// What takes a row to no mean and unit variance.
#[derive(Clone, Copy, Default)]
struct Moments {
    /// The mean, as two terms that are subtracted in turn.
    mean: [f32; 2],
    scale: f32,
}

impl Moments {
    #[inline(always)]
    fn of(norm: Norm, rows: &[f32], width: usize) -> [Moments; TOGETHER] {
        let (mut all, count) = ([Moments::default(); TOGETHER], width as f32);
        if norm.centered {
            for (x, own) in rows.chunks_exact(width).zip(&mut all) {
                own.mean[0] = simd::sum(x) / count;
            }
        }
        let mut sums = [0.0; TOGETHER];
        for ((x, own), squares) in rows.chunks_exact(width).zip(&mut all).zip(&mut sums) {
            let mean = own.mean[0];
            *squares = simd::sum_by(x, |x| (x - mean) * (x - mean));
            // Far from zero, the rounding of the mean would pass for a deviation. Differences between
            // the elements have no such error.
            if norm.centered && !(mean * mean < *squares && squares.is_finite()) {
                own.mean = [x[0], simd::sum_by(x, |it| it - x[0]) / count];
                *squares = simd::sum_by(x, |x| own.center(x) * own.center(x));
            }
        }
        for (own, squares) in all.iter_mut().zip(sums) {
            own.scale = 1.0 / (squares / count + norm.eps as f32).sqrt();
        }
        all
    }

    #[inline(always)]
    fn center(self, x: f32) -> f32 {
        x - self.mean[0] - self.mean[1]
    }

    #[inline(always)]
    fn standardize(self, x: f32) -> f32 {
        self.center(x) * self.scale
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
