//! What programs ask of a model or a configuration, whichever its family.

use std::borrow::Cow;

use super::adaptation::frozen;
use super::balance::balanced;
use super::family::{Outline, Pass};
use super::plan::PlanBuilder;
use super::{LanguageModel, ModelConfig};
use crate::data::{Packing, TokenBatch};
use crate::errors::ensure;
use crate::hub::{ModelFiles, Pretrained, Weights};
use crate::{IGNORED_LABEL, Key, Loss, Mesh, Plan, Result, Tensor};

impl LanguageModel {
    /// Maps tokens `[batch, position]` to the next token's logits `[batch, position, vocabulary]`.
    /// With a key, it applies dropout, as for training.
    pub fn logits(&self, tokens: &Tensor, key: Option<Key>) -> Result<Tensor> {
        self.head(&self.last_hidden_state(tokens, key)?)
    }

    /// Maps tokens `[batch, position]` to the output of the final norm, `[batch, position, width]`.
    /// With a key, it applies dropout, as for training.
    pub fn last_hidden_state(&self, tokens: &Tensor, key: Option<Key>) -> Result<Tensor> {
        self.run(tokens, &mut Pass::new(key))
    }

    /// The [`last_hidden_state`](Self::last_hidden_state) of packed rows. Each example has the
    /// states that it would have alone.
    pub fn packed_hidden_state(
        &self,
        tokens: &Tensor,
        packing: &Packing,
        key: Option<Key>,
    ) -> Result<Tensor> {
        self.run(tokens, &mut pass_over(tokens, Some(packing), key)?)
    }

    /// The cross-entropy of the targets that count, in rows that are packed or not. It is a loss for
    /// a [`Trainer`](crate::train::Trainer).
    ///
    /// With a key, it applies dropout, and a mixture of experts adds its balancing loss. That leaves
    /// out the padding which the batch's [`Packing`] marks.
    pub fn loss(&self, batch: &TokenBatch, key: Option<Key>) -> Result<Loss> {
        let TokenBatch { inputs, targets, packing, .. } = batch;
        let weight = key.and(self.decoder().outline().balancing_weight);
        let mut pass = pass_over(inputs, packing.as_ref(), key)?;
        pass.routers = weight.map(|_| Vec::new());
        let loss = self.cross_entropy(&self.run(inputs, &mut pass)?, targets)?.into();
        let Some((routers, weight)) = pass.routers.zip(weight) else { return Ok(loss) };
        let is_real = packing.as_ref().map_or_else(|| inputs.ge(0), |it| it.segments.ne(0))?;
        balanced(loss, &routers, &is_real, weight)
    }

    /// The input of each layer, and then the [`last_hidden_state`](Self::last_hidden_state): what
    /// `transformers` gives with `output_hidden_states`.
    pub fn hidden_states(&self, tokens: &Tensor, key: Option<Key>) -> Result<Vec<Tensor>> {
        let mut pass = Pass { states: Some(Vec::new()), ..Pass::new(key) };
        let last = self.run(tokens, &mut pass)?;
        Ok(pass.states.into_iter().flatten().chain([last]).collect())
    }

    /// Maps a [`last_hidden_state`](Self::last_hidden_state) to logits.
    pub fn head(&self, states: &Tensor) -> Result<Tensor> {
        self.frozen()?.decoder().head(states)
    }

    /// From a [`last_hidden_state`](Self::last_hidden_state) and the tokens that should follow, the
    /// sum of the cross-entropies and the number of targets that count. It takes much less memory
    /// than the logits would: see [`Tensor::linear_cross_entropy`].
    pub fn cross_entropy(&self, states: &Tensor, targets: &Tensor) -> Result<(Tensor, Tensor)> {
        if let Some(weight) = self.frozen()?.decoder().head_weight() {
            return states.linear_cross_entropy(weight, targets);
        }
        let losses = self.head(states)?.cross_entropies(targets)?;
        Ok((losses.sum_all()?, targets.ne(IGNORED_LABEL)?.sum_all()?))
    }

    /// The layers and the final norm.
    fn run(&self, tokens: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let model = self.frozen()?;
        model.decoder().final_norm(&model.decoder().forward(tokens, pass)?)
    }

    /// What each of these runs, so that no gradient reaches the weights of an adapted model.
    fn frozen(&self) -> Result<Cow<'_, LanguageModel>> {
        frozen(self, self.decoder().outline().adaptation)
    }
}

impl ModelConfig {
    /// Reads a model's `config.json`. An option that cannot be honoured is an error.
    pub fn read(files: &ModelFiles) -> Result<ModelConfig> {
        files.config(ModelConfig::from_fields).map(|(_, config)| config)
    }

    /// The plan for a mesh whose axes are named after the roles of a [`PlanBuilder`], in any mix.
    /// For a model that is a field of your own struct, use a [`PlanBuilder`].
    pub fn plan(&self, mesh: &Mesh) -> Result<Plan> {
        PlanBuilder::new(mesh).model("", self).build()
    }

    /// The longest sequence.
    pub fn positions(&self) -> usize {
        self.outline().positions
    }

    /// The number of tokens.
    pub fn vocabulary(&self) -> usize {
        self.outline().vocabulary
    }

    /// The size of a hidden state: `hidden_size` in `config.json`.
    pub fn width(&self) -> usize {
        self.outline().width
    }

    /// The tokens that end a text. There may be none.
    pub fn end_of_text(&self) -> &[u32] {
        self.outline().end_of_text
    }

    /// Uses one probability wherever the family has dropout. A [`Lora`](super::Lora) has its own.
    pub fn set_dropout(&mut self, probability: f64) {
        self.family_mut().set_dropout(probability);
    }

    /// Whether the model must know where each example ends also in rows that are not packed: see
    /// [`Batches::with_packing`](crate::data::Batches::with_packing). A mixture of experts leaves
    /// padding out of its balancing loss, and LongRoPE goes by each example's length.
    pub fn needs_packing(&self) -> bool {
        self.outline().has_experts() || self.outline().short_context.is_some()
    }

    pub(crate) fn outline(&self) -> Outline<'_> {
        self.family().outline()
    }

    /// Gives the output layer a weight of its own.
    pub(crate) fn untie(&mut self) {
        self.family_mut().untie();
    }

    /// Unties the output layer if `weights` have one of their own, and says whether it did.
    pub(crate) fn untie_for(&mut self, weights: &Weights) -> Result<bool> {
        let Outline { names, tied, .. } = self.outline();
        let differs = tied && Pretrained { weights, names, field: "" }.has_own_head()?;
        Ok(differs.then(|| self.untie()).is_some())
    }
}

impl PlanBuilder {
    /// Adds the hand-written plan of the language model at `path`, such as `body` for a field of
    /// that name. A pipeline shares out its layers evenly.
    pub fn model(self, path: &str, config: &ModelConfig) -> PlanBuilder {
        self.family(path, config.family())
    }
}

fn pass_over(tokens: &Tensor, packing: Option<&Packing>, key: Option<Key>) -> Result<Pass> {
    let Some(Packing { segments, positions }) = packing else { return Ok(Pass::new(key)) };
    for (own, other) in [segments, positions].map(|it| (tokens.shape(), it.shape())) {
        ensure!(own == other, "the tokens are {own}, but their packing is {other}");
    }
    let (segments, positions) = (Some(segments.clone()), Some(positions.clone()));
    Ok(Pass { segments, positions, ..Pass::new(key) })
}
