//! A group of ranks: it signs each collective, and picks an algorithm for its size.
//!
//! No rank finishes a collective before it has heard from every other, directly or through ranks
//! that checked the signature. Sums add a host's terms in rank order, and then those of the hosts.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use oarlock_core::spmd::{Combine, Communicator, Site};
use oarlock_core::{Result, ensure};
use oarlock_kernels::{Array, DType, Device};

use super::arguments::{Arguments, Messages};
use super::call::{Call, Endpoint, Message, PerPeer};
use super::large::Rounds;
use super::sequence::{Handshake, Runs, Sequences};
use super::signature::{Kind, Signature, digest};
use super::small::{self, Tree};
use super::topology::{Topology, others};
use super::{Link, Properties, failure, fold, heartbeat, lock};

pub(crate) struct Group {
    job: Arc<Job>,
    /// Each member's rank in the job.
    members: Arc<[usize]>,
    topology: Topology,
    rank: usize,
    id: u32,
    collectives: AtomicU64,
    /// The digest of the next call's global shapes and placements.
    subject: AtomicU32,
    sequences: Mutex<Sequences>,
}

/// What all of a rank's groups share.
struct Job {
    endpoint: Arc<Mutex<Endpoint>>,
    link: Properties,
    device: Device,
    runs: Mutex<Runs>,
}

impl Group {
    /// All the job's ranks. A wait fails once the peer has made no progress for `timeout`.
    pub(crate) fn world(link: Box<dyn Link>, device: Device, timeout: Duration) -> Group {
        let properties = link.properties();
        let (members, rank) = ((0..properties.size()).collect(), properties.rank);
        let endpoint = Arc::new(Mutex::new(Endpoint::new(link, timeout)));
        let job = Job { endpoint, link: properties, device, runs: Mutex::default() };
        Group::new(Arc::new(job), members, rank)
    }

    fn new(job: Arc<Job>, members: Arc<[usize]>, rank: usize) -> Group {
        let topology = Topology::new(&members, rank, &job.link.hosts);
        let id = digest(&members) as u32;
        let (collectives, subject, sequences) = Default::default();
        Group { job, members, topology, rank, id, collectives, subject, sequences }
    }

    /// From now on, this process tells its peers of its progress, and ends itself if it hangs.
    pub(crate) fn start_heartbeat(&self, timeout: Duration) -> Result<()> {
        heartbeat::start(self.job.endpoint.clone(), self.members[self.rank], timeout)
    }

    /// From now on, this process ends itself if a peer disagrees or stalls in a call for which
    /// [`agree`](Group::agree) has not waited. The flag is set while a peer has yet to make one.
    pub(crate) fn watch_skipped(&self, timeout: Duration) -> Result<Arc<AtomicBool>> {
        let is_ahead = Arc::<AtomicBool>::default();
        heartbeat::watch_skipped(self.job.endpoint.clone(), is_ahead.clone(), timeout)?;
        Ok(is_ahead)
    }

    /// Tells any thread whether a rank of the job has exited. It says no while a call has the link.
    pub(crate) fn exits(&self) -> impl Fn(usize) -> bool + Send + Sync + use<> {
        let endpoint = self.job.endpoint.clone();
        move |peer| endpoint.try_lock().is_ok_and(|mut endpoint| endpoint.has_exited(peer))
    }

    /// Each member's rank in the job.
    pub(crate) fn members(&self) -> &[usize] {
        &self.members
    }

    pub(crate) fn device(&self) -> &Device {
        &self.job.device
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
        let members = members.iter().map(|&member| self.members[member]).collect();
        Ok(Group::new(self.job.clone(), members, rank))
    }

