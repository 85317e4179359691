//! Statuses through MPI, on a communicator of their own so that they overtake waiting packets.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use mpi::ffi;
use oarlock_core::Result;

use super::{checked, probe, test};
use crate::host::status;

pub(super) struct Statuses {
    comm: ffi::MPI_Comm,
    rank: usize,
    /// Each rank's latest status, or an empty list.
    latest: Vec<Vec<u64>>,
    /// How many have come from each rank.
    counts: Vec<u64>,
    arriving: Option<Transfer>,
    leaving: Vec<Transfer>,
}

/// A status that MPI reads or writes. If this is dropped before that is over, its memory stays.
struct Transfer {
    words: ManuallyDrop<Vec<u64>>,
    requests: Vec<ffi::MPI_Request>,
}

// SAFETY: this is the sole owner of its handles, and MPI has agreed to take calls from any one
// thread at a time.
unsafe impl Send for Statuses {}

impl Statuses {
    /// Every rank calls this.
    pub(super) fn new(rank: usize, size: usize) -> Result<Statuses> {
        // SAFETY: MPI is running, and writes the handle into a live local.
        let comm = unsafe {
            let mut comm = ffi::RSMPI_COMM_NULL;
            call!(MPI_Comm_dup(ffi::RSMPI_COMM_WORLD, &mut comm))?;
            comm
        };
        Ok(Statuses {
            comm,
            rank,
            latest: vec![Vec::new(); size],
            counts: vec![0; size],
            arriving: None,
            leaving: Vec::new(),
        })
    }

    pub(super) fn post(&mut self, words: &[u64]) -> Result<()> {
        let mut transfer =
            Transfer { words: ManuallyDrop::new(words.into()), requests: Vec::new() };
        let (start, count) = (transfer.words.as_ptr().cast(), words.len() as c_int);
        for peer in (0..self.latest.len()).filter(|&peer| peer != self.rank) {
            // SAFETY: the words are left alone, and not freed, until every send has completed.
            unsafe {
                let (word, mut request) = (ffi::RSMPI_UINT64_T, ffi::RSMPI_REQUEST_NULL);
                call!(MPI_Isend(start, count, word, peer as c_int, 0, self.comm, &mut request))?;
                transfer.requests.push(request);
            }
        }
        self.leaving.push(transfer);
        self.poll()
    }

    pub(super) fn read(&mut self, peer: usize, words: &mut [u64]) -> Result<()> {
        self.poll()?;
        words[..self.latest[peer].len()].copy_from_slice(&self.latest[peer]);
        Ok(())
    }

    pub(super) fn count_from(&mut self, peer: usize) -> Result<u64> {
        self.poll().map(|()| self.counts[peer])
    }

    /// Frees the statuses that have left, and takes in those that have come.
    pub(super) fn poll(&mut self) -> Result<()> {
        for Transfer { requests, .. } in &mut self.leaving {
            while requests.last_mut().map(test).transpose()?.flatten().is_some() {
                requests.pop();
            }
        }
        let done = self.leaving.extract_if(.., |transfer| transfer.requests.is_empty());
        done.for_each(|transfer| drop(ManuallyDrop::into_inner(transfer.words)));
        while let Some(mut transfer) = self.next_arrival()? {
            let Some(done) = test(&mut transfer.requests[0])? else {
                self.arriving = Some(transfer);
                break;
            };
            self.counts[done.MPI_SOURCE as usize] += 1;
            self.latest[done.MPI_SOURCE as usize] = ManuallyDrop::into_inner(transfer.words);
        }
        Ok(())
    }

    fn next_arrival(&mut self) -> Result<Option<Transfer>> {
        // SAFETY: this constant never changes.
        let anyone = unsafe { ffi::RSMPI_ANY_SOURCE };
        if self.arriving.is_some() || probe(anyone, 0, self.comm)?.is_none() {
            return Ok(self.arriving.take());
        }
        let mut words = ManuallyDrop::new(vec![0; status::words(self.latest.len())]);
        let (start, count) = (words.as_mut_ptr().cast(), words.len() as c_int);
        // SAFETY: the words are left alone, and not freed, until the receive has completed.
        unsafe {
            let (word, mut request) = (ffi::RSMPI_UINT64_T, ffi::RSMPI_REQUEST_NULL);
            call!(MPI_Irecv(start, count, word, anyone, 0, self.comm, &mut request))?;
            Ok(Some(Transfer { words, requests: vec![request] }))
        }
    }
}
