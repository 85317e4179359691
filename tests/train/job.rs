//! Runs `oarlock train` on a tiny model.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

pub const BACKENDS: &[&str] = if cfg!(feature = "mpi") { &["shm", "mpi"] } else { &["shm"] };

/// The job of `fixtures/make-reference`. Two or three ranks divide neither its batch nor its
/// vocabulary of 131, and three do not divide its four heads.
const REFERENCE_JOB: &str = "--steps 10 --batch 5 --seq 13 --lr 1e-2 --weight-decay 0.1 --clip 1 \
                             --schedule constant --warmup 0";

#[derive(Debug, Deserialize)]
pub struct Step {
    pub step: usize,
    pub loss: f64,
    pub grad_norm: f64,
    #[serde(flatten)]
    pub rest: Value,
}

/// A scratch folder with a copy of the fixtures: `model/` and `corpus.txt`.
pub struct Job {
    folder: TempDir,
    pub ranks: usize,
    pub backend: &'static str,
    pub environment: Vec<(&'static str, String)>,
    pub launch_options: &'static [&'static str],
    /// The reference job has `--no-shuffle`.
    pub shuffle: bool,
}

impl Job {
    pub fn new(ranks: usize) -> Job {
        let folder = TempDir::new().unwrap();
        let job = Job {
            folder,
            ranks,
            backend: "shm",
            environment: Vec::new(),
            launch_options: &[],
            shuffle: false,
        };
        fs::create_dir(job.path("model")).unwrap();
        job.write("corpus.txt", fixture("corpus.txt"));
        job.write("model/config.json", fixture("gpt2-tiny/config.json"));
        job.write("model/model.safetensors", fixture("gpt2-tiny/model.safetensors"));
        job
    }

    /// The same, with the tiny Llama in `model/`.
    pub fn llama(ranks: usize) -> Job {
        let job = Job::new(ranks);
        job.write("model/config.json", fixture("llama-tiny/config.json"));
        job.write("model/model.safetensors", fixture("llama-tiny/model.safetensors"));
        job
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn configure(&self, field: &str, value: impl Into<Value>) {
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.path("model/config.json")).unwrap()).unwrap();
        config[field] = value.into();
        self.write("model/config.json", config.to_string());
    }

    /// Runs the reference job with these options added, and returns its metrics.
    #[track_caller]
    pub fn train(&self, options: &str) -> Vec<Step> {
        self.write("metrics.jsonl", "");
        let output = self.command(options).output().unwrap();
        assert!(output.status.success(), "{options}: {}", String::from_utf8_lossy(&output.stderr));
        parse(&fs::read(self.path("metrics.jsonl")).unwrap())
    }

    /// Asserts that the job ends with this status, and that it names the cause exactly once.
    #[track_caller]
    pub fn fails(&self, options: &str, status: i32, cause: &str) {
        assert_fails(&self.command(options).output().unwrap(), status, cause);
    }

    /// A program that runs in the job's folder, and keeps measured speeds there.
    pub fn program(&self, path: &str) -> Command {
        let mut command = Command::new(path);
        command.current_dir(self.folder.path()).env("XDG_CACHE_HOME", self.path("cache"));
        command.envs(self.environment.clone());
        command
    }

    /// `launch` with its options, and no program yet.
    pub fn launch(&self) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_launch"));
        command.args([
            "--nproc",
            &self.ranks.to_string(),
            "--backend",
            self.backend,
            "--timeout",
            "300",
        ]);
        command.args(self.launch_options).env("OARLOCK_CACHE", self.path("token-cache"));
        command
    }

    pub fn command(&self, options: &str) -> Command {
        let mut command = self.launch();
        let order = if self.shuffle { "" } else { "--no-shuffle" };
        let train = "oarlock train --model model --metrics metrics.jsonl";
        let data = if options.contains("--data ") { "" } else { "--data corpus.txt" };
        command.args(
            [train, data, REFERENCE_JOB, order, options]
                .into_iter()
                .flat_map(str::split_whitespace),
        );
        command
    }
}

#[track_caller]
pub fn assert_fails(output: &Output, status: i32, cause: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    let clear = stderr.matches(cause).count() == 1 && !stderr.contains("panicked");
    assert!(
        clear && output.status.code() == Some(status),
        "{}, expected `{cause}` in:\n{stderr}",
        output.status
    );
}

pub fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)).unwrap()
}

pub fn pytorch() -> Vec<Step> {
    parse(&fixture("pytorch.jsonl"))
}

/// Losses within `tolerance`, and gradient norms within ten times that, relatively.
#[track_caller]
pub fn assert_same(got: &[Step], want: &[Step], tolerance: f64, what: &str) {
    assert_within(got, want, [tolerance, 10.0 * tolerance], what);
}

/// The largest relative error of one rounding to bf16.
pub const BF16_ROUNDING: f64 = 1.0 / 256.0;

/// How far the tiny GPT-2's loss and gradient norm in bf16 may be from those in `f32`. A logit of
/// about 1 is off by a rounding or so, and the mean over tokens by less. The gradient is rounded in
/// both passes.
pub const IN_BF16: [f64; 2] = [BF16_ROUNDING, 2.0 * BF16_ROUNDING];

/// Losses within `loss`, and gradient norms within `norm`, relatively.
#[track_caller]
pub fn assert_within(got: &[Step], want: &[Step], [loss, norm]: [f64; 2], what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    for (got, want) in got.iter().zip(want) {
        let close = got.step == want.step
            && (got.loss - want.loss).abs() <= loss
            && (got.grad_norm / want.grad_norm - 1.0).abs() <= norm;
        assert!(close, "{what}: got {got:?}, want {want:?}");
    }
}

pub fn parse(lines: &[u8]) -> Vec<Step> {
    serde_json::Deserializer::from_slice(lines).into_iter().map(Result::unwrap).collect()
}
