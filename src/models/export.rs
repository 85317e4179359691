//! The part of an export that depends on the model's family.

use std::path::Path;

use serde_json::json;

use super::adaptation::own_leaves;
use super::end_tokens::EndTokens;
use super::family::Outline;
use super::lora_export::Factors;
use super::{LanguageModel, ModelConfig};
use crate::data::ChatTemplate;
use crate::errors::{ensure, invalid};
use crate::hub::{Contents, Export, Fields, ModelFiles, Pretrained, Weights};
use crate::{DType, Result, Tensor, World};

const NO_ADAPTER: &str = "the model has no adapter to export";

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
        Export::open(world, source, folder, dtype, Contents::Model)?.completed(world, source)
    }

    /// For only the adapter of a model that has this configuration, in the form that `peft` loads.
    ///
    /// The folder may hold an earlier adapter for the same model, but not the one that training
    /// starts from, and no model.
    pub fn for_adapter(
        world: &World,
        source: &ModelFiles,
        config: &ModelConfig,
        folder: impl AsRef<Path>,
        dtype: DType,
    ) -> Result<Export> {
        let start = config.adaptation().ok_or_else(|| invalid(NO_ADAPTER))?.stored();
        let contents = Contents::Adapter(start.map(|it| it.path()));
        Export::open(world, source, folder, dtype, contents)?.completed(world, source)
    }

    /// Adds what the files of `source` lack: an end of text, and the chat template that was chosen.
    fn completed(mut self, world: &World, source: &ModelFiles) -> Result<Export> {
        if world.rank() == 0
            && let Some(id) = EndTokens::read(source, &ModelConfig::read(source)?)?.missing(source)
        {
            self.set_end_of_text(source, &[id])?;
        }
        if let Some(text) = &source.chosen_template {
            self.carry_template(world, source, text)?;
        }
        Ok(self)
    }

    /// Exports this chat template in place of the model's own, and has generation stop at the token
    /// that ends its turns.
    pub(crate) fn carry_template(
        &mut self,
        world: &World,
        source: &ModelFiles,
        text: &str,
    ) -> Result<()> {
        if world.rank() != 0 {
            return Ok(());
        }
        self.set_chat_template(text);
        let template = ChatTemplate::named(Ok(vec![(ChatTemplate::NAMES[0].into(), text.into())]));
        // One that cannot write a plain conversation has no end of a turn to name.
        let end = template.end_of_turn(source.tokenizer()?.as_ref()).ok().and_then(|it| it.token);
        let ends = EndTokens::read(source, &ModelConfig::read(source)?)?;
        match end.and_then(|id| ends.stated_with(source, id)) {
            Some(ids) => self.set_end_of_text(source, &ids),
            None => Ok(()),
        }
    }

    /// Writes the model from whatever layout it has, gathering one tensor at a time.
    /// The folder changes only once every file is whole.
    ///
    /// Unless the export is [for the adapter](Export::for_adapter), a model's adapter is merged into
    /// its weights. If those are held in 16 bits, that takes [`write_merged`](Export::write_merged).
    pub fn write(&self, model: &LanguageModel) -> Result<()> {
        match (model.decoder().outline().adaptation, self.is_of_adapter()) {
            (None, true) => Err(invalid(NO_ADAPTER)),
            (Some(adaptation), true) => {
                let factors = Factors::of(model, adaptation);
                let (leaves, runs) = factors.as_stored();
                self.save(
                    (&leaves, &runs),
                    &|path, leaf| factors.in_stored_order(path, leaf),
                    adaptation.fields().clone(),
                )
            }
            (Some(adaptation), false) if adaptation.frozen_dtype().size() < 4 => Err(invalid(
                "the frozen weights have been rounded; give `write_merged` those that were loaded",
            )),
            (_, false) => self.write_merged(model, None),
        }
    }

    /// Writes the whole model, with its adapter merged in if it has one. Frozen weights that are not
    /// held in `f32` are read again from `base`, which the model was loaded from, so that their
    /// rounding does not reach the export. `None` is for a model that started from random weights.
    pub fn write_merged(&self, model: &LanguageModel, base: Option<&Weights>) -> Result<()> {
        ensure!(
            !self.is_of_adapter(),
            "this export is for an adapter; `Export::new` takes a whole model"
        );
        let Outline { names, adaptation, tied, .. } = model.decoder().outline();
        let mut fields = Fields(self.config.clone());
        let (class, source) = ModelConfig::from_fields(&fields).map_err(invalid)?;
        if tied != source.outline().tied {
            fields.0.insert("tie_word_embeddings".to_owned(), tied.into());
        }
        // The source may have been a classifier, whose head is not here.
        fields.0.entry("architectures").and_modify(|classes| *classes = json!([class]));
        let leaves = own_leaves(model);
        let base = base.map(|weights| Pretrained { weights, names, field: "" });
        let factors = adaptation.map(|it| Factors::of(model, it));
        let value = |path: &str, leaf: &Tensor| match &factors {
            Some(factors) => factors.merged(path, leaf, base.as_ref()),
            None => Ok(leaf.clone()),
        };
        self.save((&leaves, &names.runs(&leaves)?), &value, fields.0)
    }
}
