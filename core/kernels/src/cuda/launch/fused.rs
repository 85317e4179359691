//! The gradient of cross-entropy, and AdamW.

use super::pack;
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::driver::Grid;
use crate::{AdamW, Array, DType, Result};

static FUSED: Unit = unit!("fused");

pub(crate) fn cross_entropy_grad(
    gpu: &Gpu,
    first_class: usize,
    logits: &Array,
    per_row: [&Array; 3],
    out: &Array,
) -> Result<()> {
    let (rows, classes) = (logits.shape[0], logits.shape[1]);
    let shape = [rows, classes, logits.strides[0] as usize, first_class];
    let grid = Grid::of_threads(rows * classes.div_ceil(pack(out.dtype)));
    let kernel = cross_entropy_grad_kernel(out.dtype);
    let ([labels, normalizers, scales], [x, y]) =
        (per_row.map(Array::address), [logits, out].map(Array::address));
    // SAFETY: the logits and the result have this shape, and the others its number of rows.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, labels, normalizers, scales, y]) }
}

pub(crate) fn adamw(
    gpu: &Gpu,
    step: &AdamW,
    grad: &Array,
    grad_scale: &Array,
    count: &Array,
    state: [&Array; 3],
) -> Result<()> {
    let AdamW { lr, betas: [beta1, beta2], eps, weight_decay } = *step;
    let decay = 1. - lr * weight_decay;
    let factors = [beta1, 1. - beta1, beta1.ln(), beta2, 1. - beta2, beta2.ln(), decay, lr, eps]
        .map(|factor| factor as f32);
    let (len, [grads, scale, count]) = (grad.len(), [grad, grad_scale, count].map(Array::address));
    let [values, first, second] = state.map(Array::address);
    let (kernel, grid) = (adamw_kernel(), Grid::of_threads(len.div_ceil(pack(DType::F32))));
    // SAFETY: all but the scale and the count are `len` contiguous floats.
    unsafe {
        gpu.launch(
            &kernel,
            grid,
            parameters![factors, len, grads, scale, count, values, first, second],
        )
    }
}

pub(super) fn cross_entropy_grad_kernel(dtype: DType) -> Kernel {
    Kernel::new(&FUSED, format!("cross_entropy_grad<{dtype}>"))
}

pub(super) fn adamw_kernel() -> Kernel {
    Kernel::new(&FUSED, "adamw".into())
}
