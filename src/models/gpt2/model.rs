//! The mathematics. Where the tensors lie is up to a plan.

use super::config::{Config, Dropout};
use crate::models::Activation;
use crate::models::adaptation::frozen;
use crate::models::family::{Decoder, Family, Outline, Pass, build};
use crate::models::kv_cache::{Past, Positions};
use crate::models::projection::Conv1D;
use crate::nn::{Embedding, Init, LayerNorm, Params};
use crate::{Attention, Key, MaskedAttention, Result, Tensor, Tree};

/// A GPT-2 language model. Its parameters have the paths that Hugging Face gives them.
#[derive(Debug, Clone, Tree)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    #[tree(keep_dtype)]
    ln_f: LayerNorm,
    /// Absent when the output layer is tied to `wte`.
    lm_head: Option<Embedding>,
    #[tree(skip)]
    config: Config,
}

#[derive(Debug, Clone, Tree)]
struct Block {
    #[tree(keep_dtype)]
    ln_1: LayerNorm,
    attn: SelfAttention,
    #[tree(keep_dtype)]
    ln_2: LayerNorm,
    mlp: Mlp,
}

#[derive(Debug, Clone, Tree)]
struct SelfAttention {
    c_attn: Conv1D,
    c_proj: Conv1D,
}

#[derive(Debug, Clone, Tree)]
struct Mlp {
    c_fc: Conv1D,
    #[tree(skip)]
    activation: Activation,
    c_proj: Conv1D,
}

impl Gpt2 {
    /// Draws or loads the parameters.
    pub fn new(params: &Params, config: &Config) -> Result<Gpt2> {
        build(params, config)
    }

    /// Maps tokens `[batch, position]` to the next token's logits `[batch, position, vocabulary]`.
    /// With a key, it applies dropout, as for training.
    pub fn logits(&self, tokens: &Tensor, key: Option<Key>) -> Result<Tensor> {
        let model = frozen(self, self.config.lora.as_ref())?;
        model.head(&model.final_norm(&model.forward(tokens, &mut Pass::new(key))?)?)
    }
}

impl Decoder for Gpt2 {
    type Config = Config;

    fn layers(params: &Params, config: &Config) -> Result<Gpt2> {
        let init = Init::Normal(config.init_deviation);
        let embedding = |name, rows| Embedding::new(&params.at(name), rows, config.width, init);
        let block = |layer| Block::new(&params.at("h").at(layer), config);
        Ok(Gpt2 {
            wte: embedding("wte", config.vocabulary)?,
            wpe: embedding("wpe", config.positions)?,
            h: (0..config.layers).map(block).collect::<Result<_>>()?,
            ln_f: LayerNorm::new(&params.at("ln_f"), config.width, config.eps)?,
            lm_head: (!config.tied).then(|| embedding("lm_head", config.vocabulary)).transpose()?,
            config: config.clone(),
        })
    }

    fn outline(&self) -> Outline<'_> {
        self.config.outline()
    }

    fn forward(&self, tokens: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let dropout =
            if pass.key.is_some() { self.config.dropout } else { Dropout::everywhere(0.0) };
        let [embedding_key, block_keys] = pass.key.unwrap_or(Key::new(0)).split();

        let positions = match pass.positions_of(tokens, self.wpe.weight.shape()[0])? {
            Positions::First(length) => self.wpe.weight.slice(0, ..length as isize)?,
            Positions::At(positions) => self.wpe.forward(&positions)?,
        };
        let mut x =
            (self.wte.forward(tokens)? + positions)?.dropout(dropout.embedding, embedding_key)?;
        for (layer, block) in self.h.iter().enumerate() {
            pass.record(&x);
            x = block.forward(x, dropout, block_keys.at(layer as u64), pass, layer)?;
        }
        Ok(x)
    }

    fn final_norm(&self, states: &Tensor) -> Result<Tensor> {
        self.ln_f.forward(states)
    }

    fn head(&self, states: &Tensor) -> Result<Tensor> {
        self.lm_head.as_ref().unwrap_or(&self.wte).scores(states)
    }

    fn head_weight(&self) -> Option<&Tensor> {
        Some(&self.lm_head.as_ref().unwrap_or(&self.wte).weight)
    }
}

impl Block {
    fn new(params: &Params, config: &Config) -> Result<Block> {
        let Config { width, heads, eps, .. } = *config;
        let (head_width, intermediate) = (width / heads, config.intermediate_size());
        let init = Init::Normal(config.init_deviation);
        // Layers that add to the residual stream start smaller, the more of them there are.
        let residual_init =
            Init::Normal(config.init_deviation / (2.0 * config.layers as f64).sqrt());
        let project = |path, input: &[usize], output: &[usize], init| {
            Conv1D::new(&params.at(path), input, output, init)
        };
        Ok(Block {
            ln_1: LayerNorm::new(&params.at("ln_1"), width, eps)?,
            attn: SelfAttention {
                c_attn: project("attn.c_attn", &[width], &[3, heads, head_width], init)?,
                c_proj: project("attn.c_proj", &[heads, head_width], &[width], residual_init)?,
            },
            ln_2: LayerNorm::new(&params.at("ln_2"), width, eps)?,
            mlp: Mlp {
                c_fc: project("mlp.c_fc", &[width], &[intermediate], init)?,
                activation: config.activation,
                c_proj: project("mlp.c_proj", &[intermediate], &[width], residual_init)?,
            },
        })
    }

    fn forward(
        &self,
        x: Tensor,
        dropout: Dropout,
        key: Key,
        pass: &mut Pass,
        layer: usize,
    ) -> Result<Tensor> {
        let ([scores_key, attn_key, mlp_key], lora_key) = (key.split(), pass.key);
        let options = Attention::causal().with_dropout(dropout.attention, scores_key);
        let (options, past) = (pass.within_examples(options), pass.cache.past(layer, None));
        let attended = self.attn.forward(&self.ln_1.forward(&x)?, options, past, lora_key)?;
        let x = (x + attended.dropout(dropout.residual, attn_key))?;
        let transformed = self.mlp.forward(&self.ln_2.forward(&x)?, lora_key)?;
        x + transformed.dropout(dropout.residual, mlp_key)
    }
}

impl SelfAttention {
    fn forward(
        &self,
        x: &Tensor,
        options: MaskedAttention,
        past: Past,
        lora_key: Option<Key>,
    ) -> Result<Tensor> {
        // Each is [batch, head, position, head width].
        let [q, k, v] = self.c_attn.forward(x, lora_key)?.unstack(2)?.map(|it| it.transpose(1, 2));
        let [k, v] = past.extended(k?, v?)?;
        self.c_proj.forward(&q?.attention(&k, &v, options)?.transpose(1, 2)?, lora_key)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor, lora_key: Option<Key>) -> Result<Tensor> {
        self.c_proj.forward(&self.activation.apply(&self.c_fc.forward(x, lora_key)?)?, lora_key)
    }
}
