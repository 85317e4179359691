//! The activation functions that a model's configuration can name.

use crate::hub::Fields;
use crate::{Result, Tensor};

/// The function inside each MLP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::gelu_exact`], which a `config.json` calls `gelu`.
    GeluExact,
    /// [`Tensor::gelu`], which a `config.json` calls `gelu_new`, `gelu_pytorch_tanh` or `gelu_fast`.
    GeluTanh,
    /// [`Tensor::silu`], which a `config.json` calls `silu` or `swish`.
    Silu,
}

impl Activation {
    /// Overwrites this with the function that a field names, if it is set.
    pub(super) fn set(&mut self, fields: &Fields, field: &str) -> Result<(), String> {
        *self = match fields.get::<String>(field)?.as_deref() {
            None => return Ok(()),
            Some("gelu") => Activation::GeluExact,
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Activation::GeluTanh,
            Some("silu" | "swish") => Activation::Silu,
            Some(name) => {
                return Err(format!("`{field}` is {name:?}, but only GELU and SiLU are supported"));
            }
        };
        Ok(())
    }

    #[track_caller]
    pub(super) fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Activation::GeluExact => x.gelu_exact(),
            Activation::GeluTanh => x.gelu(),
            Activation::Silu => x.silu(),
        }
    }
}
