//! What attention remembers from one call of a model to the next.

use crate::errors::ensure;
use crate::{Int, Result, Shape, Tensor, Tree, concat};

/// Each layer's keys and values for the tokens so far, as `[row, group, position, head width]`.
/// The default keeps nothing, for a model that is given whole rows.
#[derive(Clone, Default, Tree)]
pub(super) struct KvCache {
    /// Absent if nothing is to be kept.
    layers: Option<Vec<[Tensor; 2]>>,
    /// `[row, position]`. A layer with a window keeps the keys of only the last of them.
    tokens: Option<Tensor>,
}

/// One layer's part of a [`KvCache`].
pub(super) struct Past<'a> {
    cache: &'a mut KvCache,
    layer: usize,
    window: Option<usize>,
}

impl KvCache {
    pub fn empty() -> KvCache {
        KvCache { layers: Some(Vec::new()), tokens: None }
    }

    /// Layers must be asked for in order. With a `window`, the queries see only so many keys.
    pub fn past(&mut self, layer: usize, window: Option<usize>) -> Past<'_> {
        Past { cache: self, layer, window }
    }

    /// Those seen so far, if there are any.
    pub fn tokens(&self) -> Option<&Tensor> {
        self.tokens.as_ref()
    }

    /// Row `i` becomes what row `parents[i]` was.
    pub fn reordered(&self, parents: &Tensor) -> Result<KvCache> {
        self.map_leaves(|_, leaf| leaf.index_select(parents, 0))
    }

    /// Takes `tokens` in after those seen so far, and gives their places among a model's `limit`.
    pub fn positions(&mut self, tokens: &Tensor, limit: usize) -> Result<Positions> {
        let shape = tokens.shape();
        ensure!(shape.len() == 2, "tokens must be [batch, position], not {shape}");
        let length = Some(shape[1]).filter(|&it| it != Shape::UNKNOWN);
        if let Some(length) = length {
            ensure!(length <= limit, "{length} tokens are more than the model's {limit} positions");
        }
        let range = |end: Int| tokens.mesh().replicated().arange(end);
        let seen = self.tokens.take();
        if self.layers.is_some() {
            let all = seen.as_ref().map(|seen| concat(&[seen, tokens], 1)).transpose()?;
            self.tokens = all.or_else(|| Some(tokens.clone()));
        }
        Ok(match (seen, length) {
            (Some(seen), _) => Positions::At((range(tokens.dim(1)?)? + seen.dim(1)?)?),
            (None, Some(length)) => Positions::First(length),
            // The look-up makes a row that is too long an error when the graph runs.
            (None, None) => {
                Positions::At(range(limit.into())?.index_select(&range(tokens.dim(1)?)?, 0)?)
            }
        })
    }
}

pub(super) enum Positions {
    /// So many, from the start.
    First(usize),
    /// These, which a graph learns when it runs.
    At(Tensor),
}

impl Past<'_> {
    /// Takes the keys and values of new tokens, and gives all that their queries may see.
    pub fn extended(self, keys: Tensor, values: Tensor) -> Result<[Tensor; 2]> {
        let Some(layers) = &mut self.cache.layers else { return Ok([keys, values]) };
        match layers.get_mut(self.layer) {
            Some(kept) => {
                *kept = [concat(&[&kept[0], &keys], 2)?, concat(&[&kept[1], &values], 2)?];
            }
            None => layers.push([keys, values]),
        }
        let all = layers[self.layer].clone();
        if let Some(window) = self.window {
            let [keys, values] = all.each_ref().map(|it| it.slice(2, -(window as isize)..));
            layers[self.layer] = [keys?, values?];
        }
        Ok(all)
    }
}

/// The length of the rows of `tokens`, as a scalar.
pub(super) fn length(tokens: &Tensor) -> Result<Tensor> {
    tokens.mesh().replicated().scalar(0i64)? + tokens.dim(1)?
}
