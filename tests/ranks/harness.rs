//! Runs a test's body on several ranks. For real processes, `launch` starts this test binary again
//! with only the current test selected.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use oarlock_core::{Result, World};
use oarlock_dist::{Device, init, run_on_threads};
use rustix::process::{Pid, Signal, kill_process};

/// The values of `--backend` that this build can use.
pub const BACKENDS: &[&str] = if cfg!(feature = "mpi") { &["shm", "mpi"] } else { &["shm"] };

/// Set in the processes that `launch_self` starts.
const IS_RANK: &str = "OARLOCK_TEST_RANK";
const FINISHED: &str = "the test's body has finished";

/// Runs `body` with each number of ranks: on threads, then in processes over every back end.
pub fn on_every_backend(sizes: &[usize], body: impl Fn(World) -> Result<()> + Sync) {
    if !is_rank() {
        sizes.iter().for_each(|&ranks| _ = run_on_threads(ranks, &body).unwrap());
    }
    in_processes(sizes, body);
}

/// Runs `body` with each number of ranks, in processes over every back end.
pub fn in_processes(sizes: &[usize], body: impl FnOnce(World) -> Result<()>) {
    as_rank(body);
    for backend in BACKENDS {
        for &ranks in sizes {
            println!("{ranks} ranks over {backend}");
            assert_all_finish(&run(&mut launch_self(backend, ranks, &[])), ranks);
        }
    }
}

#[track_caller]
pub fn assert_all_finish(job: &Finished, ranks: usize) {
    let passed = job.status == Some(0) && job.stdout.matches(FINISHED).count() == ranks;
    assert!(passed, "not all of {ranks} ranks finished: {job:#?}");
}

/// In a process that `launch_self` started, runs `body` and exits as `main` would. Otherwise does
/// nothing. A test has one such body, and gives it before it starts any job.
pub fn as_rank(body: impl FnOnce(World) -> Result<()>) {
    as_rank_on(Device::Cpu, body);
}

pub fn as_rank_on(device: Device, body: impl FnOnce(World) -> Result<()>) {
    thread_local!(static HAS_BODY: Cell<bool> = const { Cell::new(false) });
    assert!(!HAS_BODY.replace(true), "the ranks would run this test's first body, not this one");
    if is_rank() {
        if let Err(error) = init(device).and_then(body) {
            eprintln!("error: {error}");
            process::exit(1);
        }
        println!("{FINISHED}");
        process::exit(0);
    }
}

pub fn is_rank() -> bool {
    env::var_os(IS_RANK).is_some()
}

/// The `launch` that Cargo built, or the one beside this binary if both were copied elsewhere.
pub fn launcher() -> PathBuf {
    let beside = env::current_exe().unwrap().with_file_name("launch");
    if beside.is_file() { beside } else { env!("CARGO_BIN_EXE_launch").into() }
}

/// `launch`, with a time-out short enough to turn a hang into a failure.
pub fn launch(backend: &str, ranks: usize, options: &[&str]) -> Command {
    let mut command = Command::new(launcher());
    command.args(["--backend", backend, "--nproc", &ranks.to_string()]).args(options);
    if !options.contains(&"--timeout") {
        command.args(["--timeout", "60"]);
    }
    command
}

/// A job whose ranks run the current test as far as its `as_rank`.
pub fn launch_self(backend: &str, ranks: usize, options: &[&str]) -> Command {
    let mut command = launch(backend, ranks, options);
    run_self(&mut command);
    command
}

/// Appends the command line on which this binary runs the current test as a rank.
pub fn run_self(starter: &mut Command) -> &mut Command {
    let test = thread::current().name().expect("a test's thread has its name").to_owned();
    starter.arg(env::current_exe().unwrap()).args([&test, "--exact", "--nocapture", "--quiet"]);
    starter.env(IS_RANK, "1").env("RUST_BACKTRACE", "0")
}

/// What a finished command did.
#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Finished {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
    Finished { status: status.code(), stdout, stderr }
}

/// A job that is still running.
pub struct Running(Child, pub BufReader<ChildStdout>, fs::File);

impl Running {
    pub fn start(mut command: Command) -> Running {
        let stderr = tempfile::tempfile().unwrap();
        command.stdout(Stdio::piped()).stderr(stderr.try_clone().unwrap());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Running(child, stdout, stderr)
    }

    /// What follows `marker` in the next `count` lines that have it.
    pub fn expect(&mut self, count: usize, marker: &str) -> Vec<String> {
        let lines = self.1.by_ref().lines().map(Result::unwrap);
        let found = lines.filter_map(|line| Some(line.split_once(marker)?.1.to_owned()));
        let found: Vec<String> = found.take(count).collect();
        assert_eq!(found.len(), count, "too few lines with `{marker}`: {}", self.stderr());
        found
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    pub fn signal(&self, kind: Signal) {
        signal(&self.pid(), kind);
    }

    pub fn status(&mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }

    pub fn finish(mut self) -> Finished {
        let stdout = io::read_to_string(&mut self.1).unwrap();
        Finished { status: self.status(), stdout, stderr: self.stderr() }
    }

    fn stderr(&mut self) -> String {
        self.2.rewind().and_then(|()| io::read_to_string(&self.2)).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn signal(pid: &str, kind: Signal) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), kind).unwrap();
}

/// The state letter and the parent of a process.
pub fn stat(pid: &str) -> Option<(String, String)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit(')').next()?.split_whitespace().map(String::from);
    Some((fields.next()?, fields.next()?))
}

#[track_caller]
pub fn assert_all_end<'a>(pids: impl IntoIterator<Item = &'a str>) {
    for pid in pids {
        let has_ended = || stat(pid).is_none_or(|(state, _)| state == "Z");
        wait_until(&format!("process {pid} has ended with its job"), has_ended);
    }
}

#[track_caller]
pub fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The caller's line, as a collective's site.
#[track_caller]
pub fn here() -> oarlock_core::spmd::Site {
    std::panic::Location::caller()
}
