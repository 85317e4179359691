//! Reading and adding at indices.

use super::Cpu;
use super::number::{Number, with_number};
use super::reduce::column_blocks;
use super::simd::vectorized;
use super::threads::pieces;
use super::view::{BLOCK, Block, Line, Matrix};
use super::walk::for_each_line;
use crate::{Array, Fault, Result, Window};

pub(super) fn gather(
    cpu: &Cpu,
    window: Window,
    source: &Array,
    indices: &Array,
    out: &Array,
) -> Result<()> {
    check(cpu, window, indices)?;
    let (n, m, inner) = (source.shape[1], out.shape[1], out.shape[2]);
    if inner == 1 && n > 0 {
        return with_number!(out.dtype, T => gather_within_lines::<T>(cpu, window, [source, indices], out));
    }
    cpu.threads.split(out.shape[0] * m, inner, |rows| {
        let zeros = [-0f32; BLOCK];
        for (outer, rows) in column_blocks(rows, m) {
            let [source, indices, out] = [source, indices, out].map(|x| Matrix::of(x, &[outer]));
            for j in rows {
                out.fetch_row(j + 2);
                for_each_run(indices.row(j), |index, start, len| {
                    let (columns, to) = (start..start + len, out.row(j).part(start..start + len));
                    // SAFETY: threads write disjoint rows of `out`.
                    unsafe {
                        match locate(window, n, index) {
                            Some(row) => to.copy_from(source.row(row).part(columns)),
                            None => to.store(&zeros[..len]),
                        }
                    }
                });
            }
        }
        Ok(())
    })
}

/// Along the last dimension, where each index picks one element, blocks of indices go together.
fn gather_within_lines<T: Number>(
    cpu: &Cpu,
    window: Window,
    [source, indices]: [&Array; 2],
    out: &Array,
) -> Result<()> {
    cpu.threads.split(out.len(), 4, |range| {
        let (mut places, mut picked) = (Block::<i64>::new(), Block::<T>::new());
        for (outer, part) in column_blocks(range, out.shape[1]) {
            let [source, indices, out] = [source, indices, out].map(|x| only_column(x, outer));
            let (picked, whole) = (picked.first(part.len()), source.as_slice::<T>());
            let places = indices.part(part.clone()).read(places.first(part.len()));
            for (picked, &index) in picked.iter_mut().zip(places) {
                *picked = match locate(window, source.len(), index) {
                    Some(at) => whole.map_or_else(|| source.get(at), |it| it[at]),
                    None => T::of(-0.0),
                };
            }
            // SAFETY: threads write disjoint ranges of `out`.
            unsafe { out.part(part).store(picked) };
        }
        Ok(())
    })
}

/// Each thread takes whole columns, so every element gets its terms in the order of the indices.
pub(super) fn scatter_add<T: Number>(
    cpu: &Cpu,
    window: Window,
    indices: &Array,
    values: &Array,
    out: &Array,
) -> Result<()> {
    check(cpu, window, indices)?;
    let (n, m, inner) = (out.shape[1], values.shape[1], out.shape[2]);
    cpu.threads.split(out.shape[0] * inner, m, |range| {
        let (mut terms, mut sums) = (Block::<T>::new(), Block::<T>::new());
        for (outer, columns) in column_blocks(range, inner) {
            if inner == 1
                // SAFETY: threads write disjoint columns of `out`, and this slab has only one.
                && let Some(sums) = unsafe { only_column(out, outer).as_mut_slice::<T>() }
            {
                add_within_line(window, [indices, values].map(|x| only_column(x, outer)), sums);
                continue;
            }
            let [indices, values, out] =
                [indices, values, out].map(|x| Matrix::of(x, &[outer]).columns(columns.clone()));
            for j in 0..m {
                for_each_run(indices.row(j), |index, start, len| {
                    let Some(row) = locate(window, n, index) else { return };
                    let target = out.row(row).part(start..start + len);
                    // SAFETY: threads write disjoint columns of `out`.
                    if let Some([sum]) = unsafe { target.as_mut_slice::<T>() } {
                        *sum = sum.plus(values.row(j).get(start));
                        return;
                    }
                    let terms = values.row(j).part(start..start + len).read(terms.first(len));
                    let sums = sums.first(len);
                    target.load(sums);
                    vectorized!(sums.iter_mut().zip(terms).for_each(|(s, &x)| *s = s.plus(x)));
                    // SAFETY: threads write disjoint columns of `out`.
                    unsafe { target.store(sums) };
                });
            }
        }
        Ok(())
    })
}

