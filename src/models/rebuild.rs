//! Starting one model from the weights of another that is in memory.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use super::adaptation::is_factor;
use super::lora_export::Factors;
use super::{LanguageModel, ModelConfig};
use crate::errors::invalid;
use crate::nn::{Loader, Params};
use crate::{Layout, Plan, Result, Shape, Tensor, Tree};

/// Gives up each weight as it is asked for, so that the two models are never both whole.
struct Donor<'a> {
    weights: Mutex<BTreeMap<String, Tensor>>,
    factors: Option<Factors<'a>>,
}

impl LanguageModel {
    /// A model of `config` that has this one's weights, with its adapter merged in. The two may
    /// differ in their adapters and their dropout. Both lie as `plan` says.
    pub(crate) fn rebuilt(self, plan: &Plan, config: &ModelConfig) -> Result<LanguageModel> {
        let adaptation = self.decoder().outline().adaptation.cloned();
        let leaves = self.leaves().into_iter().map(|(path, leaf)| (path, leaf.clone()));
        let (factors, weights): (BTreeMap<_, _>, _) = leaves.partition(|it| is_factor(&it.0));
        drop(self);
        let factors = adaptation.as_ref().map(|it| Factors::of(&factors, it));
        let donor = Donor { weights: Mutex::new(weights), factors };
        LanguageModel::new(&Params::loaded(plan, &donor), config)
    }
}

impl Loader for Donor<'_> {
    fn load(&self, path: &str, shape: &Shape, _: &Layout) -> Result<Tensor> {
        let weight = self.weights.lock().unwrap_or_else(PoisonError::into_inner).remove(path);
        let weight = (weight.filter(|it| it.shape() == shape))
            .ok_or_else(|| invalid(format!("the model has no `{path}` of the shape {shape}")))?;
        match &self.factors {
            Some(factors) => factors.merged(path, &weight, None),
            None => Ok(weight),
        }
    }
}
