//! The part of an export that depends on the model's family.

use std::path::Path;

use serde_json::json;

use super::end_tokens::EndTokens;
use super::{LanguageModel, ModelConfig};
use crate::errors::invalid;
use crate::hub::{Export, Fields, ModelFiles};
use crate::{DType, Result, World};

impl Export {
    /// For a model that started from `source`, whose configuration and tokenizer go with it.
    /// `dtype` is that of the saved weights: `f32`, `bf16` or `f16`.
    ///
    /// The folder may hold an earlier export of the same model, but no other, and not `source`.
    /// That is replaced whole. Files that are no part of a model stay.
    pub fn new(
        world: &World,
        source: &ModelFiles,
        folder: impl AsRef<Path>,
        dtype: DType,
    ) -> Result<Export> {
        let mut export = Export::open(world, source, folder, dtype)?;
        if world.rank() == 0
            && let Some(id) = EndTokens::read(source, &ModelConfig::read(source)?)?.missing(source)
        {
            export.set_end_of_text(source, id)?;
        }
        Ok(export)
    }

    /// Writes the model from whatever layout it has, gathering one tensor at a time.
    /// The folder changes only once every file is whole.
    pub fn write(&self, model: &LanguageModel) -> Result<()> {
        let (family, mut fields) = (model.decoder().family(), Fields(self.config.clone()));
        let (class, source) = ModelConfig::from_fields(&fields).map_err(invalid)?;
        let tied = family.outline().tied;
        if tied != source.family().outline().tied {
            fields.0.insert("tie_word_embeddings".to_owned(), tied.into());
        }
        // The source may have been a classifier, whose head is not here.
        fields.0.entry("architectures").and_modify(|classes| *classes = json!([class]));
        self.save(model, family.names(), &fields.0)
    }
}
