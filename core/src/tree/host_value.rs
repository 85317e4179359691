//! The numbers, strings and keys of a tree, in the form in which checkpoints store them.

use crate::Tree;

/// A number, boolean, string, dtype or key in a [`Tree`], or an option or list of those.
pub trait HostValue {
    /// `None` for a key that only a compiled function knows.
    #[doc(hidden)]
    fn stored(&self) -> Option<Stored>;

    /// Returns whether `stored` is of this value's type.
    #[doc(hidden)]
    fn restore_from(&mut self, stored: &Stored) -> bool;
}

impl<T: Tree> HostValue for T {
    fn stored(&self) -> Option<Stored> {
        self.to_stored()
    }

    fn restore_from(&mut self, stored: &Stored) -> bool {
        T::from_stored(stored).map(|value| *self = value).is_some()
    }
}

/// Numbers are text, which keeps large integers, infinities and the sign of zero in any format.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq)]
pub enum Stored {
    Text(String),
    List(Vec<Stored>),
}

impl Stored {
    pub(crate) fn of_all<'a, T: Tree + 'a>(all: impl IntoIterator<Item = &'a T>) -> Option<Stored> {
        all.into_iter().map(T::to_stored).collect::<Option<_>>().map(Stored::List)
    }

    pub(crate) fn to_all<T: Tree>(&self) -> Option<Vec<T>> {
        self.list()?.iter().map(T::from_stored).collect()
    }

    pub(crate) fn text(&self) -> Option<&str> {
        if let Stored::Text(text) = self { Some(text) } else { None }
    }

    pub(crate) fn list(&self) -> Option<&[Stored]> {
        if let Stored::List(items) = self { Some(items) } else { None }
    }
}
