//! `--checkpoint-dir`: a run that is stopped in any way goes on as if it had not been.

mod faults;
mod keeping;
mod refusals;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::job::{BACKENDS, Job, Step, assert_same, fixture, parse};

const SAVING: &str = "--checkpoint-dir saved --checkpoint-every 3";
/// Twenty-four steps take more than one pass over the data.
const RANDOM: &str = "--steps 24 --dropout 0.2 --seed 7 --schedule cosine --warmup 2";

fn shuffled(ranks: usize) -> Job {
    let mut job = Job::new(ranks);
    job.shuffle = true;
    job
}

/// What the checkpoint directory holds, but for its lock and the options.
fn saved(job: &Job) -> Vec<String> {
    let entries = fs::read_dir(job.path("saved")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names.filter(|name| name != ".lock" && name != "options.toml"));
    names.sort();
    names
}

/// Runs a job that must succeed, and returns its steps and its standard error.
#[track_caller]
fn train_aloud(job: &Job, options: &str) -> (Vec<Step>, String) {
    job.write("metrics.jsonl", "");
    let output = job.command(options).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    (steps_so_far(job), stderr)
}

/// The whole lines of the metrics.
fn steps_so_far(job: &Job) -> Vec<Step> {
    let text = fs::read(job.path("metrics.jsonl")).unwrap_or_default();
    parse(&text[..text.iter().rposition(|&byte| byte == b'\n').unwrap_or(0)])
}

/// A job in the background, which does not outlive its test.
struct Running(Child);

impl Running {
    /// Returns once the job has taken a step.
    fn start(job: &Job, options: &str) -> Running {
        job.write("metrics.jsonl", "");
        let running = Running(job.command(options).stdout(Stdio::null()).spawn().unwrap());
        wait_until("a step is done", || !steps_so_far(job).is_empty());
        running
    }

