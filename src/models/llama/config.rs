#![expect(deprecated, reason = "the field `hidden` holds the intermediate size")]

use serde_json::json;

use super::names::{ARCHITECTURES, NAMES};
use super::rope::RopeScaling;
use crate::Result;
use crate::hub::{Fields, ModelFiles, Names};
use crate::models::Activation;
use crate::models::checks::{check_fractions, check_multiple, check_sizes};
use crate::models::family::{Family, Outline};

/// The sizes and settings of a Llama model. The default is that of the first Llama 7B.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The number of tokens.
    pub vocabulary: usize,
    /// The longest sequence. It ends at the attention window, if the model has one.
    pub positions: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The query heads in each block.
    pub heads: usize,
    /// The key/value heads in each block, each shared by a group of query heads.
    pub groups: usize,
    /// The width of each head.
    pub head_width: usize,
    /// The width inside each MLP.
    #[deprecated = "use `intermediate_size` and `set_intermediate_size`"]
    pub hidden: usize,
    /// The function inside each MLP.
    pub activation: Activation,
    /// Added to the mean square in norms.
    pub eps: f64,
    /// The base of the rotary frequencies.
    pub rope_base: f64,
    /// How those are stretched.
    pub rope_scaling: RopeScaling,
    /// Which projections have a bias.
    pub biases: Biases,
    /// The standard deviation of new weights.
    pub init_deviation: f64,
    /// Whether the output layer shares the token embedding's weight.
    pub tied: bool,
    /// The dropout of training, on the attention probabilities.
    pub dropout: f64,
    /// The token whose embedding gets no gradient from being looked up.
    pub padding: Option<u32>,
    /// The tokens that end a text.
    pub end_of_text: Vec<u32>,
}

/// Which projections have a bias.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Biases {
    /// Those to queries, keys and values.
    pub attention_inputs: bool,
    /// That from attention's result.
    pub attention_output: bool,
    /// The three of the MLP.
    pub mlp: bool,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            vocabulary: 32000,
            positions: 2048,
            width: 4096,
            layers: 32,
            heads: 32,
            groups: 32,
            head_width: 128,
            hidden: 11008,
            activation: Activation::Silu,
            eps: 1e-6,
            rope_base: 1e4,
            rope_scaling: RopeScaling::None,
            biases: Biases::default(),
            init_deviation: 0.02,
            tied: false,
            dropout: 0.0,
            padding: None,
            end_of_text: vec![2],
        }
    }
}

impl Config {
    /// Reads a model's `config.json`. An option that cannot be honoured is an error.
    pub fn read(files: &ModelFiles) -> Result<Config> {
        files.config(Config::from_fields)
    }

    /// The width inside each MLP.
    pub fn intermediate_size(&self) -> usize {
        self.hidden
    }

    /// Sets the width inside each MLP.
    pub fn set_intermediate_size(&mut self, size: usize) {
        self.hidden = size;
    }

    /// The number of parameters, in a type that no configuration overflows.
    fn parameters(&self) -> f64 {
        let [vocabulary, width, layers, intermediate, head_width] =
            [self.vocabulary, self.width, self.layers, self.hidden, self.head_width]
                .map(|size| size as f64);
        let [queries, keys] = [self.heads, self.groups].map(|heads| heads as f64 * head_width);
        let biases = f64::from(self.biases.attention_inputs) * (queries + 2.0 * keys)
            + f64::from(self.biases.attention_output) * width
            + f64::from(self.biases.mlp) * (2.0 * intermediate + width);
        let block = width * (2.0 * (queries + keys) + 3.0 * intermediate + 2.0) + biases;
        let tables = if self.tied { 1.0 } else { 2.0 };
        (tables * vocabulary + 1.0) * width + layers * block
    }
}

