//! The library's `Trainer`, with models that are no language models.

mod manual;

use std::path::Path;

use oarlock::nn::{Init, Linear, Params};
use oarlock::optim::{AdamW, Groups, Schedule, Sgd};
use oarlock::train::{Trainer, TrainerBuilder};
use oarlock::{
    Checkpoint, Checkpoints, Cluster, DType, Key, Layout, Loss, PipelineSchedule, Plan, Planner,
    Result, Tensor, Tree, World, run_on_threads,
};
use tempfile::tempdir;

#[derive(Clone, Tree)]
struct Model {
    first: Linear,
    second: Linear,
}

fn model(plan: &Plan, seed: u64) -> Result<Model> {
    let params = Params::random(plan, Key::new(seed));
    let layer = |name| Linear::new(&params.at(name), &[4], &[4], Init::Normal(0.5));
    Ok(Model { first: layer("first")?, second: layer("second")? })
}

fn batch(index: u64, layout: &Layout) -> Result<Tensor> {
    layout.normal(Key::new(1).at(index), [6, 4])
}

fn loss(model: &Model, x: &Tensor, key: Option<Key>) -> Result<(Tensor, Tensor)> {
    let hidden = model.first.forward(&x.cast(model.first.weight.dtype())?)?.tanh()?;
    let hidden = key.map_or(Ok(hidden.clone()), |key| hidden.dropout(0.2, key))?;
    let errors = (model.second.forward(&hidden)?.cast(DType::F32)? - x)?;
    Ok((errors.sum_of_squares()?, x.mesh().replicated().scalar(x.shape()[0] as i64)?))
}

type Builder = TrainerBuilder<'static, Model, Tensor>;

/// Weights from `seed`, batches from index `first` on, and rows divided among the ranks.
fn job(world: &World, seed: u64, first: u64) -> Result<Builder> {
    let (model, batches) =
        (move |it: &Plan| model(it, seed), move |it, to: &Layout| batch(first + it, to));
    let plan = Plan::new(&world.mesh([("data", world.size())])?).data("data")?;
    Ok(Trainer::builder(world, model, batches, loss).plan(plan).progress(false))
}

fn saving(builder: Builder, world: &World, folder: &Path) -> Result<Builder> {
    Ok(builder.checkpoints(Checkpoints::open(world, folder)?))
}

#[track_caller]
fn assert_close(got: &[f64], want: &[f64], tolerance: f64) {
    let is_close =
        |(got, want): (&f64, &f64)| (got - want).abs() <= tolerance * want.abs().max(1.0);
    assert!(got.len() == want.len() && got.iter().zip(want).all(is_close), "{got:?}, not {want:?}");
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message = outcome.map(drop).expect_err(cause).to_string();
    assert!(message.contains(cause), "`{cause}` is not in: {message}");
}

#[test]
fn frozen_weights_groups_and_validation_are_alike_under_every_kind_of_plan() {
    let train = |ranks: usize, dtype: DType, place: fn(Builder, &World) -> Result<Builder>| {
        let folder = tempdir().unwrap();
        let all = run_on_threads(ranks, |world| {
            let builder = Trainer::builder(&world, |it| model(it, 0), batch, loss).progress(false);
            let mut trainer = saving(place(builder, &world)?, &world, folder.path())?
                .optimizer(Groups::new(AdamW::default()).optimizer(["second.bias"], Sgd::default()))
                .freeze(&["first.weight"])
                .schedule(Schedule::constant(0.05, 0))
                .clip(1.0)
                .dtype(dtype)
                .validation(2, |index, layout| batch(100 + index, layout))
                .validate_every(2)
                .steps(3)
                .build()?;
            let (start, mut figures) = (trainer.model()?.first.weight.to_vec::<f32>()?, Vec::new());
            while !trainer.is_done() {
                let step = trainer.step(batch(trainer.steps_done(), &trainer.plan().batch())?)?;
                figures.extend([step.loss, step.grad_norm]);
                figures.extend(step.validation.map(|it| it.loss));
            }
            assert_eq!(trainer.model()?.first.weight.to_vec::<f32>()?, start);
            let saved = Checkpoint::open(&world, folder.path())?;
            let paths = saved.tensors().map(|it| it.0).filter(|it| it.ends_with("first.weight"));
            assert_eq!(Vec::from_iter(paths), ["model.first.weight"]);
            Ok(figures)
        });
        all.unwrap().remove(0)
    };
    let planned = |builder: Builder, world: &World| {
        Ok(builder.planner(Planner::new(world).cluster(Cluster::h100())))
    };
    let staged = |builder: Builder, world: &World| {
        let plan = Plan::new(&world.mesh([("stage", 2), ("fsdp", 2)])?).fsdp("fsdp")?;
        let plan = plan.pipeline("stage", &[("second", 1)])?;
        Ok(builder.plan(plan.micro_batches(3, PipelineSchedule::default())?))
    };
    let alone = train(1, DType::F32, planned);
    assert_eq!(alone.len(), 8);
    assert_close(&train(3, DType::F32, planned), &alone, 1e-5);
    assert_close(&train(4, DType::F32, staged), &alone, 1e-5);
    // A few roundings to 8 bits lie between a weight and the loss.
    assert_close(&train(4, DType::BF16, staged), &alone, 4.0 / 256.0);
}

