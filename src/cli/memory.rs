//! A quick check that a model can fit at all.

use indicatif::HumanBytes;

use super::optimizer::Algorithm;
use super::placement::replicates;
use crate::models::ModelConfig;
use crate::{Error, ErrorKind, Mesh, Result, World, host};

/// What is done with a model, and the bytes that each parameter takes for that.
type Use = (&'static str, f64);
pub(super) const LOADING: Use = ("loading", 4.0);

/// A weight, its gradient and the optimizer's moments, all `f32`. Only AdamW always has two.
/// If those are sharded, each rank is sure to have only a whole copy of the weight, in 16 bits.
/// With an adapter, that applies only to its factors, and the model's own weights are only held.
pub(super) fn training(optimizer: Algorithm, shards_optimizer: bool, config: &ModelConfig) -> Use {
    let whole = if optimizer == Algorithm::Adamw { 16.0 } else { 12.0 };
    let trained = if shards_optimizer { 2.0 } else { whole };
    let Some(adaptation) = config.adaptation() else { return ("training", trained) };
    let share = adaptation.parameters() / config.outline().parameters;
    ("training", adaptation.frozen_dtype().size() as f64 + share * trained)
}

/// Refuses a model that cannot fit on CPUs even without its activations. Ranks would take their
/// memory a little at a time, until the system killed one. With no `mesh`, any plan may follow.
pub(super) fn check_room(
    world: &World,
    (doing, bytes_each): Use,
    config: &ModelConfig,
    mesh: Option<&Mesh>,
) -> Result<()> {
    if !world.device().is_host() {
        return Ok(());
    }
    let axes = mesh.into_iter().flat_map(|it| it.names().iter().zip(it.sizes()));
    let replicas: usize = axes.filter(|it| replicates(it.0)).map(|it| it.1).product();
    let parameters = config.outline().parameters;
    let least_share = parameters * bytes_each / world.size() as f64;
    let pools = host::shared_memory(world)?;
    let lacking = |share: f64| {
        let full =
            pools.iter().filter(|(pool, ranks)| share * *ranks as f64 > pool.total_bytes as f64);
        full.min_by_key(|(pool, _)| pool.total_bytes)
    };
    let share = least_share * replicas as f64;
    let Some((pool, ranks)) = lacking(share) else { return Ok(()) };
    let place = mesh.map_or_else(String::new, |mesh| format!(" on the mesh {mesh}"));
    let message = format!(
        "{doing} {parameters} parameters{place} takes at least {} of memory, but {} {}{}",
        HumanBytes((share * *ranks as f64) as u64),
        if pool.group.is_some() { "the job's control group allows" } else { "this host has" },
        HumanBytes(pool.total_bytes),
        if lacking(least_share).is_none() { "; try --parallel fsdp" } else { "" }
    );
    Err(Error::new(ErrorKind::Device, message))
}