fn add_within_line<T: Number>(window: Window, [indices, values]: [Line; 2], sums: &mut [T]) {
    let (mut places, mut terms) = (Block::<i64>::new(), Block::<T>::new());
    for part in pieces(0..indices.len(), BLOCK) {
        let places = indices.part(part.clone()).read(places.first(part.len()));
        let terms = values.part(part).read(terms.first(places.len()));
        for (&index, &term) in places.iter().zip(terms) {
            if let Some(at) = locate(window, sums.len(), index) {
                sums[at] = sums[at].plus(term);
            }
        }
    }
}

pub(super) fn sum_rows<T: Number>(
    cpu: &Cpu,
    source: &Array,
    indices: &Array,
    out: &Array,
) -> Result<()> {
    let (n, count, width) = (source.shape[0], indices.shape[1], out.shape[1]);
    cpu.threads.split(out.shape[0], count * width, |rows| {
        let [source, indices, out] = [source, indices, out].map(|array| Matrix::of(array, &[]));
        let (mut terms, mut sums) = (Block::<T>::new(), Block::<T>::new());
        for row in rows {
            for columns in pieces(0..width, BLOCK) {
                let sums = sums.first(columns.len());
                sums.fill(T::of(-0.0));
                for term in 0..count {
                    let index = usize::try_from(indices.row(row).get::<i64>(term));
                    let Some(index) = index.ok().filter(|&index| index < n) else { continue };
                    let terms =
                        source.row(index).part(columns.clone()).read(terms.first(sums.len()));
                    vectorized!(sums.iter_mut().zip(terms).for_each(|(s, &x)| *s = s.plus(x)));
                }
                // SAFETY: threads write disjoint rows of `out`.
                unsafe { out.row(row).part(columns).store(sums) };
            }
        }
        Ok(())
    })
}

/// One slab of an array `[outer, n, 1]`.
fn only_column(x: &Array, outer: usize) -> Line<'_> {
    Matrix::of(x, &[outer]).transposed().row(0)
}

/// Calls `visit` with an index, and the start and length of a block of columns that share it.
fn for_each_run(indices: Line, mut visit: impl FnMut(i64, usize, usize)) {
    let len = if indices.stride() == 0 { BLOCK } else { 1 };
    for start in (0..indices.len()).step_by(len) {
        visit(indices.get(start), start, len.min(indices.len() - start));
    }
}

/// Where an index falls among the `len` held here.
fn locate(window: Window, len: usize, index: i64) -> Option<usize> {
    let index = usize::try_from(index).ok().filter(|&index| index < window.total)?;
    index.checked_sub(window.start).filter(|&local| local < len)
}

/// Records the first index out of range. One thread looks, so that it is always the same one.
fn check(cpu: &Cpu, window: Window, indices: &Array) -> Result<()> {
    let distinct =
        &indices.narrow(2, 0..if indices.strides[2] == 0 { 1 } else { indices.shape[2] })?;
    let outside = |index: &&i64| !usize::try_from(**index).is_ok_and(|index| index < window.total);
    let mut block = Block::<i64>::new();
    for_each_line([distinct], 0..distinct.len(), BLOCK, |[line]| {
        if let Some(&value) = line.read(block.first(line.len())).iter().find(outside) {
            cpu.record(Fault { tag: window.tag, value });
        }
    });
    Ok(())
}
