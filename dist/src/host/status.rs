//! Detecting deadlocks and stalls, from the status that each rank posts.
//!
//! Ranks that wait for each other in different groups never meet a packet with the wrong signature.
//! So each posts its call, whom it waits for, and its count of packets to and from every
//! peer. The counts show whether a wait is for a packet on its way, or for one that the peer cannot
//! send until its own wait is over. A cycle of the second kind never ends.

use std::collections::BTreeMap;
use std::fmt::Write;

use bytemuck::{Zeroable, cast_slice};

use super::signature::Signature;

const SIGNATURE_WORDS: usize = size_of::<Signature>() / size_of::<u64>();

/// Room for the message of a disagreement.
const ERROR_WORDS: usize = 64;

/// What a rank tells its peers. One that is being rewritten, or has yet to come, is all zeros.
pub(super) struct Status {
    pub wait: Wait,
    /// The calls skipped with each peer.
    pub skipped: Vec<u64>,
    /// The message of one that the rank has found, or else empty.
    pub disagreement: String,
    pub progress: u64,
}

/// What a rank waits for. It is all zeros if the rank is not waiting.
#[derive(Clone, PartialEq)]
pub(super) struct Wait {
    pub call: Signature,
    /// For each peer and [`Direction`], twice the packets so far, plus one if the rank waits to
    /// move another.
    streams: Vec<[u64; 2]>,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Out,
    In,
}

/// Ranks that each wait for the next.
pub(super) type Chain = Vec<(usize, Wait)>;

/// The length of a status in a job of this many ranks.
pub(super) fn words(ranks: usize) -> usize {
    SIGNATURE_WORDS + 3 * ranks + ERROR_WORDS + 1
}

impl Status {
    pub(super) fn to_words(&self) -> Vec<u64> {
        let mut message = [0; ERROR_WORDS];
        let room = bytemuck::bytes_of_mut(&mut message);
        room.iter_mut().zip(self.disagreement.bytes()).for_each(|(place, byte)| *place = byte);
        let call = bytemuck::cast::<_, [u64; SIGNATURE_WORDS]>(self.wait.call);
        [&call, self.wait.streams.as_flattened(), &self.skipped, &message, &[self.progress]]
            .concat()
    }

    pub(super) fn from_words(words: &[u64], ranks: usize) -> Status {
        let (call, rest) = words.split_at(SIGNATURE_WORDS);
        let (streams, rest) = rest.split_at(2 * ranks);
        let (skipped, rest) = rest.split_at(ranks);
        let (message, rest) = rest.split_at(ERROR_WORDS);
        let wait = Wait { call: cast_slice(call)[0], streams: cast_slice(streams).to_vec() };
        let disagreement =
            String::from_utf8_lossy(cast_slice(message)).trim_end_matches('\0').into();
        Status { wait, skipped: skipped.into(), disagreement, progress: rest[0] }
    }
}

impl Wait {
    /// `packets` has a count for each peer and direction.
    pub(super) fn new(
        call: &Signature,
        packets: &[[u64; 2]],
        awaited: &[(usize, Direction)],
    ) -> Wait {
        let mut streams = Vec::from_iter(packets.iter().map(|both| both.map(|count| 2 * count)));
        awaited.iter().for_each(|&(peer, direction)| streams[peer][direction as usize] |= 1);
        Wait { call: *call, streams }
    }

    pub(super) fn none(ranks: usize) -> Wait {
        Wait { call: Signature::zeroed(), streams: vec![[0; 2]; ranks] }
    }

    /// Whether it is for a packet from the peer, with all `sent` so far consumed.
    pub(super) fn is_starved_by(&self, peer: usize, sent: u64) -> bool {
        self.awaits(peer, Direction::In) && self.packets(peer, Direction::In) == sent
    }

    fn packets(&self, peer: usize, direction: Direction) -> u64 {
        self.streams[peer][direction as usize] / 2
    }

