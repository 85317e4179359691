//! The plan of a training run. A run that resumes keeps the planner's earlier choice, and with it
//! the same bits.

use std::path::Path;

use indicatif::HumanBytes;
use oarlock_plan::PlanSpec;
use serde_json::{Value, json};

use super::options::Options;
use super::placement;
use crate::models::ModelConfig;
use crate::planner::{free_bytes, measured, typical};
use crate::{Checkpoint, DType, Error, ErrorKind, Result, Tree, World};

pub(super) struct Planned {
    pub spec: PlanSpec,
    /// All that the planner was asked, or null if it was not.
    question: Value,
}

impl Planned {
    pub fn new(
        world: &World,
        options: &Options,
        config: &ModelConfig,
        shape: [usize; 2],
    ) -> Result<Planned> {
        let (placement, dtype, ranks) =
            (&options.placement, DType::from(options.dtype), world.size());
        let step = placement::step(config, shape, dtype)?;
        let question = placement.is_auto().then(|| {
            let is_gpipe = placement.schedule() == crate::PipelineSchedule::GPipe;
            let choices =
                (placement.memory_limit, placement.micro_batches, is_gpipe, options.dropout);
            json!([ranks, shape, dtype.name(), world.device().is_host(), choices])
        });
        let directory = options.recovery.checkpoint_dir.as_deref();
        let earlier = directory
            .zip(question.as_ref())
            .and_then(|(it, question)| earlier(world, it, question));
        let paths = Vec::from_iter(step.model.leaves().into_iter().map(|(path, _)| path));
        let fits = |it: &PlanSpec| {
            it.parameters.len() == paths.len()
                && paths.iter().all(|path| it.parameters.contains_key(path))
        };
        let choose = || {
            let request = || Ok(placement.request(measured(world)?, ranks, free_bytes(world)?));
            placement.spec((config, &step, shape[0]), (ranks, typical(world)), request)
        };
        let spec = earlier.filter(fits).map_or_else(choose, Ok)?;
        if let Some(limit) = placement.memory_limit.filter(|_| !placement.is_auto()) {
            let peak =
                placement.request(typical(world), ranks, limit).predict(&step, &spec)?.peak_bytes;
            if peak > limit {
                let (peak, limit) = (HumanBytes(peak), HumanBytes(limit));
                let message = format!(
                    "this plan needs about {peak} a rank, over the --memory-limit of {limit}; try --parallel auto"
                );
                return Err(Error::new(ErrorKind::Device, message));
            }
        }
        Ok(Planned { spec, question: question.unwrap_or_default() })
    }

    /// What a checkpoint stores.
    pub fn record(&self) -> Value {
        json!({ "question": self.question, "plan": self.spec.to_value() })
    }

    /// What the mesh does not say of the plan.
    pub fn remarks(&self) -> String {
        let counts = [
            (self.spec.micro_batches, 1, "micro-batches"),
            (self.spec.recompute.len(), 0, "segments recomputed"),
        ];
        counts
            .iter()
            .filter(|it| it.0 > it.1)
            .map(|(count, _, what)| format!(", {count} {what}"))
            .collect()
    }
}

/// The plan of the newest checkpoint that opens, if that answered the same question. Whatever is
/// wrong with the directory is for resuming to report.
fn earlier(world: &World, directory: &Path, question: &Value) -> Option<PlanSpec> {
    let metadata: Value = Checkpoint::peek(world, directory)?.metadata().ok()?;
    let planned = &metadata["planned"];
    (planned["question"] == *question)
        .then(|| PlanSpec::from_value(planned["plan"].clone()).ok())?
}
