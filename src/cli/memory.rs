//! A quick check that a model can fit at all.

use indicatif::HumanBytes;

use crate::{Error, ErrorKind, Result};

/// A weight, its gradient and AdamW's two moments, all `f32`.
const BYTES_FOR_A_PARAMETER: f64 = 16.0;

/// Refuses a model that cannot fit even without its activations. Ranks would take their memory a
/// little at a time, until the system killed one of them. With no `axes`, any plan may follow.
pub(super) fn check_room(
    parameters: f64,
    axes: Option<&[(String, usize)]>,
    ranks: usize,
) -> Result<()> {
    let Some(capacity) = crate::host::total_bytes() else { return Ok(()) };
    let ranks_here = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|it| it.parse().ok());
    let replicas = axes.into_iter().flatten().find(|(name, _)| name == "data").map_or(1, |it| it.1);
    let shards = ranks / replicas;
    let copies = ranks_here.unwrap_or(1.0) / shards as f64;
    let needed = parameters * BYTES_FOR_A_PARAMETER * copies;
    if needed <= capacity as f64 {
        return Ok(());
    }
    let would_fit_sharded = needed / copies <= capacity as f64;
    let mesh =
        axes.map(|axes| Vec::from_iter(axes.iter().map(|(name, size)| format!("{name}={size}"))));
    let place = mesh.map_or_else(String::new, |mesh| format!(" on the mesh {}", mesh.join(",")));
    let message = format!(
        "training {parameters} parameters{place} takes at least {} of memory, but this \
         host has {}{}",
        HumanBytes(needed as u64),
        HumanBytes(capacity),
        if would_fit_sharded { "; try --parallel fsdp" } else { "" }
    );
    Err(Error::new(ErrorKind::Device, message))
}
