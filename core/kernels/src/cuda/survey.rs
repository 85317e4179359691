use super::nvidia::driver;
use super::{GpuInfo, Library, Loaded};
use crate::Result;

/// What this host has of CUDA. Each error says what to install.
#[derive(Debug)]
pub struct Survey {
    /// The GPUs that this process may use, by ordinal.
    pub gpus: Result<Vec<GpuInfo>>,
    /// Each library, and where it was found.
    pub libraries: Vec<(Library, Result<&'static Loaded>)>,
}

/// Loads every library and lists the GPUs, without taking memory on any.
pub fn survey() -> Survey {
    Survey {
        gpus: driver::device_count().and_then(|count| (0..count).map(driver::describe).collect()),
        libraries: Library::ALL.iter().map(|&library| (library, library.load())).collect(),
    }
}
