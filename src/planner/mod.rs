//! Finds a [`Plan`] for any model. The search itself is in `oarlock-plan`; here are the step that
//! it plans for, and the measurement of the ranks.

mod forward;
mod measure;
mod peak;
mod step;
mod timings;

use oarlock_core::planning::IMBALANCE;
use oarlock_plan::{Axis, MOST_VIRTUAL_STAGES, PlanSpec, Request, Workload, choose};
use serde_json::{Value, json};

pub(crate) use forward::Forward;
pub(crate) use measure::{free_bytes, measured, typical, with_graphs};
pub(crate) use peak::peak_flops_of_all;
pub(crate) use step::{Inputs, Outputs, Recipe, State, Training};

use crate::errors::invalid;
use crate::optim::AdamW;
use crate::{
    Cluster, DType, Key, Loss, PipelineSchedule, Placement, Plan, Prediction, Result, Tensor, Tree,
    World,
};

/// Chooses the mesh, the placement of every tensor, the stages of a pipeline, the micro-batches and
/// what to recompute, for the fastest training step that fits in memory.
///
/// Given to a [`Trainer`](crate::train::Trainer), it plans for that trainer's step. On its own, it
/// plans for [`Plan::value_and_grad`] followed by [`AdamW`], with no state for a parameter that
/// the loss [freezes](crate::freeze). Every rank makes the same calls, and gets the same plan.
#[derive(Clone)]
pub struct Planner {
    world: World,
    dtype: DType,
    cluster: Option<Cluster>,
    memory_limit: Option<u64>,
    mesh: Option<Vec<Axis>>,
    micro_batches: Option<usize>,
    schedule: PipelineSchedule,
    virtual_stages: Option<usize>,
    pins: Vec<(String, Vec<Placement>)>,
    imbalance: f64,
    batch_shapes: usize,
}

impl Planner {
    /// For this job's ranks, computing in `f32`, within the memory that its devices have free.
    pub fn new(world: &World) -> Planner {
        Planner {
            world: world.clone(),
            dtype: DType::F32,
            cluster: None,
            memory_limit: None,
            mesh: None,
            micro_batches: None,
            schedule: PipelineSchedule::default(),
            virtual_stages: None,
            pins: Vec::new(),
            imbalance: IMBALANCE,
            batch_shapes: 1,
        }
    }

    /// The dtype that [`Plan::value_and_grad`] will be given.
    pub fn dtype(self, dtype: DType) -> Planner {
        Planner { dtype, ..self }
    }

    /// The most bytes that a rank may have in use.
    pub fn memory_limit(self, bytes: u64) -> Planner {
        Planner { memory_limit: Some(bytes), ..self }
    }

    /// Takes these speeds. Otherwise they are measured on the ranks, once for each kind of job.
    pub fn cluster(self, cluster: Cluster) -> Planner {
        Planner { cluster: Some(cluster), ..self }
    }

    /// Keeps to this mesh. An axis named `pipeline` has the stages, and others serve any purpose.
    pub fn mesh<S: AsRef<str>>(self, axes: impl IntoIterator<Item = (S, usize)>) -> Planner {
        let axes =
            axes.into_iter().map(|(name, size)| Axis { name: name.as_ref().to_owned(), size });
        Planner { mesh: Some(axes.collect()), ..self }
    }

    /// Keeps to so many micro-batches, or chooses their number if it is `None`. There can be more
    /// than one only if the ops show that the rows of a batch are independent.
    pub fn micro_batches(self, count: Option<usize>, schedule: PipelineSchedule) -> Planner {
        Planner { micro_batches: count, schedule, ..self }
    }

    /// Gives each rank of a pipeline so many stages, which interleaves them if there are several.
    /// By default the planner tries 1, 2 and 4.
    pub fn virtual_stages(self, count: usize) -> Planner {
        Planner { virtual_stages: Some(count), ..self }
    }

    /// Predicts for a mixture of experts in which the busiest rank's experts get so many times an
    /// even share of the tokens. It is 1.25 by default. No result depends on it.
    pub fn expert_imbalance(self, imbalance: f64) -> Planner {
        Planner { imbalance, ..self }
    }

    /// Leaves room for the step to be compiled for so many shapes of batch. On CPUs, each keeps a
    /// graph in the memory that the limit applies to.
    pub fn batch_shapes(self, count: usize) -> Planner {
        Planner { batch_shapes: count, ..self }
    }

    /// Stores some parameters under these placements on the given [`mesh`](Planner::mesh). In the
    /// path, `*` stands for any one name or index. A `reshard` in the loss is kept too.
    pub fn pin(mut self, path: &str, placements: impl AsRef<[Placement]>) -> Planner {
        self.pins.push((path.to_owned(), placements.as_ref().to_vec()));
        self
    }

