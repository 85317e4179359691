//! Collectives on the host's memory.
//!
//! A back end is only a [`Link`]: an ordered stream of packets between each pair of ranks. The
//! collectives are written once on top of it, so every back end adds in the same order and makes
//! the same checks, and a sub-group is no more than a list of ranks.

mod arguments;
mod call;
mod fold;
mod group;
mod heartbeat;
mod large;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
mod sequence;
pub(crate) mod shm;
mod signature;
mod skipped;
mod small;
mod status;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;
mod topology;

use std::ffi::c_int;
use std::fmt::Display;
use std::time::Duration;

use oarlock_core::{Error, ErrorKind, Result};
use oarlock_kernels::DType;
pub(crate) use oarlock_kernels::lock;

pub(crate) use arguments::{Arguments, Messages};
pub(crate) use group::Group;
pub(crate) use signature::Kind;
use signature::Signature;

/// One rank's end of the packet streams to and from each other rank of the job. Only `idle` blocks.
pub(crate) trait Link: Send {
    fn properties(&self) -> Properties;

    /// Copies a packet into the stream, if it has room.
    fn try_send(&mut self, to: usize, signature: &Signature, payload: &[u8]) -> Result<bool>;

    /// Whether all that was sent will arrive with no more help from this rank.
    fn is_flushed(&mut self, to: usize) -> Result<bool>;

    /// Whether the next packet has arrived.
    fn poll(&mut self, from: usize) -> Result<bool>;

    /// The packet that `poll` found. Its payload is aligned for every dtype.
    fn packet(&self, from: usize) -> (&Signature, &[u8]);

    /// Moves on from the packet that `poll` found.
    fn consume(&mut self, from: usize);

    /// Whether the peer has left the job. If so, `poll` finds all that it ever sent.
    fn is_gone(&mut self, peer: usize) -> Result<bool>;

    /// Replaces this rank's [`status`], which reaches its peers whatever packets are waiting.
    fn post_status(&mut self, words: &[u64]) -> Result<()>;

    /// Copies the peer's latest status into `words`, which stay zero if there is none.
    fn read_status(&mut self, peer: usize, words: &mut [u64]) -> Result<()>;

    /// Spins or sleeps briefly, after a try in which no packet moved. `waited` is since one did.
    fn idle(&mut self, waited: Duration) -> Result<()>;

    /// What sums large floats between hosts in place of packets, on every rank or on none.
    fn library_sums(&mut self) -> Option<&mut dyn LibrarySums> {
        None
    }
}

/// What never changes about a [`Link`]. All but `rank` are the same on every rank.
pub(crate) struct Properties {
    backend: &'static str,
    rank: usize,
    /// A number for each rank of the job, which is the same for ranks that combine their terms first.
    hosts: Vec<usize>,
    /// The longest payload, which is a multiple of every element's size.
    packet_bytes: usize,
    /// Up to this many ranks, a small collective is faster if each sends to all the others at once.
    one_step_ranks: usize,
    /// How many unconsumed packets a stream has room for.
    depth: usize,
    /// How many packets a peer must have left unconsumed for a send to wait for it.
    window: u64,
}

impl Properties {
    pub(crate) fn size(&self) -> usize {
        self.hosts.len()
    }
}

/// A library's own sums of `f32` or `f64`, in an order of its choice, one at a time.
pub(crate) trait LibrarySums {
    /// Starts an all-reduce among these ranks, or with the bytes of their `pieces` a reduce-scatter.
    fn start(
        &mut self,
        ranks: &[usize],
        dtype: DType,
        terms: &[u8],
        pieces: Option<&[usize]>,
    ) -> Result<()>;

    /// Copies out this rank's result, if it is complete.
    fn try_finish(&mut self, out: &mut [u8]) -> Result<bool>;
}

/// An error after which the job cannot go on.
pub(crate) fn failure(message: impl Display) -> Error {
    Error::new(ErrorKind::Transport, message)
}

/// Prints the error and ends the process, for a rank that is stuck where no call can return it.
pub(crate) fn exit(error: &Error) -> ! {
    unsafe extern "C" {
        // Unlike `exit`, it skips the handlers of CUDA and MPI, which may wait.
        safe fn _exit(status: c_int) -> !;
    }
    // A stuck thread may hold the lock that `eprintln!` takes.
    let _ = rustix::io::write(std::io::stderr(), format!("error: {error}\n").as_bytes());
    _exit(1)
}
