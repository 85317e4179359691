//! A rank's side of the launcher: what it is told, and how it joins.

use std::io::{self, IsTerminal};
use std::net::{IpAddr, TcpStream};
use std::time::Duration;
use std::{env, thread};

use clap::ValueEnum;

pub use crate::control::Transport;
use crate::control::{self, Order, Role};
use crate::error::invalid;
pub use crate::timer::{ProgressTimer, heartbeat_interval};
use crate::{peers, rendezvous};

/// How long ranks wait for one that makes no progress, unless told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Extra time, beyond the time-out, for a job on several hosts to start.
pub const STARTING_TIME: Duration = Duration::from_secs(20);

/// Why a program on the CPU cannot run with [`Transport::Tcp`].
pub const CPU_NODES_NEED_MPI: &str =
    "CPU ranks on several hosts need MPI: on hosts that have GPUs, give launch --backend mpi";

pub(crate) const THREADS: &str = "OARLOCK_THREADS";
pub(crate) const TIMEOUT: &str = "OARLOCK_TIMEOUT";
pub(crate) const SUM_ORDER: &str = "OARLOCK_SUM_ORDER";
pub(crate) const TERMINAL: &str = "OARLOCK_TERMINAL";
pub(crate) const NEEDS_GPU: &str = "OARLOCK_NEEDS_GPU";
const SHARE_GPU: &str = "OARLOCK_SHARE_GPU";

/// This process's place in a job that `launch` started.
pub struct Membership {
    /// This rank's index, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How the ranks exchange tensors.
    pub transport: Transport,
    connection: TcpStream,
}

/// The order in which CPU ranks on several hosts add their terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum SumOrder {
    /// Each host's ranks in order, then the hosts in order; data crosses a link once for each host
    #[default]
    Host,
    /// All ranks in order, which gives the bits of one host; data crosses a link once for each rank
    Rank,
    /// Each host's ranks in order, then the hosts by MPI's own collectives, in any order
    Mpi,
}

impl Membership {
    /// Joins the job, if `launch` started this process. Each rank can join once.
    pub fn join() -> io::Result<Option<Membership>> {
        let Some(rank) = launched_as()? else { return Ok(None) };
        match rendezvous::connect(Role::Rank, rank)? {
            (connection, Order::Welcome { size, transport }) if rank < size => {
                Ok(Some(Membership { rank, size, transport, connection }))
            }
            _ => Err(invalid("the launcher's reply is not a welcome")),
        }
    }

    /// Connects to every other rank, once all have called this. This rank's own entry is empty.
    pub fn connect_to_peers(&mut self, host: IpAddr) -> io::Result<Vec<Option<TcpStream>>> {
        peers::connect(&mut self.connection, self.rank, host, timeout()?.max(STARTING_TIME))
    }

    /// Calls `exited`, on a thread of its own, with each peer that exits with success. A peer that
    /// fails ends the whole job instead. If the launcher vanishes, this process is killed.
    pub fn watch(mut self, exited: impl Fn(usize) + Send + 'static) -> io::Result<()> {
        let listen = move || {
            while let Ok(order) = control::read(&mut self.connection) {
                match order {
                    Order::Exited(peer) if peer < self.size => exited(peer),
                    _ => {}
                }
            }
            // The watchdog does this too, unless it was killed along with the launcher.
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        };
        thread::Builder::new().name("oarlock-control".into()).spawn(listen).map(drop)
    }
}

/// The compute threads that this rank was given, or else so many.
pub fn threads_or(usual: usize) -> io::Result<usize> {
    Ok(setting(THREADS, parse_count)?.unwrap_or(usual))
}

/// Calls `exited`, on a thread of its own, soon after a process of this host has gone.
pub fn on_exit_of(pid: i32, exited: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let pid = rustix::process::Pid::from_raw(pid).ok_or_else(|| invalid("0 is no process"))?;
    let watch = move || {
        while rustix::process::test_kill_process(pid).is_ok() {
            thread::sleep(Duration::from_millis(200));
        }
        exited()
    };
    thread::Builder::new().name("oarlock-peer".into()).spawn(watch).map(drop)
}

/// How long this rank may wait for another.
pub fn timeout() -> io::Result<Duration> {
    Ok(setting(TIMEOUT, parse_seconds)?.unwrap_or(DEFAULT_TIMEOUT))
}

/// Whether standard output and error both go to a terminal. Under `launch`, only rank 0's can.
pub fn on_terminal() -> bool {
    has_terminal() || is_on(TERMINAL)
}

pub(crate) fn has_terminal() -> bool {
    io::stdout().is_terminal() && io::stderr().is_terminal()
}

/// The order in which this rank was told to add.
pub fn sum_order() -> io::Result<SumOrder> {
    let parse = |text: &str| SumOrder::from_str(text, false).or(Err("expected host, rank or mpi"));
    Ok(setting(SUM_ORDER, parse)?.unwrap_or_default())
}

/// Whether `launch` was given `--backend nccl`.
pub fn needs_gpu() -> bool {
    is_on(NEEDS_GPU)
}

/// Whether ranks may share a GPU. That is slow, and only for checks on a host with too few.
pub fn shares_gpus() -> bool {
    is_on(SHARE_GPU)
}

/// The cores that this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// This process's rank, if `launch` started it.
pub fn launched_as() -> io::Result<Option<usize>> {
    if env::var_os(control::ADDRESS).is_none() {
        return Ok(None);
    }
    let rank = setting("RANK", |text| text.parse().map_err(|_| "expected a number"))?;
    rank.map(Some).ok_or_else(|| invalid("RANK is not set"))
}

type Parsed<T> = Result<T, &'static str>;

pub(crate) fn parse_count(text: &str) -> Parsed<usize> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number above 0")
}

pub(crate) fn parse_seconds(text: &str) -> Parsed<Duration> {
    (text.parse().ok())
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a number of seconds above 0")
}

fn is_on(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| value == "1")
}

fn setting<T>(name: &str, parse: fn(&str) -> Parsed<T>) -> io::Result<Option<T>> {
    let Some(value) = env::var_os(name) else { return Ok(None) };
    let value = value.to_string_lossy();
    parse(&value).map(Some).map_err(|cause| invalid(format!("{name}={value}: {cause}")))
}
