//! The state of one open GPU.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::compiler::Kernel;
use super::memory::{Driver, MemoryPlan, Pool};
use super::nvidia::blas::{Blas, Gemm, WORKSPACE_BYTES};
use super::nvidia::driver::{self, Context, Function, Grid};
use super::staging::Staging;
use super::transfers::{Transfer, Transfers};
use super::{Event, GpuInfo, Library, Stream, lock};
use crate::{Array, Device, Error, Fault, Result};

/// The first compute capability that has `bf16`.
const LEAST_CAPABILITY: [u32; 2] = [8, 0];
/// The device's own memory has cuBLASLt's workspace, the record of `Faults` in `common.cu`, and then
/// the counters of `Meeting` in `reduce.cu`.
const FAULT_OFFSET: usize = WORKSPACE_BYTES;
const FAULT_BYTES: usize = 16;
pub(super) const COUNTERS: usize = 4096;
/// Left free for the kernels that cuBLASLt loads when it first meets a product.
const ROOM_FOR_BLAS: usize = 256 << 20;
/// Kernels wait for a transfer that is followed by so many, which bounds the number of events.
const MOST_UNAWAITED: u64 = 4096;

/// The GPU behind a CUDA [`Device`].
///
/// All kernels run on its [`stream`](Gpu::stream), and a dropped array's memory is reused in that
/// stream's order. So other work on arrays goes through [`transfer`](Gpu::transfer).
pub struct Gpu {
    info: GpuInfo,
    blas: Mutex<Blas>,
    functions: Mutex<HashMap<Kernel, Function>>,
    pub(super) pool: Mutex<Pool>,
    pub(super) staging: Mutex<Staging>,
    transfers: Transfers,
    failure: OnceLock<Error>,
    allows_tf32: AtomicBool,
    own_memory: usize,
    stream: Stream,
    pub(super) context: Arc<Context>,
}

/// A run of a function that has a [`MemoryPlan`]. It ends when this is dropped.
pub(crate) struct Run<'a>(&'a Gpu, &'a MemoryPlan);

impl Gpu {
    /// The GPU of a device, unless that is the CPU.
    pub fn of(device: &Device) -> Option<&Gpu> {
        (&*device.0 as &dyn Any).downcast_ref()
    }

    /// Which GPU this is.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// Lets products of `f32` round their factors to TF32, which tensor cores take.
    pub fn allow_tf32(&self, is_allowed: bool) {
        self.allows_tf32.store(is_allowed, Ordering::Relaxed);
    }

    /// Whether they may.
    pub fn allows_tf32(&self) -> bool {
        self.allows_tf32.load(Ordering::Relaxed)
    }

    /// Makes this the calling thread's GPU, for calls into other CUDA libraries.
    pub fn make_current(&self) -> Result<()> {
        self.context.make_current()
    }

    /// The stream on which the device's kernels run.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Creates a stream whose work runs alongside the kernels, and goes first when both are ready.
    pub fn new_stream(&self) -> Result<Stream> {
        Stream::new(&self.context, -1)
    }

    /// Creates an event for this GPU's streams.
    pub fn new_event(&self) -> Result<Event> {
        Event::new(&self.context)
    }

    /// Has `queue` put work on the second stream, which reads `sources` and writes `results`.
    ///
    /// The arrays can be used and dropped at once, as if the work had finished. `queue` itself must
    /// use none, and nothing may share a result's buffer.
    pub fn transfer<E: From<Error>>(
        &self,
        sources: &[Array],
        results: &mut [Array],
        queue: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Arc<Transfer>, E> {
        if !results.iter_mut().all(Array::owns_buffer) {
            return Err(Error::Invalid("the result of a transfer shares its buffer".into()).into());
        }
        let transfer = Arc::new(Transfer { ready: self.new_event()?, done: self.new_event()? });
        let number = self.transfers.start(&transfer, &self.stream, queue)?;
        sources.iter().for_each(|it| it.buffer.read_by.store(number, Ordering::Release));
        results.iter().for_each(|it| it.buffer.written_by.store(number, Ordering::Release));
        self.await_transfer(number.saturating_sub(MOST_UNAWAITED));
        Ok(transfer)
    }

    /// Holds later kernels back until the transfers up to this one have ended. The host does not
    /// wait.
    pub(crate) fn await_transfer(&self, number: u64) {
        self.transfers.await_up_to(number, &self.stream).unwrap_or_else(|error| self.fail(error));
    }

    /// Declares that arrays may hold garbage, as after a transfer that was called off. From now
    /// on, the host gets the first such error in place of any result.
    pub fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }

