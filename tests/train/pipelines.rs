//! Pipelines, micro-batches and the planner's own plans give one rank's numbers.

use std::fs;

use serde_json::{Value, json};

use crate::job::{BACKENDS, IN_BF16, Job, Step, assert_same, assert_within, fixture, pytorch};

/// The models have two layers. The batch has five rows.
const LAYOUTS: [(usize, &str); 12] = [
    (2, "--parallel auto"),
    (3, "--parallel auto"),
    (2, "--parallel pipeline"),
    (3, "--parallel pipeline --pipeline-schedule gpipe --micro-batches 3"),
    (4, "--mesh data=2,pipeline=2"),
    (4, "--mesh pipeline=2,fsdp=2 --eager"),
    (8, "--mesh fsdp=2,pipeline=2,tensor=2"),
    (9, "--parallel pipeline --micro-batches 2"),
    (2, "--parallel pipeline --pipeline-schedule interleaved --micro-batches 5"),
    (
        4,
        "--mesh data=2,pipeline=2 --pipeline-schedule interleaved --virtual-stages 3 --shard-optimizer",
    ),
    (3, "--parallel data --shard-optimizer --micro-batches 2 --recompute layers"),
    (2, "--parallel fsdp --micro-batches 5 --recompute layers"),
];

#[test]
fn a_tied_gpt2_has_the_losses_of_pytorch() {
    for &backend in BACKENDS {
        for (ranks, layout) in LAYOUTS {
            let mut job = Job::new(ranks);
            job.backend = backend;
            let steps = job.train(&format!("--steps 3 {layout}"));
            assert_same(&steps, &pytorch()[..3], 1e-4, &format!("{ranks}, {layout}, {backend}"));
        }
    }
}

#[test]
fn a_llama_with_dropout_has_the_losses_of_one_rank() {
    let options = "--steps 3 --dropout 0.2";
    let alone = Job::llama(1).train(&format!("{options} --parallel data"));
    for (ranks, layout) in LAYOUTS {
        assert_same(&Job::llama(ranks).train(&format!("{options} {layout}")), &alone, 1e-4, layout);
    }
}

#[test]
fn bf16_follows_f32() {
    for (ranks, layout) in [LAYOUTS[0], LAYOUTS[2], LAYOUTS[4]] {
        let steps = Job::new(ranks).train(&format!("--steps 3 --dtype bf16 {layout}"));
        assert_within(&steps, &pytorch()[..3], IN_BF16, layout);
        assert!((steps[0].loss - pytorch()[0].loss).abs() > 1e-6, "nothing was rounded");
    }
}

#[test]
fn micro_batches_count_by_their_tokens_and_draw_the_same_dropout() {
    let train = |ranks, options: &str| {
        let job = Job::new(ranks);
        let pair = |length: usize| json!({"prompt": "q", "completion": &"abcdefghijk"[..length]});
        job.write("pairs.jsonl", [1, 11, 2, 7, 1].map(|it| pair(it).to_string()).join("\n"));
        // Two rows, so that the validation's other micro-batches have no token that counts.
        job.write("short.txt", &fixture("corpus.txt")[..20]);
        let data = "--data pairs.jsonl --val-data short.txt";
        job.train(&format!("--steps 2 --dropout 0.3 {data} {options}"))
    };
    let whole = train(1, "--parallel data");
    for (ranks, layout) in [
        (1, "--micro-batches 5"),
        (2, "--parallel fsdp --micro-batches 3"),
        (2, "--parallel tensor --micro-batches 2"),
        (2, "--parallel auto --micro-batches 4"),
        (2, "--parallel pipeline"),
    ] {
        let steps = train(ranks, layout);
        assert_same(&steps, &whole, 1e-4, layout);
        assert!((val_loss(&steps) - val_loss(&whole)).abs() < 1e-4, "{layout}");
    }
    Job::new(1).fails("--micro-batches 6", 1, "--micro-batches 6 is more than the 5 rows");
}

#[test]
fn gradients_are_reduced_once_a_step() {
    let steps = Job::new(2).train("--steps 2 --batch 8 --parallel data --micro-batches 4");
    // Besides the 18,024 gradients and a few scalars, the other rank's inputs and targets.
    let rest = steps[1].rest["comm_bytes"].as_i64().unwrap() - 4 * 18_024;
    assert!((0..2 * 4 * 13 * 8 + 64).contains(&rest), "{rest}");
}

#[test]
fn a_pipeline_is_saved_exported_and_resumed_in_another_layout() {
    let mut job = Job::new(2);
    let saving = "--checkpoint-dir saved --val-data corpus.txt --val-batches 1";
    let first = job.train(&format!("{saving} --steps 2 --parallel pipeline --export out"));
    job.ranks = 1;
    let exported = job.train("--model out --steps 1 --lr 0 --val-data corpus.txt --val-batches 1");
    assert!((val_loss(&exported) - val_loss(&first)).abs() < 1e-5);

    for (step, ranks, layout) in [(3, 3, "--parallel fsdp"), (4, 4, "--mesh pipeline=2,tensor=2")] {
        job.ranks = ranks;
        let steps = job.train(&format!("{saving} --steps {step} {layout}"));
        assert_same(&steps, &pytorch()[step - 1..step], 1e-4, layout);
    }
}

#[test]
fn auto_resumes_bit_for_bit_under_the_plan_of_its_checkpoint() {
    let job = Job::new(2);
    let options = "--steps 4 --dropout 0.2 --checkpoint-dir saved --checkpoint-every 2";
    let want = job.train(options);
    let manifest = fs::read(job.path("saved/step-2/manifest.json")).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    assert_eq!(manifest["metadata"]["planned"]["plan"]["format"], "oarlock-plan");

    fs::remove_dir_all(job.path("saved/step-4")).unwrap();
    // Speeds that were measured on a busy machine are not kept.
    let _ = fs::remove_dir_all(job.path("cache/oarlock/speeds"));
    assert_same(&job.train(options), &want[2..], 0.0, "resumed");
    assert!(!job.path("cache/oarlock/speeds").exists(), "it has planned again");
    let resumed = fs::read(job.path("saved/step-4/manifest.json")).unwrap();
    let resumed: Value = serde_json::from_slice(&resumed).unwrap();
    assert_eq!(resumed["metadata"]["planned"], manifest["metadata"]["planned"]);
}

fn val_loss(steps: &[Step]) -> f64 {
    steps[steps.len() - 1].rest["val_loss"].as_f64().unwrap()
}
