//! Sums by MPI's own non-blocking collectives, which `--sum-order mpi` uses between hosts.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::time::Duration;

use mpi::ffi;
use oarlock_core::Result;
use oarlock_kernels::DType;

use super::{checked, deadline, test};
use crate::host::LibrarySums;

pub(super) struct MpiSums {
    timeout: Duration,
    /// A communicator for each list of ranks that has summed.
    comms: BTreeMap<Vec<usize>, ffi::MPI_Comm>,
    /// MPI uses these two during a sum. They are never freed, since a failed job may leave one open.
    words: ManuallyDrop<Vec<u64>>,
    counts: ManuallyDrop<Vec<c_int>>,
    request: Option<ffi::MPI_Request>,
}

// SAFETY: this is the sole owner of its handles, and MPI has agreed to take calls from any one
// thread at a time.
unsafe impl Send for MpiSums {}

impl MpiSums {
    pub(super) fn new(timeout: Duration) -> MpiSums {
        let (comms, words, counts) = Default::default();
        MpiSums { timeout, comms, words, counts, request: None }
    }

    fn comm(&mut self, ranks: &[usize]) -> Result<ffi::MPI_Comm> {
        if let Some(&comm) = self.comms.get(ranks) {
            return Ok(comm);
        }
        let _deadline = deadline(self.timeout, "made a group")?;
        let members = Vec::from_iter(ranks.iter().map(|&rank| rank as c_int));
        // SAFETY: the pointers are to live locals, and the count is the list's length.
        let comm = unsafe {
            let (world, mut comm) = (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_NULL);
            let [mut all, mut group] = [ffi::RSMPI_GROUP_NULL; 2];
            call!(MPI_Comm_group(world, &mut all))?;
            call!(MPI_Group_incl(all, members.len() as c_int, members.as_ptr(), &mut group))?;
            call!(MPI_Comm_create_group(world, group, super::NEW_GROUP, &mut comm))?;
            call!(MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
            call!(MPI_Group_free(&mut group))?;
            call!(MPI_Group_free(&mut all))?;
            comm
        };
        self.comms.insert(ranks.into(), comm);
        Ok(comm)
    }
}

impl LibrarySums for MpiSums {
    fn start(
        &mut self,
        ranks: &[usize],
        dtype: DType,
        terms: &[u8],
        pieces: Option<&[usize]>,
    ) -> Result<()> {
        assert!(self.request.is_none() && matches!(dtype, DType::F32 | DType::F64));
        assert!(pieces.is_none_or(|it| it.len() == ranks.len()));
        assert!(pieces.is_none_or(|it| it.iter().sum::<usize>() == terms.len()));
        let (comm, count) = (self.comm(ranks)?, |bytes: &usize| (bytes / dtype.size()) as c_int);
        // The result comes first, and then the terms.
        let half = terms.len().div_ceil(size_of::<u64>());
        self.words.resize(2 * half, 0);
        let (to, from) = self.words.split_at_mut(half);
        bytemuck::cast_slice_mut(from)[..terms.len()].copy_from_slice(terms);
        self.counts.splice(.., pieces.into_iter().flatten().map(count));
        let (to, from, counts) =
            (to.as_mut_ptr().cast(), from.as_ptr().cast(), self.counts.as_ptr());
        // SAFETY: both halves hold all the elements, there is a count for each rank, and none of
        // these is touched or freed until the request has completed.
        unsafe {
            let item = if dtype == DType::F32 { ffi::RSMPI_FLOAT } else { ffi::RSMPI_DOUBLE };
            let (sum, all, mut request) =
                (ffi::RSMPI_SUM, count(&terms.len()), ffi::RSMPI_REQUEST_NULL);
            match pieces {
                Some(_) => {
                    call!(MPI_Ireduce_scatter(from, to, counts, item, sum, comm, &mut request))
                }
                None => call!(MPI_Iallreduce(from, to, all, item, sum, comm, &mut request)),
            }?;
            self.request = Some(request);
        }
        Ok(())
    }

    fn try_finish(&mut self, out: &mut [u8]) -> Result<bool> {
        if test(self.request.as_mut().expect("a sum has been started"))?.is_none() {
            return Ok(false);
        }
        self.request = None;
        out.copy_from_slice(&bytemuck::cast_slice(&self.words)[..out.len()]);
        Ok(true)
    }
}
