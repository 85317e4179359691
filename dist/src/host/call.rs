//! One call's use of the link: cutting messages into packets, checking signatures, and waiting.
//!
//! Ranks here are those of the whole job.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_core::{Error, Result, progress};
use oarlock_kernels::DType;
use oarlock_launcher::rank::{ProgressTimer, heartbeat_interval};
use smallvec::SmallVec;

use super::fold::Fold;
use super::signature::Signature;
use super::skipped::Skipped;
use super::status::{self, Chain, Direction, Status, Wait, WaitGraph};
use super::{Link, Properties, failure};

/// A short list with one entry for each peer.
pub(crate) type PerPeer<T> = SmallVec<[T; 8]>;

/// How long a rank waits before it posts a status, and then between checks of the others'.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A rank's link, which all of its groups share.
pub(super) struct Endpoint {
    link: Box<dyn Link>,
    properties: Properties,
    timeout: Duration,
    /// The packets so far, for each peer and [`Direction`].
    packets: Vec<[u64; 2]>,
    /// The calls and waits that have ended.
    moves: u64,
    skipped: Skipped,
    /// When this rank last posted its status.
    posted: Instant,
    /// Runs while a peer has yet to make a call for which this rank has skipped the handshake.
    lead: Option<StallCheck>,
    /// A call that fails leaves the streams in mid-message, so every later one fails alike.
    broken: Option<Error>,
}

