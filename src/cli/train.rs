//! `oarlock train`.

use std::num::NonZeroUsize;
use std::time::Instant;

use super::inputs;
use super::memory::check_room;
use super::options::{Decay, Options, Precision, Processor};
use super::recovery::{Record, Recovery};
use super::report::{Reporter, Step};
use super::step::{State, Stepper};
use crate::data::Batches;
use crate::errors::invalid;
use crate::models::{LanguageModel, ModelConfig, ModelFiles};
use crate::nn::Params;
use crate::optim::{AdamW, Schedule};
use crate::{DType, Device, Key, Mesh, Result, Tree, World};

const DEFAULT_SEQ: usize = 128;

pub(super) fn run(options: &Options) -> Result<()> {
    let world = crate::init(match options.device {
        Processor::Cpu => Device::Cpu,
        Processor::Cuda => Device::Cuda,
    })?;
    let mesh = mesh(&world, options)?;
    let [weights_key, order_key, dropout_key] = Key::new(options.seed).split();

    // The quick checks come first, so that a mistake shows before a long download.
    let files = ModelFiles::open(&options.model)?;
    let mut config = ModelConfig::read(&files)?;
    if let Some(probability) = options.dropout {
        config.set_dropout(probability);
    }
    let seq = options.seq.map_or(DEFAULT_SEQ.min(config.positions()), NonZeroUsize::get);
    if seq > config.positions() {
        return Err(invalid(format!(
            "--seq {seq} is more than the model's {} positions",
            config.positions()
        )));
    }
    if let Processor::Cpu = options.device {
        check_room(config.parameters(), &mesh)?;
    }
    let mut recovery = Recovery::open(&world, options)?;
    let tokens = inputs::tokens(&options.data, options, &files, &config)?;
    let (rows, token_count, data) =
        (options.batch.get(), tokens.count(), inputs::describe(&tokens));
    let batches = Batches::new(tokens, rows, seq, (!options.no_shuffle).then_some(order_key))?;
    inputs::warn_of_long_pairs(&world, "--data", &batches)?;
    let mut reporter = Reporter::new(&world, options, rows * seq)?;

    let plan = config.plan(&mesh)?;
    let weights = files.weights()?;
    let params = match &weights {
        Some(weights) => Params::stored(&plan, weights),
        None => Params::random(&plan, weights_key),
    };
    let model = LanguageModel::new(&params, &config)?;
    let mut optimizer = AdamW::new(&model)?;
    (optimizer.betas, optimizer.weight_decay) = (options.betas, options.weight_decay);
    optimizer.clip = (options.clip > 0.0).then_some(options.clip);
    let schedule = schedule(options);
    let dtype = match options.dtype {
        Precision::F32 => DType::F32,
        Precision::Bf16 => DType::BF16,
    };

    let parameters: usize = model.leaves().iter().map(|(_, leaf)| leaf.shape().numel()).sum();
    let origin = if weights.is_some() { "pretrained" } else { "random" };
    let mut state = State { model, optimizer };
    let done = recovery.resume(&mut state, |start| {
        let pretrained = weights.as_ref().map(|_| &start.model);
        Record::new(options, &files, pretrained, (&batches, token_count), &mesh)
    })?;
    reporter.start(
        done,
        format_args!(
            "{parameters} {origin} parameters, {data}, batches of {rows} x {seq}; \
         {dtype} on {}, mesh {mesh} over {}",
            world.device(),
            world.backend()
        ),
    );

    let mut stepper = Stepper::new(&plan, dtype, dropout_key, options.eager);
    for step in done + 1..=options.steps.get() {
        let (started, received) = (Instant::now(), world.bytes_received());
        let batch = batches.get(step - 1, &plan.batch())?;
        let (loss, grad_norm);
        (state, loss, grad_norm) = stepper
            .run(state, batch, step, schedule.at(step))
            .map_err(|error| recovery.fail(error))?;
        let seconds = started.elapsed().as_secs_f64();
        reporter
            .step(Step { step, loss, grad_norm, seconds }, world.bytes_received() - received)?;
        if recovery.after_step(step, &state)? {
            break;
        }
    }
    reporter.finish();
    recovery.finish()?;
    Ok(())
}

fn mesh(world: &World, options: &Options) -> Result<Mesh> {
    let Some(axes) = &options.mesh else { return world.mesh([(&options.parallel, world.size())]) };
    // The mistake is in the option, so the error should not point at a line of this file.
    world.mesh(axes.0.clone()).map_err(|error| invalid(format!("--{}", error.message())))
}

fn schedule(options: &Options) -> Schedule {
    let steps = options.steps.get();
    let warmup = options.warmup.unwrap_or(steps / 20);
    match options.schedule {
        Decay::Constant => Schedule::constant(options.lr, warmup),
        Decay::Cosine => Schedule::cosine(options.lr, warmup, steps),
    }
}
