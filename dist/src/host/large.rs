//! Collectives that move the fewest bytes, for data so large that bandwidth counts most.
//!
//! Each rank owns a piece of the vector, and has a proxy on every other host. A proxy folds its
//! host's terms of that piece before they leave, and hands the piece out when it comes. So data
//! crosses between two hosts once, however many ranks they have.
//!
//! The work goes in rounds of one packet for each piece. Between hosts, a round is received a few
//! rounds after it is sent, so that the network stays busy while the ranks copy and fold.

use std::ops::Range;

use oarlock_core::Result;
use oarlock_kernels::DType;

use super::call::{Call, PerPeer, part};
use super::fold::Fold;
use super::small::meet;
use super::topology::{Host, Topology, others};

/// One collective's rounds.
pub(super) struct Rounds<'a, 'b> {
    call: &'a mut Call<'b>,
    topology: &'a Topology,
    packet: usize,
    /// The rounds from a send to its receive.
    lag: usize,
    /// Holds a proxy's fold. Words keep it aligned.
    scratch: Vec<u64>,
}

impl<'a, 'b> Rounds<'a, 'b> {
    pub(super) fn new(call: &'a mut Call<'b>, topology: &'a Topology) -> Rounds<'a, 'b> {
        // An all-reduce has two phases under way, and a stream must hold the packets of both.
        let lag = if topology.hosts.len() > 1 { (call.properties().depth - 1) / 2 } else { 0 };
        Rounds { packet: call.properties().packet_bytes, call, topology, lag, scratch: Vec::new() }
    }

    /// Two ranks swap their terms, which takes one phase and no more bytes than two would.
    pub(super) fn all_reduce_pair(self, pair: &[usize], fold: Fold, data: &mut [u8]) -> Result<()> {
        let peer = pair[usize::from(pair[0] == self.topology.proxies[self.topology.host])];
        let total = data.len();
        for [sent, folded] in self.schedule(total.div_ceil(self.packet)) {
            let chunk = |round| part(0..total, self.packet, round);
            if let Some(round) = sent {
                self.call.send(peer, &data[chunk(round)])?;
            }
            if let Some(round) = folded {
                self.call.fold(pair, fold, None, &mut data[chunk(round)])?;
            }
        }
        Ok(())
    }

    /// A reduce-scatter and an all-gather of one chunk at a time, while it is in the cache.
    pub(super) fn all_reduce(mut self, fold: Fold, data: &mut [u8], item: usize) -> Result<()> {
        let ((rounds, piece), me) = (self.chunks(data.len(), item), self.me());
        let pieces = |round| move |member| piece(round, member);
        for [sent, folded, gathered] in self.schedule(rounds) {
            if let Some(round) = sent {
                self.send_remote_terms(fold, data, pieces(round))?;
            }
            if let Some(piece) = folded.map(pieces) {
                self.send_to_local_ranks(&self.topology.local().members, data, piece)?;
                self.fold_terms(fold, None, &mut data[piece(me)])?;
                self.send_to_proxies(&data[piece(me)])?;
            }
            if let Some(round) = gathered {
                self.gather(data, pieces(round))?;
            }
        }
        Ok(())
    }

    /// `ranges` says where each member's piece lies in `data`.
    pub(super) fn reduce_scatter(
        mut self,
        fold: Fold,
        data: &[u8],
        ranges: &[Range<usize>],
        out: &mut [u8],
    ) -> Result<()> {
        let (packet, me) = (self.packet, self.me());
        let pieces = |round| move |member: usize| part(ranges[member].clone(), packet, round);
        for [sent, folded] in self.schedule(self.rounds_for(ranges)) {
            if let Some(round) = sent {
                self.send_remote_terms(fold, data, pieces(round))?;
            }
            if let Some(round) = folded {
                let (piece, to) = (pieces(round), part(0..out.len(), packet, round));
                self.send_to_local_ranks(&self.topology.local().members, data, piece)?;
                self.fold_terms(fold, Some(&data[piece(me)]), &mut out[to])?;
            }
        }
        Ok(())
    }

