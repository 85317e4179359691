use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::Result;
use crate::errors::in_file;
use crate::models::ModelFiles;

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
    pub hidden: Option<usize>,
    /// Added to the variance in layer norms.
    pub eps: f64,
    /// The standard deviation of new weights.
    pub init_deviation: f64,
    /// Whether the output layer shares the token embedding's weight.
    pub tied: bool,
    /// The dropout of training.
    pub dropout: Dropout,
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
            eps: 1e-5,
            init_deviation: 0.02,
            tied: true,
            dropout: Dropout::everywhere(0.1),
        }
    }
}

impl Config {
    /// Reads a model's `config.json`. An option that would change the mathematics is an error.
    pub fn read(files: &ModelFiles) -> Result<Config> {
        let (path, fields) = files.config()?;
        Config::from_fields(&fields).map_err(|message| in_file(&path, message))
    }

    /// The number of parameters, in a type that no configuration overflows.
    pub(crate) fn parameters(&self) -> f64 {
        let [vocabulary, positions, width, layers] =
            [self.vocabulary, self.positions, self.width, self.layers].map(|size| size as f64);
        let hidden = self.hidden.map_or(4.0 * width, |hidden| hidden as f64);
        let block = width * (4.0 * width + 2.0 * hidden + 9.0) + hidden;
        let tables = if self.tied { 1.0 } else { 2.0 };
        (tables * vocabulary + positions + 2.0) * width + layers * block
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Config { vocabulary, positions, width, layers, heads, .. } = *self;
        let sizes = [
            ("vocab_size", vocabulary),
            ("n_positions", positions),
            ("n_embd", width),
            ("n_layer", layers),
            ("n_head", heads),
            ("n_inner", self.hidden.unwrap_or(1)),
        ];
        if let Some((name, _)) = sizes.iter().find(|(_, size)| *size == 0) {
            return Err(format!("`{name}` must not be 0"));
        }
        if width % heads != 0 {
            return Err(format!("`n_embd` ({width}) is not a multiple of `n_head` ({heads})"));
        }
        let Dropout { embedding, attention, residual } = self.dropout;
        let fractions = [
            ("embd_pdrop", embedding),
            ("attn_pdrop", attention),
            ("resid_pdrop", residual),
            ("layer_norm_epsilon", self.eps),
        ];
        match fractions.iter().find(|(_, value)| !(0.0..1.0).contains(value)) {
            Some((name, value)) => Err(format!("`{name}` is {value}, which is not in [0, 1)")),
            None => Ok(()),
        }
    }

    fn from_fields(fields: &Map<String, Value>) -> Result<Config, String> {
        match fields.get("model_type") {
            Some(kind) if kind == "gpt2" => {}
            Some(kind) => {
                return Err(format!("unknown architecture {kind}; the known one is \"gpt2\""));
            }
            None => return Err("there is no `model_type` to name the architecture".to_owned()),
        }
        let supported = [
            (
                "activation_function",
                vec![json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")],
            ),
            ("scale_attn_weights", vec![json!(true)]),
            ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
            ("add_cross_attention", vec![json!(false)]),
            ("pruned_heads", vec![json!({})]),
        ];
        for (name, values) in supported {
            if let Some(value) = fields.get(name).filter(|value| !values.contains(value)) {
                return Err(format!("`{name}` is {value}, but only {} is supported", values[0]));
            }
        }

        let mut config = Config::default();
        set(&mut config.vocabulary, fields, &["vocab_size"])?;
        set(&mut config.positions, fields, &["n_positions", "max_position_embeddings"])?;
        set(&mut config.width, fields, &["n_embd", "hidden_size"])?;
        set(&mut config.layers, fields, &["n_layer", "num_hidden_layers"])?;
        set(&mut config.heads, fields, &["n_head", "num_attention_heads"])?;
        set(&mut config.hidden, fields, &["n_inner"])?;
        set(&mut config.eps, fields, &["layer_norm_epsilon"])?;
        set(&mut config.init_deviation, fields, &["initializer_range"])?;
        set(&mut config.tied, fields, &["tie_word_embeddings"])?;
        set(&mut config.dropout.embedding, fields, &["embd_pdrop"])?;
        set(&mut config.dropout.attention, fields, &["attn_pdrop"])?;
        set(&mut config.dropout.residual, fields, &["resid_pdrop"])?;
        config.check().map(|()| config)
    }
}

/// Overwrites `setting` with the field that has one of its names, if there is one.
fn set<T: DeserializeOwned>(
    setting: &mut T,
    fields: &Map<String, Value>,
    names: &[&str],
) -> Result<(), String> {
    for (name, value) in names.iter().filter_map(|&name| fields.get_key_value(name)) {
        *setting = T::deserialize(value).map_err(|error| format!("`{name}`: {error}"))?;
    }
    Ok(())
}
