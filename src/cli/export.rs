//! `oarlock export`.

use std::path::PathBuf;

use clap::Args;

use super::export_format::{ExportFormat, StoredDType};
use super::memory::{LOADING, check_room};
use super::placement::size;
use super::start::{SavedRun, files_of_run};
use crate::agreement::Terms;
use crate::errors::in_file;
use crate::progress::say;
use crate::{Checkpoint, Device, Result};

#[derive(Args)]
pub(super) struct Options {
    /// A step-N folder, or a --checkpoint-dir, of which the newest is taken
    checkpoint: PathBuf,
    /// The Hugging Face folder to write
    folder: PathBuf,
    /// Where the configuration and tokenizer come from [default: the run's --model]
    #[arg(long, value_name = "M")]
    model: Option<PathBuf>,
    /// For a run with LoRA, write the whole model with the adapter merged in, and not the adapter
    #[arg(long)]
    merge: bool,
    /// The dtype of the saved weights; auto keeps the model's own
    #[arg(long, default_value = "f32")]
    dtype: StoredDType,
    /// Save weights of more than this size in shards, with an index [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    shard_size: Option<u64>,
}

pub(super) fn run(options: &Options, resolved: &toml::Table) -> Result<()> {
    let world = crate::init(Device::Cpu)?;
    // Each rank holds its own model against the checkpoint, which they compare in opening it.
    Terms::of_command("export", resolved, &["model"]).agree(&world)?;
    let checkpoint = Checkpoint::open(&world, &options.checkpoint)?;
    let (step, advice) = (checkpoint.step(), "give --model the model that the run started from");
    let files = files_of_run(&checkpoint, options.model.as_deref(), advice)?;
    let mut run = SavedRun::new(checkpoint, &files)?;
    if options.merge && run.config.adaptation().is_none() {
        return Err(in_file(&options.checkpoint, "its run has no adapter for --merge"));
    }
    check_room(&world, LOADING, &run.config, None)?;
    let format =
        ExportFormat { export_dtype: options.dtype, export_shard_size: options.shard_size };
    let export = format.open(&world, (&files, &run.config), options.merge, &options.folder)?;
    run.find_base(&world, &files, 0)?;
    export.write(&run.load(&run.config.plan(&world.mesh([("fsdp", world.size())])?)?)?)?;
    if world.rank() == 0 {
        say(format_args!("exported step {step} to {}", options.folder.display()));
    }
    Ok(())
}
