//! The usual parameter groups of a language model, by what each weight is in `transformers`.

use std::collections::BTreeMap;

use super::adaptation::factor_kind;
use super::{LanguageModel, ModelConfig};
use crate::errors::invalid;
use crate::hub::WeightKind;
use crate::nn::Params;
use crate::optim::{Groups, Matrix, Muon};
use crate::{Key, Plan, Result, Tree, World, join_path};

/// In these, `path` is that of the language model: `""` if it is the whole model, or the name of
/// its field. They pass over its frozen parameters.
impl Groups {
    /// Gives the weight matrices of a language model's layers to `muon`, but not its embeddings or
    /// its head. Muon reads each as the matrix that `transformers` has.
    pub fn muon_for_layers(
        self,
        path: &str,
        config: &ModelConfig,
        mut muon: Muon,
    ) -> Result<Groups> {
        let mut patterns = Vec::new();
        for (pattern, kind) in weight_kinds(path, config)? {
            if kind == WeightKind::Experts {
                return Err(invalid(format!(
                    "Muon cannot take `{pattern}`, which holds a matrix for each expert; use AdamW"
                )));
            }
            if let WeightKind::Linear { row_dims, .. } = kind {
                muon = muon.matrix_within(path, &pattern, Matrix::RowsFirst(row_dims));
                patterns.push(pattern);
            }
        }
        Ok(self.optimizer_within(path, patterns, muon))
    }

    /// Gives the biases and norms of a language model no weight decay.
    pub fn decay_only_matrices(self, path: &str, config: &ModelConfig) -> Result<Groups> {
        let vectors =
            weight_kinds(path, config)?.into_iter().filter(|it| it.1 == WeightKind::Vector);
        Ok(self.weight_decay_within(path, vectors.map(|it| it.0), 0.0))
    }
}

/// By patterns in which `*` stands for the layer.
fn weight_kinds(path: &str, config: &ModelConfig) -> Result<BTreeMap<String, WeightKind>> {
    let plan = Plan::new(&World::meta(0, 1).mesh([("rank", 1)])?);
    let model = LanguageModel::new(&Params::random(&plan, Key::new(0)), config)?;
    let pattern = |own: &str| {
        let names = own.split('.').map(|it| if it.parse::<usize>().is_ok() { "*" } else { it });
        join_path(path, Vec::from_iter(names).join("."))
    };
    let (leaves, names) = (model.leaves(), config.outline().names);
    let kind =
        |own: &str, shape| factor_kind(own, shape).map_or_else(|| names.kind(own, shape), Ok);
    leaves.iter().map(|(own, leaf)| Ok((pattern(own), kind(own, leaf.shape())?))).collect()
}
