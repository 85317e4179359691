//! NVIDIA GPUs: what is installed, and the streams and events behind a CUDA [`Device`].
//!
//! NVIDIA's libraries are loaded when they are first needed, so a program builds and starts
//! without them.
//!
//! [`Device`]: crate::Device

mod arrival;
mod backend;
mod compiler;
mod flash;
mod gpu;
mod launch;
mod memory;
mod nvidia;
mod staging;
mod survey;

pub use arrival::Arrival;
pub use gpu::Gpu;
pub use nvidia::driver::{GpuInfo, describe, device_count};
pub use nvidia::library::{Library, Loaded};
pub use nvidia::stream::{Event, Stream};
pub use survey::{Survey, survey};

use crate::lock;