impl Family for Config {
    fn architectures() -> &'static [(&'static str, &'static str)] {
        &ARCHITECTURES
    }

    fn names(&self) -> &'static Names {
        &NAMES
    }

    fn outline(&self) -> Outline<'_> {
        Outline {
            vocabulary: self.vocabulary,
            positions: self.positions,
            width: self.width,
            head_width: self.head_width,
            layers: ("num_hidden_layers", self.layers),
            tied: self.tied,
            end_of_text: &self.end_of_text,
            parameters: self.parameters(),
        }
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = probability;
    }

    fn untie(&mut self) {
        self.tied = false;
    }

    fn validate(&self) -> Result<(), String> {
        let (heads, groups) =
            (("num_attention_heads", self.heads), ("num_key_value_heads", self.groups));
        check_sizes(&[
            ("vocab_size", self.vocabulary),
            ("max_position_embeddings", self.positions),
            ("hidden_size", self.width),
            ("num_hidden_layers", self.layers),
            heads,
            groups,
            ("head_dim", self.head_width),
            ("intermediate_size", self.hidden),
        ])?;
        check_multiple(heads, groups)?;
        if self.head_width % 2 == 1 {
            return Err(format!("`head_dim` ({}) must be even", self.head_width));
        }
        check_fractions(&[("attention_dropout", self.dropout), ("rms_norm_eps", self.eps)])
    }

    fn from_fields(fields: &Fields) -> Result<Config, String> {
        let (kind, _) = fields.architecture(&ARCHITECTURES)?;
        fields.only("rope_interleaved", &[json!(false)])?;

        // The relatives differ from Llama in their defaults, their biases and a window.
        let mut config = Config::default();
        config.activation.set(fields, "hidden_act")?;
        let (mut groups, mut window) = (None, None);
        match kind {
            "mistral" => {
                (config.hidden, config.positions) = (14336, 131072);
                (groups, window) = (Some(8), Some(4096));
                fields.set(&mut window, &["sliding_window"])?;
            }
            "qwen2" => {
                fields.only("use_sliding_window", &[json!(false)])?;
                let kinds: Vec<String> = fields.get("layer_types")?.unwrap_or_default();
                if let Some(kind) = kinds.iter().find(|&kind| kind != "full_attention") {
                    return Err(format!("`layer_types` has {kind}, which is not supported"));
                }
                (config.vocabulary, config.hidden, config.positions) = (151936, 22016, 32768);
                (groups, config.end_of_text) = (Some(32), Vec::new());
                config.biases.attention_inputs = true;
            }
            _ => {
                fields.set(&mut config.biases.attention_inputs, &["attention_bias"])?;
                fields.set(&mut config.biases.attention_output, &["attention_bias"])?;
                fields.set(&mut config.biases.mlp, &["mlp_bias"])?;
            }
        }
        fields.set(&mut config.vocabulary, &["vocab_size"])?;
        fields.set(&mut config.positions, &["max_position_embeddings"])?;
        fields.set(&mut config.width, &["hidden_size"])?;
        fields.set(&mut config.layers, &["num_hidden_layers"])?;
        fields.set(&mut config.heads, &["num_attention_heads"])?;
        fields.set(&mut groups, &["num_key_value_heads"])?;
        fields.set(&mut config.hidden, &["intermediate_size"])?;
        fields.set(&mut config.eps, &["rms_norm_eps"])?;
        fields.set(&mut config.init_deviation, &["initializer_range"])?;
        fields.set(&mut config.tied, &["tie_word_embeddings"])?;
        fields.set_end_of_text(&mut config.end_of_text)?;
        config.groups = groups.unwrap_or(config.heads);
        config.head_width = fields.get("head_dim")?.unwrap_or(config.width / config.heads.max(1));
        config.dropout = fields.get("attention_dropout")?.unwrap_or(0.0);
        // A negative id counts from the end.
        let from_start = |id: i64| if id < 0 { id + config.vocabulary as i64 } else { id } as u32;
        config.padding = fields.get("pad_token_id")?.map(from_start);
        config.validate()?;

        (config.rope_base, config.rope_scaling) = RopeScaling::read(fields, config.positions)?;
        check_sizes(&[("sliding_window", window.unwrap_or(1))])?;
        config.positions = config.positions.min(window.unwrap_or(usize::MAX));
        Ok(config)
    }
}