    /// Returns once every member has said that it is in the same collective, or at once if all have
    /// said that they expect it next. No elements move.
    pub(crate) fn agree(
        &self,
        kind: Kind,
        dtype: DType,
        elements: usize,
        layout: &[usize],
        site: Site,
    ) -> Result<()> {
        let signature = self.sign(kind, dtype, elements, site).with_layout(layout);
        let (run, mut sequences) = (lock(&self.job.runs).current(), lock(&self.sequences));
        let Some(Handshake { displaced, digest }) = sequences.check(signature.unnumbered(), run)
        else {
            return self.endpoint()?.skip(signature, &self.members);
        };
        // These are the greatest of all only if every rank has the same digest.
        let (own, fold) = ([digest, !digest], fold::select(DType::I64, Combine::Max)?);
        let mut greatest = own;
        let result = self.call(signature, |call| {
            call.displaced = displaced;
            small::all_reduce(call, &self.topology, fold, bytemuck::cast_slice_mut(&mut greatest))
        });
        if greatest != own {
            sequences.forget();
        }
        result
    }

    /// Tells each receiver what it will be sent, and checks what each sender says. No elements move.
    pub(crate) fn agree_on_messages(&self, messages: Messages, site: Site) -> Result<()> {
        let Messages { kind, dtype, sends, receives } = messages;
        let to = sends.iter().map(|(to, array)| self.message(*to, array.len(), &[][..]));
        let from = receives.iter().map(|&(from, count)| self.message(from, count, &mut [][..]));
        self.call(self.sign(kind, dtype, 0, site), |call| {
            call.transfer(to.collect(), from.collect())
        })
    }

    fn send_and_receive(&self, messages: Messages, site: Site) -> Result<Vec<Array>> {
        let Messages { kind, dtype, sends, receives } = messages;
        let mut results = self.arguments().exchange(messages)?;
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

    fn sign(&self, kind: Kind, dtype: DType, elements: usize, site: Site) -> Signature {
        let mut signature = Signature::new(kind, dtype, site).with_elements(elements);
        (signature.group, signature.subject) = (self.id, self.subject.swap(0, Ordering::Relaxed));
        // Only some ranks take part in an exchange, so it is not counted.
        if kind != Kind::Exchange {
            signature.sequence = self.collectives.fetch_add(1, Ordering::Relaxed) + 1;
        }
        signature
    }

    fn call(&self, signature: Signature, body: impl FnOnce(&mut Call) -> Result<()>) -> Result<()> {
        let peers: PerPeer<usize> =
            others(&self.members, self.rank).map(|(_, &peer)| peer).collect();
        self.endpoint()?.call(signature, &peers, body)
    }

    fn endpoint(&self) -> Result<MutexGuard<'_, Endpoint>> {
        self.job.endpoint.lock().map_err(|_| failure("an earlier collective panicked"))
    }

    /// Whether the back end's own collectives take a sum between hosts.
    fn is_for_library(&self, call: &mut Call, dtype: DType, bytes: usize) -> bool {
        call.has_library_sums()
            && matches!(dtype, DType::F32 | DType::F64)
            && self.topology.is_grid()
            && !self.is_small(bytes)
    }

    /// Whether a sum of this many bytes is faster if each rank gathers all of its terms.
    fn is_small(&self, bytes: usize) -> bool {
        let width = self.topology.width();
        small::suits(bytes.saturating_mul(width - 1), width)
    }

    fn message<Bytes>(&self, rank: usize, elements: usize, bytes: Bytes) -> Message<Bytes> {
        Message { peer: self.members[rank], elements, bytes }
    }

    fn arguments(&self) -> Arguments<'_> {
        Arguments { rank: self.rank, size: self.size(), device: &self.job.device }
    }
}

