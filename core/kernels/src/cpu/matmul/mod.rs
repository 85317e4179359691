//! Matrix products. Threads take whole products, or strips of the result.

mod grouped;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub(super) use self::grouped::matmuls;
use super::Cpu;
use super::copy::copy;
use super::isa::{self, Level};
use super::number::Number;
use super::threads::pieces;
use super::view::{BLOCK, Block, Matrix};
use crate::{Array, DType, Result};

/// Strips are multiples of this, so that they hold whole register tiles.
const STRIP: usize = 48;
/// A vector unit does about this many multiply-adds in the time of a cheap element operation.
pub(super) const SPEEDUP: usize = 8;

pub(super) fn matmul(
    cpu: &Cpu,
    a: &Array,
    b: &Array,
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    if needs_widening(out.dtype) {
        let addend = addend.map(|addend| addend.cast(DType::F32)).transpose()?;
        return copy(cpu, &widen(a)?.matmul(&widen(b)?, addend)?, out);
    }
    if needs_widening(a.dtype) {
        return matmul(cpu, &widen(a)?, &widen(b)?, addend, out);
    }
    let addend = match addend {
        Some(addend) if addend.strides[2] != 1 && addend.address() != out.address() => {
            copy(cpu, addend, out)?;
            Some(out)
        }
        other => other,
    };
    let (batch, m, n, k) = (out.shape[0], out.shape[1], out.shape[2], a.shape[2]);
    let strips = m.max(n).div_ceil(STRIP);
    let work = (STRIP * m.min(n)).saturating_mul(k) / SPEEDUP;
    cpu.threads.split(batch * strips, work, |range| {
        for index in range.start / strips..range.end.div_ceil(strips) {
            let edge = |strip: usize| (strip.saturating_sub(index * strips) * STRIP).min(m.max(n));
            // SAFETY: threads write disjoint strips of `out`.
            unsafe {
                strip(cpu, [a, b], addend, out, index, edge(range.start)..edge(range.end), &[])?
            };
        }
        Ok(())
    })
}

/// Computes some rows of one result of a batch, or some columns if it has more of those.
///
/// # Safety
/// Nothing else reads or writes that part of `out` meanwhile.
unsafe fn strip(
    cpu: &Cpu,
    [a, b]: [&Array; 2],
    addend: Option<&Array>,
    out: &Array,
    index: usize,
    part: Range<usize>,
    later: &[Matrix],
) -> Result<()> {
    let (m, n) = (out.shape[1], out.shape[2]);
    let (rows, columns) = if m >= n { (part, 0..n) } else { (0..m, part) };
    let a = Matrix::of(a, &[index]).rows(rows.clone());
    let b = Matrix::of(b, &[index]).columns(columns.clone());
    let strip = |x| Matrix::of(x, &[index]).rows(rows.clone()).columns(columns.clone());
    // SAFETY: as the caller promises.
    unsafe { product_in(cpu, a.dtype(), [a, b], addend.map(strip), strip(out), later) }
}

/// Whether no kernel takes this dtype.
fn needs_widening(dtype: DType) -> bool {
    dtype != dtype.widened() && (dtype != DType::BF16 || isa::level() < Level::Avx2)
}

/// Converts an operand to `f32` in the order that it has in memory.
fn widen(x: &Array) -> Result<Array> {
    let order = if x.strides[1] < x.strides[2] { [0, 2, 1] } else { [0, 1, 2] };
    x.permute(&order)?.cast(DType::F32)?.permute(&order)
}

/// Sets `out` to `addend + a b`. None [`needs_widening`], and all have one dtype, but that `bf16` may
/// give `f32`. `addend` is `out` itself, or has adjacent columns.
///
/// # Safety
/// Nothing else reads or writes `out` meanwhile, and no other matrix has some of its elements.
pub(super) unsafe fn product(
    cpu: &Cpu,
    operands: [Matrix; 2],
    addend: Option<Matrix>,
    out: Matrix,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { product_in(cpu, operands[0].dtype(), operands, addend, out, &[]) }
}

/// [`product`], which rounds `f32` operands to the dtype `factors` if that is faster. Meanwhile it
/// fetches what it can of the operands that `later` products will read.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) unsafe fn product_in(
    cpu: &Cpu,
    factors: DType,
    [a, b]: [Matrix; 2],
    addend: Option<Matrix>,
    out: Matrix,
    later: &[Matrix],
) -> Result<()> {
    let ([m, n], accumulate) = (out.shape(), addend.is_some());
    assert!(a.shape()[0] == m && b.shape() == [a.shape()[1], n]);
    assert!(a.dtype() == b.dtype() && [a.dtype(), a.dtype().widened()].contains(&out.dtype()));
    assert!(
        addend.is_none_or(|addend| addend.dtype() == out.dtype()) && !needs_widening(a.dtype())
    );
    let addend_apart = addend.filter(|addend| addend.address() != out.address());
    assert!(addend_apart.is_none_or(|addend| addend.shape() == [m, n] && addend.strides()[1] == 1));
    // SAFETY: the shapes and dtypes agree, and the caller has `out` alone.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = x86::kernel(factors, a, out) {
            return kernel(&cpu.allocator, [a, b], addend, out, later);
        }
        if let Some(addend) = addend_apart {
            (0..m).for_each(|row| out.row(row).copy_from(addend.row(row)));
        }
        match out.dtype() {
            DType::F32 => float_product::<f32>(a, b, out, accumulate),
            DType::F64 => float_product::<f64>(a, b, out, accumulate),
            _ => integer_product(a, b, out, accumulate),
        }
    }
    Ok(())
}

unsafe fn float_product<T: Number>(a: Matrix, b: Matrix, out: Matrix, accumulate: bool) {
    let ([m, n], k) = (out.shape(), a.shape()[1]);
    let [a_strides, b_strides, out_strides] = [a, b, out].map(Matrix::strides);
    // SAFETY: as for `product`.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            out.address() as *mut T,
            out_strides[1],
            out_strides[0],
            accumulate,
            a.address() as *const T,
            a_strides[1],
            a_strides[0],
            b.address() as *const T,
            b_strides[1],
            b_strides[0],
            T::ONE,
            T::ONE,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

unsafe fn integer_product(a: Matrix, b: Matrix, out: Matrix, accumulate: bool) {
    let ([m, n], k) = (out.shape(), a.shape()[1]);
    let (mut sums, mut terms) = (Block::<i64>::new(), Block::<i64>::new());
    for columns in pieces(0..n, BLOCK) {
        let (b, out) = (b.columns(columns.clone()), out.columns(columns.clone()));
        let sums = sums.first(columns.len());
        for row in 0..m {
            if accumulate {
                out.row(row).load(sums)
            } else {
                sums.fill(0)
            }
            for depth in 0..k {
                let factor: i64 = a.row(row).get(depth);
                let terms = b.row(depth).read(terms.first(sums.len()));
                sums.iter_mut().zip(terms).for_each(|(sum, x)| *sum = sum.plus(x.times(factor)));
            }
            // SAFETY: as for `product`.
            unsafe { out.row(row).store(sums) };
        }
    }
}
