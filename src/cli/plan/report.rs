//! The figures of a plan and of its rivals, and their JSON.

use oarlock_plan::{Activations, Parameter, Placements, PlanSpec};
use serde_json::{Map, Value, json};

use crate::models::axis_kind;
use crate::{Prediction, Replicate, Shape, Shard};

/// All that is shown of a plan.
pub(super) struct Report {
    /// The model, the batch and the cluster, in words.
    pub subject: String,
    pub memory_limit: u64,
    /// Those of a step.
    pub tokens: f64,
    pub model_flops: f64,
    /// What one rank can do in a second.
    pub peak_flops: f64,
    pub ranks_per_host: usize,
    /// What is assumed of the experts, if the model has any.
    pub imbalance: Option<f64>,
    pub chosen: Costed,
    /// The plain plans, each on all ranks.
    pub others: Vec<Costed>,
    /// What the gradients of a micro-batch need, whether it is kept or recomputed.
    pub activations: Vec<Activations>,
    /// The model's tensors, in its own order.
    pub parameters: Vec<(String, Shape)>,
}

pub(super) struct Costed {
    pub name: &'static str,
    pub spec: PlanSpec,
    pub prediction: Prediction,
}

impl Report {
    /// The chosen one comes first.
    pub fn plans(&self) -> impl Iterator<Item = &Costed> {
        [&self.chosen].into_iter().chain(&self.others)
    }

    pub fn fits(&self, plan: &Costed) -> bool {
        plan.prediction.peak_bytes <= self.memory_limit
    }

    pub fn tokens_per_second(&self, plan: &Costed) -> f64 {
        self.tokens / plan.prediction.step_seconds
    }

    /// Model FLOPs utilisation: the share of all ranks' peak that goes to model FLOPs.
    pub fn mfu(&self, Costed { spec, prediction, .. }: &Costed) -> f64 {
        self.model_flops / (prediction.step_seconds * self.peak_flops * spec.ranks() as f64)
    }

    /// The bytes of each kind at the chosen plan's peak.
    pub fn memory(&self) -> [(&'static str, u64); 6] {
        let memory = &self.chosen.prediction.memory;
        [
            ("parameters", memory.parameters),
            ("gradients", memory.gradients),
            ("optimizer state", memory.optimizer_state),
            ("activations", memory.activations),
            ("transfers and temporaries", memory.temporaries),
            ("reserve", memory.reserve),
        ]
    }

    /// Whether the ranks along an axis of the chosen plan are on several hosts.
    pub fn crosses_hosts(&self, axis: usize) -> bool {
        let spec = &self.chosen.spec;
        let block: usize = spec.mesh[axis..].iter().map(|it| it.size).product();
        let is_nested = self.ranks_per_host.is_multiple_of(block);
        spec.mesh[axis].size > 1 && spec.ranks() > self.ranks_per_host && !is_nested
    }

    /// What an axis of the chosen plan shards, in words.
    pub fn sharded_by(&self, axis: usize) -> String {
        let spec = &self.chosen.spec;
        let (name, batch) = (&spec.mesh[axis].name, spec.batch.0[axis]);
        let has_experts = |it: &Activations| it.expert_dim.map(Shard) == Some(it.placements[axis]);
        let facts = [
            (spec.pipeline.as_ref() == Some(name), "layers"),
            (batch == Shard(0) || ["data", "fsdp"].contains(&axis_kind(name)), "rows"),
            (batch == Shard(1) || axis_kind(name) == "context", "positions"),
            (self.activations.iter().any(has_experts), "experts"),
        ];
        let facts = facts.into_iter().filter(|it| it.0).map(|it| it.1.to_owned());
        let weights = |prefix: &str, counts: &dyn Fn(&Parameter) -> bool| {
            let size = |(_, shape): &(String, Shape)| shape.numel() as f64;
            let all = || self.parameters.iter();
            let counted = all().filter(|it| spec.parameters.get(&it.0).is_some_and(counts));
            let share = counted.map(size).sum::<f64>() / all().map(size).sum::<f64>();
            (share >= 0.005).then(|| format!("{prefix}{:.0}% of the weights", 100.0 * share))
        };
        let used = weights("", &|it| it.compute.0[axis] != Replicate);
        let stored = weights("the storage of ", &|it| it.stored.0[axis] != it.compute.0[axis]);
        match Vec::from_iter(facts.chain(used).chain(stored)) {
            all if all.is_empty() || spec.mesh[axis].size == 1 => "nothing".to_owned(),
            all => all.join(", "),
        }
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
            value["tokens_per_s"] = self.tokens_per_second(plan).into();
            value["flops_per_s"] = (self.model_flops / prediction.step_seconds).into();
            value["mfu"] = self.mfu(plan).into();
            value
        };
        let activation = |it: &Activations| {
            json!({
                "ops": it.ops,
                "count": it.count,
                "dtype": it.dtype.to_string(),
                "shape": &it.shape[..],
                "placements": Placements(it.placements.clone()),
                "expert_dim": it.expert_dim,
                "bytes": it.bytes,
            })
        };
        let (mut value, spec) = (figures(&self.chosen), &self.chosen.spec);
        value["axes"] = spec.mesh.iter().map(|axis| &*axis.name).collect();
        (value["memory_limit"], value["recompute"]) =
            (self.memory_limit.into(), json!(spec.recompute));
        value["exact"] = (!spec.is_approximate).into();
        value["model_flops"] = self.model_flops.into();
        value["peak_flops_per_s"] = self.peak_flops.into();
        value["expert_imbalance"] = self.imbalance.into();
        value["batch"] = json!(spec.batch);
        value["activations"] = self.activations.iter().map(activation).collect();
        value["parameters"] = json!(spec.parameters);
        value["plain"] =
            Map::from_iter(self.others.iter().map(|it| (it.name.to_owned(), figures(it)))).into();
        value
    }
}
