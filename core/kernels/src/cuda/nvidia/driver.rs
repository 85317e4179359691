//! The driver's devices, contexts, memory and modules.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUfunction_attribute, CUmodule, CUresult, CUstream, CUuuid,
};

use super::library::{Library, Status};
use crate::{Error, Result};

crate::nvidia_api! {
    Driver, sys, CUresult;
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
}

/// One GPU, as the driver describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its place among the GPUs that this process sees.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Tells it from every other GPU, on any host.
    pub uuid: [u8; 16],
    /// Its major and minor compute capability.
    pub capability: [u32; 2],
    /// All of its memory.
    pub memory_bytes: usize,
    /// Its streaming multiprocessors.
    pub multiprocessors: usize,
}

/// How many GPUs this process sees. Having none is an error, which names what is missing.
pub fn device_count() -> Result<usize> {
    let (api, mut count) = (api()?, 0);
    // SAFETY: the call takes no pointer.
    let status = unsafe { (api.cuInit)(0) };
    if status != CUresult::CUDA_ERROR_NO_DEVICE as Status {
        check(status, "starting NVIDIA's driver")?;
        // SAFETY: it writes one integer.
        check(unsafe { (api.cuDeviceGetCount)(&mut count) }, "counting GPUs")?;
    }
    if count == 0 {
        let message = "NVIDIA's driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES";
        return Err(Error::Device(message.into()));
    }
    Ok(count as usize)
}

/// The GPU with this number. It takes no memory there.
pub fn describe(ordinal: usize) -> Result<GpuInfo> {
    use CUdevice_attribute::*;
    let (api, device, what) = (api()?, device(ordinal)?, "describing a GPU");
    let (mut name, mut uuid, mut memory_bytes) = ([0u8; 256], CUuuid { bytes: [0; 16] }, 0);
    // SAFETY: each call writes within the variable that it is given.
    unsafe {
        check((api.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device), what)?;
        check((api.cuDeviceGetUuid_v2)(&mut uuid, device), what)?;
        check((api.cuDeviceTotalMem_v2)(&mut memory_bytes, device), what)?;
    }
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        check(unsafe { (api.cuDeviceGetAttribute)(&mut value, which, device) }, what)?;
        Ok(value as u32)
    };
    Ok(GpuInfo {
        ordinal,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        uuid: bytemuck::cast(uuid.bytes),
        capability: [
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ],
        memory_bytes,
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
    })
}

fn device(ordinal: usize) -> Result<CUdevice> {
    let (count, mut device) = (device_count()?, 0);
    if ordinal >= count {
        return Err(Error::Device(format!(
            "there is no GPU {ordinal}: this process sees {count}, numbered from 0. Start at most \
             one rank for each GPU, and check CUDA_VISIBLE_DEVICES"
        )));
    }
    // SAFETY: it writes one integer.
    check(unsafe { (api()?.cuDeviceGet)(&mut device, ordinal as c_int) }, "choosing a GPU")?;
    Ok(device)
}

pub(super) fn check(status: Status, doing: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Device(format!("{doing} failed: {}", Library::Driver.explain(status)))),
    }
}

/// A reference to a GPU's primary context, which all libraries in the process share.
#[derive(Debug)]
pub(crate) struct Context {
    device: CUdevice,
    handle: usize,
}

/// A kernel in a loaded module.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Function {
    module: usize,
    handle: usize,
}

/// The shape of a launch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    /// Along x and y.
    pub threads: [usize; 2],
    /// Dynamic shared memory for each block.
    pub shared_bytes: usize,
}

impl Context {
    pub(crate) fn retain(ordinal: usize) -> Result<Context> {
        let (device, mut handle) = (device(ordinal)?, null_mut());
        // SAFETY: it writes one handle.
        let status = unsafe { (api()?.cuDevicePrimaryCtxRetain)(&mut handle, device) };
        check(status, &format!("opening GPU {ordinal}"))?;
        Ok(Context { device, handle: handle as usize })
    }

