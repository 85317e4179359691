//! Times a few kernels and transfers on all ranks at once, as they work in a step.

use std::panic::Location;
use std::time::Instant;

use oarlock_kernels::{Array, Attention, Binary, Device, Event, Unary, Work};

use super::peak::peak_flops_of_all;
use crate::{Combine, DType, Result, World};

/// The seconds of a FLOP in each dtype, of a byte, of a kernel, of each link's latency and byte, and
/// then those of [`CoreSpeeds`](oarlock_plan::CoreSpeeds).
pub(super) type Timings = [f64; 13];

const ROUNDS: usize = 5;
/// A shared host has slow spells that outlast a kernel's rounds, most often as a job starts. So a
/// CPU's kernels are timed in turn so many times, and each one's fastest pass counts.
const PASSES: usize = 6;
/// Stands for a unit that takes no time, or that is not measured.
const NO_TIME: f64 = 1e-17;

/// The same on every rank.
pub(super) fn measure(world: &World, per_host: usize) -> Result<Timings> {
    let ([f32_flop, bf16_flop, byte], [packed_byte, operation, line, attention_flop, score]) =
        if world.device().is_host() { on_cpus(world)? } else { (on_gpus(world)?, [NO_TIME; 5]) };
    let tiny = world.mesh([("ranks", world.size())])?.replicated().ones([1], DType::F32)?;
    let kernel = median(world, || Ok(()), |()| &tiny + &tiny)?;
    let [[near, near_byte], [far, far_byte]] = links(world, per_host)?;
    let all = [
        f32_flop,
        bf16_flop,
        byte,
        kernel,
        near,
        near_byte,
        far,
        far_byte,
        packed_byte,
        operation,
        line,
        attention_flop,
        score,
    ];
    Ok(all.map(|seconds| seconds.max(NO_TIME)))
}

/// The seconds of a FLOP in each dtype, and of a byte.
fn on_gpus(world: &World) -> Result<[f64; 3]> {
    const MOST: usize = 1 << 26;
    let product = |dtype| {
        grown(MOST / 6, |count| {
            let side = count.isqrt();
            let square = Array::full(world.device(), dtype, &[1, side, side], 1.0.into())?;
            let seconds = median(world, || Ok(()), |()| Ok(square.matmul(&square, None)?))?;
            Ok([seconds, 2.0 * (side as f64).powi(3)])
        })
    };
    let byte = grown(MOST, |count| {
        let x = Array::full(world.device(), DType::F32, &[count], 1.0.into())?;
        Ok([median(world, || Ok(()), |()| add(&x, &x))?, 8.0 * count as f64])
    })?;
    Ok([product(DType::F32)?, product(DType::BF16)?, byte])
}

/// As on GPUs, and then the core's speeds.
fn on_cpus(world: &World) -> Result<([f64; 3], [f64; 5])> {
    let mut fastest = samples(world)?;
    for _ in 1..PASSES {
        for (kept, new) in fastest.iter_mut().zip(samples(world)?) {
            kept.seconds = kept.seconds.min(new.seconds);
        }
    }
    let [streaming, thin, wide, functions, short, wide_heads, thin_heads] = fastest;
    let byte = streaming.seconds / streaming.bytes;
    let [flop, packed_byte] = rates([wide, thin].map(|it| [it.flops, it.bytes, it.seconds]));
    let [attention_flop, score] = rates(
        [wide_heads, thin_heads].map(|it| [it.flops, it.scores, it.seconds - it.bytes * byte]),
    );
    let [operation, line] = [functions.seconds / functions.operations, short.seconds / short.lines];
    let [f32_peak, bf16_peak] = [DType::F32, DType::BF16].map(|it| peak_flops_of_all(world, it));
    let slowdown = Some(f32_peak? / bf16_peak?).filter(|it| it.is_finite()).unwrap_or(1.0);
    Ok(([flop, flop * slowdown, byte], [packed_byte, operation, line, attention_flop, score]))
}

/// One pass over a CPU's kernels. What is measured on counts toward a rank's peak memory, so it stays
/// small. A step finds most of its operands in memory, so these are dropped from the caches.
fn samples(world: &World) -> Result<[Sample; 7]> {
    let (threads, few) = (world.device().threads(), world.device().threads().min(8));
    let sum = |it: &[Array]| add(&it[0], &it[1]);
    let product = |rows| {
        let product = |it: &[Array]| Ok(it[0].matmul(&it[1], None)?);
        Sample::of(world, true, &[&[few, rows, 512], &[few, 512, 768]], product)
    };
    let gelu = |it: &[Array]| Ok(it[0].clone().unary(Unary::Gelu)?);
    let halves = |it: &[Array]| add(&it[0].narrow(1, 0..8)?, &it[0].narrow(1, 8..16)?);
    let attention = |width| {
        let both_passes = |it: &[Array]| {
            let op = Attention { causal: true, ..Attention::default() };
            let qkv = [&it[0], &it[1], &it[1]];
            let [y, log_sums] = op.forward(qkv)?;
            Ok(op.backward(qkv, [&y, &log_sums], &y)?)
        };
        let shapes: [&[usize]; 2] = [&[threads, 1, 1, 512, width], &[threads, 1, 512, width]];
        Sample::of(world, false, &shapes, both_passes)
    };
    Ok([
        Sample::of(world, true, &[&[few << 19][..]; 2], sum)?,
        product(16)?,
        product(384)?,
        Sample::of(world, false, &[&[threads << 16]], gelu)?,
        Sample::of(world, false, &[&[threads << 13, 16]], halves)?,
        attention(64)?,
        attention(16)?,
    ])
}

