//! A file of records whose failure must not cost the run.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

use crate::Result;
use crate::errors::in_file;
use crate::progress::warn;

pub(super) struct Log<W> {
    path: PathBuf,
    what: &'static str,
    open: fn(&Path) -> io::Result<W>,
    writer: Option<W>,
    is_failing: bool,
}

impl<W> Log<W> {
    /// A path that is wrong is an error, while no work is done yet. A full disk may get room.
    pub fn open(
        path: &Path,
        what: &'static str,
        open: fn(&Path) -> io::Result<W>,
    ) -> Result<Log<W>> {
        let writer = match open(path) {
            Ok(writer) => Some(writer),
            Err(it) if matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                None
            }
            Err(error) => return Err(in_file(path, format!("cannot write the {what}: {error}"))),
        };
        Ok(Log { path: path.into(), what, open, writer, is_failing: false })
    }

    /// Tries every record, and warns of the first of those in a row that fail.
    pub fn write(&mut self, bar: &ProgressBar, write: impl FnOnce(&mut W) -> io::Result<()>) {
        let writer = self.writer.take().map_or_else(|| (self.open)(&self.path), Ok);
        let error = writer.and_then(|writer| write(self.writer.insert(writer))).err();
        let was_failing = std::mem::replace(&mut self.is_failing, error.is_some());
        if let Some(error) = error.filter(|_| !was_failing) {
            let trouble =
                format!("{}: cannot write the {}: {error}", self.path.display(), self.what);
            bar.suspend(|| warn(format_args!("{trouble}; the run goes on without them for now")));
        }
    }
}
