//! Which old checkpoints go.

use std::num::NonZeroUsize;

use oarlock_core::Result;

use super::directory::{self, Directory};
use super::manifest::Manifest;

const USUAL: NonZeroUsize = NonZeroUsize::new(2).unwrap();

/// How many of the newest checkpoints are kept.
#[derive(Default, Clone, Copy)]
pub(super) struct Retention {
    /// By this job. It holds for earlier jobs' checkpoints too.
    pub given: Option<NonZeroUsize>,
    /// From the checkpoint that this job resumed.
    pub inherited: Option<NonZeroUsize>,
    /// For checkpoints that do not say. Without it, those stay.
    pub assumed: Option<NonZeroUsize>,
}

impl Retention {
    pub fn count(self) -> NonZeroUsize {
        self.given.or(self.inherited).unwrap_or(USUAL)
    }

    /// What was not written here under its name neither counts nor goes.
    pub fn prune(self, directory: &Directory, newest: u64) -> Result<()> {
        let entries = directory::list(directory.path())?;
        let own = entries.iter().filter(|it| it.step <= newest && directory.has_written(it));
        for (newer, entry) in own.enumerate().skip(self.count().get()) {
            let Ok(manifest) = Manifest::read(&directory.path().join(&entry.name)) else {
                continue;
            };
            let count = self.given.or(manifest.keep).or(self.assumed);
            if manifest.step == entry.step && count.is_some_and(|count| newer >= count.get()) {
                directory.delete(entry, &manifest);
            }
        }
        Ok(())
    }
}
