//! One face for every family of language models.

use super::ModelFiles;
use super::cache::Cache;
use super::gpt2::{self, Gpt2};
use super::llama::{self, Llama};
use crate::nn::Params;
use crate::{Key, Mesh, Plan, Result, Tensor, Tree};

/// A model of any family. Its parameters have the paths that they have in that family.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum LanguageModel {
    /// GPT-2.
    Gpt2(Gpt2),
    /// Llama, Mistral or Qwen2.
    Llama(Llama),
}

/// The configuration of a [`LanguageModel`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum ModelConfig {
    /// GPT-2.
    Gpt2(gpt2::Config),
    /// Llama, Mistral or Qwen2.
    Llama(llama::Config),
}

/// Evaluates the same expression, whichever the family.
macro_rules! in_any_family {
    ($value:expr, $inner:ident => $result:expr) => {
        match $value {
            Self::Gpt2($inner) => $result,
            Self::Llama($inner) => $result,
        }
    };
}

impl LanguageModel {
    /// Draws or loads the parameters.
    pub fn new(params: &Params, config: &ModelConfig) -> Result<LanguageModel> {
        match config {
            ModelConfig::Gpt2(config) => Gpt2::new(params, config).map(LanguageModel::Gpt2),
            ModelConfig::Llama(config) => Llama::new(params, config).map(LanguageModel::Llama),
        }
    }

    /// Maps tokens `[batch, position]` to the next token's logits `[batch, position, vocabulary]`.
    /// With a key, it applies dropout, as for training.
    pub fn logits(&self, tokens: &Tensor, key: Option<Key>) -> Result<Tensor> {
        in_any_family!(self, model => model.logits(tokens, key))
    }

    /// The logits `[batch, vocabulary]` after the last of `tokens`, which follow those in the cache
    /// and are added to it.
    pub(super) fn next_logits(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        in_any_family!(self, model => {
            model.scores(&model.states(tokens, None, cache)?.slice(1, -1..)?)?.squeeze(1)
        })
    }

    /// The table of tokens, and the number of positions.
    pub(super) fn tokens_and_positions(&self) -> (&Tensor, usize) {
        in_any_family!(self, model => model.tokens_and_positions())
    }
}

impl Tree for LanguageModel {
    fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
        match (self, other) {
            (Self::Gpt2(own), Self::Gpt2(other)) => own.difference(other, prefix),
            (Self::Llama(own), Self::Llama(other)) => own.difference(other, prefix),
            _ => Some(prefix.to_owned()),
        }
    }

    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        in_any_family!(self, model => model.visit(prefix, visitor));
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        in_any_family!(self, model => model.visit_mut(prefix, visitor));
    }
}

impl ModelConfig {
    /// Reads a model's `config.json`. An option that cannot be honoured is an error.
    pub fn read(files: &ModelFiles) -> Result<ModelConfig> {
        let known = [&[gpt2::Config::MODEL_TYPE][..], &llama::Config::MODEL_TYPES].concat();
        files.config(|fields| match fields.model_type(&known)? {
            gpt2::Config::MODEL_TYPE => gpt2::Config::from_fields(fields).map(ModelConfig::Gpt2),
            _ => llama::Config::from_fields(fields).map(ModelConfig::Llama),
        })
    }

    /// The plan for a mesh whose axes are named `data`, `fsdp`, `tensor` or `pipeline`, in any mix.
    pub fn plan(&self, mesh: &Mesh) -> Result<Plan> {
        match self {
            ModelConfig::Gpt2(config) => gpt2::plan(mesh, config),
            ModelConfig::Llama(config) => llama::plan(mesh, config),
        }
    }

    /// The longest sequence.
    pub fn positions(&self) -> usize {
        in_any_family!(self, config => config.positions)
    }

    /// The number of tokens.
    pub fn vocabulary(&self) -> usize {
        in_any_family!(self, config => config.vocabulary)
    }

    /// The tokens that end a text. There may be none.
    pub fn end_of_text(&self) -> &[u32] {
        in_any_family!(self, config => &config.end_of_text)
    }

    /// Uses one probability wherever the family has dropout.
    pub fn set_dropout(&mut self, probability: f64) {
        match self {
            ModelConfig::Gpt2(config) => config.dropout = gpt2::Dropout::everywhere(probability),
            ModelConfig::Llama(config) => config.dropout = probability,
        }
    }

    /// Whether the output layer shares the token embedding's weight.
    pub(crate) fn is_tied(&self) -> bool {
        in_any_family!(self, config => config.tied)
    }

    /// Gives the output layer a weight of its own.
    pub(crate) fn untie(&mut self) {
        in_any_family!(self, config => config.tied = false);
    }

    /// The number of parameters, in a type that no configuration overflows.
    pub(crate) fn parameters(&self) -> f64 {
        in_any_family!(self, config => config.parameters())
    }
}
