//! NVIDIA GPUs: what is installed, and the streams and events behind a CUDA [`Device`].
//!
//! NVIDIA's libraries are loaded when they are first needed, so a program builds and starts
//! without them.
//!
//! [`Device`]: crate::Device

mod backend;
mod compiler;
mod flash;
mod gpu;
mod launch;
pub(crate) mod memory;
mod nvidia;
mod staging;
mod transfers;

pub use gpu::Gpu;
pub use nvidia::driver::{GpuInfo, describe, device_count};
pub use nvidia::library::{Library, Loaded, Status};
pub use nvidia::stream::{Event, Stream};
pub use transfers::Transfer;

use crate::lock;
