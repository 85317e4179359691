//! No part of a plan is ignored.

use oarlock::optim::{AdamW, Sgd};
use oarlock::{DType, Key, Mesh, Plan, Replicate, Result, Shard, Tensor, compile};
use serde_json::{Value, json};

use super::layers::{ENDINGS, Layer, WIDTH};
use super::planner;
use super::step::Step;
use crate::support::{assert_close, metered, on_mesh, values};

const DENSE: Layer = |x, it| x.matmul(it.w)?.tanh();

fn step(layer: Layer) -> Step {
    Step { layers: vec![layer], ending: ENDINGS[1].1, rows: 64, seed: 1 }
}

fn planned(step: &Step, mesh: &Mesh) -> Result<Plan> {
    let planner = planner(mesh.world()).mesh([("a", mesh.sizes()[0])]);
    planner.plan(|plan| step.build(plan), |model, batch, key| step.loss(model, batch, key))
}

/// Saves a plan, lets rank 0 edit its file, and loads that.
fn reloaded(plan: &Plan, folder: &tempfile::TempDir, edit: impl Fn(&mut Value)) -> Result<Plan> {
    let (world, path) = (plan.mesh().world(), folder.path().join("plan.json"));
    world.barrier()?;
    plan.save(&step(DENSE).build(plan)?.0, &path)?;
    if world.rank() == 0 {
        let mut file = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        edit(&mut file);
        std::fs::write(&path, file.to_string()).unwrap();
    }
    world.barrier()?;
    Plan::load(world, &path)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, part: &str) {
    let error = result.err().expect("it was accepted");
    assert!(error.message().contains(part), "{error}");
}

#[test]
fn a_rule_that_has_no_effect_is_refused() {
    on_mesh(&[2], |mesh| {
        let (step, plain) = (step(DENSE), Plan::new(mesh));
        let (model, _) = step.build(&plain)?;
        for (plan, cause) in [
            (
                plain.clone().tensor("a", &[("1.weight", 0)])?,
                "no parameter's path matches `1.weight`",
            ),
            (plain.clone().pipeline("a", &[("3", 1)])?, "no parameter's path matches `3`"),
            (plain.clone().tensor("a", &[("*", 0), ("1", 1)])?, "`1` has no effect, since `*`"),
            (plain.clone().pipeline("a", &[("*", 0), ("2", 1)])?, "`2` has no effect, since `*`"),
        ] {
            assert_refused(plan.compute(&model, DType::F32), cause);
            assert_refused(plan.compute(&model, DType::F32), cause);
            assert_refused(plan.save(&model, "unwritten.json"), cause);
        }
        plain.tensor("a", &[("1", 1), ("*", 0), ("2", 0)])?.compute(&model, DType::F32)?;
        let pinned =
            planner(mesh.world()).mesh([("a", 2)]).pin("*", [Shard(0)]).pin("1", [Shard(1)]);
        let plan =
            pinned.plan(|plan| step.build(plan), |model, batch, key| step.loss(model, batch, key));
        assert_refused(plan, "`1` has no effect");
        Ok(())
    });
}

#[test]
fn a_rule_on_a_loaded_plan_takes_effect_or_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[2, 2], |mesh| {
        let (step, shape) = (step(DENSE), [WIDTH, WIDTH]);
        let loaded = reloaded(&Plan::new(mesh).fsdp("a")?, &folder, |_| {})?;
        let tensor = loaded.clone().tensor("b", &[("1", 1)])?;
        assert_eq!(tensor.stored("1", &shape).placements(), [Shard(0), Shard(1)]);
        let fsdp = loaded.clone().fsdp("b")?;
        assert_eq!(fsdp.stored("1", &shape).placements(), [Shard(0), Shard(1)]);
        let pipeline = loaded.clone().pipeline("b", &[("2", 1)])?;
        assert_eq!(pipeline.stored("2", &shape).mesh(), &mesh.stage("b", 1)?);
        for plan in [tensor, fsdp, pipeline] {
            step.check(&plan, true, &step.on_one_device(mesh)?, "a loaded plan")?;
        }
        assert_refused(loaded.tensor("a", &[("1", 1)]), "`a` is already in use");

        let planner = planner(mesh.world()).mesh([("a", 4), ("b", 1)]);
        let plan = planner
            .plan(|plan| step.build(plan), |model, batch, key| step.loss(model, batch, key))?;
        assert_refused(plan.tensor("b", &[("1", 1)]), "has placed every op");
        Ok(())
    });
}

