//! Packets through sockets, between the hosts of GPU ranks that have no MPI.
//!
//! They carry signatures and NCCL's ids, never tensors, so whatever arrives is read at once.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oarlock_core::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::signature::Signature;
use super::{Link, Properties, failure, status};

const PACKET_BYTES: usize = 16 << 10;
const SIGNATURE_BYTES: usize = size_of::<Signature>();

/// A frame starts with a word: the length of what follows, or this for a status.
const STATUS: u64 = u64::MAX;
const WORD: usize = size_of::<u64>();

/// How often a sleeping rank looks at the clock.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

struct TcpLink {
    rank: usize,
    peers: Vec<Peer>,
    /// Set by the launcher. A socket also closes when its rank fails, and then the launcher
    /// ends the job with the cause, which an error from this rank would only bury.
    exited: Arc<[AtomicBool]>,
}

#[derive(Default)]
struct Peer {
    /// None once it has closed.
    socket: Option<TcpStream>,
    unsent: VecDeque<u8>,
    unparsed: Vec<u8>,
    /// Each in aligned words, with its length in bytes.
    packets: VecDeque<(Vec<u64>, usize)>,
    status: Vec<u64>,
}

/// There is a socket, and a flag in `exited`, for each rank but this one.
pub(crate) fn link(
    rank: usize,
    sockets: Vec<Option<TcpStream>>,
    exited: Arc<[AtomicBool]>,
) -> Result<Box<dyn Link>> {
    (sockets.iter().flatten()).try_for_each(|it| it.set_nonblocking(true)).map_err(failure)?;
    let words = status::words(sockets.len());
    let peer = |socket| Peer { socket, status: vec![0; words], ..Peer::default() };
    Ok(Box::new(TcpLink { rank, peers: sockets.into_iter().map(peer).collect(), exited }))
}

impl Peer {
    fn send(&mut self, head: u64, parts: &[&[u8]]) {
        self.unsent.extend(head.to_le_bytes());
        parts.iter().for_each(|&part| self.unsent.extend(part));
        self.flush();
    }

    /// Returns whether nothing is left. What a closed socket would have carried is dropped.
    fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match self.socket.as_mut().map(|socket| socket.write(self.unsent.make_contiguous())) {
                Some(Ok(bytes)) => drop(self.unsent.drain(..bytes)),
                Some(Err(cause)) if is_transient(&cause) => return false,
                _ => self.unsent.clear(),
            }
        }
        true
    }

    fn receive(&mut self) -> Result<()> {
        let Some(socket) = &mut self.socket else { return Ok(()) };
        // What was read before an error is kept.
        if !socket.read_to_end(&mut self.unparsed).is_err_and(|cause| is_transient(&cause)) {
            self.socket = None;
        }
        self.parse()
    }

    fn parse(&mut self) -> Result<()> {
        let mut rest = &self.unparsed[..];
        while let Some((head, after)) = rest.split_first_chunk::<WORD>() {
            let head = u64::from_le_bytes(*head);
            let bytes = if head == STATUS { self.status.len() * WORD } else { head as usize };
            if head != STATUS
                && !(SIGNATURE_BYTES..=SIGNATURE_BYTES + PACKET_BYTES).contains(&bytes)
            {
                return Err(failure(format_args!("a peer has sent a packet of {bytes} bytes")));
            }
            let Some((body, after)) = after.split_at_checked(bytes) else { break };
            let mut words = vec![0; bytes.div_ceil(WORD)];
            bytemuck::cast_slice_mut(&mut words)[..bytes].copy_from_slice(body);
            match head {
                STATUS => self.status = words,
                _ => self.packets.push_back((words, bytes)),
            }
            rest = after;
        }
        self.unparsed.drain(..self.unparsed.len() - rest.len());
        Ok(())
    }
}

