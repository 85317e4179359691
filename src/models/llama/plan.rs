use super::config::Config;
use crate::models::family::TensorShards;
use crate::models::plan::PlanBuilder;
use crate::{Mesh, Plan, Result};

/// The plan for a mesh whose axes are named after the roles of a [`PlanBuilder`], in any mix.
pub fn plan(mesh: &Mesh, config: &Config) -> Result<Plan> {
    PlanBuilder::new(mesh).family("", config).build()
}

impl TensorShards for Config {
    fn tensor_shards(&self, ranks: usize) -> Vec<(&'static str, usize)> {
        let Config { groups, heads, biases, .. } = *self;
        // Attention is cut by key/value groups. Where it keeps more ranks busy, it is cut by the
        // heads within each group, and every rank computes the keys and values.
        let by_heads = groups < ranks.min(heads / groups.max(1));
        let head_dim = usize::from(by_heads);

        // The MLP, and each expert, is cut along its intermediate dimension.
        let (has_mlps, has_experts) =
            (self.sparse_layers() < self.layers, self.sparse_layers() > 0);
        let shards = [
            ("layers.*.self_attn.q_proj.weight", head_dim, true),
            ("layers.*.self_attn.q_proj.bias", head_dim, biases.attention_inputs),
            ("layers.*.self_attn.k_proj.weight", 0, !by_heads),
            ("layers.*.self_attn.k_proj.bias", 0, !by_heads && biases.attention_inputs),
            ("layers.*.self_attn.v_proj.weight", 0, !by_heads),
            ("layers.*.self_attn.v_proj.bias", 0, !by_heads && biases.attention_inputs),
            ("layers.*.self_attn.o_proj.weight", 1 + head_dim, true),
            ("layers.*.mlp.gate_proj.weight", 0, has_mlps),
            ("layers.*.mlp.gate_proj.bias", 0, biases.mlp),
            ("layers.*.mlp.up_proj.weight", 0, has_mlps),
            ("layers.*.mlp.up_proj.bias", 0, biases.mlp),
            ("layers.*.mlp.down_proj.weight", 1, has_mlps),
            ("layers.*.mlp.experts.gate_proj.weight", 1, has_experts),
            ("layers.*.mlp.experts.up_proj.weight", 1, has_experts),
            ("layers.*.mlp.experts.down_proj.weight", 2, has_experts),
        ];
        shards.into_iter().filter_map(|(path, dim, used)| used.then_some((path, dim))).collect()
    }
}
