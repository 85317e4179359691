//! What a step and an evaluation tell their caller.

use std::collections::BTreeMap;

/// The figures of one training step. They are the same on every rank, except for the time.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Step {
    /// Its number, counted from 1.
    pub step: u64,
    /// The mean loss of the batch before the update, extra terms included.
    pub loss: f64,
    /// The mean of each extra term and metric that the loss returned, by name.
    pub metrics: BTreeMap<String, f64>,
    /// The global norm of the gradients before clipping.
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// The wall time, without validation and saving.
    pub seconds: f64,
    /// The validation after the update, if one was due.
    pub validation: Option<Evaluation>,
}

/// The means over some batches, in which every counted element has the same weight.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss, extra terms included.
    pub loss: f64,
    /// The sum of the counts that the loss returned.
    pub count: f64,
    /// The mean of each extra term and metric, by name.
    pub metrics: BTreeMap<String, f64>,
}
