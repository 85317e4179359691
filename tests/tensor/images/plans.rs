//! A small network of all the layers, under plans.

use oarlock::nn::{BatchNorm, Conv, GroupNorm, Init, Params, Pool, RunningStats};
use oarlock::{
    Convolution, DType, Key, Loss, PipelineSchedule, Plan, Pooling, Result, Tensor, Tree, compile,
};

use crate::plans::planner;
use crate::support::{assert_close, on_mesh, values};

const MOMENTUM: f64 = 0.25;

#[derive(Clone, Tree)]
struct Network {
    stem: Conv,
    norm: BatchNorm,
    pool: Pool,
    depthwise: Conv,
    groups: GroupNorm,
    up: Conv,
}

fn build(plan: &Plan, [images, height]: [usize; 2]) -> Result<(Network, Tensor)> {
    let (params, init) = (Params::random(plan, Key::new(0)), Init::Normal(0.3));
    let padded = || Convolution::default().with_padding(1);
    let network = Network {
        stem: Conv::without_bias(&params.at("stem"), [2, 4], &[3, 3], padded(), init)?,
        norm: BatchNorm::new(&params.at("norm"), 4, 1e-5, MOMENTUM)?,
        pool: Pool::max(Pooling::new(3).with_stride(2).with_padding(1)),
        depthwise: Conv::new(
            &params.at("depthwise"),
            [4, 4],
            &[3, 3],
            padded().with_groups(4),
            init,
        )?,
        groups: GroupNorm::new(&params.at("groups"), 2, 4, 1e-5)?,
        up: Conv::transposed(&params.at("up"), [4, 2], &[4, 4], padded().with_stride(2), init)?,
    };
    Ok((network, plan.batch().normal(Key::new(1), [images, 2, height, 6])?))
}

fn loss(is_training: bool) -> impl Fn(&Network, &Tensor, Key) -> Result<Loss> {
    move |it, x, _| {
        let mut stats = RunningStats::new(is_training);
        let y = it.pool.forward(&it.norm.forward(&it.stem.forward(x)?, &mut stats)?.tanh()?)?;
        let y = it.up.forward(&it.groups.forward(&it.depthwise.forward(&y)?)?)?;
        let count = x.mesh().replicated().scalar(x.shape().numel() as i64)?;
        Ok(stats.update(((y - x)?.sum_of_squares()?, count)))
    }
}

/// The loss, the gradients and the next running statistics of a compiled step.
fn step(plan: &Plan, sizes: [usize; 2], is_training: bool) -> Result<Vec<f64>> {
    let step = compile(|(network, x)| {
        let it = plan.gradients(&network, &x, Key::new(2), DType::F32, loss(is_training))?;
        assert_eq!((it.gradients.len(), it.updates.len()), (9, if is_training { 2 } else { 0 }));
        Ok((it.loss, it.gradients, it.updates))
    });
    let results = step.call(build(plan, sizes)?)?;
    Ok(results.leaves().iter().map(|it| values(it.1)).collect::<Result<Vec<_>>>()?.concat())
}

#[test]
fn any_plan_gives_the_gradients_and_statistics_of_one_device() {
    on_mesh(&[3], |mesh| {
        let (sizes, whole) = ([4, 8], || Plan::new(mesh));
        let wanted = step(&whole(), sizes, true)?;
        let channels = [("stem.weight", 0), ("depthwise.weight", 0), ("up.weight", 0)];
        let stages = [("stem", 0), ("norm", 0), ("depthwise", 1), ("groups", 1), ("up", 2)];
        let plans = [
            whole().data("a")?,
            whole().fsdp("a")?,
            whole().tensor("a", &channels)?,
            whole().pipeline("a", &stages)?.micro_batches(1, PipelineSchedule::GPipe)?,
            planner(mesh.world()).plan_loss(|plan| build(plan, sizes), loss(true))?,
        ];
        for (index, plan) in plans.iter().enumerate() {
            assert_close(&step(plan, sizes, true)?, &wanted, 1e-5, index);
        }
        Ok(())
    });
}

#[test]
fn the_planner_shards_one_image_over_its_height() {
    on_mesh(&[3], |mesh| {
        let sizes = [1, 120];
        let plan = planner(mesh.world()).plan_loss(|plan| build(plan, sizes), loss(true))?;
        let (network, x) = build(&plan, sizes)?;
        let run = || plan.gradients(&network, &x, Key::new(2), DType::F32, loss(true));
        let (_, moved) = mesh.world().explain(run)?;
        let has_halo =
            |op: &str| moved.transfers().iter().any(|it| it.op == op && it.kind == "exchange");
        assert!(["conv2d", "max_pool2d", "conv_transpose2d"].into_iter().all(has_halo), "{moved}");
        assert!(moved.bytes() < (x.shape().numel() * size_of::<f32>()) as u64, "{moved}");
        assert_close(&step(&plan, sizes, true)?, &step(&Plan::new(mesh), sizes, true)?, 1e-5, "");
        Ok(())
    });
}

#[test]
fn micro_batches_take_batch_norm_only_in_evaluation() {
    on_mesh(&[2], |mesh| {
        let (sizes, plan) = ([5, 4], Plan::new(mesh).data("a")?);
        let cut = plan.clone().micro_batches(2, PipelineSchedule::GPipe)?;
        assert_close(&step(&cut, sizes, false)?, &step(&plan, sizes, false)?, 1e-5, "");
        let error = step(&cut, sizes, true).unwrap_err().to_string();
        assert!(error.contains("batch_norm") && error.contains("all rows at once"), "{error}");
        Ok(())
    });
}

#[test]
fn a_layer_that_runs_twice_moves_its_statistics_twice() {
    on_mesh(&[2], |mesh| {
        let plan = Plan::new(mesh).data("a")?;
        let norm = BatchNorm::new(&Params::random(&plan, Key::new(0)), 1, 1e-5, MOMENTUM)?;
        // Its mean is 2, and its unbiased variance 4.
        let x = plan.batch().from_slice(&[0f32, 2., 4.], [3, 1])?;
        let outcome = plan.gradients(&norm, &x, Key::new(0), DType::F32, |norm, x, _| {
            let mut stats = RunningStats::new(true);
            let y = (norm.forward(x, &mut stats)? + norm.forward(&(x * 2)?, &mut stats))?;
            Ok(stats.update((y.sum_all()?, mesh.replicated().scalar(3i64)?)))
        })?;
        let moved = |old: f64, new: f64| old + MOMENTUM * (new - old);
        assert_eq!(values(&outcome.updates["running_mean"])?, [moved(moved(0., 2.), 4.)]);
        assert_eq!(values(&outcome.updates["running_var"])?, [moved(moved(1., 4.), 16.)]);
        Ok(())
    });
}

#[test]
fn running_statistics_are_not_rounded_in_a_step_of_bf16() {
    on_mesh(&[1], |mesh| {
        let (plan, everywhere) = (Plan::new(mesh), mesh.replicated());
        let mut norm = BatchNorm::new(&Params::random(&plan, Key::new(0)), 1, 0.0, MOMENTUM)?;
        norm.running_mean = everywhere.from_slice(&[100.25f32], [1])?;
        let x = everywhere.from_slice(&[100f32], [1, 1])?.cast(DType::BF16)?;
        let y = plan.compute(&norm, DType::BF16)?.forward(&x, &mut RunningStats::new(false))?;
        assert_eq!(values(&y)?, [-0.25]);
        Ok(())
    });
}
