//! The emulator refuses work that could race with a transfer. A real GPU would not say.

use std::ffi::{c_int, c_void};

use oarlock_kernels::cuda::{Gpu, Library, Status, Stream};
use oarlock_kernels::{Array, Binary, DType, Device, Error, Result};

/// A communicator of one rank, whose all-gather is a copy.
struct Nccl(usize);

impl Nccl {
    fn open() -> Option<(Device, Nccl)> {
        std::env::var("OARLOCK_EMULATED_GPUS").ok().filter(|count| !count.is_empty())?;
        #[repr(C)]
        struct Id([u8; 128]);
        type Name = unsafe extern "C" fn(&mut Id) -> Status;
        type Join = unsafe extern "C" fn(&mut usize, c_int, Id, c_int) -> Status;
        let (device, library) = (Device::cuda(0).unwrap(), Library::Nccl.load().unwrap());
        let (mut id, mut comm) = (Id([0; _]), 0);
        // SAFETY: these are the functions' types.
        unsafe {
            assert_eq!(library.function::<Name>("ncclGetUniqueId").unwrap()(&mut id), 0);
            let join = library.function::<Join>("ncclCommInitRank").unwrap();
            assert_eq!(join(&mut comm, 1, id, 0), 0);
        }
        Some((device, Nccl(comm)))
    }

    /// Copies 16 bytes.
    fn copy(&self, from: usize, to: usize, stream: &Stream) -> Result<()> {
        type Gather =
            unsafe extern "C" fn(usize, usize, usize, c_int, usize, *mut c_void) -> Status;
        // SAFETY: that is the function's type, and the emulator checks the addresses.
        let status = unsafe {
            let gather = Library::Nccl.load()?.function::<Gather>("ncclAllGather")?;
            gather(from, to, 16, 0, self.0, stream.handle())
        };
        if status == 0 { Ok(()) } else { Err(Error::Device(Library::Nccl.explain(status))) }
    }
}

fn matrix(device: &Device, value: f32) -> Result<Array> {
    Array::from_slice(device, &[value; 4], &[1, 2, 2])
}

fn sum(x: &Array, y: &Array) -> Result<Array> {
    x.clone().binary(Binary::Add, y.clone(), x.shape(), 0)
}

/// What is done to a transfer's source and result while it is under way.
type Use = fn(&Device, Array, Array) -> Result<Array>;

#[test]
fn only_arrays_that_a_transfer_declares_can_be_used_meanwhile() -> Result<()> {
    let Some((device, nccl)) = Nccl::open() else { return Ok(()) };
    let gpu = Gpu::of(&device).unwrap();
    let uses: [(&str, bool, Use); 7] = [
        ("reading the source", false, |_, source, _result| sum(&source, &source)),
        ("reading the result", true, |_, source, result| sum(&source, &result)),
        ("multiplying the result", true, |_, source, result| source.matmul(&result, None)),
        ("downloading the result", true, |_, source, result| {
            result.to_vec::<f32>().and(Ok(source))
        }),
        ("overwriting the source", true, |device, source, _result| {
            source.binary(Binary::Add, matrix(device, 1.)?, &[1, 2, 2], 0)
        }),
        ("reusing the source's memory", true, |device, source, _result| {
            drop(source);
            matrix(device, 0.)
        }),
        ("reusing the result's memory", true, |device, _source, result| {
            drop(result);
            Array::zeros(device, DType::F32, &[4])
        }),
    ];
    for (name, conflicts, work) in uses {
        for is_declared in [true, false] {
            let (sources, mut results) = ([matrix(&device, 1.)?], [matrix(&device, 0.)?]);
            let (from, to) = (sources[0].address(), results[0].address());
            let count = usize::from(is_declared);
            gpu.transfer(&sources[..count], &mut results[..count], |it| nccl.copy(from, to, it))?;
            let ([source], [result]) = (sources, results);
            let outcome = work(&device, source, result);
            assert_eq!(outcome.is_ok(), is_declared || !conflicts, "{name}: {outcome:?}");
            device.synchronize()?;
            // The next case starts with an empty pool.
            drop(outcome);
            gpu.make_room(usize::MAX)?;
        }
    }
    Ok(())
}

#[test]
fn a_transfer_follows_the_kernels_and_a_free_follows_the_transfer() -> Result<()> {
    let Some((device, nccl)) = Nccl::open() else { return Ok(()) };
    let (gpu, x) = (Gpu::of(&device).unwrap(), matrix(&device, 1.)?);
    let (side, at) = (gpu.new_stream()?, x.address());
    assert!(nccl.copy(at, at, &side).is_err());
    device.synchronize()?;
    nccl.copy(at, at, &side)?;
    drop(x);
    assert!(gpu.make_room(usize::MAX).is_err());
    side.synchronize()
}