    /// `ranges` says where each member's piece lies in `out`.
    pub(super) fn all_gather(
        mut self,
        own: &[u8],
        ranges: &[Range<usize>],
        out: &mut [u8],
    ) -> Result<()> {
        let (packet, me) = (self.packet, self.me());
        let pieces = |round| move |member: usize| part(ranges[member].clone(), packet, round);
        for [sent, gathered] in self.schedule(self.rounds_for(ranges)) {
            if let Some(round) = sent {
                let chunk = &own[part(0..own.len(), packet, round)];
                self.send_to_proxies(chunk)?;
                out[pieces(round)(me)].copy_from_slice(chunk);
            }
            if let Some(round) = gathered {
                self.gather(out, pieces(round))?;
            }
        }
        Ok(())
    }

    /// [`all_reduce`](Rounds::all_reduce), with the library's own sum among each piece's proxies.
    pub(super) fn library_all_reduce(
        mut self,
        fold: Fold,
        data: &mut [u8],
        dtype: DType,
    ) -> Result<()> {
        let (topology, (rounds, piece)) = (self.topology, self.chunks(data.len(), dtype.size()));
        meet(self.call, topology)?;
        for piece in (0..rounds).map(|round| move |member| piece(round, member)) {
            let bytes = self.fold_for_proxies(fold, data, piece)?.iter().sum();
            let mut sums = &mut bytemuck::cast_slice_mut(&mut self.scratch)[..bytes];
            self.call.library_sum(&topology.proxies, dtype, (sums, bytes), None)?;
            for own in topology.hosts.iter().map(|host| piece(host.members[topology.place])) {
                let (sum, rest) = sums.split_at_mut(own.len());
                data[own].copy_from_slice(sum);
                sums = rest;
            }
            topology
                .hosts
                .iter()
                .try_for_each(|it| self.share_locally(&it.members, data, piece))?;
        }
        meet(self.call, topology)
    }

    /// [`reduce_scatter`](Rounds::reduce_scatter), with the library's own sum likewise.
    pub(super) fn library_reduce_scatter(
        mut self,
        fold: Fold,
        (data, dtype): (&[u8], DType),
        ranges: &[Range<usize>],
        out: &mut [u8],
    ) -> Result<()> {
        let (topology, packet) = (self.topology, self.packet);
        meet(self.call, topology)?;
        for round in 0..self.rounds_for(ranges) {
            let piece = |member: usize| part(ranges[member].clone(), packet, round);
            let sizes = self.fold_for_proxies(fold, data, piece)?;
            let terms = &mut bytemuck::cast_slice_mut(&mut self.scratch)[..sizes.iter().sum()];
            let own = part(0..out.len(), packet, round);
            self.call.library_sum(&topology.proxies, dtype, (terms, own.len()), Some(&sizes))?;
            out[own.clone()].copy_from_slice(&terms[..own.len()]);
        }
        meet(self.call, topology)
    }

    /// Folds this host's terms of each proxy's piece into the scratch, one after another, and
    /// returns their sizes. The hosts must have equally many ranks.
    fn fold_for_proxies(
        &mut self,
        fold: Fold,
        data: &[u8],
        piece: impl Fn(usize) -> Range<usize>,
    ) -> Result<PerPeer<usize>> {
        let (topology, mut sizes) = (self.topology, PerPeer::new());
        for Host { members, .. } in &topology.hosts {
            self.send_to_local_ranks(members, data, &piece)?;
            let (term, start) =
                (&data[piece(members[topology.place])], sizes.iter().sum::<usize>());
            let folded = room(&mut self.scratch, start..start + term.len());
            self.call.fold(&topology.local().ranks, fold, Some(term), folded)?;
            sizes.push(term.len());
        }
        Ok(sizes)
    }

    /// The rounds of an all-reduce of `total` bytes, and the piece of a round that a member owns.
    /// Each round's chunk is cut evenly, into at most a packet of elements of `item` bytes.
    fn chunks(
        &self,
        total: usize,
        item: usize,
    ) -> (usize, impl Fn(usize, usize) -> Range<usize> + Copy + use<>) {
        let ranks: usize = self.topology.hosts.iter().map(|host| host.ranks.len()).sum();
        let step = self.packet * ranks;
        let piece = move |round, member| {
            let chunk = part(0..total, step, round);
            part(chunk.clone(), chunk.len().div_ceil(ranks).next_multiple_of(item), member)
        };
        (total.div_ceil(step), piece)
    }

    /// This rank in the group.
    fn me(&self) -> usize {
        self.topology.local().members[self.topology.place]
    }

