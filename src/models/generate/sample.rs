//! Greedy and sampled decoding, which follow one text.

use super::history::History;
use super::options::{Decoding, Generation, Sampling};
use super::search::{Choice, Search, everywhere, largest};
use crate::{Result, Tensor, Tree};

/// Greedy, unless the generation asks for samples.
#[derive(Clone, Tree)]
pub(super) struct Sampler;

impl Search for Sampler {
    fn choose(
        &mut self,
        log_probabilities: &Tensor,
        history: &mut History,
        generation: &Generation,
    ) -> Result<Choice> {
        let row = log_probabilities.squeeze(0)?;
        let tokens = match generation.decoding {
            // A temperature that `f32` rounds to zero cannot divide.
            Decoding::Sampled(it) if it.temperature as f32 >= f32::MIN_POSITIVE => it.draw(&row)?,
            _ => row.argmax(0)?,
        };
        let tokens = everywhere(&tokens.unsqueeze(0)?)?;
        let score = everywhere(&row.index_select(&tokens, 0)?)?;
        history.best = history.push(&tokens, &score, &history.best.clone())?;
        let goes_on = generation.ends(&tokens, &history.steps()?)?.not()?.squeeze(0)?;
        Ok(Choice { tokens, parents: None, goes_on })
    }
}

impl Sampling {
    /// The largest of the logits plus Gumbel noise is a draw from their softmax. It needs no sort,
    /// and leaves a sharded vocabulary where it is.
    fn draw(&self, logits: &Tensor) -> Result<Tensor> {
        let logits = ((logits - logits.max(0)?)? / self.temperature)?;
        let uniform = logits.layout().uniform(self.key, logits.dims())?;
        let noisy = (&logits - (uniform.log()? * -1.0)?.log()?)?;
        if self.top_k.is_none() && self.top_p == 1.0 {
            return noisy.argmax(0);
        }
        let (sorted, ids) = largest(&logits, self.top_k.unwrap_or(usize::MAX))?;
        let mut noisy = everywhere(&noisy.index_select(&ids, 0)?)?;
        if self.top_p < 1.0 {
            let likelier = sorted.softmax(0)?.cumsum(0)?.pad(0, 1, 0, 0f32)?.slice(0, ..-1)?;
            // If none is kept, the tie goes to the first, which is the likeliest.
            noisy = likelier.lt(self.top_p)?.select(noisy, f64::NEG_INFINITY)?;
        }
        ids.index_select(&noisy.argmax(0)?, 0)
    }
}
