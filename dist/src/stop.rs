//! Ending a job in good order when it is asked to stop.

use std::panic::Location;

use oarlock_core::{Result, World};
use oarlock_launcher::StopFlag;

use crate::host::failure;

/// Lets a program finish its step and save when the job is asked to stop.
///
/// SIGTERM, SIGINT or SIGUSR1 asks for that, whether it goes to `launch` or to any one rank. A
/// second such signal ends the job at once.
///
/// ```no_run
/// # use oarlock_dist::{Device, StopRequest, init};
/// let world = init(Device::Cpu)?;
/// let stop = StopRequest::watch(&world)?;
/// while !stop.requested()? {
///     // Take a step.
/// }
/// // Save.
/// # Ok::<(), oarlock_core::Error>(())
/// ```
pub struct StopRequest {
    world: World,
    flag: StopFlag,
}

impl StopRequest {
    /// Catches these signals for the rest of the process's life. Until then, they end it as usual.
    pub fn watch(world: &World) -> Result<StopRequest> {
        let flag = StopFlag::watch()
            .map_err(|cause| failure(format_args!("cannot watch for signals: {cause}")))?;
        Ok(StopRequest { world: world.clone(), flag })
    }

    /// Whether any rank has been asked to stop so far. Every rank must call it, and all get the
    /// same answer. It moves no tensor, and waits for no GPU.
    #[track_caller]
    pub fn requested(&self) -> Result<bool> {
        self.world.communicator().any(self.flag.is_raised(), Location::caller())
    }
}
