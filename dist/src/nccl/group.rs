//! The collectives, as calls into NCCL.
//!
//! NCCL trusts its ranks to make matching calls, and hangs or corrupts memory if they do not. So
//! the hosts compare signatures first, which never waits for a GPU. In a compiled graph that has run
//! before, a group compares all of its calls at once.

use std::panic::Location;
use std::sync::Arc;

use oarlock_core::Result;
use oarlock_core::spmd::{Collective, Combine, Communicator, Site};
use oarlock_kernels::{Array, Binary, DType, Device, Scalar};

use super::api::{self, Action, Op, Span};
use super::queue::Queue;
use crate::host::{self, Arguments, Kind, Messages};

pub(super) struct Group {
    hosts: host::Group,
    /// Every rank of the job, in order. Their communicator carries all sends and receives.
    everyone: Arc<[usize]>,
    device: Device,
    /// A job of one rank has none, and needs no NCCL.
    queue: Option<Arc<Queue>>,
}

impl Group {
    pub(super) fn world(hosts: host::Group, device: Device, queue: Option<Queue>) -> Result<Group> {
        let everyone = hosts.members().into();
        let world = Group { hosts, everyone, device, queue: queue.map(Arc::new) };
        if let Some(queue) = &world.queue {
            world.connect(queue, Location::caller())?;
        }
        Ok(world)
    }

    /// A communicator takes time and GPU memory, so it is made for a group's first collective, and
    /// serves every later group of the same ranks.
    fn connect(&self, queue: &Queue, site: Site) -> Result<()> {
        let members = self.hosts.members();
        if queue.is_connected(members) {
            return Ok(());
        }
        let mut id = if self.rank() == 0 { api::unique_id()? } else { [0; _] };
        let sent = Array::from_slice(self.hosts.device(), &id, &[id.len()])?;
        id.copy_from_slice(self.hosts.broadcast(sent, 0, site)?.host_bytes()?);
        queue.connect(members, self.rank(), id)
    }

    /// Queues the collectives among the ops, and then the sends and receives, which go through
    /// another communicator.
    ///
    /// # Safety
    ///
    /// The ops read only within the sources and results, and write only within the results.
    unsafe fn run(
        &self,
        ops: &[Op],
        sources: &[Array],
        results: &mut [Array],
        site: Site,
    ) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        let ops = ops.iter().filter(|(_, span)| span.elements > 0);
        let (messages, collectives): (Vec<Op>, Vec<Op>) =
            ops.partition(|(it, _)| it.peer().is_some());
        if !collectives.is_empty() {
            self.connect(queue, site)?;
            // SAFETY: as the caller promises.
            unsafe { queue.run(self.hosts.members(), &collectives, sources, results, site) }?;
        }
        if !messages.is_empty() {
            // SAFETY: as the caller promises.
            unsafe { queue.run(&self.everyone, &messages, sources, results, site) }?;
        }
        Ok(())
    }

    /// Checks a collective, and adds its ops. They read only within the source and the result that it
    /// returns, and write only within that result.
    fn prepare(
        &self,
        collective: Collective,
        ops: &mut Vec<Op>,
        site: Site,
    ) -> Result<(Option<Array>, Array)> {
        let (arguments, is_alone) = (self.arguments(), self.size() == 1);
        match collective {
            Collective::AllGather { piece, counts } => {
                arguments.all_gather(&piece, &counts)?;
                if is_alone {
                    return Ok((None, piece));
                }
                let result = arguments.vector(piece.dtype(), counts.iter().sum())?;
                self.hosts.agree(Kind::AllGather, piece.dtype(), result.len(), &counts, site)?;
                let own = span(&piece);
                if is_even(&counts) {
                    ops.push((Action::AllGather { into: result.address_for_transfer() }, own));
                } else {
                    // What a rank sends to itself, NCCL copies.
                    for (place, &peer) in spans(&result, &counts).zip(self.hosts.members()) {
                        ops.extend([(Action::Send(peer), own), (Action::Receive(peer), place)]);
                    }
                }
                Ok((Some(piece), result))
            }
            Collective::ReduceScatter { data, counts } => {
                arguments.reduce_scatter(&data, &counts)?;
                if is_alone {
                    return Ok((None, data));
                }
                let result = arguments.vector(data.dtype(), counts[self.rank()])?;
                self.hosts.agree(Kind::ReduceScatter, data.dtype(), data.len(), &counts, site)?;
                let piece = span(&result);
                if is_even(&counts) {
                    ops.push((Action::ReduceScatter { from: data.address_for_transfer() }, piece));
                } else {
                    for (root, terms) in spans(&data, &counts).enumerate() {
                        let into = if root == self.rank() { piece.address } else { 0 };
                        ops.push((Action::Reduce { root, into }, terms));
                    }
                }
                Ok((Some(data), result))
            }
            Collective::AllReduce { data } => {
                arguments.reduce(&data, Combine::Sum)?;
                if is_alone {
                    return Ok((None, data));
                }
                let result = data.into_writable()?;
                self.hosts.agree(Kind::AllReduceSum, result.dtype(), result.len(), &[], site)?;
                ops.push((Action::AllReduce(Combine::Sum), span(&result)));
                Ok((None, result))
            }
        }
    }

    fn send_and_receive(&self, messages: Messages, site: Site) -> Result<Vec<Array>> {
        let Messages { sends, receives, .. } = messages;
        let mut results = self.arguments().exchange(messages)?;
        self.hosts.agree_on_messages(messages, site)?;
        let members = self.hosts.members();
        let outgoing = sends.iter().map(|(to, array)| (Action::Send(members[*to]), span(array)));
        let incoming = (receives.iter().zip(&results))
            .map(|((from, _), array)| (Action::Receive(members[*from]), span(array)));
        let ops: Vec<Op> = outgoing.chain(incoming).collect();
        let sources = Vec::from_iter(sends.iter().map(|(_, array)| array.clone()));
        // SAFETY: each op covers one whole array.
        unsafe { self.run(&ops, &sources, &mut results, site) }?;
        Ok(results)
    }

    fn arguments(&self) -> Arguments<'_> {
        Arguments { rank: self.hosts.rank(), size: self.hosts.size(), device: &self.device }
    }
}

