//! Packets through MPI's non-blocking send and receive.
//!
//! MPI's own collectives cannot time out, check a signature or promise the same bits on every rank.
//! Packets also keep every count far below MPI's limit of 2^31.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{slice, thread};

use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::{Threading, ffi};
use oarlock_core::Result;
use oarlock_launcher::rank::STARTING_TIME;

use super::signature::Signature;
use super::{Link, failure};
use shutdown::Shutdown;
use statuses::Statuses;

const PACKET: c_int = 0;
/// The tag of the last message from a rank that exits with success.
const FAREWELL: c_int = 1;

/// What one packet to each peer may take up together.
const ROUND_BYTES: usize = 4 << 20;
const MIN_PACKET_BYTES: usize = 64 << 10;
const MAX_PACKET_BYTES: usize = 512 << 10;

const HEADER_BYTES: usize = size_of::<Signature>();

/// MPI advances only while it is polled, so a wait starts to sleep only once it has proved long.
const BUSY: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);

/// Whether MPI, which belongs to the whole process, has been finalized. Held during every call.
static FINALIZED: Mutex<bool> = Mutex::new(false);

struct MpiLink {
    rank: usize,
    packet_bytes: usize,
    outgoing: Vec<Slot>,
    incoming: Vec<Slot>,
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
mod shutdown;
mod statuses;

/// Starts MPI, which a process can do once.
pub(crate) fn link(timeout: Duration) -> Result<Box<dyn Link>> {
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
    let slot = |_| {
        let words = vec![0_u64; (HEADER_BYTES + packet_bytes) / size_of::<u64>()];
        Slot { memory: words.leak().as_mut_ptr().cast(), state: State::Empty }
    };
    let slots = || (0..size).map(slot).collect();
    let statuses = Arc::new(Mutex::new(Statuses::new(rank, size)?));
    Shutdown { rank, size, statuses: statuses.clone(), timeout }.schedule();
    Ok(Box::new(MpiLink {
        rank,
        packet_bytes,
        outgoing: slots(),
        incoming: slots(),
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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

impl Link for MpiLink {
    fn backend(&self) -> &'static str {
        "mpi"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.outgoing.len()
    }

    fn packet_bytes(&self) -> usize {
        self.packet_bytes
    }

    /// MPI may keep a packet back until its receive is posted.
    fn window(&self) -> u64 {
        1
    }

    fn try_send(&mut self, to: usize, signature: &Signature, payload: &[u8]) -> Result<bool> {
        assert!(payload.len() <= self.packet_bytes);
        if !self.is_flushed(to)? {
            return Ok(false);
        }
        // A rank that is always the last to arrive reads no statuses, which would pile up.
        self.sends += 1;
        if self.sends.is_multiple_of(256) {
            lock(&self.statuses).poll()?;
        }
        let Slot { memory, state } = &mut self.outgoing[to];
        let count = (HEADER_BYTES + payload.len()) as c_int;
        // SAFETY: the packet fits the aligned slot, which MPI has given back, and which is left
        // alone until this send completes.
        unsafe {
            memory.cast::<Signature>().write(*signature);
            memory.add(HEADER_BYTES).copy_from_nonoverlapping(payload.as_ptr(), payload.len());
            let (bytes, all) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD);
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Isend(memory.cast(), count, bytes, to as c_int, PACKET, all, &mut request))?;
            *state = State::Moving(request);
        }
        Ok(true)
    }

    fn is_flushed(&mut self, to: usize) -> Result<bool> {
        let state = &mut self.outgoing[to].state;
        if let State::Moving(request) = state
            && test(request)?.is_none()
        {
            return Ok(false);
        }
        *state = State::Empty;
        Ok(true)
    }

    /// Posts a receive only for a packet that is known to come, so that none is left at the end.
    fn poll(&mut self, from: usize) -> Result<bool> {
        let Slot { memory, state } = &mut self.incoming[from];
        if matches!(state, State::Empty)
            && next_from(from)?.is_some_and(|next| next.MPI_TAG == PACKET)
        {
            let room = (HEADER_BYTES + self.packet_bytes) as c_int;
            // SAFETY: the slot has that much room, and is left alone until this receive completes.
            unsafe {
                let (bytes, all, from) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD, from as c_int);
                let mut request = ffi::RSMPI_REQUEST_NULL;
                call!(MPI_Irecv(memory.cast(), room, bytes, from, PACKET, all, &mut request))?;
                *state = State::Moving(request);
            }
        }
        if let State::Moving(request) = state
            && let Some(status) = test(request)?
        {
            let mut count = 0;
            // SAFETY: the status is that of a completed receive of bytes.
            unsafe { call!(MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut count))? };
            *state = State::Full((count as usize).saturating_sub(HEADER_BYTES));
        }
        Ok(matches!(state, State::Full(_)))
    }

    fn packet(&self, from: usize) -> (&Signature, &[u8]) {
        let Slot { memory, state: State::Full(bytes) } = self.incoming[from] else {
            unreachable!("no packet has been polled");
        };
        // SAFETY: MPI has filled the aligned slot with a signature and this many bytes. It gets the
        // slot again only after `consume`, which ends this borrow.
        unsafe { (&*memory.cast(), slice::from_raw_parts(memory.add(HEADER_BYTES), bytes)) }
    }

    fn consume(&mut self, from: usize) {
        self.incoming[from].state = State::Empty;
    }

    fn is_gone(&mut self, peer: usize) -> Result<bool> {
        let is_moving = matches!(self.incoming[peer].state, State::Moving(_));
        Ok(!is_moving && next_from(peer)?.is_some_and(|next| next.MPI_TAG == FAREWELL))
    }

    fn post_status(&mut self, words: &[u64]) -> Result<()> {
        lock(&self.statuses).post(words)
    }

    fn read_status(&mut self, peer: usize, words: &mut [u64]) -> Result<()> {
        lock(&self.statuses).read(peer, words)
    }

    fn idle(&mut self, waited: Duration) -> Result<()> {
        if waited > BUSY {
            thread::sleep(NAP);
        }
        Ok(())
    }
}
