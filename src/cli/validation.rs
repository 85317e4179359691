//! The loss on data that is not trained on.

use std::num::NonZeroU64;

use super::agreement::Terms;
use super::inputs;
use super::options::Options;
use crate::data::{Batch, Batches};
use crate::models::{LanguageModel, ModelConfig, ModelFiles};
use crate::{DType, IGNORED_LABEL, Key, Plan, Result, World};

pub(super) struct Validation {
    batches: Batches,
    /// How many of the first batches are used, every time.
    pub count: u64,
    pub every: u64,
    last_step: u64,
}

const DEFAULT_BATCHES: u64 = 20;

impl Validation {
    /// `None` without `--val-data`.
    pub fn new(
        world: &World,
        options: &Options,
        files: &ModelFiles,
        config: &ModelConfig,
        seq: usize,
    ) -> Result<Option<Validation>> {
        if options.val_data.is_empty() {
            return Ok(None);
        }
        let tokens = inputs::tokens(world, &options.val_data, options, files, config)?;
        let terms = Terms::default().and_tokens("--val-data", &tokens);
        let batches = Batches::padded(tokens, options.batch.get(), seq)?;
        inputs::warn_of_long_pairs(world, "--val-data", &batches)?;
        let last_step = options.steps.get();
        let it = Validation {
            count: options
                .val_batches
                .map_or(DEFAULT_BATCHES, NonZeroU64::get)
                .min(batches.in_a_pass()),
            every: options.val_every.map_or(last_step.div_ceil(10), NonZeroU64::get),
            batches,
            last_step,
        };
        terms.and("--val-batches", it.count).and("--val-every", it.every).agree(world)?;
        Ok(Some(it))
    }

    /// If it is due once so many steps are done, the mean over the counted tokens, without dropout.
    pub fn after(
        &self,
        step: u64,
        model: &LanguageModel,
        plan: &Plan,
        dtype: DType,
    ) -> Result<Option<f64>> {
        if !step.is_multiple_of(self.every) && step != self.last_step {
            return Ok(None);
        }
        let loss = |model: &LanguageModel, batch: &Batch, _| {
            let losses = model.logits(&batch.inputs, None)?.cross_entropies(&batch.targets)?;
            Ok((losses.sum_all()?, batch.targets.ne(IGNORED_LABEL)?.sum_all()?))
        };
        let (mut total, mut counted) = (0.0, 0.0);
        for index in 0..self.count {
            let batch = self.batches.get(index, &plan.batch())?;
            let figures = plan.evaluate(model, &batch, Key::new(0), dtype, loss)?;
            total += figures[0].sum.item::<f64>()?;
            counted += figures[0].count.item::<f64>()?;
        }
        Ok(Some(total / counted))
    }
}