    /// Gives the driver the memory that no array uses, if it has fewer than `bytes` free.
    ///
    /// Call it before another library allocates, if that cannot be tried twice.
    pub fn make_room(&self, bytes: usize) -> Result<()> {
        if self.context.free_bytes()? < bytes {
            lock(&self.pool).free_idle(self)?;
        }
        Ok(())
    }

    pub(crate) fn open(ordinal: usize) -> Result<Gpu> {
        let info = driver::describe(ordinal)?;
        let (name, [major, minor]) = (&info.name, info.capability);
        if info.capability < LEAST_CAPABILITY {
            return Err(Error::Device(format!(
                "GPU {ordinal} ({name}) has compute capability {major}.{minor}, but 8.0 is needed"
            )));
        }
        Library::Nvrtc.load()?;
        let context = Arc::new(Context::retain(ordinal)?);
        let stream = Stream::new(&context, 0)?;
        let transfers = Transfers::new(Stream::new(&context, -1)?);
        let (blas, own_bytes) = (Blas::new()?, FAULT_OFFSET + FAULT_BYTES + 4 * COUNTERS);
        let own_memory = context.allocate(own_bytes)?;
        let gpu = Gpu {
            own_memory: own_memory.ok_or_else(|| out_of_memory(&info, own_bytes, 0))?,
            info,
            blas: Mutex::new(blas),
            functions: Mutex::default(),
            pool: Mutex::default(),
            staging: Mutex::default(),
            transfers,
            failure: OnceLock::new(),
            allows_tf32: false.into(),
            stream,
            context,
        };
        // SAFETY: the record and the counters are the end of that memory.
        unsafe { gpu.stream.clear(gpu.own_memory + FAULT_OFFSET, own_bytes - FAULT_OFFSET) }?;
        Ok(gpu)
    }

