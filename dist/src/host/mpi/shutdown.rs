//! Leaving MPI when the process exits. `MPI_Finalize` waits for every rank, and has no time-out.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use mpi::ffi;
use oarlock_core::Result;
use oarlock_core::progress::report_progress;
use oarlock_launcher::rank::ProgressTimer;

use super::statuses::Statuses;
use super::{FAREWELL, FINALIZED, checked, deadline, probe};
use crate::host::{exit, failure, lock};

const NAP: Duration = Duration::from_millis(1);

pub(super) struct Shutdown {
    pub rank: usize,
    pub size: usize,
    pub statuses: Arc<Mutex<Statuses>>,
    pub timeout: Duration,
}

unsafe extern "C" {
    /// As `atexit`, but the handler learns the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

impl Shutdown {
    /// After a success, the process will tell its peers and finalize. After a panic or an error it
    /// does neither, and whatever started the job ends the other ranks.
    pub(super) fn schedule(self) {
        extern "C" fn handler(status: c_int, shutdown: *mut c_void) {
            // SAFETY: this is the box below, which is never freed.
            let shutdown = unsafe { &*shutdown.cast::<Shutdown>() };
            if status == 0
                && let Err(error) = shutdown.leave()
            {
                exit(&error);
            }
        }
        // SAFETY: the handler takes its argument for what it is.
        unsafe { on_exit(handler, Box::into_raw(Box::new(self)).cast()) };
    }

    fn leave(&self) -> Result<()> {
        let peers = (0..self.size).filter(|&peer| peer != self.rank);
        for peer in peers.clone() {
            // SAFETY: the message is empty, and the request is a live local.
            unsafe {
                let (bytes, all, to) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD, peer as c_int);
                let mut request = ffi::RSMPI_REQUEST_NULL;
                call!(MPI_Isend(ptr::null(), 0, bytes, to, FAREWELL, all, &mut request))?;
                call!(MPI_Request_free(&mut request))?;
            }
        }
        peers.into_iter().try_for_each(|peer| self.await_farewell(peer))?;
        *lock(&FINALIZED) = true;
        let _deadline = deadline(self.timeout, "ended")?;
        // SAFETY: the flag keeps other threads out of MPI.
        unsafe { ffi::MPI_Finalize() };
        Ok(())
    }

    /// A peer that hangs ends itself, so this need only see that it has not been stopped.
    fn await_farewell(&self, peer: usize) -> Result<()> {
        let (mut timer, mut heard) = (ProgressTimer::new(self.timeout), 0);
        // SAFETY: this constant never changes.
        while probe(peer as c_int, FAREWELL, unsafe { ffi::RSMPI_COMM_WORLD })?.is_none() {
            thread::sleep(NAP);
            report_progress();
            let statuses = lock(&self.statuses).count_from(peer)?;
            if timer.has_expired(std::mem::replace(&mut heard, statuses) != statuses) {
                return Err(failure(format_args!(
                    "rank {} timed out after {:?} waiting for rank {peer} to exit",
                    self.rank, self.timeout
                )));
            }
        }
        Ok(())
    }
}
