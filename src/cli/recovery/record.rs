//! The metadata of the trainer's checkpoints. It is part of format version 1, so new fields must be
//! optional.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::cli::agreement::PROVENANCE;
use crate::cli::course::Course;
use crate::cli::inputs::Reading;
use crate::cli::options::Options;
use crate::cli::settings;
use crate::cli::values::DEVICES;
use crate::errors::in_file;
use crate::hub::ModelFiles;
use crate::models::{ModelConfig, is_factor};
use crate::train::{changes, differences, plain};
use crate::{Checkpoint, Mesh, Result, Tensor, Tree};

/// Which run a checkpoint belongs to, and how far that has read its data.
#[derive(Serialize, Deserialize)]
pub(in crate::cli) struct Record {
    pub model: Model,
    /// With the step, it gives the keys of the data's order and of dropout.
    pub seed: u64,
    pub(super) data: Data,
    /// Those that may change when the run resumes.
    options: Map<String, Value>,
    /// The step at which this process's run ends.
    #[serde(skip)]
    pub(super) steps: u64,
}

#[derive(Serialize, Deserialize)]
pub(in crate::cli) struct Model {
    /// What `--model` was, or if that was a checkpoint, what its own run had.
    source: String,
    /// The same as an absolute path, if it was a folder.
    folder: Option<String>,
    /// The fields of its `config.json`.
    pub config: Map<String, Value>,
    /// Of a corner of each pretrained weight, or none if the run started from random ones.
    start_crc32: Option<u32>,
    /// Whether an adapter and a stored head counted, which they did not in Oarlock 0.1.
    #[serde(default)]
    read_whole: bool,
    /// The fields of its `adapter_config.json`, if the run trains an adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<Map<String, Value>>,
    /// The absolute path of the step that the run started from, if `--model` was a checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<PathBuf>,
    /// The text of the chat template, if the run has one in place of the model's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Data {
    source: String,
    tokens: usize,
    /// Of all the tokens, in hex. Oarlock 0.1 did not store it.
    digest: Option<String>,
    first_batch_crc32: u32,
    batch: usize,
    pub seq: usize,
    shuffle: bool,
    pub next_batch: u64,
    /// Whether a pass ends in a batch that is filled up, and so leaves no row out.
    #[serde(default)]
    whole_passes: bool,
    /// The number of rows, if they are packed.
    packed_rows: Option<u64>,
    val_split: Option<f64>,
    #[serde(default)]
    pub reading: Reading,
}

/// All that Oarlock 0.1 knew of its data: the count of tokens, and the first batch's checksum.
pub(super) type Outline = (usize, u32);

/// How the same files become tokens now, beside how they did for a checkpoint.
#[derive(PartialEq)]
pub(super) enum Tokenizing {
    Same,
    Corrected,
}

const ELSEWHERE: &str = "give a new run its own --checkpoint-dir";

impl Record {
    pub fn new(
        options: &Options,
        (files, config): (&ModelFiles, &ModelConfig),
        pretrained: Option<&impl Tree>,
        Course { batches, steps, drops_last, reading, template, .. }: &Course,
        mesh: &Mesh,
    ) -> Result<Record> {
        let first = batches.batch(0, &mesh.replicated())?.inputs;
        // The trainer checks frozen weights itself, and in any dtype.
        let trains = |(path, _): &(String, _)| config.adaptation().is_none() || is_factor(path);
        let corners = |model| {
            Result::from_iter(Tree::leaves(model).into_iter().filter(trains).map(|it| corner(it.1)))
        };
        let corners: Option<Vec<Tensor>> = pretrained.map(corners).transpose()?;
        let source = match &files.checkpoint {
            Some(_) => files.name_of_place(),
            None => options.model.display().to_string(),
        };
        let mut listed = changeable(options, *steps);
        listed.insert("mesh".into(), mesh.to_string().into());
        let folder = std::path::absolute(&source).ok().filter(|it| it.is_dir());
        Ok(Record {
            model: Model {
                source,
                folder: folder.map(|it| it.display().to_string()),
                config: files.config_fields()?,
                start_crc32: corners.map(|corners| checksum(&corners)).transpose()?,
                read_whole: !files.is_lenient,
                lora: config.adaptation().map(|it| it.fields().clone()),
                checkpoint: files.checkpoint.as_ref().and_then(|it| it.canonicalize().ok()),
                chat_template: template.clone().or_else(|| files.chosen_template.clone()),
            },
            seed: options.seed,
            data: Data {
                source: options.data.paths.iter().map(|it| it.display()).join(" "),
                tokens: batches.tokens().count(),
                digest: Some(format!("{:016x}", batches.tokens().digest())),
                batch: first.shape()[0],
                seq: batches.length(),
                first_batch_crc32: checksum(&[first])?,
                shuffle: !options.no_shuffle,
                next_batch: 0,
                whole_passes: !drops_last,
                packed_rows: options.rows.pack.then(|| batches.all_rows()),
                val_split: options.val_split,
                reading: reading.clone(),
            },
            steps: *steps,
            options: listed,
        })
    }