    /// The plan for the model and the batch that `build` makes, and for this `loss`, which is that
    /// of [`Plan::value_and_grad`].
    ///
    /// Both are called on a device that has no memory, so nothing is allocated or read, and they
    /// must use only the tensors and the plan that they are given. If no plan fits, the error says
    /// how much memory would do.
    #[track_caller]
    pub fn plan<M: Tree, B: Tree>(
        &self,
        build: impl FnOnce(&Plan) -> Result<(M, B)>,
        loss: impl Fn(&M, &B, Key) -> Result<(Tensor, Tensor)>,
    ) -> Result<Plan> {
        self.plan_loss(build, loss)
    }

    /// [`plan`](Planner::plan) for any [`Loss`], as [`Plan::gradients`] takes it.
    #[track_caller]
    pub fn plan_loss<M: Tree, B: Tree, L: Into<Loss>>(
        &self,
        build: impl FnOnce(&Plan) -> Result<(M, B)>,
        loss: impl Fn(&M, &B, Key) -> Result<L>,
    ) -> Result<Plan> {
        self.choose(&self.training(build, &loss)?)?.on(&self.world)
    }

    /// What a step costs under any plan for so many ranks. The arguments are those of
    /// [`plan`](Planner::plan).
    pub fn predict<M: Tree, B: Tree>(
        &self,
        plan: &Plan,
        build: impl FnOnce(&Plan) -> Result<(M, B)>,
        loss: impl Fn(&M, &B, Key) -> Result<(Tensor, Tensor)>,
    ) -> Result<Prediction> {
        let training = self.training(build, &loss)?;
        self.request()?.predict(&training, &PlanSpec::of(plan, &training.model))
    }

    pub(crate) fn choose(&self, workload: &dyn Workload) -> Result<PlanSpec> {
        choose(workload, &self.request()?)
    }

    /// Whether a dry run of the plan succeeds. Nothing is measured.
    pub(crate) fn can_run(&self, workload: &dyn Workload, spec: &PlanSpec) -> bool {
        let request = self.clone().cluster(typical(&self.world)).memory_limit(0).request();
        request.and_then(|it| it.predict(workload, spec)).is_ok()
    }

    /// What the user has asked of the plan.
    pub(crate) fn constraints(&self) -> Value {
        let mut constraints = json!({
            "cluster": self.cluster.as_ref().map(|it| &it.name),
            "memory_limit": self.memory_limit,
            "mesh": self.mesh,
            "micro_batches": self.micro_batches,
            "schedule": format!("{:?}", self.schedule),
            "virtual_stages": self.virtual_stages,
            "pins": format!("{:?}", self.pins),
        });
        // Released checkpoints have no such fields.
        if self.imbalance != IMBALANCE {
            constraints["expert_imbalance"] = self.imbalance.into();
        }
        if self.batch_shapes > 1 {
            constraints["batch_shapes"] = self.batch_shapes.into();
        }
        constraints
    }

    fn training<'a, M: Tree, B: Tree, L: Into<Loss>>(
        &self,
        build: impl FnOnce(&Plan) -> Result<(M, B)>,
        loss: &'a impl Fn(&M, &B, Key) -> Result<L>,
    ) -> Result<Training<'a, M, B, AdamW>> {
        // The planner never evaluates, so there is always a key.
        let loss =
            |model: &M, batch: &B, key: Option<Key>| loss(model, batch, key.unwrap_or(Key::new(0)));
        Training::new(Recipe { dtype: self.dtype, ..Recipe::new(loss, AdamW::default()) }, build)
    }

    pub(crate) fn request(&self) -> Result<Request> {
        if self.micro_batches == Some(0) {
            return Err(invalid("there must be at least one micro-batch"));
        }
        if self.virtual_stages.is_some_and(|it| !(1..=MOST_VIRTUAL_STAGES).contains(&it)) {
            return Err(invalid(format!("a rank can have from 1 to {MOST_VIRTUAL_STAGES} stages")));
        }
        if !(1.0..f64::INFINITY).contains(&self.imbalance) {
            return Err(invalid("the experts' imbalance must be a finite number of 1 or more"));
        }
        let cluster = match &self.cluster {
            Some(cluster) => cluster.clone(),
            // There is nothing to weigh against communication.
            None if self.world.size() == 1 => measure::unmeasured(&self.world)?,
            None => measured(&self.world)?,
        };
        let memory_limit = self.memory_limit.map_or_else(|| free_bytes(&self.world), Ok)?;
        let Planner { mesh, micro_batches, schedule, virtual_stages, pins, .. } = self.clone();
        Ok(Request {
            cluster: with_graphs(cluster, self.batch_shapes),
            ranks: self.world.size(),
            memory_limit,
            mesh,
            micro_batches,
            schedule,
            virtual_stages,
            pins,
            imbalance: self.imbalance,
        })
    }
}
