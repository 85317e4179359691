//! The driver's streams, events and transfers.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent_flags, CUresult, CUstream_flags};

use super::driver::{Context, check};
use super::library::Status;
use crate::Result;

/// A queue of work that a GPU does in order.
#[derive(Debug)]
pub struct Stream {
    context: Arc<Context>,
    handle: usize,
}

/// A mark in a [`Stream`]. One that has not been recorded counts as complete.
#[derive(Debug)]
pub struct Event {
    context: Arc<Context>,
    handle: usize,
}

impl Stream {
    /// The `CUstream`, for other libraries.
    pub fn handle(&self) -> *mut c_void {
        self.handle as _
    }

    /// Moves `event` to the end of the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        let record = self.context.current()?.cuEventRecord;
        // SAFETY: both handles are alive.
        check(unsafe { record(event.handle as _, self.handle as _) }, "recording an event")
    }

    /// Holds later work back until `event` is complete. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let wait = self.context.current()?.cuStreamWaitEvent;
        // SAFETY: both handles are alive.
        check(unsafe { wait(self.handle as _, event.handle as _, 0) }, "ordering two streams")
    }

    /// Waits for all the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        let wait = self.context.current()?.cuStreamSynchronize;
        // SAFETY: the handle is alive.
        check(unsafe { wait(self.handle as _) }, "work on the GPU")
    }

    /// Lower priorities run first, and 0 is the highest number.
    pub(crate) fn new(context: &Arc<Context>, priority: c_int) -> Result<Stream> {
        let (create, mut handle) = (context.current()?.cuStreamCreateWithPriority, null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        // SAFETY: it writes one handle.
        check(unsafe { create(&mut handle, flags, priority) }, "creating a stream")?;
        Ok(Stream { context: context.clone(), handle: handle as usize })
    }

    /// # Safety
    ///
    /// Both ranges are live, and the host's stays unchanged until the stream has passed the copy.
    pub(crate) unsafe fn upload(&self, from: *const u8, to: usize, bytes: usize) -> Result<()> {
        let copy = self.context.current()?.cuMemcpyHtoDAsync_v2;
        // SAFETY: as the caller promises.
        check(unsafe { copy(to as _, from.cast(), bytes, self.handle as _) }, "copying to the GPU")
    }

    /// Waits for the stream.
    ///
    /// # Safety
    ///
    /// The GPU's range is live.
    pub(crate) unsafe fn download(&self, from: usize, to: &mut [u8]) -> Result<()> {
        let copy = self.context.current()?.cuMemcpyDtoHAsync_v2;
        // SAFETY: `to` is borrowed until the stream has finished.
        let status = unsafe { copy(to.as_mut_ptr().cast(), from as _, to.len(), self.handle as _) };
        self.synchronize().and(check(status, "copying from the GPU"))
    }

    /// # Safety
    ///
    /// The range is live.
    pub(crate) unsafe fn clear(&self, address: usize, bytes: usize) -> Result<()> {
        let set = self.context.current()?.cuMemsetD8Async;
        // SAFETY: as the caller promises.
        check(unsafe { set(address as _, 0, bytes, self.handle as _) }, "clearing GPU memory")
    }
}

impl Event {
    /// Whether the work before the event has finished. It does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the handle is alive.
        match unsafe { (self.context.current()?.cuEventQuery)(self.handle as _) } {
            status if status == CUresult::CUDA_ERROR_NOT_READY as Status => Ok(false),
            status => check(status, "work on the GPU").map(|()| true),
        }
    }

    /// Waits for the work before the event.
    pub fn synchronize(&self) -> Result<()> {
        let wait = self.context.current()?.cuEventSynchronize;
        // SAFETY: the handle is alive.
        check(unsafe { wait(self.handle as _) }, "work on the GPU")
    }

    pub(crate) fn new(context: &Arc<Context>) -> Result<Event> {
        let (create, mut handle) = (context.current()?.cuEventCreate, null_mut());
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        // SAFETY: it writes one handle.
        check(unsafe { create(&mut handle, flags) }, "creating an event")?;
        Ok(Event { context: context.clone(), handle: handle as usize })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(api) = self.context.current() {
            // SAFETY: the handle is not used again. The driver lets queued work finish.
            unsafe { (api.cuStreamDestroy_v2)(self.handle as _) };
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(api) = self.context.current() {
            // SAFETY: the handle is not used again. The driver keeps it for streams that wait.
            unsafe { (api.cuEventDestroy_v2)(self.handle as _) };
        }
    }
}
