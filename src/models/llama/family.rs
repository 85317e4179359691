//! What code that serves all families asks of this one's configuration.

use std::sync::Arc;

use super::config::Config;
use super::variant::{Experts, Relative};
use super::{names, read};
use crate::hub::Fields;
use crate::models::adaptation::Adaptation;
use crate::models::checks::{check_fractions, check_multiple, check_sizes};
use crate::models::family::{Family, Outline};

/// Each has names of its own in the files, so their number must be bounded apart from their size.
const MOST_EXPERTS: usize = 1 << 14;

impl Family for Config {
    fn architectures() -> Vec<(&'static str, &'static str)> {
        names::RELATIVES.map(|(kind, class, _)| (kind, class)).into()
    }

    fn outline(&self) -> Outline<'_> {
        let variant = &self.variant;
        let window = variant.window.filter(|_| variant.relative == Relative::Mistral);
        Outline {
            names: names::of(variant.relative),
            adaptation: self.lora.as_ref(),
            vocabulary: self.vocabulary,
            positions: self.positions,
            default_positions: self.positions.min(window.unwrap_or(usize::MAX)),
            short_context: variant.long_rope.as_ref().map(|it| it.context),
            width: self.width,
            head_width: self.head_width,
            layers: ("num_hidden_layers", self.layers),
            tied: self.tied,
            end_of_text: &self.end_of_text,
            parameters: self.parameters(),
            balancing_weight: variant.experts.as_ref().map(|it| it.loss_weight),
        }
    }

    fn set_dropout(&mut self, probability: f64) {
        self.dropout = probability;
        self.variant.residual_dropout.iter_mut().for_each(|it| *it = probability);
    }

    fn adaptation_mut(&mut self) -> &mut Option<Arc<Adaptation>> {
        &mut self.lora
    }

    fn untie(&mut self) {
        self.tied = false;
    }

    fn validate(&self) -> Result<(), String> {
        let (heads, groups) =
            (("num_attention_heads", self.heads), ("num_key_value_heads", self.groups));
        check_sizes(&[
            ("vocab_size", self.vocabulary),
            ("max_position_embeddings", self.positions),
            ("hidden_size", self.width),
            ("num_hidden_layers", self.layers),
            heads,
            groups,
            ("head_dim", self.head_width),
            ("intermediate_size", self.intermediate_size()),
        ])?;
        check_multiple(heads, groups)?;
        if self.head_width % 2 == 1 {
            return Err(format!("`head_dim` ({}) must be even", self.head_width));
        }
        check_sizes(&[("sliding_window", self.variant.window.unwrap_or(1))])?;
        self.rope().validate(self.head_width)?;
        self.variant.experts.as_ref().map(check_experts).transpose()?;
        check_fractions(&[
            ("attention_dropout", self.dropout),
            ("resid_pdrop", self.variant.residual_dropout.unwrap_or(0.0)),
            ("rms_norm_eps", self.eps),
        ])
    }

    fn from_fields(fields: &Fields) -> Result<Config, String> {
        read::config(fields)
    }
}

fn check_experts(experts: &Experts) -> Result<(), String> {
    let Experts { count, per_token, intermediate, loss_weight, .. } = *experts;
    check_sizes(&[("num_experts_per_tok", per_token), ("moe_intermediate_size", intermediate)])?;
    if per_token > count {
        Err(format!("`num_experts_per_tok` ({per_token}) is more than the {count} experts"))
    } else if count > MOST_EXPERTS {
        Err(format!("the {count} experts of a layer are past the limit of {MOST_EXPERTS}"))
    } else if !(0.0..=f64::from(f32::MAX)).contains(&loss_weight) {
        Err(format!("`router_aux_loss_coef` is {loss_weight:e}, which is negative or too large"))
    } else {
        Ok(())
    }
}