    fn awaits(&self, peer: usize, direction: Direction) -> bool {
        self.streams[peer][direction as usize] & 1 == 1
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        (0..self.streams.len())
            .filter(|&peer| self.awaits(peer, Direction::In) || self.awaits(peer, Direction::Out))
    }
}

/// Which rank waits for which, as this one sees it.
pub(super) struct WaitGraph {
    pub statuses: Vec<Status>,
    pub me: usize,
    /// That of the link.
    pub window: u64,
}

impl WaitGraph {
    /// The progress of this rank, of those that it waits for, and so on along their waits.
    pub(super) fn progress(&self) -> BTreeMap<usize, u64> {
        let (mut found, mut unseen) = (BTreeMap::new(), vec![self.me]);
        while let Some(rank) = unseen.pop() {
            if found.insert(rank, self.statuses[rank].progress).is_none() {
                unseen.extend(self.statuses[rank].wait.awaited());
            }
        }
        found
    }

    /// A cycle of waits that blocks this rank, starting at the cycle's lowest rank.
    pub(super) fn cycle(&self) -> Option<Chain> {
        // A depth-first search: the path so far, each rank with the blockers still to be tried.
        let mut path = vec![(self.me, self.blockers(self.me))];
        let mut cleared = vec![false; self.statuses.len()];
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
                return Some(
                    ranks.iter().map(|&it| (it, self.statuses[it].wait.clone())).collect(),
                );
            } else if !cleared[next] {
                path.push((next, self.blockers(next)));
            }
        }
        None
    }

    /// Says whom `peer` waits for in turn, and so on as far as the rank that waits for nobody.
    pub(super) fn describe_chain(&self, mut peer: usize) -> String {
        let (mut rank, mut seen, mut text) = (self.me, Vec::new(), String::new());
        while !seen.contains(&peer) && self.blockers(rank).contains(&peer) {
            let wait = &self.statuses[peer].wait;
            let Some(next) = wait.awaited().next() else { break };
            let _ = write!(text, "; rank {peer} waits for rank {next} in {}", wait.call);
            seen.push(rank);
            (rank, peer) = (peer, next);
        }
        if !seen.is_empty() && !seen.contains(&peer) {
            let _ = write!(text, "; rank {peer} makes no progress");
        }
        text
    }

    /// The peers that must end a wait of their own before `rank` can end its.
    fn blockers(&self, rank: usize) -> Vec<usize> {
        let side = |rank: usize| (rank, &self.statuses[rank].wait);
        let peers = self.statuses[rank].wait.awaited();
        peers.filter(|&peer| blocks(side(peer), side(rank), self.window)).collect()
    }
}

pub(super) fn describe(cycle: &Chain) -> String {
    let next = cycle.iter().cycle().skip(1);
    let waits = cycle.iter().zip(next).map(|((rank, wait), (peer, _))| {
        format!("rank {rank} waits for rank {peer} in {}", wait.call)
    });
    format!("ranks disagree, and wait in a circle: {}", Vec::from_iter(waits).join("; "))
}

fn blocks((peer, theirs): (usize, &Wait), (rank, own): (usize, &Wait), window: u64) -> bool {
    let nothing_comes = own.is_starved_by(peer, theirs.packets(rank, Direction::Out))
        && !theirs.awaits(rank, Direction::Out);
    let no_room = own.awaits(peer, Direction::Out)
        && !theirs.awaits(rank, Direction::In)
        && own.packets(peer, Direction::Out).saturating_sub(theirs.packets(rank, Direction::In))
            >= window;
    theirs.awaited().next().is_some() && (nothing_comes || no_room)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_a_packet_on_its_way_will_end_is_not_blocked() {
        // Rank 0 has sent 5 packets to rank 1 and taken 3. Rank 1 waits for rank 2, if at all.
        let held = |direction, packets, awaited: &[_]| {
            let own = Wait::new(&Signature::zeroed(), &[[0, 0], [5, 3], [0, 0]], &[(1, direction)]);
            let theirs = Wait::new(&Signature::zeroed(), &[packets, [0, 0], [0, 0]], awaited);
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
