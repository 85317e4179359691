//! GPT-2.

mod config;
mod model;
mod names;
mod plan;

pub use config::{Config, Dropout};
pub use model::Gpt2;
pub use plan::plan;

use super::family::{Family, Outline};
use crate::Result;
use crate::hub::{Fields, Names};
use crate::nn::Params;

impl Family for Config {
    type Model = Gpt2;

    fn architectures() -> &'static [(&'static str, &'static str)] {
        &names::ARCHITECTURES
    }

    fn from_fields(fields: &Fields) -> Result<Config, String> {
        Config::parse(fields)
    }

    fn layers(&self, params: &Params) -> Result<Gpt2> {
        Gpt2::layers(params, self)
    }

    fn validate(&self) -> Result<(), String> {
        self.check()
    }

    fn outline(&self) -> Outline<'_> {
        Outline {
            vocabulary: self.vocabulary,
            positions: self.positions,
            width: self.width,
            head_width: self.width / self.heads.max(1),
            layers: ("n_layer", self.layers),
            tied: self.tied,
            end_of_text: &self.end_of_text,
            parameters: self.parameters(),
        }
    }

    fn names(&self) -> &'static Names {
        &names::NAMES
    }

    fn tensor_shards(&self, _: usize) -> Vec<(&'static str, usize)> {
        plan::TENSOR_SHARDS.to_vec()
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = Dropout::everywhere(probability);
    }

    fn untie(&mut self) {
        self.tied = false;
    }
}
