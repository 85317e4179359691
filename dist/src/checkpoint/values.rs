//! The host values of a tree: its numbers, strings and keys.

use std::collections::BTreeMap;

use oarlock_core::{Error, ErrorKind, Result, Stored, Tree, World};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ranks::Ranks;
use crate::host::failure;

/// The values by path: one map if all ranks had the same, or else one for each rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Values(Vec<BTreeMap<String, Value>>);

impl Values {
    /// `None` if the tree has none.
    pub fn of(ranks: Ranks, tree: &impl Tree) -> Result<Option<Values>> {
        let (mut own, mut fault) = (BTreeMap::new(), None);
        tree.clone().visit_host_values("", &mut |path, value| match value.stored() {
            Some(stored) if !own.contains_key(path) => {
                drop(own.insert(path.to_owned(), json(stored)))
            }
            Some(_) => fault = Some(format!("the path `{path}` is taken: rename that value")),
            None => fault = Some(format!("`{path}` has a key that only a compiled function knows")),
        });
        let own = match fault {
            Some(fault) => Err(Error::new(ErrorKind::Invalid, format!("save: {fault}"))),
            None => serde_json::to_vec(&own).map_err(failure),
        };
        let mut all = ranks.gather(&ranks.agree(own)?)?;
        if all.iter().all(|values| *values == all[0]) {
            all.truncate(1);
        }
        let all = all.iter().map(|values| serde_json::from_slice(values).map_err(failure));
        let all = Values(all.collect::<Result<_>>()?);
        Ok(all.0.iter().any(|values| !values.is_empty()).then_some(all))
    }

    /// Gives `tree` the values below `prefix`, or says how they do not fit it. Unless `needs_all`,
    /// a tree of tensors alone may leave them.
    pub fn restore(
        &self,
        world: &World,
        prefix: &str,
        tree: &mut impl Tree,
        needs_all: bool,
    ) -> Result<(), String> {
        let is_same_job = self.0.len() == world.size();
        let Some(own) = self.0.get(if is_same_job { world.rank() } else { 0 }) else {
            return Ok(());
        };
        let mut left = BTreeMap::from_iter(own.iter().filter(|it| is_below(prefix, it.0)));
        let (count, mut fault) = (left.len(), None);
        tree.visit_host_values(prefix, &mut |path, value| {
            let path = path.to_owned();
            let saved = left.remove(&path);
            let found = match saved {
                None => Some(format!("it has no `{path}`")),
                Some(_) if !is_same_job && self.0.iter().any(|it| it.get(&path) != saved) => Some(
                    format!("its `{path}` differs among the {} ranks that saved it", self.0.len()),
                ),
                Some(saved) if stored(saved).is_some_and(|it| value.restore_from(&it)) => None,
                Some(saved) => Some(format!("its `{path}` is {saved}, which is of another type")),
            };
            fault = fault.take().or(found);
        });
        let extra = left.keys().next().filter(|_| needs_all || left.len() < count);
        fault.or(extra.map(|path| format!("it also has `{path}`"))).map_or(Ok(()), Err)
    }
}

/// Whether a path in a tree is `prefix`, or lies below it.
pub(super) fn is_below(prefix: &str, path: &str) -> bool {
    let rest = path.strip_prefix(prefix);
    prefix.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn json(stored: Stored) -> Value {
    match stored {
        Stored::Text(text) => text.into(),
        Stored::List(items) => items.into_iter().map(json).collect(),
    }
}

fn stored(json: &Value) -> Option<Stored> {
    match json {
        Value::String(text) => Some(Stored::Text(text.clone())),
        other => other.as_array()?.iter().map(stored).collect::<Option<_>>().map(Stored::List),
    }
}
