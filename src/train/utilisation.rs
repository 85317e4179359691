//! How well a run uses its devices: the model FLOPs of its steps, against their measured peak.

use std::collections::HashMap;

use oarlock_plan::{model_flops, trace_loss};

use crate::planner::{Recipe, peak_flops_of_all};
use crate::{DType, Result, Shape, Tree, World};

/// The counts start again once there are so many kinds of batch.
const MOST_KINDS: usize = 1024;

pub(super) struct Utilisation {
    peak_flops: f64,
    /// By the shapes of a batch's tensors.
    counts: HashMap<Vec<Shape>, Option<f64>>,
}

/// The arithmetic of one step.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub flops: f64,
    /// What all ranks together could do in a second.
    pub peak_flops: f64,
}

impl Utilisation {
    /// Every rank must call it.
    pub fn measure(world: &World, dtype: DType) -> Result<Utilisation> {
        Ok(Utilisation { peak_flops: peak_flops_of_all(world, dtype)?, counts: HashMap::new() })
    }

    /// `None` for a loss that has no products, or that cannot be traced apart from its mesh, and if
    /// the peak is unknown.
    pub fn work<M: Tree, B: Tree, O>(
        &mut self,
        recipe: &Recipe<M, B, O>,
        model: &M,
        batch: &B,
    ) -> Option<Work> {
        if self.counts.len() >= MOST_KINDS {
            self.counts.clear();
        }
        let shapes = batch.leaves().into_iter().map(|(_, it)| it.shape().clone()).collect();
        let loss = |model: &M, batch: &B, key| (recipe.loss)(model, batch, Some(key));
        let count = || model_flops(|mesh| trace_loss(mesh, model, batch, recipe.dtype, loss)).ok();
        let flops = self
            .counts
            .entry(shapes)
            .or_insert_with(count)
            .filter(|&it| it > 0.0 && self.peak_flops > 0.0)?;
        Some(Work { flops, peak_flops: self.peak_flops })
    }
}
