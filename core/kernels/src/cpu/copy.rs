//! Filling, copying, transposing and converting.

use super::Cpu;
use super::number::{Number, with_number};
use super::threads::pieces;
use super::view::{BLOCK, Block, Line, Matrix};
use super::walk::for_each_line;
use crate::{Array, Dims, Element, Result, Scalar, with_element};

/// A transposing copy reads this many rows side by side, so that it uses whole cache lines.
const TILE: usize = 32;

pub(super) fn fill(cpu: &Cpu, value: Scalar, out: &Array) -> Result<()> {
    let first = out.address();
    // SAFETY: `out` is not empty, has this type and is this call's alone.
    with_element!(out.dtype, E => unsafe { (first as *mut E).write(E::from_scalar(value)) });
    let rest = Line::of(out).part(1..out.len());
    cpu.threads.split(rest.len(), 1, |range| {
        // SAFETY: the source repeats the first element, and threads write disjoint parts after it.
        unsafe { rest.part(range.clone()).copy_from(Line::within(out, 0, range.len(), 0)) };
        Ok(())
    })
}

pub(super) fn iota(start: i64, out: &Array) {
    // SAFETY: `out` is this call's alone.
    let values = unsafe { Line::of(out).as_mut_slice::<i64>() }.expect("iota makes `i64`");
    values.iter_mut().zip(0..).for_each(|(value, step)| *value = start.wrapping_add(step));
}

pub(super) fn copy(cpu: &Cpu, source: &Array, out: &Array) -> Result<()> {
    if source.dtype != out.dtype {
        return with_number!(source.dtype, T => convert::<T>(cpu, source, out));
    }
    if let Some(order) = transposing_order(source) {
        return transpose(cpu, &source.permute(&order)?, &out.permute(&order)?);
    }
    cpu.threads.split(out.len(), 1, |range| {
        // SAFETY: threads write disjoint ranges of `out`.
        for_each_line([source, out], range, usize::MAX, |[from, to]| unsafe { to.copy_from(from) });
        Ok(())
    })
}

fn convert<T: Number>(cpu: &Cpu, source: &Array, out: &Array) -> Result<()> {
    cpu.threads.split(out.len(), 1, |range| {
        let mut block = Block::<T>::new();
        for_each_line([source, out], range, BLOCK, |[from, to]| {
            // SAFETY: threads write disjoint ranges of `out`.
            unsafe { to.store(from.read(block.first(from.len()))) };
        });
        Ok(())
    })
}

/// If the source's elements are adjacent along a dimension other than the last, an order that
/// makes it the last but one.
fn transposing_order(source: &Array) -> Option<Dims> {
    let last = source.ndim().checked_sub(1)?;
    let adjacent = (0..last).find(|&dim| source.strides[dim] == 1 && source.shape[dim] > 1)?;
    let worthwhile = source.strides[last] > 1 && source.shape[last] > TILE;
    worthwhile.then(|| (0..last).filter(|&dim| dim != adjacent).chain([adjacent, last]).collect())
}

fn transpose(cpu: &Cpu, source: &Array, out: &Array) -> Result<()> {
    let (leading, rows, columns) = match out.shape() {
        [leading @ .., rows, columns] => (leading, *rows, *columns),
        _ => unreachable!("a transpose has two dimensions"),
    };
    let strips = columns.div_ceil(TILE);
    let matrices: usize = leading.iter().product();
    cpu.threads.split(matrices * strips, rows * TILE, |range| {
        for item in range {
            let (index, start) = (unravel(item / strips, leading), item % strips * TILE);
            let strip = |array| Matrix::of(array, &index).columns(start..columns.min(start + TILE));
            // SAFETY: threads write disjoint strips of `out`.
            unsafe { copy_matrix(strip(source), strip(out)) };
        }
        Ok(())
    })
}

/// Copies between matrices of one shape, converting through `f32` if their dtypes differ.
///
/// # Safety
/// Nothing else reads or writes `to` meanwhile, and `from` has none of its elements.
pub(super) unsafe fn copy_matrix(from: Matrix, to: Matrix) {
    assert_eq!(from.shape(), to.shape());
    // SAFETY: the shapes agree, and the caller has `to` alone.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if super::x86::available() {
            use super::x86::{copy_short_rows, transpose};
            let copied = copy_short_rows(from, to).unwrap_or_else(|| transpose(from, to));
            let ([rows, columns], [m, n]) = (copied, to.shape());
            for (rows, columns) in [(0..rows, columns..n), (rows..m, 0..n)] {
                let [from, to] = [from, to].map(|x| x.rows(rows.clone()).columns(columns.clone()));
                copy_by_rows(from, to);
            }
            return;
        }
        copy_by_rows(from, to);
    }
}

unsafe fn copy_by_rows(from: Matrix, to: Matrix) {
    let [rows, columns] = to.shape();
    let width = if from.strides()[1] > 1 { TILE } else { BLOCK };
    let mut block = Block::<f32>::new();
    for strip in pieces(0..columns, width) {
        for row in 0..rows {
            let [source, target] = [from, to].map(|matrix| matrix.row(row).part(strip.clone()));
            // SAFETY: the caller has `to` alone.
            unsafe {
                if from.dtype() == to.dtype() {
                    target.copy_from(source);
                } else {
                    target.store(source.read(block.first(strip.len())));
                }
            }
        }
    }
}

/// The index of the element at this row-major position.
pub(super) fn unravel(mut position: usize, shape: &[usize]) -> Dims {
    let mut index = Dims::from(shape);
    for at in index.iter_mut().rev() {
        (*at, position) = (position % *at, position / *at);
    }
    index
}
