//! Steps whose transfers run beside their kernels, as they do over MPI and NCCL.

use std::sync::Arc;

use oarlock::PipelineSchedule::OneForwardOneBackward;
use oarlock::nn::{Init, Linear, Params};
use oarlock::{
    Combine, DType, Key, Plan, Result, Tensor, Tree, World, compile, recompute, run_on_threads,
};
use oarlock_core::spmd::{Communicator, Site};
use oarlock_kernels::Array;

use super::planner;
use crate::support::{assert_close, values};

/// The same ranks, whose collectives get a thread of their own.
pub fn overlapping(world: &World) -> World {
    World::new(world.device().clone(), Arc::new(Threaded(world.communicator().clone())))
}

struct Threaded(Arc<dyn Communicator>);

macro_rules! pass_on {
    ($($method:ident($($name:ident: $ty:ty),*) -> $result:ty;)*) => {
        $(fn $method(&self, $($name: $ty),*) -> $result { self.0.$method($($name),*) })*
    };
}

impl Communicator for Threaded {
    fn gains_from_thread(&self) -> bool {
        true
    }

    fn split(&self, members: &[usize], site: Site) -> Result<Arc<dyn Communicator>> {
        Ok(Arc::new(Threaded(self.0.split(members, site)?)))
    }

    pass_on! {
        backend() -> &'static str;
        rank() -> usize;
        size() -> usize;
        set_subject(digest: u32) -> ();
        barrier(site: Site) -> Result<()>;
        any(flag: bool, site: Site) -> Result<bool>;
        broadcast(data: Array, root: usize, site: Site) -> Result<Array>;
        all_reduce(data: Array, combine: Combine, site: Site) -> Result<Array>;
        reduce_scatter(data: &Array, counts: &[usize], site: Site) -> Result<Array>;
        all_gather(piece: &Array, counts: &[usize], site: Site) -> Result<Array>;
        all_to_all(pieces: &[Array], counts: &[usize], site: Site) -> Result<Vec<Array>>;
        exchange(dtype: DType, to: &[(usize, Array)], from: &[(usize, usize)], site: Site) -> Result<Vec<Array>>;
    }
}

const LAYERS: usize = 8;
const WIDTH: usize = 128;
const LAYER_BYTES: usize = 2 * 4 * WIDTH * (WIDTH + 1);

#[derive(Clone, Tree)]
struct Model {
    layers: Vec<[Linear; 2]>,
}

fn build(plan: &Plan, rows: usize) -> Result<(Model, Tensor)> {
    let params = Params::random(plan, Key::new(0)).at("layers");
    let layer = |index: usize| {
        let linear = |part: usize| {
            Linear::new(&params.at(index).at(part), &[WIDTH], &[WIDTH], Init::Normal(0.05))
        };
        Ok([linear(0)?, linear(1)?])
    };
    let model = Model { layers: (0..LAYERS).map(layer).collect::<Result<_>>()? };
    Ok((model, plan.batch().normal(Key::new(1), [rows, WIDTH])?))
}

fn loss(recomputes: bool) -> impl Fn(&Model, &Tensor, Key) -> Result<(Tensor, Tensor)> {
    move |model, x, _| {
        let mut y = x.clone();
        for [up, down] in &model.layers {
            let layer = |y: &Tensor| down.forward(&up.forward(y)?.tanh()?)? + y;
            y = if recomputes { recompute(&y, layer) } else { layer(&y) }?;
        }
        Ok((y.sum_of_squares()?, x.mesh().replicated().scalar(x.shape()[0] as i64)?))
    }
}

/// The lowered graph of a step, and the loss and the gradients that it gives.
fn step(plan: &Plan, rows: usize, recomputes: bool) -> Result<(String, Vec<f64>)> {
    let step = compile(|(model, x)| {
        plan.value_and_grad(&model, &x, Key::new(2), DType::F32, loss(recomputes))
    });
    let inputs = build(plan, rows)?;
    let (text, results) = (step.lowered(&inputs)?, step.call(inputs)?);
    let numbers = results.leaves().into_iter().map(|(_, leaf)| values(leaf));
    Ok((text, numbers.collect::<Result<Vec<_>>>()?.concat()))
}

