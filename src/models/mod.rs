//! Pretrained language models, with a folder for each family, and generation.
//!
//! The manual's page `models.md` shows how to use one in a struct of your own.

mod activation;
mod adaptation;
mod balance;
mod checks;
mod end_tokens;
mod export;
mod family;
mod generate;
mod groups;
mod kv_cache;
mod language;
mod lora;
mod lora_export;
mod plan;
mod projection;
mod rebuild;

pub use activation::Activation;
pub(crate) use adaptation::is_factor;
pub(crate) use end_tokens::EndTokens;
use family::{Decoder, Family};
pub use generate::{Continuation, Decoding, Generation, Sampling};
pub use lora::Lora;
pub use plan::PlanBuilder;
pub(crate) use plan::axis_kind;

use crate::hub::Fields;
#[doc(no_inline)]
pub use crate::hub::{Export, ModelFiles, Weights};
use crate::nn::Params;
use crate::{Result, Tensor, Tree};

/// Declares each family's module, and makes the two enums and all that matches on them.
macro_rules! families {
    ($($folder:ident::$Model:ident: $doc:literal,)*) => {
        $(pub mod $folder;)*

        /// A model of any family. Its parameters have the paths that they have in that family.
        #[derive(Debug, Clone)]
        #[non_exhaustive]
        pub enum LanguageModel {
            $(#[doc = $doc] $Model($folder::$Model),)*
        }

        /// The configuration of a [`LanguageModel`].
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub enum ModelConfig {
            $(#[doc = $doc] $Model($folder::Config),)*
        }

        impl LanguageModel {
            /// Draws or loads the parameters.
            pub fn new(params: &Params, config: &ModelConfig) -> Result<LanguageModel> {
                match config {
                    $(ModelConfig::$Model(it) => family::build(params, it).map(Self::$Model),)*
                }
            }

            fn decoder(&self) -> &dyn Decoder {
                match self { $(Self::$Model(model) => model,)* }
            }
        }

        impl ModelConfig {
            /// Each `model_type` that can be read, with its class in `transformers`.
            pub(crate) fn architectures() -> Vec<(&'static str, &'static str)> {
                [$($folder::Config::architectures()),*].concat()
            }

            /// The class that `transformers` has for the model, and its configuration.
            fn from_fields(fields: &Fields) -> Result<(&'static str, ModelConfig), String> {
                let found @ (_, class) = fields.architecture(&Self::architectures())?;
                $(if $folder::Config::architectures().contains(&found) {
                    return Ok((class, Self::$Model(Family::from_fields(fields)?)));
                })*
                unreachable!("each known architecture is some family's")
            }

            fn family(&self) -> &dyn Family {
                match self { $(Self::$Model(config) => config,)* }
            }

            fn family_mut(&mut self) -> &mut dyn Family {
                match self { $(Self::$Model(config) => config,)* }
            }
        }

        impl Tree for LanguageModel {
            fn visit_kept_dtypes(&self, prefix: &str, f: &mut dyn FnMut(&str)) {
                match self { $(Self::$Model(model) => model.visit_kept_dtypes(prefix, f),)* }
            }

            fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
                match (self, other) {
                    $((Self::$Model(own), Self::$Model(other)) => own.difference(other, prefix),)*
                    _ => Some(prefix.to_owned()),
                }
            }

            fn visit<'a>(&'a self, prefix: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
                match self { $(Self::$Model(model) => model.visit(prefix, f),)* }
            }

            fn visit_mut<'a>(&'a mut self, prefix: &str, f: &mut dyn FnMut(&str, &'a mut Tensor)) {
                match self { $(Self::$Model(model) => model.visit_mut(prefix, f),)* }
            }
        }
    };
}

// `cargo fmt` does not see modules that a macro declares: run `rustfmt src/models/*/mod.rs` too.
families! {
    gpt2::Gpt2: "GPT-2.",
    llama::Llama: "Llama or a relative, such as Mistral, Qwen, Gemma 3, Phi-3, SmolLM3 or Mixtral.",
}
