//! The figures that `oarlock plan` shows: model FLOPs, memory by kind, activations and axes.

use std::fs;

use serde_json::{Value, json};

use crate::explain::{explain, parsed};
use crate::job::{Job, fixture};

const PARAMETERS: f64 = 18_024.0;

fn report(job: &Job, options: &str) -> Value {
    parsed(explain(job, &format!("--cluster h100 --json {options}")))
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 1e-9, "{found}, and not {expected}");
}

#[test]
fn model_flops_are_those_of_the_products_under_any_plan() {
    let job = Job::new(2);
    let config = parsed(fs::read(job.path("model/config.json")).unwrap());
    let [width, layers, vocabulary] =
        ["n_embd", "n_layer", "vocab_size"].map(|it| number(&config[it]));
    let inner = config["n_inner"].as_f64().unwrap_or(4.0 * width);
    // A token meets each weight once, and 7 of the 13 positions on average.
    let layer = 4.0 * width * width + 2.0 * width * inner + 2.0 * 7.0 * width;
    let expected = 6.0 * 5.0 * 13.0 * (layers * layer + width * vocabulary);
    for options in ["--parallel data", "--parallel tensor --recompute layers --micro-batches 2"] {
        let report = report(&job, options);
        let seconds = number(&report["step_seconds"]);
        assert_close(number(&report["model_flops"]), expected);
        assert_close(number(&report["tokens_per_s"]) * seconds, 5.0 * 13.0);
        assert_close(number(&report["mfu"]) * seconds * 2.0 * 67e12, expected);
    }
    let line = &job.train("--steps 1 --parallel fsdp")[0].rest;
    assert_close(number(&line["flops_per_s"]) * number(&line["seconds"]), expected);
}

#[test]
fn each_step_reports_its_share_of_one_measured_peak() {
    let job = Job::new(2);
    let peaks = job
        .train("--steps 2")
        .into_iter()
        .map(|it| number(&it.rest["flops_per_s"]) / number(&it.rest["mfu"]));
    let peaks = Vec::from_iter(peaks);
    assert!(peaks[0].is_normal() && peaks[0] > 0.0);
    assert_close(peaks[0], peaks[1]);
    let printed = String::from_utf8(job.command("--steps 1").output().unwrap().stdout).unwrap();
    assert!(printed.contains("FLOP/s  mfu "), "{printed}");
}

#[test]
fn the_kinds_of_memory_add_up_to_the_peak() {
    let job = Job::new(2);
    let memory = |options: &str| {
        let report = report(&job, options);
        for plan in report["plain"].as_object().unwrap().values().chain([&report]) {
            let total: f64 = plan["memory"].as_object().unwrap().values().map(number).sum();
            assert_eq!(total, number(&plan["peak_bytes"]), "{options}: {plan}");
        }
        move |kind: &str| number(&report["memory"][kind])
    };
    let (whole, sharded) = (memory("--parallel data"), memory("--parallel fsdp"));
    assert_eq!(whole("parameters"), 4.0 * PARAMETERS);
    assert!((whole("optimizer_state") - 8.0 * PARAMETERS).abs() < 1024.0);
    assert!((0.5..0.52).contains(&(sharded("optimizer_state") / whole("optimizer_state"))));
    assert!(whole("reserve") > 2e9);
    assert_eq!(memory("--parallel data --optimizer sgd")("parameters"), 4.0 * PARAMETERS);

    // From the second micro-batch on, all gradients are there.
    let cut = memory("--parallel data --micro-batches 2");
    assert!(cut("gradients") >= 4.0 * PARAMETERS && cut("activations") < whole("activations"));
    let [all, few] = ["gpipe", "1f1b"].map(|schedule| {
        let options = "--parallel pipeline --micro-batches 5 --pipeline-schedule";
        memory(&format!("{options} {schedule}"))("activations")
    });
    assert!(all > 2.0 * few, "{all} and {few}");
}

#[test]
fn axes_and_activations_show_how_they_are_sharded() {
    let job = Job::llama(4);
    let options = "--mesh context=2,tensor=2";
    let kept = report(&job, options);
    let activations = kept["activations"].as_array().unwrap();
    assert!(activations.iter().any(|it| it["placements"] == "S1,S2"), "{activations:?}");
    assert_eq!((&kept["batch"], &kept["expert_imbalance"]), (&json!("S1,R"), &Value::Null));
    assert_eq!(
        report(&job, &format!("{options} --recompute layers"))["activations"],
        kept["activations"]
    );
    let text = explain(&job, &format!("--cluster h100 {options}"));
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(words.contains("context 2 within a host positions tensor 2"), "{text}");
}

#[test]
fn a_mixture_shows_its_experts_and_the_imbalance_that_is_assumed() {
    let job = Job::new(2);
    job.write("model/config.json", fixture("qwen3-moe-tiny/config.json"));
    job.remove("model/model.safetensors");
    let [even, uneven] =
        [1.0, 1.5].map(|it| report(&job, &format!("--parallel expert --expert-imbalance {it}")));
    assert_eq!(
        (&uneven["expert_imbalance"], &uneven["model_flops"]),
        (&json!(1.5), &even["model_flops"])
    );
    assert!(number(&uneven["plain"]["expert"]["peak_bytes"]) > number(&even["peak_bytes"]));

    let text = explain(&job, "--cluster h100 --parallel expert --html plan.html");
    let page = fs::read_to_string(job.path("plan.html")).unwrap();
    for part in ["rows, experts", "1.25 times an even share"] {
        assert!(text.contains(part) && page.contains(part), "{part} in {text}");
    }
    assert!(text.contains("  E  ") && page.contains("with its experts"), "{text}");
}

#[test]
fn speeds_that_an_older_version_kept_are_measured_again() {
    let job = Job::new(1);
    let peak = || number(&parsed(explain(&job, "--parallel data --json"))["peak_flops_per_s"]);
    // Speeds that other programs have disturbed are not kept.
    peak();
    for file in fs::read_dir(job.path("cache/oarlock/speeds")).into_iter().flatten() {
        fs::write(file.unwrap().path(), "[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]").unwrap();
    }
    assert!(peak() > 1e6);
}

#[test]
fn each_preset_is_faster_than_the_one_before() {
    let job = Job::new(2);
    job.configure("n_embd", 3072);
    job.remove("model/model.safetensors");
    let presets = ["a100", "h100", "h200", "b200"].map(|name| {
        let report = parsed(explain(&job, &format!("--cluster {name} --parallel data --json")));
        (number(&report["step_seconds"]), number(&report["memory_limit"]))
    });
    assert!(presets.is_sorted_by(|a, b| a.0 > b.0), "{presets:?}");
    assert_eq!(presets.map(|it| it.1), [80e9, 80e9, 141e9, 180e9]);
}
