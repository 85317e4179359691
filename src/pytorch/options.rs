//! The keywords of the Python `Trainer`, as it sends them in JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;

/// The shape that each parameter and buffer has in the module, by its name.
pub(super) type Shapes = BTreeMap<String, Vec<usize>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Options {
    pub parallel: String,
    pub mesh: Option<String>,
    pub micro_batches: Option<usize>,
    pub memory_limit: Option<String>,
    pub clip: Option<f64>,
    pub dtype: String,
    pub tf32: bool,
    pub checkpoint_dir: Option<PathBuf>,
    pub checkpoint_every: Option<u64>,
    /// Whether each rank passes only its own rows of a batch.
    pub local_rows: bool,
    /// Selects the dropout masks of a new run.
    pub seed: u64,
    pub shapes: Shapes,
    pub buffers: BTreeSet<String>,
}
