//! NCCL. Every collective becomes messages, which move when the outermost group ends.
//!
//! As on GPUs, a send ends only once it is received, NaN loses to any number, 16-bit sums are
//! rounded after each addition. A peer that is lost causes no error, as within one host: the stream
//! only stands still until the communicator is aborted.

mod fold;
mod wire;

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::io::ErrorKind;

use crate::driver::{current_context, is_device_memory};
use crate::order::{self, Access, Marker};
use crate::{Status, create, destroy, give, refuse};
use fold::Fold;
use wire::{Id, Message, Wires};

const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;

struct Comm {
    rank: usize,
    size: usize,
    context: usize,
    wires: Wires,
}

/// What one call is to do. It keeps NCCL's own arguments.
#[derive(Clone, Copy)]
struct Call {
    kind: Kind,
    from: usize,
    to: usize,
    count: usize,
    dtype: c_int,
    comm: *const Comm,
    stream: *const Marker,
}

/// With the root or peer, and the operator.
#[derive(Debug, Clone, Copy)]
enum Kind {
    AllReduce(c_int),
    Reduce(usize, c_int),
    ReduceScatter(c_int),
    Broadcast(usize),
    AllGather,
    Send(usize),
    Receive(usize),
}

thread_local! {
    /// How many groups are open, and their calls.
    static GROUP: RefCell<(usize, Vec<Call>)> = const { RefCell::new((0, Vec::new())) };
}

