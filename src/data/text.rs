//! From text to tokens.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{LARGEST_TABLE, read_text};
use crate::Result;
use crate::errors::{in_file, invalid};

/// A model's way of turning text into tokens.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Of the files that define it.
    pub(super) fingerprint: u64,
}

/// Text is encoded about this many bytes at a time, since the work takes a hundred times its size.
const CHUNK_BYTES: usize = 1 << 15;
/// How far to either side of a cut the text is taken to matter.
const CONTEXT_BYTES: usize = 64;

impl Tokenizer {
    /// The tokens of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let end = self.next_cut(text, start)?.unwrap_or(text.len());
            tokens.extend(self.encode_from(&text[..end], start)?);
            start = end;
        }
        Ok(tokens)
    }

    /// The tokens of `text`, after the special ones that the model expects at the start.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok([self.start_tokens()?, self.encode(text)?].concat())
    }

    /// The text of `tokens`, without special and unknown ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|error| invalid(format!("cannot decode: {error}")))
    }

    /// Where the chunk from `start` can end, whatever may follow `text`: at the start of white
    /// space, once a trial shows that the tokens before it do not depend on what comes after.
    pub(super) fn next_cut(&self, text: &str, start: usize) -> Result<Option<usize>> {
        const TRIALS: usize = 1000;
        let from = text.ceil_char_boundary(start + CHUNK_BYTES);
        let cuts = text[from..].match_indices([' ', '\n']).map(|(offset, _)| from + offset);
        let cuts = cuts.take_while(|cut| cut + CONTEXT_BYTES <= text.len());
        for cut in cuts.filter(|&cut| !text[..cut].ends_with(char::is_whitespace)).take(TRIALS) {
            let (from, to) =
                (context_start(text, cut), text.ceil_char_boundary(cut + CONTEXT_BYTES));
            let before = self.encode_whole(&text[from..cut])?;
            if self.encode_whole(&text[from..to])?.starts_with(&before) {
                return Ok(Some(cut));
            }
        }
        Ok(None)
    }

    /// The tokens after a cut at `start`. They are encoded in their context, since some tokenizers
    /// put a space before every text.
    pub(super) fn encode_from(&self, text: &str, start: usize) -> Result<Vec<u32>> {
        let from = context_start(text, start);
        let (context, mut all) =
            (self.encode_whole(&text[from..start])?, self.encode_whole(&text[from..])?);
        all.drain(..common_prefix(&context, &all));
        Ok(all)
    }

    /// The special tokens that it puts before a text, if asked to.
    pub(super) fn start_tokens(&self) -> Result<Vec<u32>> {
        let encoding = self.inner.encode("a", true).map_err(cannot_tokenize)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_special_tokens_mask());
        Ok(tokens.map_while(|(&id, &special)| (special == 1).then_some(id)).collect())
    }

    pub(super) fn largest_token(&self) -> u32 {
        self.inner.get_vocab(true).into_values().max().unwrap_or(0)
    }

    fn encode_whole(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(cannot_tokenize)?.get_ids().to_vec())
    }

    /// Reads a `tokenizer.json`.
    pub(crate) fn read(path: &Path) -> Result<Tokenizer> {
        let damaged = |error| in_file(path, format!("invalid tokenizer: {error}"));
        let definition = read_text(path, LARGEST_TABLE)?;
        let mut inner: tokenizers::Tokenizer = definition.parse().map_err(damaged)?;
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Tokenizer { inner, fingerprint: fingerprint(definition) })
    }

    /// Reads GPT-2's older pair of files.
    pub(crate) fn read_byte_pairs(vocabulary: &Path, merges: &Path) -> Result<Tokenizer> {
        let definition = [read_text(vocabulary, LARGEST_TABLE)?, read_text(merges, LARGEST_TABLE)?];
        let pairs =
            BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build();
        let pairs =
            pairs.map_err(|error| in_file(vocabulary, format!("invalid tokenizer: {error}")))?;
        let mut inner = tokenizers::Tokenizer::new(pairs);
        inner.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
        inner.with_decoder(Some(ByteLevel::default()));
        const END_OF_TEXT: &str = "<|endoftext|>";
        if inner.token_to_id(END_OF_TEXT).is_some() {
            let special = tokenizers::AddedToken::from(END_OF_TEXT, true);
            inner.add_special_tokens([special]).map_err(|error| in_file(vocabulary, error))?;
        }
        Ok(Tokenizer { inner, fingerprint: fingerprint(definition) })
    }
}

/// Where the text that matters to a cut begins.
pub(super) fn context_start(text: &str, cut: usize) -> usize {
    text.floor_char_boundary(cut.saturating_sub(CONTEXT_BYTES))
}

pub(super) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The same in every run of one build, which is all that a cache needs.
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn cannot_tokenize(error: tokenizers::Error) -> crate::Error {
    invalid(format!("cannot tokenize: {error}"))
}
