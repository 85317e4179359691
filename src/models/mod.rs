//! Models, and the Hugging Face files that they are read from and written to.

mod cache;
mod ends;
mod export;
mod fields;
mod files;
mod generate;
pub mod gpt2;
mod hub;
mod language;
pub mod llama;
mod names;
mod tokenizer;
mod weights;

pub(crate) use ends::Ends;
pub use export::Export;
pub use files::ModelFiles;
pub use generate::{Continuation, Decoding, Generation, Sampling};
pub use language::{LanguageModel, ModelConfig};
pub(crate) use weights::HEAD;
pub use weights::Weights;

use crate::errors::invalid;
use crate::{Mesh, Plan, Result};

/// Gives each mesh axis the role that it is named after. `shards` are those of the `tensor` axis.
fn plan_by_axis_names(mesh: &Mesh, shards: &[(&str, usize)]) -> Result<Plan> {
    mesh.names().iter().try_fold(Plan::new(mesh), |plan, axis| match axis.as_str() {
        "data" => plan.data(axis),
        "fsdp" => plan.fsdp(axis),
        "tensor" => plan.tensor(axis, shards),
        "pipeline" => plan.pipeline(axis, &[]),
        _ => Err(invalid(format!(
            "a mesh axis must be `data`, `fsdp`, `tensor` or `pipeline`, not `{axis}`"
        ))),
    })
}
