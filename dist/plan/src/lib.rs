//! Parallel plans: their file, their cost model and the search for them.

mod plan;
mod planner;
mod spec;

pub use plan::{Loss, Plan, rows_of, trace};
pub use planner::{
    Cluster, Interval, Link, Prediction, Processor, RESERVE_UNIT, Request, Workload, choose,
    complete,
};
pub use spec::{Axis, Op, Parameter, Placements, PlanSpec};
