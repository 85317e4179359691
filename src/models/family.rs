//! What a family of language models must provide, and what is the same for all of them.

use std::sync::Arc;

use super::adaptation::{Adaptation, Adapting, own_leaves};
use super::balance::RouterOutput;
use super::checks::check_scale;
use super::kv_cache::{KvCache, Positions, length};
use crate::errors::{ensure, invalid};
use crate::hub::{Fields, Names, Pretrained};
use crate::nn::Params;
use crate::progress::remark;
use crate::{Attention, Key, MaskedAttention, Result, Tensor, Tree, concat, cond};

/// A family, as its configuration. `docs/models.md` says how to add one.
pub(super) trait Family: TensorShards {
    /// Each `model_type` that it reads, with the class that `transformers` loads an export into.
    fn architectures() -> Vec<(&'static str, &'static str)>
    where
        Self: Sized;

    /// Reads `config.json`. An option that changes the mathematics is honoured or refused by name.
    fn from_fields(fields: &Fields) -> Result<Self, String>
    where
        Self: Sized;

    /// Fails if no model has this configuration, which a program may have changed.
    fn validate(&self) -> Result<(), String>;

    fn outline(&self) -> Outline<'_>;

    /// Uses one probability wherever the family has dropout.
    fn set_dropout(&mut self, probability: f64);

    /// Gives the output layer a weight of its own.
    fn untie(&mut self);

    /// Its LoRA, which it only has to keep: its layers get that from their `Params`.
    fn adaptation_mut(&mut self) -> &mut Option<Arc<Adaptation>>;
}

/// The part of a hand-written plan that differs between families.
pub(super) trait TensorShards {
    /// The parameters that a `tensor` axis of so many ranks shards, and the dimension of each.
    /// An `expert` axis shards those of them that the table of names marks as experts.
    fn tensor_shards(&self, ranks: usize) -> Vec<(&'static str, usize)>;
}

/// What the configuration of every family says.
pub(crate) struct Outline<'a> {
    pub names: &'static Names,
    pub adaptation: Option<&'a Arc<Adaptation>>,
    pub vocabulary: usize,
    pub positions: usize,
    /// The longest row that a run takes unless it asks for more.
    pub default_positions: usize,
    /// The length past which a text gets other rotary frequencies, at all of its positions.
    pub short_context: Option<usize>,
    pub width: usize,
    pub head_width: usize,
    /// The name of the field in `config.json`, and its value.
    pub layers: (&'static str, usize),
    pub tied: bool,
    pub end_of_text: &'a [u32],
    /// Their number, in a type that no configuration overflows.
    pub parameters: f64,
    /// The weight of the balancing loss, if it has experts.
    pub balancing_weight: Option<f64>,
}

impl Outline<'_> {
    pub fn has_experts(&self) -> bool {
        self.balancing_weight.is_some()
    }
}

/// A family's model. The forward pass is in three parts, since not every caller needs all three.
pub(super) trait Decoder {
    type Config: Family + Clone
    where
        Self: Sized;

    /// Makes the layers, whose parameters have the paths that `transformers` gives them.
    fn layers(params: &Params, config: &Self::Config) -> Result<Self>
    where
        Self: Sized;

    fn outline(&self) -> Outline<'_>;

    /// Embeds `tokens`, which follow those in the cache, and runs all layers.
    fn forward(&self, tokens: &Tensor, pass: &mut Pass) -> Result<Tensor>;

    fn final_norm(&self, states: &Tensor) -> Result<Tensor>;

    /// The logits of states that have been through the final norm.
    fn head(&self, states: &Tensor) -> Result<Tensor>;

    /// The weight `[vocabulary, width]`, if the [`head`](Decoder::head) is just a product with it.
    fn head_weight(&self) -> Option<&Tensor>;

