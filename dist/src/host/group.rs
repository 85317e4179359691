//! The collectives.
//!
//! In each of them every rank sends at least one packet to every other, so all ranks see a
//! disagreement. Each element crosses between two ranks at most twice, whatever their number.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oarlock_core::Result;
use oarlock_core::spmd::{Combine, Communicator, Site};
use oarlock_kernels::{Array, DType, Device};

use super::arguments::{Arguments, ensure};
use super::call::{Call, Endpoint, Message, PerPeer};
use super::signature::{Kind, Signature, digest};
use super::{Link, failure, fold, heartbeat};

/// Below this many bytes sent by a rank, an all-reduce saves a step by sending all to everyone.
const ONE_STEP_BYTES: usize = 32 << 10;

pub(crate) struct Group {
    endpoint: Arc<Mutex<Endpoint>>,
    backend: &'static str,
    device: Device,
    /// Each member's rank in the job.
    members: Vec<usize>,
    rank: usize,
    id: u32,
    collectives: AtomicU64,
    /// The digest of the next call's global shapes and placements.
    subject: AtomicU32,
}

impl Group {
    /// All the job's ranks. A wait fails once the peer has made no progress for `timeout`.
    pub(crate) fn world(link: Box<dyn Link>, device: Device, timeout: Duration) -> Group {
        let members: Vec<usize> = (0..link.size()).collect();
        Group {
            backend: link.backend(),
            rank: link.rank(),
            endpoint: Arc::new(Mutex::new(Endpoint::new(link, timeout))),
            device,
            id: digest(&members),
            members,
            collectives: AtomicU64::new(0),
            subject: AtomicU32::new(0),
        }
    }

    /// From now on, this process tells its peers of its progress, and ends itself if it hangs.
    pub(crate) fn start_heartbeat(&self, timeout: Duration) -> Result<()> {
        heartbeat::start(self.endpoint.clone(), self.members[self.rank], timeout)
    }

    /// Each member's rank in the job.
    pub(crate) fn members(&self) -> &[usize] {
        &self.members
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn sub_group(&self, members: &[usize]) -> Result<Group> {
        let (me, ranks) = (self.rank, self.size());
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        ensure!(
            sorted.is_sorted_by(|a, b| a < b)
                && sorted.contains(&me)
                && sorted.last() < Some(&ranks),
            "{members:?} is not a sub-group that rank {me} of {ranks} can join"
        );
        let rank = members.iter().take_while(|&&member| member != me).count();
        let members: Vec<usize> = members.iter().map(|&member| self.members[member]).collect();
        Ok(Group {
            endpoint: self.endpoint.clone(),
            backend: self.backend,
            device: self.device.clone(),
            id: digest(&members),
            members,
            rank,
            collectives: AtomicU64::new(0),
            subject: AtomicU32::new(0),
        })
    }

    /// Returns once every member has said that it is in the same collective. No elements move.
    pub(crate) fn agree(
        &self,
        kind: Kind,
        dtype: DType,
        elements: usize,
        layout: &[usize],
        site: Site,
    ) -> Result<()> {
        self.call(self.sign(kind, dtype, elements, site).with_layout(layout), |call| {
            self.peers().try_for_each(|(_, peer)| call.send(peer, &[]))?;
            self.peers().try_for_each(|(_, peer)| call.receive(peer, &mut []))
        })
    }

    /// Tells each receiver what it will be sent, and checks what each sender says. No elements move.
    pub(crate) fn agree_on_messages(
        &self,
        kind: Kind,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        site: Site,
    ) -> Result<()> {
        let to = sends.iter().map(|(to, array)| self.message(*to, array.len(), &[][..]));
        let from = receives.iter().map(|&(from, count)| self.message(from, count, &mut [][..]));
        self.call(self.sign(kind, dtype, 0, site), |call| {
            call.transfer(to.collect(), from.collect())
        })
    }

    /// The sends and receives of an exchange or an all-to-all.
    fn send_and_receive(
        &self,
        kind: Kind,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        site: Site,
    ) -> Result<Vec<Array>> {
        let mut results = self.arguments().exchange(dtype, sends, receives)?;
        let (mut to, mut from) = (PerPeer::new(), PerPeer::new());
        for (rank, array) in sends {
            to.push(self.message(*rank, array.len(), array.host_bytes()?));
        }
        for (&(rank, elements), array) in receives.iter().zip(&mut results) {
            from.push(self.message(rank, elements, array.host_bytes_mut()?));
        }
        self.call(self.sign(kind, dtype, 0, site), |call| call.transfer(to, from))?;
        Ok(results)
    }

    /// The other members, as ranks in the group and in the job. Each rank starts at its successor.
    fn peers(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.rank + 1..self.size()).chain(0..self.rank).map(|rank| (rank, self.members[rank]))
    }

