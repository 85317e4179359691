//! Collectives in which a rank sends O(log n) messages, for data so small that latency counts most.
//!
//! They take a list of ranks in the job, and this rank's place in it.

use std::ops::Range;

use oarlock_core::Result;

use super::call::{Call, Message, PerPeer};
use super::fold::Fold;
use super::topology::{Topology, others};

/// A rank talks to at most this many less one in a step.
const RADIX: usize = 4;

/// What a rank may send in a step before bandwidth counts for more than latency.
const STEP_BYTES: usize = 32 << 10;

/// Whether it is faster for each of these ranks to gather so many bytes by the algorithms here.
pub(super) fn suits(bytes: usize, ranks: usize) -> bool {
    bytes <= STEP_BYTES * distances(ranks).count()
}

/// Returns once every rank is in the call.
pub(super) fn meet(call: &mut Call, topology: &Topology) -> Result<()> {
    all_reduce(call, topology, |_, _| {}, &mut [])
}

/// Folds within each host, then among the hosts, and hands the result out within each host.
pub(super) fn all_reduce(
    call: &mut Call,
    topology: &Topology,
    fold: Fold,
    data: &mut [u8],
) -> Result<()> {
    let (local, place) = (&topology.local().ranks, topology.place);
    fold_among(call, local, place, fold, data)?;
    if topology.hosts.len() == 1 {
        return Ok(());
    }
    if place == 0 {
        fold_among(call, &topology.leaders, topology.host, fold, data)?;
    }
    Tree::new(local, place, 0).pass_on(call, data)
}

/// Every rank gathers all terms and folds them in order, so the bits are those of a large sum.
fn fold_among(
    call: &mut Call,
    ranks: &[usize],
    me: usize,
    fold: Fold,
    data: &mut [u8],
) -> Result<()> {
    let bytes = data.len();
    if ranks.len() == 1 {
        return Ok(());
    } else if call.is_one_step(ranks.len()) && bytes <= call.properties().packet_bytes {
        others(ranks, me).try_for_each(|(_, &peer)| call.send(peer, data))?;
        return call.fold(ranks, fold, None, data);
    }
    // Words keep the terms aligned.
    let mut words = vec![0_u64; (bytes * ranks.len()).div_ceil(size_of::<u64>())];
    let terms = &mut bytemuck::cast_slice_mut(&mut words)[..bytes * ranks.len()];
    let term = |index: usize| index * bytes..(index + 1) * bytes;
    all_gather(call, ranks, me, data, terms, term)?;
    fold(data, &PerPeer::from_iter((0..ranks.len()).map(|index| Some(&terms[term(index)]))));
    Ok(())
}

/// Bruck's algorithm. A rank holds its own piece and then its successors', and each step multiplies
/// their number by the radix. `piece` says where each lies in `out`, one after another.
pub(super) fn all_gather(
    call: &mut Call,
    ranks: &[usize],
    me: usize,
    own: &[u8],
    out: &mut [u8],
    piece: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let (count, total, start, elements) =
        (ranks.len(), out.len(), piece(me).start, call.elements());
    // The bytes of so many pieces, from this rank's on.
    let bytes_of = |pieces: usize| match me + pieces {
        end if end < count => piece(end).start - start,
        end => total - start + piece(end - count).start,
    };
    out[..own.len()].copy_from_slice(own);
    for held in distances(count) {
        let (known, mut rest) = out.split_at_mut(bytes_of(held));
        let (mut sends, mut receives) = (PerPeer::new(), PerPeer::new());
        for distance in (held..count.min(RADIX * held)).step_by(held) {
            let pieces = held.min(count - distance);
            let (to, from) =
                (ranks[(me + count - distance) % count], ranks[(me + distance) % count]);
            let (bytes, later) =
                rest.split_at_mut(bytes_of(distance + pieces) - bytes_of(distance));
            rest = later;
            sends.push(Message { peer: to, elements, bytes: &known[..bytes_of(pieces)] });
            receives.push(Message { peer: from, elements, bytes });
        }
        call.transfer(sends, receives)?;
    }
    out.rotate_right(start);
    Ok(())
}

/// The powers of the radix below this many ranks.
fn distances(ranks: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |it| Some(it * RADIX)).take_while(move |&it| it < ranks)
}

/// A rank's neighbours in the tree of a broadcast.
pub(super) struct Tree {
    parent: Option<usize>,
    children: PerPeer<usize>,
}

impl Tree {
    fn new(ranks: &[usize], me: usize, root: usize) -> Tree {
        let (count, fan_out) = (ranks.len(), RADIX - 1);
        let (node, rank) = ((me + count - root) % count, |node| ranks[(root + node) % count]);
        let children = (fan_out * node + 1..count).take(fan_out).map(rank).collect();
        Tree { parent: node.checked_sub(1).map(|it| rank(it / fan_out)), children }
    }

    /// A tree among the hosts, and one within each. `root` is a rank in the group.
    pub(super) fn across_hosts(topology: &Topology, root: usize) -> Tree {
        let (mut heads, mut first, mut local_root) = (topology.leaders.clone(), 0, 0);
        for (index, host) in topology.hosts.iter().enumerate() {
            if let Some(place) = host.members.iter().position(|&member| member == root) {
                (heads[index], first) = (host.ranks[place], index);
                local_root = if index == topology.host { place } else { 0 };
            }
        }
        let within = Tree::new(&topology.local().ranks, topology.place, local_root);
        if within.parent.is_some() {
            return within;
        }
        let mut tree = Tree::new(&heads, topology.host, first);
        tree.children.extend(within.children);
        tree
    }

    /// The root's part.
    pub(super) fn send(&self, call: &mut Call, data: &[u8]) -> Result<()> {
        call.packets(data.len()).try_for_each(|packet| {
            self.children.iter().try_for_each(|&child| call.send(child, &data[packet.clone()]))
        })
    }

    /// Receives the root's data, and sends each packet on as soon as it has come.
    pub(super) fn pass_on(&self, call: &mut Call, data: &mut [u8]) -> Result<()> {
        call.packets(data.len()).try_for_each(|packet| {
            let packet = &mut data[packet];
            self.parent.iter().try_for_each(|&parent| call.receive(parent, packet))?;
            self.send(call, packet)
        })
    }
}
