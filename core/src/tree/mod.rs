//! Structures of tensors, whose leaves have paths.

pub(crate) mod host_value;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::Location;

use oarlock_kernels::Scalar;

use crate::tensor::Data;
use crate::tree::host_value::{HostValue, Stored};
use crate::{DType, Error, Key, Result, Tensor};

/// A structure whose leaves are tensors: a model, its gradients, a batch.
///
/// A leaf's path joins field names and indices with dots, as in `h.0.mlp.c_fc.weight`.
/// `#[derive(Tree)]` implements it for a struct; mark other fields `#[tree(skip)]`.
///
/// Such fields are *host values*, as numbers, booleans, strings and keys in a tree are. They must
/// be `PartialEq`: a compiled function is captured anew when one differs. A checkpoint holds all
/// host values but the skipped ones.
///
/// A loss sees the leaves of a field marked `#[tree(keep_dtype)]` as they are stored, also in a step
/// of `bf16`. That suits a norm, whose weights lie near 1, where `bf16` rounds away dozens of updates.
pub trait Tree: Clone {
    /// Calls `visitor` on each leaf, in a fixed order, with its path after `prefix`.
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor));

    /// As [`visit`](Tree::visit), in the same order, with leave to replace each leaf.
    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor));

    /// The path, after `prefix`, of the first part that only one of the trees has, or of the first
    /// host value in which they differ. The default sees only the paths of leaves, so a tree with
    /// host values must have its own.
    fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
        let [own, other] =
            [self, other].map(|tree| tree.leaves().into_iter().map(|(path, _)| path));
        first_unmatched(own, other).map(|path| join_path(prefix, path))
    }

    /// Calls `visitor` on each host value that a checkpoint holds, with its path after `prefix`.
    /// The default has none. A tree that is written by hand passes the call on to its fields.
    fn visit_host_values(
        &mut self,
        prefix: &str,
        visitor: &mut dyn FnMut(&str, &mut dyn HostValue),
    ) {
        if Self::IS_PLAIN {
            visitor(prefix, self);
        }
    }

    /// Calls `visitor` with the path, after `prefix`, of each leaf that keeps its dtype in a step of
    /// another. The default has none. A tree that is written by hand passes the call on to its fields.
    fn visit_kept_dtypes(&self, _prefix: &str, _visitor: &mut dyn FnMut(&str)) {}

    /// Whether all of it can be made from its stored form, so that a list of it may come back
    /// with another length.
    #[doc(hidden)]
    const IS_PLAIN: bool = false;

    #[doc(hidden)]
    fn to_stored(&self) -> Option<Stored> {
        None
    }

    #[doc(hidden)]
    fn from_stored(_: &Stored) -> Option<Self> {
        None
    }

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

    /// The same structure with `f(path, leaf, other_leaf)` in place of each leaf. The other tree
    /// must have leaves at the same paths, as a model's gradients do. Its host values are ignored.
    #[doc(alias = "tree_map")]
    #[track_caller]
    fn zip_leaves(
        &self,
        other: &impl Tree,
        mut f: impl FnMut(&str, &Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let (paths, others): (Vec<_>, Vec<_>) = other.leaves().into_iter().unzip();
        let own_paths = self.leaves().into_iter().map(|(path, _)| path);
        if let Some(path) = first_unmatched(own_paths, paths.into_iter()) {
            let error = Error::invalid(format!("the trees differ at {}", describe_path(&path)));
            return Err(error.locate(Location::caller(), |it| format!("zip_leaves: {it}")));
        }
        let mut others = others.into_iter();
        self.map_leaves(|path, leaf| f(path, leaf, others.next().expect("the paths are the same")))
    }
}

#[doc(hidden)]
pub fn join_path(prefix: &str, name: impl Display) -> String {
    if prefix.is_empty() { name.to_string() } else { format!("{prefix}.{name}") }
}

/// A tree without the values of its leaves.
pub(crate) struct Skeleton<T>(T);

