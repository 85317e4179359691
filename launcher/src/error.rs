//! The crate's errors, which are all `io::Error`s.

use std::{fmt, io};

/// Prefixes an error with what was being done.
pub(crate) fn context<E: Into<io::Error>>(doing: impl fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |cause| {
        let cause = cause.into();
        io::Error::new(cause.kind(), format!("{doing}: {cause}"))
    }
}

pub(crate) fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
