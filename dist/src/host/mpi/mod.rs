//! Packets through MPI's non-blocking send and receive.
//!
//! Packets keep every count far below MPI's limit of 2^31. Several are on their way at once, so that
//! a network stays busy while a rank folds or sleeps.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{slice, thread};

use mpi::collective::CommunicatorCollectives;
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::{Threading, ffi};
use oarlock_core::Result;
use oarlock_launcher::rank::{STARTING_TIME, SumOrder};

use super::signature::{Signature, digest};
use super::{LibrarySums, Link, Properties, failure, lock};
use library::MpiSums;
use shutdown::Shutdown;
use statuses::Statuses;

const PACKET: c_int = 0;
/// The tag of the last message from a rank that exits with success.
const FAREWELL: c_int = 1;
/// The tag with which MPI makes a communicator.
const NEW_GROUP: c_int = 2;

/// What one packet to each peer may take up together.
const ROUND_BYTES: usize = 4 << 20;
const MIN_PACKET_BYTES: usize = 64 << 10;
/// The launcher raises the size that MPI sends at once over TCP to just above this.
const MAX_PACKET_BYTES: usize = 512 << 10;

/// The packets that may be on their way from one rank to another.
const DEPTH: usize = 5;

const HEADER_BYTES: usize = size_of::<Signature>();

/// MPI advances only while it is polled, so a wait starts to sleep only once it has proved long.
const BUSY: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);
/// While full packets cross a network, those on their way keep it busy. So a wait soon leaves the
/// core to the kernels that it overlaps with, for a quarter of its length at a time.
const STREAMING_BUSY: Duration = Duration::from_micros(200);
const STREAMING_NAP: Duration = Duration::from_millis(1);

/// Whether MPI, which belongs to the whole process, has been finalized. Held during every call.
static FINALIZED: Mutex<bool> = Mutex::new(false);

struct MpiLink {
    rank: usize,
    packet_bytes: usize,
    /// A digest of the name of each rank's host.
    hosts: Vec<usize>,
    order: SumOrder,
    sums: MpiSums,
    /// For each peer, oldest first.
    outgoing: Vec<VecDeque<Slot>>,
    incoming: Vec<VecDeque<Slot>>,
    /// The one that was used last, and may still be in the cache, is used next.
    spare: Vec<Slot>,
    /// Whether the last packet to or from another host was full.
    is_streaming: bool,
    statuses: Arc<Mutex<Statuses>>,
    sends: u64,
}

/// Room for one packet: a signature, then a payload.
struct Slot {
    /// Never freed, since a transfer may still be under way when a failed job drops its link.
    memory: *mut u8,
    state: State,
}

enum State {
    Empty,
    /// MPI has the memory.
    Moving(ffi::MPI_Request),
    /// MPI has given it back.
    Done(ffi::MPI_Status),
    /// A packet with this much payload has been received.
    Full(usize),
}

// SAFETY: a slot is the sole owner of its memory and its request, and MPI has agreed to take calls
// from any one thread at a time.
unsafe impl Send for Slot {}

/// Calls an MPI function. The caller argues for the safety of its arguments.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        checked(stringify!($function), || ffi::$function($($argument),*))
    };
}

// After the macro, which they use.
mod library;
mod shutdown;
mod statuses;

/// Starts MPI, which a process can do once.
pub(crate) fn link(timeout: Duration, order: SumOrder) -> Result<Box<dyn Link>> {
    let _deadline = deadline(timeout, "started")?;
    let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
        .ok_or_else(|| failure("MPI has been started in this process before: call init once"))?;
    // Dropping it would finalize, and so wait for peers that may be waiting for this rank.
    std::mem::forget(universe);
    if threading < Threading::Serialized {
        return Err(failure("this MPI library was built without support for threads"));
    }
    // SAFETY: MPI is running.
    unsafe { call!(MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN))? };
    let world = SimpleCommunicator::world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let share = (ROUND_BYTES / size).next_multiple_of(size_of::<u64>());
    let packet_bytes = share.clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES);
    let (host, mut all) = (digest(mpi::environment::processor_name().ok()), vec![0_u64; 2 * size]);
    world.all_gather_into(&[host, order as u64][..], &mut all[..]);
    if let Some(peer) = all.chunks(2).position(|it| it[1] != all[1]) {
        return Err(failure(format_args!("ranks 0 and {peer} differ in --sum-order")));
    }
    let queues = || (0..size).map(|_| VecDeque::new()).collect();
    let statuses = Arc::new(Mutex::new(Statuses::new(rank, size)?));
    Shutdown { rank, size, statuses: statuses.clone(), timeout }.schedule();
    Ok(Box::new(MpiLink {
        rank,
        packet_bytes,
        hosts: all.chunks(2).map(|it| it[0] as usize).collect(),
        order,
        sums: MpiSums::new(timeout),
        outgoing: queues(),
        incoming: queues(),
        spare: Vec::new(),
        is_streaming: false,
        statuses,
        sends: 0,
    }))
}

