//! What attention remembers from one call of a model to the next.

use crate::errors::invalid;
use crate::{Int, Result, Shape, Tensor, Tree, concat};

/// Each layer's keys and values for the tokens so far, as `[row, group, position, head width]`.
#[derive(Clone, Tree)]
pub(super) struct KvCache {
    /// Absent if nothing is to be kept.
    layers: Option<Vec<[Tensor; 2]>>,
}

/// One layer's part of a [`KvCache`].
pub(super) struct Past<'a> {
    cache: &'a mut KvCache,
    layer: usize,
}

impl KvCache {
    pub fn empty() -> KvCache {
        KvCache { layers: Some(Vec::new()) }
    }

    /// Keeps nothing, for a model that is given whole rows.
    pub fn off() -> KvCache {
        KvCache { layers: None }
    }

    /// Layers must be asked for in order.
    pub fn past(&mut self, layer: usize) -> Past<'_> {
        Past { cache: self, layer }
    }

    /// Row `i` becomes what row `parents[i]` was.
    pub fn reordered(&self, parents: &Tensor) -> Result<KvCache> {
        self.map_leaves(|_, leaf| leaf.index_select(parents, 0))
    }

    /// Where `tokens` stand, after those seen so far, in a model with `limit` positions.
    pub fn positions(&self, tokens: &Tensor, limit: usize) -> Result<Positions> {
        let length = match **tokens.shape() {
            [_, Shape::UNKNOWN] => None,
            [_, length] if length <= limit => Some(length),
            [_, length] => {
                let message =
                    format!("{length} tokens are more than the model's {limit} positions");
                return Err(invalid(message));
            }
            _ => {
                let message = format!("tokens must be [batch, position], not {}", tokens.shape());
                return Err(invalid(message));
            }
        };
        let range = |end: Int| tokens.mesh().replicated().arange(end);
        Ok(match (self.layers.iter().flatten().next(), length) {
            (Some([keys, _]), _) => Positions::At((range(tokens.dim(1)?)? + keys.dim(2)?)?),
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
    /// Takes the keys and values of new tokens, and gives those of all tokens.
    pub fn extended(self, keys: Tensor, values: Tensor) -> Result<[Tensor; 2]> {
        let Some(layers) = &mut self.cache.layers else { return Ok([keys, values]) };
        match layers.get_mut(self.layer) {
            Some(kept) => {
                *kept = [concat(&[&kept[0], &keys], 2)?, concat(&[&kept[1], &values], 2)?];
            }
            None => layers.push([keys, values]),
        }
        Ok(layers[self.layer].clone())
    }
}
