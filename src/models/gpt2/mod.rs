//! GPT-2. This file has only its mathematics; [`plan`] says where its tensors lie.

mod config;
mod plan;

pub use config::{Config, Dropout};
pub use plan::plan;

use super::cache::{Cache, Past, Positions};
use crate::errors::invalid;
use crate::nn::{Embedding, Init, LayerNorm, Linear, Params};
use crate::{Attention, Key, Result, Tensor, Tree};

/// A GPT-2 language model. Its parameters have the paths that Hugging Face gives them.
#[derive(Debug, Clone, Tree)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    /// Absent when the output layer is tied to `wte`.
    lm_head: Option<Embedding>,
    #[tree(skip)]
    dropout: Dropout,
}

#[derive(Debug, Clone, Tree)]
struct Block {
    ln_1: LayerNorm,
    attn: SelfAttention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

#[derive(Debug, Clone, Tree)]
struct SelfAttention {
    c_attn: Linear,
    c_proj: Linear,
}

#[derive(Debug, Clone, Tree)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

impl Gpt2 {
    /// Draws or loads the parameters.
    pub fn new(params: &Params, config: &Config) -> Result<Gpt2> {
        config.check().and_then(|()| config.check_scale()).map_err(invalid)?;
        if params.at("h").at(config.layers).stores("ln_1.weight") {
            return Err(invalid(format!(
                "the weights have more blocks than `n_layer` ({})",
                config.layers
            )));
        }
        let init = Init::Normal(config.init_deviation);
        let table = |name, rows| Embedding::new(&params.at(name), rows, config.width, init);
        let block = |layer| Block::new(&params.at("h").at(layer), config);
        let tied = params.ties_head(config.tied)?;
        params.accounted_for(Gpt2 {
            wte: table("wte", config.vocabulary)?,
            wpe: table("wpe", config.positions)?,
            h: (0..config.layers).map(block).collect::<Result<_>>()?,
            ln_f: LayerNorm::new(&params.at("ln_f"), config.width, config.eps)?,
            lm_head: (!tied).then(|| table("lm_head", config.vocabulary)).transpose()?,
            dropout: config.dropout,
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
        let dropout = if key.is_some() { self.dropout } else { Dropout::everywhere(0.0) };
        let [embedding_key, block_keys] = key.unwrap_or(Key::new(0)).split();

        let positions = match cache.positions(tokens, self.wpe.weight.shape()[0])? {
            Positions::First(length) => self.wpe.weight.slice(0, ..length as isize)?,
            Positions::At(positions) => self.wpe.forward(&positions)?,
        };
        let mut x =
            (self.wte.forward(tokens)? + positions)?.dropout(dropout.embedding, embedding_key)?;
        for (layer, block) in self.h.iter().enumerate() {
            x = block.forward(x, dropout, block_keys.at(layer as u64), cache.past(layer))?;
        }
        Ok(x)
    }

    pub(super) fn scores(&self, states: &Tensor) -> Result<Tensor> {
        self.lm_head.as_ref().unwrap_or(&self.wte).scores(&self.ln_f.forward(states)?)
    }

    pub(super) fn tokens_and_positions(&self) -> (&Tensor, usize) {
        (&self.wte.weight, self.wpe.weight.shape()[0])
    }
}

impl Block {
    fn new(params: &Params, config: &Config) -> Result<Block> {
        let Config { width, heads, eps, .. } = *config;
        let (head_width, hidden) =
            (width / heads, config.hidden.unwrap_or(width.saturating_mul(4)));
        let init = Init::Normal(config.init_deviation);
        // Layers that add to the residual stream start smaller, the more of them there are.
        let residual_init =
            Init::Normal(config.init_deviation / (2.0 * config.layers as f64).sqrt());
        let (attn, mlp) = (params.at("attn"), params.at("mlp"));
        Ok(Block {
            ln_1: LayerNorm::new(&params.at("ln_1"), width, eps)?,
            attn: SelfAttention {
                c_attn: Linear::new(&attn.at("c_attn"), &[width], &[3, heads, head_width], init)?,
                c_proj: Linear::new(
                    &attn.at("c_proj"),
                    &[heads, head_width],
                    &[width],
                    residual_init,
                )?,
            },
            ln_2: LayerNorm::new(&params.at("ln_2"), width, eps)?,
            mlp: Mlp {
                c_fc: Linear::new(&mlp.at("c_fc"), &[width], &[hidden], init)?,
                c_proj: Linear::new(&mlp.at("c_proj"), &[hidden], &[width], residual_init)?,
            },
        })
    }

    fn forward(&self, x: Tensor, dropout: Dropout, key: Key, past: Past) -> Result<Tensor> {
        let [scores_key, attn_key, mlp_key] = key.split();
        let options = Attention::causal().with_dropout(dropout.attention, scores_key);
        let attended = self.attn.forward(&self.ln_1.forward(&x)?, options, past)?;
        let x = (x + attended.dropout(dropout.residual, attn_key))?;
        let transformed = self.mlp.forward(&self.ln_2.forward(&x)?)?;
        x + transformed.dropout(dropout.residual, mlp_key)
    }
}

impl SelfAttention {
    fn forward(&self, x: &Tensor, options: Attention, past: Past) -> Result<Tensor> {
        // Each is [batch, head, position, head width].
        let [q, k, v] = self.c_attn.forward(x)?.unstack(2)?.map(|it| it.transpose(1, 2));
        let [k, v] = past.extended(k?, v?)?;
        self.c_proj.forward(&q?.attention(&k, &v, options)?.transpose(1, 2)?)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.c_proj.forward(&self.c_fc.forward(x)?.gelu()?)
    }
}
