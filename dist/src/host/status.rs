//! Detecting deadlocks and stalls, from the status that each rank posts.
//!
//! Ranks that wait for each other in different groups never meet a packet with the wrong signature.
//! So each posts its call, whom it waits for, and its count of packets to and from every
//! peer. The counts show whether a wait is for a packet on its way, or for one that the peer cannot
//! send until its own wait is over. A cycle of the second kind never ends.

use std::collections::BTreeMap;
use std::fmt::Write;

use oarlock_core::Result;

use super::Link;
use super::signature::Signature;

const SIGNATURE_WORDS: usize = size_of::<Signature>() / size_of::<u64>();

/// Room for the message of a disagreement.
const ERROR_WORDS: usize = 64;

/// A signature, then a word for each peer and [`Direction`]: twice the packets so far, plus one if
/// the rank waits to move another. All of these are zero if it is not waiting.
///
/// Then come the calls skipped with each peer, a disagreement that the rank has found, and a
/// progress count.
#[derive(Clone)]
pub(super) struct Status(Vec<u64>);

/// Whether they describe the same wait, whatever their progress.
impl PartialEq for Status {
    fn eq(&self, other: &Status) -> bool {
        self.0[..self.0.len() - 1] == other.0[..other.0.len() - 1]
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Out,
    In,
}

/// Ranks that each wait for the next.
pub(super) type Chain = Vec<(usize, Status)>;

/// The length of a status in a job of this many ranks.
pub(super) fn words(ranks: usize) -> usize {
    SIGNATURE_WORDS + 3 * ranks + ERROR_WORDS + 1
}

impl Status {
    /// `packets` has a count for each peer and direction.
    pub(super) fn new(
        call: &Signature,
        packets: &[[u64; 2]],
        awaited: &[(usize, Direction)],
    ) -> Status {
        let call = bytemuck::cast::<_, [u64; SIGNATURE_WORDS]>(*call);
        let counts = packets.as_flattened().iter().map(|count| 2 * count);
        let mut words = Vec::from_iter(call.into_iter().chain(counts));
        words.resize(self::words(packets.len()), 0);
        awaited.iter().for_each(|&(peer, direction)| words[Status::index(peer, direction)] |= 1);
        Status(words)
    }

    /// The status of a rank that is not waiting.
    pub(super) fn blank(ranks: usize) -> Status {
        Status(vec![0; words(ranks)])
    }

    pub(super) fn with_progress(mut self, progress: u64) -> Status {
        self.0.pop();
        self.0.push(progress);
        self
    }

    pub(super) fn with_skipped(mut self, counts: &[u64]) -> Status {
        self.0[SIGNATURE_WORDS + 2 * counts.len()..][..counts.len()].copy_from_slice(counts);
        self
    }

    pub(super) fn with_disagreement(mut self, message: &str) -> Status {
        let start = SIGNATURE_WORDS + 3 * self.ranks();
        let room: &mut [u8] = bytemuck::cast_slice_mut(&mut self.0[start..][..ERROR_WORDS]);
        room.iter_mut().zip(message.bytes()).for_each(|(place, byte)| *place = byte);
        self
    }

    pub(super) fn read(link: &mut dyn Link, rank: usize) -> Result<Status> {
        let mut status = Status::blank(link.size());
        link.read_status(rank, &mut status.0).map(|()| status)
    }

    pub(super) fn disagreement(&self) -> Option<String> {
        let words = &self.0[SIGNATURE_WORDS + 3 * self.ranks()..][..ERROR_WORDS];
        let text = || String::from_utf8_lossy(bytemuck::cast_slice(words));
        (words[0] != 0).then(|| text().trim_end_matches('\0').into())
    }

    pub(super) fn skipped(&self, peer: usize) -> u64 {
        self.0[SIGNATURE_WORDS + 2 * self.ranks() + peer]
    }

    /// Whether it waits for a packet from the peer, having consumed all `sent` so far.
    pub(super) fn is_starved_by(&self, peer: usize, sent: u64) -> bool {
        self.awaits(peer, Direction::In) && self.packets(peer, Direction::In) == sent
    }

    fn ranks(&self) -> usize {
        (self.0.len() - words(0)) / 3
    }

    pub(super) fn progress(&self) -> u64 {
        self.0[self.0.len() - 1]
    }

    pub(super) fn words(&self) -> &[u64] {
        &self.0
    }

    fn index(peer: usize, direction: Direction) -> usize {
        SIGNATURE_WORDS + 2 * peer + direction as usize
    }

    pub(super) fn call(&self) -> &Signature {
        bytemuck::from_bytes(bytemuck::cast_slice(&self.0[..SIGNATURE_WORDS]))
    }

    fn packets(&self, peer: usize, direction: Direction) -> u64 {
        self.0[Status::index(peer, direction)] / 2
    }

    fn awaits(&self, peer: usize, direction: Direction) -> bool {
        self.0[Status::index(peer, direction)] & 1 == 1
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks())
            .filter(|&peer| self.awaits(peer, Direction::In) || self.awaits(peer, Direction::Out))
    }
}

/// Which rank waits for which. Each rank's status is read when it is first needed.
pub(super) struct WaitGraph<'a> {
    link: &'a mut dyn Link,
    statuses: BTreeMap<usize, Status>,
}