/// Ends the process unless the result is dropped in time. MPI's start and end cannot be called off.
fn deadline(timeout: Duration, what: &'static str) -> Result<mpsc::Sender<()>> {
    // With `launch`, this comes after its own limit, which names the rank.
    let (limit, (pending, done)) = (timeout.saturating_add(STARTING_TIME), mpsc::channel());
    let timer = move || {
        if done.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            super::exit(&failure(format_args!(
                "MPI has not {what} after {limit:?}: a rank is absent or cut off"
            )));
        }
    };
    thread::Builder::new().spawn(timer).map_err(failure)?;
    Ok(pending)
}

fn checked(name: &str, function: impl FnOnce() -> c_int) -> Result<()> {
    let finalized = lock(&FINALIZED);
    if *finalized {
        return Err(failure("the process is exiting"));
    }
    match function() {
        0 => Ok(()),
        code => {
            let (mut text, mut length) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
            // SAFETY: the buffer has the size that MPI asks for.
            unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
            let text = String::from_utf8_lossy(&text[..length as usize]);
            Err(failure(format_args!("{name} failed: {text}")))
        }
    }
}

/// The status of the transfer, if it has just completed.
fn test(request: &mut ffi::MPI_Request) -> Result<Option<ffi::MPI_Status>> {
    let (mut done, mut status) = (0, MaybeUninit::zeroed());
    // SAFETY: the request is live, and a status is plain integers.
    unsafe {
        call!(MPI_Test(request, &mut done, status.as_mut_ptr()))?;
        Ok((done != 0).then(|| status.assume_init()))
    }
}

/// The status of the earliest message from the peer that no receive has matched.
fn next_from(peer: usize) -> Result<Option<ffi::MPI_Status>> {
    // SAFETY: these constants never change.
    let (any_tag, all) = unsafe { (ffi::RSMPI_ANY_TAG, ffi::RSMPI_COMM_WORLD) };
    probe(peer as c_int, any_tag, all)
}

fn probe(source: c_int, tag: c_int, comm: ffi::MPI_Comm) -> Result<Option<ffi::MPI_Status>> {
    let (mut found, mut status) = (0, MaybeUninit::zeroed());
    // SAFETY: the pointers are to live locals, and a status is plain integers.
    unsafe {
        call!(MPI_Iprobe(source, tag, comm, &mut found, status.as_mut_ptr()))?;
        Ok((found != 0).then(|| status.assume_init()))
    }
}

impl Slot {
    /// Whether its transfer is over.
    fn is_done(&mut self) -> Result<bool> {
        if let State::Moving(request) = &mut self.state
            && let Some(status) = test(request)?
        {
            self.state = State::Done(status);
        }
        Ok(!matches!(self.state, State::Moving(_)))
    }
}

impl MpiLink {
    fn slot(&mut self) -> Slot {
        self.spare.pop().unwrap_or_else(|| {
            let words = vec![0_u64; (HEADER_BYTES + self.packet_bytes) / size_of::<u64>()];
            Slot { memory: words.leak().as_mut_ptr().cast(), state: State::Empty }
        })
    }

    /// Takes back the slots of the sends that are over, and returns how many are left.
    fn unsent(&mut self, to: usize) -> Result<usize> {
        while self.outgoing[to].front_mut().map_or(Ok(false), Slot::is_done)? {
            self.spare.extend(self.outgoing[to].pop_front());
        }
        Ok(self.outgoing[to].len())
    }

    /// Receives a packet that is known to come, so that no receive is left at the end.
    fn start_receive(&mut self, from: usize) -> Result<()> {
        let (mut slot, room) = (self.slot(), (HEADER_BYTES + self.packet_bytes) as c_int);
        // SAFETY: the slot has that much room, and is left alone until this receive completes.
        unsafe {
            let (bytes, all, from) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD, from as c_int);
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Irecv(slot.memory.cast(), room, bytes, from, PACKET, all, &mut request))?;
            slot.state = State::Moving(request);
        }
        self.incoming[from].push_back(slot);
        Ok(())
    }

    /// MPI holds most of a large packet back until its receive is posted, so that is done early.
    fn receive_ahead(&mut self) -> Result<()> {
        // SAFETY: these constants never change.
        let (anyone, all) = unsafe { (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_COMM_WORLD) };
        while let Some(from) = probe(anyone, PACKET, all)?.map(|next| next.MPI_SOURCE as usize)
            && self.incoming[from].len() < DEPTH
        {
            self.start_receive(from)?;
        }
        Ok(())
    }

    fn note_packet(&mut self, peer: usize, bytes: usize) {
        if self.hosts[peer] != self.hosts[self.rank] {
            self.is_streaming = bytes == self.packet_bytes;
        }
    }
}

