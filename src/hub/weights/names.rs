//! What a family's parameters are in the files of `transformers`.

use crate::Result;
use crate::errors::invalid;

/// The output layer's weight. It has this path in every family, and this name in the files.
pub(crate) const HEAD: &str = "lm_head.weight";

/// A family's table of names. Each parameter is exactly one stored tensor, with its elements in the
/// same order. The two differ only in shape, where a model keeps heads as dimensions of their own.
#[derive(Debug)]
pub(crate) struct Names {
    /// What the files put before each path but the head's, such as `model.`.
    pub base: &'static str,
    /// The path of the token embedding's weight, to which the head may be tied.
    pub embedding: &'static str,
    /// The path of the list of layers.
    pub layers: &'static str,
    /// The path of the norm that follows them.
    pub final_norm: &'static str,
    /// All other matrices, by the ends of their paths.
    pub matrices: &'static [(&'static str, WeightKind)],
    /// The ends of the names of stored constants that `transformers` now computes.
    pub buffers: &'static [&'static str],
}

/// What a parameter is in the files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WeightKind {
    /// A layer's weight matrix. The parameter's first `row_dims` dimensions make its rows, and the
    /// others its columns. The rows are the outputs, as in `torch.nn.Linear`, unless `inputs_first`.
    Linear { row_dims: usize, inputs_first: bool },
    /// `[ids, width]`, for tokens or positions. A head that is not tied is one too.
    Embedding,
    /// A bias, or the weight of a norm. It is stored flat.
    Vector,
}

impl Names {
    /// The kind of the parameter that has this path and shape.
    pub fn kind(&self, path: &str, shape: &[usize]) -> Result<WeightKind> {
        match self.matrices.iter().find(|(ending, _)| path.ends_with(ending)) {
            Some(&(_, kind)) => Ok(kind),
            None if path == self.embedding || path == HEAD => Ok(WeightKind::Embedding),
            None if shape.len() == 1 || path.ends_with(".bias") => Ok(WeightKind::Vector),
            None => Err(invalid(format!("the family's table of names lacks `{path}`"))),
        }
    }

    /// The name and shape that `save_pretrained` gives to a parameter.
    pub fn stored(&self, path: &str, shape: &[usize]) -> Result<(String, Vec<usize>)> {
        let merged = |dims: &[usize]| dims.iter().product();
        let shape = match self.kind(path, shape)? {
            WeightKind::Linear { row_dims, .. } => {
                vec![merged(&shape[..row_dims]), merged(&shape[row_dims..])]
            }
            WeightKind::Embedding => shape.to_vec(),
            WeightKind::Vector => vec![merged(shape)],
        };
        Ok((format!("{}{path}", if path == HEAD { "" } else { self.base }), shape))
    }
}