    pub(crate) fn make_current(&self) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        check(unsafe { (api()?.cuCtxSetCurrent)(self.handle as _) }, "selecting a GPU")
    }

    /// The driver's functions, with this context current.
    pub(super) fn current(&self) -> Result<&'static Api> {
        self.make_current().and(api())
    }

    /// Returns `None` if the GPU has no room.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Option<usize>> {
        let mut address = 0;
        // SAFETY: it writes one address.
        match unsafe { (self.current()?.cuMemAlloc_v2)(&mut address, bytes) } {
            status if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status => Ok(None),
            status => check(status, "allocating GPU memory").map(|()| Some(address as usize)),
        }
    }

    /// # Safety
    ///
    /// `address` is from [`allocate`](Context::allocate), and nothing uses it any more.
    pub(crate) unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        check(unsafe { (self.current()?.cuMemFree_v2)(address as _) }, "freeing GPU memory")
    }

    pub(crate) fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        let status = unsafe { (self.current()?.cuMemGetInfo_v2)(&mut free, &mut total) };
        check(status, "asking for the GPU's free memory").map(|()| free)
    }

    pub(crate) fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        let mut address = null_mut();
        // SAFETY: it writes one address.
        let status = unsafe { (self.current()?.cuMemHostAlloc)(&mut address, bytes, 0) };
        check(status, "allocating pinned memory").map(|()| address as usize)
    }

    /// # Safety
    ///
    /// `address` is from [`allocate_pinned`](Context::allocate_pinned), and nothing uses it.
    pub(crate) unsafe fn free_pinned(&self, address: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        check(unsafe { (self.current()?.cuMemFreeHost)(address as _) }, "freeing pinned memory")
    }

    /// Loads a kernel that may be launched with this much dynamic shared memory.
    ///
    /// # Safety
    ///
    /// `cubin` is all that NVRTC produced: the driver takes no length.
    pub(crate) unsafe fn load(
        &self,
        cubin: &[u8],
        symbol: &CStr,
        shared_bytes: usize,
    ) -> Result<Function> {
        let (api, what) = (self.current()?, "loading a kernel");
        let (mut module, mut handle) = (null_mut(), null_mut());
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the image is whole, and each call takes the handle that the one before wrote.
        unsafe {
            check((api.cuModuleLoadData)(&mut module, cubin.as_ptr().cast()), what)?;
            check((api.cuModuleGetFunction)(&mut handle, module, symbol.as_ptr()), what)?;
            if shared_bytes > 0 {
                check((api.cuFuncSetAttribute)(handle, limit, shared_bytes as c_int), what)?;
            }
        }
        Ok(Function { module: module as usize, handle: handle as usize })
    }

    /// # Safety
    ///
    /// Nothing runs `function` or will.
    pub(crate) unsafe fn unload(&self, function: Function) -> Result<()> {
        // SAFETY: as the caller promises.
        let status = unsafe { (self.current()?.cuModuleUnload)(function.module as _) };
        check(status, "unloading a kernel")
    }

    /// How many blocks of this size one multiprocessor runs at a time.
    pub(crate) fn resident_blocks(&self, function: Function, threads: usize) -> Result<usize> {
        let (ask, mut blocks) = (self.current()?.cuOccupancyMaxActiveBlocksPerMultiprocessor, 0);
        // SAFETY: it writes one integer, about a function that is loaded.
        let status = unsafe { ask(&mut blocks, function.handle as _, threads as c_int, 0) };
        check(status, "sizing a launch").map(|()| blocks as usize)
    }

    /// # Safety
    ///
    /// `parameters` point to values that the kernel takes, with which it stays in live memory.
    /// `stream` is the handle of a live stream.
    pub(crate) unsafe fn launch(
        &self,
        function: Function,
        grid: Grid,
        parameters: &[*const c_void],
        stream: *mut c_void,
    ) -> Result<()> {
        let Grid { blocks, threads: [x, y], shared_bytes } = grid;
        crate::error::ensure!(blocks <= i32::MAX as usize, "a GPU cannot run {blocks} blocks");
        let [blocks, x, y, shared] = [blocks, x, y, shared_bytes].map(|size| size as c_uint);
        let (launch, kernel) = (self.current()?.cuLaunchKernel, function.handle as _);
        let (stream, values) = (stream.cast(), parameters.as_ptr() as _);
        // SAFETY: as the caller promises. The driver copies the parameters, and writes none.
        let status =
            unsafe { launch(kernel, blocks, 1, 1, x, y, 1, shared, stream, values, null_mut()) };
        check(status, "launching a kernel")
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Ok(api) = api() {
            // SAFETY: this gives up the reference that `retain` took.
            unsafe { (api.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}
