//! One call's use of the link: cutting messages into packets, checking signatures, and waiting.
//!
//! Ranks here are those of the whole job.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use oarlock_core::{Error, Result, progress};
use oarlock_launcher::rank::{ProgressTimer, heartbeat_interval};
use smallvec::SmallVec;

use super::fold::Fold;
use super::signature::Signature;
use super::status::{self, Chain, Direction, Status, WaitGraph};
use super::{Link, failure};

/// A short list with one entry for each peer.
pub(crate) type PerPeer<T> = SmallVec<[T; 8]>;

/// How long a rank waits before it posts a status, and then between checks of the others'.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A rank's link, which all of its groups share.
pub(super) struct Endpoint {
    link: Box<dyn Link>,
    timeout: Duration,
    /// The packets so far, for each peer and [`Direction`].
    packets: Vec<[u64; 2]>,
    progress: Progress,
    /// A call that fails leaves the streams in mid-message, so every later one fails alike.
    broken: Option<Error>,
}

/// A call in progress.
pub(super) struct Call<'a> {
    link: &'a mut dyn Link,
    timeout: Duration,
    signature: Signature,
    packets: &'a mut [[u64; 2]],
    progress: &'a mut Progress,
}

/// The progress that a rank reports to its peers.
struct Progress {
    /// The calls and waits that have ended.
    moves: u64,
    posted: Instant,
}

impl Progress {
    fn count(&self) -> u64 {
        self.moves + progress::count()
    }

    fn post(&mut self, link: &mut dyn Link, status: Status) -> Result<()> {
        self.posted = Instant::now();
        link.post_status(status.with_progress(self.count()).words())
    }

    fn post_blank(&mut self, link: &mut dyn Link) -> Result<()> {
        let blank = Status::blank(link.size());
        self.post(link, blank)
    }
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
        let progress = Progress { moves: 0, posted: Instant::now() };
        Endpoint { packets: vec![[0; 2]; link.size()], link, timeout, progress, broken: None }
    }

    /// Rises while this rank makes progress.
    pub(super) fn progress(&self) -> u64 {
        self.progress.count()
    }

    /// Reports this rank's progress to its peers, between calls.
    pub(super) fn announce(&mut self) -> Result<()> {
        // After a failure, the last status stays, so that the peers' errors can cite it.
        if self.broken.is_some() { Ok(()) } else { self.progress.post_blank(&mut *self.link) }
    }

    /// Runs `body`, then waits until its packets to `peers` have been sent.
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
            progress: &mut self.progress,
        };
        let result = body(&mut call).and_then(|()| {
            peers
                .iter()
                .try_for_each(|&peer| call.wait(peer, Direction::Out, |link| link.is_flushed(peer)))
        });
        self.progress.moves += 1;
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
    /// Set once the stall has lasted long enough for this rank to post its status.
    check: Option<StallCheck>,
}

/// What a stalled rank has learnt from the statuses.
struct StallCheck {
    checked_at: Instant,
    timer: ProgressTimer,
    progress: BTreeMap<usize, u64>,
    /// A cycle counts once it is seen twice, since MPI may yet complete a send with no help from
    /// its receiver.
    cycle: Option<Chain>,
}

impl StallCheck {
    /// Whether none of the ranks that hold this one up has made progress for too long.
    fn is_overdue(&mut self, progress: BTreeMap<usize, u64>) -> bool {
        let mut has_risen = false;
        for (rank, now) in progress {
            // A status that is being rewritten, or has yet to come, reads as zero.
            let highest = self.progress.entry(rank).or_insert(now);
            has_risen |= now > *highest;
            *highest = now.max(*highest);
        }
        self.timer.has_expired(has_risen)
    }
}

