//! Which old checkpoints go.

use std::num::NonZeroUsize;

use oarlock_core::Result;

use super::directory::{self, Directory, Entry};
use super::manifest::Manifest;

const USUAL: NonZeroUsize = NonZeroUsize::new(2).unwrap();

/// How many of the newest checkpoints are kept.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    /// By this job. It holds for earlier jobs' checkpoints too.
    pub given: Option<NonZeroUsize>,
    /// From the checkpoint that this job resumed.
    pub inherited: Option<NonZeroUsize>,
    /// By the program, for checkpoints that do not say.
    pub assumed: Option<NonZeroUsize>,
    /// How many there were at the start.
    found: usize,
}

impl Retention {
    pub fn new(directory: &Directory, entries: &[Entry]) -> Retention {
        let found = entries.iter().filter(|entry| directory.has_written(entry)).count();
        Retention { given: None, inherited: None, assumed: None, found }
    }

    /// A count is not believed if more were found.
    pub fn assume(&mut self, count: Option<NonZeroUsize>) {
        self.assumed = Some(count.unwrap_or(USUAL)).filter(|count| self.found <= count.get());
    }

    /// What a new checkpoint says, unless that goes without saying.
    pub fn recorded(self) -> Option<NonZeroUsize> {
        self.given.or(self.inherited).or(self.assumed).or(self.is_crowded().then_some(USUAL))
    }

    pub fn count(self) -> NonZeroUsize {
        self.recorded().unwrap_or(USUAL)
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
            let count = count.or((!self.is_crowded()).then_some(USUAL));
            if manifest.step == entry.step && count.is_some_and(|count| newer >= count.get()) {
                directory.delete(entry, &manifest);
            }
        }
        Ok(())
    }

    /// Then an earlier job kept more than usual, and those that do not say how many must all stay.
    fn is_crowded(self) -> bool {
        self.found > USUAL.get()
    }
}
