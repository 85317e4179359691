//! AdamW, in one pass over each of any number of parameters.

use crate::error::ensure;
use crate::{Array, DType, Result};

/// One step of AdamW, as PyTorch defines it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the corrected second moment.
    pub eps: f64,
    /// The parameter is first multiplied by `1 - lr * weight_decay`.
    pub weight_decay: f64,
}

/// A step for one parameter. All but the count are `f32`.
pub struct Update {
    /// The settings.
    pub step: AdamW,
    /// It has the parameter's shape.
    pub gradient: Array,
    /// One element, which multiplies the gradient. If it is NaN, nothing changes.
    pub scale: Array,
    /// The `i64` number of the step, from 1. It stays on the device because it depends on which
    /// steps were skipped.
    pub count: Array,
    /// The parameter, and its first and second moments.
    pub state: [Array; 3],
}

impl Update {
    /// Gives the new state of each, in place unless it is shared. All are on one device.
    pub fn apply(updates: Vec<Update>) -> Result<Vec<[Array; 3]>> {
        let mut updates = updates.into_iter().map(Update::checked).collect::<Result<Vec<_>>>()?;
        let states = Vec::from_iter(updates.iter().map(|it| it.state.clone()));
        updates.retain(|it| !it.gradient.is_empty());
        if let Some(Update { gradient, .. }) = updates.first() {
            let is_here = |it: &Update| it.gradient.device() == gradient.device();
            ensure!(updates.iter().all(is_here), "the parameters are on several devices");
            gradient.backend().adamw(&updates)?;
        }
        Ok(states)
    }

    fn checked(self) -> Result<Update> {
        let Update { step, gradient, scale, count, state } = self;
        gradient.expect(&count, DType::I64, &[])?;
        gradient.expect(&scale, DType::F32, &[])?;
        for array in state.iter().chain([&gradient]) {
            gradient.expect(array, DType::F32, &gradient.shape)?;
        }
        let [parameter, first, second] = state.map(Array::into_writable);
        let state = [parameter?, first?, second?];
        Ok(Update { step, gradient: gradient.contiguous()?, scale, count, state })
    }
}