fn is_transient(cause: &std::io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Link for TcpLink {
    fn properties(&self) -> Properties {
        Properties {
            backend: "tcp",
            rank: self.rank,
            hosts: vec![0; self.peers.len()],
            packet_bytes: PACKET_BYTES,
            one_step_ranks: 4,
            depth: 1,
            // A rank that waits reads from every peer, so it holds up no sender.
            window: u64::MAX,
        }
    }

    fn try_send(&mut self, to: usize, signature: &Signature, payload: &[u8]) -> Result<bool> {
        let has_room = self.peers[to].flush();
        if has_room {
            let bytes = (SIGNATURE_BYTES + payload.len()) as u64;
            self.peers[to].send(bytes, &[bytemuck::bytes_of(signature), payload]);
        }
        Ok(has_room)
    }

    fn is_flushed(&mut self, to: usize) -> Result<bool> {
        Ok(self.peers[to].flush())
    }

    fn poll(&mut self, from: usize) -> Result<bool> {
        let peer = &mut self.peers[from];
        if peer.packets.is_empty() {
            peer.receive()?;
        }
        Ok(!peer.packets.is_empty())
    }

    fn packet(&self, from: usize) -> (&Signature, &[u8]) {
        let (words, bytes) = &self.peers[from].packets[0];
        let (signature, payload) = bytemuck::cast_slice(words)[..*bytes].split_at(SIGNATURE_BYTES);
        (bytemuck::from_bytes(signature), payload)
    }

    fn consume(&mut self, from: usize) {
        self.peers[from].packets.pop_front();
    }

    fn is_gone(&mut self, peer: usize) -> Result<bool> {
        Ok(self.peers[peer].socket.is_none() && self.exited[peer].load(Ordering::SeqCst))
    }

    fn post_status(&mut self, words: &[u64]) -> Result<()> {
        self.peers.iter_mut().for_each(|peer| peer.send(STATUS, &[bytemuck::cast_slice(words)]));
        Ok(())
    }

    fn read_status(&mut self, peer: usize, words: &mut [u64]) -> Result<()> {
        self.peers[peer].receive()?;
        words.copy_from_slice(&self.peers[peer].status);
        Ok(())
    }

    fn idle(&mut self, _waited: Duration) -> Result<()> {
        let interest = |peer: &Peer| match peer.unsent.is_empty() {
            true => PollFlags::IN,
            false => PollFlags::IN | PollFlags::OUT,
        };
        let (ranks, mut sockets): (Vec<_>, Vec<_>) = (self.peers.iter().enumerate())
            .filter_map(|(rank, it)| Some((rank, PollFd::new(it.socket.as_ref()?, interest(it)))))
            .unzip();
        // However the sleep ends, the caller tries again.
        let _ = poll(&mut sockets, Some(&NAP));
        let ready = ranks.into_iter().zip(sockets).filter(|(_, it)| !it.revents().is_empty());
        for rank in Vec::from_iter(ready.map(|(rank, _)| rank)) {
            self.peers[rank].flush();
            self.peers[rank].receive()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_read_however_they_are_cut_and_a_bad_length_is_an_error() {
        let packet = [&(SIGNATURE_BYTES as u64 + 3).to_le_bytes()[..], &[7; SIGNATURE_BYTES + 3]];
        let stream = [&packet.concat(), &STATUS.to_le_bytes()[..], &9_u64.to_ne_bytes()].concat();
        for step in 1..stream.len() {
            let mut peer = Peer { status: vec![0], ..Peer::default() };
            for part in stream.chunks(step) {
                peer.unparsed.extend(part);
                peer.parse().unwrap();
            }
            assert_eq!((peer.packets.len(), peer.packets[0].1), (1, SIGNATURE_BYTES + 3));
            assert_eq!((peer.status, peer.unparsed.len()), (vec![9], 0));
        }
        for length in [0, SIGNATURE_BYTES as u64 - 1, 1 << 40] {
            let mut peer = Peer { unparsed: length.to_le_bytes().into(), ..Peer::default() };
            assert!(peer.parse().is_err());
        }
    }
}
