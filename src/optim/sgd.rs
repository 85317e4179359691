use super::{Slots, check, check_common, learning_rate, norm_and_scale, paired, slots};
use crate::{Operand, Result, Tensor, Tree};

/// Stochastic gradient descent with momentum, as in PyTorch.
#[derive(Debug, Clone, Tree)]
pub struct Sgd {
    /// The decay of the velocity. `0.0` at first.
    #[tree(skip)]
    pub momentum: f64,
    /// This multiple of each parameter is added to its gradient. `0.0` at first.
    #[tree(skip)]
    pub weight_decay: f64,
    /// Gradients whose global norm is above this are scaled down to it. `None` at first.
    #[tree(skip)]
    pub clip: Option<f64>,
    velocities: Slots,
}

impl Sgd {
    /// An optimizer for the float leaves of `model`.
    pub fn new(model: &impl Tree) -> Result<Sgd> {
        let velocities = slots(model)?;
        Ok(Sgd { momentum: 0.0, weight_decay: 0.0, clip: None, velocities })
    }

    /// As [`AdamW::step`](super::AdamW::step).
    pub fn step<T: Tree>(
        &mut self,
        model: &mut T,
        gradients: T,
        lr: impl Operand,
    ) -> Result<Tensor> {
        check_common(self.weight_decay, self.clip)?;
        check("the momentum", self.momentum, 0.0..1.0)?;
        let pairs = paired(model, &gradients, &self.velocities)?;
        let (norm, scale) = norm_and_scale(&gradients, self.clip)?;
        let (lr, is_finite) = (learning_rate(lr, norm.mesh())?, scale.eq(&scale)?);
        for ((parameter, gradient), velocity) in pairs.into_iter().zip(self.velocities.values_mut())
        {
            let dtype = velocity.dtype();
            let value = parameter.detach().cast(dtype)?;
            let gradient = gradient.detach().cast(dtype)?.reshard(value.placements())?;
            let mut gradient = (gradient * scale.cast(dtype))?;
            // Zero times an infinite parameter, such as a mask, would be NaN.
            if self.weight_decay != 0.0 {
                gradient = (gradient + &value * self.weight_decay)?;
            }
            *velocity = is_finite.select(gradient + &*velocity * self.momentum, &*velocity)?;
            let moved = &value - &*velocity * lr.cast(dtype);
            *parameter = is_finite.select(moved, &value)?.cast(parameter.dtype())?;
        }
        Ok(norm)
    }
}
