//! Continuing a prompt. One compiled function reads it, and then loops over the new tokens.

mod beams;
mod history;
mod options;
mod sample;
mod search;

use super::LanguageModel;
use super::family::{Outline, Pass};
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
        let Outline { positions, vocabulary, .. } = self.decoder().family().outline();
        generation.check(prompt, positions, vocabulary)?;
        if generation.max_new_tokens == 0 {
            return Ok(Continuation::default());
        }
        let (leaves, path) = (self.leaves(), self.decoder().family().names().embedding);
        let embedding = leaves.iter().find(|it| it.0 == path).expect("a model has its embedding");
        let mesh = embedding.1.mesh();
        let ids = Vec::from_iter(prompt.iter().map(|&id| i64::from(id)));
        let prompt = mesh.replicated().from_slice(&ids, [1, ids.len()])?;
        match generation.decoding {
            Decoding::Beams(width @ 2..) => {
                decode(self, prompt, generation, Beams::new(mesh, width)?)
            }
            Decoding::Greedy | Decoding::Beams(_) => {
                decode(self, prompt, generation, Sampler { sampling: None })
            }
            Decoding::Sampled(sampling) => {
                decode(self, prompt, generation, Sampler { sampling: Some(sampling) })
            }
        }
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

fn decode<S: Search>(
    model: &LanguageModel,
    prompt: Tensor,
    generation: &Generation,
    search: S,
) -> Result<Continuation> {
    let whole = |(model, search, tokens): (LanguageModel, S, Tensor)| {
        let step = |State { tokens, cache, mut search, mut history, .. }: State<S>| {
            let (model, mut pass) = (model.decoder(), Pass { cache, ..Pass::new(None) });
            let last = model.forward(&tokens, &mut pass)?.slice(1, -1..)?;
            let logits = model.head(&model.final_norm(&last)?)?.squeeze(1)?.cast(DType::F32)?;
            let Choice { tokens, parents, goes_on } =
                search.choose(&logits.log_softmax(1)?, &mut history, generation)?;
            let cache = match parents {
                Some(parents) => pass.cache.reordered(&parents)?,
                None => pass.cache,
            };
            Ok(State { tokens: tokens.unsqueeze(1)?, cache, search, history, goes_on })
        };
        let (history, goes_on) =
            (History::new(tokens.mesh())?, tokens.mesh().replicated().scalar(true)?);
        // With the prompt read before the loop, only the cache's length is unknown within it.
        let first = step(State { tokens, cache: KvCache::empty(), search, history, goes_on })?;
        Ok(while_loop(first, |state| Ok(state.goes_on.clone()), step)?.history)
    };
    compile(whole).call((model.clone(), search, prompt))?.read()
}