impl WaitGraph<'_> {
    pub(super) fn new(link: &mut dyn Link, own: Status) -> WaitGraph<'_> {
        WaitGraph { statuses: [(link.rank(), own)].into(), link }
    }

    /// The progress of this rank, of those that it waits for, and so on along their waits.
    pub(super) fn progress(&mut self) -> Result<BTreeMap<usize, u64>> {
        let (mut found, mut unseen) = (BTreeMap::new(), vec![self.link.rank()]);
        while let Some(rank) = unseen.pop() {
            let status = self.read(rank)?;
            if found.insert(rank, status.progress()).is_none() {
                unseen.extend(status.awaited());
            }
        }
        Ok(found)
    }

    /// A cycle of waits that blocks this rank, starting at the cycle's lowest rank.
    pub(super) fn cycle(mut self) -> Result<Option<Chain>> {
        let me = self.link.rank();
        // A depth-first search: the path so far, each rank with the blockers still to be tried.
        let mut path = vec![(me, self.blockers(me)?)];
        let mut cleared = vec![false; self.link.size()];
        while let Some((rank, blockers)) = path.last_mut() {
            let Some(next) = blockers.pop() else {
                cleared[*rank] = true;
                path.pop();
                continue;
            };
            if let Some(start) = path.iter().position(|(rank, _)| *rank == next) {
                let mut ranks = Vec::from_iter(path[start..].iter().map(|(rank, _)| *rank));
                let lowest = (0..ranks.len()).min_by_key(|&index| ranks[index]);
                ranks.rotate_left(lowest.unwrap_or(0));
                return Ok(Some(
                    ranks.iter().map(|rank| (*rank, self.statuses[rank].clone())).collect(),
                ));
            } else if !cleared[next] {
                path.push((next, self.blockers(next)?));
            }
        }
        Ok(None)
    }

    /// Says whom `peer` waits for in turn, and so on as far as the rank that waits for nobody.
    pub(super) fn describe_chain(mut self, mut peer: usize) -> Result<String> {
        let (mut rank, mut seen, mut text) = (self.link.rank(), Vec::new(), String::new());
        while !seen.contains(&peer) && self.blockers(rank)?.contains(&peer) {
            let status = &self.statuses[&peer];
            let Some(next) = status.awaited().next() else { break };
            let _ = write!(text, "; rank {peer} waits for rank {next} in {}", status.call());
            seen.push(rank);
            (rank, peer) = (peer, next);
        }
        if !seen.is_empty() && !seen.contains(&peer) {
            let _ = write!(text, "; rank {peer} makes no progress");
        }
        Ok(text)
    }

    fn read(&mut self, rank: usize) -> Result<&Status> {
        if !self.statuses.contains_key(&rank) {
            self.statuses.insert(rank, Status::read(self.link, rank)?);
        }
        Ok(&self.statuses[&rank])
    }

    /// The peers that must end a wait of their own before `rank` can end its.
    fn blockers(&mut self, rank: usize) -> Result<Vec<usize>> {
        let mut peers = Vec::from_iter(self.statuses[&rank].awaited());
        peers.iter().try_for_each(|&peer| self.read(peer).map(drop))?;
        let window = self.link.window();
        peers.retain(|&peer| {
            blocks((peer, &self.statuses[&peer]), (rank, &self.statuses[&rank]), window)
        });
        Ok(peers)
    }
}

pub(super) fn describe(cycle: &Chain) -> String {
    let next = cycle.iter().cycle().skip(1);
    let waits = cycle.iter().zip(next).map(|((rank, status), (peer, _))| {
        format!("rank {rank} waits for rank {peer} in {}", status.call())
    });
    format!("ranks disagree, and wait in a circle: {}", Vec::from_iter(waits).join("; "))
}

fn blocks((peer, theirs): (usize, &Status), (rank, own): (usize, &Status), window: u64) -> bool {
    let nothing_comes = own.awaits(peer, Direction::In)
        && !theirs.awaits(rank, Direction::Out)
        && own.packets(peer, Direction::In) == theirs.packets(rank, Direction::Out);
    let no_room = own.awaits(peer, Direction::Out)
        && !theirs.awaits(rank, Direction::In)
        && own.packets(peer, Direction::Out).saturating_sub(theirs.packets(rank, Direction::In))
            >= window;
    theirs.awaited().next().is_some() && (nothing_comes || no_room)
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn a_wait_that_a_packet_on_its_way_will_end_is_not_blocked() {
        // Rank 0 has sent 5 packets to rank 1 and taken 3. Rank 1 waits for rank 2, if at all.
        let held = |direction, packets, awaited: &[_]| {
            let own =
                Status::new(&Signature::zeroed(), &[[0, 0], [5, 3], [0, 0]], &[(1, direction)]);
            let theirs = Status::new(&Signature::zeroed(), &[packets, [0, 0], [0, 0]], awaited);
            blocks((1, &theirs), (0, &own), 2)
        };
        let elsewhere = (2, Direction::In);
        assert!(
            held(Direction::In, [3, 0], &[elsewhere]) && held(Direction::Out, [0, 3], &[elsewhere])
        );
        assert!(!held(Direction::In, [3, 0], &[]), "it is only slow");
        assert!(!held(Direction::In, [4, 0], &[elsewhere]), "it has sent the packet");
        assert!(!held(Direction::In, [2, 0], &[elsewhere]), "its status is out of date");
        assert!(!held(Direction::In, [3, 0], &[elsewhere, (0, Direction::Out)]), "it is sending");
        assert!(!held(Direction::Out, [0, 4], &[elsewhere]), "there is room");
        assert!(!held(Direction::Out, [0, 3], &[elsewhere, (0, Direction::In)]), "it is receiving");
    }
}
