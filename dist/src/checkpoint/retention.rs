//! Which old checkpoints are deleted.

use std::num::NonZeroUsize;

use oarlock_core::Result;

use super::directory::{self, Directory, Entry};
use super::manifest::Manifest;

const DEFAULT: NonZeroUsize = NonZeroUsize::new(2).unwrap();

/// How many of the newest checkpoints are kept.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    /// Set by this job. It applies to earlier jobs' checkpoints too.
    pub given: Option<NonZeroUsize>,
    /// From the checkpoint that this job resumed.
    pub inherited: Option<NonZeroUsize>,
    /// Supplied by the program, for checkpoints that record no count.
    pub assumed: Option<NonZeroUsize>,
    /// How many there were at the start.
    found: usize,
}

impl Retention {
    pub fn new(directory: &Directory, entries: &[Entry]) -> Retention {
        let found = entries.iter().filter(|entry| directory.has_written(entry)).count();
        Retention { given: None, inherited: None, assumed: None, found }
    }

    /// The count is ignored if the directory has more checkpoints than that.
    pub fn assume(&mut self, count: Option<NonZeroUsize>) {
        self.assumed = Some(count.unwrap_or(DEFAULT)).filter(|count| self.found <= count.get());
    }

    /// The count that a new checkpoint records, or `None` if a reader would assume the default.
    pub fn recorded(self) -> Option<NonZeroUsize> {
        self.given.or(self.inherited).or(self.assumed).or(self.is_crowded().then_some(DEFAULT))
    }

    pub fn count(self) -> NonZeroUsize {
        self.recorded().unwrap_or(DEFAULT)
    }

    /// Folders that no save wrote under that name are neither counted nor deleted.
    pub fn prune(self, directory: &Directory, newest: u64) -> Result<()> {
        let entries = directory::list(directory.path())?;
        let own = entries.iter().filter(|it| it.step <= newest && directory.has_written(it));
        for (newer, entry) in own.enumerate().skip(self.count().get()) {
            let Ok(manifest) = Manifest::read(&directory.path().join(&entry.name)) else {
                continue;
            };
            let count = self.given.or(manifest.keep).or(self.assumed);
            let count = count.or((!self.is_crowded()).then_some(DEFAULT));
            if manifest.step == entry.step && count.is_some_and(|count| newer >= count.get()) {
                directory.delete(entry, &manifest);
            }
        }
        Ok(())
    }

    /// Whether an earlier job kept more than the default. Checkpoints with no count then all stay.
    fn is_crowded(self) -> bool {
        self.found > DEFAULT.get()
    }
}
