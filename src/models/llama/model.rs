//! The mathematics. Where the tensors lie is up to a plan.

use super::config::Config;
use super::mlp::FeedForward;
use super::norm::{Norm, normed};
use super::rope::Rope;
use crate::models::adaptation::frozen;
use crate::models::balance::RouterOutput;
use crate::models::family::{Decoder, Family, Outline, Pass, build};
use crate::models::kv_cache::{Past, Positions};
use crate::models::projection::{Input, Projection};
use crate::nn::{Embedding, Init, Params, Rotation};
use crate::{Attention, Key, MaskedAttention, Result, Tensor, Tree};

/// A Llama language model, or one of its relatives. Its parameters have the paths that Hugging Face
/// gives them, but for Phi-3's stacked matrices, which are held apart under Llama's names.
#[derive(Debug, Clone, Tree)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: Norm,
    /// Absent when the output layer is tied to `embed_tokens`.
    lm_head: Option<Embedding>,
    #[tree(skip)]
    config: Config,
}

#[derive(Debug, Clone, Tree)]
struct Block {
    input_layernorm: Norm,
    self_attn: SelfAttention,
    /// In Gemma this is the norm of attention's result, and in the others that of the MLP's input.
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Option<Norm>,
    mlp: FeedForward,
    post_feedforward_layernorm: Option<Norm>,
}

/// What a block takes besides its input.
struct Surroundings<'a> {
    rotation: Option<&'a Rotation>,
    attention: MaskedAttention,
    past: Past<'a>,
    residual_dropout: (f64, Key),
    /// Selects the dropout of adapters.
    lora_key: Option<Key>,
}

#[derive(Debug, Clone, Tree)]
struct SelfAttention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
}

impl Llama {
    /// Draws or loads the parameters.
    pub fn new(params: &Params, config: &Config) -> Result<Llama> {
        build(params, config)
    }

    /// Maps tokens `[batch, position]` to the next token's logits `[batch, position, vocabulary]`.
    /// With a key, it applies dropout, as for training.
    pub fn logits(&self, tokens: &Tensor, key: Option<Key>) -> Result<Tensor> {
        let model = frozen(self, self.config.lora.as_ref())?;
        model.head(&model.final_norm(&model.forward(tokens, &mut Pass::new(key))?)?)
    }

    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.embed_tokens.forward(tokens)?;
        let x = match self.config.padding {
            Some(padding) => tokens.eq(i64::from(padding))?.unsqueeze(-1)?.select(x.detach(), x)?,
            None => x,
        };
        match self.config.variant.scales_embedding {
            true => x * (self.config.width as f64).sqrt(),
            false => Ok(x),
        }
    }
}

impl Decoder for Llama {
    type Config = Config;

    fn layers(params: &Params, config: &Config) -> Result<Llama> {
        let init = Init::Normal(config.init_deviation);
        let embedding =
            |name| Embedding::new(&params.at(name), config.vocabulary, config.width, init);
        let block = |layer| Block::new(&params.at("layers").at(layer), config, layer);
        Ok(Llama {
            embed_tokens: embedding("embed_tokens")?,
            layers: (0..config.layers).map(block).collect::<Result<_>>()?,
            norm: Norm::new(&params.at("norm"), config.width, config)?,
            lm_head: (!config.tied).then(|| embedding("lm_head")).transpose()?,
            config: config.clone(),
        })
    }

    fn outline(&self) -> Outline<'_> {
        self.config.outline()
    }

    fn forward(&self, tokens: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let positions = match pass.positions_of(tokens, self.config.positions)? {
            Positions::First(length) => tokens.mesh().replicated().arange(length)?,
            Positions::At(positions) => positions,
        };
        let (config, variant) = (&self.config, &self.config.variant);
        let [dropout, residual_dropout] = [Some(config.dropout), variant.residual_dropout]
            .map(|it| it.filter(|_| pass.key.is_some()).unwrap_or(0.0));
        let key = pass.key.unwrap_or(Key::new(0));

        let mut x = self.embed(tokens)?;
        let is_long = |context| pass.is_longer_than(tokens, context);
        let rotate = |rope: &Rope| rope.at(&positions, is_long, (config.head_width, x.dtype()));
        let global = rotate(&config.rope())?;
        let local = variant.local_rope.as_ref().map(rotate).transpose()?;
        for (layer, block) in self.layers.iter().enumerate() {
            pass.record(&x);
            let (key, window) = (key.at(layer as u64), variant.window_of(layer));
            let rotation = window.and(local.as_ref()).unwrap_or(&global);
            let window = window.filter(|&keys| keys < config.positions);
            let attention = Attention::causal().with_dropout(dropout, key);
            let attention = window.into_iter().fold(attention, Attention::with_window);
            let attention =
                variant.attention_scale.into_iter().fold(attention, Attention::with_scale);
            let surroundings = Surroundings {
                rotation: (!variant.unrotated_layers.contains(&layer)).then_some(rotation),
                attention: pass.within_examples(attention),
                past: pass.cache.past(layer, window),
                residual_dropout: (residual_dropout, key.named("residual")),
                lora_key: pass.key,
            };
            let router;
            (x, router) = block.forward(x, surroundings)?;
            pass.routers.iter_mut().zip(router).for_each(|(all, router)| all.push(router));
        }
        Ok(x)
    }

    fn final_norm(&self, states: &Tensor) -> Result<Tensor> {
        self.norm.forward(states)
    }

    fn head(&self, states: &Tensor) -> Result<Tensor> {
        let logits = self.lm_head.as_ref().unwrap_or(&self.embed_tokens).scores(states)?;
        match self.config.variant.logit_cap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    fn head_weight(&self) -> Option<&Tensor> {
        let weight = &self.lm_head.as_ref().unwrap_or(&self.embed_tokens).weight;
        self.config.variant.logit_cap.is_none().then_some(weight)
    }
}

