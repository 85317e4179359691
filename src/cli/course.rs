//! What a training run goes through: its batches, those of its validations, and its steps.

use std::num::NonZeroU64;

use super::inputs::{Inputs, Reading};
use super::options::Options;
use crate::agreement::Terms;
use crate::data::{Batches, Split, Tokens};
use crate::errors::invalid;
use crate::files::{LARGEST_SETTINGS, read_text};
use crate::hub::ModelFiles;
use crate::models::ModelConfig;
use crate::{Key, Result, World};

const DEFAULT_VALIDATION_BATCHES: u64 = 20;

pub(super) struct Course {
    pub batches: Batches,
    pub steps: u64,
    /// Whether a pass leaves out the rows that do not fill a batch, and all batches have one shape.
    pub drops_last: bool,
    pub validation: Option<Validation>,
    pub reading: Reading,
    /// The text of `--chat-template`, if the data may have conversations.
    pub template: Option<String>,
}

pub(super) struct Validation {
    pub batches: Batches,
    /// How many of the first batches are used, every time.
    pub count: u64,
    pub every: u64,
}

impl Course {
    /// Reads the data, on which all ranks must agree. `order` is the key that shuffles it.
    pub fn read(
        world: &World,
        options: &Options,
        (files, config): (&ModelFiles, &ModelConfig),
        reading: Reading,
        order: Key,
    ) -> Result<Course> {
        let mut inputs = Inputs::new(world, &options.data, (&options.model, files, config));
        inputs.reading = reading;
        let (tokens, held_out) = corpora(&mut inputs, options)?;
        // Such runs have always been cut so, and their checkpoints count on it.
        let drops_last = options.epochs.is_none() && !options.rows.pack && !tokens.has_marks();
        let template = options.data.chat_template.as_ref().filter(|_| tokens.has_marks());
        let template = template.map(|path| read_text(path, LARGEST_SETTINGS)).transpose()?;
        let seq = match drops_last {
            true => options.rows.seq_of_text(config.outline().default_positions),
            false => options.rows.seq(&tokens, held_out.as_ref(), config.positions())?,
        };
        Terms::default().and("--seq", seq).agree(world)?;

        let (rows, shuffle) = (options.batch.get(), (!options.no_shuffle).then_some(order));
        let batches = match drops_last {
            true => Batches::new(tokens, rows, seq, shuffle)?,
            false => options.rows.batches(tokens, [rows, seq], shuffle)?,
        };
        let batches = batches.with_packing(config.needs_packing());
        options.rows.check(world, "--data", &batches)?;
        let steps = match options.epochs {
            Some(epochs) => (epochs.get().checked_mul(batches.in_a_pass()))
                .filter(|&steps| i64::try_from(steps).is_ok())
                .ok_or_else(|| invalid(format!("--epochs {epochs} makes too many steps")))?,
            None => options.steps.get(),
        };
        let mut course = Course {
            batches,
            steps,
            drops_last,
            validation: None,
            reading: inputs.reading,
            template,
        };
        course.validation = held_out.map(|it| course.validation(world, options, it)).transpose()?;
        Terms::default()
            .and("the number of rows in --data", course.batches.all_rows())
            .and_all(course.derived(options).iter().map(|(name, it)| (format!("--{name}"), it)))
            .agree(world)?;
        Ok(course)
    }

    /// The values of the options whose defaults depend on the data.
    pub fn derived(&self, options: &Options) -> Vec<(&'static str, u64)> {
        let mut derived = vec![("seq", self.batches.length() as u64)];
        if options.schedule.warmup_ratio.is_none() {
            derived.push(("warmup", options.schedule.warmup(self.steps)));
        }
        if let Some(Validation { count, every, .. }) = self.validation {
            derived.extend([("val-every", every), ("val-batches", count)]);
        }
        derived
    }

    fn validation(&self, world: &World, options: &Options, tokens: Tokens) -> Result<Validation> {
        let (rows, seq) = (options.batch.get(), self.batches.length());
        let batches = match self.drops_last {
            true => Batches::padded(tokens, rows, seq)?,
            false => options.rows.batches(tokens, [rows, seq], None)?,
        };
        let batches = batches.with_packing(self.batches.has_packing());
        let (option, usual) = match options.val_split {
            Some(_) => ("--val-split", u64::MAX),
            None => ("--val-data", DEFAULT_VALIDATION_BATCHES),
        };
        options.rows.check(world, option, &batches)?;
        let count = options.val_batches.map_or(usual, NonZeroU64::get).min(batches.in_a_pass());
        let every = options.val_every.map_or(self.steps.div_ceil(10), NonZeroU64::get);
        Ok(Validation { batches, count, every })
    }
}

/// The tokens to train on, and any to validate on.
fn corpora(inputs: &mut Inputs, options: &Options) -> Result<(Tokens, Option<Tokens>)> {
    let world = inputs.world;
    let agreed = |option, tokens: Tokens| {
        Terms::default().and_tokens(option, &tokens).agree(world).map(|()| tokens)
    };
    let tokens = agreed("--data", inputs.data(Split::Training)?)?;
    match (options.val_split, &options.val_data[..]) {
        (Some(share), _) => tokens.split(share).map(|(kept, held_out)| (kept, Some(held_out))),
        (None, []) => Ok((tokens, None)),
        (None, paths) => Ok((tokens, Some(agreed("--val-data", inputs.validation(paths)?)?))),
    }
}
