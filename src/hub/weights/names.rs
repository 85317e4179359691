//! What a family's parameters are in the files of `transformers`.

use std::ops::Range;

use super::mixture::{Form, MixtureNames};
use crate::errors::invalid;
use crate::{Result, Tensor};

/// The output layer's weight. It has this path in every family, and this name in the files.
pub(crate) const HEAD: &str = "lm_head.weight";

/// What `transformers` most often puts before the paths of a model that has an output layer.
const USUAL_BASES: [&str; 2] = ["transformer.", "model."];

/// A family's table of names. A parameter is one stored tensor or some of its rows, with the elements
/// in the same order. The shapes differ where a model keeps heads as dimensions of their own.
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
    pub stacks: &'static [Stack],
    pub mixture: MixtureNames,
    /// The ends of the names of stored constants that `transformers` now computes.
    pub buffers: &'static [&'static str],
}

/// A layer of the files that is several of the model's, with their weights stacked by rows. So each
/// can be sharded by itself.
#[derive(Debug)]
pub(crate) struct Stack {
    /// Such as `qkv_proj`.
    pub whole: &'static str,
    /// In the order of their rows, and of the model's leaves. All but the first have the same shape.
    pub parts: &'static [&'static str],
}

/// A parameter's place in a [`Stack`].
pub(crate) struct Part {
    /// Its path, with the name of the whole layer in place of its own.
    pub whole: String,
    pub index: usize,
    pub count: usize,
}

/// Consecutive leaves, whose elements are those of these stored tensors, in order.
pub(crate) struct Run {
    pub leaves: Range<usize>,
    /// The names and shapes that `save_pretrained` gives them.
    pub tensors: Vec<(String, Vec<usize>)>,
}

/// What a parameter is in the files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WeightKind {
    /// A layer's weight matrix. The parameter's first `row_dims` dimensions make its rows, and the
    /// others its columns. The rows are the outputs, as in `torch.nn.Linear`, unless `inputs_first`.
    Linear { row_dims: usize, inputs_first: bool },
    /// `[ids, width]`, for tokens or positions. A head that is not tied is one too.
    Embedding,
    /// `[experts, width]`, which scores the experts of a mixture.
    Router,
    /// `[experts, outputs, inputs]`: one of the matrices of each expert.
    Experts,
    /// A bias, or the weight of a norm. It is stored flat.
    Vector,
}

impl Names {
    /// The kind of the parameter that has this path and shape.
    pub fn kind(&self, path: &str, shape: &[usize]) -> Result<WeightKind> {
        match self.listed_kind(path) {
            Some(kind) => Ok(kind),
            None if path == self.embedding || path == HEAD => Ok(WeightKind::Embedding),
            None if shape.len() == 1 || path.ends_with(".bias") => Ok(WeightKind::Vector),
            None => Err(invalid(format!("the family's table of names lacks `{path}`"))),
        }
    }

    /// The same for the table's matrices, whose paths alone tell it.
    pub fn listed_kind(&self, path: &str) -> Option<WeightKind> {
        self.matrices.iter().find(|(ending, _)| path.ends_with(ending)).map(|it| it.1)
    }

    /// The place of a path in a stack, if it leads into one of its parts.
    pub fn part(&self, path: &str) -> Option<Part> {
        self.stacks.iter().find_map(|Stack { whole, parts }| {
            parts.iter().enumerate().find_map(|(index, part)| {
                let (before, after) = path.split_once(&format!(".{part}."))?;
                Some(Part { whole: format!("{before}.{whole}.{after}"), index, count: parts.len() })
            })
        })
    }

    /// The path by which an adapter knows the weight at this path: that of its layer, or in a mixture
    /// that of a parameter.
    pub fn adapted(&self, path: &str) -> Option<String> {
        let whole = self.part(path).map_or(path.to_owned(), |it| it.whole);
        let layer = || whole.strip_suffix(".weight").map(str::to_owned);
        self.mixture.fused(path).map(|it| it.whole).or_else(layer)
    }

    /// How the files hold all of a model's leaves.
    pub fn runs(&self, leaves: &[(String, &Tensor)]) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        for (index, (path, leaf)) in leaves.iter().enumerate() {
            if let Some(Form { shape, pieces }) = self.mixture.forms(path, leaf.shape()).first() {
                let tensors = pieces.iter().map(|(path, _)| (self.name(path), shape.clone()));
                runs.push(Run { leaves: index..index + 1, tensors: tensors.collect() });
                continue;
            }
            let (part, shape) = (self.part(path), self.stored_shape(path, leaf.shape())?);
            let name = self.name(part.as_ref().map_or(path, |it| &it.whole));
            match runs.last_mut().filter(|_| part.is_some_and(|it| it.index > 0)) {
                Some(run) => {
                    run.leaves.end += 1;
                    run.tensors[0].1[0] += shape[0];
                }
                None => runs.push(Run { leaves: index..index + 1, tensors: vec![(name, shape)] }),
            }
        }
        Ok(runs)
    }

    /// The shape that a parameter has in the files, or would have if it were stored by itself.
    pub fn stored_shape(&self, path: &str, shape: &[usize]) -> Result<Vec<usize>> {
        let merged = |dims: &[usize]| dims.iter().product();
        Ok(match self.kind(path, shape)? {
            WeightKind::Linear { row_dims, .. } => {
                vec![merged(&shape[..row_dims]), merged(&shape[row_dims..])]
            }
            WeightKind::Embedding | WeightKind::Router | WeightKind::Experts => shape.to_vec(),
            WeightKind::Vector => vec![merged(shape)],
        })
    }

    fn name(&self, path: &str) -> String {
        format!("{}{path}", if path == HEAD { "" } else { self.base })
    }
}

impl Part {
    /// Where its `own` rows start among the `total` of the stack, unless they cannot be among them.
    pub fn first_row(&self, own: usize, total: usize) -> Option<usize> {
        match self.index {
            0 => (own < total).then_some(0),
            _ => total.checked_sub((self.count - self.index) * own),
        }
    }
}

/// The names that a parameter may have in a file, in the order in which they are tried.
pub(super) fn spellings(base: &str, path: &str) -> impl Iterator<Item = String> {
    ["", base].into_iter().chain(USUAL_BASES).map(move |base| format!("{base}{path}"))
}

/// The path of the parameter that has this name in a file.
pub(super) fn path_of<'a>(base: &str, name: &'a str) -> &'a str {
    [base].iter().chain(&USUAL_BASES).find_map(|base| name.strip_prefix(base)).unwrap_or(name)
}
