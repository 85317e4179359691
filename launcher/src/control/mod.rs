//! The control protocol: its messages, and their framing as a length, a checksum and then bincode.

#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bincode::{Decode, Encode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::error::{context, invalid};
use crate::net;

/// The variable that holds the control port's addresses, with commas between.
pub(crate) const ADDRESS: &str = "OARLOCK_CONTROL";

/// Room for the longest command line.
pub(crate) const MESSAGE_BYTES: usize = 4 << 20;
const HEADER_BYTES: usize = 8;

/// What kind of process opened a connection.
#[derive(Debug, Clone, Copy, PartialEq, Encode, Decode)]
pub(crate) enum Role {
    Watchdog,
    Rank,
    /// A rank's second connection, on which it waits for a request to stop.
    StopListener,
    /// Another node's launcher, connecting to node 0.
    Node,
    /// A rank, connecting to another rank.
    Peer,
    /// `mpirun`'s remote shell, with a command for another node.
    RemoteShell,
}

/// A message from the launcher.
#[derive(Debug, Clone, Encode, Decode)]
pub(crate) enum Order {
    /// To anyone, with the reason.
    Refused(String),
    /// To a watchdog, once.
    Start(Start),
    /// To a watchdog: send your rank this signal.
    Signal(i32),
    /// To a rank, once.
    Welcome { size: usize, transport: Transport },
    /// To a rank: this peer has exited with success.
    Exited(usize),
    /// To a rank that has reported its address: the addresses of all ranks.
    Peers(Vec<SocketAddr>),
    /// To a stop listener, a node or a remote shell, once.
    Admitted,
    /// To a stop listener.
    Stop,
    /// To a watchdog: whether to time out its rank when idle, because another has finished.
    Straggles(bool),
}

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) struct Start {
    /// The program and its arguments, which need not be UTF-8.
    pub command: Vec<Vec<u8>>,
    pub environment: Vec<(String, String)>,
    pub ranks_on_host: usize,
    pub timeout: Duration,
}

/// How the ranks of a job exchange tensors.
#[derive(Debug, Clone, Encode, Decode)]
pub enum Transport {
    /// Through a shared memory file at this path, which the launcher creates empty.
    Shm(PathBuf),
    /// Through MPI: `mpirun` started them.
    Mpi,
    /// Through NCCL, between `--nnodes`. The ranks compare their calls over TCP, on this address.
    Tcp(IpAddr),
}

/// A message from a watchdog.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Report {
    Output(Stream, Vec<u8>),
    /// The last report.
    Ended(Ending),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Ending {
    Status(u8),
    Signal(u8),
    NotStarted(String),
    /// The rank's watchdog or node cannot be reached, for this reason.
    Lost(String),
    /// Its watchdog killed it after it made no progress for too long.
    Stalled {
        was_stopped: bool,
    },
}

impl Ending {
    /// For a rank whose `reporter` can no longer be read.
    pub(crate) fn lost(reporter: &str, cause: &io::Error) -> Ending {
        Ending::Lost(match cause.kind() {
            _ if net::is_unreachable(cause) => {
                format!("{reporter} is cut off, and has not answered within --timeout")
            }
            io::ErrorKind::InvalidData => format!("{reporter} is not understood: {cause}"),
            _ => format!("{reporter} has vanished"),
        })
    }

    pub(crate) fn is_success(&self) -> bool {
        *self == Ending::Status(0)
    }

    /// The exit status that a shell would give.
    pub(crate) fn status(&self) -> u8 {
        match self {
            Ending::Status(status) => *status,
            Ending::Signal(signal) => signal.saturating_add(128),
            Ending::NotStarted(_) => 126,
            Ending::Lost(_) | Ending::Stalled { .. } => 1,
        }
    }
}

pub(crate) fn first_order(stream: &mut impl Read) -> io::Result<Order> {
    match read(stream).map_err(context("the launcher has not replied"))? {
        Order::Refused(reason) => Err(io::Error::other(reason)),
        order => Ok(order),
    }
}

pub(crate) fn write(stream: &mut impl Write, message: &impl Encode) -> io::Result<()> {
    stream.write_all(&frame(message)?)
}

pub(crate) async fn write_async(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Encode,
) -> io::Result<()> {
    stream.write_all(&frame(message)?).await
}

pub(crate) fn read<T: Decode<()>>(stream: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let mut body = room_for(header, MESSAGE_BYTES)?;
    stream.read_exact(&mut body)?;
    decode(header, &body)
}

pub(crate) async fn read_async<T: Decode<()>>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let mut body = room_for(header, limit)?;
    stream.read_exact(&mut body).await?;
    decode(header, &body)
}

fn frame(message: &impl Encode) -> io::Result<Vec<u8>> {
    wrap(&bincode::encode_to_vec(message, bincode::config::standard()).map_err(invalid)?)
}

fn wrap(body: &[u8]) -> io::Result<Vec<u8>> {
    within(body.len(), MESSAGE_BYTES)?;
    Ok([&header_of(body), body].concat())
}

fn header_of(body: &[u8]) -> [u8; HEADER_BYTES] {
    (u64::from(crc32fast::hash(body)) << 32 | body.len() as u64).to_le_bytes()
}

fn room_for(header: [u8; HEADER_BYTES], limit: usize) -> io::Result<Vec<u8>> {
    Ok(vec![0; within(u64::from_le_bytes(header) as u32 as usize, limit)?])
}

fn decode<T: Decode<()>>(header: [u8; HEADER_BYTES], body: &[u8]) -> io::Result<T> {
    if header != header_of(body) {
        return Err(invalid("a control message is damaged"));
    }
    // The limit bounds what a length inside the message can make bincode allocate.
    let config = bincode::config::standard().with_limit::<{ 4 * MESSAGE_BYTES }>();
    match bincode::decode_from_slice(body, config).map_err(invalid)? {
        (message, used) if used == body.len() => Ok(message),
        _ => Err(invalid("a control message has bytes left over")),
    }
}

fn within(bytes: usize, limit: usize) -> io::Result<usize> {
    if bytes > limit {
        return Err(invalid(format!("a control message of {bytes} bytes is over {limit}")));
    }
    Ok(bytes)
}
