//! The automatic planner.
//!
//! For each shape of mesh and number of micro-batches that could win, it finds the placements of
//! least estimated cost from the ops' own rules, putting an ever higher price on memory until they
//! fit. The best few plans are then dry-run, and the fastest that fits is the choice.

mod arrange;
mod cluster;
mod eliminate;
mod predict;
mod prices;
mod problem;
mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use oarlock_core::trace::Trace;
use oarlock_core::{Mesh, Phase, PipelineSchedule, Placement, Result, Spent};
use oarlock_kernels::Event;

pub use cluster::{Cluster, Link, Processor};
pub use predict::{Interval, Prediction};
pub use search::{RESERVE_UNIT, choose, complete};

use crate::plan::{Axis, Plan, PlanSpec};

/// A training step, whatever its types.
pub trait Workload {
    /// Those of a batch, if it has any.
    fn rows(&self) -> Option<usize>;

    /// The paths of the model's tensors.
    fn parameters(&self) -> Vec<String>;

    /// The number of tensors in a batch.
    fn inputs(&self) -> usize;

    /// The loss of the whole batch, on a meta mesh.
    fn trace(&self, mesh: &Mesh) -> Result<Trace>;

    /// The whole step, under a plan on a meta mesh.
    fn dry_run(
        &self,
        plan: &Plan,
        stages: usize,
        seconds: &dyn Fn(Event) -> f64,
    ) -> Result<Vec<BTreeMap<Phase, Spent>>>;
}

/// What a plan must keep to.
#[allow(missing_docs)]
#[derive(Clone)]
pub struct Request {
    pub cluster: Cluster,
    pub ranks: usize,
    pub memory_limit: u64,
    /// An axis named `pipeline` has the stages.
    pub mesh: Option<Vec<Axis>>,
    pub micro_batches: Option<usize>,
    pub schedule: PipelineSchedule,
    /// Patterns of paths, and the placements in which those parameters are stored.
    pub pins: Vec<(String, Vec<Placement>)>,
}

impl Request {
    /// What a step costs under a plan.
    pub fn predict(&self, workload: &dyn Workload, spec: &PlanSpec) -> Result<Prediction> {
        predict::predict(workload, &self.cluster, spec, true)
    }
}
