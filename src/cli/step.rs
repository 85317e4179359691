//! One step of training.

use crate::data::Batch;
use crate::models::LanguageModel;
use crate::optim::AdamW;
use crate::{DType, Error, ErrorKind, Key, Plan, Result, Tree, stack, value_and_grad};

/// All that a step changes.
#[derive(Clone, Tree)]
pub(super) struct State {
    pub model: LanguageModel,
    pub optimizer: AdamW,
}

pub(super) struct Stepper<'a> {
    plan: &'a Plan,
    dtype: DType,
    dropout_key: Key,
}

impl<'a> Stepper<'a> {
    pub fn new(plan: &'a Plan, dtype: DType, dropout_key: Key, _eager: bool) -> Stepper<'a> {
        Stepper { plan, dtype, dropout_key }
    }

    /// Returns the new state, the loss and the norm of the gradients, which are finite.
    pub fn run(
        &mut self,
        mut state: State,
        batch: Batch,
        step: u64,
        lr: f64,
    ) -> Result<(State, f64, f64)> {
        let (loss, gradients) = value_and_grad(&state.model, |model| {
            let model = self.plan.compute(model, self.dtype)?;
            model
                .logits(&batch.inputs, Some(self.dropout_key.at(step)))?
                .cross_entropy(&batch.targets)
        })?;
        let norm = state.optimizer.step(&mut state.model, gradients, lr)?;
        // The step's only wait for the device.
        let figures = stack(&[&loss, &norm], 0)?.to_vec::<f64>()?;
        let (loss, norm) = (figures[0], figures[1]);
        if !(loss.is_finite() && norm.is_finite()) {
            let message = format!(
                "step {step} diverged: loss {loss}, gradient norm {norm}; try a lower --lr"
            );
            return Err(Error::new(ErrorKind::Value, message));
        }
        Ok((state, loss, norm))
    }
}