    /// Fails unless this run has the model of the one that was saved, and its sequence of batches.
    /// `as_released` reads this run's data as Oarlock 0.1 did.
    pub(super) fn check_continues(
        &self,
        saved: &Record,
        as_released: impl FnOnce() -> Option<Outline>,
    ) -> Result<Tokenizing, String> {
        if let Some(difference) = self.model.difference(&saved.model) {
            let source = &saved.model.source;
            return Err(format!(
                "the checkpoint belongs to another model, {source}: {difference}; {ELSEWHERE}"
            ));
        }
        let (own, data) = (&self.data, &saved.data);
        let shuffle = if data.shuffle { "leave out --no-shuffle" } else { "use --no-shuffle" };
        let pack = if data.packed_rows.is_some() { "use --pack" } else { "leave out --pack" };
        let end = if data.whole_passes { "use --epochs" } else { "use --steps, and not --epochs" };
        let split = data.val_split.map(|share| format!("use --val-split {share}"));
        let is_same_data = (own.tokens, &own.digest) == (data.tokens, &data.digest);
        // The defaults of some options follow the data, which is then the cause to name.
        let has_other_data = !is_same_data && data.digest.is_some();
        let remedies = [
            (own.packed_rows.is_some() == data.packed_rows.is_some(), pack.into()),
            (own.val_split == data.val_split, split.unwrap_or("leave out --val-split".into())),
            (own.whole_passes == data.whole_passes || has_other_data, end.into()),
            (own.batch == data.batch, format!("use --batch {}", data.batch)),
            (own.seq == data.seq || has_other_data, format!("use --seq {}", data.seq)),
            (self.seed == saved.seed, format!("use --seed {}", saved.seed)),
            (own.shuffle == data.shuffle, shuffle.into()),
        ];
        let lost = |remedy: &str| {
            format!("resuming would lose the run's place in its data: {remedy}, or {ELSEWHERE}")
        };
        if let Some((_, remedy)) = remedies.iter().find(|(same, _)| !same) {
            return Err(lost(remedy));
        }
        let other_data = || {
            let Data { tokens, source, .. } = data;
            lost(&format!(
                "the data, its order or the tokenizer has changed; use the {tokens} tokens that \
                 {source} had"
            ))
        };
        let [outline, saved_outline] = [own, data].map(|it| (it.tokens, it.first_batch_crc32));
        match &data.digest {
            Some(_) if is_same_data && own.packed_rows == data.packed_rows => Ok(Tokenizing::Same),
            None if is_reordered(&own.source, &data.source) => Err(other_data()),
            None if saved_outline == outline => Ok(Tokenizing::Same),
            None if Some(saved_outline) == as_released() => Ok(Tokenizing::Corrected),
            _ => Err(other_data()),
        }
    }

    /// A clause for each option that is not as it was.
    pub(super) fn changes(&self, saved: &Record) -> String {
        // An option that was not recorded counts as the same, but Oarlock 0.1 decayed everything,
        // and had no epochs and no minimum rate.
        let mut before = self.options.clone();
        let implied = [("decay", json!("all")), ("epochs", Value::Null), ("min-lr", Value::Null)];
        before.extend(implied.map(|(name, value)| (name.to_owned(), value)));
        before.extend(saved.options.clone());
        changes("--", &before, &self.options)
    }
}

impl Model {
    /// Where the model is now, as seen from any folder. It may have moved along with the run.
    pub fn locate(&self, checkpoint: &Path) -> PathBuf {
        // Oarlock 0.1 has the absolute path only in the options beside its checkpoints.
        let in_options = || {
            let options = settings::saved(&checkpoint.join(".."));
            options.get("model")?.as_str().filter(|it| it.starts_with('/')).map(String::from)
        };
        match self.folder.clone().or_else(in_options).map(PathBuf::from) {
            Some(folder) if folder.is_dir() || !Path::new(&self.source).is_dir() => folder,
            _ => PathBuf::from(&self.source),
        }
    }

