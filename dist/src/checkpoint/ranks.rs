//! What the ranks tell each other about a checkpoint. No tensor's elements pass through here.

use std::panic::Location;

use oarlock_core::spmd::Site;
use oarlock_core::{Element, Error, ErrorKind, Result, World};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::failure;

/// All ranks, within one call by the user.
#[derive(Clone, Copy)]
pub(super) struct Ranks<'a> {
    pub world: &'a World,
    site: Site,
}

/// Most serious first. Only an `Input` error lets an older checkpoint be tried.
const KINDS: [ErrorKind; 5] = {
    use ErrorKind::*;
    [Transport, Device, Invalid, Value, Input]
};

impl Ranks<'_> {
    #[track_caller]
    pub fn of(world: &World) -> Ranks<'_> {
        Ranks { world, site: Location::caller() }
    }

    /// This rank's outcome if all succeeded, and else the same error on all.
    pub fn agree<T>(self, outcome: Result<T>) -> Result<T> {
        let encode = |error: &Error| {
            let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
            [&[kind as u8], error.message().as_bytes()].concat()
        };
        let all = self.gather(&outcome.as_ref().err().map(encode).unwrap_or_default())?;
        match all.iter().filter_map(|bytes| bytes.split_first()).min_by_key(|(kind, _)| **kind) {
            Some((&kind, message)) => {
                Err(Error::new(KINDS[usize::from(kind)], String::from_utf8_lossy(message)))
            }
            None => outcome,
        }
    }

    /// Runs `body` on rank 0, and gives every rank its outcome.
    pub fn on_rank_0<T: Serialize + DeserializeOwned>(
        self,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = match self.world.rank() {
            0 => body().and_then(|answer| serde_json::to_vec(&answer).map_err(failure)),
            _ => Ok(Vec::new()),
        };
        serde_json::from_slice(&self.gather(&self.agree(own)?)?[0]).map_err(failure)
    }

    /// Every rank's list, in rank order. Their lengths may differ.
    pub fn gather<T: Element>(self, own: &[T]) -> Result<Vec<Vec<T>>> {
        self.world.gather_lists(own, self.site)
    }
}
