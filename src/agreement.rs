//! Checks that all ranks have been given the same job. Each reads its own command line and its own
//! files, and ranks that differed would go on to numbers that no single run has.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::panic::Location;

use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::errors::invalid;
use crate::{Result, World};

const MOST_DIFFERENCES: usize = 4;
const MOST_RANKS: usize = 8;
const MOST_LETTERS: usize = 80;

/// Things that must be the same on all ranks, each with a name and a value that an error can show.
#[derive(Default)]
pub(crate) struct Terms(BTreeMap<String, String>);

impl Terms {
    pub fn and(mut self, name: impl Display, value: impl Display) -> Terms {
        self.0.insert(name.to_string(), value.to_string());
        self
    }

    /// For what may be absent.
    pub fn and_any(self, name: impl Display, value: Option<impl Display>) -> Terms {
        value.into_iter().fold(self, |terms, value| terms.and(&name, value))
    }

    pub fn and_all(self, all: impl IntoIterator<Item = (impl Display, impl Display)>) -> Terms {
        all.into_iter().fold(self, |terms, (name, value)| terms.and(name, value))
    }

    /// A term for each field of a document, however deep it lies below `path`.
    pub fn and_fields(self, document: &str, path: &str, value: &Value) -> Terms {
        let Value::Object(fields) = value else {
            return self.and(format_args!("`{path}` in {document}"), value);
        };
        fields.iter().fold(self, |terms, (name, value)| {
            terms.and_fields(document, &crate::join_path(path, name), value)
        })
    }

    /// Every rank must call it. If they differ, all get the same error.
    pub fn agree(self, world: &World) -> Result<()> {
        let checksum = crc32fast::hash(&encoded(&self.0)?);
        if gather(world, &checksum)?.iter().all(|&theirs| theirs == checksum) {
            return Ok(());
        }
        let all = gather(world, &self.0)?;
        let names = BTreeSet::from_iter(all.iter().flat_map(BTreeMap::keys));
        let mut differences =
            Vec::from_iter(names.iter().filter_map(|name| difference(name, &all)));
        if let more @ 1.. = differences.len().saturating_sub(MOST_DIFFERENCES) {
            differences.splice(MOST_DIFFERENCES.., [format!("{more} more")]);
        }
        Err(invalid(format!("ranks disagree on {}", differences.join("; and on "))))
    }
}

/// Every rank's value, in rank order.
#[track_caller]
pub(crate) fn gather<T: Serialize + DeserializeOwned>(world: &World, own: &T) -> Result<Vec<T>> {
    let all = world.gather_lists(&encoded(own)?, Location::caller())?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(invalid)).collect()
}

fn encoded(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(invalid)
}

/// Which ranks have which value, unless all have one.
fn difference(name: &str, all: &[BTreeMap<String, String>]) -> Option<String> {
    let values = all.iter().map(|terms| terms.get(name).map_or("none", String::as_str));
    let describe = |value: &str| {
        let ranks = Vec::from_iter(values.clone().positions(|theirs| theirs == value));
        let value = console::truncate_str(value, MOST_LETTERS, "...");
        let listed = ranks.iter().take(MOST_RANKS).join(", ");
        match ranks.len() {
            1 => format!("rank {listed} has {value}"),
            ..=MOST_RANKS => format!("ranks {listed} have {value}"),
            count => format!("ranks {listed} and {} more have {value}", count - MOST_RANKS),
        }
    };
    let mut sides = values.clone().unique().map(describe);
    let (first, others) = (sides.next()?, sides.take(MOST_DIFFERENCES).join(" and "));
    (!others.is_empty()).then(|| format!("{name}: {first}, but {others}"))
}