    /// How this model's configuration differs from `other`, if it does.
    pub fn config_difference(&self, other: &Map<String, Value>) -> Option<String> {
        let mut all = differences(&self.config, other).into_iter();
        let [name, before, now] = all.find(|[name, ..]| !PROVENANCE.contains(&name.as_str()))?;
        Some(format!("its `{name}` is {before}, not {now}"))
    }

    fn difference(&self, saved: &Model) -> Option<String> {
        // With an adapter, the checksum covers only its factors.
        let start = match self.lora.is_some() && self.is_pretrained() && saved.is_pretrained() {
            true => "another --adapter or --seed",
            false => "other weights",
        };
        let weights =
            (self.start_crc32 != saved.start_crc32).then(|| format!("it started from {start}"));
        let mut adapter = differences(&saved.lora, &self.lora).into_iter();
        let adapter = adapter.find(|[name, ..]| name != "lora_dropout");
        let adapter = adapter
            .map(|[name, before, now]| format!("its adapter's `{name}` is {before}, not {now}"));
        saved.config_difference(&self.config).or(adapter).or(weights)
    }

    pub fn is_pretrained(&self) -> bool {
        self.start_crc32.is_some()
    }
}

/// The options that a checkpoint lists, by name. All but the optimizer may change on resuming.
pub(super) fn changeable(options: &Options, steps: u64) -> Map<String, Value> {
    let Options { optimizer, schedule, .. } = options;
    let all = [
        ("steps", json!(steps)),
        ("epochs", json!(options.epochs)),
        ("optimizer", name(&optimizer.optimizer)),
        ("lr", json!(schedule.lr)),
        ("min-lr", json!(schedule.min_lr)),
        ("betas", json!(optimizer.betas)),
        ("momentum", json!(optimizer.momentum)),
        ("weight-decay", json!(optimizer.weight_decay)),
        ("decay", name(&optimizer.decay)),
        ("clip", json!(optimizer.clip)),
        ("schedule", name(&schedule.curve)),
        ("warmup", json!(schedule.warmup(steps))),
        ("dropout", json!(options.dropout)),
        ("lora-dropout", json!(options.lora.lora_dropout)),
        ("dtype", json!(options.dtype.name())),
        ("device", json!(DEVICES.iter().find(|it| it.1 == options.device).map(|it| it.0))),
    ];
    all.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// A checkpoint has other tensors if it has LoRA, or another optimizer. Other faults are for resuming
/// to report.
pub(super) fn check_kind(options: &Options, checkpoint: &Checkpoint) -> Result<()> {
    let Ok(saved) = checkpoint.metadata::<Record>() else { return Ok(()) };
    if saved.model.lora.is_some() != options.lora.is_on() {
        let with = if options.lora.is_on() { "without" } else { "with" };
        let message = format!(
            "the checkpoint is of a run {with} LoRA: use that run's options, or {ELSEWHERE}"
        );
        return Err(in_file(checkpoint.path(), message));
    }
    // Oarlock 0.1 had only AdamW.
    let before = saved.options.get("optimizer").map_or("adamw".into(), plain);
    let now = plain(&name(&options.optimizer.optimizer));
    let message = format!(
        "the checkpoint has the state of another optimizer than {now}: use --optimizer {before}, or {ELSEWHERE}"
    );
    if before == now { Ok(()) } else { Err(in_file(checkpoint.path(), message)) }
}

/// Whether two values of `--data` have the same names in another order.
fn is_reordered(own: &str, saved: &str) -> bool {
    let names = |source| str::split(source, ' ').map(|it| Path::new(it).file_name());
    names(own).ne(names(saved)) && names(own).sorted().eq(names(saved).sorted())
}

/// Enough of a weight to tell it from another, at little cost.
fn corner(weight: &Tensor) -> Result<Tensor> {
    let mut sizes = weight.shape().iter().zip(0..);
    sizes.try_fold(weight.clone(), |part, (&size, axis)| part.slice(axis, ..size.min(4) as isize))
}

/// The same in any layout and on any device.
pub(super) fn checksum(tensors: &[Tensor]) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for tensor in tensors {
        tensor.to_vec::<f64>()?.iter().for_each(|value| hasher.update(&value.to_le_bytes()));
    }
    Ok(hasher.finalize())
}

fn name(choice: &impl ValueEnum) -> Value {
    json!(choice.to_possible_value().as_ref().map(|value| value.get_name()))
}