fn fsdp(world: &World) -> Result<Plan> {
    Plan::new(&world.mesh([("fsdp", world.size())])?).fsdp("fsdp")
}

#[test]
fn fsdp_moves_a_layer_at_a_time_and_one_ahead() {
    run_on_threads(3, |world| {
        let wanted = step(&Plan::new(fsdp(&world)?.mesh()), 6, false)?.1;
        for recomputes in [false, true] {
            let (text, got) = step(&fsdp(&overlapping(&world))?, 6, recomputes)?;
            assert_close(&got, &wanted, 1e-4, recomputes);
            // The last layer stays whole between its two passes.
            assert_eq!(text.matches("all_gather<").count(), 2 * LAYERS - 1, "{text}");
            assert!(
                (LAYERS - 1..=LAYERS).contains(&text.matches("reduce_scatter<").count()),
                "{text}"
            );
            let before_any_product = &text[..text.find("= wait(").unwrap()];
            assert_eq!(before_any_product.matches("start all_gather<").count(), 2, "{text}");
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_second_micro_batch_adds_only_sharded_gradients_to_the_peak() {
    run_on_threads(4, |world| {
        let peak = |count| {
            let plan = fsdp(&world)?.micro_batches(count, OneForwardOneBackward)?;
            Ok::<_, oarlock::Error>(
                planner(&world).predict(&plan, |it| build(it, 4 * count), loss(false))?.peak_bytes
                    as usize,
            )
        };
        let (one, two) = (peak(1)?, peak(2)?);
        assert!(two < one + LAYERS * LAYER_BYTES / 4 * 11 / 10, "{one}, then {two}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_step_keeps_the_activations_of_one_micro_batch_at_a_time() {
    run_on_threads(2, |world| {
        let plan = Plan::new(&world.mesh([("data", 2)])?).data("data")?;
        let peak = |count: usize| {
            let plan = plan.clone().micro_batches(count, OneForwardOneBackward)?;
            let prediction =
                planner(&world).predict(&plan, |it| build(it, 4096 * count), loss(false))?;
            Ok::<_, oarlock::Error>(prediction.peak_bytes as usize)
        };
        // Each rank also has the whole input, its own shard of that, and the gradients so far.
        let besides = 4 * 4096 * WIDTH * 4 * 3 / 2 + LAYERS * LAYER_BYTES;
        let (one, four) = (peak(1)?, peak(4)?);
        assert!(four < one + besides * 11 / 10, "{one}, then {four}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn micro_batches_are_a_loop_with_or_without_stages() {
    run_on_threads(2, |world| {
        let mesh = world.mesh([("a", 2)])?;
        let stages = [("layers.5", 1), ("layers.6", 1), ("layers.7", 1)];
        let wanted = step(&Plan::new(&mesh), 29, false)?.1;
        for plan in [Plan::new(&mesh).fsdp("a")?, Plan::new(&mesh).pipeline("a", &stages)?] {
            let lines = |count| {
                let (text, got) =
                    step(&plan.clone().micro_batches(count, OneForwardOneBackward)?, 29, false)?;
                assert_close(&got, &wanted, 1e-4, count);
                Ok::<_, oarlock::Error>(text.lines().count())
            };
            let (few, many) = (lines(8)?, lines(22)?);
            assert!(many < few * 11 / 10, "{few} lines, then {many}");
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_prediction_counts_only_the_transfers_that_stay_exposed() {
    run_on_threads(2, |world| {
        let seconds = |bandwidth: f64, overlaps: bool| {
            let mut cluster = oarlock::Cluster::h100();
            (cluster.device.f32_flops, cluster.device.overlaps) = (1e9, overlaps);
            cluster.within_host.bytes_per_second = bandwidth;
            let planner = planner(&world).cluster(cluster);
            Ok::<_, oarlock::Error>(
                planner.predict(&fsdp(&world)?, |it| build(it, 64), loss(false))?.step_seconds,
            )
        };
        let kernels = seconds(1e15, false)?;
        let (all, exposed) = (seconds(1e8, false)? - kernels, seconds(1e8, true)? - kernels);
        assert!(
            all > kernels / 10.0 && exposed > 0.0 && exposed < all / 5.0,
            "{kernels}, {all}, {exposed}"
        );
        Ok(())
    })
    .unwrap();
}
