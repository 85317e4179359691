use oarlock_core::AdamWStep;

use super::{Slots, check, check_common, learning_rate, norm_and_scale, paired, slots};
use crate::{Operand, Result, Tensor, Tree};

/// Adam with decoupled weight decay, as in PyTorch. It updates each parameter in one pass.
///
/// As a [`Tree`], it has `steps`, and the moments `first.PATH` and `second.PATH` of each parameter.
#[derive(Debug, Clone, Tree)]
pub struct AdamW {
    /// The decay of the first and second moments. `[0.9, 0.999]` at first.
    #[tree(skip)]
    pub betas: [f64; 2],
    /// Added to the root of the second moment. `1e-8` at first.
    #[tree(skip)]
    pub eps: f64,
    /// Applies to every parameter. `0.01` at first.
    #[tree(skip)]
    pub weight_decay: f64,
    /// Gradients whose global norm is above this are scaled down to it. `None` at first.
    #[tree(skip)]
    pub clip: Option<f64>,
    steps: Tensor,
    first: Slots,
    second: Slots,
}

impl AdamW {
    /// An optimizer for the float leaves of `model`.
    pub fn new(model: &impl Tree) -> Result<AdamW> {
        let (first, second) = (slots(model)?, slots(model)?);
        let any = first.values().next().ok_or_else(super::no_parameters)?;
        Ok(AdamW {
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            clip: None,
            steps: any.mesh().whole().replicated().scalar(0i64)?,
            first,
            second,
        })
    }

    /// Updates the model, and returns the global norm of the gradients before clipping. If that is
    /// not finite, the step is skipped: the model, the moments and the count of steps stay as they
    /// are.
    ///
    /// `lr` is a number or a scalar tensor. As an input, a tensor lets one graph serve every rate.
    pub fn step<T: Tree>(
        &mut self,
        model: &mut T,
        gradients: T,
        lr: impl Operand,
    ) -> Result<Tensor> {
        let AdamW { betas, eps, weight_decay, clip, .. } = *self;
        check_common(weight_decay, clip)?;
        check("eps", eps, 0.0..f64::INFINITY)?;
        betas.iter().try_for_each(|&beta| check("a beta", beta, 0.0..1.0))?;
        let lr = learning_rate(lr, self.steps.mesh())?;
        let pairs = paired(model, &gradients, &self.first)?;
        let (norm, scale) = norm_and_scale(&gradients, clip)?;

        let count = (&self.steps + 1)?;
        self.steps = scale.eq(&scale)?.select(&count, &self.steps)?;
        let step = AdamWStep { betas, eps, weight_decay, lr, count, scale };
        let moments = self.first.values_mut().zip(self.second.values_mut());
        for ((parameter, gradient), moments) in pairs.into_iter().zip(moments) {
            parameter.adamw_update(&step, moments.into(), &gradient)?;
        }
        Ok(norm)
    }
}
