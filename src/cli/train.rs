//! `oarlock train`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Instant;

use super::agreement::Terms;
use super::inputs;
use super::memory::{TRAINING, check_room};
use super::options::{Decay, Options, Processor};
use super::planned::Planned;
use super::pretrained;
use super::recovery::{Record, Recovery};
use super::report::{Reporter, Step};
use super::step::{State, Stepper};
use super::validation::Validation;
use crate::data::Batches;
use crate::errors::invalid;
use crate::models::{Export, LanguageModel, ModelConfig};
use crate::nn::Params;
use crate::optim::{AdamW, Schedule};
use crate::{DType, Key, Result, Tree};

const DEFAULT_SEQ: usize = 128;

pub(super) fn run(options: &Options, resolved: toml::Table) -> Result<()> {
    let world = crate::init(options.device.into())?;
    let axes = options.placement.axes(world.size())?;
    terms_of(options, &resolved, axes.as_deref()).agree(&world)?;
    let [weights_key, order_key, dropout_key] = Key::new(options.seed).split();

    // The quick checks come first, so that a mistake shows before a long download.
    let files = pretrained::files(&world, options)?;
    let mut config = ModelConfig::read(&files)?;
    if let Some(probability) = options.dropout {
        config.set_dropout(probability);
    }
    let seq = options.seq.map_or(DEFAULT_SEQ.min(config.positions()), NonZeroUsize::get);
    Terms::default().and_config(&files)?.and("--seq", seq).agree(&world)?;
    checked_seq(seq, config.positions())?;
    if let Processor::Cpu = options.device {
        check_room(&world, TRAINING, config.parameters(), axes.as_deref())?;
    }
    let mut recovery = Recovery::open(&world, options)?;
    let export_to =
        |folder: &Path| Export::new(&world, &files, folder, options.export_dtype.into());
    let export = options.export.as_deref().map(export_to).transpose()?;
    let tokens = inputs::tokens(&world, &options.data, options, &files, &config)?;
    Terms::default().and_tokens("--data", &tokens).agree(&world)?;
    let (rows, token_count, data) =
        (options.batch.get(), tokens.count(), inputs::describe(&tokens));
    let digest = tokens.digest();
    let batches = Batches::new(tokens, rows, seq, (!options.no_shuffle).then_some(order_key))?;
    inputs::warn_of_long_pairs(&world, "--data", &batches)?;
    let validation = Validation::new(&world, options, &files, &config, seq)?;
    let mut reporter = Reporter::new(&world, options, rows * seq)?;

    let dtype = DType::from(options.dtype);
    let weights = pretrained::weights(&world, &files, &mut config)?;
    Terms::default().and_weights(&world, weights.as_ref())?.agree(&world)?;
    let planned = Planned::new(&world, options, &config, [rows, seq])?;
    let plan = planned.spec.on(&world)?;
    let mesh = plan.mesh();
    Terms::default().and_fields("the plan", "", &planned.spec.to_value()).agree(&world)?;
    let model = match &weights {
        Some(weights) => pretrained::load(&plan, weights, &config)?,
        None => LanguageModel::new(&Params::random(&plan, weights_key), &config)?,
    };
    let mut optimizer = AdamW::new(&model)?;
    (optimizer.betas, optimizer.weight_decay) = (options.betas, options.weight_decay);
    optimizer.clip = (options.clip > 0.0).then_some(options.clip);
    let schedule = schedule(options);

    let parameters: usize = model.leaves().iter().map(|(_, leaf)| leaf.shape().numel()).sum();
    let origin = if weights.is_some() { "pretrained" } else { "random" };
    let mut state = State { model, optimizer };
    let done = recovery.resume(&mut state, |start| {
        let pretrained = weights.as_ref().map(|_| &start.model);
        Record::new(options, &files, pretrained, (&batches, token_count, digest), (mesh, &planned))
    })?;
    if world.rank() == 0 {
        save_options(options, &recovery, resolved, seq, validation.as_ref())?;
    }
    let (device, backend) = (world.device(), world.backend());
    let summary = format!(
        "{parameters} {origin} parameters, {data}, batches of {rows} x {seq}; \
         {dtype} on {device}, mesh {mesh} over {backend}{}",
        planned.remarks()
    );
    reporter.start(done, summary);
    let validate = |step, state: &State| match &validation {
        Some(validation) => validation.after(step, &state.model, &plan, dtype),
        None => Ok(None),
    };
    if done == 0
        && let Some(loss) = validate(0, &state)?
    {
        reporter.validation(0, loss);
    }

    let mut stepper = Stepper::new(&plan, dtype, dropout_key, options.eager);
    for step in done + 1..=options.steps.get() {
        let (started, received) = (Instant::now(), world.bytes_received());
        let (batch, lr) = (batches.get(step - 1, &plan.batch())?, schedule.at(step));
        let (loss, grad_norm);
        (state, loss, grad_norm) =
            stepper.run(state, batch, step, lr).map_err(|error| recovery.fail(error))?;
        let (seconds, bytes_received) =
            (started.elapsed().as_secs_f64(), world.bytes_received() - received);
        let figures = Step { step, loss, grad_norm, lr, seconds, bytes_received };
        reporter.step(figures, validate(step, &state)?)?;
        if recovery.after_step(step, &state)? {
            break;
        }
    }
    reporter.finish();
    if let Some((folder, export)) = recovery.finish()?.zip(export) {
        let is_as_asked = options.export.as_ref() == Some(&folder);
        let export = if is_as_asked { export } else { export_to(&folder)? };
        export.write(&state.model)?;
        reporter.show(format_args!("exported to {}", folder.display()));
    }
    Ok(())
}

/// The options, by what they mean. Those with a default that depends on files are compared later.
fn terms_of(options: &Options, resolved: &toml::Table, axes: Option<&[(String, usize)]>) -> Terms {
    let set_apart =
        ["seq", "val-every", "val-batches", "warmup", "parallel", "mesh", "memory-limit"];
    let axis = |(name, size): &(String, usize)| format!("{name}={size}");
    let mesh = axes.map(|axes| Vec::from_iter(axes.iter().map(axis)).join(","));
    Terms::of_command("train", resolved, &set_apart)
        .and("--warmup", options.warmup())
        .and("--parallel or --mesh", mesh.as_deref().unwrap_or("auto"))
        .and_any("--memory-limit", options.placement.memory_limit)
}

pub(super) fn checked_seq(seq: usize, positions: usize) -> Result<usize> {
    match seq <= positions {
        true => Ok(seq),
        false => {
            Err(invalid(format!("--seq {seq} is more than the model's {positions} positions")))
        }
    }
}

/// Beside the checkpoints, with the defaults that depend on the model and the data filled in.
fn save_options(
    options: &Options,
    recovery: &Recovery,
    mut resolved: toml::Table,
    seq: usize,
    validation: Option<&Validation>,
) -> Result<()> {
    let Some(folder) = &options.recovery.checkpoint_dir else { return Ok(()) };
    let validation = validation.map(|it| [("val-every", it.every), ("val-batches", it.count)]);
    let derived = [("seq", seq as u64), ("warmup", options.warmup())];
    for (name, value) in derived.into_iter().chain(validation.into_iter().flatten()) {
        resolved.entry(name).or_insert((value as i64).into());
    }
    recovery.save_options(resolved, folder)
}

fn schedule(options: &Options) -> Schedule {
    let (steps, warmup) = (options.steps.get(), options.warmup());
    match options.schedule {
        Decay::Constant => Schedule::constant(options.lr, warmup),
        Decay::Cosine => Schedule::cosine(options.lr, warmup, steps),
    }
}
