//! `oarlock eval`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;

use super::data_options::DataOptions;
use super::inputs::Inputs;
use super::lora::AdapterOption;
use super::memory::check_room;
use super::optimizer::OptimizerOptions;
use super::output;
use super::placement::{self, PlacementOptions, Step};
use super::rows::RowOptions;
use super::start::{self, Start};
use super::values::{COMPUTED, DEVICES, one_of, positive};
use crate::agreement::Terms;
use crate::data::Split;
use crate::errors::in_file;
use crate::models::{LanguageModel, ModelConfig};
use crate::planner::{Forward, free_bytes, typical};
use crate::train::evaluate;
use crate::{DType, Device, Error, ErrorKind, Plan, Result, Tree, World, progress};

#[derive(Args)]
#[command(args_override_self = true)]
pub(super) struct Options {
    /// A Hugging Face folder or hub id, or a checkpoint
    #[arg(long, value_name = "M")]
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterOption,
    #[command(flatten)]
    data: DataOptions,
    /// Rows in the global batch, which does not change the result
    #[arg(long, value_name = "B", default_value = "4", value_parser = positive::<NonZeroUsize>)]
    batch: NonZeroUsize,
    #[command(flatten)]
    rows: RowOptions,
    /// What each rank computes on
    #[arg(long, default_value = "cpu", value_parser = one_of(DEVICES), help_heading = "Placement")]
    device: Device,
    /// The dtype of the weights and the forward pass
    #[arg(long, default_value = "f32", value_parser = one_of(COMPUTED), help_heading = "Placement")]
    dtype: DType,
    #[command(flatten)]
    placement: PlacementOptions,
}

pub(super) fn run(options: &Options, resolved: &toml::Table) -> Result<()> {
    let world = crate::init(options.device)?;
    let mesh = options.placement.agreed_mesh(&world, "eval", resolved, &["seq"])?;
    let mut files = start::files(&world, &options.model)?;
    let mut config = ModelConfig::read(&files)?;
    options.adapter.apply((&mut files, &mut config), options.dtype)?;
    Terms::default().and_config(&files)?.and_adapter(&config)?.agree(&world)?;
    options.rows.seq.map(|seq| placement::check_seq(seq.get(), &config)).transpose()?;
    check_room(&world, ("evaluating", options.dtype.size() as f64), &config, mesh.as_ref())?;

    let Options { model, data, .. } = options;
    let tokens = Inputs::new(&world, data, (model, &files, &config)).data(Split::Evaluation)?;
    let seq = options.rows.seq(&tokens, None, config.positions())?;
    Terms::default().and_tokens("--data", &tokens).and("--seq", seq).agree(&world)?;
    let batches = options.rows.batches(tokens, [options.batch.get(), seq], None)?;
    let batches = batches.with_packing(config.needs_packing());
    options.rows.check(&world, "--data", &batches)?;
    let start = Start::open(&world, &files, &mut config)?
        .ok_or_else(|| in_file(model, "there are no weights to evaluate"))?;

    let (shape, dtype) = ((batches.shape(), batches.has_packing()), options.dtype);
    let step = placement::step(&config, &OptimizerOptions::default(), shape, dtype)?;
    let plan = plan(&world, &options.placement, (&config, &step, options.batch.get()))?;
    let spec = oarlock_plan::PlanSpec::of(&plan, &step.model).to_value();
    (Terms::default().and_weights(&world, start.files())?)
        .and("the number of rows in --data", batches.all_rows())
        .and_fields("the plan", "", &spec)
        .agree(&world)?;
    let model = start.load(&plan, &config)?.map_leaves(|_, it| it.cast(dtype))?;

    let bar = progress::bar(batches.in_a_pass(), "evaluating [{bar:24}] {pos}/{len}, {eta} left");
    let indices = bar.wrap_iter(0..batches.in_a_pass());
    let all = indices.map(|index| batches.batch(index, &plan.batch()));
    let evaluation = evaluate(&plan, &model, dtype, all, LanguageModel::loss)?;
    let (loss, tokens) = (evaluation.loss, evaluation.count as u64);
    if !loss.is_finite() {
        return Err(Error::new(ErrorKind::Value, format!("the loss in {dtype} is {loss}")));
    }
    let figures = json!({ "loss": loss, "perplexity": loss.exp(), "tokens": tokens });
    output::lines([Ok(figures)].into_iter().filter(|_| world.rank() == 0))
}

/// The layout that the options name, or else the first that fits of some that move ever more.
/// The planner's search is for a step with gradients, so it is not asked.
fn plan(
    world: &World,
    options: &PlacementOptions,
    job @ (_, step, rows): (&ModelConfig, &Step, usize),
) -> Result<Plan> {
    let free = (options.is_auto() && options.memory_limit.is_none()).then(|| free_bytes(world));
    let limit = options.memory_limit.or(free.transpose()?);
    let (request, mut least) = (options.request(typical(world), world.size(), 0)?, u64::MAX);
    let layouts = if options.is_auto() { layouts(options, rows, world.size()) } else { Vec::new() };
    for layout in layouts.iter().chain((!options.is_auto()).then_some(options)) {
        let Some(spec) = layout.layout(job, &request)? else { continue };
        let Some(limit) = limit else { return spec.on(world) };
        match request.predict(&Forward(step), &spec)?.peak_bytes {
            peak if peak <= limit => return spec.on(world),
            peak => least = least.min(peak),
        }
    }
    let [least, limit] = [least, limit.unwrap_or(0)].map(HumanBytes);
    let message = format!(
        "the evaluation needs about {least} a rank, but has {limit}; try a smaller --batch or --seq"
    );
    Err(Error::new(ErrorKind::Device, message))
}

/// Each takes the batch whole, and then with one row at a time on each rank.
fn layouts(options: &PlacementOptions, rows: usize, ranks: usize) -> Vec<PlacementOptions> {
    let kinds = [("data", rows.div_ceil(ranks)), ("fsdp", rows.div_ceil(ranks)), ("tensor", rows)];
    let both = |(kind, most): (&str, usize)| {
        [1, most].map(|count| PlacementOptions {
            micro_batches: options.micro_batches.or(NonZeroUsize::new(count)),
            ..options.plain(kind)
        })
    };
    kinds.into_iter().flat_map(both).collect()
}
