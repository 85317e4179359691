//! What `--model` names: a model's files, or the checkpoint of a run that started from some.

use std::path::Path;

use serde_json::Value;

use super::options::Options;
use super::pretrained;
use super::recovery::Record;
use crate::errors::in_file;
use crate::hub::{Fields, HEAD, ModelFiles, Weights};
use crate::models::{LanguageModel, Lora, ModelConfig};
use crate::nn::Params;
use crate::progress::remark;
use crate::train::Frozen;
use crate::{Checkpoint, Error, Key, Plan, Result, World};

/// The weights that a command starts from.
pub(super) enum Start {
    Files(Box<Weights>),
    Run(Box<SavedRun>),
}

/// The model of a checkpoint.
pub(super) struct SavedRun {
    checkpoint: Checkpoint,
    /// With the run's adapter.
    pub config: ModelConfig,
    /// The weights that the checkpoint lacks, unless they were drawn from `key`.
    base: Option<Start>,
    key: Key,
}

/// An adapter's base may be a checkpoint with an adapter, and so on. This also ends a ring of them.
const LONGEST_CHAIN: usize = 16;

/// The files of `--model`. For a checkpoint, they are those that its run started from.
pub(super) fn files(world: &World, model: &Path) -> Result<ModelFiles> {
    if model.join("config.json").exists() || !Checkpoint::is_at(model) {
        return ModelFiles::open(model);
    }
    let checkpoint = Checkpoint::open(world, model)?;
    let advice = "its configuration and tokenizer are needed; if they have moved, use \
                  `oarlock export` with --model";
    let mut files = files_of_run(&checkpoint, None, advice)?;
    files.checkpoint = Some(checkpoint.path().to_owned());
    Ok(files)
}

/// The same for `train`. A run that resumes reads them as it did when it started.
pub(super) fn files_to_train(world: &World, options: &Options) -> Result<ModelFiles> {
    let mut files = files(world, &options.model)?;
    let directory = options.checkpoint_dir.as_deref();
    if let Some((step, own)) = files.checkpoint.as_ref().zip(directory)
        && let (Ok(step), Ok(own)) = (step.canonicalize(), own.canonicalize())
        && step.starts_with(own)
    {
        let origin = files.name_of_place();
        return Err(in_file(
            &options.model,
            format!(
                "a run cannot start from its own --checkpoint-dir; to resume it, give the --model \
                 that it started from, {origin}, or else give the new run another directory"
            ),
        ));
    }
    let saved = directory.and_then(|it| Checkpoint::peek(world, it)?.metadata::<Value>().ok());
    files.is_lenient = saved.is_some_and(|record| record["model"]["read_whole"] != true);
    if world.rank() == 0 {
        files.prefetch(ModelConfig::read)?;
    }
    Ok(files)
}

/// The model that a checkpoint's run started from, with the chat template that the run used. It is
/// looked for at `moved`, if that is given.
pub(super) fn files_of_run(
    checkpoint: &Checkpoint,
    moved: Option<&Path>,
    advice: &str,
) -> Result<ModelFiles> {
    let Record { model: saved, .. } = checkpoint.metadata()?;
    let source = moved.map_or_else(|| saved.locate(checkpoint.path()), Path::to_owned);
    let advise = |error: Error| Error::new(error.kind(), format!("{error}; {advice}"));
    let mut files = ModelFiles::open(&source).map_err(advise)?;
    ModelConfig::read(&files).map_err(advise)?;
    if let Some(difference) = saved.config_difference(&files.config_fields()?) {
        let message = format!("the checkpoint belongs to another model: {difference}");
        return Err(advise(in_file(&source, message)));
    }
    (files.checkpoint, files.chosen_template) = (saved.checkpoint, saved.chat_template);
    Ok(files)
}

impl Start {
    /// `None` if there are no weights. Where they overrule `config`, it is changed.
    pub fn open(
        world: &World,
        files: &ModelFiles,
        config: &mut ModelConfig,
    ) -> Result<Option<Start>> {
        let start = Start::of(world, (files, files.checkpoint.as_deref()), config, 0)?;
        if let Some(Start::Run(run)) = &start
            && run.config.adaptation().is_some()
        {
            let path = run.checkpoint.path().display();
            remark(world, format_args!("the adapter of {path} is merged into the weights"));
        }
        Ok(start)
    }

    fn of(
        world: &World,
        (files, checkpoint): (&ModelFiles, Option<&Path>),
        config: &mut ModelConfig,
        depth: usize,
    ) -> Result<Option<Start>> {
        let Some(path) = checkpoint else {
            return Ok(pretrained::weights(world, files, config)?.map(|it| Start::Files(it.into())));
        };
        if depth == LONGEST_CHAIN {
            return Err(in_file(path, format!("it lies under more than {depth} adapters")));
        }
        let mut run = SavedRun::new(Checkpoint::open(world, path)?, files)?;
        run.find_base(world, files, depth + 1)?;
        if !run.config.outline().tied {
            config.untie();
        }
        Ok(Some(Start::Run(run.into())))
    }

    /// Those in files. Ranks compare a checkpoint as they open it.
    pub fn files(&self) -> Option<&Weights> {
        match self {
            Start::Files(weights) => Some(weights),
            Start::Run(_) => None,
        }
    }

    /// Each rank reads only its own shards.
    pub fn load(&self, plan: &Plan, config: &ModelConfig) -> Result<LanguageModel> {
        match self {
            Start::Files(weights) => pretrained::load(plan, weights, config),
            Start::Run(run) => run.load(plan)?.rebuilt(plan, config),
        }
    }
}

impl SavedRun {
    /// `files` are those [of the run](files_of_run). No weights are opened yet.
    pub fn new(checkpoint: Checkpoint, files: &ModelFiles) -> Result<SavedRun> {
        let Record { model: saved, seed, .. } = checkpoint.metadata()?;
        let ([key], mut config) = (Key::new(seed).split(), ModelConfig::read(files)?);
        if let Some(fields) = saved.lora {
            config.set_lora(Lora::with_fields(&Fields(fields), key)?)?;
        }
        if checkpoint.tensors().any(|(path, ..)| path.strip_prefix("model.") == Some(HEAD)) {
            config.untie();
        }
        Ok(SavedRun { checkpoint, config, base: None, key })
    }

    /// Opens the model's own weights if the run trained an adapter, since the checkpoint then lacks
    /// them. `depth` is the number of checkpoints that lie on top of those.
    pub fn find_base(&mut self, world: &World, files: &ModelFiles, depth: usize) -> Result<()> {
        let Record { model: saved, .. } = self.checkpoint.metadata()?;
        if saved.lora.is_some() && saved.is_pretrained() {
            let source = (files, saved.checkpoint.as_deref());
            self.base = Start::of(world, source, &mut self.config, depth)?;
        } else {
            pretrained::warn_of_unknown_files(world, files);
        }
        Ok(())
    }

    /// The model as the run had it.
    pub fn load(&self, plan: &Plan) -> Result<LanguageModel> {
        let model = match &self.base {
            Some(base) => base.load(plan, &self.config)?,
            None => LanguageModel::new(&Params::random(plan, self.key), &self.config)?,
        };
        let frozen = Frozen::checked(plan.mesh().world(), &self.checkpoint, &model)?;
        let mut model = frozen.hide("", model);
        self.checkpoint.load("model", &mut model)?;
        Ok(model.tree)
    }
}
