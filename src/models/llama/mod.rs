//! The Llama family. This file has only its mathematics; [`plan`] says where its tensors lie.

mod config;
mod plan;
mod rope;

pub use config::{Biases, Config};
pub use plan::plan;
pub use rope::RopeScaling;

use super::cache::{Cache, Past, Positions};
use crate::errors::invalid;
use crate::nn::{Embedding, Init, Params, RmsNorm, Rotary, Rotation};
use crate::{Attention, Key, Result, Tensor, Tree, einsum};

/// A Llama language model. Its parameters have the paths that Hugging Face gives them.
#[derive(Debug, Clone, Tree)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    /// Absent when the output layer is tied to `embed_tokens`.
    lm_head: Option<Embedding>,
    #[tree(skip)]
    rotary: Rotary,
    #[tree(skip)]
    config: Config,
}

#[derive(Debug, Clone, Tree)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Debug, Clone, Tree)]
struct SelfAttention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
}

#[derive(Debug, Clone, Tree)]
struct Mlp {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
}

/// An affine map whose weight has the output's dimensions first, as Llama's files do.
#[derive(Debug, Clone, Tree)]
struct Projection {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Llama {
    /// Draws or loads the parameters.
    pub fn new(params: &Params, config: &Config) -> Result<Llama> {
        config.check().and_then(|()| config.check_scale()).map_err(invalid)?;
        if params.at("layers").at(config.layers).stores("input_layernorm.weight") {
            return Err(invalid(format!(
                "the weights have more blocks than `num_hidden_layers` ({})",
                config.layers
            )));
        }
        let init = Init::Normal(config.init_deviation);
        let table = |name| Embedding::new(&params.at(name), config.vocabulary, config.width, init);
        let block = |layer| Block::new(&params.at("layers").at(layer), config);
        let tied = params.ties_head(config.tied)?;
        params.accounted_for(Llama {
            embed_tokens: table("embed_tokens")?,
            layers: (0..config.layers).map(block).collect::<Result<_>>()?,
            norm: RmsNorm::new(&params.at("norm"), config.width, config.eps)?,
            lm_head: (!tied).then(|| table("lm_head")).transpose()?,
            rotary: config.rope_scaling.rotary(config.head_width, config.rope_base),
            config: config.clone(),
        })
    }

    /// Maps tokens `[batch, position]` to the next token's logits `[batch, position, vocabulary]`.
    /// With a key, it applies dropout, as for training.
    pub fn logits(&self, tokens: &Tensor, key: Option<Key>) -> Result<Tensor> {
        self.scores(&self.states(tokens, key, &mut Cache::off())?)
    }

    /// What the blocks make of `tokens`, which follow those in the cache.
    pub(super) fn states(
        &self,
        tokens: &Tensor,
        key: Option<Key>,
        cache: &mut Cache,
    ) -> Result<Tensor> {
        let positions = match cache.positions(tokens, self.config.positions)? {
            Positions::First(length) => tokens.mesh().replicated().arange(length)?,
            Positions::At(positions) => positions,
        };
        let dropout = if key.is_some() { self.config.dropout } else { 0.0 };
        let key = key.unwrap_or(Key::new(0));

        let mut x = self.embed(tokens)?;
        let rotation = self.rotary.at(&positions, x.dtype())?;
        for (layer, block) in self.layers.iter().enumerate() {
            let options = Attention::causal().with_dropout(dropout, key.at(layer as u64));
            x = block.forward(x, &rotation, options, cache.past(layer))?;
        }
        Ok(x)
    }

    pub(super) fn scores(&self, states: &Tensor) -> Result<Tensor> {
        self.lm_head.as_ref().unwrap_or(&self.embed_tokens).scores(&self.norm.forward(states)?)
    }

    pub(super) fn tokens_and_positions(&self) -> (&Tensor, usize) {
        (&self.embed_tokens.weight, self.config.positions)
    }

    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.embed_tokens.forward(tokens)?;
        match self.config.padding {
            Some(padding) => tokens.eq(i64::from(padding))?.unsqueeze(-1)?.select(x.detach(), x),
            None => Ok(x),
        }
    }
}

impl Block {
    fn new(params: &Params, config: &Config) -> Result<Block> {
        let Config { width, hidden, groups, head_width, eps, biases, .. } = *config;
        let init = Init::Normal(config.init_deviation);
        let project = |path, input: &[usize], output: &[usize], biased| {
            Projection::new(&params.at(path), input, output, biased, init)
        };
        let (queries, keys) = ([groups, config.heads / groups, head_width], [groups, head_width]);
        let norm = |name| RmsNorm::new(&params.at(name), width, eps);
        Ok(Block {
            input_layernorm: norm("input_layernorm")?,
            self_attn: SelfAttention {
                q_proj: project("self_attn.q_proj", &[width], &queries, biases.attention_inputs)?,
                k_proj: project("self_attn.k_proj", &[width], &keys, biases.attention_inputs)?,
                v_proj: project("self_attn.v_proj", &[width], &keys, biases.attention_inputs)?,
                o_proj: project("self_attn.o_proj", &queries, &[width], biases.attention_output)?,
            },
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: Mlp {
                gate_proj: project("mlp.gate_proj", &[width], &[hidden], biases.mlp)?,
                up_proj: project("mlp.up_proj", &[width], &[hidden], biases.mlp)?,
                down_proj: project("mlp.down_proj", &[hidden], &[width], biases.mlp)?,
            },
        })
    }

    fn forward(
        &self,
        x: Tensor,
        rotation: &Rotation,
        options: Attention,
        past: Past,
    ) -> Result<Tensor> {
        let normed = self.input_layernorm.forward(&x)?;
        let x = (x + self.self_attn.forward(&normed, rotation, options, past))?;
        let transformed = self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)?;
        x + transformed
    }
}

impl SelfAttention {
    /// The letters are batch, position (t), width, key/value group, head in it, and head width (d).
    fn forward(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        options: Attention,
        past: Past,
    ) -> Result<Tensor> {
        let q = self.q_proj.forward("btw,ghdw->btghd", x)?.permute([0, 2, 3, 1, 4])?;
        let k = self.k_proj.forward("btw,gdw->btgd", x)?.transpose(1, 2)?;
        let v = self.v_proj.forward("btw,gdw->btgd", x)?.transpose(1, 2)?;
        let q = rotation.apply(&q)?;
        let [k, v] = past.extended(rotation.apply(&k)?, v)?;
        let attended = q.attention(&k, &v, options)?;
        self.o_proj.forward("bghtd,wghd->btw", &attended)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        const EQUATION: &str = "bti,oi->bto";
        let gate = self.gate_proj.forward(EQUATION, x)?.silu()?;
        self.down_proj.forward(EQUATION, &(gate * self.up_proj.forward(EQUATION, x))?)
    }
}

impl Projection {
    fn new(
        params: &Params,
        input: &[usize],
        output: &[usize],
        biased: bool,
        init: Init,
    ) -> Result<Projection> {
        Ok(Projection {
            weight: params.get("weight", [output, input].concat(), init)?,
            bias: biased.then(|| params.get("bias", output, Init::Constant(0.0))).transpose()?,
        })
    }

    /// The result of `equation` must end in the output's dimensions.
    fn forward(&self, equation: &str, x: &Tensor) -> Result<Tensor> {
        let product = einsum(equation, x, &self.weight)?;
        match &self.bias {
            Some(bias) => product + bias,
            None => Ok(product),
        }
    }
}
