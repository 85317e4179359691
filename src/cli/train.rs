//! `oarlock train`.

use serde_json::json;

use super::course::{Course, Validation};
use super::destination::Destination;
use super::inputs;
use super::memory::{check_room, training};
use super::options::Options;
use super::placement;
use super::recovery::{Record, Recovery};
use super::start::{self, Start};
use crate::agreement::Terms;
use crate::data::TokenBatch;
use crate::errors::invalid;
use crate::hub::ModelFiles;
use crate::models::{LanguageModel, ModelConfig};
use crate::nn::Params;
use crate::optim::Groups;
use crate::progress::note;
use crate::train::{Format, Trainer, TrainerBuilder};
use crate::{DType, Key, PipelineSchedule, Plan, Result, World};

/// Options whose defaults depend on the data. The ranks compare them once that is read.
const DERIVED: [&str; 4] = ["seq", "warmup", "val-every", "val-batches"];

type Builder<'a> = TrainerBuilder<'a, LanguageModel, TokenBatch, Groups>;

pub(super) fn run(options: &Options, mut resolved: toml::Table) -> Result<()> {
    let world = crate::init(options.device)?;
    let [weights_key, order_key, dropout_key] = Key::new(options.seed).split();

    // The quick checks come first, so that a mistake shows before a long download.
    let (files, mut config) = checked_model(&world, options, &resolved, weights_key)?;
    let (recovery, checkpoints) = Recovery::open(&world, options)?;
    let mut destination = Destination::check(&world, options, &files, &config)?;
    let course =
        Course::read(&world, options, (&files, &config), recovery.reading.clone(), order_key)?;
    destination.as_mut().map(|it| it.carry(course.template.as_deref())).transpose()?;
    let weights = Start::open(&world, &files, &mut config)?;
    let stored = weights.as_ref().and_then(Start::files);
    Terms::default().and_weights(&world, stored)?.agree(&world)?;

    let (batches, shape @ [rows, _]) = (&course.batches, course.batches.shape());
    let form = (shape, batches.has_packing());
    let step = placement::step(&config, &options.optimizer, form, options.dtype)?;
    let model = |plan: &Plan| match &weights {
        Some(weights) if !plan.mesh().world().device().is_meta() => weights.load(plan, &config),
        _ => LanguageModel::new(&Params::random(plan, weights_key), &config),
    };
    let record = Box::new(|start: &LanguageModel, plan: &Plan| {
        let pretrained = weights.as_ref().map(|_| start);
        let record = Record::new(options, (&files, &config), pretrained, &course, plan.mesh())?;
        Ok(recovery.with(record))
    });
    let origin = if weights.is_some() { "pretrained " } else { "random " };
    let parameters = placement::parameters(&step, origin);
    let batch = |index, layout: &_| batches.batch(index, layout);
    let mut builder = Trainer::builder(&world, model, batch, LanguageModel::loss)
        .optimizer(step.recipe.optimizer.clone())
        .schedule(options.schedule.schedule(course.steps))
        .steps(course.steps)
        .clip(Some(options.optimizer.clip).filter(|&norm| norm > 0.0))
        .dtype(options.dtype)
        .key(dropout_key)
        .eager(options.eager)
        .checkpoint_frozen(config.adaptation().is_none())
        .stop_on_signal(destination.is_some())
        .largest_batch(|layout| TokenBatch::zeros(layout, shape, batches.has_packing()))
        .description(format!("{parameters}, {}", describe(&course)))
        .format(Format { question: question(&world, options, &config, shape), record });
    let widths = batches.widths()?.min(course.steps.try_into().unwrap_or(usize::MAX));
    builder = match options.placement.given(&world, &config, &step, rows, widths)? {
        Some(plan) => builder.plan(plan),
        None => builder.planner(options.placement.planner(&world).batch_shapes(widths)),
    };
    drop(step);
    if let Some(checkpoints) = checkpoints {
        builder = builder.checkpoints(checkpoints).checkpoint_every(options.checkpoint_every.get());
    }

    let mut trainer = watched(builder, options, &course).build()?;
    if let Some(checkpoints) = trainer.checkpoints().filter(|_| world.rank() == 0) {
        for (name, value) in course.derived(options) {
            resolved.entry(name).or_insert((value as i64).into());
        }
        recovery.save_options(resolved, course.steps, checkpoints, trainer.is_done())?;
    }
    trainer.run()?;
    destination.map_or(Ok(()), |it| it.export(&trainer, (&config, stored), course.steps))
}