impl<T: Tree> Skeleton<T> {
    pub fn of(tree: &T) -> Skeleton<T> {
        let mut tree = tree.clone();
        tree.visit_mut("", &mut |_, leaf| *leaf = hollow(leaf));
        Skeleton(tree)
    }

    /// The tree with the first of `leaves`.
    pub fn filled(&self, leaves: Vec<Tensor>) -> T {
        let (mut tree, mut leaves) = (self.0.clone(), leaves.into_iter());
        tree.visit_mut("", &mut |_, leaf| *leaf = leaves.next().expect("there are enough leaves"));
        tree
    }

    /// Where a tree differs in more than sizes and placements, in words.
    pub fn difference(&self, other: &T) -> Option<String> {
        if let Some(path) = self.0.difference(other, "") {
            return Some(format!("the structure or a host value at {}", describe_path(&path)));
        }
        self.0.leaves().into_iter().zip(other.leaves()).find_map(|((path, own), (_, other))| {
            let kind = |it: &Tensor| (it.dtype(), it.spec.ty.depth);
            let what = match (kind(own) == kind(other), own.mesh().is_kin(other.mesh())) {
                (true, true) => return None,
                (true, false) => "mesh",
                (false, _) => "dtype",
            };
            Some(format!("the {what} of {}: {own:?}, then {other:?}", describe_path(&path)))
        })
    }
}

/// The leaves, of which the tree keeps no handle.
pub(crate) fn into_leaves(mut tree: impl Tree) -> Vec<Tensor> {
    let mut leaves = Vec::new();
    tree.visit_mut("", &mut |_, leaf| leaves.push(std::mem::replace(leaf, hollow(leaf))));
    leaves
}

pub(crate) fn describe_path(path: &str) -> String {
    if path.is_empty() { "the value".to_owned() } else { format!("`{path}`") }
}

fn hollow(leaf: &Tensor) -> Tensor {
    Tensor::holding(leaf.spec.clone(), Data::Number(Scalar::Int(0)))
}

/// The first name that only one list has, or that stands elsewhere in the other.
fn first_unmatched(
    own: impl Iterator<Item = String>,
    other: impl Iterator<Item = String>,
) -> Option<String> {
    let (own, other) = (Vec::from_iter(own), Vec::from_iter(other));
    let same = own.iter().zip(&other).take_while(|(a, b)| a == b).count();
    let only_own = own.get(same).filter(|name| !other.contains(name));
    only_own.or(other.get(same)).or(own.get(same)).cloned()
}

macro_rules! host_value {
    ($($type:ty),*: $write:expr, $read:expr) => {$(
        impl Tree for $type {
            const IS_PLAIN: bool = true;

            fn visit<'a>(&'a self, _: &str, _: &mut dyn FnMut(&str, &'a Tensor)) {}

            fn visit_mut<'a>(&'a mut self, _: &str, _: &mut dyn FnMut(&str, &'a mut Tensor)) {}

            fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
                (self != other).then(|| prefix.to_owned())
            }

            fn to_stored(&self) -> Option<Stored> {
                $write(self).map(Stored::Text)
            }

            fn from_stored(stored: &Stored) -> Option<Self> {
                stored.text().and_then($read)
            }
        }
    )*};
}
host_value!(bool, i32, i64, isize, u32, u64, usize, f32, f64, String: as_text, |it| it.parse().ok());
// The tree has no owner for a borrowed string, so one that is loaded lives on.
host_value!(&str: as_text, |it| Some(&*it.to_owned().leak()));
host_value!(DType: as_text, |it| DType::ALL.iter().copied().find(|dtype| dtype.to_string() == it));
host_value!(Key: Key::write, Key::read);

fn as_text(value: &impl Display) -> Option<String> {
    Some(value.to_string())
}

impl Tree for () {
    fn visit<'a>(&'a self, _: &str, _: &mut dyn FnMut(&str, &'a Tensor)) {}

    fn visit_mut<'a>(&'a mut self, _: &str, _: &mut dyn FnMut(&str, &'a mut Tensor)) {}
}

impl Tree for Tensor {
    fn difference(&self, _: &Self, _: &str) -> Option<String> {
        None
    }

    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        visitor(prefix, self);
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        visitor(prefix, self);
    }
}

impl<T: Tree> Tree for Option<T> {
    const IS_PLAIN: bool = T::IS_PLAIN;

    fn to_stored(&self) -> Option<Stored> {
        Stored::of_all(self)
    }

    fn from_stored(stored: &Stored) -> Option<Self> {
        stored.to_all().filter(|all| all.len() < 2).map(|mut all| all.pop())
    }

    fn visit_host_values(
        &mut self,
        prefix: &str,
        visitor: &mut dyn FnMut(&str, &mut dyn HostValue),
    ) {
        match self {
            _ if Self::IS_PLAIN => visitor(prefix, self),
            Some(tree) => tree.visit_host_values(prefix, visitor),
            None => {}
        }
    }

    fn visit_kept_dtypes(&self, prefix: &str, visitor: &mut dyn FnMut(&str)) {
        self.iter().for_each(|tree| tree.visit_kept_dtypes(prefix, visitor));
    }

    fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
        match (self, other) {
            (Some(own), Some(other)) => own.difference(other, prefix),
            _ => (self.is_some() != other.is_some()).then(|| prefix.to_owned()),
        }
    }

    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        self.iter().for_each(|tree| tree.visit(prefix, visitor));
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        self.iter_mut().for_each(|tree| tree.visit_mut(prefix, visitor));
    }
}

