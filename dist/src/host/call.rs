//! One call's use of the link: cutting messages into packets, checking signatures, and waiting.
//!
//! Ranks here are those of the whole job.

use std::time::{Duration, Instant};

use oarlock_core::{Error, Result};
use smallvec::SmallVec;

use super::fold::Fold;
use super::notice::{self, Chain, Notice, Survey, Way};
use super::signature::Signature;
use super::{Link, failure};

/// A short list with one entry for each peer.
pub(crate) type PerPeer<T> = SmallVec<[T; 8]>;

/// How long a rank waits before it posts a notice, and then between looks for a circle.
const LOOK: Duration = Duration::from_millis(500);

/// A rank's link, which all of its groups share.
pub(super) struct Endpoint {
    link: Box<dyn Link>,
    timeout: Duration,
    /// The packets so far, for each peer and [`Way`].
    packets: Vec<[u64; 2]>,
    /// A call that fails leaves the streams in mid-message, so every later one fails alike.
    broken: Option<Error>,
}

/// A call in progress.
pub(super) struct Call<'a> {
    link: &'a mut dyn Link,
    timeout: Duration,
    signature: Signature,
    packets: &'a mut [[u64; 2]],
}

/// Bytes to or from a peer. Even an empty message takes one packet.
pub(super) struct Message<Bytes> {
    pub peer: usize,
    /// The size in the signature of its packets.
    pub elements: usize,
    pub bytes: Bytes,
}

impl Endpoint {
    pub(super) fn new(link: Box<dyn Link>, timeout: Duration) -> Endpoint {
        Endpoint { packets: vec![[0; 2]; link.size()], link, timeout, broken: None }
    }

    /// Runs `body`, then sees its packets to `peers` on their way.
    pub(super) fn call(
        &mut self,
        signature: Signature,
        peers: &[usize],
        body: impl FnOnce(&mut Call) -> Result<()>,
    ) -> Result<()> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let mut call = Call {
            link: &mut *self.link,
            timeout: self.timeout,
            signature,
            packets: &mut self.packets,
        };
        let result = body(&mut call).and_then(|()| {
            peers
                .iter()
                .try_for_each(|&peer| call.wait(peer, Way::Out, |link| link.is_flushed(peer)))
        });
        self.broken = result.as_ref().err().cloned();
        result
    }
}

/// The time since a stream last moved.
#[derive(Default)]
struct Stall {
    since: Option<Instant>,
    /// A peer that had left before the last try, which therefore saw all that it sent.
    gone: Option<usize>,
    /// When this rank last read the notices, having posted its own.
    looked: Option<Instant>,
    /// What it found. A circle counts once it is seen twice, since MPI may yet complete a send
    /// with no help from its receiver.
    circle: Option<Chain>,
}