    /// The last layer's output for the last of `tokens`, and the cache with all of them.
    fn advance(&self, tokens: &Tensor, cache: KvCache) -> Result<(Tensor, KvCache)> {
        let run = |tokens: &Tensor, cache| {
            let mut pass = Pass { cache, ..Pass::default() };
            Ok((self.forward(tokens, &mut pass)?.slice(1, -1..)?, pass.cache))
        };
        let (Some(context), Some(seen)) = (self.outline().short_context, cache.tokens()) else {
            return run(tokens, cache);
        };
        // All that is kept was computed with the short text's frequencies.
        let all = concat(&[seen, tokens], 1)?;
        let is_long = |text: &Tensor| length(text)?.gt(context as i64);
        let has_grown_long = is_long(&all)?.ne(is_long(seen)?)?;
        cond(&has_grown_long, || run(&all, KvCache::empty()), || run(tokens, cache))
    }
}

/// What one forward pass takes and leaves behind, besides the tokens and the last layer's output.
#[derive(Default)]
pub(super) struct Pass {
    /// Selects the dropout. Without one there is none.
    pub key: Option<Key>,
    pub cache: KvCache,
    /// The input of each layer so far, if the caller wants them.
    pub states: Option<Vec<Tensor>>,
    /// In packed rows, each token's example and its position in that, as `[batch, position]`.
    pub segments: Option<Tensor>,
    pub positions: Option<Tensor>,
    /// What the router of each layer so far has given, if the caller wants that.
    pub routers: Option<Vec<RouterOutput>>,
}

impl Pass {
    /// A pass that keeps nothing.
    pub fn new(key: Option<Key>) -> Pass {
        Pass { key, ..Pass::default() }
    }

    /// Where `tokens` stand, in a model with `limit` positions.
    pub fn positions_of(&mut self, tokens: &Tensor, limit: usize) -> Result<Positions> {
        let in_row = self.cache.positions(tokens, limit)?;
        Ok(self.positions.clone().map_or(in_row, Positions::At))
    }

    /// Whether the text of each of `tokens` has more than `context`, once they have their positions.
    /// It is a scalar unless the rows are packed.
    pub fn is_longer_than(&self, tokens: &Tensor, context: usize) -> Result<Tensor> {
        let context = context as i64;
        let Some(positions) = &self.positions else {
            return length(self.cache.tokens().unwrap_or(tokens))?.gt(context);
        };
        // Looks `context` columns past the example's start. A later example is not yet so far there.
        let columns = tokens.mesh().replicated().arange(tokens.dim(1)?)?;
        let ahead = ((columns - positions)? + context)?.minimum((length(tokens)? - 1)?)?;
        positions.take_along_axis(&ahead, 1)?.ge(context)
    }

    /// The same attention, which in packed rows stays within each example.
    pub fn within_examples(&self, attention: Attention) -> MaskedAttention {
        self.segments.as_ref().map_or(attention.into(), |ids| attention.with_segments(ids))
    }

    /// A model calls this with the input of each layer.
    pub fn record(&mut self, state: &Tensor) {
        self.states.iter_mut().for_each(|states| states.push(state.clone()));
    }
}

/// Draws a model's parameters, or loads them as `transformers` would.
pub(super) fn build<M: Decoder + Tree>(params: &Params, config: &M::Config) -> Result<M> {
    config.validate().map_err(invalid)?;
    let Outline { names, adaptation, layers, head_width, parameters, tied, .. } = config.outline();
    check_scale(layers, head_width, parameters).map_err(invalid)?;
    let adapting = adaptation.map(|it| Adapting::new(it, params));
    let make = |params: &Params, config: &M::Config| match &adapting {
        Some(adapting) => M::layers(&adapting.params(params), config),
        None => M::layers(params, config),
    };
    let Some(weights) = params.loader() else { return make(params, config) };
    adaptation.map(|it| it.check_apart_from(weights)).transpose()?;

    let stored = Pretrained { weights, names, field: &params.path };
    let (field, count) = layers;
    ensure!(!stored.has_layer(count), "the weights have more blocks than `{field}` ({count})");
    if stored.is_part_of_files() {
        return make(params, config);
    }
    let mut config = config.clone();
    if tied && stored.has_own_head()? {
        config.untie();
    }
    let model = make(&Params::loaded(params.plan, &stored).at(&params.path), &config)?;
    // The planner builds the model again on every rank, with no device.
    let world = params.plan.mesh().world();
    if let Some(warning) = stored.check_used(&own_leaves(&model))?
        && !world.device().is_meta()
    {
        remark(world, warning);
    }
    Ok(model)
}
