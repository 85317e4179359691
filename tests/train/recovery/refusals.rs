//! A run that cannot go on says why, and keeps what it has.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use super::{Running, SAVING, saved, steps_so_far};
use crate::job::{Job, assert_same, fixture, pytorch};

#[test]
fn another_sequence_of_batches_is_refused() {
    let mut job = Job::new(1);
    job.train(&format!("{SAVING} --steps 4"));
    let mut corpus = fixture("corpus.txt");
    job.write("longer.txt", [&corpus[..], b"more"].concat());
    let middle = corpus.len() / 2;
    job.write("edited.txt", [&corpus[..middle], b"#", &corpus[middle + 1..]].concat());
    corpus.reverse();
    job.write("other.txt", corpus);
    for (option, remedy) in [
        ("--batch 4", "place in its data: use --batch 5"),
        ("--seq 12", "place in its data: use --seq 13"),
        ("--seed 1", "place in its data: use --seed 0"),
        ("--data longer.txt", "tokens that corpus.txt had"),
        ("--data edited.txt", "tokens that corpus.txt had"),
        ("--data other.txt", "tokens that corpus.txt had"),
    ] {
        job.fails(&format!("{SAVING} {option}"), 1, remedy);
    }
    job.shuffle = true;
    job.fails(SAVING, 1, "place in its data: use --no-shuffle");
    job.shuffle = false;

    // The same files under other names are no other run.
    fs::rename(job.path("model"), job.path("moved")).unwrap();
    fs::rename(job.path("corpus.txt"), job.path("moved.txt")).unwrap();
    let steps = job.train(&format!("{SAVING} --model moved --data moved.txt"));
    assert_same(&steps, &pytorch()[4..], 1e-4, "moved");
}

#[test]
fn another_model_or_a_newer_format_stops_the_run() {
    let job = Job::new(2);
    job.train(&format!("{SAVING} --steps 4"));
    job.configure("layer_norm_epsilon", 0.5);
    job.fails(SAVING, 1, "another model, model: its `layer_norm_epsilon` is 0.00001, not 0.5");
    job.write("model/config.json", fixture("gpt2-tiny/config.json"));
    job.remove("model/model.safetensors");
    job.fails(SAVING, 1, "another model, model: it started from other weights");
    job.configure("n_layer", 1);
    job.fails(SAVING, 1, "another model: it also has `model.h.1.");

    let manifest = fs::read_to_string(job.path("saved/step-4/manifest.json")).unwrap();
    job.write("saved/step-4/manifest.json", manifest.replace(r#""version":1"#, r#""version":2"#));
    job.fails(SAVING, 1, "the checkpoint has format version 2");
    assert_eq!(saved(&job), ["step-3", "step-4"]);
}

#[test]
fn options_for_checkpoints_are_checked() {
    let job = Job::new(1);
    job.fails("--checkpoint-every 2", 2, "required arguments were not provided");
    job.fails(&format!("{SAVING} --checkpoint-every 0"), 2, "not a positive whole number");
    job.fails(&format!("{SAVING} --checkpoint-keep 1"), 2, "keep at least 2");
    job.fails("--checkpoint-dir corpus.txt", 1, "corpus.txt: checkpoints cannot be written here");
}

#[test]
fn a_second_job_on_the_directory_fails_and_the_first_goes_on() {
    let job = Job::new(1);
    let first = Running::start(&job, &format!("{SAVING} --steps 999999"));
    job.fails(SAVING, 1, "saved: another job is writing its checkpoints here");
    first.stop(Signal::TERM);
    assert!(saved(&job).contains(&format!("step-{}", steps_so_far(&job).len())));
}

#[test]
fn a_full_disk_keeps_the_last_good_checkpoints() {
    let job = Job::new(2);
    fs::create_dir(job.path("small")).unwrap();
    // A checkpoint takes about 235 KiB, so two fit on this disk and a third does not.
    let on_a_small_disk = |script: &str| {
        let mut command = Command::new("unshare");
        let script = format!("mount -t tmpfs -o size=600k tmpfs small || exit; {script}");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
        command.current_dir(job.path(""));
        command
    };
    if !on_a_small_disk("true").output().is_ok_and(|output| output.status.success()) {
        return oarlock_skip::skip("`unshare` cannot mount a small disk here");
    }
    let train = job.command("--checkpoint-dir small --checkpoint-every 3 --steps 9999");
    let mut command = on_a_small_disk(r#""$@"; status=$?; cp -a small saved; exit $status"#);
    let output = command.arg(train.get_program()).args(train.get_args()).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let named = ["step 9 was not saved", "No space left"].map(|it| stderr.matches(it).count());
    assert_eq!((output.status.code(), named), (Some(1), [1, 1]), "{stderr}");
    assert_eq!(saved(&job), ["step-3", "step-6"]);
    assert_same(&job.train(SAVING), &pytorch()[6..], 1e-4, "with room again");
}
