use std::fmt;
use std::panic::Location;

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A line of the user's code.
pub type Site = &'static Location<'static>;

/// What went wrong, and at which line of the caller's code.
///
/// `Debug` prints the same message as `Display`, so an error returned from `main` reads well.
#[derive(derive_more::Debug, Clone)]
#[debug("{}", self)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    site: Option<Site>,
    source: Option<&'static str>,
    /// It says what a graph cannot express, and not what would go wrong if the ops ran.
    of_capture: bool,
}

/// The broad cause of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes, dtypes, placements or options do not fit. Every rank gets the same error, and the
    /// job can go on.
    Invalid,
    /// A tensor held a value that an op cannot take, such as an index out of range. Every rank
    /// gets it at the next read by the host, and the job can go on.
    Value,
    /// A file or a download is missing, damaged or cannot be written.
    Input,
    /// A device is missing, failed or ran out of memory.
    Device,
    /// Ranks could not reach each other, or did not agree. The job cannot go on.
    Transport,
}

impl Error {
    /// An error with this message.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        let message = message.to_string();
        Error(Box::new(Details { kind, message, site: None, source: None, of_capture: false }))
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong, without the line.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The line of the caller's code that failed, if the error has one.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.site
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Invalid, message)
    }

    /// Marks an error that a capture reports at once, even from a block that may never run.
    pub(crate) fn of_capture(mut self) -> Error {
        self.0.of_capture = true;
        self
    }

    /// Whether a captured block may keep it until the block runs, which is when eager mode meets it.
    pub(crate) fn can_wait(&self) -> bool {
        matches!(self.kind(), ErrorKind::Invalid | ErrorKind::Value) && !self.0.of_capture
    }

    /// Rewrites the message and gives the error a line, unless it has one already.
    pub(crate) fn locate(self, site: Site, reword: impl FnOnce(&str) -> String) -> Error {
        self.locate_call((site, None), reword)
    }

    /// [`locate`](Error::locate), at a call that may come from an imported model.
    pub(crate) fn locate_call(
        mut self,
        (site, source): (Site, Option<&'static str>),
        reword: impl FnOnce(&str) -> String,
    ) -> Error {
        if self.0.site.is_none() {
            self.0.message = reword(&self.0.message);
            (self.0.site, self.0.source) = (Some(site), source);
        }
        self
    }
}

/// Where a call is written: in an imported model's own code, or else at a line of Rust.
pub(crate) fn origin(site: Site, source: Option<&str>) -> String {
    source.map_or_else(|| format!("{}:{}", site.file(), site.line()), str::to_owned)
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::new($crate::ErrorKind::Invalid, format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match self.0.site {
            Some(site) => write!(f, " (at {})", origin(site, self.0.source)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<oarlock_kernels::Error> for Error {
    fn from(error: oarlock_kernels::Error) -> Error {
        match error {
            oarlock_kernels::Error::Invalid(_) => Error::invalid(error),
            _ => Error::new(ErrorKind::Device, error),
        }
    }
}
