//! AdamW, for many parameters in one launch.

use super::table::{self, Job};
use super::{THREADS, pack};
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::{AdamW, Array, DType, Result, Update};

static ADAMW: Unit = unit!("table", "adamw");

pub(crate) fn adamw(gpu: &Gpu, updates: &[Update]) -> Result<()> {
    // SAFETY: in each job, all but the scale and the count are so many contiguous floats.
    unsafe { table::launch(gpu, &kernel(), &Vec::from_iter(updates.iter().map(job))) }
}

pub(super) fn kernel() -> Kernel {
    Kernel::new(&ADAMW, "adamw".into())
}

/// `Update` in `adamw.cu`.
fn job(Update { step, gradient, scale, count, state }: &Update) -> Job<12> {
    let AdamW { lr, betas: [beta1, beta2], eps, weight_decay } = *step;
    let decay = 1. - lr * weight_decay;
    let factors =
        [beta1, 1. - beta1, beta1.ln(), beta2, 1. - beta2, beta2.ln(), decay, lr, eps, 0.];
    let mut words = [gradient.len(); 12];
    words[..5].copy_from_slice(&bytemuck::cast::<_, [usize; 5]>(factors.map(|it| it as f32)));
    words[6..9].copy_from_slice(&[gradient, scale, count].map(Array::address));
    words[9..].copy_from_slice(&state.each_ref().map(Array::address));
    (gradient.len().div_ceil(THREADS * pack(DType::F32)), words)
}
