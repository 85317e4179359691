//! Times the ops of `benches/peers/dtensor_ops.py`, and the machine's peaks. It prints JSON.
//!
//! ```text
//! launch --nproc 2 --example speed
//! ```

mod machine;

use std::hint::black_box;
use std::panic::Location;
use std::time::Instant;

use oarlock::{DType, Device, Key, Partial, Replicate, Result, Shard, Tensor, World, concat};
use oarlock_core::spmd::Combine;
use oarlock_kernels::Array;
use serde_json::json;

const WARM_UPS: usize = 2;
const SAMPLES: usize = 15;
const SIZE: usize = 4096;

fn main() -> Result<()> {
    let world = oarlock::init(Device::Cpu)?;
    let mesh = world.mesh([("ranks", world.size())])?;
    let by_rows = |seed, size| mesh.place([Shard(0)]).normal(Key::new(seed), [size, size]);
    let (tiny, a, b) = (by_rows(0, 8)?, by_rows(1, SIZE)?, by_rows(2, SIZE)?);
    let terms = vec![1f32; SIZE * SIZE];
    let summand = mesh.place([Partial]).from_local(&terms, [SIZE, SIZE])?;
    let time = |calls, op: &dyn Fn() -> Result<Tensor>| median(&world, calls, || op().map(drop));
    let seconds = json!({
        "tiny_add": time(1000, &|| &tiny + &tiny)?,
        "roll_sharded_axis": time(1, &|| a.roll(1, 0))?,
        "cat_sharded_axis": time(1, &|| concat(&[&a, &b], 0))?,
        "cat_other_axis": time(1, &|| concat(&[&a, &b], 1))?,
        "shard0_to_shard1": time(1, &|| a.reshard([Shard(1)]))?,
        "shard0_to_replicate": time(1, &|| a.reshard([Replicate]))?,
        "partial_to_replicate": time(1, &|| summand.reshard([Replicate]))?,
        "all_reduce_4B": all_reduce(&world, 50, 1)?,
        "all_reduce_64MiB": all_reduce(&world, 1, 16 << 20)?,
    });

    // All ranks work at once, as they do in a job.
    let rate = |amount: f64, seconds: f64| amount * world.size() as f64 / seconds;
    let flops =
        rate(machine::multiply_add(), median(&world, 1, || Ok(_ = machine::multiply_add()))?);
    let mut streams = machine::Streams::new();
    let bytes = rate(streams.pass(), median(&world, 1, || Ok(_ = black_box(streams.pass())))?);
    if world.rank() == 0 {
        println!("{}", json!({ "seconds": seconds, "flops": flops, "bytes_per_second": bytes }));
    }
    Ok(())
}

/// In place on a plain buffer, as `torch.distributed.all_reduce` is.
fn all_reduce(world: &World, calls: usize, elements: usize) -> Result<f64> {
    let mut buffer = Some(Array::zeros(world.device(), DType::F32, &[elements])?.into_writable()?);
    median(world, calls, || {
        let sum = |data| world.communicator().all_reduce(data, Combine::Sum, Location::caller());
        buffer = buffer.take().map(sum).transpose()?;
        Ok(())
    })
}

/// The median seconds of one call, taking the slowest rank in each sample.
fn median(world: &World, calls: usize, mut op: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..WARM_UPS + SAMPLES {
        world.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| op())?;
        times.push(start.elapsed().as_secs_f64() / calls as f64);
    }
    let by_rank = world.mesh([("ranks", world.size())])?.place([Shard(0)]);
    let all = by_rank.from_local(&times[WARM_UPS..], [1, SAMPLES])?;
    let mut slowest = all.max(0)?.to_vec::<f64>()?;
    slowest.sort_by(f64::total_cmp);
    Ok(slowest[SAMPLES / 2])
}
