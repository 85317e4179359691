//! A model and its optimizer, and the step that changes them, compiled or not.

use std::cell::RefCell;
use std::rc::Rc;

use super::figures::Step;
use crate::errors::{ensure, invalid};
use crate::optim::Optimizer;
use crate::planner::{Inputs, Outputs, Recipe, State};
use crate::{Compiled, DType, Error, ErrorKind, Layout, Plan, Result, Shape, Tree, compile};

type CompiledStep<'a, M, B, O> = Compiled<'a, Inputs<M, B, O>, Outputs<M, O>>;

pub(super) struct Stepper<'a, M, B, O> {
    pub plan: Plan,
    /// The same, for the compiled step to read when it captures.
    shared_plan: Rc<RefCell<Plan>>,
    pub recipe: Rc<Recipe<'a, M, B, O>>,
    /// The compiled step takes it, to update it in place. An error there loses it.
    state: Option<State<M, O>>,
    compiled: Option<CompiledStep<'a, M, B, O>>,
    /// The tensors of the last batch for which the step is known to compile.
    compiled_for: Option<Vec<(DType, Shape, Layout)>>,
}

impl<'a, M: Tree + 'a, B: Tree + 'a, O: Optimizer + 'a> Stepper<'a, M, B, O> {
    pub fn new(
        plan: Plan,
        recipe: Recipe<'a, M, B, O>,
        state: State<M, O>,
        is_eager: bool,
    ) -> Self {
        let recipe = Rc::new(recipe);
        let shared_plan = Rc::new(RefCell::new(plan.clone()));
        let (its_plan, its_recipe) = (shared_plan.clone(), recipe.clone());
        let compiled =
            (!is_eager).then(|| compile(move |it| its_recipe.step(&its_plan.borrow(), it)));
        Stepper { plan, shared_plan, recipe, state: Some(state), compiled, compiled_for: None }
    }
}

impl<'a, M: Tree, B: Tree, O: Optimizer> Stepper<'a, M, B, O> {
    pub fn state(&self) -> Result<&State<M, O>> {
        self.state.as_ref().ok_or_else(lost)
    }

    pub fn state_mut(&mut self) -> Result<&mut State<M, O>> {
        self.compiled_for = None;
        self.state.as_mut().ok_or_else(lost)
    }

    /// A kind of batch that is compiled already keeps the plan that it was compiled under.
    pub fn set_plan(&mut self, plan: &Plan) {
        self.plan = plan.clone();
        self.shared_plan.replace(plan.clone());
    }

    /// Takes the step of this number. Its loss and gradient norm are finite.
    pub fn run(&mut self, batch: B, step: u64, lr: f64) -> Result<Step> {
        ensure!(lr >= 0.0 && lr.is_finite(), "the learning rate {lr} is negative or not finite");
        let everywhere = self.plan.mesh().replicated();
        let (number, rate) = (everywhere.scalar(step as i64)?, everywhere.scalar(lr)?);
        let figures = match &self.compiled {
            None => {
                let state = self.state.as_mut().ok_or_else(lost)?;
                self.recipe.update(&self.plan, state, &batch, &number, rate)?
            }
            Some(compiled) => {
                let leaves = batch.leaves().into_iter();
                let kind =
                    leaves.map(|(_, it)| (it.dtype(), it.shape().clone(), it.layout().clone()));
                let kind = Some(kind.collect());
                let inputs = (self.state.take().ok_or_else(lost)?, batch, number, rate);
                // Compiling apart from the call keeps the state if the loss refuses the batch.
                if kind != self.compiled_for
                    && let Err(error) = compiled.prepare(&inputs)
                {
                    self.state = Some(inputs.0);
                    return Err(error);
                }
                let (state, figures) = compiled.call(inputs)?;
                (self.state, self.compiled_for) = (Some(state), kind);
                figures
            }
        };
        // The step's only wait for the device.
        let values = figures.values.to_vec::<f64>()?;
        let (loss, grad_norm) = (values[0], values[1]);
        if !(loss.is_finite() && grad_norm.is_finite()) {
            let message = format!(
                "step {step} diverged: loss {loss}, gradient norm {grad_norm}; try a lower learning rate"
            );
            return Err(Error::new(ErrorKind::Value, message));
        }
        let metrics = figures.names.into_iter().zip(values[2..].iter().copied()).collect();
        Ok(Step { step, loss, metrics, grad_norm, lr, seconds: 0.0, validation: None })
    }
}

fn lost() -> Error {
    invalid("an error in the middle of a step has lost the model; resume from a checkpoint")
}
