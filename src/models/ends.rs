//! The tokens that end a text: those at which generation stops, and the one that training teaches.

use serde_json::{Map, Value};

use super::names::{CONFIG, GENERATION_CONFIG};
use super::{ModelConfig, ModelFiles};
use crate::Result;
use crate::data::Tokenizer;

pub(crate) struct Ends {
    /// Those that the files name, at which `transformers` stops.
    stated: Vec<u32>,
    /// Those at which a text has ended: the same, or else the configuration's.
    pub stops: Vec<u32>,
    /// The architecture's, as the configuration has them.
    configured: Vec<u32>,
    vocabulary: usize,
    /// The file from which `transformers` takes them, and its fields.
    file: (&'static str, Map<String, Value>),
}

impl Ends {
    pub fn read(files: &ModelFiles, config: &ModelConfig) -> Result<Ends> {
        let (mut stops, mut stated, mut generation) = (Vec::new(), Vec::new(), None);
        files.config(|fields| fields.set_end_of_text(&mut stops))?;
        files.generation_config(|fields| {
            generation = Some((GENERATION_CONFIG, fields.0.clone()));
            fields.set_end_of_text(&mut stops).and(fields.set_end_of_text(&mut stated))
        })?;
        Ok(Ends {
            stated: if generation.is_some() { stated } else { stops.clone() },
            stops,
            configured: config.end_of_text().to_vec(),
            vocabulary: config.vocabulary(),
            file: generation.map_or_else(|| files.config_fields().map(|it| (CONFIG, it)), Ok)?,
        })
    }

    /// The tokenizer's end token if generation stops there, and else one at which it does.
    pub fn taught(&self, tokenizer: Option<&Tokenizer>) -> Option<u32> {
        let own = tokenizer.and_then(|it| it.end_of_text);
        let candidates = own.iter().chain(&self.configured).chain(&self.stops).copied();
        // Small models often inherit an id from a larger vocabulary.
        let mut known = candidates.filter(|&id| (id as usize) < self.vocabulary);
        known.clone().find(|id| self.stops.contains(id)).or_else(|| known.next())
    }

    /// If the files name no token to stop at, the one of them that an export must change, and how.
    pub(super) fn completed(
        self,
        files: &ModelFiles,
    ) -> Option<(&'static str, Map<String, Value>)> {
        if self.stated.iter().any(|&id| (id as usize) < self.vocabulary) {
            return None;
        }
        // A tokenizer that cannot be read has taught nothing.
        let taught = self.taught(files.tokenizer().ok().flatten().as_ref())?;
        let (name, mut fields) = self.file;
        fields.insert("eos_token_id".to_owned(), taught.into());
        Some((name, fields))
    }
}
