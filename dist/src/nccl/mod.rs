//! Ranks on GPUs. NCCL carries their tensors, and the hosts' communicator everything else.
//!
//! NCCL chooses the order of a float sum, and rounds 16-bit floats after each addition. So all
//! ranks get the same bits, but not those that CPU ranks or another machine would.

mod api;
mod group;
mod queue;
mod watchdog;

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use oarlock_core::spmd::Communicator;
use oarlock_core::{Error, ErrorKind, Result, World};
use oarlock_kernels::{Array, Device, cuda};
use oarlock_launcher::rank;

use crate::host;
use group::Group;
use queue::Queue;
use watchdog::Limits;

/// Opens this rank's GPU, and connects it to those of the other `hosts`.
pub(crate) fn join(hosts: host::Group, timeout: Duration) -> Result<World> {
    let device = Device::cuda(choose_gpu(&hosts)?)?;
    if hosts.size() > 1 {
        api::load()?;
    }
    let queue = (hosts.size() > 1).then(|| {
        let (has_exited, is_ahead) = (Box::new(hosts.exits()), hosts.watch_skipped(timeout)?);
        Queue::start(&device, Limits { rank: hosts.rank(), timeout, has_exited, is_ahead })
    });
    Ok(World::new(device.clone(), Arc::new(Group::world(hosts, device, queue.transpose()?)?)))
}

/// The number of GPUs on this host, if there are enough of them for this many ranks.
///
/// Otherwise the error names what is missing: the driver, a GPU, or NCCL for several ranks.
pub fn gpus_for(ranks: usize) -> Result<usize> {
    let gpus = cuda::device_count()?;
    if ranks > gpus && !rank::shares_gpus() {
        let have = if gpus == 1 { "1 GPU".into() } else { format!("{gpus} GPUs") };
        let message = format!(
            "{ranks} ranks on this host need a GPU each, but they see {have}: start fewer ranks, \
             or check CUDA_VISIBLE_DEVICES"
        );
        return Err(Error::new(ErrorKind::Device, message));
    }
    if ranks > 1 {
        api::load()?;
    }
    Ok(gpus)
}

/// The ranks that see the same first GPU take one each, in order. That is the local rank, unless
/// a scheduler has already given each rank GPUs of its own.
fn choose_gpu(hosts: &host::Group) -> Result<usize> {
    let first = cuda::describe(0)?.uuid;
    let mine = Array::from_slice(hosts.device(), &first, &[first.len()])?;
    let all = hosts.all_gather(&mine, &vec![first.len(); hosts.size()], Location::caller())?;
    let (all, _) = all.host_bytes()?.as_chunks();
    let neighbours = |among: &[[u8; 16]]| among.iter().filter(|&&uuid| uuid == first).count();
    Ok(neighbours(&all[..hosts.rank()]) % gpus_for(neighbours(all))?)
}
