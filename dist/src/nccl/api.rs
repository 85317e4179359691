//! Every call into NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use oarlock_core::Result;
use oarlock_core::spmd::Combine;
use oarlock_kernels::DType;
use oarlock_kernels::cuda::{Library, Status, Stream};

use crate::host::failure;

/// The name under which the ranks of a new communicator meet.
pub(super) type Id = [u8; 128];

/// One rank's end of an NCCL communicator. Only [`destroy`](Comm::destroy) and
/// [`abort`](Comm::abort) free it.
pub(super) struct Comm(ncclComm_t);

// SAFETY: any thread may use a communicator, as long as only one does at a time.
unsafe impl Send for Comm {}

/// Elements in a GPU's memory.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub address: usize,
    pub elements: usize,
    pub dtype: DType,
}

/// One call, and the span that gives it its count, which is the same on all ranks that take part.
pub(super) type Op = (Action, Span);

/// What a call does with its span. Ranks are those of the communicator.
#[derive(Clone, Copy)]
pub(super) enum Action {
    /// In place.
    AllReduce(Combine),
    /// In place.
    Broadcast { root: usize },
    /// Sums it into an address, of which only the root's is used.
    Reduce { root: usize, into: usize },
    /// Fills it with a sum. The address has as many elements for each rank.
    ReduceScatter { from: usize },
    /// Gathers all ranks' at an address.
    AllGather { into: usize },
    /// To this rank.
    Send(usize),
    /// From this rank.
    Receive(usize),
}

oarlock_kernels::nvidia_api! {
    Nccl, sys, ncclResult_t;
    ncclGetUniqueId(*mut ncclUniqueId);
    ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int);
    ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t);
    ncclCommDestroy(ncclComm_t);
    ncclCommAbort(ncclComm_t);
    ncclGroupStart();
    ncclGroupEnd();
    ncclAllReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    );
    ncclBroadcast(
        *const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
    );
    ncclReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t,
        cudaStream_t
    );
    ncclReduceScatter(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    );
    ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t);
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
}

/// Loads NCCL. An error says what to install.
pub(super) fn load() -> Result<()> {
    api()?;
    Ok(())
}

/// One rank of a new communicator calls this, and tells the others.
pub(super) fn unique_id() -> Result<Id> {
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: it writes one id.
    check(unsafe { (api()?.ncclGetUniqueId)(&mut id) })?;
    Ok(bytemuck::cast(id.internal))
}

impl Comm {
    /// Waits for all the ranks. The communicator belongs to the calling thread's GPU.
    pub(super) fn join(id: Id, rank: usize, size: usize) -> Result<Comm> {
        let (id, mut handle) = (ncclUniqueId { internal: bytemuck::cast(id) }, null_mut());
        // SAFETY: it writes one handle.
        check(unsafe { (api()?.ncclCommInitRank)(&mut handle, size as _, id, rank as _) })?;
        Ok(Comm(handle))
    }

    /// Queues the ops as one group, so that none of them waits for another.
    ///
    /// # Safety
    ///
    /// All that they read and write stays live, and nothing else writes it, until `stream` has
    /// passed them.
    pub(super) unsafe fn queue(&mut self, ops: &[Op], stream: &Stream) -> Result<()> {
        let api = api()?;
        // SAFETY: as the caller promises. The group ends even if a call within it fails.
        unsafe {
            check((api.ncclGroupStart)())?;
            let queued = ops.iter().try_for_each(|&op| self.call(api, op, stream));
            queued.and(check((api.ncclGroupEnd)()))
        }
    }

    /// Returns any failure of the work that was queued earlier. It does not wait.
    pub(super) fn poll(&mut self) -> Result<()> {
        let mut status: Status = 0;
        // SAFETY: the handle is alive, and it writes one status.
        check(unsafe { (api()?.ncclCommGetAsyncError)(self.0, (&raw mut status).cast()) })?;
        check(status)
    }

    /// Lets the queued work finish. It may wait for the other ranks of this host to do the same.
    pub(super) fn destroy(self) -> Result<()> {
        // SAFETY: the handle is not used again.
        check(unsafe { (api()?.ncclCommDestroy)(self.0) })
    }

    /// Makes the queued work end at once, whatever it has written.
    pub(super) fn abort(self) -> Result<()> {
        // SAFETY: the handle is not used again.
        check(unsafe { (api()?.ncclCommAbort)(self.0) })
    }

    /// # Safety
    ///
    /// As for [`queue`](Comm::queue).
    unsafe fn call(&mut self, api: &Api, (action, span): Op, stream: &Stream) -> Result<()> {
        let (comm, stream, sum) = (self.0, stream.handle().cast(), ncclRedOp_t::ncclSum);
        let (at, count, dtype) = (span.address as *mut c_void, span.elements, element(span.dtype)?);
        // SAFETY: as the caller promises.
        check(unsafe {
            match action {
                Action::AllReduce(combine) => {
                    (api.ncclAllReduce)(at, at, count, dtype, operator(combine), comm, stream)
                }
                Action::Broadcast { root } => {
                    (api.ncclBroadcast)(at, at, count, dtype, root as _, comm, stream)
                }
                Action::Reduce { root, into } => {
                    (api.ncclReduce)(at, into as _, count, dtype, sum, root as _, comm, stream)
                }
                Action::ReduceScatter { from } => {
                    (api.ncclReduceScatter)(from as _, at, count, dtype, sum, comm, stream)
                }
                Action::AllGather { into } => {
                    (api.ncclAllGather)(at, into as _, count, dtype, comm, stream)
                }
                Action::Send(to) => (api.ncclSend)(at, count, dtype, to as _, comm, stream),
                Action::Receive(from) => (api.ncclRecv)(at, count, dtype, from as _, comm, stream),
            }
        })
    }
}

impl Action {
    /// The other end of a send or a receive.
    pub(super) fn peer(self) -> Option<usize> {
        match self {
            Action::Send(peer) | Action::Receive(peer) => Some(peer),
            _ => None,
        }
    }

    /// Whether no rank can finish it before all have started it.
    pub(super) fn needs_everyone(self) -> bool {
        matches!(self, Self::AllReduce(_) | Self::ReduceScatter { .. } | Self::AllGather { .. })
    }
}

fn element(dtype: DType) -> Result<ncclDataType_t> {
    Ok(match dtype {
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::U8 | DType::Bool => ncclDataType_t::ncclUint8,
        _ => return Err(failure(format_args!("NCCL cannot carry {dtype}"))),
    })
}

fn operator(combine: Combine) -> ncclRedOp_t {
    match combine {
        Combine::Sum => ncclRedOp_t::ncclSum,
        Combine::Max => ncclRedOp_t::ncclMax,
        Combine::Min => ncclRedOp_t::ncclMin,
    }
}

fn check(status: Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    type LastError = unsafe extern "C" fn(ncclComm_t) -> *const c_char;
    const _: unsafe fn(ncclComm_t) -> *const c_char = sys::ncclGetLastError;
    // SAFETY: that is the function's type. It ignores its argument, and returns NCCL's own string.
    let detail = unsafe {
        let text = Library::Nccl.load()?.function::<LastError>("ncclGetLastError")?(null_mut());
        if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_string_lossy()
    };
    let cause = Library::Nccl.explain(status);
    Err(match detail.trim() {
        "" => failure(format_args!("NCCL failed: {cause}. NCCL_DEBUG=WARN may say why")),
        detail => failure(format_args!("NCCL failed: {cause}: {detail}")),
    })
}
