//! Matrix products. Threads take whole products, or strips of the result.

use super::Cpu;
use super::copy::copy;
use super::number::Number;
use super::threads::pieces;
use super::view::{BLOCK, Block, Matrix};
use crate::{Array, DType, Result};

/// Strips are multiples of this, so that they hold whole register tiles.
const STRIP: usize = 48;
/// A vector unit does about this many multiply-adds in the time of a cheap element operation.
const SPEEDUP: usize = 8;

pub(super) fn matmul(
    cpu: &Cpu,
    a: &Array,
    b: &Array,
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    if out.dtype != out.dtype.widened() {
        let addend = addend.map(|addend| addend.cast(DType::F32)).transpose()?;
        return copy(cpu, &a.cast(DType::F32)?.matmul(&b.cast(DType::F32)?, addend)?, out);
    }
    if let Some(addend) = addend.filter(|addend| addend.address() != out.address()) {
        copy(cpu, addend, out)?;
    }
    let (batch, m, n, k) = (out.shape[0], out.shape[1], out.shape[2], a.shape[2]);
    let strips = m.max(n).div_ceil(STRIP);
    let work = (STRIP * m.min(n)).saturating_mul(k) / SPEEDUP;
    cpu.threads.split(batch * strips, work, |range| {
        for index in range.start / strips..range.end.div_ceil(strips) {
            let edge = |strip: usize| (strip.saturating_sub(index * strips) * STRIP).min(m.max(n));
            let part = edge(range.start)..edge(range.end);
            let (rows, columns) = if m >= n { (part, 0..n) } else { (0..m, part) };
            let a = Matrix::of(a, &[index]).rows(rows.clone());
            let b = Matrix::of(b, &[index]).columns(columns.clone());
            let out = Matrix::of(out, &[index]).rows(rows).columns(columns);
            // SAFETY: threads write disjoint strips of `out`.
            unsafe { product(a, b, out, addend.is_some()) };
        }
        Ok(())
    })
}

/// Sets `out` to `a b`, or adds that to it. All have one dtype, which is not a 16-bit float.
///
/// # Safety
/// Nothing else reads or writes `out` meanwhile, and the operands have none of its elements.
pub(super) unsafe fn product(a: Matrix, b: Matrix, out: Matrix, accumulate: bool) {
    let [m, n] = out.shape();
    assert!(a.shape()[0] == m && b.shape() == [a.shape()[1], n]);
    assert!(a.dtype() == out.dtype() && b.dtype() == out.dtype());
    // SAFETY: the shapes and dtypes agree, and the caller has `out` alone.
    unsafe {
        match out.dtype() {
            DType::F32 => float_product::<f32>(a, b, out, accumulate),
            DType::F64 => float_product::<f64>(a, b, out, accumulate),
            _ => integer_product(a, b, out, accumulate),
        }
    }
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
