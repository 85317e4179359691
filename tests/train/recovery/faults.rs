//! SIGKILL for a rank or the launcher, at random moments.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;
use std::{env, thread};

use oarlock::Key;
use rustix::process::{Pid, Signal, kill_process};

use super::{Running, saved, shuffled, steps_so_far, tell, wait_until};
use crate::job::{BACKENDS, Job, assert_same};

const STEPS: usize = 8;
const OPTIONS: &str = "--dropout 0.2 --seed 7 --schedule cosine --warmup 2 --parallel fsdp";

/// `OARLOCK_FAULT_ROUNDS=200` runs more rounds.
#[test]
fn a_run_that_is_killed_at_any_moment_ends_with_the_same_losses() {
    let rounds = env::var("OARLOCK_FAULT_ROUNDS").map_or(20, |rounds| rounds.parse().unwrap());
    let want = shuffled(2).train(&format!("{OPTIONS} --steps {STEPS}"));
    let mut tally = Tally::default();
    for seed in 0..rounds {
        let mut job = shuffled(2);
        job.backend = BACKENDS[usize::from(seed % 5 == 4) % BACKENDS.len()];
        round(&mut job, Key::new(seed), &mut tally);
        let what = format!("round {seed}: {}", fs::read_to_string(job.path("log")).unwrap());
        // A step that was lost has a second line. Every line must be right, and every step there.
        let mut seen = BTreeMap::new();
        for step in steps_so_far(&job) {
            assert_same(std::slice::from_ref(&step), &want[step.step - 1..][..1], 0.0, &what);
            seen.insert(step.step, step);
        }
        assert_eq!(seen.len(), STEPS, "{what}");
        assert!(!what.contains("warning") && !what.contains("panicked"), "{what}");
        assert!(saved(&job).contains(&format!("step-{STEPS}")), "{what}");
    }
    tell(format!("{rounds} rounds of SIGKILL: {tally:?}"));
    assert!(tally.ranks > 0 && tally.launchers > 0 && tally.during_saves > 0);
}

/// The kills that met a live process.
#[derive(Debug, Default)]
struct Tally {
    ranks: usize,
    launchers: usize,
    during_saves: usize,
}

/// Kills twice, so also while the job resumes, and then lets it finish. `launch` restarts ranks,
/// and this restarts `launch`.
fn round(job: &mut Job, key: Key, tally: &mut Tally) {
    job.environment.push(("OARLOCK_TEST_JOB", job.path("").display().to_string()));
    job.launch_options = &["--max-restarts", "2"];
    let every = 1 + key.named("every").bits() % 2;
    let options =
        format!("{OPTIONS} --steps {STEPS} --checkpoint-dir saved --checkpoint-every {every}");
    let start = || {
        let log = File::options().create(true).append(true).open(job.path("log")).unwrap();
        Running(job.command(&options).stdout(Stdio::null()).stderr(log).spawn().unwrap())
    };
    let (mut launcher, mut shared) = (start(), Vec::new());
    for key in key.split::<2>() {
        let draw = |name: &str, count: usize| key.named(name).bits() as usize % count;
        let (lines, in_a_save) = (steps_so_far(job).len() + draw("steps", 4), draw("save", 2) == 0);
        let left_by_the_last_kill = drafts(job);
        let is_saving = || drafts(job).iter().any(|it| !left_by_the_last_kill.contains(it));
        let mut has_ended = || launcher.0.try_wait().unwrap().is_some();
        wait_until("its moment", || has_ended() || steps_so_far(job).len() >= lines);
        let (victim, mut ranks) = (draw("victim", 3), Vec::new());
        wait_until("the ranks run", || {
            ranks = processes(job, &format!("RANK={}", victim % 2));
            has_ended() || !ranks.is_empty()
        });
        shared.extend(ranks.iter().flat_map(named_shared_memory));
        match in_a_save {
            true => wait_until("a save", || has_ended() || is_saving()),
            false => thread::sleep(Duration::from_micros(draw("delay", 20_000) as u64)),
        }
        if has_ended() {
            break;
        }
        tally.during_saves += usize::from(is_saving());
        if victim == 2 {
            tally.launchers += 1;
            // The next job starts at once, while the old ranks may still be dying.
            drop(launcher);
            launcher = start();
        } else {
            tally.ranks += usize::from(kill_process(ranks[0], Signal::KILL).is_ok());
        }
    }
    let status = launcher.0.wait().unwrap();
    assert!(status.success(), "{status}: {}", fs::read_to_string(job.path("log")).unwrap());
    wait_until("no process is left", || processes(job, "").is_empty());
    shared.retain(|path| fs::exists(path).unwrap());
    assert!(shared.is_empty(), "shared memory is left: {shared:?}");
}

/// The checkpoints that are being written or deleted.
fn drafts(job: &Job) -> Vec<String> {
    let names = if job.path("saved").exists() { saved(job) } else { Vec::new() };
    names.into_iter().filter(|name| name.starts_with(".unfinished-")).collect()
}

/// The job's live processes that have a variable which starts so.
fn processes(job: &Job, variable: &str) -> Vec<Pid> {
    let mark = format!("OARLOCK_TEST_JOB={}", job.path("").display());
    let member = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let environment = fs::read(entry.path().join("environ")).ok()?;
        let has = |start: &str| {
            environment.split(|&it| it == 0).any(|it| it.starts_with(start.as_bytes()))
        };
        (has(&mark) && has(variable)).then_some(pid)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(member).collect()
}

/// The files in `/dev/shm` that a process has mapped. Memory with no name ends with its processes.
fn named_shared_memory(pid: &Pid) -> Vec<String> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", pid.as_raw_pid())).unwrap_or_default();
    maps.split_whitespace().filter(|word| word.starts_with("/dev/shm/")).map(String::from).collect()
}