impl Block {
    fn new(params: &Params, config: &Config, layer: usize) -> Result<Block> {
        let Config { width, groups, head_width, biases, .. } = *config;
        let init = Init::Normal(config.init_deviation);
        let project = |path, input: &[usize], output: &[usize], biased| {
            Projection::new(&params.at(path), input, output, biased, init)
        };
        let (queries, keys) = ([groups, config.heads / groups, head_width], [groups, head_width]);
        let norm = |name, width| Norm::new(&params.at(name), width, config);
        let head_norm =
            |name| config.variant.head_norms.then(|| norm(name, head_width)).transpose();
        let extra_norm = |name| config.variant.output_norms.then(|| norm(name, width)).transpose();
        Ok(Block {
            input_layernorm: norm("input_layernorm", width)?,
            self_attn: SelfAttention {
                q_proj: project("self_attn.q_proj", &[width], &queries, biases.attention_inputs)?,
                k_proj: project("self_attn.k_proj", &[width], &keys, biases.attention_inputs)?,
                v_proj: project("self_attn.v_proj", &[width], &keys, biases.attention_inputs)?,
                o_proj: project("self_attn.o_proj", &queries, &[width], biases.attention_output)?,
                q_norm: head_norm("self_attn.q_norm")?,
                k_norm: head_norm("self_attn.k_norm")?,
            },
            post_attention_layernorm: norm("post_attention_layernorm", width)?,
            pre_feedforward_layernorm: extra_norm("pre_feedforward_layernorm")?,
            mlp: FeedForward::new(&params.at("mlp"), config, layer)?,
            post_feedforward_layernorm: extra_norm("post_feedforward_layernorm")?,
        })
    }

    fn forward(
        &self,
        x: Tensor,
        surroundings: Surroundings,
    ) -> Result<(Tensor, Option<RouterOutput>)> {
        let Surroundings { residual_dropout: (dropout, key), lora_key, .. } = surroundings;
        let attended = self.self_attn.forward(&self.input_layernorm.forward(&x)?, surroundings)?;
        let (attended, mlp_norm) = match &self.pre_feedforward_layernorm {
            Some(norm) => (self.post_attention_layernorm.forward(&attended)?, norm),
            None => (attended, &self.post_attention_layernorm),
        };
        let x = (x + attended.dropout(dropout, key.at(0)))?;
        let (transformed, router) = self.mlp.forward(&mlp_norm.forward(&x)?, lora_key)?;
        let transformed = normed(&self.post_feedforward_layernorm, transformed)?;
        Ok(((x + transformed.dropout(dropout, key.at(1)))?, router))
    }
}

impl SelfAttention {
    /// The letters are batch, position (t), width, key/value group, head in it, and head width (d).
    fn forward(&self, x: &Tensor, surroundings: Surroundings) -> Result<Tensor> {
        let Surroundings { rotation, attention, past, lora_key, .. } = surroundings;
        let x = &Input::new(x, lora_key);
        let rotated = |heads: Tensor| match rotation {
            Some(rotation) => rotation.apply_to_start(&heads),
            None => Ok(heads),
        };
        let q = normed(&self.q_norm, self.q_proj.forward("btw,ghdw->btghd", x)?)?;
        let q = q.permute([0, 2, 3, 1, 4])?;
        let k = normed(&self.k_norm, self.k_proj.forward("btw,gdw->btgd", x)?)?.transpose(1, 2)?;
        let v = self.v_proj.forward("btw,gdw->btgd", x)?.transpose(1, 2)?;
        let q = rotated(q)?;
        let [k, v] = past.extended(rotated(k)?, v)?;
        let attended = q.attention(&k, &v, attention)?;
        self.o_proj.forward("bghtd,wghd->btw", &Input::new(&attended, lora_key))
    }
}
