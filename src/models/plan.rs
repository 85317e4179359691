//! The hand-written plans of all families, from the names of a mesh's axes.

use super::family::{Family, Outline};
use crate::errors::invalid;
use crate::hub::{HEAD, WeightKind};
use crate::{Mesh, Plan, Result, join_path};

/// Makes a [`Plan`] for a struct that has pretrained models among its fields.
///
/// Each mesh axis has the role that it is named after: `data`, `fsdp`, `context`, `expert`,
/// `tensor` or `pipeline`. So the same calls serve any mesh. Parameters that no call names are whole
/// along an `expert` or `tensor` axis, and on the first stage of a pipeline.
#[derive(Debug, Clone)]
#[must_use]
pub struct PlanBuilder {
    mesh: Mesh,
    shards: Vec<(String, usize)>,
    experts: Vec<String>,
    stages: Vec<(String, usize)>,
}

impl PlanBuilder {
    /// Starts a plan for this mesh.
    pub fn new(mesh: &Mesh) -> PlanBuilder {
        PlanBuilder {
            mesh: mesh.clone(),
            shards: Vec::new(),
            experts: Vec::new(),
            stages: Vec::new(),
        }
    }

    /// Shards a parameter's dimension `dim` along a `tensor` axis, as [`Plan::tensor`] does.
    pub fn shard(mut self, pattern: &str, dim: usize) -> PlanBuilder {
        self.shards.push((pattern.to_owned(), dim));
        self
    }

    /// Shards a parameter's first dimension along an `expert` axis, as [`Plan::expert`] does.
    pub fn experts(mut self, pattern: &str) -> PlanBuilder {
        self.experts.push(pattern.to_owned());
        self
    }

    /// Puts the part at `path`, such as a head, on the last stage of a pipeline.
    pub fn last_stage(mut self, path: &str) -> PlanBuilder {
        self.stages.push((path.to_owned(), self.ranks("pipeline") - 1));
        self
    }

    /// The plan. It fails if an axis has a name that is no role.
    pub fn build(&self) -> Result<Plan> {
        let [shards, stages] = [&self.shards, &self.stages]
            .map(|entries| Vec::from_iter(entries.iter().map(|(path, it)| (path.as_str(), *it))));
        let experts = Vec::from_iter(self.experts.iter().map(String::as_str));
        let mut axes = self.mesh.names().iter();
        axes.try_fold(Plan::new(&self.mesh), |plan, axis| match axis_kind(axis) {
            "data" => plan.data(axis),
            "fsdp" => plan.fsdp(axis),
            "context" => plan.context(axis),
            "expert" => plan.expert(axis, &experts),
            "tensor" => plan.tensor(axis, &shards),
            "pipeline" => plan.pipeline(axis, &stages),
            _ => Err(invalid(format!(
                "a mesh axis must be `data`, `fsdp`, `context`, `expert`, `tensor` or `pipeline`, not `{axis}`"
            ))),
        })
    }

    pub(super) fn family(mut self, path: &str, family: &dyn Family) -> PlanBuilder {
        let Outline { names, adaptation, tied, layers: (_, layers), .. } = family.outline();
        let head = (!tied).then_some(HEAD);
        // The embedding and the head are cut by vocabulary.
        let tables = head.into_iter().chain([names.embedding]).map(|weight| (weight, 0));
        for (weight, dim) in tables.chain(family.tensor_shards(self.ranks("tensor"))) {
            let factors = adaptation.map(|it| it.tensor_shards(weight, dim)).unwrap_or_default();
            let shards = [(weight.to_owned(), dim)].into_iter().chain(factors);
            self.shards.extend(shards.map(|(pattern, dim)| (join_path(path, pattern), dim)));
            if names.listed_kind(weight) == Some(WeightKind::Experts) {
                let factors = adaptation.map(|it| it.factors(weight)).unwrap_or_default();
                let patterns = factors.iter().map(String::as_str).chain([weight]);
                self.experts.extend(patterns.map(|it| join_path(path, it)));
            }
        }

        let layers = layers.max(1);
        let stages = self.ranks("pipeline").min(layers);
        let layer = |index| (format!("{}.{index}", names.layers), index * stages / layers);
        let ending = head.into_iter().chain([names.final_norm]).map(|it| (it.into(), stages - 1));
        let parts = (0..layers).map(layer).chain(ending);
        self.stages.extend(parts.map(|(part, stage)| (join_path(path, part), stage)));
        self
    }

    fn ranks(&self, kind: &str) -> usize {
        let axes = self.mesh.names().iter().zip(self.mesh.sizes());
        axes.filter(|(name, _)| axis_kind(name) == kind).map(|(_, ranks)| ranks).product()
    }
}

/// What an axis is named after. The planner calls a second axis of one kind `tensor2`, for example.
pub(crate) fn axis_kind(name: &str) -> &str {
    name.strip_suffix(|it| ('2'..='9').contains(&it))
        .filter(|&kind| kind != "pipeline")
        .unwrap_or(name)
}
