//! The learning rate and the weight decay of each parameter in one step.

use std::collections::BTreeMap;

use super::checks::check_size;
use crate::errors::ensure;
use crate::{DType, Mesh, Operand, Result, Tensor};

/// The learning rate of a step, and what [`Groups`](super::Groups) change for some parameters.
#[derive(Debug, Clone)]
pub struct Rates {
    /// An `f64` scalar.
    pub(super) lr: Tensor,
    pub(super) scale: Option<Tensor>,
    pub(super) factors: BTreeMap<String, f64>,
    pub(super) decays: BTreeMap<String, f64>,
}

impl Rates {
    /// One rate for all parameters on `mesh` or on its stages. `lr` is a number or a scalar tensor.
    pub fn new(lr: impl Operand, mesh: &Mesh) -> Result<Rates> {
        check_size("the learning rate", lr.number().unwrap_or(0.0))?;
        let mesh = mesh.whole();
        let lr = lr.beside(&mesh.replicated().scalar(0.0)?, "step")?;
        let is_scalar = lr.ndim() == 0 && lr.mesh() == mesh;
        ensure!(is_scalar, "the learning rate is {lr:?}, not a scalar on {mesh}");
        let lr = lr.detach().cast(DType::F64)?;
        Ok(Rates { lr, scale: None, factors: BTreeMap::new(), decays: BTreeMap::new() })
    }

    /// The learning rate of a parameter, as a scalar of `dtype`.
    pub fn lr(&self, path: &str, dtype: DType) -> Result<Tensor> {
        match self.factors.get(path) {
            Some(&factor) => (&self.lr * factor)?.cast(dtype),
            None => self.lr.cast(dtype),
        }
    }

    /// The weight decay of a parameter, if a group has given it one in place of the optimizer's.
    pub fn weight_decay(&self, path: &str) -> Option<f64> {
        self.decays.get(path).copied()
    }

    /// The scalar by which clipping multiplies the gradients, or NaN if the step is to be skipped.
    /// It is 1 unless the optimizer has [`APPLIES_SCALE`](super::Optimizer::APPLIES_SCALE).
    pub fn scale(&self) -> Result<Tensor> {
        self.scale.clone().map_or_else(|| self.lr.mesh().replicated().scalar(1.0), Ok)
    }

    pub(super) fn factor(&self, path: &str) -> f64 {
        self.factors.get(path).copied().unwrap_or(1.0)
    }
}
