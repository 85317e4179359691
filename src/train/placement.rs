//! The plan of a run. A run that resumes keeps the planner's earlier choice, and with it the same bits.

use oarlock_plan::{PlanSpec, Workload};
use serde_json::{Value, json};

use crate::Checkpoints;

/// The plan of the newest checkpoint that opens, if the planner was asked the same `question` for
/// it, and it still fits the model. Whatever is wrong with the directory is for resuming to report.
pub(super) fn earlier(
    checkpoints: &Checkpoints,
    question: &Value,
    workload: &dyn Workload,
) -> Option<PlanSpec> {
    let metadata: Value = checkpoints.newest()?.metadata().ok()?;
    let planned = Some(&metadata["planned"]).filter(|it| it["question"] == *question)?;
    let spec = PlanSpec::from_value(planned["plan"].clone()).ok()?;
    let mut paths = workload.parameters();
    paths.sort();
    spec.parameters.keys().eq(&paths).then_some(spec)
}

/// What a checkpoint stores. The question is null if the planner was not asked.
pub(super) fn record(question: Value, spec: &PlanSpec) -> Value {
    json!({ "question": question, "plan": spec.to_value() })
}

/// What the mesh does not say of the plan.
pub(super) fn remarks(spec: &PlanSpec) -> String {
    let counts = [
        (spec.micro_batches, 1, "micro-batches"),
        (spec.virtual_stages, 1, "stages on each rank"),
        (spec.recompute.len(), 0, "segments recomputed"),
    ];
    counts
        .iter()
        .filter(|it| it.0 > it.1)
        .map(|(count, _, what)| format!(", {count} {what}"))
        .collect()
}
