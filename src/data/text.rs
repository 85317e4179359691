//! From files to text, and from text to tokens.

use std::io::Read;
use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::open_file;
use crate::Result;
use crate::errors::{in_file, invalid};

/// A model's way of turning text into tokens.
#[derive(Debug)]
pub struct Tokenizer(tokenizers::Tokenizer);

/// Text is encoded about this many bytes at a time, since the work takes a hundred times its size.
const CHUNK_BYTES: usize = 1 << 15;

impl Tokenizer {
    /// The tokens of `text`, with no special tokens added.
    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let (chunk, rest) = text.split_at(self.chunk_length(text)?);
            tokens.extend(self.encode_whole(chunk)?);
            text = rest;
        }
        Ok(tokens)
    }

    /// Ends a chunk where white space starts, once a trial shows that a cut there changes nothing.
    fn chunk_length(&self, text: &str) -> Result<usize> {
        const TRIAL_BYTES: usize = 64;
        let start = text.ceil_char_boundary(CHUNK_BYTES);
        let cuts = text[start..].match_indices([' ', '\n']).map(|(offset, _)| start + offset);
        for cut in cuts.filter(|&cut| !text[..cut].ends_with(char::is_whitespace)) {
            let from = text.floor_char_boundary(cut - TRIAL_BYTES);
            let to = text.ceil_char_boundary(cut + TRIAL_BYTES);
            let apart = [self.encode_whole(&text[from..cut])?, self.encode_whole(&text[cut..to])?];
            if apart.concat() == self.encode_whole(&text[from..to])? {
                return Ok(cut);
            }
        }
        Ok(text.len())
    }

    fn encode_whole(&self, text: &str) -> Result<Vec<u32>> {
        match self.0.encode_fast(text, false) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(invalid(format!("cannot tokenize: {error}"))),
        }
    }

    /// Reads a `tokenizer.json`.
    pub(crate) fn read(path: &Path) -> Result<Tokenizer> {
        let damaged = |error| in_file(path, format!("invalid tokenizer: {error}"));
        let mut tokenizer: tokenizers::Tokenizer = read_text(path)?.parse().map_err(damaged)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Tokenizer(tokenizer))
    }

    /// Reads GPT-2's older pair of files.
    pub(crate) fn read_byte_pairs(vocabulary: &Path, merges: &Path) -> Result<Tokenizer> {
        let pairs =
            BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build();
        let pairs =
            pairs.map_err(|error| in_file(vocabulary, format!("invalid tokenizer: {error}")))?;
        let mut tokenizer = tokenizers::Tokenizer::new(pairs);
        tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
        const END_OF_TEXT: &str = "<|endoftext|>";
        if tokenizer.token_to_id(END_OF_TEXT).is_some() {
            let special = tokenizers::AddedToken::from(END_OF_TEXT, true);
            tokenizer.add_special_tokens([special]).map_err(|error| in_file(vocabulary, error))?;
        }
        Ok(Tokenizer(tokenizer))
    }
}

/// Reads UTF-8, or whatever a byte-order mark announces, with CRLF as LF.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    (open_file(path).and_then(|mut file| file.read_to_end(&mut bytes)))
        .map_err(|error| in_file(path, error))?;
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let bad = |it: char| it == '\0' || (malformed && it == char::REPLACEMENT_CHARACTER);
    match text.find(bad) {
        Some(position) => {
            let (line, name) = (text[..position].matches('\n').count() + 1, encoding.name());
            Err(in_file(path, format!("line {line} is not {name} text; save the file as UTF-8")))
        }
        None => Ok(text.replace("\r\n", "\n")),
    }
}
