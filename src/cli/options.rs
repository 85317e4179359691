//! The options of `oarlock train`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::data_options::DataOptions;
use super::export_format::ExportFormat;
use super::lora::{ADAPTED, LoraOptions};
use super::optimizer::OptimizerOptions;
use super::placement::PlacementOptions;
use super::rows::RowOptions;
use super::schedule::ScheduleOptions;
use super::values::{COMPUTED, DEVICES, fraction, one_of, positive};
use crate::{DType, Device};

#[derive(Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
#[command(group = ArgGroup::new("validation").args(["val_data", "val_split"]))]
pub(super) struct Options {
    /// A Hugging Face folder or hub id of a language model, or another run's checkpoint. A folder
    /// with only config.json starts from random weights
    #[arg(long, value_name = "M")]
    pub model: PathBuf,
    #[command(flatten)]
    pub data: DataOptions,
    /// The step at which the run ends
    #[arg(long, value_name = "N", default_value = "100", value_parser = positive::<NonZeroU64>)]
    pub steps: NonZeroU64,
    /// In place of --steps: take every example once in each of N passes
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>, conflicts_with = "steps")]
    pub epochs: Option<NonZeroU64>,
    /// Rows in the global batch, whatever the number of ranks
    #[arg(long, value_name = "B", default_value = "4", value_parser = positive::<NonZeroUsize>)]
    pub batch: NonZeroUsize,
    #[command(flatten)]
    pub rows: RowOptions,
    /// Take the batches in the order of the data
    #[arg(long)]
    pub no_shuffle: bool,
    /// Selects the initial weights, the order of the data and the dropout masks
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub seed: u64,
    /// The dropout probability [default: those in the model's config.json]
    #[arg(long, value_name = "P", value_parser = fraction)]
    pub dropout: Option<f64>,
    /// At the end, write the model as a Hugging Face folder, or its adapter as a peft folder
    #[arg(long, value_name = "DIR")]
    pub export: Option<PathBuf>,
    /// With LoRA, export the whole model with the adapter merged in, and not the adapter
    #[arg(long, requires = "export", requires = ADAPTED)]
    pub merge: bool,
    #[command(flatten)]
    pub export_format: ExportFormat,
    /// Take options from a TOML file, with lines such as `lr = 3e-4`. The command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Append one JSON line to this file when each step ends
    #[arg(long, value_name = "FILE", help_heading = "Watching")]
    pub metrics: Option<PathBuf>,
    /// Write event files for TensorBoard to this folder
    #[arg(long, value_name = "DIR", help_heading = "Watching")]
    pub tensorboard: Option<PathBuf>,
    /// Data, in any form that --data takes, whose loss is measured and never trained on
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Watching")]
    pub val_data: Vec<PathBuf>,
    /// Validate on this share of --data, such as 0.05, and do not train on it
    #[arg(long, value_name = "SHARE", value_parser = share, conflicts_with = "val_data", help_heading = "Watching")]
    pub val_split: Option<f64>,
    /// Steps from one validation to the next [default: a tenth of the steps]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>, requires = "validation", help_heading = "Watching")]
    pub val_every: Option<NonZeroU64>,
    /// The most batches in a validation, from the start of its data [default: 20, or all of a
    /// --val-split]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>, requires = "validation", help_heading = "Watching")]
    pub val_batches: Option<NonZeroU64>,

    #[command(flatten)]
    pub schedule: ScheduleOptions,
    #[command(flatten)]
    pub optimizer: OptimizerOptions,

    /// What each rank computes on
    #[arg(long, default_value = "cpu", value_parser = one_of(DEVICES), help_heading = "Placement")]
    pub device: Device,
    /// The dtype of the forward and backward passes. Weights and optimizer state stay f32
    #[arg(long, default_value = "f32", value_parser = one_of(COMPUTED), help_heading = "Placement")]
    pub dtype: DType,
    /// Let a GPU's f32 products round their factors to TF32, which tensor cores take
    #[arg(long, help_heading = "Placement")]
    pub tf32: bool,
    /// Run op by op, and do not compile the step
    #[arg(long, help_heading = "Placement")]
    pub eager: bool,

    #[command(flatten)]
    pub lora: LoraOptions,

    #[command(flatten)]
    pub placement: PlacementOptions,

    /// Save to DIR/step-N/, also at the end and on SIGTERM, SIGINT or SIGUSR1. Resume from the
    /// newest whole checkpoint there
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    pub checkpoint_dir: Option<PathBuf>,
    /// Steps from one checkpoint to the next
    #[arg(long, value_name = "N", default_value = "1000", value_parser = positive::<NonZeroU64>, requires = "checkpoint_dir", help_heading = "Checkpoints")]
    pub checkpoint_every: NonZeroU64,
    /// How many of the newest checkpoints are kept [default: 2, or as many as the run has kept]
    #[arg(long, value_name = "K", value_parser = two_or_more, requires = "checkpoint_dir", help_heading = "Checkpoints")]
    pub checkpoint_keep: Option<NonZeroUsize>,
}

fn share(text: &str) -> Result<f64, String> {
    let share = fraction(text).ok().filter(|&share| share > 0.0);
    share.ok_or(format!("`{text}` is not a number between 0 and 1"))
}

fn two_or_more(text: &str) -> Result<NonZeroUsize, String> {
    let count = positive::<NonZeroUsize>(text)?;
    (count.get() >= 2).then_some(count).ok_or("keep at least 2, in case one is damaged".into())
}
