//! What a rank tells the others of its progress and its waits, and what they conclude from it.
//!
//! Ranks that wait for each other in different groups never meet a packet with the wrong signature.
//! So each posts its call, whom it awaits, and how many packets it has sent to and taken from every
//! peer. The counts show whether a wait is for a packet on its way, or for one that the peer cannot
//! send until its own wait is over. A circle of the second kind never ends.

use std::collections::BTreeMap;
use std::fmt::Write;

use oarlock_core::Result;

use super::Link;
use super::signature::Signature;

const SIGNATURE_WORDS: usize = size_of::<Signature>() / size_of::<u64>();

/// A signature. Then a word for each peer and [`Way`]: twice the packets so far, plus one if the
/// rank waits to move another. Last, a number that rises with the rank's progress. All else is
/// zero if it is not waiting.
#[derive(Clone)]
pub(super) struct Notice(Vec<u64>);

/// Whether they tell of the same wait.
impl PartialEq for Notice {
    fn eq(&self, other: &Notice) -> bool {
        self.0[..self.0.len() - 1] == other.0[..other.0.len() - 1]
    }
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    Out,
    In,
}

/// Ranks that each wait for the next.
pub(super) type Chain = Vec<(usize, Notice)>;

/// The length of a notice in a job of this many ranks.
pub(super) fn words(ranks: usize) -> usize {
    SIGNATURE_WORDS + 2 * ranks + 1
}

impl Notice {
    /// `packets` has a count for each peer and way.
    pub(super) fn new(call: &Signature, packets: &[[u64; 2]], awaited: &[(usize, Way)]) -> Notice {
        let call = bytemuck::cast::<_, [u64; SIGNATURE_WORDS]>(*call);
        let counts = packets.as_flattened().iter().map(|count| 2 * count);
        let mut words = Vec::from_iter(call.into_iter().chain(counts).chain([0]));
        awaited.iter().for_each(|&(peer, way)| words[Notice::index(peer, way)] |= 1);
        Notice(words)
    }

    /// That of a rank that is not waiting.
    pub(super) fn blank(ranks: usize) -> Notice {
        Notice(vec![0; words(ranks)])
    }

    pub(super) fn with_progress(mut self, progress: u64) -> Notice {
        self.0.pop();
        self.0.push(progress);
        self
    }

    fn progress(&self) -> u64 {
        self.0[self.0.len() - 1]
    }

    pub(super) fn words(&self) -> &[u64] {
        &self.0
    }

    fn index(peer: usize, way: Way) -> usize {
        SIGNATURE_WORDS + 2 * peer + way as usize
    }

    fn call(&self) -> &Signature {
        bytemuck::from_bytes(bytemuck::cast_slice(&self.0[..SIGNATURE_WORDS]))
    }

    fn packets(&self, peer: usize, way: Way) -> u64 {
        self.0[Notice::index(peer, way)] / 2
    }

    fn awaits(&self, peer: usize, way: Way) -> bool {
        self.0[Notice::index(peer, way)] & 1 == 1
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        let ranks = (self.0.len() - SIGNATURE_WORDS) / 2;
        (0..ranks).filter(|&peer| self.awaits(peer, Way::In) || self.awaits(peer, Way::Out))
    }
}

/// The notices of all ranks, each read when it is first needed.
pub(super) struct Survey<'a> {
    link: &'a mut dyn Link,
    notices: BTreeMap<usize, Notice>,
}