impl Call<'_> {
    pub(super) fn packet_bytes(&self) -> usize {
        self.link.packet_bytes()
    }

    /// Sends one packet.
    pub(super) fn send(&mut self, to: usize, payload: &[u8]) -> Result<()> {
        let signature = self.signature;
        self.wait(to, Way::Out, |link| link.try_send(to, &signature, payload))?;
        self.packets[to][Way::Out as usize] += 1;
        Ok(())
    }

    /// Receives one packet.
    pub(super) fn receive(&mut self, from: usize, out: &mut [u8]) -> Result<()> {
        self.wait(from, Way::In, |link| link.poll(from))?;
        out.copy_from_slice(self.checked(from, &self.signature, out.len())?);
        self.consume(from);
        Ok(())
    }

    /// Folds one packet from each other member where it lies. This rank's part is `own`, or else
    /// what `out` holds.
    pub(super) fn fold(
        &mut self,
        members: &[usize],
        fold: Fold,
        own: Option<&[u8]>,
        out: &mut [u8],
    ) -> Result<()> {
        let me = self.link.rank();
        let peers = members.iter().copied().filter(|&member| member != me);
        for peer in peers.clone() {
            self.wait(peer, Way::In, |link| link.poll(peer))?;
            self.checked(peer, &self.signature, out.len())?;
        }
        let part = |&member| if member == me { own } else { Some(self.link.packet(member).1) };
        fold(out, &members.iter().map(part).collect::<PerPeer<_>>());
        peers.for_each(|peer| self.consume(peer));
        Ok(())
    }

    /// Moves whole messages, serving whichever peer is ready, so that none waits for another.
    pub(super) fn transfer(
        &mut self,
        mut sends: PerPeer<Message<&[u8]>>,
        mut receives: PerPeer<Message<&mut [u8]>>,
    ) -> Result<()> {
        let packet_bytes = self.packet_bytes();
        let mut stall = Stall::default();
        while !(sends.is_empty() && receives.is_empty()) {
            let sent = advance(&mut sends, |message| {
                let (payload, rest) = message.bytes.split_at(packet_bytes.min(message.bytes.len()));
                let signature = self.signature.with_elements(message.elements);
                if !self.link.try_send(message.peer, &signature, payload)? {
                    return Ok(false);
                }
                self.packets[message.peer][Way::Out as usize] += 1;
                message.bytes = rest;
                Ok(true)
            })?;
            let received = advance(&mut receives, |message| {
                if !self.link.poll(message.peer)? {
                    return Ok(false);
                }
                let bytes = std::mem::take(&mut message.bytes);
                let (out, rest) = bytes.split_at_mut(packet_bytes.min(bytes.len()));
                let signature = self.signature.with_elements(message.elements);
                out.copy_from_slice(self.checked(message.peer, &signature, out.len())?);
                self.consume(message.peer);
                message.bytes = rest;
                Ok(true)
            })?;
            if sent || received {
                self.resume(std::mem::take(&mut stall))?;
            } else {
                let awaited = receives.iter().map(|it| ((it.peer, Way::In), it.elements));
                let full = sends.iter().map(|it| ((it.peer, Way::Out), it.elements));
                let (peers, sizes): (PerPeer<_>, PerPeer<_>) = awaited.chain(full).unzip();
                self.signature = self.signature.with_elements(sizes[0]);
                self.pause(&mut stall, &peers)?;
            }
        }
        Ok(())
    }

    fn consume(&mut self, from: usize) {
        self.link.consume(from);
        self.packets[from][Way::In as usize] += 1;
    }

    /// The payload of the peer's packet, if the peer is doing what this rank expects.
    fn checked(&self, from: usize, expected: &Signature, bytes: usize) -> Result<&[u8]> {
        let (signature, payload) = self.link.packet(from);
        if !signature.matches(expected) || payload.len() != bytes {
            return Err(Signature::disagreement([(self.link.rank(), expected), (from, signature)]));
        }
        Ok(payload)
    }

    fn wait(
        &mut self,
        peer: usize,
        way: Way,
        mut ready: impl FnMut(&mut dyn Link) -> Result<bool>,
    ) -> Result<()> {
        let mut stall = Stall::default();
        while !ready(self.link)? {
            self.pause(&mut stall, &[(peer, way)])?;
        }
        self.resume(stall)
    }

    /// Withdraws the notice of a wait that is over.
    fn resume(&mut self, stall: Stall) -> Result<()> {
        match stall.looked {
            Some(_) => self.link.post_notice(&vec![0; notice::words(self.link.size())]),
            None => Ok(()),
        }
    }

    /// Follows a try in which none of the `awaited` peers was ready.
    fn pause(&mut self, stall: &mut Stall, awaited: &[(usize, Way)]) -> Result<()> {
        let (me, call) = (self.link.rank(), &self.signature);
        if let Some(peer) = stall.gone {
            return Err(failure(format_args!(
                "rank {peer} has exited, but rank {me} waits for it in {call}"
            )));
        }
        for &(peer, _) in awaited {
            if self.link.is_gone(peer)? {
                stall.gone = Some(peer);
                return Ok(());
            }
        }
        let now = Instant::now();
        let since = *stall.since.get_or_insert(now);
        let notice = || Notice::new(call, self.packets, awaited);
        if now - since >= self.timeout {
            let ((peer, _), limit) = (awaited[0], self.timeout);
            let beyond = Survey::new(self.link, notice()).trace(peer)?;
            return Err(failure(format_args!(
                "rank {me} timed out after {limit:?} waiting for rank {peer} in {call}{beyond}"
            )));
        }
        if now - stall.looked.unwrap_or(since) >= LOOK.min(self.timeout / 4) {
            if stall.looked.replace(now).is_none() {
                self.link.post_notice(notice().words())?;
            }
            match Survey::new(self.link, notice()).circle()? {
                Some(circle) if stall.circle.as_ref() == Some(&circle) => {
                    return Err(failure(notice::describe(&circle)));
                }
                circle => stall.circle = circle,
            }
        }
        self.link.idle(now - since)
    }
}

/// Tries to move one packet of each peer's first message, and drops the messages that this ends.
/// Returns whether any moved.
fn advance<Bytes: AsRef<[u8]>>(
    messages: &mut PerPeer<Message<Bytes>>,
    mut try_packet: impl FnMut(&mut Message<Bytes>) -> Result<bool>,
) -> Result<bool> {
    let mut any_moved = false;
    let mut index = 0;
    while index < messages.len() {
        let peer = messages[index].peer;
        let is_first = messages[..index].iter().all(|earlier| earlier.peer != peer);
        let moved = is_first && try_packet(&mut messages[index])?;
        any_moved |= moved;
        if moved && messages[index].bytes.as_ref().is_empty() {
            messages.remove(index);
        } else {
            index += 1;
        }
    }
    Ok(any_moved)
}
