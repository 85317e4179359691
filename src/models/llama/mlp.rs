//! The second half of a block: an MLP, or a mixture of them.

use super::config::Config;
use super::mixture::Mixture;
use crate::models::Activation;
use crate::models::balance::RouterOutput;
use crate::models::projection::{Input, Projection};
use crate::nn::{Init, Params};
use crate::{Key, Result, Tensor, Tree};

/// Either is a block's field `mlp`.
#[derive(Debug, Clone)]
pub(super) enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<Mixture>),
}

#[derive(Debug, Clone, Tree)]
pub(super) struct Mlp {
    #[tree(skip)]
    activation: Activation,
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
}

impl FeedForward {
    pub fn new(params: &Params, config: &Config, layer: usize) -> Result<FeedForward> {
        Ok(match config.variant.experts_of(layer) {
            Some(experts) => FeedForward::Sparse(Mixture::new(params, config, experts)?.into()),
            None => FeedForward::Dense(Mlp::new(params, config)?.into()),
        })
    }

    pub fn forward(
        &self,
        x: &Tensor,
        lora_key: Option<Key>,
    ) -> Result<(Tensor, Option<RouterOutput>)> {
        match self {
            FeedForward::Dense(mlp) => Ok((mlp.forward(x, lora_key)?, None)),
            FeedForward::Sparse(mixture) => mixture.forward(x).map(|(y, router)| (y, Some(router))),
        }
    }
}

impl Mlp {
    fn new(params: &Params, config: &Config) -> Result<Mlp> {
        let (width, intermediate) = (config.width, config.intermediate_size());
        let init = Init::Normal(config.init_deviation);
        let project = |name, input, output| {
            Projection::new(&params.at(name), &[input], &[output], config.biases.mlp, init)
        };
        Ok(Mlp {
            activation: config.activation,
            gate_proj: project("gate_proj", width, intermediate)?,
            up_proj: project("up_proj", width, intermediate)?,
            down_proj: project("down_proj", intermediate, width)?,
        })
    }

    fn forward(&self, x: &Tensor, lora_key: Option<Key>) -> Result<Tensor> {
        const EQUATION: &str = "bti,oi->bto";
        let x = &Input::new(x, lora_key);
        let gate = self.activation.apply(&self.gate_proj.forward(EQUATION, x)?)?;
        let gated = (gate * self.up_proj.forward(EQUATION, x))?;
        self.down_proj.forward(EQUATION, &Input::new(&gated, lora_key))
    }
}

impl Tree for FeedForward {
    fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
        match (self, other) {
            (Self::Dense(own), Self::Dense(other)) => Mlp::difference(own, other, prefix),
            (Self::Sparse(own), Self::Sparse(other)) => Mixture::difference(own, other, prefix),
            _ => Some(prefix.to_owned()),
        }
    }

    fn visit_kept_dtypes(&self, prefix: &str, f: &mut dyn FnMut(&str)) {
        match self {
            Self::Dense(mlp) => mlp.visit_kept_dtypes(prefix, f),
            Self::Sparse(mixture) => mixture.visit_kept_dtypes(prefix, f),
        }
    }

    fn visit<'a>(&'a self, prefix: &str, f: &mut dyn FnMut(&str, &'a Tensor)) {
        match self {
            Self::Dense(mlp) => mlp.visit(prefix, f),
            Self::Sparse(mixture) => mixture.visit(prefix, f),
        }
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, f: &mut dyn FnMut(&str, &'a mut Tensor)) {
        match self {
            Self::Dense(mlp) => mlp.visit_mut(prefix, f),
            Self::Sparse(mixture) => mixture.visit_mut(prefix, f),
        }
    }
}
