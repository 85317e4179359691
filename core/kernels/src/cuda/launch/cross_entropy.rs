//! Cross-entropy and its gradient.

use super::pack;
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::driver::Grid;
use crate::{Array, DType, Result, Window};

static CROSS_ENTROPY: Unit = unit!("cross_entropy");

pub(crate) fn losses(
    gpu: &Gpu,
    classes: Window,
    ignored: i64,
    logits: &Array,
    per_row: [&Array; 2],
    out: &Array,
) -> Result<()> {
    let [row_stride, stride] = [0, 1].map(|dim| logits.strides[dim] as usize);
    let shape = [logits.shape[0], logits.shape[1], row_stride, classes.start];
    let [record, tag] = gpu.faults(classes.tag);
    let valid = [classes.total, ignored as usize, record, tag];
    let [x, labels, normalizers, y] = [logits, per_row[0], per_row[1], out].map(Array::address);
    let (kernel, grid) = (kernel("cross_entropies", logits.dtype), Grid::of_threads(out.len()));
    // SAFETY: the logits have this shape and these strides, and the others its number of rows.
    unsafe {
        gpu.launch(&kernel, grid, parameters![shape, stride, valid, x, labels, normalizers, y])
    }
}

pub(crate) fn gradient(
    gpu: &Gpu,
    first_class: usize,
    logits: &Array,
    per_row: [&Array; 3],
    out: &Array,
) -> Result<()> {
    let (rows, classes) = (logits.shape[0], logits.shape[1]);
    let shape = [rows, classes, logits.strides[0] as usize, first_class];
    let grid = Grid::of_threads(rows * classes.div_ceil(pack(out.dtype)));
    let kernel = kernel("cross_entropy_grad", out.dtype);
    let ([labels, normalizers, scales], [x, y]) =
        (per_row.map(Array::address), [logits, out].map(Array::address));
    // SAFETY: the logits and the result have this shape, and the others its number of rows.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, labels, normalizers, scales, y]) }
}

pub(super) fn kernel(name: &str, dtype: DType) -> Kernel {
    Kernel::new(&CROSS_ENTROPY, format!("{name}<{dtype}>"))
}
