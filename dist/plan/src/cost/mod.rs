//! The cost model.

mod cluster;
pub(crate) mod model;
pub(crate) mod predict;

pub use cluster::{Cluster, Link, Processor};
pub use predict::{Interval, Prediction};
