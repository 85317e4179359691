//! Times the collectives on `f32`: `launch --nproc 2 --example collectives`.

use std::panic::Location;
use std::time::{Duration, Instant};

use oarlock_core::spmd::Combine;
use oarlock_core::{Result, World};
use oarlock_dist::{Device, init};
use oarlock_kernels::{Array, DType};

fn main() -> Result<()> {
    let world = init(Device::Cpu)?;
    let (group, site) = (world.communicator(), Location::caller());
    if world.rank() == 0 {
        println!("{} ranks over {}, medians", world.size(), world.backend());
        println!(
            "{:>10} {:>14} {:>14} {:>14}",
            "bytes", "all-reduce", "reduce-scatter", "all-gather"
        );
    }
    for bytes in [4, 128 << 10, 1536 << 10, 64 << 20] {
        let (elements, ranks) = (bytes / 4, world.size());
        let counts: Vec<usize> = (0..ranks).map(|rank| (elements + rank) / ranks).collect();
        let whole = Array::zeros(world.device(), DType::F32, &[elements])?;
        let piece = Array::zeros(world.device(), DType::F32, &[counts[world.rank()]])?;
        let repeats = ((16 << 20) / bytes).clamp(1, 500);
        let reduce = median(&world, repeats, whole.clone().into_writable()?, |data| {
            group.all_reduce(data, Combine::Sum, site)
        })?;
        let scatter = median(&world, repeats, whole, |data| {
            group.reduce_scatter(&data, &counts, site).and(Ok(data))
        })?;
        let gather = median(&world, repeats, piece, |data| {
            group.all_gather(&data, &counts, site).and(Ok(data))
        })?;
        if world.rank() == 0 {
            println!("{bytes:>10} {reduce:>14.1?} {scatter:>14.1?} {gather:>14.1?}");
        }
    }
    Ok(())
}

/// The time of one call, over several trials of `repeats` calls each.
fn median(
    world: &World,
    repeats: usize,
    mut data: Array,
    call: impl Fn(Array) -> Result<Array>,
) -> Result<Duration> {
    let mut trials = [Duration::ZERO; 9];
    for trial in &mut trials {
        world.communicator().barrier(Location::caller())?;
        let start = Instant::now();
        data = (0..repeats).try_fold(data, |data, _| call(data))?;
        *trial = start.elapsed() / repeats as u32;
    }
    trials.sort();
    Ok(trials[trials.len() / 2])
}
