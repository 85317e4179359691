use super::Config;
use crate::models::plan::{layer_paths, plan_by_axis_names};
use crate::{Mesh, Plan, Result};

/// The plan for a mesh whose axes are named `data`, `fsdp`, `tensor` or `pipeline`, in any mix.
pub fn plan(mesh: &Mesh, config: &Config) -> Result<Plan> {
    // Attention is cut by heads, the MLP by its hidden columns, and the tables by vocabulary.
    let mut shards = vec![
        ("wte.weight", 0),
        ("h.*.attn.c_attn.weight", 2),
        ("h.*.attn.c_attn.bias", 1),
        ("h.*.attn.c_proj.weight", 0),
        ("h.*.mlp.c_fc.weight", 1),
        ("h.*.mlp.c_fc.bias", 0),
        ("h.*.mlp.c_proj.weight", 0),
    ];
    shards.extend((!config.tied).then_some(("lm_head.weight", 0)));
    let ending = if config.tied { &["ln_f"][..] } else { &["ln_f", "lm_head"] };
    plan_by_axis_names(mesh, &shards, &layer_paths("h", config.layers, ending))
}
