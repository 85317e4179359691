//! The parameters and buffers of a module, which exist before any graph of it does.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::optim::Tensors;
use crate::{Tensor, Tree, join_path};

#[derive(Clone)]
pub(super) struct Module {
    /// By their first names in the module.
    pub tensors: Tensors,
    pub buffers: Rc<BTreeSet<String>>,
}

impl Tree for Module {
    fn visit_kept_dtypes(&self, prefix: &str, visitor: &mut dyn FnMut(&str)) {
        self.buffers.iter().for_each(|name| visitor(&join_path(prefix, name)));
    }

    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        self.tensors.visit(prefix, visitor);
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        self.tensors.visit_mut(prefix, visitor);
    }
}