    /// Queues a kernel, compiling it first if need be. See [`parameters`].
    ///
    /// # Safety
    ///
    /// The parameters have the kernel's types, and with them it stays within live buffers.
    pub(super) unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: Grid,
        parameters: &[*const c_void],
    ) -> Result<()> {
        let function = self.function(kernel, grid.shared_bytes)?;
        // SAFETY: as the caller promises.
        self.retrying(|| unsafe {
            self.context.launch(function, grid, parameters, self.stream.handle())
        })
    }

    /// How many blocks of this size the whole GPU runs at a time.
    pub(super) fn resident_blocks(&self, kernel: &Kernel, threads: usize) -> Result<usize> {
        let each = self.context.resident_blocks(self.function(kernel, 0)?, threads)?;
        Ok(each.max(1) * self.info.multiprocessors)
    }

    /// Queues a product, or returns `false` if cuBLASLt has no algorithm for it.
    ///
    /// # Safety
    ///
    /// The addresses are of live memory that is as `gemm` describes.
    pub(super) unsafe fn gemm(&self, gemm: &Gemm, addresses: [usize; 4]) -> Result<bool> {
        self.make_current()?;
        let mut blas = lock(&self.blas);
        if !blas.has_met(gemm) {
            self.make_room(ROOM_FOR_BLAS)?;
        }
        // SAFETY: as the caller promises, and only this stream uses the workspace.
        unsafe { blas.multiply(gemm, addresses, self.own_memory, &self.stream) }
    }

    /// Passes on the result of a wait, or the device's error if it failed meanwhile.
    pub(super) fn checked<T>(&self, result: Result<T>) -> Result<T> {
        self.failure.get().map_or(result, |error| Err(error.clone()))
    }

    /// `Faults` in `common.cu`.
    pub(super) fn faults(&self, tag: u32) -> [usize; 2] {
        [self.own_memory + FAULT_OFFSET, tag as usize]
    }

    pub(super) fn counters(&self) -> usize {
        self.own_memory + FAULT_OFFSET + FAULT_BYTES
    }

    pub(super) fn read_fault(&self) -> Result<Option<Fault>> {
        let mut record = [0u8; FAULT_BYTES];
        // SAFETY: the record lives as long as `self`.
        unsafe { self.stream.download(self.own_memory + FAULT_OFFSET, &mut record) }?;
        let [taken, tag] = bytemuck::pod_read_unaligned::<[u32; 2]>(&record[..8]);
        if taken == 0 {
            return Ok(None);
        }
        self.clear_fault()?;
        Ok(Some(Fault { tag, value: bytemuck::pod_read_unaligned(&record[8..]) }))
    }

    /// `last_transfer` is the last that used the buffer, or else 0.
    pub(crate) fn give_memory_back(&self, address: usize, bytes: usize, last_transfer: u64) {
        lock(&self.pool).give_back(address, bytes, last_transfer);
    }

    pub(crate) fn begin_run<'a>(&'a self, plan: &'a MemoryPlan) -> Result<Option<Run<'a>>> {
        let has_begun = lock(&self.pool).begin_run(plan, self)?;
        Ok(has_begun.then(|| Run(self, plan)))
    }

    fn clear_fault(&self) -> Result<()> {
        // SAFETY: the record lives as long as `self`.
        unsafe { self.stream.clear(self.own_memory + FAULT_OFFSET, FAULT_BYTES) }
    }

    fn function(&self, kernel: &Kernel, shared_bytes: usize) -> Result<Function> {
        let mut functions = lock(&self.functions);
        if let Some(&function) = functions.get(kernel) {
            return Ok(function);
        }
        let compiled = kernel.compiled(self.info.capability)?;
        // SAFETY: the cubin is from NVRTC, or from a file whose checksum holds.
        let function = self.retrying(|| unsafe {
            self.context.load(&compiled.cubin, &compiled.symbols[0], shared_bytes)
        })?;
        functions.insert(kernel.clone(), function);
        Ok(function)
    }

    /// Tries a failed call again with the pool's idle memory freed. The driver needs some of its
    /// own to load a kernel, and for the stacks of its threads.
    fn retrying<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        call().or_else(|error| {
            let has_freed = lock(&self.pool).free_idle(self);
            if matches!(has_freed, Ok(true)) { call() } else { Err(error) }
        })
    }
}

impl Driver for Gpu {
    fn allocate(&self, bytes: usize) -> Result<Option<usize>> {
        self.context.allocate(bytes)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: the work that the caller allows for has finished.
        unsafe { self.context.free(address) }
    }

    fn last_awaited(&self) -> u64 {
        self.transfers.last_awaited()
    }

    fn await_transfer(&self, number: u64) {
        Gpu::await_transfer(self, number);
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        lock(&self.0.pool).end_run(self.1);
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // After a failure the driver refuses all calls, and frees everything with the context.
        if self.stream.synchronize().is_ok() && lock(&self.pool).free_idle(self).is_ok() {
            // SAFETY: the stream has finished, and no array is left to queue more.
            unsafe {
                let _ = self.context.free(self.own_memory);
                for &function in lock(&self.functions).values() {
                    let _ = self.context.unload(function);
                }
            }
        }
    }
}

pub(super) fn device_name(info: &GpuInfo) -> String {
    format!("cuda:{}", info.ordinal)
}

pub(super) fn out_of_memory(info: &GpuInfo, requested: usize, in_use: usize) -> Error {
    Error::OutOfMemory { device: device_name(info), requested, in_use, capacity: info.memory_bytes }
}

/// A kernel's parameters, for [`Gpu::launch`]. Our kernels take every integer as 64 bits, so
/// `usize` stands for an integer or a pointer, and an array of them for a struct.
macro_rules! parameters {
    ($($value:expr),+ $(,)?) => {
        &[$(std::ptr::from_ref(&$value).cast()),+]
    };
}
pub(super) use parameters;
