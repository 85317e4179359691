//! The most FLOP/s that a device gives in a matrix product.

use std::panic::Location;
use std::time::{Duration, Instant};

use oarlock_kernels::cuda::Gpu;
use oarlock_kernels::{Array, Device};

use crate::{DType, Result, World};

const ROUNDS: usize = 7;
/// A product grows until it takes this long, so that starting it costs little.
const LONG_ENOUGH: Duration = Duration::from_millis(1);
/// The most rows of a product on a CPU's thread, and the longest side of one on a GPU.
const LARGEST: [usize; 2] = [512, 8192];

/// The sum over all ranks, which measure at the same time, as they work in a step.
pub(crate) fn peak_flops_of_all(world: &World, dtype: DType) -> Result<f64> {
    world.barrier()?;
    let own = [peak_flops(world.device(), dtype)?];
    Ok(world.gather_lists(&own, Location::caller())?.into_iter().flatten().sum())
}

/// It takes some hundredths of a second.
fn peak_flops(device: &Device, dtype: DType) -> Result<f64> {
    // What a second handle allocates counts toward no tensor's peak, and is freed with it.
    let twin = match Gpu::of(device) {
        Some(gpu) => Device::cuda(gpu.info().ordinal)?,
        None => Device::cpu(device.threads())?,
    };
    Gpu::of(&twin).zip(Gpu::of(device)).inspect(|(twin, gpu)| twin.allow_tf32(gpu.allows_tf32()));
    let ones = |shape: &[usize]| Array::full(&twin, dtype, shape, 1.0.into());
    let mut side = 64;
    loop {
        // A CPU's threads each take a product that stays in their caches.
        let (batch, [k, n]) = (twin.threads(), if twin.is_host() { [256, 192] } else { [side; 2] });
        let (a, b, mut best) = (ones(&[batch, side, k])?, ones(&[batch, k, n])?, Duration::MAX);
        for _ in 0..ROUNDS {
            twin.synchronize()?;
            let started = Instant::now();
            a.matmul(&b, None)?;
            twin.synchronize()?;
            best = best.min(started.elapsed());
        }
        if best >= LONG_ENOUGH || side >= LARGEST[usize::from(!twin.is_host())] {
            return Ok(2.0 * (batch * side * k * n) as f64 / best.as_secs_f64().max(1e-9));
        }
        side *= 2;
    }
}
