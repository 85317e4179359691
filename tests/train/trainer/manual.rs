//! The code of `docs/own-model.md`, put to work.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use oarlock::{PipelineSchedule, Planner, run_on_threads};

use crate::job::{Job, Step, assert_same, parse};

include!("program.rs");

const IS_RANK: &str = "OARLOCK_TEST_RANK";

#[test]
fn every_snippet_is_tested_here() {
    let dense = |code: &str| String::from_iter(code.split_whitespace());
    let here = dense(concat!(include_str!("program.rs"), include_str!("manual.rs")));
    let manual = include_str!("../../../docs/own-model.md");
    let snippets = Vec::from_iter(manual.split("```").filter_map(|it| it.strip_prefix("rust\n")));
    assert_eq!(snippets[0], include_str!("program.rs"));
    for snippet in snippets {
        assert!(here.contains(&dense(snippet)), "no test runs\n{snippet}");
    }
}

/// Starts this test binary again as the ranks of the manual's program.
fn program(job: &Job) -> Command {
    let (mut command, thread) = (job.launch(), std::thread::current());
    command.arg(std::env::current_exe().unwrap()).args([thread.name().unwrap(), "--exact"]);
    command.env(IS_RANK, "1").stdout(Stdio::null());
    command
}

fn steps_so_far(job: &Job) -> Vec<Step> {
    let text = fs::read(job.path("metrics.jsonl")).unwrap_or_default();
    parse(&text[..text.iter().rposition(|&byte| byte == b'\n').unwrap_or(0)])
}

#[test]
fn the_program_is_killed_and_goes_on_with_the_same_losses_on_other_ranks() {
    if std::env::var_os(IS_RANK).is_some() {
        return main().unwrap();
    }
    let alone = Job::new(1);
    assert!(program(&alone).status().unwrap().success());
    let want = steps_so_far(&alone);
    assert!(want[299].rest["val_accuracy"].as_f64() > Some(0.85), "{:?}", want[299]);
    let events = fs::read_dir(alone.path("logs")).unwrap().next().unwrap().unwrap().path();
    let events = String::from_utf8_lossy(&fs::read(events).unwrap()).into_owned();
    let counts = ["train/accuracy", "validation/accuracy"].map(|it| events.matches(it).count());
    assert_eq!(counts, [300, 11]);

    let (mut job, started) = (Job::new(2), Instant::now());
    let mut launcher = program(&job).spawn().unwrap();
    while !job.path("checkpoints/step-20").exists() && started.elapsed().as_secs() < 120 {
        std::thread::sleep(Duration::from_millis(1));
    }
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    // The ranks outlive their launcher by a moment, and hold the lock until they have ended.
    fs::File::open(job.path("checkpoints/.lock")).unwrap().lock().unwrap();
    let first = steps_so_far(&job);
    assert!((20..300).contains(&first.len()), "killed after {} steps", first.len());
    assert_same(&first, &want[..first.len()], 1e-4, "before the kill");

    job.ranks = 3;
    job.write("metrics.jsonl", "");
    assert!(program(&job).status().unwrap().success());
    let rest = steps_so_far(&job);
    assert!(rest[0].step > 20 && rest[0].step % 20 == 1, "resumed at {}", rest[0].step);
    assert_same(&rest, &want[rest[0].step - 1..], 1e-4, "after the kill");
    let validated = |steps: &[Step]| steps.last().unwrap().rest["val_loss"].as_f64().unwrap();
    assert!((validated(&rest) - validated(&want)).abs() < 1e-4);
}

