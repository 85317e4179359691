//! Models, and the Hugging Face files that they are read from and written to.

mod export;
mod fields;
mod files;
pub mod gpt2;
mod hub;
mod language;
pub mod llama;
mod weights;

pub use export::Export;
pub use files::ModelFiles;
pub use language::{LanguageModel, ModelConfig};
pub use weights::Weights;

use crate::errors::invalid;
use crate::{Mesh, Plan, Result, Tensor};

/// Gives each mesh axis the role that it is named after. `shards` are those of the `tensor` axis.
fn plan_by_axis_names(mesh: &Mesh, shards: &[(&str, usize)]) -> Result<Plan> {
    mesh.names().iter().try_fold(Plan::new(mesh), |plan, axis| match axis.as_str() {
        "data" => plan.data(axis),
        "fsdp" => plan.fsdp(axis),
        "tensor" => plan.tensor(axis, shards),
        _ => Err(invalid(format!("a mesh axis must be `data`, `fsdp` or `tensor`, not `{axis}`"))),
    })
}

/// The length of the rows of `tokens`, if a model with so many positions can take them.
fn checked_length(tokens: &Tensor, positions: usize) -> Result<usize> {
    match **tokens.shape() {
        [_, length] if length <= positions => Ok(length),
        [_, length] => {
            Err(invalid(format!("{length} tokens are more than the model's {positions} positions")))
        }
        _ => Err(invalid(format!("tokens must be [batch, position], not {}", tokens.shape()))),
    }
}