impl Survey<'_> {
    pub(super) fn new(link: &mut dyn Link, own: Notice) -> Survey<'_> {
        Survey { notices: [(link.rank(), own)].into(), link }
    }

    /// The progress of this rank, of those that it waits for, and of those that they do in turn.
    pub(super) fn progress(&mut self) -> Result<BTreeMap<usize, u64>> {
        let (mut found, mut unseen) = (BTreeMap::new(), vec![self.link.rank()]);
        while let Some(rank) = unseen.pop() {
            let notice = self.read(rank)?;
            if found.insert(rank, notice.progress()).is_none() {
                unseen.extend(notice.awaited());
            }
        }
        Ok(found)
    }

    /// A circle that holds this rank up, from its lowest rank on.
    pub(super) fn circle(mut self) -> Result<Option<Chain>> {
        let me = self.link.rank();
        // A depth-first search: the path so far, each rank with the holders still to be tried.
        let mut path = vec![(me, self.holders(me)?)];
        let mut cleared = vec![false; self.link.size()];
        while let Some((rank, holders)) = path.last_mut() {
            let Some(next) = holders.pop() else {
                cleared[*rank] = true;
                path.pop();
                continue;
            };
            if let Some(start) = path.iter().position(|(rank, _)| *rank == next) {
                let mut ranks = Vec::from_iter(path[start..].iter().map(|(rank, _)| *rank));
                let lowest = (0..ranks.len()).min_by_key(|&index| ranks[index]);
                ranks.rotate_left(lowest.unwrap_or(0));
                return Ok(Some(
                    ranks.iter().map(|rank| (*rank, self.notices[rank].clone())).collect(),
                ));
            } else if !cleared[next] {
                path.push((next, self.holders(next)?));
            }
        }
        Ok(None)
    }

    /// Says whom `peer` waits for in turn, and so on as far as the rank that waits for nobody.
    pub(super) fn trace(mut self, mut peer: usize) -> Result<String> {
        let (mut rank, mut seen, mut text) = (self.link.rank(), Vec::new(), String::new());
        while !seen.contains(&peer) && self.holders(rank)?.contains(&peer) {
            let notice = &self.notices[&peer];
            let Some(next) = notice.awaited().next() else { break };
            let _ = write!(text, "; rank {peer} waits for rank {next} in {}", notice.call());
            seen.push(rank);
            (rank, peer) = (peer, next);
        }
        if !seen.is_empty() && !seen.contains(&peer) {
            let _ = write!(text, "; rank {peer} makes no progress");
        }
        Ok(text)
    }

    fn read(&mut self, rank: usize) -> Result<&Notice> {
        if !self.notices.contains_key(&rank) {
            let mut notice = Notice::blank(self.link.size());
            self.link.read_notice(rank, &mut notice.0)?;
            self.notices.insert(rank, notice);
        }
        Ok(&self.notices[&rank])
    }

    /// The peers that must end a wait of their own before `rank` can end its.
    fn holders(&mut self, rank: usize) -> Result<Vec<usize>> {
        let mut peers = Vec::from_iter(self.notices[&rank].awaited());
        peers.iter().try_for_each(|&peer| self.read(peer).map(drop))?;
        let window = self.link.window();
        peers.retain(|&peer| {
            holds_up((peer, &self.notices[&peer]), (rank, &self.notices[&rank]), window)
        });
        Ok(peers)
    }
}

pub(super) fn describe(circle: &Chain) -> String {
    let next = circle.iter().cycle().skip(1);
    let waits = circle.iter().zip(next).map(|((rank, notice), (peer, _))| {
        format!("rank {rank} waits for rank {peer} in {}", notice.call())
    });
    format!("ranks disagree, and wait in a circle: {}", Vec::from_iter(waits).join("; "))
}

fn holds_up((peer, theirs): (usize, &Notice), (rank, own): (usize, &Notice), window: u64) -> bool {
    let nothing_comes = own.awaits(peer, Way::In)
        && !theirs.awaits(rank, Way::Out)
        && own.packets(peer, Way::In) == theirs.packets(rank, Way::Out);
    let no_room = own.awaits(peer, Way::Out)
        && !theirs.awaits(rank, Way::In)
        && own.packets(peer, Way::Out).saturating_sub(theirs.packets(rank, Way::In)) >= window;
    theirs.awaited().next().is_some() && (nothing_comes || no_room)
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn a_wait_that_a_packet_on_its_way_will_end_is_not_held_up() {
        // Rank 0 has sent 5 packets to rank 1 and taken 3. Rank 1 waits for rank 2, if at all.
        let held = |way, packets, awaited: &[_]| {
            let own = Notice::new(&Signature::zeroed(), &[[0, 0], [5, 3], [0, 0]], &[(1, way)]);
            let theirs = Notice::new(&Signature::zeroed(), &[packets, [0, 0], [0, 0]], awaited);
            holds_up((1, &theirs), (0, &own), 2)
        };
        let elsewhere = (2, Way::In);
        assert!(held(Way::In, [3, 0], &[elsewhere]) && held(Way::Out, [0, 3], &[elsewhere]));
        assert!(!held(Way::In, [3, 0], &[]), "it is only slow");
        assert!(!held(Way::In, [4, 0], &[elsewhere]), "it has sent the packet");
        assert!(!held(Way::In, [2, 0], &[elsewhere]), "its notice is out of date");
        assert!(!held(Way::In, [3, 0], &[elsewhere, (0, Way::Out)]), "it is sending");
        assert!(!held(Way::Out, [0, 4], &[elsewhere]), "there is room");
        assert!(!held(Way::Out, [0, 3], &[elsewhere, (0, Way::In)]), "it is receiving");
    }
}
