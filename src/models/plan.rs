//! The hand-written plans of all families, from the names of a mesh's axes.

use crate::errors::invalid;
use crate::{Mesh, Plan, Result};

/// Gives each mesh axis the role that it is named after. `shards` are those of a `tensor` axis.
/// A pipeline shares out `parts` evenly, which are the paths of the model in the order of their use.
pub(super) fn plan_by_axis_names(
    mesh: &Mesh,
    shards: &[(&str, usize)],
    parts: &[Vec<String>],
) -> Result<Plan> {
    let mut axes = mesh.names().iter().zip(mesh.sizes());
    axes.try_fold(Plan::new(mesh), |plan, (axis, &ranks)| match axis_kind(axis) {
        "data" => plan.data(axis),
        "fsdp" => plan.fsdp(axis),
        "tensor" => plan.tensor(axis, shards),
        "pipeline" => {
            let stage = |index: usize| index * ranks.min(parts.len()) / parts.len();
            let stages = parts.iter().enumerate().flat_map(|(index, paths)| {
                paths.iter().map(move |path| (path.as_str(), stage(index)))
            });
            plan.pipeline(axis, &Vec::from_iter(stages))
        }
        _ => Err(invalid(format!(
            "a mesh axis must be `data`, `fsdp`, `tensor` or `pipeline`, not `{axis}`"
        ))),
    })
}

/// The paths of so many layers, of which the last also has the model's `ending`.
pub(super) fn layer_paths(prefix: &str, layers: usize, ending: &[&str]) -> Vec<Vec<String>> {
    let mut parts = Vec::from_iter((0..layers).map(|layer| vec![format!("{prefix}.{layer}")]));
    parts.last_mut().into_iter().for_each(|it| it.extend(ending.iter().map(|it| it.to_string())));
    parts
}

/// What an axis is named after. The planner calls a second axis of one kind `tensor2`, for example.
pub(crate) fn axis_kind(name: &str) -> &str {
    name.strip_suffix('2').filter(|&kind| kind != "pipeline").unwrap_or(name)
}
