//! The most FLOP/s that a device gives in a matrix product.

use std::panic::Location;
use std::time::{Duration, Instant};

use oarlock_kernels::cuda::Gpu;
use oarlock_kernels::{Array, Device};

use crate::{DType, Result, World};

/// The best of so many rounds counts, or of as many more as fit in this time.
const LEAST_ROUNDS: usize = 3;
const LEAST_TIME: Duration = Duration::from_millis(20);
/// A GPU's product grows until it takes this long, so that starting it costs little.
const LONG_ENOUGH: Duration = Duration::from_millis(1);
const LONGEST_SIDE: usize = 8192;

/// The sum over all ranks, which measure at the same time, as they work in a step. It is NaN if one
/// of them has no room to.
pub(crate) fn peak_flops_of_all(world: &World, dtype: DType) -> Result<f64> {
    world.barrier()?;
    let own = [peak_flops(world.device(), dtype).unwrap_or(f64::NAN)];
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
    let timed = |[batch, m, k, n]: [usize; 4], least_time| {
        let (a, b, mut best) = (ones(&[batch, m, k])?, ones(&[batch, k, n])?, Duration::MAX);
        let (first, mut rounds) = (Instant::now(), 0..);
        while rounds.next() < Some(LEAST_ROUNDS) || first.elapsed() < least_time {
            twin.synchronize()?;
            let started = Instant::now();
            a.matmul(&b, None)?;
            twin.synchronize()?;
            best = best.min(started.elapsed());
        }
        Ok::<_, crate::Error>((
            2.0 * (batch * m * k * n) as f64 / best.as_secs_f64().max(1e-9),
            best,
        ))
    };
    if twin.is_host() {
        // Each thread takes a product that stays in its cache.
        return Ok(timed([twin.threads(), 256, 256, 192], LEAST_TIME)?.0);
    }
    let mut side = 16;
    loop {
        let (rate, best) = timed([1, side, side, side], Duration::ZERO)?;
        if best >= LONG_ENOUGH || side == LONGEST_SIDE {
            return Ok(rate);
        }
        side *= 2;
    }
}
