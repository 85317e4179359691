//! The figures of a plan and of its rivals, and their JSON.

use oarlock_plan::PlanSpec;
use serde_json::{Map, Value, json};

use crate::{Prediction, Shape};

/// All that is shown of a plan.
pub(super) struct Report {
    /// The model, the batch and the cluster, in words.
    pub subject: String,
    pub memory_limit: u64,
    pub chosen: Costed,
    /// The plain plans, each on all ranks.
    pub others: Vec<Costed>,
    /// The model's tensors, in its own order.
    pub parameters: Vec<(String, Shape)>,
}

pub(super) struct Costed {
    pub name: &'static str,
    pub spec: PlanSpec,
    pub prediction: Prediction,
}

impl Report {
    pub fn fits(&self, plan: &Costed) -> bool {
        plan.prediction.peak_bytes <= self.memory_limit
    }

    pub fn json(&self) -> Value {
        let figures = |plan @ Costed { spec, prediction, .. }: &Costed| {
            let mut value = json!(prediction);
            value["mesh"] =
                Map::from_iter(spec.mesh.iter().map(|axis| (axis.name.clone(), axis.size.into())))
                    .into();
            value["virtual_stages"] = spec.virtual_stages.into();
            value["micro_batches"] = spec.micro_batches.into();
            value["fits"] = self.fits(plan).into();
            value
        };
        let (mut value, spec) = (figures(&self.chosen), &self.chosen.spec);
        value["axes"] = spec.mesh.iter().map(|axis| &*axis.name).collect();
        (value["memory_limit"], value["recompute"]) =
            (self.memory_limit.into(), json!(spec.recompute));
        value["exact"] = (!spec.is_approximate).into();
        value["parameters"] = json!(spec.parameters);
        value["plain"] =
            Map::from_iter(self.others.iter().map(|it| (it.name.to_owned(), figures(it)))).into();
        value
    }
}