#[test]
fn parameters_that_lie_elsewhere_are_moved_and_can_be_trained() {
    on_mesh(&[2], |mesh| {
        let (step, plain) = (step(DENSE), Plan::new(mesh));
        let trained = |plan: &Plan| {
            let (mut model, batch) = step.build(&plain)?;
            let loss = |model: &_, batch: &_, key| step.loss(model, batch, key);
            let (_, gradients) =
                plan.value_and_grad(&model, &batch, Key::new(0), DType::F32, loss)?;
            assert_eq!(gradients[2].layout(), &plan.stored("2", &[WIDTH, WIDTH]));
            Sgd::new(&model)?.step(&mut model, gradients.clone(), 0.1)?;
            AdamW::new(&model)?.step(&mut model, gradients, 0.1)?;
            assert_eq!(model[2].layout(), &mesh.replicated());
            values(&model[2])
        };
        for plan in
            [plain.clone().pipeline("a", &[("2", 1)])?, plain.clone().tensor("a", &[("2", 1)])?]
        {
            assert_close(&trained(&plan)?, &trained(&plain)?, 1e-6, "moved");
        }
        Ok(())
    });
}

/// The bytes that a step receives.
fn received(step: &Step, plan: &Plan) -> Result<u64> {
    let loss = |model: &_, batch: &_, key| step.loss(model, batch, key);
    let compiled = compile(|(model, batch)| {
        plan.value_and_grad(&model, &batch, Key::new(0), DType::F32, loss)
    });
    let inputs = step.build(plan)?;
    Ok(metered(plan.mesh(), || compiled.call(inputs))?.1)
}

#[test]
fn placements_outlive_a_new_op_and_a_dropout_of_zero() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[2], |mesh| {
        let with_dropout = step(|x, it| DENSE(x, it)?.dropout(0.1, it.key));
        // With a replicated batch, only the plan's `ops` share out the rows.
        let plan =
            reloaded(&planned(&with_dropout, mesh)?, &folder, |it| it["batch"] = json!("R"))?;
        let bytes = received(&with_dropout, &plan)?;
        let unplaced = reloaded(&plan, &folder, |it| it["ops"] = json!([]))?;
        assert_ne!(received(&with_dropout, &unplaced)?, bytes);
        for edited in
            [step(DENSE), step(|x, it| DENSE((x * 1.0)?, it)?.sin()?.dropout(0.1, it.key))]
        {
            edited.check(&plan, true, &edited.on_one_device(mesh)?, "an edited loss")?;
            assert_eq!(received(&edited, &plan)?, bytes);
        }
        assert_refused(
            received(&step(|x, it| x.matmul(it.w)), &plan),
            "`ops` are for another loss",
        );
        Ok(())
    });
}

#[test]
fn an_entry_of_a_file_that_places_nothing_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[2], |mesh| {
        let step = step(DENSE);
        let plan = planned(&step, mesh)?;
        for (pointer, value, cause) in [
            ("/ops/2/op", json!("matmul"), "op 2, `matmul`"),
            ("/ops/2/operands", json!(["R", "R", "R", "R"]), "op 2, `contract`"),
            ("/ops/2/results", json!(["S3"]), "op 2, `contract`"),
            ("/recompute", json!([9]), "segment 9"),
        ] {
            let edit = |file: &mut Value| *file.pointer_mut(pointer).unwrap() = value.clone();
            assert_refused(received(&step, &reloaded(&plan, &folder, edit)?), cause);
        }
        Ok(())
    });
}

#[test]
fn the_planner_takes_a_batch_with_scalars_and_a_model_with_integers() {
    on_mesh(&[2], |mesh| {
        type Inputs = ([Tensor; 3], [Tensor; 2]);
        let build = |plan: &Plan| -> Result<Inputs> {
            let weight = |path| plan.stored(path, &[4, 4]).normal(Key::new(0), [4, 4]);
            let model = [weight("0")?, plan.stored("1", &[4]).arange(4)?, weight("2")?];
            let scale = plan.mesh().place([Replicate]).scalar(2f32)?;
            Ok((model, [scale, plan.batch().normal(Key::new(1), [6, 4])?]))
        };
        let loss = |[w, order, _unused]: &[Tensor; 3], [scale, x]: &[Tensor; 2], _| {
            let y = (x.matmul(w)?.index_select(order, 1)? * scale)?;
            Ok((y.sum_of_squares()?, x.mesh().replicated().scalar(6i64)?))
        };
        let mean = |plan: Plan| {
            let (model, batch) = build(&plan)?;
            values(&plan.value_and_grad(&model, &batch, Key::new(0), DType::F32, loss)?.0)
        };
        for count in [None, Some(3)] {
            let planner = planner(mesh.world()).micro_batches(count, Default::default());
            let got = mean(planner.plan(build, loss)?)?;
            assert_close(&got, &mean(Plan::new(mesh))?, 1e-6, count);
        }
        Ok(())
    });
}
