//! Messages between the ranks of a communicator, over sockets that have no name on disk.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Id([u8; 128]);

pub(super) struct Message {
    pub peer: usize,
    pub label: String,
    pub data: Vec<u8>,
}

/// A socket to and from each rank, this one included.
pub(super) struct Wires {
    outgoing: Vec<UnixStream>,
    incoming: Vec<UnixStream>,
}

impl Id {
    pub(super) fn new() -> Id {
        let random = RandomState::new();
        Id(std::array::from_fn(|index| random.hash_one(index) as u8))
    }

    fn address(self, rank: usize) -> io::Result<SocketAddr> {
        let whole = self.0.iter().fold(0u64, |sum, &byte| sum.wrapping_mul(257) ^ u64::from(byte));
        SocketAddr::from_abstract_name(format!("oarlock-emulator-{whole:x}-{rank}"))
    }
}

impl Wires {
    /// Waits for every rank. No two may be at one `place`.
    pub(super) fn connect(id: Id, rank: usize, size: usize, place: &str) -> io::Result<Wires> {
        let listener = UnixListener::bind_addr(&id.address(rank)?)?;
        let call = |peer| loop {
            match UnixStream::connect_addr(&id.address(peer)?) {
                Ok(socket) => {
                    write_text(&socket, &rank.to_string())?;
                    return write_text(&socket, place).map(|()| socket);
                }
                Err(cause) if cause.kind() != io::ErrorKind::ConnectionRefused => {
                    return Err(cause);
                }
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        };
        let outgoing = (0..size).map(call).collect::<io::Result<_>>()?;
        let mut incoming = Vec::new();
        for socket in listener.incoming().take(size) {
            let socket = socket?;
            let peer: usize = read_text(&socket)?.parse().map_err(io::Error::other)?;
            if read_text(&socket)? == place && peer != rank {
                return Err(io::Error::other(format!("ranks {rank} and {peer} share a GPU")));
            }
            incoming.push((peer, socket));
        }
        incoming.sort_by_key(|(peer, _)| *peer);
        Ok(Wires { outgoing, incoming: incoming.into_iter().map(|(_, socket)| socket).collect() })
    }

    /// Serves all peers at once, and each one's messages in order. A receiver speaks first, to
    /// say what it expects.
    pub(super) fn trade(&self, sends: &[Message], receives: &mut [Message]) -> io::Result<()> {
        let mut awaited: Vec<Vec<&mut Message>> = self.incoming.iter().map(|_| vec![]).collect();
        receives.iter_mut().for_each(|message| awaited[message.peer].push(message));
        thread::scope(|scope| {
            let mut workers = Vec::new();
            for (peer, socket) in self.outgoing.iter().enumerate() {
                let mut messages = sends.iter().filter(move |message| message.peer == peer);
                workers.push(scope.spawn(move || messages.try_for_each(|one| send(socket, one))));
            }
            for (mut socket, messages) in self.incoming.iter().zip(awaited) {
                workers.push(scope.spawn(move || {
                    messages.into_iter().try_for_each(|message| {
                        write_text(socket, &message.label)?;
                        socket.read_exact(&mut message.data)
                    })
                }));
            }
            workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
        })
    }
}

fn send(mut socket: &UnixStream, message: &Message) -> io::Result<()> {
    let (sent, expected) = (&message.label, read_text(socket)?);
    if *sent != expected {
        crate::refuse(0, format!("one rank sends {sent}, but the other expects {expected}"));
        socket.shutdown(Shutdown::Both)?;
        return Err(io::ErrorKind::InvalidData.into());
    }
    socket.write_all(&message.data)
}

fn write_text(mut socket: &UnixStream, text: &str) -> io::Result<()> {
    socket.write_all(&[&text.len().to_ne_bytes(), text.as_bytes()].concat())
}

fn read_text(mut socket: &UnixStream) -> io::Result<String> {
    let mut length = [0; _];
    socket.read_exact(&mut length)?;
    let mut text = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut text)?;
    String::from_utf8(text).map_err(io::Error::other)
}
