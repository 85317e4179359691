//! The trainer's step, compiled or not, and the check of its figures.

use super::placement::loss;
use crate::data::Batch;
use crate::models::LanguageModel;
use crate::planner::{self, Inputs, Outputs};
use crate::{DType, Error, ErrorKind, Key, Plan, Result, compile};

pub(super) type State = planner::State<LanguageModel>;

type Step<'a> = dyn Fn(Inputs<LanguageModel, Batch>) -> Result<Outputs<LanguageModel>> + 'a;

pub(super) struct Stepper<'a>(Box<Step<'a>>);

impl<'a> Stepper<'a> {
    pub fn new(plan: &'a Plan, dtype: DType, dropout_key: Key, eager: bool) -> Stepper<'a> {
        let step = move |inputs| planner::step(plan, (dtype, dropout_key, &loss), inputs);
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
