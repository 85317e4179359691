//! AdamW.

use super::Cpu;
use super::simd::vectorized;
use super::view::Line;
use crate::{Result, Update};

pub(super) fn adamw(cpu: &Cpu, updates: &[Update]) -> Result<()> {
    updates.iter().try_for_each(|it| update(cpu, it))
}

fn update(cpu: &Cpu, Update { step, gradient: grad, scale, count, state }: &Update) -> Result<()> {
    let count: f64 = Line::of(count).get(0);
    let corrections = step.betas.map(|beta| 1.0 - beta.powf(count));
    let factors = Factors {
        grad_scale: Line::of(scale).get(0),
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
        let state = state.each_ref().map(|array| unsafe { part(array).as_mut_slice() });
        let [parameter, first, second] = state.map(|state| state.expect("AdamW takes `f32`"));
        vectorized!(factors.update(grad, parameter, first, second));
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Factors {
    grad_scale: f32,
    keep: [f32; 2],
    blend: [f32; 2],
    shrink: f32,
    rate: f32,
    root_scale: f32,
    eps: f32,
}

impl Factors {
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
