//! Opening a checkpoint's files, and the errors that name them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use oarlock_core::{Error, ErrorKind};

/// Checks the file's type first, because opening a pipe would block for ever.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    match path.metadata() {
        Ok(found) if found.is_file() => File::open(path),
        Ok(_) => Err(io::Error::other("this is not a regular file")),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            Err(io::Error::other("the file is missing"))
        }
        Err(cause) => Err(cause),
    }
}

/// A file is missing, damaged or cannot be written. Another checkpoint may still load.
pub(super) fn fault(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Input, format!("{}: {cause}", path.display()))
}

/// The call does not fit the checkpoint, and trying another checkpoint would hide that.
pub(super) fn refusal(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("{}: {cause}", path.display()))
}

pub(super) fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}