crate::export! {
    ncclGetVersion(out: *mut c_int) { give(out, 22800) }
    ncclGetUniqueId(out: *mut Id) { give(out, Id::new()) }
    ncclCommInitRank(out: *mut *mut Comm, size: c_int, id: Id, rank: c_int) {
        let Some(context) = current_context().filter(|_| (0..size).contains(&rank)) else {
            return refuse(INVALID_ARGUMENT, format!("rank {rank} of {size} has no GPU to join with"));
        };
        let (rank, size) = (rank as usize, size as usize);
        // NCCL_HOSTID can make one GPU pass for several.
        let place = format!("{context} of {:?}", std::env::var_os("NCCL_HOSTID"));
        match Wires::connect(id, rank, size, &place) {
            Ok(wires) => create(out, Comm { rank, size, context, wires }),
            Err(why) => refuse(INVALID_USAGE, why),
        }
    }
    ncclCommGetAsyncError(_comm: &Comm, out: *mut Status) { give(out, 0) }
    ncclCommDestroy(comm: *mut Comm) { destroy(comm) }
    ncclCommAbort(comm: *mut Comm) {
        order::abort(comm as usize);
        destroy(comm)
    }

    ncclGroupStart() {
        GROUP.with_borrow_mut(|(depth, _)| *depth += 1);
        0
    }
    ncclGroupEnd() {
        match GROUP.with_borrow_mut(|(depth, _)| depth.checked_sub(1).map(|less| *depth = less)) {
            Some(()) => run_unless_grouped(),
            None => refuse(INVALID_USAGE, "no group is open"),
        }
    }

    ncclAllReduce(
        from: usize, to: usize, count: usize, dtype: c_int, op: c_int, comm: &Comm, stream: &Marker
    ) {
        add(Call { kind: Kind::AllReduce(op), from, to, count, dtype, comm, stream })
    }
    ncclReduce(
        from: usize, to: usize, count: usize, dtype: c_int, op: c_int, root: c_int, comm: &Comm,
        stream: &Marker
    ) {
        add(Call { kind: Kind::Reduce(root as usize, op), from, to, count, dtype, comm, stream })
    }
    ncclReduceScatter(
        from: usize, to: usize, count: usize, dtype: c_int, op: c_int, comm: &Comm, stream: &Marker
    ) {
        add(Call { kind: Kind::ReduceScatter(op), from, to, count, dtype, comm, stream })
    }
    ncclBroadcast(
        from: usize, to: usize, count: usize, dtype: c_int, root: c_int, comm: &Comm,
        stream: &Marker
    ) {
        add(Call { kind: Kind::Broadcast(root as usize), from, to, count, dtype, comm, stream })
    }
    ncclAllGather(from: usize, to: usize, count: usize, dtype: c_int, comm: &Comm, stream: &Marker) {
        add(Call { kind: Kind::AllGather, from, to, count, dtype, comm, stream })
    }
    ncclSend(from: usize, count: usize, dtype: c_int, peer: c_int, comm: &Comm, stream: &Marker) {
        add(Call { kind: Kind::Send(peer as usize), from, to: 0, count, dtype, comm, stream })
    }
    ncclRecv(to: usize, count: usize, dtype: c_int, peer: c_int, comm: &Comm, stream: &Marker) {
        add(Call { kind: Kind::Receive(peer as usize), from: 0, to, count, dtype, comm, stream })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: *const Comm) -> *const c_char {
    c"".as_ptr()
}

/// The bytes that a call moves, by peer and address.
#[derive(Default)]
struct Traffic {
    bytes: usize,
    sends: Vec<(usize, usize)>,
    receives: Vec<(usize, usize)>,
    /// Folds what is received, all of which is for one address.
    fold: Option<Fold>,
}

impl Traffic {
    fn accesses(&self) -> impl Iterator<Item = Access> {
        let reads = self.sends.iter().map(|&(_, at)| Access::reading(at, self.bytes));
        reads.chain(self.receives.iter().map(|&(_, at)| Access::writing(at, self.bytes)))
    }
}

impl Call {
    fn comm<'a>(self) -> &'a Comm {
        // SAFETY: a communicator outlives the group of its calls.
        unsafe { &*self.comm }
    }

    fn stream<'a>(self) -> &'a Marker {
        // SAFETY: so does a stream.
        unsafe { &*self.stream }
    }

    /// Returns `None` for an unknown dtype or operator.
    fn traffic(self) -> Option<Traffic> {
        let (Call { from, to, .. }, comm) = (self, self.comm());
        let bytes = self.count * fold::size_of(self.dtype)?;
        let all = |at: usize, step| (0..comm.size).map(|peer| (peer, at + peer * step)).collect();
        let at_root = |root, at| if comm.rank == root { all(at, 0) } else { vec![] };
        let (sends, receives, op) = match self.kind {
            Kind::AllReduce(op) => (all(from, 0), all(to, 0), Some(op)),
            Kind::Reduce(root, op) => (vec![(root, from)], at_root(root, to), Some(op)),
            Kind::ReduceScatter(op) => (all(from, bytes), all(to, 0), Some(op)),
            Kind::Broadcast(root) => (at_root(root, from), vec![(root, to)], None),
            Kind::AllGather => (all(from, 0), all(to, bytes), None),
            Kind::Send(peer) => (vec![(peer, from)], vec![], None),
            Kind::Receive(peer) => (vec![], vec![(peer, to)], None),
        };
        let fold = op.map_or(Some(None), |op| fold::select(self.dtype, op).map(Some))?;
        Some(Traffic { bytes, sends, receives, fold })
    }

    /// What both ends of a message must agree on.
    fn label(self) -> String {
        match self.kind {
            Kind::Send(_) | Kind::Receive(_) => format!("{} of type {}", self.count, self.dtype),
            kind => format!("{kind:?} of {} of type {}", self.count, self.dtype),
        }
    }
}

fn add(call: Call) -> Status {
    let (comm, stream) = (call.comm(), call.stream());
    let is_valid = call.traffic().is_some_and(|Traffic { bytes, sends, receives, .. }| {
        let fits =
            |&(peer, at): &_| peer < comm.size && (bytes == 0 || is_device_memory(at, bytes));
        sends.iter().chain(&receives).all(fits)
    });
    if !(is_valid && current_context() == Some(comm.context) && stream.is_current()) {
        let label = call.label();
        return refuse(INVALID_ARGUMENT, format!("a rank, stream or buffer is wrong in {label}"));
    }
    GROUP.with_borrow_mut(|(_, calls)| calls.push(call));
    run_unless_grouped()
}

fn run_unless_grouped() -> Status {
    let due = |(depth, calls): &mut (usize, _)| (*depth == 0).then(|| std::mem::take(calls));
    let calls: Vec<Call> = GROUP.with_borrow_mut(due).unwrap_or_default();
    let Some((comm, stream)) = calls.first().map(|it| (it.comm(), it.stream())) else { return 0 };
    if calls.iter().any(|call| (call.comm, call.stream) != (comm, stream)) {
        return refuse(
            INVALID_USAGE,
            "a group of several communicators or streams is not emulated",
        );
    }
    let traffic: Vec<Traffic> = calls.iter().filter_map(|call| call.traffic()).collect();
    if let Err(why) = stream.transfer(&Vec::from_iter(traffic.iter().flat_map(Traffic::accesses))) {
        return refuse(INVALID_USAGE, why);
    }
    if !stream.is_complete() {
        return 0;
    }
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for (call, traffic) in calls.iter().zip(&traffic) {
        let message = |&(peer, _): &(usize, usize)| Message {
            peer,
            label: call.label(),
            data: vec![0; traffic.bytes],
        };
        receives.extend(traffic.receives.iter().map(message));
        for send in &traffic.sends {
            let mut message = message(send);
            // SAFETY: `add` found these bytes in the GPU's memory.
            unsafe { message.data.as_mut_ptr().copy_from(send.1 as _, traffic.bytes) };
            sends.push(message);
        }
    }
    if let Err(cause) = comm.wires.trade(&sends, &mut receives) {
        if cause.kind() == ErrorKind::InvalidData {
            return INVALID_USAGE;
        }
        stream.get_stuck(std::ptr::from_ref(comm) as usize);
        return 0;
    }
    let mut received = receives.iter();
    for Traffic { bytes, receives, fold, .. } in traffic {
        for (index, ((_, at), message)) in receives.into_iter().zip(&mut received).enumerate() {
            // SAFETY: `add` found these bytes in the GPU's memory.
            let out = unsafe { std::slice::from_raw_parts_mut(at.max(1) as *mut u8, bytes) };
            match fold {
                Some(fold) if index > 0 => fold(out, &message.data),
                _ => out.copy_from_slice(&message.data),
            }
        }
    }
    0
}
