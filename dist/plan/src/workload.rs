//! The training step that a plan is made for.

use oarlock_core::planning::{Event, MemoryKind, StepCost, Trace, dry_run};
use oarlock_core::{Mesh, Result, Tree};

use crate::Plan;

/// A step whose cost can be predicted, whatever its types.
pub trait Step {
    /// Gives the whole step, with any update, to [`DryRun::step`].
    fn dry_run(&self, run: &DryRun) -> Result<StepCost>;
}

/// A training step, with what the search needs to know of it.
pub trait Workload: Step {
    /// Those of a batch, if it has any.
    fn rows(&self) -> Option<usize>;

    /// The paths of the model's tensors.
    fn parameters(&self) -> Vec<String>;

    /// The number of tensors in a batch.
    fn inputs(&self) -> usize;

    /// How many numbers the optimizer keeps for each one that a trace trains. Only estimates use it.
    fn moments(&self, trace: &Trace) -> Result<f64>;

    /// Whether the frozen parameters are stored in the dtype that the step computes in, so that it
    /// makes no copy of them. Only estimates use it.
    fn stores_frozen_as_computed(&self, trace: &Trace) -> bool;

    /// The loss of the whole batch, from [`trace_loss`](crate::trace_loss).
    fn trace(&self, mesh: &Mesh) -> Result<Trace>;
}

/// Runs a step on the meta device, to learn what it costs.
pub struct DryRun<'a> {
    /// The plan under which the step's inputs must lie.
    pub plan: Plan,
    pub(crate) seconds: &'a dyn Fn(Event) -> f64,
}

impl DryRun<'_> {
    /// Compiles `step`, and runs it once on these inputs. Their first leaves are so many
    /// `parameters`, and then so many tensors of the optimizer's `state`.
    pub fn step<I: Tree, O: Tree>(
        &self,
        step: impl Fn(&Plan, I) -> Result<O>,
        inputs: I,
        [parameters, state]: [usize; 2],
    ) -> Result<StepCost> {
        let (plan, timetable) = (&self.plan, self.plan.spec.timetable());
        let mut kinds = vec![MemoryKind::Parameters; parameters];
        kinds.resize(parameters + state, MemoryKind::OptimizerState);
        dry_run(&|it| step(plan, it), (inputs, &kinds), timetable, self.seconds)
    }
}