/// A collection whose keys are its positions is plain if its items are.
macro_rules! list {
    (enumerate) => {
        const IS_PLAIN: bool = T::IS_PLAIN;

        fn to_stored(&self) -> Option<Stored> {
            Stored::of_all(self)
        }

        fn from_stored(stored: &Stored) -> Option<Self> {
            stored.to_all::<T>()?.try_into().ok()
        }
    };
}

macro_rules! collection {
    ([$($generics:tt)*] $type:ty $(, $adapter:ident)?) => {
        impl<$($generics)*> Tree for $type {
            $(list!($adapter);)?

            fn visit_host_values(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut dyn HostValue)) {
                if Self::IS_PLAIN {
                    return visitor(prefix, self);
                }
                for (key, tree) in self.iter_mut()$(.$adapter())? {
                    tree.visit_host_values(&join_path(prefix, key), visitor);
                }
            }

            fn visit_kept_dtypes(&self, prefix: &str, visitor: &mut dyn FnMut(&str)) {
                for (key, tree) in self.iter()$(.$adapter())? {
                    tree.visit_kept_dtypes(&join_path(prefix, key), visitor);
                }
            }

            fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
                let [own, other] = [self, other].map(|it| it.iter()$(.$adapter())?);
                let keys = [own.clone(), other.clone()].map(|it| it.map(|(key, _)| join_path(prefix, key)));
                let [own_keys, other_keys] = keys;
                first_unmatched(own_keys, other_keys).or_else(|| {
                    own.zip(other).find_map(|((key, own), (_, other))| own.difference(other, &join_path(prefix, key)))
                })
            }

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
            const IS_PLAIN: bool = $($type::IS_PLAIN)&&+;

            fn to_stored(&self) -> Option<Stored> {
                Some(Stored::List(vec![$(self.$index.to_stored()?),+]))
            }

            fn from_stored(stored: &Stored) -> Option<Self> {
                let items = stored.list().filter(|items| items.len() == [$($index),+].len())?;
                Some(($($type::from_stored(&items[$index])?,)+))
            }

            fn visit_host_values(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut dyn HostValue)) {
                $(self.$index.visit_host_values(&join_path(prefix, $index), visitor);)+
            }

            fn visit_kept_dtypes(&self, prefix: &str, visitor: &mut dyn FnMut(&str)) {
                $(self.$index.visit_kept_dtypes(&join_path(prefix, $index), visitor);)+
            }

            fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
                None$(.or_else(|| self.$index.difference(&other.$index, &join_path(prefix, $index))))+
            }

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