    fn sign(&self, kind: Kind, dtype: DType, elements: usize, site: Site) -> Signature {
        // Only some ranks take part in an exchange, so it is not counted.
        let sequence = match kind {
            Kind::Exchange => 0,
            _ => self.collectives.fetch_add(1, Ordering::Relaxed) + 1,
        };
        let subject = self.subject.swap(0, Ordering::Relaxed);
        let signature = Signature::new(kind, self.id, dtype).with_subject(subject);
        signature.with_elements(elements).at(sequence, site)
    }

    fn call(&self, signature: Signature, body: impl FnOnce(&mut Call) -> Result<()>) -> Result<()> {
        let peers: PerPeer<usize> = self.peers().map(|(_, peer)| peer).collect();
        let mut endpoint =
            self.endpoint.lock().map_err(|_| failure("an earlier collective panicked"))?;
        endpoint.call(signature, &peers, body)
    }

    fn message<Bytes>(&self, rank: usize, elements: usize, bytes: Bytes) -> Message<Bytes> {
        Message { peer: self.members[rank], elements, bytes }
    }

    fn arguments(&self) -> Arguments<'_> {
        Arguments { rank: self.rank, size: self.size(), device: &self.device }
    }
}

impl Communicator for Group {
    fn backend(&self) -> &'static str {
        self.backend
    }

    /// Over shared memory, a collective is copies and sums by the cores that kernels need.
    fn gains_from_thread(&self) -> bool {
        self.backend == "mpi"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    fn set_subject(&self, digest: u32) {
        self.subject.store(digest, Ordering::Relaxed);
    }

    /// Sends nothing: ranks that disagree on the members find out in their first collective.
    fn split(&self, members: &[usize], _site: Site) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(self.sub_group(members)?))
    }

    fn barrier(&self, site: Site) -> Result<()> {
        self.agree(Kind::Barrier, DType::U8, 0, &[], site)
    }

    fn any(&self, flag: bool, site: Site) -> Result<bool> {
        let (fold, mut any) = (fold::select(DType::U8, Combine::Max)?, [u8::from(flag)]);
        if self.size() > 1 {
            self.call(self.sign(Kind::Any, DType::U8, 1, site), |call| {
                self.peers().try_for_each(|(_, peer)| call.send(peer, &any))?;
                call.fold(&self.members, fold, None, &mut any)
            })?;
        }
        Ok(any != [0])
    }

    fn broadcast(&self, mut data: Array, root: usize, site: Site) -> Result<Array> {
        self.arguments().broadcast(&data, root)?;
        let (dtype, elements) = (data.dtype(), data.len());
        let (mut sent, mut received): (&[u8], &mut [u8]) = Default::default();
        if self.rank == root {
            sent = data.host_bytes()?;
        } else {
            if data.host_bytes_mut().is_err() {
                data = Array::scratch(&self.device, dtype, data.shape())?;
            }
            received = data.host_bytes_mut()?;
        }
        let sends = self.peers().map(|(rank, _)| self.message(rank, elements, sent)).collect();
        let mut room = |rank| if rank == root { std::mem::take(&mut received) } else { &mut [] };
        let receives =
            self.peers().map(|(rank, _)| self.message(rank, elements, room(rank))).collect();
        let signature = self.sign(Kind::Broadcast, dtype, elements, site).with_layout(&[root]);
        self.call(signature, |call| call.transfer(sends, receives))?;
        Ok(data)
    }

    fn all_reduce(&self, data: Array, combine: Combine, site: Site) -> Result<Array> {
        self.arguments().reduce(&data, combine)?;
        let (dtype, ranks) = (data.dtype(), self.size());
        let fold = fold::select(dtype, combine)?;
        if ranks == 1 {
            return Ok(data);
        }
        let mut data = data.into_writable()?;
        let signature = self.sign(Kind::all_reduce(combine), dtype, data.len(), site);
        let bytes = data.host_bytes_mut()?;
        let total = bytes.len();
        // Between two ranks, one step moves no more bytes than two.
        if ranks == 2 || total * (ranks - 1) <= ONE_STEP_BYTES {
            self.call(signature, |call| {
                let packet = call.packet_bytes();
                (0..rounds(total, packet)).try_for_each(|round| {
                    let chunk = &mut bytes[part(0..total, packet, round)];
                    self.peers().try_for_each(|(_, peer)| call.send(peer, chunk))?;
                    call.fold(&self.members, fold, None, chunk)
                })
            })?;
            return Ok(data);
        }
        // A reduce-scatter and an all-gather of one chunk at a time, while it is in the cache.
        self.call(signature, |call| {
            bytes.chunks_mut(call.packet_bytes() * ranks).try_for_each(|chunk| {
                let length = chunk.len();
                let share = length.div_ceil(ranks).next_multiple_of(dtype.size());
                let piece = |rank| part(0..length, share, rank);
                self.peers().try_for_each(|(rank, peer)| call.send(peer, &chunk[piece(rank)]))?;
                let own = &mut chunk[piece(self.rank)];
                call.fold(&self.members, fold, None, own)?;
                self.peers().try_for_each(|(_, peer)| call.send(peer, own))?;
                self.peers()
                    .try_for_each(|(rank, peer)| call.receive(peer, &mut chunk[piece(rank)]))
            })
        })?;
        Ok(data)
    }

    fn reduce_scatter(&self, data: &Array, counts: &[usize], site: Site) -> Result<Array> {
        let dtype = data.dtype();
        let ranges = self.arguments().reduce_scatter(data, counts)?;
        let fold = fold::select(dtype, Combine::Sum)?;
        if self.size() == 1 {
            return Ok(data.clone());
        }
        let mut result = self.arguments().vector(dtype, counts[self.rank])?;
        let (bytes, out) = (data.host_bytes()?, result.host_bytes_mut()?);
        let longest = ranges.iter().map(Range::len).max().unwrap_or(0);
        let signature = self.sign(Kind::ReduceScatter, dtype, data.len(), site).with_layout(counts);
        self.call(signature, |call| {
            let packet = call.packet_bytes();
            (0..rounds(longest, packet)).try_for_each(|round| {
                let piece = |rank: usize| &bytes[part(ranges[rank].clone(), packet, round)];
                self.peers().try_for_each(|(rank, peer)| call.send(peer, piece(rank)))?;
                let to = part(0..out.len(), packet, round);
                call.fold(&self.members, fold, Some(piece(self.rank)), &mut out[to])
            })
        })?;
        Ok(result)
    }

    fn all_gather(&self, piece: &Array, counts: &[usize], site: Site) -> Result<Array> {
        let (dtype, me) = (piece.dtype(), self.rank);
        let ranges = self.arguments().all_gather(piece, counts)?;
        if self.size() == 1 {
            return Ok(piece.clone());
        }
        let mut result = self.arguments().vector(dtype, counts.iter().sum())?;
        let signature = self.sign(Kind::AllGather, dtype, result.len(), site).with_layout(counts);
        let (own, out) = (piece.host_bytes()?, result.host_bytes_mut()?);
        let longest = ranges.iter().map(Range::len).max().unwrap_or(0);
        self.call(signature, |call| {
            let packet = call.packet_bytes();
            (0..rounds(longest, packet)).try_for_each(|round| {
                let place = |rank: usize| part(ranges[rank].clone(), packet, round);
                let chunk = &own[part(0..own.len(), packet, round)];
                self.peers().try_for_each(|(_, peer)| call.send(peer, chunk))?;
                out[place(me)].copy_from_slice(chunk);
                self.peers().try_for_each(|(rank, peer)| call.receive(peer, &mut out[place(rank)]))
            })
        })?;
        Ok(result)
    }

    fn all_to_all(&self, pieces: &[Array], counts: &[usize], site: Site) -> Result<Vec<Array>> {
        self.arguments().all_to_all(pieces, counts, |dtype, sends, receives| {
            self.send_and_receive(Kind::AllToAll, dtype, sends, receives, site)
        })
    }

    fn exchange(
        &self,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        site: Site,
    ) -> Result<Vec<Array>> {
        self.send_and_receive(Kind::Exchange, dtype, sends, receives, site)
    }
}

/// The packets that carry this many bytes.
fn rounds(bytes: usize, packet: usize) -> usize {
    bytes.div_ceil(packet).max(1)
}

/// The `index`-th stretch of `step` bytes in a range: short at its end, and empty past it.
fn part(range: Range<usize>, step: usize, index: usize) -> Range<usize> {
    let edge = |index| range.end.min(range.start + index * step);
    edge(index)..edge(index + 1)
}
