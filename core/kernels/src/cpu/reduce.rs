//! Reductions, running sums, top-k and sorting. Long sums gather their blocks in `f64`.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Mutex;

use super::number::{Float, Number};
use super::simd::{self, vectorized};
use super::threads::{pieces, share};
use super::view::{BLOCK, Block, Line, Matrix};
use super::{Cpu, lock};
use crate::{Array, DType, Reduction, Result, Scalar};

/// Lines shorter than this are not worth a call each.
const SHORT: usize = 16;

pub(super) fn reduce<T: Number>(cpu: &Cpu, op: Reduction, x: &Array, out: &Array) -> Result<()> {
    // Each column of a matrix folds into one result.
    let x = if x.shape[2] == 1 { &x.permute(&[2, 1, 0])? } else { x };
    let (n, inner) = (x.shape[1], x.shape[2]);
    let results = Line::of(out);
    if out.len() == 1 {
        let column = Matrix::of(x, &[0]).transposed().row(0);
        let total = fold_long_line::<T>(cpu, op, column)?;
        // SAFETY: `out` is this call's alone.
        unsafe { results.store(&[total]) };
        return Ok(());
    }
    let by_lines =
        op == Reduction::LogSumExp || n >= SHORT && (x.strides[1] < x.strides[2] || inner < 4);
    cpu.threads.split(out.len(), n, |range| {
        let (mut block, mut totals) = (Block::<T>::new(), Block::<T::Wide>::new());
        for (outer, columns) in column_blocks(range, inner) {
            let x = Matrix::of(x, &[outer]).columns(columns.clone());
            let totals = totals.first(columns.len());
            if by_lines {
                for (column, total) in totals.iter_mut().enumerate() {
                    *total = fold_line(op, x.transposed().row(column), &mut block);
                }
            } else {
                totals.fill(identity(op));
                for row in 0..n {
                    fold_into(op, x.row(row).read(block.first(totals.len())), totals);
                }
            }
            let start = outer * inner + columns.start;
            // SAFETY: threads write disjoint ranges of `out`.
            unsafe { results.part(start..start + totals.len()).store(totals) };
        }
        Ok(())
    })
}

pub(super) fn sum_of_squares_of_all(cpu: &Cpu, arrays: &[Array], out: &Array) -> Result<()> {
    let each = |array| fold_long_line::<f32>(cpu, Reduction::WideSumOfSquares, Line::of(array));
    let total = arrays.iter().map(each).sum::<Result<f64>>()?;
    // SAFETY: `out` is this call's alone.
    unsafe { Line::of(out).store(&[total]) };
    Ok(())
}

pub(super) fn normalizers(cpu: &Cpu, x: &Array, out: &Array) -> Result<()> {
    cpu.threads.split(x.shape[0], x.shape[1], |rows| {
        for row in rows {
            let [most, log_sum] = split_log_sum_exp(Matrix::of(x, &[]).row(row));
            let pair = [most, if most == f64::INFINITY { f64::NAN } else { log_sum }];
            // SAFETY: threads write disjoint rows of `out`.
            unsafe { Matrix::of(out, &[]).row(row).store(&pair) };
        }
        Ok(())
    })
}

pub(super) fn cumsum<T: Number>(cpu: &Cpu, x: &Array, out: &Array) -> Result<()> {
    let (outer, n, inner) = (x.shape[0], x.shape[1], x.shape[2]);
    cpu.threads.split(outer * inner, n, |range| {
        let (mut block, mut totals) = (Block::<T>::new(), Block::<T>::new());
        for (outer, columns) in column_blocks(range, inner) {
            let [x, out] = [x, out].map(|x| Matrix::of(x, &[outer]).columns(columns.clone()));
            let totals = totals.first(columns.len());
            totals.fill(T::ZERO);
            if let [total] = totals {
                let [x, out] = [x, out].map(|matrix| matrix.transposed().row(0));
                for piece in pieces(0..n, BLOCK) {
                    let values = block.first(piece.len());
                    x.part(piece.clone()).load(values);
                    for value in values.iter_mut() {
                        *total = total.plus(*value);
                        *value = *total;
                    }
                    // SAFETY: threads write disjoint columns of `out`.
                    unsafe { out.part(piece).store(values) };
                }
                continue;
            }
            for row in 0..n {
                let values = x.row(row).read(block.first(totals.len()));
                totals.iter_mut().zip(values).for_each(|(total, &x)| *total = total.plus(x));
                // SAFETY: threads write disjoint columns of `out`.
                unsafe { out.row(row).store(totals) };
            }
        }
        Ok(())
    })
}

