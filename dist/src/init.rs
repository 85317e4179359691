//! Finding out how this process was started, and joining the other ranks.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, io};

use oarlock_core::{Error, ErrorKind, Result, World};
use oarlock_launcher::rank::{self, Membership, Transport};

use crate::host::shm::Segment;
use crate::host::{self, Link, failure};
use crate::nccl;

/// The kind of processor that a rank computes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The host's cores.
    Cpu,
    /// One NVIDIA GPU for each rank. Several ranks need NCCL.
    Cuda,
}

/// Joins the job that started this process, under `launch`, `mpirun` or `srun`. Each rank calls it
/// once. A process started on its own is a job of one rank.
///
/// `mpirun` and `srun` need the cargo feature `mpi`. Without it, a process that is one of several
/// tasks gets an error rather than running as a job of its own.
pub fn init(device: Device) -> Result<World> {
    let timeout = rank::timeout().map_err(invalid)?;
    if device == Device::Cpu && rank::needs_gpu() {
        let message = "launch was given --backend nccl, but this program runs on the CPU";
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let cpu = oarlock_kernels::Device::cpu(rank::threads_or(rank::cores()).map_err(invalid)?)?;
    world_over(join(device)?, cpu, device, timeout)
}

/// Joins ranks on one host that another launcher has started, such as `torchrun`. They all name
/// one `memory` file, which starts empty, and the process of each rank.
#[doc(hidden)]
pub fn init_on_host(device: Device, memory: &Path, rank: usize, pids: &[i32]) -> Result<World> {
    let share = (rank::cores() / pids.len()).max(1);
    let cpu = oarlock_kernels::Device::cpu(rank::threads_or(share).map_err(invalid)?)?;
    let segment = Segment::open(memory, pids.len())?;
    for (peer, &pid) in pids.iter().enumerate().filter(|it| it.0 != rank) {
        let segment = segment.clone();
        rank::on_exit_of(pid, move || segment.mark_gone(peer)).map_err(failure)?;
    }
    world_over(segment.link(rank), cpu, device, rank::timeout().map_err(invalid)?)
}

fn invalid(cause: io::Error) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}

fn world_over(
    link: Box<dyn Link>,
    cpu: oarlock_kernels::Device,
    device: Device,
    timeout: Duration,
) -> Result<World> {
    let hosts = host::Group::world(link, cpu.clone(), timeout);
    if hosts.members().len() > 1 || rank::launched_as().map_err(invalid)?.is_some() {
        hosts.start_heartbeat(timeout)?;
    }
    match device {
        Device::Cpu => Ok(World::new(cpu, Arc::new(hosts))),
        Device::Cuda => nccl::join(hosts, timeout),
    }
}

/// The variables in which Open MPI, MPICH's family and `srun` give the number of tasks.
/// `SLURM_NTASKS` is not one: a batch script sees it too, and is a single process.
const TASK_COUNTS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

fn join(device: Device) -> Result<Box<dyn Link>> {
    if let Some(membership) = Membership::join().map_err(failure)? {
        oarlock_launcher::trace::record(membership.rank).map_err(failure)?;
        return join_launcher(membership, device);
    }
    let count = |name| env::var(name).ok()?.parse::<usize>().ok();
    match TASK_COUNTS.into_iter().find_map(|name| Some((name, count(name)?))) {
        Some((name, tasks @ 2..)) => {
            join_mpi(&format!("this process is one of several tasks ({name}={tasks})"), tasks)
        }
        _ => match count("WORLD_SIZE") {
            Some(ranks @ 2..) if env::var_os("RANK").is_some() => Err(failure(format_args!(
                "RANK and WORLD_SIZE={ranks} are set, but not by launch: start the ranks with \
                 `launch --nproc {ranks}`, or unset both to run alone"
            ))),
            _ => Ok(Segment::private(1)?.link(0)),
        },
    }
}

fn join_launcher(mut membership: Membership, device: Device) -> Result<Box<dyn Link>> {
    let (rank, size) = (membership.rank, membership.size);
    match membership.transport.clone() {
        Transport::Shm(path) => {
            let segment = Segment::open(&path, size)?;
            let link = segment.link(rank);
            membership.watch(move |peer| segment.mark_gone(peer)).map_err(failure)?;
            Ok(link)
        }
        Transport::Tcp(_) if device == Device::Cpu => {
            Err(Error::new(ErrorKind::Invalid, rank::CPU_NODES_NEED_MPI))
        }
        Transport::Tcp(address) => {
            let sockets = membership.connect_to_peers(address).map_err(failure)?;
            let exited: Arc<[AtomicBool]> = (0..size).map(|_| false.into()).collect();
            let link = host::tcp::link(rank, sockets, exited.clone());
            membership
                .watch(move |peer| exited[peer].store(true, Ordering::SeqCst))
                .map_err(failure)?;
            link
        }
        Transport::Mpi => {
            // MPI's start waits for every rank and cannot be called off, so a peer that exits
            // without joining leaves no choice but to exit too.
            let joined = Arc::new(AtomicBool::new(false));
            let has_joined = joined.clone();
            let exited = move |peer| {
                if cfg!(feature = "mpi") && !has_joined.load(Ordering::SeqCst) {
                    eprintln!("error: rank {peer} has exited without joining the job");
                    std::process::exit(1);
                }
            };
            membership.watch(exited).map_err(failure)?;
            let link = join_mpi("launch was given --backend mpi or several hosts", size);
            joined.store(true, Ordering::SeqCst);
            link
        }
    }
}

/// `reason` is why MPI is needed.
#[cfg(feature = "mpi")]
fn join_mpi(reason: &str, tasks: usize) -> Result<Box<dyn Link>> {
    let order = rank::sum_order().map_err(|cause| Error::new(ErrorKind::Invalid, cause))?;
    let link = host::mpi::link(rank::timeout().map_err(failure)?, order)?;
    let joined = link.properties().size();
    if joined != tasks {
        return Err(failure(format_args!(
            "{reason}, but MPI joined {joined} of {tasks}: use the mpirun of the MPI that this program \
             was built with, or `srun --mpi=pmix`"
        )));
    }
    Ok(link)
}

#[cfg(not(feature = "mpi"))]
fn join_mpi(reason: &str, _tasks: usize) -> Result<Box<dyn Link>> {
    Err(failure(format_args!(
        "{reason}, but this program was built without MPI: build it with `--features mpi` (the \
         `mpi` feature of oarlock), which needs Open MPI and libclang"
    )))
}
