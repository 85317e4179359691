//! From the optimizer's options to an optimizer for a language model.

use clap::{Args, ValueEnum};

use super::values::{fraction, non_negative};
use crate::Result;
use crate::models::ModelConfig;
use crate::optim::{AdamW, Groups, Muon, Sgd};

#[derive(Args, Default)]
#[command(next_help_heading = "Optimizer")]
pub(super) struct OptimizerOptions {
    /// Muon takes the layers' weight matrices, and leaves the rest to AdamW
    #[arg(long, value_name = "NAME", default_value = "adamw")]
    pub optimizer: Algorithm,
    /// The decay of AdamW's two moments
    #[arg(long, value_name = "B1,B2", default_value = "0.9,0.999", value_parser = betas)]
    pub betas: [f64; 2],
    /// The momentum of SGD or Muon [default: 0 for SGD, 0.95 for Muon]
    #[arg(long, value_name = "M", value_parser = fraction)]
    pub momentum: Option<f64>,
    /// Applies to the parameters that --decay selects
    #[arg(long, value_name = "W", default_value_t = 0.01, value_parser = non_negative)]
    pub weight_decay: f64,
    /// Which parameters have a weight decay; `matrices` spares biases and norms
    #[arg(long, value_name = "WHICH", default_value = "all")]
    pub decay: Decay,
    /// The largest global norm of the gradients; 0 turns clipping off
    #[arg(long, value_name = "NORM", default_value_t = 1.0, value_parser = non_negative)]
    pub clip: f64,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(super) enum Algorithm {
    #[default]
    Adamw,
    Sgd,
    Muon,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(super) enum Decay {
    #[default]
    All,
    Matrices,
}

impl OptimizerOptions {
    /// Refuses an option that the chosen optimizer would ignore.
    pub fn check(&self) -> Result<(), &'static str> {
        match self.optimizer {
            Algorithm::Adamw if self.momentum.is_some() => {
                Err("--momentum is for --optimizer sgd or muon; AdamW has --betas")
            }
            Algorithm::Sgd if self.betas != AdamW::default().betas => {
                Err("--betas is for AdamW; --optimizer sgd has --momentum")
            }
            _ => Ok(()),
        }
    }

    pub fn for_model(&self, config: &ModelConfig) -> Result<Groups> {
        let (mut adamw, mut sgd, mut muon) = (AdamW::default(), Sgd::default(), Muon::default());
        (adamw.betas, adamw.weight_decay) = (self.betas, self.weight_decay);
        (sgd.momentum, sgd.weight_decay) =
            (self.momentum.unwrap_or(sgd.momentum), self.weight_decay);
        (muon.momentum, muon.weight_decay) =
            (self.momentum.unwrap_or(muon.momentum), self.weight_decay);

        let groups = match self.optimizer {
            Algorithm::Adamw => Groups::new(adamw),
            Algorithm::Sgd => Groups::new(sgd),
            Algorithm::Muon => Groups::new(adamw).muon_for_layers("", config, muon)?,
        };
        match self.decay {
            Decay::All => Ok(groups),
            Decay::Matrices => groups.decay_only_matrices("", config),
        }
    }
}

fn betas(text: &str) -> Result<[f64; 2], String> {
    let (first, second) = text.split_once(',').ok_or("give two numbers, such as 0.9,0.999")?;
    Ok([fraction(first)?, fraction(second)?])
}
