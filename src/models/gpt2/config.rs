#![expect(deprecated, reason = "the field `hidden` holds the intermediate size")]

use std::sync::Arc;

use serde_json::json;

use super::names::{ARCHITECTURES, NAMES};
use crate::Result;
use crate::hub::{Fields, ModelFiles};
use crate::models::Activation;
use crate::models::adaptation::Adaptation;
use crate::models::checks::{check_fractions, check_multiple, check_sizes};
use crate::models::family::{Family, Outline};

/// The sizes and settings of a GPT-2 model. The default is that of GPT-2 124M.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The number of tokens.
    pub vocabulary: usize,
    /// The longest sequence.
    pub positions: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The attention heads in each block.
    pub heads: usize,
    /// The width inside each MLP, if it is not four times `width`.
    #[deprecated = "use `intermediate_size` and `set_intermediate_size`"]
    pub hidden: Option<usize>,
    /// The function inside each MLP.
    pub activation: Activation,
    /// Added to the variance in layer norms.
    pub eps: f64,
    /// The standard deviation of new weights.
    pub init_deviation: f64,
    /// Whether the output layer shares the token embedding's weight.
    pub tied: bool,
    /// The dropout of training.
    pub dropout: Dropout,
    /// The tokens that end a text.
    pub end_of_text: Vec<u32>,
    pub(super) lora: Option<Arc<Adaptation>>,
}

/// The dropout probability at each of its three places.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dropout {
    /// After the embeddings.
    pub embedding: f64,
    /// On the attention probabilities.
    pub attention: f64,
    /// On what each layer adds to the residual stream.
    pub residual: f64,
}

impl Dropout {
    /// One probability for all three.
    pub fn everywhere(probability: f64) -> Dropout {
        Dropout { embedding: probability, attention: probability, residual: probability }
    }
}

impl Default for Config {
    fn default() -> Config {
        Config {
            vocabulary: 50257,
            positions: 1024,
            width: 768,
            layers: 12,
            heads: 12,
            hidden: None,
            activation: Activation::GeluTanh,
            eps: 1e-5,
            init_deviation: 0.02,
            tied: true,
            dropout: Dropout::everywhere(0.1),
            end_of_text: vec![50256],
            lora: None,
        }
    }
}

impl Config {
    /// Reads a model's `config.json`. An option that would change the mathematics is an error.
    pub fn read(files: &ModelFiles) -> Result<Config> {
        files.config(Config::from_fields)
    }

    /// The width inside each MLP.
    pub fn intermediate_size(&self) -> usize {
        self.hidden.unwrap_or(self.width.saturating_mul(4))
    }

    /// Sets the width inside each MLP.
    pub fn set_intermediate_size(&mut self, size: usize) {
        self.hidden = Some(size);
    }

    /// The number of parameters, in a type that no configuration overflows.
    fn parameters(&self) -> f64 {
        let [vocabulary, positions, width, layers] =
            [self.vocabulary, self.positions, self.width, self.layers].map(|size| size as f64);
        let intermediate = self.intermediate_size() as f64;
        let block = width * (4.0 * width + 2.0 * intermediate + 9.0) + intermediate;
        let tables = if self.tied { 1.0 } else { 2.0 };
        (tables * vocabulary + positions + 2.0) * width + layers * block
    }
}

impl Family for Config {
    fn architectures() -> Vec<(&'static str, &'static str)> {
        ARCHITECTURES.into()
    }

    fn outline(&self) -> Outline<'_> {
        Outline {
            names: &NAMES,
            adaptation: self.lora.as_ref(),
            vocabulary: self.vocabulary,
            positions: self.positions,
            default_positions: self.positions,
            short_context: None,
            width: self.width,
            head_width: self.width / self.heads.max(1),
            layers: ("n_layer", self.layers),
            tied: self.tied,
            end_of_text: &self.end_of_text,
            parameters: self.parameters(),
            balancing_weight: None,
        }
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = Dropout::everywhere(probability);
    }

    fn adaptation_mut(&mut self) -> &mut Option<Arc<Adaptation>> {
        &mut self.lora
    }

    fn untie(&mut self) {
        self.tied = false;
    }

    fn validate(&self) -> Result<(), String> {
        let Config { vocabulary, positions, width, layers, heads, .. } = *self;
        check_sizes(&[
            ("vocab_size", vocabulary),
            ("n_positions", positions),
            ("n_embd", width),
            ("n_layer", layers),
            ("n_head", heads),
            ("n_inner", self.hidden.unwrap_or(1)),
        ])?;
        check_multiple(("n_embd", width), ("n_head", heads))?;
        let Dropout { embedding, attention, residual } = self.dropout;
        check_fractions(&[
            ("embd_pdrop", embedding),
            ("attn_pdrop", attention),
            ("resid_pdrop", residual),
            ("layer_norm_epsilon", self.eps),
        ])
    }

    fn from_fields(fields: &Fields) -> Result<Config, String> {
        fields.architecture(&ARCHITECTURES)?;
        fields.only("scale_attn_weights", &[json!(true)])?;
        fields.only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;

        let mut config = Config::default();
        config.activation.set(fields, "activation_function")?;
        fields.set(&mut config.vocabulary, &["vocab_size"])?;
        fields.set(&mut config.positions, &["n_positions", "max_position_embeddings"])?;
        fields.set(&mut config.width, &["n_embd", "hidden_size"])?;
        fields.set(&mut config.layers, &["n_layer", "num_hidden_layers"])?;
        fields.set(&mut config.heads, &["n_head", "num_attention_heads"])?;
        fields.set(&mut config.hidden, &["n_inner"])?;
        fields.set(&mut config.eps, &["layer_norm_epsilon"])?;
        fields.set(&mut config.init_deviation, &["initializer_range"])?;
        fields.set(&mut config.tied, &["tie_word_embeddings"])?;
        fields.set(&mut config.dropout.embedding, &["embd_pdrop"])?;
        fields.set(&mut config.dropout.attention, &["attn_pdrop"])?;
        fields.set(&mut config.dropout.residual, &["resid_pdrop"])?;
        fields.set_end_of_text(&mut config.end_of_text)?;
        config.validate().map(|()| config)
    }
}
