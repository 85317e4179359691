//! Errors in values, such as a bad index on one rank.
//!
//! A kernel only flags them, so that no rank leaves the program alone and no device has to wait.
//! The ranks compare flags at the next read by the host.

use oarlock_kernels::{Array, lock};

use crate::spmd::Communicator;
use crate::spmd::world::Call;
use crate::{Error, ErrorKind, Result, World};

/// A call, made since the last read, whose kernel may flag a value.
#[derive(PartialEq)]
pub(crate) struct Suspect {
    call: Option<Call>,
    hazard: Hazard,
}

/// What can be wrong with a value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hazard {
    Index {
        size: usize,
    },
    Label {
        classes: usize,
    },
    ZeroDivisor,
    /// Any of these, in the ops of a local function.
    Local,
}

impl World {
    /// The tag that the current call's kernel gives its faults. Ranks with an empty shard call
    /// this too, so tags mean the same everywhere.
    pub(crate) fn fault_tag(&self, hazard: Hazard) -> u32 {
        let suspect = Suspect { call: self.current_call(), hazard };
        let mut suspects = lock(&self.state().suspects);
        let known = suspects.iter().position(|known| *known == suspect);
        known.unwrap_or_else(|| {
            suspects.push(suspect);
            suspects.len() - 1
        }) as u32
    }

    /// Fails on every rank if a kernel flagged a value on any.
    pub(crate) fn agree_on_faults(&self) -> Result<()> {
        let suspects = std::mem::take(&mut *lock(&self.state().suspects));
        if suspects.is_empty() {
            return Ok(());
        }
        let own = self.device().take_fault()?.map_or([-1, 0], |it| [it.tag.into(), it.value]);
        let all = self.share(&own)?;
        // The meta device has no values, so none is wrong.
        let all = if self.device().is_meta() { Vec::new() } else { all };
        let flagged = all.chunks(2).filter(|fault| fault[0] >= 0).min_by_key(|fault| fault[0]);
        let Some(&[tag, value]) = flagged else { return Ok(()) };
        let suspect = suspects.get(tag as usize).ok_or_else(|| {
            Error::new(ErrorKind::Transport, "the ranks have not run the same ops")
        })?;
        let message = match suspect.hazard {
            Hazard::Index { size } => format!("index {value} is out of range for size {size}"),
            Hazard::Label { classes } => {
                format!("label {value} is out of range for {classes} classes")
            }
            Hazard::ZeroDivisor => "integer division by zero".to_owned(),
            Hazard::Local => format!("its function met {value} as a bad index, label or divisor"),
        };
        let error = Error::new(ErrorKind::Value, message);
        Err(match suspect.call {
            Some(call) => {
                error.locate_call((call.site, call.source), |it| format!("{}: {it}", call.op))
            }
            None => error,
        })
    }

    /// Every rank's `words`, in rank order. This is a check, so it does not count as traffic.
    pub(crate) fn share(&self, words: &[i64]) -> Result<Vec<i64>> {
        self.share_among(&**self.communicator(), words, &vec![words.len(); self.size()])
    }

    /// As [`share`](World::share), in a group whose ranks have these numbers of words.
    pub(crate) fn share_among(
        &self,
        group: &dyn Communicator,
        words: &[i64],
        counts: &[usize],
    ) -> Result<Vec<i64>> {
        if group.size() == 1 {
            return Ok(words.to_vec());
        }
        self.finish_background();
        let own = Array::from_slice(self.device(), words, &[words.len()])?;
        Ok(group.all_gather(&own, counts, self.site())?.to_vec()?)
    }
}
