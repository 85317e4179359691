/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a kernel could not run.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments do not fit the kernel.
    #[error("{0}")]
    Invalid(String),
    /// The device has no room for a buffer.
    #[error(
        "{device} is out of memory: {requested} bytes were requested, with {in_use} bytes in use \
         of {capacity}"
    )]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size of the buffer that did not fit.
        requested: usize,
        /// Bytes held by live buffers.
        in_use: usize,
        /// Bytes that the device has in all.
        capacity: usize,
    },
    /// The device, its driver or one of its libraries is missing or failed.
    #[error("{0}")]
    Device(String),
}

/// Returns [`Error::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
