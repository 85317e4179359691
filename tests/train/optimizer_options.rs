//! `--optimizer`, `--decay` and `--momentum`, against PyTorch and across layouts.

use serde_json::Value;

use crate::job::{Job, Step, assert_same, fixture};

/// The Newton-Schulz iteration runs in bf16, where a sum in another order can change an element by
/// 2^-8 of its size. That reaches the loss only through an update at a rate of 0.01.
const MUON_TOLERANCE: f64 = 1e-3;

/// Those of `fixtures/make_optimizer_runs.py`: a model, options, and PyTorch's steps.
fn references() -> Vec<(String, String, Vec<Step>)> {
    let lines = fixture("optimizer-runs.jsonl");
    serde_json::Deserializer::from_slice(&lines).into_iter().map(Result::unwrap).collect()
}

fn job(model: &str, ranks: usize) -> Job {
    if model == "gpt2-tiny" {
        return Job::new(ranks);
    }
    let job = Job::llama(ranks);
    ["attention_bias", "mlp_bias"].into_iter().for_each(|field| job.configure(field, true));
    job
}

#[test]
fn each_optimizer_and_decay_gives_the_losses_of_pytorch() {
    let references = references();
    assert_eq!(references.len(), 10);
    for (model, options, want) in references {
        let got = job(&model, 2).train(&format!("--steps 6 --parallel fsdp {options}"));
        let tolerance = if options.contains("muon") { MUON_TOLERANCE } else { 1e-4 };
        assert_same(&got, &want, tolerance, &format!("{model} {options}"));
    }
}

#[test]
fn muon_gives_the_losses_of_one_rank_in_every_layout() {
    let options = "--steps 4 --optimizer muon --decay matrices";
    for model in ["gpt2-tiny", "llama-tiny"] {
        let alone = job(model, 1).train(&format!("{options} --parallel data"));
        for (ranks, layout) in [
            (3, "--parallel data --micro-batches 2"),
            (3, "--parallel fsdp --eager"),
            (3, "--parallel tensor"),
            (2, "--parallel auto"),
            (4, "--mesh fsdp=2,tensor=2"),
            (4, "--mesh pipeline=2,fsdp=2"),
        ] {
            let steps = job(model, ranks).train(&format!("{options} {layout}"));
            assert_same(&steps, &alone, MUON_TOLERANCE, &format!("{model} {layout}"));
        }
    }
}

#[test]
fn a_run_resumes_with_its_optimizer_and_says_if_the_decay_has_changed() {
    let (mut job, options) = (Job::new(2), "--optimizer muon --checkpoint-dir saved");
    let want = job.train("--steps 4 --optimizer muon --parallel fsdp");
    job.train(&format!("{options} --steps 2 --parallel fsdp"));
    job.fails("--checkpoint-dir saved", 1, "another optimizer than adamw: use --optimizer muon");
    job.ranks = 3;
    let resumed = job.train(&format!("{options} --steps 4 --parallel tensor"));
    assert_same(&resumed, &want[2..], MUON_TOLERANCE, "resumed");
    let changed = format!("{options} --steps 5 --parallel tensor --decay matrices");
    job.fails(&changed, 0, "; --decay was all, and is now matrices;");
}

#[test]
fn an_option_that_the_optimizer_would_ignore_is_refused() {
    let job = Job::new(1);
    job.fails("--momentum 0.9", 2, "--momentum is for --optimizer sgd or muon");
    job.fails("--optimizer sgd --betas 0.8,0.9", 2, "--betas is for AdamW");
}

#[test]
fn a_plan_prices_the_state_of_its_optimizer() {
    let job = Job::new(1);
    job.configure("n_embd", 512);
    let peak = |optimizer: &str| {
        let words =
            "plan --model model --batch 1 --seq 2 --ranks 1 --cluster h100 --json --optimizer";
        let mut plan = job.program(env!("CARGO_BIN_EXE_oarlock"));
        let output = plan.args(words.split(' ')).arg(optimizer).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["peak_bytes"].as_f64().unwrap()
    };
    // Two layers of 12 x 512^2 weights, for which SGD and Muon keep one moment less. Their
    // temporary values take some of that back.
    let moment = 4.0 * 2.0 * 12.0 * 512.0 * 512.0;
    for optimizer in ["sgd", "muon"] {
        let saved = (peak("adamw") - peak(optimizer)) / moment;
        assert!((0.2..1.1).contains(&saved), "{optimizer}: {saved}");
    }
}