impl Communicator for Group {
    fn backend(&self) -> &'static str {
        "nccl"
    }

    fn rank(&self) -> usize {
        self.hosts.rank()
    }

    fn size(&self) -> usize {
        self.hosts.size()
    }

    fn overlaps(&self) -> bool {
        true
    }

    fn set_subject(&self, digest: u32) {
        self.hosts.set_subject(digest);
    }

    fn hosts(&self) -> Option<(&dyn Communicator, &Device)> {
        Some((&self.hosts, self.hosts.device()))
    }

    fn enter_graph(&self, id: usize) {
        self.hosts.enter_graph(id);
    }

    fn leave_graph(&self) {
        self.hosts.leave_graph();
    }

    fn split(&self, members: &[usize], _site: Site) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(Group {
            hosts: self.hosts.sub_group(members)?,
            everyone: self.everyone.clone(),
            device: self.device.clone(),
            queue: self.queue.clone(),
        }))
    }

    /// Only the hosts meet: their GPUs may still be at work.
    fn barrier(&self, site: Site) -> Result<()> {
        self.hosts.barrier(site)
    }

    fn any(&self, flag: bool, site: Site) -> Result<bool> {
        self.hosts.any(flag, site)
    }

    fn broadcast(&self, data: Array, root: usize, site: Site) -> Result<Array> {
        let (dtype, ranks) = (data.dtype(), self.size());
        self.arguments().broadcast(&data, root)?;
        if ranks == 1 {
            return Ok(data);
        }
        // NCCL may write the root's buffer too.
        let mut result = [data.into_writable()?];
        self.hosts.agree(Kind::Broadcast, dtype, result[0].len(), &[root], site)?;
        let op = (Action::Broadcast { root }, span(&result[0]));
        // SAFETY: the op covers the result.
        unsafe { self.run(&[op], &[], &mut result, site) }?;
        let [result] = result;
        Ok(result)
    }

    fn all_reduce(&self, data: Array, combine: Combine, site: Site) -> Result<Array> {
        let (dtype, shape) = (data.dtype(), data.shape().to_vec());
        self.arguments().reduce(&data, combine)?;
        if self.size() == 1 {
            return Ok(data);
        }
        let mut results = vec![data.into_writable()?];
        // NCCL's least and greatest pass over NaN, so the ranks also pool where they have one.
        if dtype.is_float() && combine != Combine::Sum {
            let data = &results[0];
            results.push(data.clone().binary(Binary::Ne, data.clone(), &shape, 0)?);
        }
        self.hosts.agree(Kind::all_reduce(combine), dtype, results[0].len(), &[], site)?;
        let ops: Vec<Op> = (results.iter().zip([combine, Combine::Max]))
            .map(|(array, combine)| (Action::AllReduce(combine), span(array)))
            .collect();
        // SAFETY: each op covers one result.
        unsafe { self.run(&ops, &[], &mut results, site) }?;
        let folded = results.swap_remove(0);
        let Some(is_nan) = results.pop() else { return Ok(folded) };
        // Adding a negative zero changes nothing, not even a zero's sign.
        let constant = |value| Array::full(&self.device, dtype, &[], Scalar::Float(value));
        let nans = is_nan.select(&constant(f64::NAN)?, &constant(-0.)?, &shape)?;
        Ok(folded.binary(Binary::Add, nans, &shape, 0)?)
    }

    fn reduce_scatter(&self, data: &Array, counts: &[usize], site: Site) -> Result<Array> {
        let collective = Collective::ReduceScatter { data: data.clone(), counts: counts.to_vec() };
        Ok(self.coalesced(vec![collective], site)?.swap_remove(0))
    }

    fn all_gather(&self, piece: &Array, counts: &[usize], site: Site) -> Result<Array> {
        let collective = Collective::AllGather { piece: piece.clone(), counts: counts.to_vec() };
        Ok(self.coalesced(vec![collective], site)?.swap_remove(0))
    }

    fn coalesced(&self, collectives: Vec<Collective>, site: Site) -> Result<Vec<Array>> {
        let (mut ops, mut sources, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for collective in collectives {
            let (source, result) = self.prepare(collective, &mut ops, site)?;
            sources.extend(source);
            results.push(result);
        }
        // SAFETY: `prepare` has made each op for one of the results, and its source.
        unsafe { self.run(&ops, &sources, &mut results, site) }?;
        Ok(results)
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

fn span(array: &Array) -> Span {
    Span { address: array.address_for_transfer(), elements: array.len(), dtype: array.dtype() }
}

/// Each rank's piece of `whole`, when the pieces lie one after another.
fn spans(whole: &Array, counts: &[usize]) -> impl Iterator<Item = Span> {
    let mut rest = span(whole);
    counts.iter().map(move |&elements| {
        let piece = Span { elements, ..rest };
        rest.address += elements * rest.dtype.size();
        piece
    })
}

fn is_even(counts: &[usize]) -> bool {
    counts.iter().all(|&count| count == counts[0])
}