/// The time of some kernels, and the work that the cost model counts for them.
#[derive(Default)]
struct Sample {
    seconds: f64,
    flops: f64,
    bytes: f64,
    operations: f64,
    lines: f64,
    scores: f64,
}

impl Sample {
    /// Runs `kernels` on arrays of these shapes, from memory if they `are_cold`.
    fn of<T>(
        world: &World,
        are_cold: bool,
        shapes: &[&[usize]],
        kernels: impl Fn(&[Array]) -> Result<T>,
    ) -> Result<Sample> {
        let operands = |device: &Device| {
            let ones = |shape: &&[usize]| Array::full(device, DType::F32, shape, 1.0.into());
            shapes.iter().map(ones).collect::<Result<Vec<_>, _>>()
        };
        let (real, meta) = (operands(world.device())?, Device::meta_for(true));
        let cold = if are_cold { &real[..] } else { &[] };
        let evict = || Ok(cold.iter().try_for_each(Array::evict)?);
        let seconds = median(world, evict, |()| kernels(&real))?;
        let mut sample = Sample { seconds, ..Sample::default() };
        let blanks = operands(&meta)?;
        meta.take_events();
        kernels(&blanks)?;
        for event in meta.take_events() {
            let Event::Kernel { flops, bytes, work, .. } = event else { continue };
            (sample.flops, sample.bytes) = (sample.flops + flops, sample.bytes + bytes);
            match work {
                Work::Elements { operations, lines } => {
                    sample.operations += operations;
                    sample.lines += lines;
                }
                Work::Attention { scores, .. } => sample.scores += scores,
                Work::Product => {}
            }
        }
        Ok(sample)
    }
}

/// The seconds of each of two units of work, from two samples that each have their amounts and
/// their seconds. The first has more of the first unit, in proportion.
fn rates([[a, b, seconds], [c, d, other_seconds]]: [[f64; 3]; 2]) -> [f64; 2] {
    let second = (a * other_seconds - c * seconds) / (a * d - c * b);
    // A disturbed sample must leave neither rate negative.
    let second = second.min(seconds / b / 2.0).max(0.0);
    [(seconds - b * second) / a, second]
}

/// The latency and the seconds of a byte, within a host and between hosts.
fn links(world: &World, per_host: usize) -> Result<[[f64; 2]; 2]> {
    let is_host = world.device().is_host();
    let (host, place) = (world.rank() / per_host, world.rank() % per_host);
    let near = Vec::from_iter((0..per_host).map(|it| host * per_host + it));
    let far = Vec::from_iter((place..world.size()).step_by(per_host));
    let mut links = Vec::new();
    for members in [near, far].into_iter().filter(|members| members.len() > 1) {
        let (group, ranks) =
            (world.communicator().split(&members, Location::caller())?, members.len() as f64);
        let summing = |count| {
            let terms = || {
                let terms = Array::zeros(world.device(), DType::F32, &[count])?;
                is_host.then(|| terms.evict()).transpose()?;
                Ok(terms)
            };
            median(world, terms, |terms| {
                let sums = group.all_reduce(terms, Combine::Sum, Location::caller())?;
                // On a GPU, a kernel waits for the sum once it asks where that is.
                Ok((sums.address(), sums))
            })
        };
        let byte = grown(if is_host { 3 << 19 } else { 1 << 26 }, |count| {
            Ok([summing(count)?, 8.0 * (1.0 - 1.0 / ranks) * count as f64])
        })?;
        links.push([summing(1)? / ranks.log2().ceil(), byte]);
    }
    Ok([links.first(), links.last()].map(|link| link.copied().unwrap_or([NO_TIME; 2])))
}

/// The seconds of a unit, on as many elements up to `most` as a slow device takes in good time.
/// `time` gives the seconds and the units of so many elements.
fn grown(most: usize, time: impl Fn(usize) -> Result<[f64; 2]>) -> Result<f64> {
    const LONG_ENOUGH: f64 = 0.004;
    let mut count = 1 << 10;
    loop {
        let [seconds, units] = time(count)?;
        if count >= most || seconds > LONG_ENOUGH {
            return Ok(seconds / units);
        }
        count = (count * 4).min(most);
    }
}

/// The usual time of the slowest rank, since a step has no kernel at its best, and waits for all ranks.
/// `prepare` is not timed.
fn median<I, T>(
    world: &World,
    prepare: impl Fn() -> Result<I>,
    work: impl Fn(I) -> Result<T>,
) -> Result<f64> {
    let mut rounds = [0.0; ROUNDS];
    for seconds in &mut rounds {
        let input = prepare()?;
        world.device().synchronize()?;
        world.barrier()?;
        let started = Instant::now();
        let result = work(input)?;
        world.device().synchronize()?;
        *seconds = started.elapsed().as_secs_f64().max(1e-9);
        drop(result);
    }
    let mut rounds = largest(world, &rounds)?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

fn add(x: &Array, y: &Array) -> Result<Array> {
    Ok(x.clone().binary(Binary::Add, y.clone(), x.shape(), 0)?)
}

/// The largest of each value over all ranks.
pub(super) fn largest(world: &World, own: &[f64]) -> Result<Vec<f64>> {
    let all = world.gather_lists(own, Location::caller())?;
    Ok((0..own.len())
        .map(|index| all.iter().filter_map(|it| it.get(index).copied()).fold(own[index], f64::max))
        .collect())
}
