use super::Config;
use crate::models::plan::{axis_kind, layer_paths, plan_by_axis_names};
use crate::{Mesh, Plan, Result};

/// The plan for a mesh whose axes are named `data`, `fsdp`, `tensor` or `pipeline`, in any mix.
pub fn plan(mesh: &Mesh, config: &Config) -> Result<Plan> {
    let Config { groups, heads, biases, .. } = *config;
    let axes = mesh.names().iter().zip(mesh.sizes());
    let ranks: usize =
        axes.filter(|(name, _)| axis_kind(name) == "tensor").map(|it| it.1).product();
    // Attention is cut by key/value groups. Where it keeps more ranks busy, it is cut by the
    // heads within each group, and every rank computes the keys and values.
    let by_heads = groups < ranks.min(heads / groups.max(1));
    let head_dim = usize::from(by_heads);

    // The MLP is cut by its hidden columns, and the tables by vocabulary.
    let shards = [
        ("embed_tokens.weight", 0, true),
        ("layers.*.self_attn.q_proj.weight", head_dim, true),
        ("layers.*.self_attn.q_proj.bias", head_dim, biases.attention_inputs),
        ("layers.*.self_attn.k_proj.weight", 0, !by_heads),
        ("layers.*.self_attn.k_proj.bias", 0, !by_heads && biases.attention_inputs),
        ("layers.*.self_attn.v_proj.weight", 0, !by_heads),
        ("layers.*.self_attn.v_proj.bias", 0, !by_heads && biases.attention_inputs),
        ("layers.*.self_attn.o_proj.weight", 1 + head_dim, true),
        ("layers.*.mlp.gate_proj.weight", 0, true),
        ("layers.*.mlp.gate_proj.bias", 0, biases.mlp),
        ("layers.*.mlp.up_proj.weight", 0, true),
        ("layers.*.mlp.up_proj.bias", 0, biases.mlp),
        ("layers.*.mlp.down_proj.weight", 1, true),
        ("lm_head.weight", 0, !config.tied),
    ];
    let shards = shards.into_iter().filter_map(|(path, dim, used)| used.then_some((path, dim)));
    let ending = if config.tied { &["norm"][..] } else { &["norm", "lm_head"] };
    plan_by_axis_names(mesh, &Vec::from_iter(shards), &layer_paths("layers", config.layers, ending))
}
