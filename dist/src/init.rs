//! Finding out how this process was started, and joining the other ranks.

use std::io::IsTerminal;
use std::time::Duration;

use oarlock_core::{Result, World};

use crate::host::{self, shm::Segment};

/// The kind of processor that a rank computes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The host's cores.
    Cpu,
}

/// Joins the job that started this process. A process started on its own is a job of one rank.
pub fn init(device: Device) -> Result<World> {
    let cpu = oarlock_kernels::Device::cpu(host::cores())?;
    let communicator = host::communicator(Segment::private(1)?.link(0), &cpu, Duration::MAX);
    match device {
        Device::Cpu => Ok(World::new(cpu, communicator)),
    }
}

/// Whether this rank's standard error ends up on a terminal, directly or through `launch`.
pub fn on_terminal() -> bool {
    std::io::stderr().is_terminal()
}
