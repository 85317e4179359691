//! What all ways of decoding share.

use super::history::History;
use super::options::Generation;
use crate::{Result, Tensor, Tree};

/// What a way of decoding carries from one token to the next.
pub(super) trait Search: Tree {
    /// Chooses from `log_probabilities`, which are `[row, token]`, and adds to the history.
    fn choose(
        &mut self,
        log_probabilities: &Tensor,
        history: &mut History,
        generation: &Generation,
    ) -> Result<Choice>;
}

pub(super) struct Choice {
    /// The next token of each row.
    pub tokens: Tensor,
    /// The row that each continues, unless that is itself.
    pub parents: Option<Tensor>,
    pub goes_on: Tensor,
}

/// The `k` largest of each row and their indices, whole on every rank.
pub(super) fn largest(x: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
    let (values, indices) = x.topk(k.min(x.shape()[x.ndim() - 1]), -1)?;
    Ok((everywhere(&values)?, everywhere(&indices)?))
}

pub(super) fn everywhere(x: &Tensor) -> Result<Tensor> {
    x.reshard(x.mesh().replicated().placements())
}
