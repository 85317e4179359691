//! Matrix products: cuBLASLt's for floats, and our own for the rest.
//!
//! cuBLASLt reads a row-major matrix as its transpose, so it is asked for `out' = b' a'`.

use super::map::copy;
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::blas::{Addend, Gemm, Operand};
use crate::cuda::nvidia::driver::Grid;
use crate::{Array, DType, Result};

static MATMUL: Unit = unit!("tile", "matmul");

/// Rows of 16-bit floats then start on cache lines.
pub(crate) const ROW_ALIGNMENT: usize = 64;
/// Some of cuBLASLt's kernels put the batch in a dimension of the grid that holds no more.
const MOST_BATCH: usize = 65535;
/// From this size on, the ragged end of a dimension is worth a product of its own.
const LEAST_CUT: usize = 4096;

pub(crate) fn matmul(
    gpu: &Gpu,
    a: &Array,
    b: &Array,
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    if !out.dtype.is_float() {
        return without_blas(gpu, a, b, addend, out);
    }
    if let Some((dim, at)) = cut(a, b, out) {
        return in_two_parts(gpu, dim, at, [a, b], addend, out);
    }
    let dense = |x: &Array| if operand(x).is_some() { Ok(x.clone()) } else { x.copied(x.dtype) };
    let (a, b) = (dense(a)?, dense(b)?);
    let addend = match addend {
        None => None,
        Some(bias) if is_bias(bias) && with_blas(gpu, &a, &b, Addend::Bias, bias, out)? => {
            return Ok(());
        }
        Some(matrix) if operand(matrix).is_some_and(|c| !c.transposed) => Some(matrix),
        Some(other) => copy(gpu, other, out).map(|()| Some(out))?,
    };
    let kind = if addend.is_some() { Addend::Matrix } else { Addend::None };
    if with_blas(gpu, &a, &b, kind, addend.unwrap_or(out), out)? {
        return Ok(());
    }
    without_blas(gpu, &a.cast(out.dtype)?, &b.cast(out.dtype)?, addend, out)
}

pub(super) fn kernel(dtype: DType) -> Kernel {
    Kernel::new(&MATMUL, format!("matmul<{dtype}>"))
}

/// A dimension of a product.
#[derive(Clone, Copy, PartialEq)]
enum Dim {
    Batch,
    Rows,
    Columns,
    Summed,
}

/// Says where to cut a product that cuBLASLt would refuse, or run slowly.
///
/// NVIDIA promises its fastest kernels only if each operand's dense dimension is a multiple of 16
/// bytes long, which a vocabulary of 50257 is not, even in padded rows.
fn cut(a: &Array, b: &Array, out: &Array) -> Option<(Dim, usize)> {
    if out.shape[0] > MOST_BATCH {
        return Some((Dim::Batch, out.shape[0] / 2));
    }
    let (of_a, of_b) = (operand(a)?, operand(b)?);
    if a.dtype.size() != 2 || of_a.alignment.min(of_b.alignment) < 16 {
        return None;
    }
    let dense = [
        (Dim::Columns, out.shape[2], true),
        (Dim::Rows, out.shape[1], of_a.transposed),
        (Dim::Summed, a.shape[2], !of_a.transposed || of_b.transposed),
    ];
    (dense.into_iter())
        .find(|&(_, size, is_dense)| is_dense && size >= LEAST_CUT && !size.is_multiple_of(8))
        .map(|(dim, size, _)| (dim, size / 8 * 8))
}

fn in_two_parts(
    gpu: &Gpu,
    dim: Dim,
    at: usize,
    [a, b]: [&Array; 2],
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    // The end goes first, so that the sum that is rounded twice is the short one.
    for is_end in [true, false] {
        let part = |x: &Array, dims: [Dim; 2]| {
            let Some(index) = [Dim::Batch, dims[0], dims[1]].iter().position(|&own| own == dim)
            else {
                return Ok(x.clone());
            };
            x.narrow(index, if is_end { at..x.shape[index] } else { 0..at })
        };
        let (a, b) = (part(a, [Dim::Rows, Dim::Summed])?, part(b, [Dim::Summed, Dim::Columns])?);
        let of_result = |x| part(x, [Dim::Rows, Dim::Columns]);
        let addend = if dim == Dim::Summed && !is_end { Some(out) } else { addend };
        matmul(gpu, &a, &b, addend.map(of_result).transpose()?.as_ref(), &of_result(out)?)?;
    }
    Ok(())
}

/// Returns whether cuBLASLt took the product.
fn with_blas(
    gpu: &Gpu,
    a: &Array,
    b: &Array,
    addend: Addend,
    added: &Array,
    out: &Array,
) -> Result<bool> {
    let c = if addend == Addend::Matrix { added } else { out };
    let [Some(first), Some(second), Some(c), Some(d)] = [b, a, c, out].map(operand) else {
        return Ok(false);
    };
    let [batch, n, m] = [0, 1, 2].map(|dim| out.shape[dim]);
    let operands = [first, second, c, d];
    // An outer product gains nothing from TF32, and may be of positions and rotary frequencies.
    let k = a.shape[2];
    let tf32 = a.dtype == DType::F32 && gpu.allows_tf32() && k > 1;
    let gemm = Gemm { dtype: out.dtype, factors: a.dtype, tf32, batch, m, n, k, operands, addend };
    // SAFETY: each operand describes its array, and `is_bias` has vouched for any bias.
    unsafe { gpu.gemm(&gemm, [b, a, added, out].map(Array::address)) }
}

fn without_blas(
    gpu: &Gpu,
    a: &Array,
    b: &Array,
    addend: Option<&Array>,
    out: &Array,
) -> Result<()> {
    // `Batch` in `matmul.cu`.
    let batch = |x: &Array| {
        let stride = |dim: usize| x.strides[dim] as usize;
        [x.address(), x.shape[1], x.shape[2], stride(1), stride(2), stride(0)]
    };
    let ([a, b, y], addend) = ([a, b, out].map(batch), addend.map(batch).unwrap_or_default());
    let grid = Grid::of_tiles(out.shape[0], out.shape[1], out.shape[2]);
    // SAFETY: each array comes with its sizes and strides.
    unsafe { gpu.launch(&kernel(out.dtype), grid, parameters![a, b, addend, y]) }
}

/// Describes the transpose of `[batch, rows, columns]`, if its strides are those of a matrix.
fn operand(array: &Array) -> Option<Operand> {
    let (shape, stride) = (&array.shape, |dim: usize| array.strides[dim] as usize);
    let (transposed, leading) =
        [(false, 2, 1), (true, 1, 2)].into_iter().find_map(|(transposed, dense, other)| {
            let leading = if shape[other] == 1 { shape[dense] } else { stride(other) };
            let fits = (shape[dense] == 1 || stride(dense) == 1) && leading >= shape[dense];
            fits.then_some((transposed, leading))
        })?;
    let batch_stride = if shape[0] == 1 { 0 } else { stride(0) };
    let offsets = array.address() | ((leading | batch_stride) * array.dtype.size());
    let alignment = 1 << offsets.trailing_zeros().min(8);
    Some(Operand { transposed, leading, batch_stride, alignment })
}

/// Whether every row is the same dense, aligned vector.
fn is_bias(addend: &Array) -> bool {
    let repeats = |dim: usize| addend.shape[dim] == 1 || addend.strides[dim] == 0;
    let broadcast = addend.len() > addend.shape[2] && repeats(0) && repeats(1);
    broadcast && addend.strides[2] == 1 && addend.address().is_multiple_of(16)
}
