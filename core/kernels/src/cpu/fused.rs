//! Norms, the gradient of cross-entropy and AdamW.

use std::sync::Mutex;

use super::elementwise::operand;
use super::simd::{self, vectorized};
use super::threads::{pieces, share};
use super::view::{BLOCK, Block, Line, Matrix};
use super::{Cpu, lock, math};
use crate::{AdamW, Array, Norm, Result};

/// How many rows add to the `f32` gradients of a norm's parameters before those move to `f64`.
const ROWS_PER_SUM: usize = 128;

pub(super) fn norm(
    cpu: &Cpu,
    norm: Norm,
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    out: &Array,
) -> Result<()> {
    let (rows, width) = (x.shape[0], x.shape[1]);
    let [x, out] = [x, out].map(|array| Matrix::of(array, &[]));
    cpu.threads.split(rows, 2 * width, |rows| {
        let mut scratch = cpu.allocator.scratch::<f32>(4 * width)?;
        let [weights, biases, x_buffer, out_buffer] = equal_parts(&mut scratch);
        Line::of(weight).load(weights);
        match bias {
            Some(bias) => Line::of(bias).load(biases),
            // Adding +0 would turn -0 into it.
            None => biases.fill(-0.0),
        }
        for row in rows {
            let x = x.row(row).read(x_buffer);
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
    x: &Array,
    weight: &Array,
    dy: &Array,
    [dx, dweight, dbias]: [&Array; 3],
) -> Result<()> {
    let (rows, width) = (x.shape[0], x.shape[1]);
    let [x, dy, dx] = [x, dy, dx].map(|array| Matrix::of(array, &[]));
    // Each thread sums the gradients of the weight and the bias over its own rows.
    let parts = cpu.threads.parts(rows, 4 * width);
    let mut totals = cpu.allocator.scratch::<f64>(parts * 2 * width)?;
    totals.fill(0.0);
    let shares: Vec<_> = totals.chunks_mut(2 * width).map(Mutex::new).collect();
    cpu.threads.run(parts, &|part| {
        let mut scratch = cpu.allocator.scratch::<f32>(7 * width)?;
        let (sums, buffers) = scratch.split_at_mut(2 * width);
        let [weights, unit, x_buffer, dy_buffer, dx_buffer] = equal_parts(buffers);
        Line::of(weight).load(weights);
        for rows in pieces(share(rows, parts, part), ROWS_PER_SUM) {
            sums.fill(0.0);
            for row in rows {
                let (x, dy) = (x.row(row).read(x_buffer), dy.row(row).read(dy_buffer));
                let [dweight, dbias] = equal_parts(sums);
                let differentiate = |dx: &mut [f32]| {
                    vectorized!(norm_grad_row(norm, [x, dy, weights], unit, dx, dweight, dbias));
                };
                // SAFETY: threads write disjoint rows of `dx`.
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
    for (out, totals) in [dweight, dbias].into_iter().zip(first.chunks(width)) {
        // SAFETY: both results are this call's alone.
        unsafe { Line::of(out).store(totals) };
    }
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

pub(super) fn cross_entropy_grad(
    cpu: &Cpu,
    first_class: usize,
    logits: &Array,
    per_row: [&Array; 3],
    out: &Array,
) -> Result<()> {
    let (rows, classes) = (out.shape[0], out.shape[1]);
    let [labels, normalizers, scales] = per_row.map(Line::of);
    cpu.threads.split(rows, 2 * classes, |rows| {
        let (mut x_block, mut out_block) = (Block::<f32>::new(), Block::new());
        for row in rows {
            let label = usize::try_from(labels.get::<i64>(row)).ok();
            let [most, log_sum]: [f32; 2] = [0, 1].map(|term| normalizers.get(2 * row + term));
            let scale: f32 = scales.get(row);
            let lines = [logits, out].map(|array| Matrix::of(array, &[]).row(row));
            for piece in pieces(0..classes, BLOCK) {
                let [x, out] = lines.map(|line| line.part(piece.clone()));
                let x = operand(x, out, &mut x_block);
                let hit = label.and_then(|label| label.checked_sub(first_class + piece.start));
                let differentiate = |out: &mut [f32]| {
                    vectorized!(for part in simd::fetching_next(out) {
                        for (out, x) in out[part.clone()].iter_mut().zip(&x[part]) {
                            *out = math::exp_weight(x - most - log_sum) * scale;
                        }
                    });
                    if let Some(hit) = hit.filter(|&hit| hit < x.len()) {
                        out[hit] = (x[hit] - most - log_sum).exp_m1() * scale;
                    }
                };
                // SAFETY: threads write disjoint rows, and `operand` has copied what overlaps.
                unsafe { out.write(out_block.first(x.len()), differentiate) };
            }
        }
        Ok(())
    })
}

pub(super) fn adamw(
    cpu: &Cpu,
    step: &AdamW,
    grad: &Array,
    grad_scale: &Array,
    count: &Array,
    state: [&Array; 3],
) -> Result<()> {
    let count: f64 = Line::of(count).get(0);
    let corrections = step.betas.map(|beta| 1.0 - beta.powf(count));
    let factors = AdamWFactors {
        grad_scale: Line::of(grad_scale).get(0),
        keep: step.betas.map(|beta| beta as f32),
        blend: step.betas.map(|beta| (1.0 - beta) as f32),
        shrink: (1.0 - step.lr * step.weight_decay) as f32,
        rate: (step.lr / corrections[0]) as f32,
        root_scale: corrections[1].sqrt().recip() as f32,
        eps: step.eps as f32,
    };
    if factors.grad_scale.is_nan() {
        return Ok(());
    }
    cpu.threads.split(grad.len(), 2, |range| {
        let part = |array| Line::of(array).part(range.clone());
        let grad = part(grad).as_slice().expect("AdamW takes `f32`");
        // SAFETY: the three arrays are distinct, and threads update disjoint ranges of them.
        let state = state.map(|array| unsafe { part(array).as_mut_slice() });
        let [parameter, first, second] = state.map(|state| state.expect("AdamW takes `f32`"));
        vectorized!(factors.update(grad, parameter, first, second));
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct AdamWFactors {
    grad_scale: f32,
    keep: [f32; 2],
    blend: [f32; 2],
    shrink: f32,
    rate: f32,
    root_scale: f32,
    eps: f32,
}

impl AdamWFactors {
    #[inline(always)]
    fn update(self, grad: &[f32], parameter: &mut [f32], first: &mut [f32], second: &mut [f32]) {
        for (((parameter, first), second), grad) in
            parameter.iter_mut().zip(first).zip(second).zip(grad)
        {
            let grad = grad * self.grad_scale;
            *first = first.mul_add(self.keep[0], self.blend[0] * grad);
            *second = second.mul_add(self.keep[1], self.blend[1] * grad * grad);
            let direction = *first / second.sqrt().mul_add(self.root_scale, self.eps);
            *parameter = direction.mul_add(-self.rate, *parameter * self.shrink);
        }
    }
}

fn equal_parts<const N: usize>(values: &mut [f32]) -> [&mut [f32]; N] {
    let mut parts = values.chunks_exact_mut(values.len() / N);
    std::array::from_fn(|_| parts.next().expect("there are `N` parts"))
}
