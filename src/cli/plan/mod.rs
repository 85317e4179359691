//! `oarlock plan`.

mod html;
mod report;
mod text;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use oarlock_launcher::rank::cores;
use oarlock_plan::{PlanSpec, Workload, choose, model_flops};

use self::report::{Costed, Report};
use super::lora::LoraOptions;
use super::optimizer::{Algorithm, OptimizerOptions};
use super::placement::{self, KINDS, PlacementOptions};
use super::values::{COMPUTED, fraction, one_of, positive};
use crate::errors::in_file;
use crate::files::{LARGEST_SETTINGS, read_text};
use crate::hub::ModelFiles;
use crate::models::ModelConfig;
use crate::planner::{free_bytes, measured, typical};
use crate::progress::say;
use crate::{Cluster, DType, Key, Result, Tree, run_on_threads};

/// On more ranks, a dry run of the plain `context` plan would take longer than the search.
const MOST_PLAIN_CONTEXT: usize = 32;

#[derive(Args)]
pub(super) struct Options {
    /// A Hugging Face folder or hub id. No weights are needed or downloaded
    #[arg(long, value_name = "M")]
    model: PathBuf,
    /// Rows in the global batch
    #[arg(long, value_name = "B", value_parser = positive::<NonZeroUsize>)]
    batch: NonZeroUsize,
    /// Tokens in a row
    #[arg(long, value_name = "T", value_parser = positive::<NonZeroUsize>)]
    seq: NonZeroUsize,
    /// Plan for packed rows, as `oarlock train --pack` has them
    #[arg(long)]
    pack: bool,
    /// The number of ranks in the job
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    ranks: u32,
    /// The dtype of the forward and backward passes
    #[arg(long, default_value = "f32", value_parser = one_of(COMPUTED))]
    dtype: DType,
    /// The dropout probability [default: those in the model's config.json]
    #[arg(long, value_name = "P", value_parser = fraction)]
    dropout: Option<f64>,
    /// The optimizer, whose state takes memory
    #[arg(long, value_name = "NAME", default_value = "adamw")]
    optimizer: Algorithm,
    /// A cluster file, or `a100`, `h100`, `h200` or `b200` [default: this host's processors, measured]
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw the plan on a self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the plan, for `oarlock train --plan`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    lora: LoraOptions,
    #[command(flatten)]
    placement: PlacementOptions,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let report = report(options)?;
    if let Some(path) = &options.save {
        report.chosen.spec.write(path)?;
    }
    if let Some(path) = &options.html {
        std::fs::write(path, html::render(&report)).map_err(|cause| in_file(path, cause))?;
    }
    match options.json {
        true => say(format_args!("{:#}", report.json())),
        false => say(text::render(&report)),
    }
    Ok(())
}

fn report(options: &Options) -> Result<Report> {
    let mut files = ModelFiles::open(&options.model)?;
    let mut config = ModelConfig::read(&files)?;
    // Training uses a stored head that differs from the embedding, so the plan must place it.
    files.local_weights().map(|weights| config.untie_for(&weights)).transpose()?;
    options.dropout.into_iter().for_each(|probability| config.set_dropout(probability));
    options.lora.apply((&mut files, &mut config), options.dropout, options.dtype, Key::new(0))?;
    let (ranks, rows) = (options.ranks as usize, options.batch.get());
    let seq = options.seq.get();
    placement::check_seq(seq, &config)?;
    let (cluster, reference) = cluster(options)?;
    let dtype = options.dtype;
    let optimizer =
        OptimizerOptions { optimizer: options.optimizer, ..OptimizerOptions::default() };
    let step = placement::step(&config, &optimizer, ([rows, seq], options.pack), dtype)?;
    let request =
        options.placement.request(cluster.clone(), ranks, cluster.device.memory_bytes as u64)?;
    options.placement.check(ranks)?;
    let reference = options.placement.request(reference, ranks, 0)?;
    let costed = |name, placement: &PlacementOptions| {
        let spec = placement.spec((&config, &step, rows), &reference, &request)?;
        let spec = spec.map_or_else(|| choose(&step, &request), Ok)?;
        Ok(Costed { name, prediction: request.predict(&step, &spec)?, spec })
    };
    let parameters = Vec::from_iter(
        step.model.leaves().into_iter().map(|(path, leaf)| (path, leaf.shape().clone())),
    );
    let (model, count) = (options.model.display(), placement::parameters(&step, ""));
    let packed = if options.pack { "packed " } else { "" };
    let chosen =
        costed(if options.placement.is_auto() { "auto" } else { "given" }, &options.placement)?;
    // Only without recomputation does a dry run keep the activations within a layer.
    let activations = match chosen.spec.recompute.is_empty() {
        true => chosen.prediction.activations.clone(),
        false => {
            let keeping = PlanSpec { recompute: Vec::new(), ..chosen.spec.clone() };
            request.predict(&step, &keeping)?.activations
        }
    };
    let has_experts = activations.iter().any(|it| it.expert_dim.is_some());
    let kinds = KINDS.into_iter().filter(|&kind| match kind {
        "context" => ranks <= MOST_PLAIN_CONTEXT,
        "expert" => has_experts,
        _ => true,
    });
    // Ranks that take turns on a core also share its peak.
    let share = if options.cluster.is_none() { cluster.device.efficiency } else { 1.0 };
    Ok(Report {
        subject: format!(
            "{model}: {count}, {packed}batches of {rows} x {seq}, {dtype}, on {ranks} of: {}",
            cluster.name
        ),
        memory_limit: request.memory_limit,
        tokens: rows as f64 * seq as f64,
        model_flops: model_flops(|mesh| step.trace(mesh))?,
        peak_flops: cluster.device.peak_flops(dtype) * share,
        ranks_per_host: cluster.devices_per_host,
        imbalance: has_experts.then_some(request.imbalance),
        chosen,
        others: kinds.map(|it| costed(it, &options.placement.plain(it))).collect::<Result<_>>()?,
        activations,
        parameters,
    })
}

/// The cluster, and what the trainer would balance a hand-written pipeline by.
fn cluster(options: &Options) -> Result<(Cluster, Cluster)> {
    let ranks = options.ranks as usize;
    let Some(path) = &options.cluster else { return this_host(ranks) };
    let cluster = match path.to_str().filter(|_| !path.exists()).and_then(Cluster::preset) {
        Some(preset) => preset,
        None => Cluster::parse(&read_text(path, LARGEST_SETTINGS)?)
            .map_err(|error| in_file(path, error.message()))?,
    };
    match cluster.hosts.map(|hosts| hosts.saturating_mul(cluster.devices_per_host)) {
        Some(devices) if devices < ranks => {
            Err(in_file(path, format!("its {devices} devices are too few for {ranks} ranks")))
        }
        _ => Ok((cluster.clone(), cluster)),
    }
}

/// Threads stand in for the ranks. Where there are more ranks than cores, they take turns.
fn this_host(ranks: usize) -> Result<(Cluster, Cluster)> {
    let threads = ranks.min(cores().max(2));
    let measure = |world| Ok((measured(&world)?, typical(&world), free_bytes(&world)?));
    let (mut cluster, reference, free) = run_on_threads(threads, measure)?.swap_remove(0);
    let share = threads as f64 / ranks as f64;
    (cluster.name, cluster.devices_per_host) = ("this host's processors".to_owned(), ranks);
    (cluster.device.memory_bytes, cluster.device.efficiency) = (free as f64 * share, share);
    cluster.within_host.bytes_per_second *= share;
    Ok((cluster, reference))
}