/// Up to so many, a pass for each is faster than a partition, as in the router of a mixture.
const FEW_LARGEST: usize = 4;

pub(super) fn top_k<T: Number>(cpu: &Cpu, x: &Array, out: &Array) -> Result<()> {
    let (n, k) = (x.shape[1], out.shape[1]);
    cpu.threads.split(x.shape[0], 16 * n, |rows| {
        let mut buffer = cpu.allocator.scratch::<T>(n)?;
        let mut order = cpu.allocator.scratch::<i64>(n)?;
        for row in rows {
            let values = Matrix::of(x, &[]).row(row).read(&mut buffer);
            let rank = |i: &i64, j: &i64| {
                descending(values[*i as usize], values[*j as usize]).then(i.cmp(j))
            };
            order.iter_mut().zip(0..).for_each(|(slot, position)| *slot = position);
            if k <= FEW_LARGEST {
                for place in 0..k {
                    let best = (place..n).min_by(|&i, &j| rank(&order[i], &order[j]));
                    order.swap(place, best.expect("there are at least `k` values"));
                }
            } else {
                order.select_nth_unstable_by(k - 1, rank);
                order[..k].sort_unstable_by(rank);
            }
            // SAFETY: threads write disjoint rows of `out`.
            unsafe { Matrix::of(out, &[]).row(row).store(&order[..k]) };
        }
        Ok(())
    })
}

fn descending<T: Number>(x: T, y: T) -> Ordering {
    y.partial_cmp(&x).unwrap_or_else(|| y.is_nan().cmp(&x.is_nan()))
}

/// Each thread sorts whole rows, as pairs of a key and a position. No two pairs are equal, so a
/// sort that is not stable gives the stable order.
pub(super) fn argsort<T: Number>(
    cpu: &Cpu,
    descending: bool,
    x: &Array,
    out: &Array,
) -> Result<()> {
    let n = x.shape[1];
    cpu.threads.split(x.shape[0], 16 * n, |rows| {
        let mut buffer = cpu.allocator.scratch::<T>(n)?;
        let mut pairs = cpu.allocator.scratch::<i128>(n)?;
        let mut order = cpu.allocator.scratch::<i64>(n)?;
        for row in rows {
            let values = Matrix::of(x, &[]).row(row).read(&mut buffer);
            for ((pair, &value), position) in pairs.iter_mut().zip(values).zip(0..) {
                let key = if descending { !sort_key(value) } else { sort_key(value) };
                *pair = i128::from(key) << 64 | position;
            }
            pairs.sort_unstable();
            order.iter_mut().zip(pairs.iter()).for_each(|(slot, &pair)| *slot = pair as i64);
            // SAFETY: threads write disjoint rows of `out`.
            unsafe { Matrix::of(out, &[]).row(row).store(&order[..]) };
        }
        Ok(())
    })
}

/// An integer that orders as the number does, with both zeros equal and NaN above all.
fn sort_key(x: impl Number) -> i64 {
    match x.to_scalar() {
        Scalar::Int(x) => x,
        Scalar::Float(x) if x.is_nan() => i64::MAX,
        Scalar::Float(x) if x < 0.0 => -(x.abs().to_bits() as i64),
        Scalar::Float(x) => x.abs().to_bits() as i64,
    }
}

/// Cuts a range of the row-major positions in `[outer, inner]` into blocks within one row.
pub(super) fn column_blocks(
    range: Range<usize>,
    inner: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / inner..range.end.div_ceil(inner)).flat_map(move |outer| {
        let base = outer * inner;
        let columns = range.start.saturating_sub(base)..inner.min(range.end - base);
        pieces(columns, BLOCK).map(move |columns| (outer, columns))
    })
}

fn fold_long_line<T: Number>(cpu: &Cpu, op: Reduction, line: Line) -> Result<T::Wide> {
    let parts = cpu.threads.parts(line.len(), 1);
    if parts == 1 {
        return Ok(fold_line::<T>(op, line, &mut Block::new()));
    }
    let totals = Mutex::new(vec![identity(op); parts]);
    cpu.threads.run(parts, &|part| {
        let line = line.part(share(line.len(), parts, part));
        let total = fold_line::<T>(op, line, &mut Block::new());
        lock(&totals)[part] = total;
        Ok(())
    })?;
    Ok(lock(&totals).iter().fold(identity(op), |total, &part| merge(op, total, part)))
}

