//! A trainer for a caller that has the weights before it has a batch, as a Python program does. The
//! caller brings the state, and a plan for each kind of batch.

use oarlock_plan::{PlanSpec, Workload};
use serde_json::Value;

use super::frozen::{Frozen, Updated};
use super::placement;
use super::record::Record;
use super::recovery::Recovery;
use super::report::{Outputs, Reporter};
use super::settings::Settings;
use super::stepper::Stepper;
use super::trainer::{Phase, Trainer};
use crate::errors::invalid;
use crate::optim::Optimizer;
use crate::planner::{Recipe, State};
use crate::{Checkpoints, Plan, Result, Shard, Tree};

pub(crate) struct Start<'a, M, B, O> {
    pub recipe: Recipe<'a, M, B, O>,
    /// The plan under which the state lies.
    pub plan: Plan,
    pub state: State<M, O>,
    pub checkpoints: Option<(Checkpoints, Box<dyn Record + 'a>)>,
    pub checkpoint_every: Option<u64>,
}

impl<'a, M: Tree + 'a, B: Tree + 'a, O: Optimizer + 'a> Trainer<'a, M, B, O> {
    /// It resumes from the checkpoints, prints no progress, and leaves signals to the caller.
    pub(crate) fn driven(start: Start<'a, M, B, O>) -> Result<Self> {
        let Start { recipe, plan, state, checkpoints, checkpoint_every } = start;
        let world = plan.mesh().world().clone();
        let settings = Settings { checkpoint_every, leaves_signals: true, ..Settings::default() };
        settings.check()?;
        let (recovery, state) = match checkpoints {
            Some((checkpoints, record)) => {
                let all = (Frozen::default(), Updated::default());
                let (recovery, state) =
                    Recovery::resume(checkpoints, record, Value::Null, all, state)?;
                (Some(recovery), state)
            }
            None => (None, state),
        };
        let outputs = Outputs { is_quiet: true, ..Outputs::default() };
        Ok(Trainer {
            stepper: Stepper::new(plan, recipe, state, false),
            settings,
            batches: Box::new(|_, _| Err(invalid("this trainer's caller brings each batch"))),
            validation: None,
            units: Box::new(|_| 1),
            real_units: None,
            utilisation: None,
            reporter: Reporter::new(&world, &outputs, None, "batches")?,
            steps_done: recovery.as_ref().and_then(|it| it.saved).unwrap_or(0),
            recovery,
            not_finite: Vec::new(),
            by_rank: world.mesh([("ranks", world.size())])?.place([Shard(0)]),
            phase: Phase::Built(String::new()),
        })
    }

    pub(crate) fn state(&self) -> Result<&State<M, O>> {
        self.stepper.state()
    }

    pub(crate) fn state_mut(&mut self) -> Result<&mut State<M, O>> {
        self.stepper.state_mut()
    }

    /// For the steps from now on. The state must lie as it says, and a batch under another plan
    /// must differ in a host value.
    pub(crate) fn set_plan(&mut self, plan: &Plan) {
        self.stepper.set_plan(plan);
    }

    /// The model's tensors that may hold infinities in a checkpoint, as a mask does.
    pub(crate) fn allow_infinities(&mut self, paths: Vec<String>) {
        self.not_finite = paths;
    }

    /// The plan of the run that this one resumes, if that had the same question.
    pub(crate) fn earlier_plan(&self, question: &Value, step: &dyn Workload) -> Option<PlanSpec> {
        placement::earlier(self.checkpoints()?, question, step)
    }

    /// Has checkpoints say what the planner was asked, and what it answered.
    pub(crate) fn record_plan(&mut self, question: Value, spec: &PlanSpec) {
        if let Some(recovery) = &mut self.recovery {
            recovery.planned = placement::record(question, spec);
        }
    }

    /// Lets go of the directory of checkpoints.
    pub(crate) fn close_checkpoints(&mut self) {
        self.recovery = None;
    }
}
