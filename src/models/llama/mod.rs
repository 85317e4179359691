//! Llama, and the models that differ from it only in options: Mistral and Qwen2.

mod config;
mod model;
mod names;
mod plan;
mod rope;

pub use config::{Biases, Config};
pub use model::Llama;
pub use plan::plan;
pub use rope::RopeScaling;

use super::family::{Family, Outline};
use crate::Result;
use crate::hub::{Fields, Names};
use crate::nn::Params;

impl Family for Config {
    type Model = Llama;

    fn architectures() -> &'static [(&'static str, &'static str)] {
        &names::ARCHITECTURES
    }

    fn from_fields(fields: &Fields) -> Result<Config, String> {
        Config::parse(fields)
    }

    fn layers(&self, params: &Params) -> Result<Llama> {
        Llama::layers(params, self)
    }

    fn validate(&self) -> Result<(), String> {
        self.check()
    }

    fn outline(&self) -> Outline<'_> {
        Outline {
            vocabulary: self.vocabulary,
            positions: self.positions,
            width: self.width,
            head_width: self.head_width,
            layers: ("num_hidden_layers", self.layers),
            tied: self.tied,
            end_of_text: &self.end_of_text,
            parameters: self.parameters(),
        }
    }

    fn names(&self) -> &'static Names {
        &names::NAMES
    }

    fn tensor_shards(&self, ranks: usize) -> Vec<(&'static str, usize)> {
        plan::tensor_shards(self, ranks)
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = probability;
    }

    fn untie(&mut self) {
        self.tied = false;
    }
}
