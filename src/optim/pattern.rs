//! Values that patterns of paths give to parameters.

use super::tensors::Tensors;
use crate::Result;
use crate::errors::invalid;

/// Patterns, each with a value. A path takes the value of the first pattern that it fits.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Patterns<T>(Vec<(String, T)>);

impl<T> Default for Patterns<T> {
    fn default() -> Self {
        Patterns(Vec::new())
    }
}

impl<T: Copy + PartialEq> Patterns<T> {
    pub fn add(&mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>, value: T) {
        self.0.extend(patterns.into_iter().map(|it| (it.as_ref().to_owned(), value)));
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, T)> {
        self.0.iter().map(|(pattern, value)| (pattern.as_str(), *value))
    }

    pub fn get(&self, path: &str) -> Option<T> {
        self.first_for(path).map(|(_, value)| value)
    }

    /// Fails if a pattern fits no parameter, or loses all of them to patterns that say otherwise.
    pub fn check(&self, parameters: &Tensors) -> Result<()> {
        for (pattern, wanted) in self.iter() {
            let paths = parameters.keys().filter(|path| fits(pattern, path));
            let mut winners = paths.filter_map(|path| self.first_for(path)).peekable();
            let Some(&(first, _)) = winners.peek() else {
                return Err(invalid(format!("no trainable parameter's path matches `{pattern}`")));
            };
            if !winners.any(|(_, given)| given == wanted) {
                return Err(invalid(format!(
                    "`{pattern}` has no effect, since `{first}` matches first; put it before that"
                )));
            }
        }
        Ok(())
    }

    fn first_for(&self, path: &str) -> Option<(&str, T)> {
        self.iter().find(|(pattern, _)| fits(pattern, path))
    }
}

/// Whether `path` is, or lies below, what `pattern` names. `*` is one name, and `**` any number.
fn fits(pattern: &str, path: &str) -> bool {
    fn starts(pattern: &[&str], path: &[&str]) -> bool {
        match (pattern, path) {
            ([], _) => true,
            (["**", rest @ ..], _) => (0..=path.len()).any(|from| starts(rest, &path[from..])),
            ([wanted, rest @ ..], [name, below @ ..]) => {
                (*wanted == "*" || wanted == name) && starts(rest, below)
            }
            (_, []) => false,
        }
    }
    starts(&Vec::from_iter(pattern.split('.')), &Vec::from_iter(path.split('.')))
}