#[test]
fn ranks_that_differ_are_told_what_differs() {
    type Change = fn(&World, u64) -> Result<Builder>;
    let cases: [(Change, &str); 7] = [
        (
            |world, rank| job(world, rank, 0),
            "the starting weights: `first.weight` differs between ranks 0 and 1",
        ),
        (
            |world, rank| Ok(job(world, 0, rank)?.plan(Plan::new(&world.mesh([("all", 2)])?))),
            "the first batch",
        ),
        (
            |world, rank| Ok(job(world, 0, 0)?.steps(5 + rank)),
            "`steps`: rank 0 has 5, but rank 1 has 6",
        ),
        (|world, rank| Ok(job(world, 0, 0)?.key(Key::new(rank))), "the key"),
        (|world, rank| Ok(job(world, 0, 0)?.setting("data", rank)), "`data`: rank 0 has 0"),
        (
            |world, rank| {
                let mut optimizer = AdamW::default();
                optimizer.eps += rank as f64;
                Ok(job(world, 0, 0)?.optimizer(optimizer))
            },
            "the optimizer's `eps`",
        ),
        (
            |world, rank| {
                let plan = Plan::new(&world.mesh([("all", 2)])?);
                Ok(job(world, 0, 0)?.plan(if rank == 0 { plan } else { plan.data("all")? }))
            },
            "`batch` in the plan",
        ),
    ];
    run_on_threads(2, |world| {
        for (change, cause) in cases {
            assert_refused(
                change(&world, world.rank() as u64)?.build(),
                &format!("ranks disagree on {cause}"),
            );
        }
        let mut trainer = job(&world, 0, 0)?.build()?;
        let step =
            trainer.step_with_lr(batch(0, &trainer.plan().batch())?, 0.5 + world.rank() as f64);
        assert_refused(
            step,
            "ranks disagree on the learning rate: rank 0 has 0.5, but rank 1 has 1.5",
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_checkpoint_of_another_run_is_refused() {
    let folder = tempdir().unwrap();
    run_on_threads(2, |world| {
        let build = |builder: Builder| saving(builder, &world, folder.path())?.build();
        let same = || Ok::<_, oarlock::Error>(job(&world, 0, 0)?.setting("data", "v1"));
        build(same()?.steps(2))?.run()?;
        for (other, cause) in [
            (
                job(&world, 1, 0)?.setting("data", "v1"),
                "its starting weights differ in `first.weight`",
            ),
            (job(&world, 0, 1)?.setting("data", "v1"), "its first batch differs"),
            (same()?.setting("data", "v2"), "`data` was v1, and is now v2"),
            (job(&world, 0, 0)?, "`data` was v1, and is now unset"),
            (same()?.key(Key::new(5)), "the key was"),
            (same()?.freeze(&["first"]), "it also has `optimizer.first.first.bias`"),
            (same()?.steps(1), "already past the last step, 1"),
        ] {
            assert_refused(build(other), cause);
        }
        let with_sgd = saving(same()?, &world, folder.path())?.optimizer(Sgd::default());
        assert_refused(with_sgd.build(), "it has no `optimizer.velocities.");
        assert!(build(same()?.steps(2))?.is_done());
        assert_eq!(build(same()?.steps(3).clip(1.0))?.steps_done(), 2);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_resumed_run_keeps_its_plan_unless_its_loss_has_changed() {
    let folder = tempdir().unwrap();
    run_on_threads(2, |world| {
        let stored_plan = |steps: u64, cluster: Cluster, is_edited: bool| {
            let loss = |model: &Model, x: &Tensor, key| match is_edited {
                true => loss(model, x, key),
                false => loss(model, x, key).and_then(|(sum, count)| Ok(((sum * 2.0)?, count))),
            };
            let builder = Trainer::builder(&world, |it| model(it, 0), batch, loss).progress(false);
            let builder = builder.checkpoints(Checkpoints::open(&world, folder.path())?);
            // A plan that is only a pipeline lists no ops, and so would fit any loss.
            let planner = Planner::new(&world).cluster(cluster).mesh([("all", 2)]);
            builder.planner(planner).steps(steps).build()?.run()?;
            let metadata: serde_json::Value =
                Checkpoint::open(&world, folder.path())?.metadata()?;
            Ok::<_, oarlock::Error>(metadata["planned"]["plan"].clone())
        };
        // No search succeeds on this cluster, so it shows whether there is one.
        let mut full = Cluster::h100();
        full.device.reserved_bytes = 1e15;
        let first = stored_plan(1, Cluster::h100(), false)?;
        assert_eq!(stored_plan(2, full.clone(), false)?, first);
        assert_refused(stored_plan(3, full, true), "no plan for 2 rank(s) fits");
        assert_ne!(stored_plan(3, Cluster::h100(), true)?["ops"], first["ops"]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_refused_batch_costs_nothing_and_a_diverged_step_reaches_no_checkpoint() {
    for is_eager in [false, true] {
        let folder = tempdir().unwrap();
        run_on_threads(2, |world| {
            let mut trainer =
                saving(job(&world, 0, 0)?.eager(is_eager), &world, folder.path())?.build()?;
            let (layout, mut undisturbed) = (trainer.plan().batch(), job(&world, 0, 0)?.build()?);
            for (index, rows) in [6, 3].into_iter().enumerate() {
                let batch = |layout: &Layout| layout.normal(Key::new(index as u64), [rows, 4]);
                assert!(trainer.step(layout.ones([6, 5], DType::F32)?).is_err());
                assert_refused(
                    trainer.step_with_lr(batch(&layout)?, f64::NAN),
                    "learning rate NaN",
                );
                let want = undisturbed.step(batch(&undisturbed.plan().batch())?)?.loss;
                assert_close(&[trainer.step(batch(&layout)?)?.loss], &[want], 1e-6);
            }
            trainer.save()?;
            assert_refused(trainer.step(layout.full([6, 4], f32::NAN)?), "step 3 diverged");
            assert_refused(trainer.save(), "the trainer has failed: step 3 diverged");
            assert_refused(trainer.step(batch(0, &layout)?), "the trainer has failed");
            assert_eq!(Checkpoint::open(&world, folder.path())?.step(), 2);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn an_eager_loss_may_read_values_and_a_model_may_hold_infinities() {
    let folder = tempdir().unwrap();
    run_on_threads(2, |world| {
        let model =
            |plan: &Plan| Ok((model(plan, 0)?, plan.mesh().replicated().full([1], f32::INFINITY)?));
        let loss = |(model, bound): &(Model, Tensor), x: &Tensor, key| {
            assert!(x.max_all()?.item::<f64>()? > 0.0);
            loss(model, &x.minimum(bound)?, key)
        };
        let plan = Plan::new(&world.mesh([("data", 2)])?).data("data")?;
        let builder = Trainer::builder(&world, model, batch, loss).plan(plan).progress(false);
        let builder = builder.checkpoints(Checkpoints::open(&world, folder.path())?);
        builder.freeze(&["1"]).eager(true).steps(2).build()?.run()?;
        assert_eq!(Checkpoint::open(&world, folder.path())?.step(), 2);
        Ok(())
    })
    .unwrap();
}

#[test]
fn mistakes_in_the_settings_are_named() {
    run_on_threads(1, |world| {
        let job = || job(&world, 0, 0);
        for (builder, cause) in [
            (job()?.steps(0), "`steps` must be at least 1"),
            (job()?.validation(0, batch), "validation batches must be at least 1"),
            (job()?.validate_every(3), "`validation` has given no batches"),
            (job()?.checkpoint_every(3), "there are no `checkpoints`"),
            (job()?.planner(Planner::new(&world)), "a `plan` or a `planner`, not both"),
            (job()?.freeze(&["third"]), "no parameter's path matches `third`"),
            (job()?.freeze(&["third"]).eager(true), "no parameter's path matches `third`"),
            (job()?.freeze(&["*"]), "nothing can be trained"),
        ] {
            assert_refused(builder.build(), cause);
        }
        assert_refused(job()?.clip(-1.0).steps(1).build()?.run(), "the clipping norm is -1");
        assert_refused(job()?.build()?.run(), "give the builder `steps`");
        assert_refused(job()?.build()?.save(), "give the builder `checkpoints`");
        assert_refused(job()?.build()?.evaluate([]), "there are no batches");
        let mut ended = job()?.steps(1).build()?;
        ended.run()?;
        assert_refused(ended.step(batch(0, &ended.plan().batch())?), "the run has ended at step 1");

        let named = |model: &Model, x: &Tensor, key| {
            let (sum, count) = loss(model, x, key)?;
            Ok(Loss::new(sum.clone(), count.clone()).metric("lr", sum, count))
        };
        let builder = Trainer::builder(&world, |it| model(it, 0), batch, named).progress(false);
        assert_refused(builder.steps(1).build()?.run(), "use the name `lr`");
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_planner_prices_only_what_trains() {
    const WEIGHT_BYTES: u64 = 4 << 20;
    run_on_threads(1, |world| {
        let model = |plan: &Plan| {
            Linear::new(&Params::random(plan, Key::new(0)), &[1024], &[1024], Init::Constant(0.0))
        };
        let batches = |_, layout: &Layout| layout.ones([2, 1024], DType::F32);
        let loss = |model: &Linear, x: &Tensor, _| {
            Ok(((model.forward(x)? - x)?.sum_of_squares()?, x.sum_all()?))
        };
        let mut cluster = Cluster::h100();
        cluster.device.reserved_bytes = 0.0;
        let planner = Planner::new(&world).cluster(cluster).memory_limit(2 * WEIGHT_BYTES);
        let builder = || Trainer::builder(&world, model, batches, loss).planner(planner.clone());
        assert_refused(builder().build(), "no plan for 1 rank(s) fits");
        builder().freeze(&["weight"]).progress(false).steps(2).build()?.run()?;
        assert!(world.memory_use().peak_bytes as u64 <= 2 * WEIGHT_BYTES);
        Ok(())
    })
    .unwrap();
}
