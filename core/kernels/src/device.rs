use std::fmt;
use std::sync::Arc;

use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::{MemoryPlan, Result};

/// One rank's processor and memory. Clones share both.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Backend>);

/// A value that a kernel could not use: an index out of range, or an integer divisor of zero.
///
/// Kernels run asynchronously on some devices, so they record it and carry on with a zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault {
    /// The number that the caller gave the kernel, to tell its calls apart.
    pub tag: u32,
    /// The offending value.
    pub value: i64,
}

/// What a device's buffers take up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryUse {
    /// Bytes in live buffers.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_bytes: usize,
    /// The largest single buffer so far.
    pub largest_buffer_bytes: usize,
}

impl MemoryUse {
    pub(crate) fn add(&mut self, bytes: usize) {
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        self.largest_buffer_bytes = self.largest_buffer_bytes.max(bytes);
    }
}

impl Device {
    /// The host's processor, with its own allocator and this many compute threads.
    pub fn cpu(threads: usize) -> Result<Device> {
        Cpu::open(threads).map(Device)
    }

    /// The NVIDIA GPU with this number, with its own allocator and stream.
    ///
    /// If the driver, the GPU or a library is missing, the error says which, and what to install.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        Ok(Device(Arc::new(Gpu::open(ordinal)?)))
    }

    /// Whether the host can address this device's memory.
    pub fn is_host(&self) -> bool {
        self.0.is_host()
    }

    /// How many of the host's threads share a kernel.
    pub fn threads(&self) -> usize {
        self.0.threads()
    }

    /// Waits for every kernel that has been started.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Waits for every kernel, then returns and clears the first fault since the last call.
    pub fn take_fault(&self) -> Result<Option<Fault>> {
        self.0.take_fault()
    }

    /// What is left of its memory, for this device's buffers.
    pub fn free_bytes(&self) -> Result<usize> {
        self.0.free_bytes()
    }

    /// What this device's buffers take up.
    pub fn memory_use(&self) -> MemoryUse {
        self.0.memory_use()
    }

    /// Runs a function that asks for much the same buffers each time it is given this `plan`.
    ///
    /// A GPU then places them ahead of time, with almost no gaps. Results never depend on the plan.
    pub fn with_memory_plan<T, E: From<crate::Error>>(
        &self,
        plan: &MemoryPlan,
        function: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let _run = Gpu::of(self).map(|gpu| gpu.begin_run(plan)).transpose()?;
        function()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