impl Link for MpiLink {
    fn properties(&self) -> Properties {
        Properties {
            backend: "mpi",
            rank: self.rank,
            hosts: match self.order {
                SumOrder::Rank => (0..self.hosts.len()).collect(),
                _ => self.hosts.clone(),
            },
            packet_bytes: self.packet_bytes,
            one_step_ranks: 4,
            depth: DEPTH,
            // MPI may keep a packet back until its receive is posted.
            window: 1,
        }
    }

    fn try_send(&mut self, to: usize, signature: &Signature, payload: &[u8]) -> Result<bool> {
        assert!(payload.len() <= self.packet_bytes);
        if self.unsent(to)? == DEPTH {
            return Ok(false);
        }
        // A rank that is always the last to arrive reads no statuses, which would pile up.
        self.sends += 1;
        if self.sends.is_multiple_of(256) {
            lock(&self.statuses).poll()?;
        }
        self.note_packet(to, payload.len());
        let Slot { memory, .. } = self.slot();
        let count = (HEADER_BYTES + payload.len()) as c_int;
        // SAFETY: the packet fits the aligned slot, which MPI has given back, and which is left
        // alone until this send completes.
        unsafe {
            memory.cast::<Signature>().write(*signature);
            memory.add(HEADER_BYTES).copy_from_nonoverlapping(payload.as_ptr(), payload.len());
            let (bytes, all) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD);
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Isend(memory.cast(), count, bytes, to as c_int, PACKET, all, &mut request))?;
            self.outgoing[to].push_back(Slot { memory, state: State::Moving(request) });
        }
        Ok(true)
    }

    fn is_flushed(&mut self, to: usize) -> Result<bool> {
        Ok(self.unsent(to)? == 0)
    }

    fn poll(&mut self, from: usize) -> Result<bool> {
        if self.is_streaming {
            self.receive_ahead()?;
        }
        if self.incoming[from].is_empty() && next_from(from)?.is_some_and(|it| it.MPI_TAG == PACKET)
        {
            self.start_receive(from)?;
        }
        let Some(slot) = self.incoming[from].front_mut() else { return Ok(false) };
        slot.is_done()?;
        if let State::Done(status) = &slot.state {
            let mut count = 0;
            // SAFETY: the status is that of a completed receive of bytes.
            unsafe { call!(MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut count))? };
            slot.state = State::Full((count as usize).saturating_sub(HEADER_BYTES));
        }
        Ok(matches!(slot.state, State::Full(_)))
    }

    fn packet(&self, from: usize) -> (&Signature, &[u8]) {
        let Some(&Slot { memory, state: State::Full(bytes) }) = self.incoming[from].front() else {
            unreachable!("no packet has been polled");
        };
        // SAFETY: MPI has filled the aligned slot with a signature and this many bytes. It gets the
        // slot again only after `consume`, which ends this borrow.
        unsafe { (&*memory.cast(), slice::from_raw_parts(memory.add(HEADER_BYTES), bytes)) }
    }

    fn consume(&mut self, from: usize) {
        self.note_packet(from, self.packet(from).1.len());
        self.spare.extend(self.incoming[from].pop_front());
    }

    fn is_gone(&mut self, peer: usize) -> Result<bool> {
        if next_from(peer)?.is_none_or(|next| next.MPI_TAG != FAREWELL) {
            return Ok(false);
        }
        self.incoming[peer].iter_mut().try_fold(true, |all, slot| Ok(slot.is_done()? && all))
    }

    fn post_status(&mut self, words: &[u64]) -> Result<()> {
        lock(&self.statuses).post(words)
    }

    fn read_status(&mut self, peer: usize, words: &mut [u64]) -> Result<()> {
        lock(&self.statuses).read(peer, words)
    }

    fn idle(&mut self, waited: Duration) -> Result<()> {
        if self.is_streaming {
            self.receive_ahead()?;
            if waited > STREAMING_BUSY {
                thread::sleep(STREAMING_NAP.min(waited / 4));
            }
        } else if waited > BUSY {
            thread::sleep(NAP);
        }
        Ok(())
    }

    fn library_sums(&mut self) -> Option<&mut dyn LibrarySums> {
        (self.order == SumOrder::Mpi).then_some(&mut self.sums)
    }
}