/// The model's files and configuration, after all checks that need neither data nor weights.
fn checked_model(
    world: &World,
    options: &Options,
    resolved: &toml::Table,
    weights_key: Key,
) -> Result<(ModelFiles, ModelConfig)> {
    let mesh = options.placement.agreed_mesh(world, "train", resolved, &DERIVED)?;
    if options.tf32 && (world.device().is_host() || options.dtype != DType::F32) {
        return Err(invalid(
            "--tf32 is for --device cuda with --dtype f32, and has no effect otherwise",
        ));
    }
    world.allow_tf32(options.tf32);
    let mut files = start::files_to_train(world, options)?;
    let mut config = ModelConfig::read(&files)?;
    if let Some(probability) = options.dropout {
        config.set_dropout(probability);
    }
    options.lora.apply((&mut files, &mut config), options.dropout, options.dtype, weights_key)?;
    Terms::default().and_config(&files)?.and_adapter(&config)?.agree(world)?;
    if options.lora.is_on() && config.outline().has_experts() {
        note(world, "the experts and their routers are frozen, and get no adapter");
    }
    options.rows.seq.map(|seq| placement::check_seq(seq.get(), &config)).transpose()?;
    let usage = training(options.optimizer.optimizer, options.placement.shard_optimizer, &config);
    check_room(world, usage, &config, mesh.as_ref())?;
    Ok((files, config))
}

/// Adds the validation, and all that the run reports.
fn watched<'a>(builder: Builder<'a>, options: &Options, course: &'a Course) -> Builder<'a> {
    // Scripts that read a plain run's metrics expect a `loss` on every line.
    let has_line_zero = !course.drops_last || options.val_split.is_some();
    let mut builder = builder
        .throughput("tokens", |batch: &TokenBatch| batch.inputs.shape().numel())
        .unpadded(|index| course.batches.real_tokens(index))
        .steps_per_epoch(course.batches.in_a_pass())
        .metrics_at_step_zero(has_line_zero)
        .perplexity();
    if let Some(file) = &options.metrics {
        builder = builder.metrics(file);
    }
    if let Some(folder) = &options.tensorboard {
        builder = builder.tensorboard(folder);
    }
    match &course.validation {
        Some(Validation { batches, count, every }) => builder
            .validation(*count, |index, layout| batches.batch(index, layout))
            .validate_every(*every),
        None => builder,
    }
}

fn describe(Course { batches, drops_last, .. }: &Course) -> String {
    let (data, [rows, width]) = (inputs::describe(batches.tokens()), batches.shape());
    match (batches.is_packed(), !drops_last && batches.tokens().examples() > 0) {
        (true, _) => {
            let all = batches.all_rows();
            format!("{data} packed in {all} rows, batches of {rows} x {width}")
        }
        (false, true) => format!("{data}, batches of up to {rows} x {width}"),
        (false, false) => format!("{data}, batches of {rows} x {width}"),
    }
}

/// What decides the planner's choice, as released checkpoints have it.
fn question(
    world: &World,
    options: &Options,
    config: &ModelConfig,
    shape: [usize; 2],
) -> serde_json::Value {
    let placement = &options.placement;
    let is_gpipe = placement.schedule() == PipelineSchedule::GPipe;
    let dropout = match config.adaptation() {
        Some(adaptation) => json!([options.dropout, adaptation.fields()["lora_dropout"]]),
        None => json!(options.dropout),
    };
    let choices = (placement.memory_limit, placement.micro_batches, is_gpipe, dropout);
    let (dtype, is_host) = (options.dtype.name(), world.device().is_host());
    let question = match placement.virtual_stages().filter(|&count| count > 1) {
        Some(count) => json!([world.size(), shape, dtype, is_host, choices, count]),
        None => json!([world.size(), shape, dtype, is_host, choices]),
    };
    placement.expert_imbalance.into_iter().fold(question, |rest, it| json!([rest, it]))
}
