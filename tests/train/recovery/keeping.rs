//! What a run must not lose when it is resumed, run again or stopped.

use std::fs;

use rustix::process::Signal;

use super::{Running, SAVING, saved, steps_so_far, train_aloud};
use crate::job::{Job, assert_same, fixture, pytorch};

#[test]
fn a_resumed_run_keeps_as_many_checkpoints_as_before_unless_told_otherwise() {
    let (job, saving) = (Job::new(1), format!("{SAVING} --checkpoint-every 1"));
    job.train(&format!("{saving} --steps 3 --checkpoint-keep 4"));
    job.remove("saved/options.toml");
    job.train(&format!("{saving} --steps 5"));
    assert_eq!(saved(&job), ["step-2", "step-3", "step-4", "step-5"]);
    let (_, said) = train_aloud(&job, &format!("{saving} --steps 6 --checkpoint-keep 2"));
    assert!(said.contains("--checkpoint-keep was 4, and is now 2"), "{said}");
    assert_eq!(saved(&job), ["step-5", "step-6"]);
}

#[test]
fn a_finished_run_names_the_options_that_it_did_not_use() {
    let job = Job::new(1);
    job.train(&format!("{SAVING} --steps 2"));
    let options = || fs::read_to_string(job.path("saved/options.toml")).unwrap();
    let before = options();
    let (_, said) = train_aloud(&job, &format!("{SAVING} --steps 2 --lr 0.5 --eager --export out"));
    assert!(said.contains("were not used; --lr was 0.01, and is now 0.5;"), "{said}");
    assert!(said.contains("were not used: --eager\n"), "{said}");
    assert_eq!(options(), before);
}

#[test]
fn a_resumed_run_takes_the_optimizers_new_options() {
    let job = Job::new(1);
    // A first step at no rate leaves no trace of the weight decay.
    job.train(&format!("{SAVING} --steps 1 --lr 0 --weight-decay 0"));
    let steps = job.train(&format!("{SAVING} --steps 3 --weight-decay 50"));
    fs::remove_dir_all(job.path("saved")).unwrap();
    job.train(&format!("{SAVING} --steps 1 --lr 0 --weight-decay 50"));
    assert_same(&job.train(&format!("{SAVING} --steps 3 --weight-decay 50")), &steps, 0.0, "decay");
}

#[test]
fn a_signal_exports_a_run_that_has_no_checkpoints_and_spares_an_earlier_export() {
    let job = Job::new(2);
    let weights = |folder: &str| fs::read(job.path(folder).join("model.safetensors")).unwrap();
    let stopped = |signal| {
        Running::start(&job, "--steps 99999 --parallel fsdp --export out").stop(signal);
        steps_so_far(&job).len()
    };
    let (first, second) = (stopped(Signal::INT), stopped(Signal::TERM));
    for (steps, folder) in [(first, "out".to_owned()), (second, format!("out-step-{second}"))] {
        job.train(&format!("--steps {steps} --parallel fsdp --export whole"));
        assert!(weights(&folder) == weights("whole"), "{folder}");
    }
}

#[test]
fn export_finds_the_model_from_another_folder() {
    let job = Job::new(1);
    assert_same(&job.train(&format!("{SAVING} --steps 1")), &pytorch()[..1], 1e-4, "first");
    job.remove("saved/options.toml");
    let mut export = job.program(env!("CARGO_BIN_EXE_oarlock"));
    let output = export.current_dir(job.path("saved")).args(["export", ".", "../out"]).output();
    assert!(job.path("out/model.safetensors").exists(), "{output:?}");
}

/// `fixtures/checkpoint-v1/pairs` has two steps by Oarlock 0.1, which doubled the start and end
/// tokens of these pairs, and cut the start token off the longest.
fn released() -> Job {
    let mut job = Job::new(2);
    job.remove("model/model.safetensors");
    fs::create_dir_all(job.path("saved/step-2")).unwrap();
    let model = ["model/config.json", "model/tokenizer.json", "model/tokenizer_config.json"];
    let run = ["run/step-2/manifest.json", "run/step-2/rank-0.safetensors", "pairs.jsonl"];
    for name in model.into_iter().chain(run) {
        job.write(&name.replace("run/", "saved/"), fixture(&format!("checkpoint-v1/pairs/{name}")));
    }
    job.shuffle = true;
    job
}

const RELEASED: &str =
    "--data pairs.jsonl --batch 2 --seq 8 --seed 5 --checkpoint-dir saved --checkpoint-every 1";

#[test]
fn a_released_run_resumes_with_corrected_tokens_but_not_with_other_data() {
    let job = released();
    let pairs = fs::read_to_string(job.path("pairs.jsonl")).unwrap();
    job.write("other.jsonl", pairs.replace("one", "two"));
    job.fails(&RELEASED.replace("pairs", "other"), 1, "use the 37 tokens");

    job.write("saved/options.toml", "checkpoint-keep = 4");
    let (steps, said) = train_aloud(&job, &format!("{RELEASED} --steps 4"));
    assert!(steps.len() == 2 && said.contains("tokenizing has been corrected"), "{said}");
    let (_, said) = train_aloud(&job, &format!("{RELEASED} --steps 6"));
    assert!(!said.contains("corrected"), "{said}");
    assert_eq!(saved(&job), ["step-3", "step-4", "step-5", "step-6"]);
}

#[test]
fn checkpoints_stay_if_it_is_not_known_how_many_were_to_be_kept() {
    let job = released();
    for step in ["saved/step-0", "saved/step-1"] {
        fs::create_dir(job.path(step)).unwrap();
        job.write(&format!("{step}/rank-0.safetensors"), "");
    }
    job.write("saved/options.toml", "checkpoint-keep = 2");
    job.train(&format!("{RELEASED} --steps 4"));
    job.train(&format!("{RELEASED} --steps 6"));
    assert_eq!(saved(&job), ["step-0", "step-1", "step-2", "step-5", "step-6"]);
}
