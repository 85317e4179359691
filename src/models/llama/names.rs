use crate::hub::Names;
use crate::hub::WeightKind::Linear;

pub(super) const ARCHITECTURES: [(&str, &str); 3] = [
    ("llama", "LlamaForCausalLM"),
    ("mistral", "MistralForCausalLM"),
    ("qwen2", "Qwen2ForCausalLM"),
];

pub(super) const NAMES: Names = Names {
    base: "model.",
    embedding: "embed_tokens.weight",
    layers: "layers",
    final_norm: "norm",
    matrices: &[
        ("q_proj.weight", Linear { row_dims: 3, inputs_first: false }),
        ("k_proj.weight", Linear { row_dims: 2, inputs_first: false }),
        ("v_proj.weight", Linear { row_dims: 2, inputs_first: false }),
        ("o_proj.weight", Linear { row_dims: 1, inputs_first: false }),
        ("gate_proj.weight", Linear { row_dims: 1, inputs_first: false }),
        ("up_proj.weight", Linear { row_dims: 1, inputs_first: false }),
        ("down_proj.weight", Linear { row_dims: 1, inputs_first: false }),
    ],
    buffers: &["rotary_emb.inv_freq"],
};
