//! What generation is asked for, and what it gives.

use crate::errors::{ensure, invalid};
use crate::hub::ModelFiles;
use crate::models::ModelConfig;
use crate::{Key, Result, Tensor};

/// The options of [`generate`](crate::models::LanguageModel::generate).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Generation {
    /// The most tokens to add.
    pub max_new_tokens: usize,
    /// A text stops after any of these.
    pub end_of_text: Vec<u32>,
    /// How the tokens are chosen.
    pub decoding: Decoding,
}

/// A way to choose tokens.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Decoding {
    /// The likeliest token each time.
    Greedy,
    /// A random token each time.
    Sampled(Sampling),
    /// A search that keeps so many texts, for the highest mean log-probability. One beam is greedy.
    Beams(usize),
}

/// The distribution that tokens are drawn from. Its fields apply in order.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. Zero is greedy.
    pub temperature: f64,
    /// Keeps so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest of the likeliest tokens whose probabilities add up to this.
    pub top_p: f64,
    /// Selects the draws.
    pub key: Key,
}

/// What a model has added to a prompt.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Continuation {
    /// The new tokens. An end of text, if one was reached, is the last.
    pub tokens: Vec<u32>,
    /// The model's own for each token, whatever the temperature.
    pub log_probabilities: Vec<f32>,
}

impl Generation {
    /// Greedy, with no end of text.
    pub fn new(max_new_tokens: usize) -> Generation {
        Generation { max_new_tokens, end_of_text: Vec::new(), decoding: Decoding::Greedy }
    }

    /// Greedy, with the ends of text in `generation_config.json`, or else those in `config`.
    pub fn for_model(
        files: &ModelFiles,
        config: &ModelConfig,
        max_new_tokens: usize,
    ) -> Result<Generation> {
        let mut end_of_text = config.end_of_text().to_vec();
        files.generation_config(|fields| fields.set_end_of_text(&mut end_of_text))?;
        Ok(Generation { end_of_text, ..Generation::new(max_new_tokens) })
    }

    /// Whether a model with so many positions and tokens can continue `prompt` in this way.
    pub(crate) fn check(&self, prompt: &[u32], positions: usize, vocabulary: usize) -> Result<()> {
        let (length, new) = (prompt.len(), self.max_new_tokens);
        ensure!(length > 0, "the prompt is empty; the model needs a token to start from");
        ensure!(
            length <= positions,
            "the prompt's {length} tokens are more than the model's {positions} positions"
        );
        let room = positions - length;
        ensure!(
            new <= room,
            "the model's {positions} positions leave room for {room} new tokens after the prompt's \
             {length}, not for {new}"
        );
        for &token in prompt {
            let is_known = (token as usize) < vocabulary;
            ensure!(
                is_known,
                "the prompt has the token {token}, but the model has only {vocabulary}"
            );
        }
        match self.decoding {
            Decoding::Beams(beams) if !(1..=vocabulary).contains(&beams) => Err(invalid(format!(
                "the beams must number from 1 to the model's {vocabulary} tokens, not {beams}"
            ))),
            Decoding::Sampled(sampling) => sampling.check(),
            _ => Ok(()),
        }
    }

    /// Whether each of `tokens`, as new token number `count`, is the last of its text.
    pub(super) fn ends(&self, tokens: &Tensor, count: &Tensor) -> Result<Tensor> {
        let is_full = count.ge(self.max_new_tokens as i64)?.broadcast_to(tokens.dims())?;
        self.end_of_text.iter().try_fold(is_full, |ends, &id| ends.or(tokens.eq(i64::from(id))?))
    }
}

impl Sampling {
    /// The model's own distribution.
    pub fn new(key: Key) -> Sampling {
        Sampling { temperature: 1.0, top_k: None, top_p: 1.0, key }
    }

    fn check(&self) -> Result<()> {
        let Sampling { temperature, top_k, top_p, .. } = *self;
        let is_usable = (0.0..f64::INFINITY).contains(&temperature);
        ensure!(is_usable, "the temperature must be finite and 0 or more, not {temperature}");
        ensure!(top_k != Some(0), "top-k must be at least 1");
        ensure!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        Ok(())
    }
}
