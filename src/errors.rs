use std::fmt::Display;
use std::path::Path;

pub(crate) use oarlock_core::ensure;

use crate::{Error, ErrorKind};

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// An error that names the file at fault.
pub(crate) fn in_file(path: &Path, message: impl Display) -> Error {
    Error::new(ErrorKind::Input, format!("{}: {message}", path.display()))
}
