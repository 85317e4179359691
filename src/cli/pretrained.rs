//! Opening and loading the model that a command starts from, with a word on all that is left out.

use crate::agreement::gather;
use crate::hub::{Adapter, ModelFiles, Weights};
use crate::models::{LanguageModel, ModelConfig};
use crate::nn::Params;
use crate::progress::{remark, warn};
use crate::{Error, ErrorKind, Plan, Result, World};

/// Says so if the model may have files that the run has to do without.
pub(super) fn warn_of_unknown_files(world: &World, files: &ModelFiles) {
    if world.rank() == 0
        && let names @ [_, ..] = &files.unreachable_files()[..]
    {
        warn(format_args!(
            "the model is used without {}, which the cache lacks and the hub cannot be asked for",
            names.join(", ")
        ));
    }
}

/// The weights, if there are any. Where they overrule `config`, it is changed.
pub(super) fn weights(
    world: &World,
    files: &ModelFiles,
    config: &mut ModelConfig,
) -> Result<Option<Weights>> {
    warn_of_unknown_files(world, files);
    let Some(weights) = files.weights()? else { return Ok(None) };
    if config.untie_for(&weights)? {
        remark(
            world,
            "config.json ties lm_head to the embedding, but the stored one differs and is used",
        );
    }
    if let Some(path) = weights.adapter.as_ref().map(Adapter::path) {
        remark(world, format_args!("the adapter {} is merged into the weights", path.display()));
    }
    if files.is_lenient && files.has_adapter() {
        remark(world, "the saved run began without the model's adapter, and goes on without it");
    }
    if files.hides_shards() {
        remark(
            world,
            "model.safetensors is read, and not the shards in model.safetensors.index.json",
        );
    }
    Ok(Some(weights))
}

/// Each rank reads only its own shards, and a fault in any of them is the same error on all.
pub(super) fn load(plan: &Plan, weights: &Weights, config: &ModelConfig) -> Result<LanguageModel> {
    let outcome = LanguageModel::new(&Params::stored(plan, weights), config);
    let all = gather(plan.mesh().world(), &outcome.as_ref().err().map(Error::to_string))?;
    match all.into_iter().flatten().next() {
        Some(first) => Err(Error::new(ErrorKind::Input, first)),
        None => outcome,
    }
}
