use super::{check, check_common, floats, norm_and_scale, paired, zeros_like};
use crate::{Result, Tensor, Tree};

/// Adam with decoupled weight decay, as in PyTorch. It updates each parameter in one pass.
#[derive(Debug, Clone)]
pub struct AdamW {
    /// The decay of the first and second moments. `[0.9, 0.999]` at first.
    pub betas: [f64; 2],
    /// Added to the root of the second moment. `1e-8` at first.
    pub eps: f64,
    /// Applies to every parameter. `0.01` at first.
    pub weight_decay: f64,
    /// Gradients whose global norm is above this are scaled down to it. `None` at first.
    pub clip: Option<f64>,
    steps: u64,
    moments: Vec<[Tensor; 2]>,
}

impl AdamW {
    /// An optimizer for the float leaves of `model`.
    pub fn new(model: &impl Tree) -> Result<AdamW> {
        let moments =
            floats(model).into_iter().map(|leaf| Ok([zeros_like(leaf)?, zeros_like(leaf)?]));
        let moments = moments.collect::<Result<_>>()?;
        Ok(AdamW {
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            clip: None,
            steps: 0,
            moments,
        })
    }

    /// Updates the model, and returns the global norm of the gradients before clipping.
    pub fn step<T: Tree>(&mut self, model: &mut T, gradients: T, lr: f64) -> Result<Tensor> {
        let AdamW { betas, eps, weight_decay, clip, .. } = *self;
        check_common(lr, weight_decay, clip)?;
        check("eps", eps, 0.0..f64::INFINITY)?;
        betas.iter().try_for_each(|&beta| check("a beta", beta, 0.0..1.0))?;
        let pairs = paired(model, &gradients, self.moments.iter().map(|[first, _]| first))?;
        let (norm, scale) = norm_and_scale(&gradients, clip)?;

        self.steps += 1;
        let step = oarlock_kernels::AdamW { lr, betas, eps, weight_decay, step: self.steps };
        for ((parameter, gradient), moments) in pairs.into_iter().zip(&mut self.moments) {
            parameter.adamw_update(step, moments, gradient, &scale)?;
        }
        Ok(norm)
    }
}
