//! The parameters and buffers of an imported module.

use std::sync::Arc;

use super::format::Kind;
use crate::errors::invalid;
use crate::{DType, Result, Shape, Tensor, Tree, join_path};

/// A parameter or a buffer, as the module has it and as a [`Model`] stores it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Weight {
    /// Its name in the module, which is also its path in the model.
    pub name: String,
    /// The module's other names for it, if it is tied.
    pub aliases: Vec<String>,
    /// Its dtype in the module.
    pub dtype: DType,
    /// Its shape in the module.
    pub shape: Shape,
    /// The shape in which it is stored, with the same elements in the same order. Heads have a
    /// dimension of their own there.
    pub stored_shape: Shape,
    pub(super) kind: Kind,
}

impl Weight {
    /// Whether it is a buffer, and not a parameter.
    pub fn is_buffer(&self) -> bool {
        self.kind == Kind::Buffer
    }

    /// Whether it is a parameter with `requires_grad`.
    pub fn is_trained(&self) -> bool {
        self.kind == Kind::Parameter
    }
}

/// The parameters and buffers of a module, under its own names. A tied tensor is one leaf.
#[derive(Debug, Clone)]
pub struct Model {
    pub(super) weights: Arc<[Weight]>,
    pub(super) leaves: Vec<Tensor>,
}

impl Model {
    /// What each leaf is, in their order.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// The tensor of this name or alias, with the dtype and the shape that it has in the module.
    /// Every rank must call it.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (weight, leaf) = self.find(name)?;
        leaf.cast(weight.dtype)?.reshape(&weight.shape[..])
    }

    pub(super) fn find(&self, name: &str) -> Result<(&Weight, &Tensor)> {
        let mut all = self.weights.iter().zip(&self.leaves);
        all.find(|(it, _)| it.name == name || it.aliases.iter().any(|alias| alias == name))
            .ok_or_else(|| invalid(format!("the model has no parameter or buffer `{name}`")))
    }
}

impl Tree for Model {
    /// Buffers hold statistics and tables of positions, for which 16 bits are too few.
    fn visit_kept_dtypes(&self, prefix: &str, visitor: &mut dyn FnMut(&str)) {
        for buffer in self.weights.iter().filter(|it| it.is_buffer()) {
            visitor(&join_path(prefix, &buffer.name));
        }
    }

    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        for (weight, leaf) in self.weights.iter().zip(&self.leaves) {
            visitor(&join_path(prefix, &weight.name), leaf);
        }
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        for (weight, leaf) in self.weights.iter().zip(&mut self.leaves) {
            visitor(&join_path(prefix, &weight.name), leaf);
        }
    }
}
