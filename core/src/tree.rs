use std::collections::BTreeMap;
use std::fmt::Display;

use crate::{Result, Tensor};

/// A structure whose leaves are tensors: a model, its gradients, a batch.
///
/// A leaf's path joins field names and indices with dots, as in `h.0.mlp.c_fc.weight`.
/// `#[derive(Tree)]` implements it for a struct; mark other fields `#[tree(skip)]`.
pub trait Tree: Clone {
    /// Calls `visitor` on each leaf, in a fixed order, with its path after `prefix`.
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor));

    /// As [`visit`](Tree::visit), in the same order, with leave to replace each leaf.
    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor));

    /// Each leaf, with its path.
    fn leaves(&self) -> Vec<(String, &Tensor)> {
        let mut leaves = Vec::new();
        self.visit("", &mut |path, leaf| leaves.push((path.to_owned(), leaf)));
        leaves
    }

    /// Each leaf, with its path.
    fn leaves_mut(&mut self) -> Vec<(String, &mut Tensor)> {
        let mut leaves = Vec::new();
        self.visit_mut("", &mut |path, leaf| leaves.push((path.to_owned(), leaf)));
        leaves
    }

    /// The same structure with `f(path, leaf)` in place of each leaf.
    fn map_leaves(&self, mut f: impl FnMut(&str, &Tensor) -> Result<Tensor>) -> Result<Self> {
        let mut mapped = self.clone();
        for (path, leaf) in mapped.leaves_mut() {
            *leaf = f(&path, leaf)?;
        }
        Ok(mapped)
    }
}

#[doc(hidden)]
pub fn join_path(prefix: &str, name: impl Display) -> String {
    if prefix.is_empty() { name.to_string() } else { format!("{prefix}.{name}") }
}

impl Tree for Tensor {
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        visitor(prefix, self);
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        visitor(prefix, self);
    }
}

impl<T: Tree> Tree for Option<T> {
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        self.iter().for_each(|tree| tree.visit(prefix, visitor));
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        self.iter_mut().for_each(|tree| tree.visit_mut(prefix, visitor));
    }
}

macro_rules! collection {
    ([$($generics:tt)*] $type:ty $(, $adapter:ident)?) => {
        impl<$($generics)*> Tree for $type {
            fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
                for (key, tree) in self.iter()$(.$adapter())? {
                    tree.visit(&join_path(prefix, key), visitor);
                }
            }

            fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
                for (key, tree) in self.iter_mut()$(.$adapter())? {
                    tree.visit_mut(&join_path(prefix, key), visitor);
                }
            }
        }
    };
}
collection!([T: Tree] Vec<T>, enumerate);
collection!([T: Tree, const N: usize] [T; N], enumerate);
collection!([K: Clone + Display, T: Tree] BTreeMap<K, T>);

macro_rules! tuple {
    ($($index:tt $type:ident),+) => {
        impl<$($type: Tree),+> Tree for ($($type,)+) {
            fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
                $(self.$index.visit(&join_path(prefix, $index), visitor);)+
            }

            fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
                $(self.$index.visit_mut(&join_path(prefix, $index), visitor);)+
            }
        }
    };
}
tuple!(0 A);
tuple!(0 A, 1 B);
tuple!(0 A, 1 B, 2 C);
tuple!(0 A, 1 B, 2 C, 3 D);
tuple!(0 A, 1 B, 2 C, 3 D, 4 E);
tuple!(0 A, 1 B, 2 C, 3 D, 4 E, 5 F);