impl Communicator for Group {
    fn backend(&self) -> &'static str {
        self.job.link.backend
    }

    /// Over shared memory, a collective is copies and sums by the cores that kernels need.
    fn gains_from_thread(&self) -> bool {
        self.job.link.backend == "mpi"
    }

    /// Within one host, MPI too only copies, so gathering ahead would cost memory and time.
    fn overlaps(&self) -> bool {
        self.gains_from_thread() && self.job.link.hosts.windows(2).any(|it| it[0] != it[1])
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

    fn enter_graph(&self, id: usize) {
        lock(&self.job.runs).enter(id);
    }

    fn leave_graph(&self) {
        lock(&self.job.runs).leave();
    }

    /// Sends nothing: ranks that disagree on the members find out in their first collective.
    fn split(&self, members: &[usize], _site: Site) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(self.sub_group(members)?))
    }

    fn barrier(&self, site: Site) -> Result<()> {
        self.call(self.sign(Kind::Barrier, DType::U8, 0, site), |call| {
            small::meet(call, &self.topology)
        })
    }

    fn any(&self, flag: bool, site: Site) -> Result<bool> {
        let (fold, mut any) = (fold::select(DType::U8, Combine::Max)?, [u8::from(flag)]);
        if self.size() > 1 {
            self.call(self.sign(Kind::Any, DType::U8, 1, site), |call| {
                small::all_reduce(call, &self.topology, fold, &mut any)
            })?;
        }
        Ok(any != [0])
    }

    fn broadcast(&self, mut data: Array, root: usize, site: Site) -> Result<Array> {
        self.arguments().broadcast(&data, root)?;
        let (dtype, elements) = (data.dtype(), data.len());
        let tree = Tree::across_hosts(&self.topology, root);
        if self.rank != root && data.host_bytes_mut().is_err() {
            data = Array::scratch(&self.job.device, dtype, data.shape())?;
        }
        self.call(
            self.sign(Kind::Broadcast, dtype, elements, site).with_layout(&[root]),
            |call| {
                small::meet(call, &self.topology)?;
                match self.rank == root {
                    true => tree.send(call, data.host_bytes()?),
                    false => tree.pass_on(call, data.host_bytes_mut()?),
                }
            },
        )?;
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
        self.call(signature, |call| {
            let topology = &self.topology;
            if combine == Combine::Sum && self.is_for_library(call, dtype, bytes.len()) {
                Rounds::new(call, topology).library_all_reduce(fold, bytes, dtype)
            } else if ranks == 2 {
                Rounds::new(call, topology).all_reduce_pair(&self.members, fold, bytes)
            } else if self.is_small(bytes.len()) {
                small::all_reduce(call, topology, fold, bytes)
            } else {
                Rounds::new(call, topology).all_reduce(fold, bytes, dtype.size())
            }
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
        let signature = self.sign(Kind::ReduceScatter, dtype, data.len(), site).with_layout(counts);
        self.call(signature, |call| {
            if self.is_for_library(call, dtype, bytes.len()) {
                let rounds = Rounds::new(call, &self.topology);
                return rounds.library_reduce_scatter(fold, (bytes, dtype), &ranges, out);
            } else if call.is_one_step(self.size()) || !self.is_small(bytes.len()) {
                return Rounds::new(call, &self.topology).reduce_scatter(fold, bytes, &ranges, out);
            }
            let mut all = data.clone().into_writable()?;
            small::all_reduce(call, &self.topology, fold, all.host_bytes_mut()?)?;
            out.copy_from_slice(&all.host_bytes()?[ranges[self.rank].clone()]);
            Ok(())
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
        self.call(signature, |call| {
            if !call.is_one_step(self.size()) && small::suits(out.len(), self.size()) {
                small::all_gather(call, &self.members, me, own, out, |rank| ranges[rank].clone())
            } else {
                Rounds::new(call, &self.topology).all_gather(own, &ranges, out)
            }
        })?;
        Ok(result)
    }

    fn all_to_all(&self, pieces: &[Array], counts: &[usize], site: Site) -> Result<Vec<Array>> {
        self.arguments().all_to_all(pieces, counts, |it| self.send_and_receive(it, site))
    }

    fn exchange(
        &self,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        site: Site,
    ) -> Result<Vec<Array>> {
        self.send_and_receive(Messages { kind: Kind::Exchange, dtype, sends, receives }, site)
    }
}
