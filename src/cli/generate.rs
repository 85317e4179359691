//! `oarlock generate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;

use super::chat::{self, Chat};
use super::continuation::{record, text_after, without_end};
use super::inputs::BYTE_VOCABULARY;
use super::lora::AdapterOption;
use super::memory::{LOADING, check_room};
use super::output::print;
use super::start::{self, Start};
use super::values::{COMPUTED, DEVICES, non_negative, one_of, positive};
use crate::agreement::Terms;
use crate::errors::in_file;
use crate::models::{Decoding, Generation, ModelConfig, Sampling};
use crate::progress::warn;
use crate::{DType, Device, Key, Result, Tree};

const DEFAULT_NEW_TOKENS: usize = 50;

#[derive(Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub(super) struct Options {
    /// A Hugging Face folder or hub id of a language model, or a checkpoint
    #[arg(long, value_name = "M")]
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterOption,
    /// The text to continue, or with --chat the message to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "chat")]
    prompt: Option<String>,
    /// The most tokens to add [default: 50, or 1024 with --chat, or as many as there is room for]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// Print one JSON object: the text, its tokens and their log-probabilities
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    chat: chat::Options,

    /// Search with so many beams
    #[arg(long, value_name = "K", value_parser = positive::<NonZeroUsize>, conflicts_with_all = ["temperature", "top_k", "top_p"], help_heading = "Decoding")]
    beams: Option<NonZeroUsize>,
    /// Sample, with the logits divided by this; 0 is greedy
    #[arg(long, value_name = "T", value_parser = non_negative, help_heading = "Decoding")]
    temperature: Option<f64>,
    /// Sample from so many of the likeliest tokens
    #[arg(long, value_name = "K", value_parser = positive::<NonZeroUsize>, help_heading = "Decoding")]
    top_k: Option<NonZeroUsize>,
    /// Sample from the fewest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", value_parser = probability, help_heading = "Decoding")]
    top_p: Option<f64>,
    /// Selects the samples
    #[arg(long, value_name = "S", default_value_t = 0, help_heading = "Decoding")]
    seed: u64,

    /// How several ranks share the model
    #[arg(long, value_name = "KIND", default_value = "tensor", value_parser = ["tensor", "expert"], help_heading = "Placement")]
    parallel: String,
    /// What each rank computes on
    #[arg(long, default_value = "cpu", value_parser = one_of(DEVICES), help_heading = "Placement")]
    device: Device,
    /// The dtype of the weights and the cache
    #[arg(long, default_value = "f32", value_parser = one_of(COMPUTED), help_heading = "Placement")]
    dtype: DType,
}

pub(super) fn run(options: &Options, resolved: &toml::Table) -> Result<()> {
    let world = crate::init(options.device)?;
    Terms::of_command("generate", resolved, &["max-new-tokens"]).agree(&world)?;
    let mut files = start::files(&world, &options.model)?;
    let mut config = ModelConfig::read(&files)?;
    options.adapter.apply((&mut files, &mut config), options.dtype)?;
    let (positions, vocabulary) = (config.positions(), config.vocabulary());
    let tokenizer = files.tokenizer()?;
    let given = options.prompt.as_deref();
    let chat = Chat::open(&world, &options.chat, &files, tokenizer.as_ref(), given)?;
    let given = given.unwrap_or_default();
    let prompt = match (&chat, &tokenizer) {
        (Some(chat), _) => chat.first_prompt()?,
        (None, Some(tokenizer)) => tokenizer.encode_prompt(given)?,
        (None, None) => given.bytes().map(u32::from).collect(),
    };
    let usual = if chat.is_some() { chat::DEFAULT_NEW_TOKENS } else { DEFAULT_NEW_TOKENS };
    let new_tokens = |prompt: usize| {
        options.max_new_tokens.unwrap_or(usual.min(positions.saturating_sub(prompt)).max(1))
    };
    let mut generation = Generation::for_model(&files, &config, new_tokens(prompt.len()))?;
    generation.end_of_text.extend(chat.as_ref().and_then(Chat::end_token));
    generation.decoding = options.decoding();
    (Terms::default().and_config(&files)?.and_adapter(&config)?)
        .and("the prompt's tokens", format_args!("{prompt:?}"))
        .and("--max-new-tokens", generation.max_new_tokens)
        .and("the tokens that end a text", format_args!("{:?}", generation.end_of_text))
        .and("the decoding", format_args!("{:?}", generation.decoding))
        .agree(&world)?;
    // Before the weights, so that a mistake shows before a long download.
    generation.check(&prompt, positions, vocabulary)?;
    check_room(&world, LOADING, &config, None)?;

    let start = Start::open(&world, &files, &mut config)?.ok_or_else(|| {
        in_file(&options.model, "there are no weights; `oarlock train --export` writes some")
    })?;
    Terms::default().and_weights(&world, start.files())?.agree(&world)?;
    if world.rank() == 0 && tokenizer.is_none() && vocabulary > BYTE_VOCABULARY {
        warn(format_args!("the model has {vocabulary} tokens but no tokenizer, so text is bytes"));
    }
    let plan = config.plan(&world.mesh([(options.parallel.as_str(), world.size())])?)?;
    let dtype = options.dtype;
    let model = start.load(&plan, &config)?.map_leaves(|_, leaf| leaf.cast(dtype))?;
    let model = plan.compute(&model, dtype)?;
    if let Some(chat) = chat {
        return chat.run(&model, generation, new_tokens, options.json);
    }
    let new = model.generate(&prompt, &generation)?;
    if world.rank() != 0 {
        return Ok(());
    }

    let shown = without_end(&new.tokens, &generation);
    let text = given.to_owned() + &text_after(&prompt, shown, tokenizer.as_ref())?;
    print(&((if options.json { record(&text, &prompt, &new) } else { text }) + "\n"))
}

impl Options {
    fn decoding(&self) -> Decoding {
        match (self.beams, self.temperature, self.top_k, self.top_p) {
            (Some(beams), ..) => Decoding::Beams(beams.get()),
            (None, None, None, None) => Decoding::Greedy,
            (None, temperature, top_k, top_p) => Decoding::Sampled(Sampling {
                temperature: temperature.unwrap_or(1.0),
                top_k: top_k.map(NonZeroUsize::get),
                top_p: top_p.unwrap_or(1.0),
                key: Key::new(self.seed),
            }),
        }
    }
}

fn probability(text: &str) -> Result<f64, String> {
    let number = non_negative(text).ok().filter(|&number| number <= 1.0);
    number.ok_or(format!("`{text}` is not a number from 0 to 1"))
}
