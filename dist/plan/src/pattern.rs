//! Patterns of paths, in which `*` stands for any one name or index, and `**` for any number.

use std::str::Split;

use oarlock_core::Result;

use crate::invalid;

/// A path takes the first entry that it fits. So an entry must fit some path, and must not lose all
/// its paths to earlier entries that say otherwise.
pub fn check_patterns<T: PartialEq>(
    entries: &[(String, T)],
    paths: &[String],
    fits: fn(&str, &str) -> bool,
) -> Result<()> {
    for (pattern, wanted) in entries {
        let mut winners = (paths.iter().filter(|path| fits(pattern, path)))
            .filter_map(|path| entries.iter().find(|entry| fits(&entry.0, path)))
            .peekable();
        let Some(&(first, _)) = winners.peek() else {
            return Err(invalid(format!("no parameter's path matches `{pattern}`")));
        };
        if !winners.any(|(_, given)| given == wanted) {
            return Err(invalid(format!(
                "`{pattern}` has no effect, since `{first}` matches first; put it before that"
            )));
        }
    }
    Ok(())
}

/// Whether a pattern is that of a whole path.
pub fn matches(pattern: &str, path: &str) -> bool {
    fits(pattern.split('.'), path.split('.'), true)
}

/// Whether a pattern is that of a path, or of a part of the model that has the path.
pub fn starts(pattern: &str, path: &str) -> bool {
    fits(pattern.split('.'), path.split('.'), false)
}

fn fits(pattern: Split<char>, mut names: Split<char>, is_whole: bool) -> bool {
    let mut rest = pattern.clone();
    match rest.next() {
        None => !is_whole || names.next().is_none(),
        Some("**") => {
            fits(rest, names.clone(), is_whole)
                || names.next().is_some() && fits(pattern, names, is_whole)
        }
        Some(wanted) => {
            names.next().is_some_and(|name| wanted == "*" || wanted == name)
                && fits(rest, names, is_whole)
        }
    }
}
