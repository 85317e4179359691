//! Parallel plans: their file, their cost model, the search for them, and a step under one.
//!
//! Programs use these items through the `oarlock` crate. This one knows no op, model or transport:
//! it sees a loss only through [`oarlock_core::planning`].
//!
//! | Module | Job |
//! |---|---|
//! | `spec` | [`PlanSpec`], a plan as plain data, and its file |
//! | `plan` | [`Plan`], a spec on the mesh of a job, and plans by hand |
//! | `loss`, `step` | What a [`Loss`] gives, and its [gradients](Plan::gradients) under a plan |
//! | `workload` | The training step that is planned for, a [`Workload`] |
//! | `cost` | The speeds of a [`Cluster`], quick estimates, and a [`Prediction`] from a dry run |
//! | `search` | [`choose`], which finds the plan of least cost for a [`Request`] |

mod cost;
mod loss;
mod pattern;
mod plan;
mod search;
mod spec;
mod step;
mod workload;

pub use cost::{Cluster, CoreSpeeds, Interval, Link, Memory, Prediction, Processor, model_flops};
pub use loss::{Figure, Loss, LossFn, freeze};
pub use oarlock_core::planning::{Activations, Phase, StepCost, Trace};
use oarlock_core::{Error, ErrorKind};
pub use pattern::{check_patterns, matches, starts};
pub use plan::Plan;
pub use search::{RESERVE_UNIT, Recompute, Request, choose, complete, recompute};
pub use spec::{Axis, MOST_VIRTUAL_STAGES, Op, Parameter, Placements, PlanSpec};
pub use step::{Outcome, rows_of, trace_loss};
pub use workload::{DryRun, Step, Workload};

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, format!("plan: {message}"))
}
