//! Continuing a prompt. One compiled function reads it, and then loops over the new tokens.

mod beams;
mod single;
mod trail;

use super::cache::Cache;
use super::{LanguageModel, ModelConfig, ModelFiles};
use crate::errors::invalid;
use crate::{DType, Key, Result, Tensor, Tree, compile, while_loop};
use beams::Beams;
use single::Single;
use trail::Trail;

/// The options of [`LanguageModel::generate`].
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
        let unknown = prompt.iter().find(|&&token| token as usize >= vocabulary);
        let complaint = match (unknown, self.decoding) {
            _ if length == 0 => "the prompt is empty; the model needs a token to start from".into(),
            _ if length > positions => {
                format!(
                    "the prompt's {length} tokens are more than the model's {positions} positions"
                )
            }
            _ if new > positions - length => format!(
                "the model's {positions} positions leave room for {} new tokens after the prompt's \
                 {length}, not for {new}",
                positions - length
            ),
            (Some(token), _) => {
                format!("the prompt has the token {token}, but the model has only {vocabulary}")
            }
            (_, Decoding::Beams(beams)) if !(1..=vocabulary).contains(&beams) => {
                format!(
                    "the beams must number from 1 to the model's {vocabulary} tokens, not {beams}"
                )
            }
            (_, Decoding::Sampled(sampling)) => return sampling.check(),
            _ => return Ok(()),
        };
        Err(invalid(complaint))
    }

    /// Whether each of `tokens`, as new token number `count`, is the last of its text.
    fn ends(&self, tokens: &Tensor, count: &Tensor) -> Result<Tensor> {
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
        if !(0.0..f64::INFINITY).contains(&temperature) {
            Err(invalid(format!("the temperature must be finite and 0 or more, not {temperature}")))
        } else if top_k == Some(0) {
            Err(invalid("top-k must be at least 1"))
        } else if !(0.0..=1.0).contains(&top_p) {
            Err(invalid(format!("top-p must be from 0 to 1, not {top_p}")))
        } else {
            Ok(())
        }
    }
}

impl LanguageModel {
    /// Continues a prompt. All ranks call it with the same arguments, and get the same result.
    ///
    /// ```
    /// use oarlock::models::{Decoding, Generation, LanguageModel, ModelConfig, ModelFiles};
    /// use oarlock::nn::Params;
    /// use oarlock::{DType, Key};
    ///
    /// oarlock::run_on_threads(2, |world| {
    ///     let files = ModelFiles::open("tests/fixtures/llama-tiny")?;
    ///     let config = ModelConfig::read(&files)?;
    ///     let plan = config.plan(&world.mesh([("tensor", 2)])?)?;
    ///     let model = LanguageModel::new(&Params::random(&plan, Key::new(0)), &config)?;
    ///
    ///     let mut generation = Generation::for_model(&files, &config, 5)?;
    ///     generation.decoding = Decoding::Beams(4);
    ///     let text = plan.compute(&model, DType::F32)?.generate(&[72, 105], &generation)?;
    ///     assert_eq!(text.tokens.len(), 5);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), oarlock::Error>(())
    /// ```
    pub fn generate(&self, prompt: &[u32], generation: &Generation) -> Result<Continuation> {
        let (table, positions) = self.tokens_and_positions();
        generation.check(prompt, positions, table.shape()[0])?;
        if generation.max_new_tokens == 0 {
            return Ok(Continuation::default());
        }
        let (mesh, ids) = (table.mesh(), Vec::from_iter(prompt.iter().map(|&id| i64::from(id))));
        let prompt = mesh.replicated().from_slice(&ids, [1, ids.len()])?;
        match generation.decoding {
            Decoding::Beams(width @ 2..) => {
                decode(self, prompt, generation, Beams::new(mesh, width)?)
            }
            Decoding::Greedy | Decoding::Beams(_) => {
                decode(self, prompt, generation, Single { sampling: None })
            }
            Decoding::Sampled(sampling) => {
                decode(self, prompt, generation, Single { sampling: Some(sampling) })
            }
        }
    }
}

/// What a way of decoding carries from one token to the next.
trait Search: Tree {
    /// Chooses from `log_probabilities`, which are `[row, token]`, and adds to the trail.
    fn choose(
        &mut self,
        log_probabilities: &Tensor,
        trail: &mut Trail,
        generation: &Generation,
    ) -> Result<Choice>;
}

struct Choice {
    /// The next token of each row.
    tokens: Tensor,
    /// The row that each continues, unless that is itself.
    parents: Option<Tensor>,
    goes_on: Tensor,
}

/// The variables of the loop.
#[derive(Clone, Tree)]
struct State<S: Search> {
    /// `[row, position]`, which the cache has not seen.
    tokens: Tensor,
    cache: Cache,
    search: S,
    trail: Trail,
    goes_on: Tensor,
}

fn decode<S: Search>(
    model: &LanguageModel,
    prompt: Tensor,
    generation: &Generation,
    search: S,
) -> Result<Continuation> {
    let whole = |(model, search, tokens): (LanguageModel, S, Tensor)| {
        let step = |State { tokens, mut cache, mut search, mut trail, .. }: State<S>| {
            let logits = model.next_logits(&tokens, &mut cache)?.cast(DType::F32)?;
            let Choice { tokens, parents, goes_on } =
                search.choose(&logits.log_softmax(1)?, &mut trail, generation)?;
            if let Some(parents) = parents {
                cache = cache.reordered(&parents)?;
            }
            Ok(State { tokens: tokens.unsqueeze(1)?, cache, search, trail, goes_on })
        };
        let (trail, goes_on) =
            (Trail::new(tokens.mesh())?, tokens.mesh().replicated().scalar(true)?);
        // With the prompt read before the loop, only the cache's length is unknown within it.
        let first = step(State { tokens, cache: Cache::empty(), search, trail, goes_on })?;
        Ok(while_loop(first, |state| Ok(state.goes_on.clone()), step)?.trail)
    };
    compile(whole).call((model.clone(), search, prompt))?.read()
}

/// The `k` largest of each row and their indices, whole on every rank.
fn largest(x: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
    let (values, indices) = x.topk(k.min(x.shape()[x.ndim() - 1]), -1)?;
    Ok((everywhere(&values)?, everywhere(&indices)?))
}

fn everywhere(x: &Tensor) -> Result<Tensor> {
    x.reshard(x.mesh().replicated().placements())
}