    fn stop(mut self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(0));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(120), "waited in vain until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The harness hides what a passing test prints with `eprintln!`.
fn tell(line: String) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

#[test]
fn a_run_resumes_in_any_layout_and_bit_for_bit_in_its_own() {
    for &backend in BACKENDS {
        let mut job = shuffled(2);
        job.backend = backend;
        let want = job.train(&format!("{RANDOM} --parallel fsdp"));
        let options = format!("{RANDOM} {SAVING} --checkpoint-every 9");
        assert_same(
            &job.train(&format!("{options} --parallel fsdp --checkpoint-keep 3")),
            &want,
            0.0,
            "saving",
        );
        assert_eq!(saved(&job), ["step-18", "step-24", "step-9"]);
        for (ranks, layout, tolerance) in [(2, "fsdp", 0.0), (3, "tensor", 1e-4), (1, "data", 1e-4)]
        {
            for step in ["saved/step-18", "saved/step-24"] {
                fs::remove_dir_all(job.path(step)).unwrap();
            }
            job.ranks = ranks;
            let steps = job.train(&format!("{options} --parallel {layout} --checkpoint-keep 3"));
            assert_same(&steps, &want[9..], tolerance, &format!("{layout} over {backend}"));
        }
    }
}

#[test]
fn a_run_moves_between_gpus_and_cpus() {
    let gpus = match oarlock_dist::gpus_for(1) {
        Ok(gpus) => gpus,
        Err(why) => return oarlock_skip::skip(why),
    };
    let (mut job, want) = (Job::new(2), crate::job::pytorch());
    job.environment.push(("OARLOCK_SHARE_GPU", u8::from(gpus < 2).to_string()));
    for (step, backend, placement) in [
        (1, "nccl", "cuda --parallel fsdp"),
        (2, "shm", "cpu"),
        (3, "nccl", "cuda --parallel tensor"),
    ] {
        job.backend = backend;
        let steps = job.train(&format!("{SAVING} --steps {step} --device {placement}"));
        assert_same(&steps, &want[step - 1..step], 1e-4, placement);
    }
}

#[test]
fn a_signal_ends_the_step_and_saves_it() {
    let (job, mut got) = (shuffled(2), Vec::new());
    let options = "--dropout 0.2 --parallel fsdp --checkpoint-dir saved --checkpoint-every 99999";
    for signal in [Signal::TERM, Signal::INT, Signal::USR1] {
        Running::start(&job, &format!("{options} --steps 99999")).stop(signal);
        got.extend(steps_so_far(&job));
        assert!(saved(&job).contains(&format!("step-{}", got.len())), "{:?}", saved(&job));
    }
    let steps = format!("--steps {}", got.len() + 1);
    got.extend(job.train(&format!("{options} {steps}")));
    assert_same(
        &got,
        &job.train(&format!("--dropout 0.2 --parallel fsdp {steps}")),
        0.0,
        "stopped",
    );
}

#[test]
fn a_finished_run_stays_so_until_it_is_given_more_steps() {
    let job = Job::new(2);
    job.train(&format!("{SAVING} --steps 7"));
    assert_eq!(saved(&job), ["step-6", "step-7"]);
    let (steps, said) = train_aloud(&job, &format!("{SAVING} --steps 7"));
    assert_eq!((steps.len(), &*said), (0, "saved/step-7 is the end of the run\n"));
    job.fails(&format!("{SAVING} --steps 6"), 1, "saved/step-7 is already past --steps 6");
    let (steps, said) = train_aloud(&job, SAVING);
    assert_eq!(said, "resuming from saved/step-7; --steps was 7, and is now 10\n");
    assert_same(&steps, &crate::job::pytorch()[7..], 1e-4, "extended");
}

#[test]
fn a_damaged_file_is_named_and_the_previous_checkpoint_is_used() {
    let job = Job::new(2);
    let want = job.train(SAVING);
    job.write("saved/step-10/rank-1.safetensors", "");
    let (steps, said) = train_aloud(&job, SAVING);
    let warning = "warning: saved/step-10/rank-1.safetensors: the file is truncated";
    assert_eq!(said.matches(warning).count(), 1, "{said}");
    assert_same(&steps, &want[9..], 0.0, "from the previous one");
    assert_eq!(saved(&job), ["damaged-step-10", "step-10", "step-9"]);

    job.remove("saved/step-10/manifest.json");
    job.remove("saved/step-9/rank-0.safetensors");
    job.fails(SAVING, 1, "saved/step-9/rank-0.safetensors: the file is missing");
    assert_eq!(saved(&job), ["damaged-step-10", "step-10", "step-9"]);
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint() {
    for (lr, cause, kept) in [
        ("1e39", "step 4 diverged: the weights overflow", ["step-2", "step-3"]),
        ("1e12", "step 5 diverged: loss", ["step-3", "step-4"]),
    ] {
        let (job, saving) = (Job::new(2), format!("{SAVING} --checkpoint-every 1"));
        job.train(&format!("{saving} --steps 3"));
        job.fails(&format!("{saving} --lr {lr}"), 1, cause);
        assert_eq!(saved(&job), kept);
    }
}

/// The fixture is the first three steps of this run, on two ranks with `--parallel fsdp`.
#[test]
fn a_run_of_format_version_1_resumes() {
    let job = shuffled(3);
    job.remove("model/model.safetensors");
    job.write("model/config.json", fixture("checkpoint-v1/config.json"));
    let options = "--steps 6 --dropout 0.2 --seed 7 --parallel tensor";
    let want = job.train(options);
    let step =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1/run/step-3");
    fs::create_dir_all(job.path("saved/step-3")).unwrap();
    for file in fs::read_dir(step).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), job.path("saved/step-3").join(file.file_name())).unwrap();
    }
    assert_same(&job.train(&format!("{options} {SAVING}")), &want[3..], 1e-4, "version 1");
}
