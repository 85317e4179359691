//! Continuing a prompt. One compiled function reads it, and then loops over the new tokens.

mod beams;
mod history;
mod options;
mod sample;
mod search;

use super::LanguageModel;
use super::family::Outline;
use super::kv_cache::KvCache;
use crate::{DType, Result, Tensor, Tree, compile, while_loop};
use beams::Beams;
use history::History;
pub use options::{Continuation, Decoding, Generation, Sampling};
use sample::Sampler;
use search::{Choice, Search};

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
        let prompt = self.checked_prompt(prompt, generation)?;
        if generation.max_new_tokens == 0 {
            return Ok(Continuation::default());
        }
        let mesh = prompt.mesh().clone();
        match generation.decoding {
            Decoding::Beams(width @ 2..) => {
                decode(self, prompt, generation, Beams::new(&mesh, width)?)
            }
            _ => decode(self, prompt, generation, Sampler),
        }
    }

    /// As [`generate`](Self::generate), but `goes_on` sees the new tokens whenever there is one
    /// more, and may end the text. A beam search shows its tokens only once it has ended.
    pub(crate) fn stream(
        &self,
        prompt: &[u32],
        generation: &Generation,
        mut goes_on: impl FnMut(&[u32]) -> Result<bool>,
    ) -> Result<Continuation> {
        if let Decoding::Beams(2..) = generation.decoding {
            let mut text = self.generate(prompt, generation)?;
            let mut length = 1;
            while length <= text.tokens.len() && goes_on(&text.tokens[..length])? {
                length += 1;
            }
            text.tokens.truncate(length);
            text.log_probabilities.truncate(length);
            return Ok(text);
        }
        let (mut tokens, mut cache) = (self.checked_prompt(prompt, generation)?, KvCache::empty());
        let (mut text, mut next) = (Continuation::default(), generation.clone());
        for count in 0..generation.max_new_tokens as u64 {
            if let Decoding::Sampled(it) = generation.decoding {
                next.decoding = Decoding::Sampled(Sampling { key: it.key.at(count), ..it });
            }
            let state = State::new(tokens, cache, Sampler)?.step(self, &next)?;
            let new = state.history.read()?;
            let ends = new.tokens.iter().any(|token| generation.end_of_text.contains(token));
            text.tokens.extend(new.tokens);
            text.log_probabilities.extend(new.log_probabilities);
            if !goes_on(&text.tokens)? || ends {
                break;
            }
            (tokens, cache) = (state.tokens, state.cache);
        }
        Ok(text)
    }

    /// `[1, position]`, on the model's mesh.
    fn checked_prompt(&self, prompt: &[u32], generation: &Generation) -> Result<Tensor> {
        let Outline { names, positions, vocabulary, .. } = self.decoder().outline();
        generation.check(prompt, positions, vocabulary)?;
        let (leaves, path) = (self.leaves(), names.embedding);
        let embedding = leaves.iter().find(|it| it.0 == path).expect("a model has its embedding");
        let ids = Vec::from_iter(prompt.iter().map(|&id| i64::from(id)));
        embedding.1.mesh().replicated().from_slice(&ids, [1, ids.len()])
    }
}

/// The variables of the loop.
#[derive(Clone, Tree)]
struct State<S: Search> {
    /// `[row, position]`, which the cache has not seen.
    tokens: Tensor,
    cache: KvCache,
    search: S,
    history: History,
    goes_on: Tensor,
}

impl<S: Search> State<S> {
    fn new(tokens: Tensor, cache: KvCache, search: S) -> Result<State<S>> {
        let (history, goes_on) =
            (History::new(tokens.mesh())?, tokens.mesh().replicated().scalar(true)?);
        Ok(State { tokens, cache, search, history, goes_on })
    }

    /// Reads the tokens, and chooses the next.
    fn step(self, model: &LanguageModel, generation: &Generation) -> Result<State<S>> {
        let State { tokens, cache, mut search, mut history, .. } = self;
        let model = model.decoder();
        let (last, cache) = model.advance(&tokens, cache)?;
        let logits = model.head(&model.final_norm(&last)?)?.squeeze(1)?.cast(DType::F32)?;
        let Choice { tokens, parents, goes_on } =
            search.choose(&logits.log_softmax(1)?, &mut history, generation)?;
        let cache = match parents {
            Some(parents) => cache.reordered(&parents)?,
            None => cache,
        };
        Ok(State { tokens: tokens.unsqueeze(1)?, cache, search, history, goes_on })
    }
}

fn decode<S: Search>(
    model: &LanguageModel,
    prompt: Tensor,
    generation: &Generation,
    search: S,
) -> Result<Continuation> {
    let whole = |(model, search, tokens): (LanguageModel, S, Tensor)| {
        let step = |state: State<S>| state.step(&model, generation);
        // With the prompt read before the loop, only the cache's length is unknown within it.
        let first = step(State::new(tokens, KvCache::empty(), search)?)?;
        Ok(while_loop(first, |state| Ok(state.goes_on.clone()), step)?.history)
    };
    compile(whole).call((model.clone(), search, prompt))?.read()
}
