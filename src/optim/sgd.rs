use super::checks::{check, check_size};
use super::clip::clipped_further;
use super::optimizer::{Optimizer, Settings, settings, step};
use super::rates::Rates;
use super::tensors::{Slot, Tensors, check_counts, parameters, slots, zeros_for};
use crate::{Operand, Result, Tensor, Tree};

/// Stochastic gradient descent with momentum, as in PyTorch.
///
/// [`default`](Sgd::default) has no state until [`init`](Optimizer::init). As a [`Tree`], it has
/// `velocities.PATH` for each parameter.
#[derive(Debug, Clone, Default, Tree)]
pub struct Sgd {
    /// The decay of the velocity. `0.0` at first.
    #[tree(skip)]
    pub momentum: f64,
    /// This multiple of each parameter is added to its gradient. `0.0` at first.
    #[tree(skip)]
    pub weight_decay: f64,
    /// As [`AdamW::clip`](super::AdamW::clip). `None` at first.
    #[tree(skip)]
    pub clip: Option<f64>,
    velocities: Tensors,
}

impl Sgd {
    /// An optimizer for the float leaves of `model`.
    pub fn new(model: &impl Tree) -> Result<Sgd> {
        let mut optimizer = Sgd::default();
        optimizer.init(&parameters(model)).map(|()| optimizer)
    }

    /// As [`AdamW::step`](super::AdamW::step).
    pub fn step<T: Tree>(
        &mut self,
        model: &mut T,
        gradients: T,
        lr: impl Operand,
    ) -> Result<Tensor> {
        check_counts(model, &gradients, &self.velocities)?;
        // `step` has the norm already, so it does the clipping.
        let clip = self.clip.take();
        let norm = step(self, model, gradients, lr, clip);
        self.clip = clip;
        norm
    }

    fn check(&self) -> Result<()> {
        check_size("the weight decay", self.weight_decay)?;
        check("the momentum", self.momentum, 0.0..1.0)
    }
}

impl Optimizer for Sgd {
    const APPLIES_SCALE: bool = true;

    fn init(&mut self, parameters: &Tensors) -> Result<()> {
        self.check()?;
        self.velocities = zeros_for(parameters)?;
        Ok(())
    }

    fn settings(&self) -> Settings {
        let Sgd { momentum, weight_decay, clip, .. } = self;
        settings("sgd", &[("momentum", momentum), ("weight_decay", weight_decay), ("clip", clip)])
    }

    fn update(
        &mut self,
        parameters: &mut Tensors,
        gradients: Tensors,
        rates: &Rates,
    ) -> Result<()> {
        self.check()?;
        let scale = clipped_further(rates.scale()?, &gradients, self.clip)?;
        let is_taken = scale.eq(&scale)?;
        for slot in slots(parameters, gradients, &mut self.velocities)? {
            let Slot { path, parameter, gradient, state: velocity } = slot;
            let dtype = velocity.dtype();
            let value = parameter.detach().cast(dtype)?;
            let gradient = gradient.detach().cast(dtype)?.reshard(value.placements())?;
            let mut gradient = (gradient * scale.cast(dtype))?;
            let weight_decay = rates.weight_decay(path).unwrap_or(self.weight_decay);
            // Zero times an infinite parameter, such as a mask, would be NaN.
            if weight_decay != 0.0 {
                gradient = (gradient + &value * weight_decay)?;
            }
            *velocity = is_taken.select(gradient + &*velocity * self.momentum, &*velocity)?;
            let moved = &value - &*velocity * rates.lr(path, dtype);
            *parameter = is_taken.select(moved, &value)?.cast(parameter.dtype())?;
        }
        Ok(())
    }
}