/// A call in progress.
pub(super) struct Call<'a> {
    endpoint: &'a mut Endpoint,
    signature: Signature,
    /// The call that the ranks had agreed on in its place.
    pub displaced: Option<Signature>,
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
        let properties = link.properties();
        let ranks = properties.size();
        Endpoint {
            link,
            properties,
            timeout,
            packets: vec![[0; 2]; ranks],
            moves: 0,
            skipped: Skipped::new(ranks),
            posted: Instant::now(),
            lead: None,
            broken: None,
        }
    }

    /// Rises while this rank makes progress.
    pub(super) fn progress(&self) -> u64 {
        self.moves + progress::count()
    }

    /// Reports this rank's progress to its peers, between calls.
    pub(super) fn announce(&mut self) -> Result<()> {
        // After a failure, the last status stays, so that the peers' errors can cite it.
        if self.broken.is_some() { Ok(()) } else { self.post(self.status(None)) }
    }

    /// Notes a call among `members` that needs no handshake.
    pub(super) fn skip(&mut self, call: Signature, members: &Arc<[usize]>) -> Result<()> {
        self.skipped.add(call, members);
        self.moves += 1;
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Whether the last [`check_skipped`](Endpoint::check_skipped) found a peer behind this rank.
    pub(super) fn is_ahead(&self) -> bool {
        self.lead.is_some()
    }

    /// Between calls, finds what the skipped handshakes would have: a peer that makes another call,
    /// or one that lags while no rank makes progress.
    pub(super) fn check_skipped(&mut self) -> Result<()> {
        let (me, limit, lead) = (self.properties.rank, self.timeout, self.lead.take());
        if self.broken.is_some() || self.skipped.counts()[me] == 0 {
            return Ok(());
        }
        let statuses = self.survey(None)?;
        let (skipped, mut furthest) = (&self.skipped, (0, me));
        for (peer, status) in statuses.iter().enumerate() {
            let behind = skipped.counts()[peer].saturating_sub(status.skipped[me]);
            if behind > furthest.0 && matches!(self.link.is_gone(peer), Ok(false)) {
                furthest = (behind, peer);
            }
        }
        let (1.., peer) = furthest else { return Ok(()) };
        let progress = statuses.iter().map(|status| status.progress).enumerate();
        let lead = self.lead.insert(lead.unwrap_or_else(|| StallCheck::new(limit)));
        if lead.is_overdue(progress.collect()) {
            let call = skipped.ahead_of(peer, 0).next().map(|call| format!(" to reach {call}"));
            return Err(failure(format_args!(
                "rank {me} timed out after {limit:?} waiting for rank {peer}{}",
                call.unwrap_or_default()
            )));
        }
        Ok(())
    }

    pub(super) fn has_exited(&mut self, peer: usize) -> bool {
        // A link finds the end of a stream only when it is polled.
        self.link.poll(peer).and_then(|_| self.link.is_gone(peer)).unwrap_or(false)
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
        let mut call = Call { endpoint: self, signature, displaced: None };
        let result = body(&mut call).and_then(|()| peers.iter().try_for_each(|&it| call.flush(it)));
        self.moves += 1;
        self.broken = result.as_ref().err().cloned();
        result
    }

    fn status(&self, wait: Option<Wait>) -> Status {
        let wait = wait.unwrap_or_else(|| Wait::none(self.properties.size()));
        let skipped = self.skipped.counts().into();
        Status { wait, skipped, disagreement: String::new(), progress: self.progress() }
    }

    fn post(&mut self, status: Status) -> Result<()> {
        self.posted = Instant::now();
        self.link.post_status(&status.to_words())
    }

    /// Tells all ranks, since only a few of them get a packet that shows it.
    fn post_disagreement(&mut self, error: Error) -> Error {
        // The disagreement says more than an error in the link would.
        let _ = self.post(Status { disagreement: error.message().into(), ..self.status(None) });
        error
    }

    /// Every rank's status. It fails if a peer has found a disagreement, or waits for this rank
    /// in place of a call that this rank has already made.
    fn survey(&mut self, own: Option<Wait>) -> Result<Vec<Status>> {
        let (me, ranks, mut statuses) = (self.properties.rank, self.properties.size(), Vec::new());
        let mut link_state = Ok(());
        for peer in (0..ranks).filter(|&peer| peer != me) {
            let mut words = vec![0; status::words(ranks)];
            link_state = link_state.and(self.link.read_status(peer, &mut words));
            let status = Status::from_words(&words, ranks);
            if status.wait.is_starved_by(me, self.packets[peer][Direction::Out as usize])
                && let Some(&missed) = self.skipped.ahead_of(peer, status.skipped[me]).last()
            {
                let error = Signature::disagreement([(me, &missed), (peer, &status.wait.call)]);
                return Err(self.post_disagreement(error));
            } else if !status.disagreement.is_empty() {
                return Err(self.post_disagreement(failure(status.disagreement)));
            }
            statuses.push(status);
        }
        // Between calls, the rank's next use of the link reports an error in it.
        if own.is_some() {
            link_state?;
        }
        statuses.insert(me, self.status(own));
        Ok(statuses)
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
    fn new(timeout: Duration) -> StallCheck {
        let (timer, progress) = (ProgressTimer::new(timeout), BTreeMap::new());
        StallCheck { checked_at: Instant::now(), timer, progress, cycle: None }
    }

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
    pub(super) fn properties(&self) -> &Properties {
        &self.endpoint.properties
    }

    pub(super) fn is_one_step(&self, ranks: usize) -> bool {
        ranks <= self.properties().one_step_ranks
    }

    /// The size in its signature.
    pub(super) fn elements(&self) -> usize {
        self.signature.elements()
    }

    /// Cuts so many bytes into packets. Even none take a packet.
    pub(super) fn packets(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let packet = self.properties().packet_bytes;
        (0..bytes.div_ceil(packet).max(1)).map(move |it| part(0..bytes, packet, it))
    }

    /// Sends one packet.
    pub(super) fn send(&mut self, to: usize, payload: &[u8]) -> Result<()> {
        self.wait(to, Direction::Out, |call| call.try_send(to, call.elements(), payload))
    }

    /// Receives one packet.
    pub(super) fn receive(&mut self, from: usize, out: &mut [u8]) -> Result<()> {
        self.wait(from, Direction::In, |call| call.endpoint.link.poll(from))?;
        self.take(from, self.elements(), out)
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
        let me = self.properties().rank;
        let peers = members.iter().copied().filter(|&member| member != me);
        for peer in peers.clone() {
            self.wait(peer, Direction::In, |call| call.endpoint.link.poll(peer))?;
            self.check(peer, self.elements(), out.len())?;
        }
        let part =
            |&member| if member == me { own } else { Some(self.endpoint.link.packet(member).1) };
        fold(out, &members.iter().map(part).collect::<PerPeer<_>>());
        peers.for_each(|peer| self.consume(peer));
        Ok(())
    }

    pub(super) fn has_library_sums(&mut self) -> bool {
        self.endpoint.link.library_sums().is_some()
    }

    /// Runs one of the link's [`LibrarySums`](super::LibrarySums), and leaves this rank's `bytes`
    /// of the result at the start of `data`. The ranks must have met in this call, and meet again.
    pub(super) fn library_sum(
        &mut self,
        ranks: &[usize],
        dtype: DType,
        (data, bytes): (&mut [u8], usize),
        pieces: Option<&[usize]>,
    ) -> Result<()> {
        const MISSING: &str = "the link has sums of its own";
        self.endpoint.link.library_sums().expect(MISSING).start(ranks, dtype, data, pieces)?;
        // With no packet unconsumed, waits in this direction are never taken for a cycle.
        let peers = ranks.iter().filter(|&&rank| rank != self.properties().rank);
        let awaited = PerPeer::from_iter(peers.map(|&peer| (peer, Direction::Out)));
        let mut stall = Stall::default();
        while !self.endpoint.link.library_sums().expect(MISSING).try_finish(&mut data[..bytes])? {
            self.pause(&mut stall, &awaited)?;
        }
        self.resume(stall)
    }

    /// Moves whole messages, serving whichever peer is ready, so that none waits for another.
    pub(super) fn transfer(
        &mut self,
        mut sends: PerPeer<Message<&[u8]>>,
        mut receives: PerPeer<Message<&mut [u8]>>,
    ) -> Result<()> {
        let packet_bytes = self.properties().packet_bytes;
        let mut stall = Stall::default();
        while !(sends.is_empty() && receives.is_empty()) {
            let sent = advance(&mut sends, |message| {
                let (payload, rest) = message.bytes.split_at(packet_bytes.min(message.bytes.len()));
                if !self.try_send(message.peer, message.elements, payload)? {
                    return Ok(false);
                }
                message.bytes = rest;
                Ok(true)
            })?;
            let received = advance(&mut receives, |message| {
                if !self.endpoint.link.poll(message.peer)? {
                    return Ok(false);
                }
                let bytes = std::mem::take(&mut message.bytes);
                let (out, rest) = bytes.split_at_mut(packet_bytes.min(bytes.len()));
                self.take(message.peer, message.elements, out)?;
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

    fn try_send(&mut self, to: usize, elements: usize, payload: &[u8]) -> Result<bool> {
        let signature = self.signature_for(to, elements);
        let is_sent = self.endpoint.link.try_send(to, &signature, payload)?;
        self.endpoint.packets[to][Direction::Out as usize] += u64::from(is_sent);
        Ok(is_sent)
    }

    /// Checks and copies out a packet that has arrived.
    fn take(&mut self, from: usize, elements: usize, out: &mut [u8]) -> Result<()> {
        self.check(from, elements, out.len())?;
        out.copy_from_slice(self.endpoint.link.packet(from).1);
        self.consume(from);
        Ok(())
    }

    fn flush(&mut self, to: usize) -> Result<()> {
        self.wait(to, Direction::Out, |call| call.endpoint.link.is_flushed(to))
    }

    fn consume(&mut self, from: usize) {
        self.endpoint.link.consume(from);
        self.endpoint.packets[from][Direction::In as usize] += 1;
    }

    fn signature_for(&self, peer: usize, elements: usize) -> Signature {
        let mut signature = self.signature.with_elements(elements);
        signature.skipped = self.endpoint.skipped.counts()[peer];
        signature
    }

    /// Fails unless the peer's packet shows that it is doing what this rank expects.
    fn check(&mut self, from: usize, elements: usize, bytes: usize) -> Result<()> {
        let (own, (theirs, payload)) =
            (self.signature_for(from, elements), self.endpoint.link.packet(from));
        if theirs.matches(&own) && payload.len() == bytes {
            return Ok(());
        }
        // A rank that has skipped more handshakes has gone past the call in which the two differ.
        let missed = self.endpoint.skipped.ahead_of(from, theirs.skipped).last();
        let displaced = self.displaced.as_ref().filter(|_| theirs.skipped > own.skipped);
        let error = Signature::disagreement([
            (self.properties().rank, missed.unwrap_or(&own)),
            (from, displaced.unwrap_or(theirs)),
        ]);
        Err(self.endpoint.post_disagreement(error))
    }

    fn wait(
        &mut self,
        peer: usize,
        direction: Direction,
        mut ready: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut stall = Stall::default();
        while !ready(self)? {
            self.pause(&mut stall, &[(peer, direction)])?;
        }
        self.resume(stall)
    }

    /// Withdraws the status of a wait that is over.
    fn resume(&mut self, stall: Stall) -> Result<()> {
        self.endpoint.moves += u64::from(stall.since.is_some());
        match stall.check {
            Some(_) => self.endpoint.post(self.endpoint.status(None)),
            None => Ok(()),
        }
    }

    /// Called after a try in which none of the `awaited` peers was ready.
    fn pause(&mut self, stall: &mut Stall, awaited: &[(usize, Direction)]) -> Result<()> {
        let (me, timeout, call) = (self.properties().rank, self.endpoint.timeout, &self.signature);
        if let Some(peer) = stall.gone {
            self.endpoint.survey(None)?;
            return Err(failure(format_args!(
                "rank {peer} has exited, but rank {me} waits for it in {call}"
            )));
        }
        for &(peer, _) in awaited {
            if self.endpoint.link.is_gone(peer)? {
                stall.gone = Some(peer);
                return Ok(());
            }
        }
        let now = Instant::now();
        let since = *stall.since.get_or_insert(now);
        let checked_at = stall.check.as_ref().map_or(since, |check| check.checked_at);
        if now - checked_at >= CHECK_INTERVAL.min(timeout / 4) {
            self.check_stall(stall, awaited)?;
        }
        if now.saturating_duration_since(self.endpoint.posted) >= heartbeat_interval(timeout) {
            let wait = stall.check.is_some().then(|| self.wait_for(awaited));
            self.endpoint.post(self.endpoint.status(wait))?;
        }
        self.endpoint.link.idle(now - since)
    }

    fn wait_for(&self, awaited: &[(usize, Direction)]) -> Wait {
        Wait::new(&self.signature, &self.endpoint.packets, awaited)
    }

    /// Fails if the statuses show that a wait will never end, or no progress toward its end.
    fn check_stall(&mut self, stall: &mut Stall, awaited: &[(usize, Direction)]) -> Result<()> {
        let (me, limit, wait) =
            (self.properties().rank, self.endpoint.timeout, self.wait_for(awaited));
        if stall.check.is_none() {
            self.endpoint.post(self.endpoint.status(Some(wait.clone())))?;
        }
        let statuses = self.endpoint.survey(Some(wait))?;
        let graph = WaitGraph { statuses, me, window: self.properties().window };
        let check = stall.check.get_or_insert_with(|| StallCheck::new(limit));
        check.checked_at = Instant::now();
        if check.is_overdue(graph.progress()) {
            let ((peer, _), call) = (awaited[0], &self.signature);
            let beyond = graph.describe_chain(peer);
            return Err(failure(format_args!(
                "rank {me} timed out after {limit:?} waiting for rank {peer} in {call}{beyond}"
            )));
        }
        let earlier = std::mem::replace(&mut check.cycle, graph.cycle());
        match &check.cycle {
            Some(cycle) if check.cycle == earlier => Err(failure(status::describe(cycle))),
            _ => Ok(()),
        }
    }
}

/// The `index`-th stretch of `step` bytes in a range: short at its end, and empty past it.
pub(super) fn part(range: Range<usize>, step: usize, index: usize) -> Range<usize> {
    let edge = |index| range.end.min(range.start + index * step);
    edge(index)..edge(index + 1)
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
