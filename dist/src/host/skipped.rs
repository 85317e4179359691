//! The calls that a rank has made without a handshake.
//!
//! Two ranks that agree have skipped equally many with each other whenever they meet. Packets and
//! statuses carry that count, so a rank that leaves the agreed sequence is still found out.

use std::collections::VecDeque;
use std::sync::Arc;

use super::sequence::MOST_CALLS;
use super::signature::Signature;

pub(super) struct Skipped {
    /// For each rank of the job, how many of them it is part of.
    counts: Vec<u64>,
    /// The latest, oldest first, each with the members of its group.
    calls: VecDeque<(Signature, Arc<[usize]>)>,
}

impl Skipped {
    pub(super) fn new(ranks: usize) -> Skipped {
        Skipped { counts: vec![0; ranks], calls: VecDeque::new() }
    }

    pub(super) fn add(&mut self, call: Signature, members: &Arc<[usize]>) {
        members.iter().for_each(|&member| self.counts[member] += 1);
        if self.calls.len() == MOST_CALLS {
            self.calls.pop_front();
        }
        self.calls.push_back((call, members.clone()));
    }

    pub(super) fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// The calls that this rank has made and the peer has not, latest first, if the peer has
    /// skipped `count` with this rank.
    pub(super) fn ahead_of(&self, peer: usize, count: u64) -> impl Iterator<Item = &Signature> {
        let shared = self.calls.iter().rev().filter(move |(_, members)| members.contains(&peer));
        shared.take(self.counts[peer].saturating_sub(count) as usize).map(|(call, _)| call)
    }
}
