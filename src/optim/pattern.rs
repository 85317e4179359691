//! Values that patterns of paths give to parameters.

use oarlock_plan::starts;

use super::tensors::Tensors;
use crate::Result;
use crate::errors::{ensure, invalid};

/// Patterns, each with a value. A path takes the value of the first pattern that it fits.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Patterns<T>(Vec<Entry<T>>);

#[derive(Debug, Clone, PartialEq)]
struct Entry<T> {
    pattern: String,
    value: T,
    /// If the library wrote the pattern, the part of the model that the user named. Then only that
    /// must have trainable parameters, since the user may have frozen some of it.
    part: Option<String>,
}

impl<T> Default for Patterns<T> {
    fn default() -> Self {
        Patterns(Vec::new())
    }
}

impl<T: Copy + PartialEq> Patterns<T> {
    pub fn add(
        &mut self,
        part: Option<&str>,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        value: T,
    ) {
        for pattern in patterns {
            let part = part.map(|it| if it.is_empty() { "**" } else { it }.to_owned());
            self.0.push(Entry { pattern: pattern.as_ref().to_owned(), value, part });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, T)> {
        self.0.iter().map(|entry| (entry.pattern.as_str(), entry.value))
    }

    pub fn get(&self, path: &str) -> Option<T> {
        self.first_for(path).map(|(_, value)| value)
    }

    /// Fails if a pattern fits no parameter, or loses all of them to patterns that say otherwise.
    pub fn check(&self, parameters: &Tensors) -> Result<()> {
        for Entry { pattern, value, part } in &self.0 {
            let named = part.as_ref().unwrap_or(pattern);
            let paths = Vec::from_iter(parameters.keys().filter(|path| starts(named, path)));
            ensure!(!paths.is_empty(), "no trainable parameter's path matches `{named}`");
            if part.is_none()
                && !paths.iter().any(|path| self.get(path) == Some(*value))
                && let Some((first, _)) = self.first_for(paths[0])
            {
                return Err(invalid(format!(
                    "`{pattern}` has no effect, since `{first}` matches first; put it before that"
                )));
            }
        }
        Ok(())
    }

    fn first_for(&self, path: &str) -> Option<(&str, T)> {
        self.iter().find(|(pattern, _)| starts(pattern, path))
    }
}
