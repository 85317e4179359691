//! The options of `oarlock train`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, ValueEnum};

use crate::{DType, Device};

#[derive(Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub(super) struct Options {
    /// A Hugging Face folder or hub id of a GPT-2 or Llama model. A folder with only config.json
    /// starts from random weights
    #[arg(long, value_name = "M")]
    pub model: PathBuf,
    /// Files or folders of text, JSON Lines (.jsonl) or tokens (.bin, .u16, .u32), plain or gzipped
    #[arg(long, value_name = "PATH", required = true, num_args = 1..)]
    pub data: Vec<PathBuf>,
    /// The field of JSON records that has the text [default: text]
    #[arg(long, value_name = "NAME")]
    pub text_field: Option<String>,
    /// The fields of JSON records that have a prompt and the completion to learn
    /// [default: prompt,completion]
    #[arg(long, value_name = "A,B", value_parser = two_names, conflicts_with = "text_field")]
    pub pair_fields: Option<[String; 2]>,
    /// Take text as bytes also for pretrained weights that have more tokens, and no tokenizer
    #[arg(long)]
    pub allow_bytes: bool,
    /// The step at which the run ends
    #[arg(long, value_name = "N", default_value = "100", value_parser = positive::<NonZeroU64>)]
    pub steps: NonZeroU64,
    /// Rows in the global batch, whatever the number of ranks
    #[arg(long, value_name = "B", default_value = "4", value_parser = positive::<NonZeroUsize>)]
    pub batch: NonZeroUsize,
    /// Tokens in a row [default: 128, or the model's positions if fewer]
    #[arg(long, value_name = "T", value_parser = positive::<NonZeroUsize>)]
    pub seq: Option<NonZeroUsize>,
    /// Take the batches in the order of the data
    #[arg(long)]
    pub no_shuffle: bool,
    /// Selects the initial weights, the order of the data and the dropout masks
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub seed: u64,
    /// The dropout probability [default: those in the model's config.json]
    #[arg(long, value_name = "P", value_parser = fraction)]
    pub dropout: Option<f64>,
    /// At the end, write the model as a Hugging Face folder
    #[arg(long, value_name = "DIR")]
    pub export: Option<PathBuf>,
    /// The dtype of the exported weights
    #[arg(long, value_name = "DTYPE", default_value = "f32")]
    pub export_dtype: Stored,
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
    /// Steps from one validation to the next [default: a tenth of the steps]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>, requires = "val_data", help_heading = "Watching")]
    pub val_every: Option<NonZeroU64>,
    /// The most batches in a validation, from the start of its data [default: 20]
    #[arg(long, value_name = "N", value_parser = positive::<NonZeroU64>, requires = "val_data", help_heading = "Watching")]
    pub val_batches: Option<NonZeroU64>,

    /// The peak learning rate of AdamW
    #[arg(long, default_value = "1e-4", value_parser = non_negative, help_heading = "Optimizer")]
    pub lr: f64,
    /// The decay of the two moments
    #[arg(long, value_name = "B1,B2", default_value = "0.9,0.999", value_parser = betas, help_heading = "Optimizer")]
    pub betas: [f64; 2],
    /// Applies to every parameter
    #[arg(long, value_name = "W", default_value_t = 0.01, value_parser = non_negative, help_heading = "Optimizer")]
    pub weight_decay: f64,
    /// The largest global norm of the gradients; 0 turns clipping off
    #[arg(long, value_name = "NORM", default_value_t = 1.0, value_parser = non_negative, help_heading = "Optimizer")]
    pub clip: f64,
    /// How the learning rate goes on after the warm-up
    #[arg(long, default_value = "cosine", help_heading = "Optimizer")]
    pub schedule: Decay,
    /// Steps over which the learning rate rises to its peak [default: a twentieth of the steps]
    #[arg(long, value_name = "N", help_heading = "Optimizer")]
    pub warmup: Option<u64>,

    /// What each rank computes on
    #[arg(long, default_value = "cpu", help_heading = "Placement")]
    pub device: Processor,
    /// The dtype of the forward and backward passes. Weights and optimizer state stay f32
    #[arg(long, default_value = "f32", help_heading = "Placement")]
    pub dtype: Precision,
    /// Run op by op, and do not compile the step
    #[arg(long, help_heading = "Placement")]
    pub eager: bool,

    #[command(flatten)]
    pub placement: super::placement::PlacementOptions,
    #[command(flatten)]
    pub recovery: super::recovery::RecoveryOptions,
}

impl Options {
    pub fn warmup(&self) -> u64 {
        self.warmup.unwrap_or(self.steps.get() / 20)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Decay {
    Constant,
    Cosine,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Processor {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Precision {
    F32,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Stored {
    F32,
    Bf16,
    F16,
}

impl From<Processor> for Device {
    fn from(processor: Processor) -> Device {
        match processor {
            Processor::Cpu => Device::Cpu,
            Processor::Cuda => Device::Cuda,
        }
    }
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> DType {
        match precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
        }
    }
}

impl From<Stored> for DType {
    fn from(stored: Stored) -> DType {
        match stored {
            Stored::F32 => DType::F32,
            Stored::Bf16 => DType::BF16,
            Stored::F16 => DType::F16,
        }
    }
}

pub(super) fn positive<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("`{text}` is not a positive whole number"))
}

fn betas(text: &str) -> Result<[f64; 2], String> {
    let (first, second) = text.split_once(',').ok_or("give two numbers, such as 0.9,0.999")?;
    Ok([fraction(first)?, fraction(second)?])
}

fn two_names(text: &str) -> Result<[String; 2], String> {
    match Vec::from_iter(text.split(',').map(str::trim))[..] {
        [first, second] if first != second => Ok([first.into(), second.into()]),
        _ => Err("give two different names, such as question,answer".to_owned()),
    }
}

pub(super) fn fraction(text: &str) -> Result<f64, String> {
    number_below(text, 1.0).ok_or(format!("`{text}` is not a number from 0 up to, but without, 1"))
}

pub(super) fn non_negative(text: &str) -> Result<f64, String> {
    number_below(text, f64::INFINITY).ok_or(format!("`{text}` is not a finite number of 0 or more"))
}

fn number_below(text: &str, limit: f64) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..limit).contains(number))
}