#[test]
fn a_loop_of_ones_own_gives_the_same_losses_under_any_plan() {
    let losses = |ranks: usize| {
        let all = run_on_threads(ranks, |world| {
            let batches = |index, rows: &Layout| batch(Key::new(1).at(index), rows);
            let builder = Trainer::builder(&world, classifier, batches, loss).progress(false);
            let builder = if ranks == 4 {
                let mesh = world.mesh([("rows", 2), ("columns", 2)])?;
                let shards = [("up.weight", 1), ("up.bias", 0), ("down.weight", 0)];
                let builder =
                    builder.plan(Plan::new(&mesh).fsdp("rows")?.tensor("columns", &shards)?);
                builder.eager(true)
            } else {
                let planner = Planner::new(&world).cluster(oarlock::Cluster::h100());
                builder.planner(planner.micro_batches(Some(ranks), PipelineSchedule::GPipe))
            };

            let mut trainer = builder.steps(10).build()?;
            let (mut lr, mut losses) = (0.02, Vec::new());
            while !trainer.is_done() {
                let batch = batches(trainer.steps_done(), &trainer.plan().batch())?;
                let step = trainer.step_with_lr(batch, lr)?;
                if step.metrics["accuracy"] > 0.6 {
                    lr *= 0.9;
                }
                losses.push(step.loss);
            }
            Ok(losses)
        });
        all.unwrap().remove(0)
    };
    let alone = losses(1);
    [2, 4].into_iter().for_each(|ranks| super::assert_close(&losses(ranks), &alone, 1e-5));
}

#[derive(Clone, Tree)]
struct Centred {
    layer: Linear,
    mean: Tensor,
}

fn centred_loss(model: &Centred, x: &Tensor, _: Option<Key>) -> Result<Loss> {
    let y = model.layer.forward(&(x - &model.mean)?)?;
    let rows = x.mesh().replicated().scalar(x.shape()[0] as i64)?;
    let loss = Loss::new((&y - x)?.sum_of_squares()?, rows.clone())
        .term("penalty", (y.abs()?.sum_all()? * 0.01)?, rows)
        .update("mean", [x.mean(0)?], |old, [new]| (old * 0.9)? + new * 0.1);
    Ok(loss)
}

#[test]
fn terms_and_state_are_those_of_the_whole_batch_and_are_resumed() {
    let folder = tempfile::tempdir().unwrap();
    let train = |ranks: usize, steps: u64, name: &str| {
        let model = |plan: &Plan| {
            let params = Params::random(plan, Key::new(0));
            let layer = Linear::new(&params.at("layer"), &[3], &[3], Init::Normal(0.5))?;
            Ok(Centred { layer, mean: params.get("mean", [3], Init::Constant(0.0))? })
        };
        // The rows' mean is 2.5, 3.5 and 4.5 in every batch.
        let rows = [1f32, 2.0, 3.0, 2.0, 3.0, 4.0, 3.0, 4.0, 5.0, 4.0, 5.0, 6.0];
        let batches = |_, layout: &Layout| layout.from_slice(&rows, [4, 3]);
        let all = run_on_threads(ranks, |world| {
            let plan = Plan::new(&world.mesh([("fsdp", ranks)])?).fsdp("fsdp")?;
            let mut trainer = Trainer::builder(&world, model, batches, centred_loss)
                .plan(plan.micro_batches(ranks, PipelineSchedule::GPipe)?)
                .checkpoints(Checkpoints::open(&world, folder.path().join(name))?)
                .progress(false)
                .steps(steps + 1)
                .build()?;
            while trainer.steps_done() < steps {
                trainer.step(batches(0, &trainer.plan().batch())?)?;
            }
            trainer.save()?;
            let layout = trainer.plan().batch();
            let before = trainer.evaluate([batches(0, &layout), batches(1, &layout)])?;
            let mean = trainer.model()?.mean.to_vec::<f64>()?;
            if steps < 3 {
                return Ok(mean);
            }
            let step = trainer.step(batches(0, &layout)?)?;
            let figures = [step.loss, step.metrics["penalty"]];
            super::assert_close(&figures, &[before.loss, before.metrics["penalty"]], 1e-5);
            assert!(before.count == 8.0 && figures[1] > 0.0);
            Ok([&mean[..], &figures].concat())
        });
        all.unwrap().remove(0)
    };
    let alone = train(1, 3, "alone");
    super::assert_close(&alone[..3], &[2.5, 3.5, 4.5].map(|it| it * (1.0 - 0.729)), 1e-6);
    train(3, 2, "moved");
    super::assert_close(&train(2, 3, "moved"), &alone, 1e-5);
}