fn fold_line<T: Number>(op: Reduction, line: Line, block: &mut Block<T>) -> T::Wide {
    match op {
        Reduction::LogSumExp => Number::of(split_log_sum_exp(line).iter().sum::<f64>()),
        _ => pieces(0..line.len(), BLOCK).fold(identity(op), |total, piece| {
            let x = line.part(piece.clone()).read(block.first(piece.len()));
            let part = match op {
                Reduction::Max => Number::of(vectorized!(simd::maximum(x))),
                Reduction::Min => Number::of(vectorized!(simd::minimum(x))),
                Reduction::Sum => Number::of(vectorized!(simd::sum(x))),
                _ => sum_of_squares(x),
            };
            merge(op, total, part)
        }),
    }
}

/// Only a block that overflows is worth the wider arithmetic.
fn sum_of_squares<T: Number>(x: &[T]) -> T::Wide {
    let narrow = vectorized!(simd::dot(x, x));
    if narrow != T::HIGHEST {
        return Number::of(narrow);
    }
    x.iter().map(|&x| T::Wide::of(x)).fold(T::Wide::ZERO, |total, x| total.plus(x.times(x)))
}

/// The largest element, and the log-sum-exp of the elements less that.
fn split_log_sum_exp(line: Line) -> [f64; 2] {
    let (most, total) =
        if line.dtype() == DType::F64 { sum_exp::<f64>(line) } else { sum_exp::<f32>(line) };
    [most, total.ln()]
}

/// In one pass over memory: the sum so far is rescaled whenever a larger element turns up.
fn sum_exp<T: Float>(line: Line) -> (f64, f64) {
    let (mut block, mut weights) = (Block::<T>::new(), Block::<T>::new());
    let (mut most, mut total) = (T::LOWEST, 0.0);
    for piece in pieces(0..line.len(), BLOCK) {
        let weights = weights.first(piece.len());
        let x = line.part(piece).read(block.first(weights.len()));
        let largest = vectorized!(simd::largest_number(x));
        if largest > most {
            total *= (f64::of(most) - f64::of(largest)).exp();
            most = largest;
        }
        if most.abs() == T::HIGHEST {
            total += if x.iter().any(|x| x.is_nan()) { f64::NAN } else { 1.0 };
            continue;
        }
        total += f64::of(vectorized!({
            for part in simd::fetching_next(x) {
                for (weight, &x) in weights[part.clone()].iter_mut().zip(&x[part]) {
                    *weight = (x - most).exp_weight();
                }
            }
            simd::sum(weights)
        }));
    }
    (f64::of(most), total)
}

/// Folds one more row into the totals of its columns.
fn fold_into<T: Number>(op: Reduction, x: &[T], totals: &mut [T::Wide]) {
    let pairs = totals.iter_mut().zip(x.iter().map(|&x| T::Wide::of(x)));
    match op {
        Reduction::Max => vectorized!(pairs.for_each(|(total, x)| *total = total.larger(x))),
        Reduction::Min => vectorized!(pairs.for_each(|(total, x)| *total = total.smaller(x))),
        Reduction::SumOfSquares | Reduction::WideSumOfSquares => {
            vectorized!(pairs.for_each(|(total, x)| *total = total.plus(x.times(x))));
        }
        _ => vectorized!(pairs.for_each(|(total, x)| *total = total.plus(x))),
    }
}

fn identity<T: Number>(op: Reduction) -> T {
    match op {
        Reduction::Sum | Reduction::SumOfSquares | Reduction::WideSumOfSquares => T::ZERO,
        Reduction::Max | Reduction::LogSumExp => T::LOWEST,
        Reduction::Min => T::HIGHEST,
    }
}

/// Combines the results for two sets of elements.
fn merge<T: Number>(op: Reduction, x: T, y: T) -> T {
    match op {
        Reduction::Sum | Reduction::SumOfSquares | Reduction::WideSumOfSquares => x.plus(y),
        Reduction::Max => x.larger(y),
        Reduction::Min => x.smaller(y),
        Reduction::LogSumExp => {
            let (high, low) = (f64::of(x.larger(y)), f64::of(x.smaller(y)));
            T::of(if high.is_infinite() { high } else { high + (low - high).exp().ln_1p() })
        }
    }
}
