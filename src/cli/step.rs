//! One step of training.

use crate::data::Batch;
use crate::models::LanguageModel;
use crate::optim::AdamW;
use crate::{
    DType, Error, ErrorKind, Key, Plan, Result, Tensor, Tree, compile, stack, value_and_grad,
};

/// All that a step changes.
#[derive(Clone, Tree)]
pub(super) struct State {
    pub model: LanguageModel,
    pub optimizer: AdamW,
}

/// The state, the batch, the number of the step and the learning rate.
type Inputs = (State, Batch, Tensor, Tensor);
/// The new state, and a vector of the loss and the norm of the gradients.
type Outputs = (State, Tensor);

pub(super) struct Stepper<'a>(Box<dyn Fn(Inputs) -> Result<Outputs> + 'a>);

impl<'a> Stepper<'a> {
    pub fn new(plan: &'a Plan, dtype: DType, dropout_key: Key, eager: bool) -> Stepper<'a> {
        let step = move |(mut state, batch, step, lr): Inputs| {
            let key = dropout_key.varied(&step)?;
            let (loss, gradients) = value_and_grad(&state.model, |model| {
                let logits = plan.compute(model, dtype)?.logits(&batch.inputs, Some(key))?;
                logits.cross_entropy(&batch.targets)
            })?;
            let norm = state.optimizer.step(&mut state.model, gradients, lr)?;
            Ok((state, stack(&[&loss, &norm], 0)?))
        };
        if eager {
            return Stepper(Box::new(step));
        }
        let compiled = compile(step);
        Stepper(Box::new(move |inputs| compiled.call(inputs)))
    }

    /// Returns the new state, the loss and the norm of the gradients, which are finite.
    pub fn run(
        &mut self,
        state: State,
        batch: Batch,
        step: u64,
        lr: f64,
    ) -> Result<(State, f64, f64)> {
        let everywhere = batch.inputs.mesh().replicated();
        let (number, lr) = (everywhere.scalar(step as i64)?, everywhere.scalar(lr)?);
        let (state, figures) = (self.0)((state, batch, number, lr))?;
        // The step's only wait for the device.
        let figures = figures.to_vec::<f64>()?;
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