    fn rounds_for(&self, ranges: &[Range<usize>]) -> usize {
        ranges.iter().map(Range::len).max().unwrap_or(0).div_ceil(self.packet)
    }

    /// At each step, the round that each of `N` phases is in, if any. There is at least one round,
    /// so that ranks compare their signatures.
    fn schedule<const N: usize>(
        &self,
        rounds: usize,
    ) -> impl Iterator<Item = [Option<usize>; N]> + use<N> {
        let (rounds, lag) = (rounds.max(1), self.lag);
        (0..rounds + (N - 1) * lag).map(move |step| {
            std::array::from_fn(|phase| step.checked_sub(phase * lag).filter(|&it| it < rounds))
        })
    }

    /// Folds this host's terms of the pieces that other hosts own, and sends them to their owners.
    fn send_remote_terms(
        &mut self,
        fold: Fold,
        data: &[u8],
        piece: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let (topology, local) = (self.topology, &self.topology.local().ranks);
        for (members, ranks) in batches(topology) {
            self.send_to_local_ranks(members, data, &piece)?;
            let Some(&member) = members.get(topology.place) else { continue };
            let mut term = &data[piece(member)];
            if local.len() > 1 {
                let folded = room(&mut self.scratch, 0..term.len());
                self.call.fold(local, fold, Some(term), folded)?;
                term = folded;
            }
            self.call.send(ranks[topology.place], term)?;
        }
        Ok(())
    }

    /// Sends the rank at each place on this host the piece of the member at that place in `members`.
    fn send_to_local_ranks(
        &mut self,
        members: &[usize],
        data: &[u8],
        piece: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        (self.topology.local_peers().filter(|it| it.0 < members.len()))
            .try_for_each(|(place, peer)| self.call.send(peer, &data[piece(members[place])]))
    }

    /// Folds this rank's piece: first its host's terms, then those of the hosts. Its own term is
    /// `own`, or else what `out` holds.
    fn fold_terms(&mut self, fold: Fold, mut own: Option<&[u8]>, out: &mut [u8]) -> Result<()> {
        let phases = [&self.topology.local().ranks, &self.topology.proxies];
        (phases.into_iter().filter(|ranks| ranks.len() > 1))
            .try_for_each(|ranks| self.call.fold(ranks, fold, own.take(), out))
    }

    fn send_to_proxies(&mut self, own: &[u8]) -> Result<()> {
        others(&self.topology.proxies, self.topology.host)
            .try_for_each(|(_, &proxy)| self.call.send(proxy, own))
    }

    /// Fills in all pieces but this rank's own, which is in place.
    fn gather(&mut self, out: &mut [u8], piece: impl Fn(usize) -> Range<usize>) -> Result<()> {
        let topology = self.topology;
        self.share_locally(&topology.local().members, out, &piece)?;
        for (members, ranks) in batches(topology) {
            if let Some(&member) = members.get(topology.place) {
                self.call.receive(ranks[topology.place], &mut out[piece(member)])?;
            }
            self.share_locally(members, out, &piece)?;
        }
        Ok(())
    }

    /// The rank at each place on this host holds the piece of the member at that place in `members`.
    fn share_locally(
        &mut self,
        members: &[usize],
        out: &mut [u8],
        piece: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let topology = self.topology;
        if let Some(held) = members.get(topology.place).map(|&member| &out[piece(member)]) {
            topology.local_peers().try_for_each(|(_, peer)| self.call.send(peer, held))?;
        }
        (topology.local_peers().filter(|it| it.0 < members.len()))
            .try_for_each(|(place, peer)| self.call.receive(peer, &mut out[piece(members[place])]))
    }
}

/// These bytes of the words, which grow to hold them.
fn room(words: &mut Vec<u64>, bytes: Range<usize>) -> &mut [u8] {
    words.resize(words.len().max(bytes.end.div_ceil(size_of::<u64>())), 0);
    &mut bytemuck::cast_slice_mut(words)[bytes]
}

/// The ranks of the other hosts, in the group and in the job, as many at a time as this host has.
/// The proxy of each is the rank that has its place here.
fn batches(topology: &Topology) -> impl Iterator<Item = (&[usize], &[usize])> {
    let size = topology.local().ranks.len();
    topology.remote().flat_map(move |host| host.members.chunks(size).zip(host.ranks.chunks(size)))
}
