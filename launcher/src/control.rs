//! The control protocol: its messages, and their framing as a length and then bincode.

use std::io::{self, Read, Write};

use bincode::{Decode, Encode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::rank::Transport;

/// The variable that holds the control port's address.
pub(crate) const ADDRESS: &str = "OARLOCK_CONTROL";
/// The variable that holds the job's secret.
pub(crate) const SECRET: &str = "OARLOCK_SECRET";

/// The most that a stranger can make the launcher read.
pub(crate) const HELLO_BYTES: usize = 256;
/// Room for the longest command line.
pub(crate) const MESSAGE_BYTES: usize = 4 << 20;

/// The first message on every connection to the launcher.
#[derive(Encode, Decode)]
pub(crate) struct Hello {
    pub secret: String,
    /// A program may have been built with another release than its launcher.
    pub version: u32,
    pub role: Role,
    pub rank: usize,
}

pub(crate) const VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(crate) enum Role {
    Keeper,
    Rank,
    /// A rank that watches for a request to stop.
    Watcher,
}

/// From the launcher.
#[derive(Debug, Encode, Decode)]
pub(crate) enum Order {
    /// To anyone, with the reason. It comes first so that every version can read it.
    Refused(String),
    /// To a keeper, once. The program and its arguments need not be UTF-8.
    Start { command: Vec<Vec<u8>>, environment: Vec<(String, String)> },
    /// To a keeper, for its rank.
    Signal(i32),
    /// To a rank, once.
    Welcome { size: usize, transport: Transport },
    /// To a rank: this peer has exited with success.
    Exited(usize),
    /// To a watcher, once: it will be told in place of a signal.
    Noted,
    /// To a watcher.
    Stop,
}

/// From a keeper.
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
    /// The keeper vanished, and took the rank with it.
    Lost,
}

impl Ending {
    pub(crate) fn is_success(&self) -> bool {
        *self == Ending::Status(0)
    }

    /// The exit status that a shell would give.
    pub(crate) fn status(&self) -> u8 {
        match self {
            Ending::Status(status) => *status,
            Ending::Signal(signal) => signal.saturating_add(128),
            Ending::NotStarted(_) => 126,
            Ending::Lost => 1,
        }
    }
}

/// Opens a connection to the launcher that the environment names, and returns its first order.
pub(crate) fn connect(role: Role, rank: usize) -> io::Result<(std::net::TcpStream, Order)> {
    let variable = |name| std::env::var(name).map_err(|_| invalid(format!("{name} is not set")));
    let address = variable(ADDRESS)?;
    let hello = Hello { secret: variable(SECRET)?, version: VERSION, role, rank };
    let greet = || {
        let mut stream = std::net::TcpStream::connect(&address)?;
        stream.set_nodelay(true)?;
        write(&mut stream, &hello)?;
        let order = read(&mut stream)?;
        io::Result::Ok((stream, order))
    };
    match greet().map_err(crate::context(format!("cannot reach the launcher at {address}")))? {
        (_, Order::Refused(reason)) => Err(io::Error::other(reason)),
        connection => Ok(connection),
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
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut body = vec![0; within(u32::from_le_bytes(length) as usize, MESSAGE_BYTES)?];
    stream.read_exact(&mut body)?;
    decode(&body)
}

pub(crate) async fn read_async<T: Decode<()>>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let mut body = vec![0; within(stream.read_u32_le().await? as usize, limit)?];
    stream.read_exact(&mut body).await?;
    decode(&body)
}

fn frame(message: &impl Encode) -> io::Result<Vec<u8>> {
    let body = bincode::encode_to_vec(message, bincode::config::standard()).map_err(invalid)?;
    let length = within(body.len(), MESSAGE_BYTES)? as u32;
    Ok([&length.to_le_bytes()[..], &body].concat())
}

fn decode<T: Decode<()>>(body: &[u8]) -> io::Result<T> {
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

pub(crate) fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_survives_framing_and_no_shorter_frame_reads() {
        let report = Report::Output(Stream::Stderr, b"\xff\0text".to_vec());
        let bytes = frame(&report).unwrap();
        assert_eq!(read::<Report>(&mut &bytes[..]).unwrap(), report);
        assert!((0..bytes.len()).all(|end| read::<Report>(&mut &bytes[..end]).is_err()));
    }

    #[test]
    fn lengths_are_bounded_outside_and_inside_a_message() {
        let error = read::<Report>(&mut &u32::MAX.to_le_bytes()[..]).unwrap_err();
        assert!(error.to_string().contains("is over"), "{error}");
        let output_of_a_terabyte = frame(&(0_u32, 0_u32, 1_u64 << 40)).unwrap();
        let error = read::<Report>(&mut &output_of_a_terabyte[..]).unwrap_err();
        assert!(error.to_string().contains("Limit"), "{error}");
    }
}
