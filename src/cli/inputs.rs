//! From the data options to batches.

use std::path::PathBuf;

use super::options::Options;
use super::report::warn;
use crate::data::{Batches, Corpus, RecordFields, Tokens};
use crate::models::{ModelConfig, ModelFiles};
use crate::{Result, World};

/// The tokens of `paths`, all of which the model knows.
pub(super) fn tokens(
    paths: &[PathBuf],
    options: &Options,
    files: &ModelFiles,
    config: &ModelConfig,
) -> Result<Tokens> {
    let mut corpus = Corpus::new(paths);
    corpus.fields = match (&options.text_field, &options.pair_fields) {
        (Some(text), _) => RecordFields::Text(text.clone()),
        (_, Some([prompt, completion])) => RecordFields::Pair(prompt.clone(), completion.clone()),
        (None, None) => RecordFields::Usual,
    };
    // Small models often inherit an id from a larger vocabulary.
    let mut ends = config.end_of_text().iter().copied();
    corpus.end_of_text = ends.find(|&id| (id as usize) < config.vocabulary());
    let tokenizer = if corpus.has_text()? { files.tokenizer()? } else { None };
    let tokens = corpus.tokens(tokenizer.as_ref())?;
    tokens.check_vocabulary(config.vocabulary()).map(|()| tokens)
}

pub(super) fn describe(tokens: &Tokens) -> String {
    let pairs = (tokens.pairs() > 0).then(|| format!(" in {} pairs", tokens.pairs()));
    let files = (tokens.files() > 1).then(|| format!(" from {} files", tokens.files()));
    format!("{} tokens{}{}", tokens.count(), pairs.unwrap_or_default(), files.unwrap_or_default())
}

/// Says so if pairs of the data that `option` names do not fit their rows.
pub(super) fn warn_of_long_pairs(world: &World, option: &str, batches: &Batches) -> Result<()> {
    if world.rank() == 0
        && let (count @ 1.., longest) = batches.shortened_pairs()?
    {
        warn(format_args!(
            "{count} pairs of {option} are cut to fit --seq; the longest needs {longest}"
        ));
    }
    Ok(())
}