impl Call<'_> {
    pub(super) fn packet_bytes(&self) -> usize {
        self.link.packet_bytes()
    }

    /// Sends one packet.
    pub(super) fn send(&mut self, to: usize, payload: &[u8]) -> Result<()> {
        let signature = self.signature;
        self.wait(to, Direction::Out, |link| link.try_send(to, &signature, payload))?;
        self.packets[to][Direction::Out as usize] += 1;
        Ok(())
    }

    /// Receives one packet.
    pub(super) fn receive(&mut self, from: usize, out: &mut [u8]) -> Result<()> {
        self.wait(from, Direction::In, |link| link.poll(from))?;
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
            self.wait(peer, Direction::In, |link| link.poll(peer))?;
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
                self.packets[message.peer][Direction::Out as usize] += 1;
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
                let awaited = receives.iter().map(|it| ((it.peer, Direction::In), it.elements));
                let full = sends.iter().map(|it| ((it.peer, Direction::Out), it.elements));
                let (peers, sizes): (PerPeer<_>, PerPeer<_>) = awaited.chain(full).unzip();
                self.signature = self.signature.with_elements(sizes[0]);
                self.pause(&mut stall, &peers)?;
            }
        }
        Ok(())
    }

    fn consume(&mut self, from: usize) {
        self.link.consume(from);
        self.packets[from][Direction::In as usize] += 1;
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
        direction: Direction,
        mut ready: impl FnMut(&mut dyn Link) -> Result<bool>,
    ) -> Result<()> {
        let mut stall = Stall::default();
        while !ready(self.link)? {
            self.pause(&mut stall, &[(peer, direction)])?;
        }
        self.resume(stall)
    }

    /// Withdraws the status of a wait that is over.
    fn resume(&mut self, stall: Stall) -> Result<()> {
        self.progress.moves += u64::from(stall.since.is_some());
        match stall.check {
            Some(_) => self.progress.post_blank(self.link),
            None => Ok(()),
        }
    }

    /// Called after a try in which none of the `awaited` peers was ready.
    fn pause(&mut self, stall: &mut Stall, awaited: &[(usize, Direction)]) -> Result<()> {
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
        let checked_at = stall.check.as_ref().map_or(since, |check| check.checked_at);
        if now - checked_at >= CHECK_INTERVAL.min(self.timeout / 4) {
            self.check_stall(stall, awaited)?;
        }
        if now.saturating_duration_since(self.progress.posted) >= heartbeat_interval(self.timeout) {
            let status = match stall.check {
                Some(_) => self.status(awaited),
                None => Status::blank(self.link.size()),
            };
            self.progress.post(self.link, status)?;
        }
        self.link.idle(now - since)
    }

    fn status(&self, awaited: &[(usize, Direction)]) -> Status {
        Status::new(&self.signature, self.packets, awaited).with_progress(self.progress.count())
    }

    /// Fails if the statuses show that a wait will never end, or no progress toward its end.
    fn check_stall(&mut self, stall: &mut Stall, awaited: &[(usize, Direction)]) -> Result<()> {
        let (me, limit, status) = (self.link.rank(), self.timeout, self.status(awaited));
        if stall.check.is_none() {
            self.progress.post(self.link, status.clone())?;
        }
        let checked_at = Instant::now();
        let check = stall.check.get_or_insert_with(|| StallCheck {
            checked_at,
            timer: ProgressTimer::new(limit),
            progress: BTreeMap::new(),
            cycle: None,
        });
        check.checked_at = checked_at;
        let mut graph = WaitGraph::new(self.link, status);
        if check.is_overdue(graph.progress()?) {
            let ((peer, _), call) = (awaited[0], &self.signature);
            let beyond = graph.describe_chain(peer)?;
            return Err(failure(format_args!(
                "rank {me} timed out after {limit:?} waiting for rank {peer} in {call}{beyond}"
            )));
        }
        match graph.cycle()? {
            Some(cycle) if check.cycle.as_ref() == Some(&cycle) => {
                Err(failure(status::describe(&cycle)))
            }
            cycle => {
                check.cycle = cycle;
                Ok(())
            }
        }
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
