use std::sync::Arc;

use oarlock_kernels::Device;

use crate::spmd::Communicator;

/// This rank's handle on the job: its device, and its link to all the other ranks.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    device: Device,
    communicator: Arc<dyn Communicator>,
}

impl World {
    /// Wraps a back end. Programs call `init` instead.
    #[doc(hidden)]
    pub fn new(device: Device, communicator: Arc<dyn Communicator>) -> World {
        World(Arc::new(Shared { device, communicator }))
    }

    /// This rank's index, from 0.
    pub fn rank(&self) -> usize {
        self.0.communicator.rank()
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.0.communicator.size()
    }

    /// What carries tensors between ranks: `shm`, `mpi` or `nccl`.
    pub fn backend(&self) -> &'static str {
        self.0.communicator.backend()
    }

    #[doc(hidden)]
    pub fn communicator(&self) -> &Arc<dyn Communicator> {
        &self.0.communicator
    }

    #[doc(hidden)]
    pub fn device(&self) -> &Device {
        &self.0.device
    }
}
