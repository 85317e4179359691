//! Jobs on two hosts, through `mpirun`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{self, Command};
use std::{env, fs, thread};

use oarlock::{Result, World};
use rustix::process::Signal;
use serde_json::Value;

use crate::collectives::{every_collective, floats_add_in_rank_order};
use crate::failures::assert_says_once;
use crate::harness::{Running, as_rank, assert_all_finish, launch, run, run_self, signal};
use crate::network::Network;
use crate::stop::{assert_stop_together, step_until_stopped};

fn on_both(network: &Network, options: &str) -> Command {
    // The two hosts share their cores, which MPI cannot know.
    let mca = ["--mca", "mpi_yield_when_idle", "1"].map(|word| format!("--mpirun-arg {word}"));
    network
        .launch_on(0, &format!("--hosts {} {} {options}", network.names.join(","), mca.join(" ")))
}

#[test]
fn two_hosts_give_the_losses_of_one() {
    let Some(network) = Network::new() else { return };
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    let losses = |mut command: Command, metrics: &str| {
        command.current_dir(&network.folder).args(["oarlock", "train", "--metrics", metrics]);
        command.args("--steps 4 --batch 5 --seq 13 --mesh fsdp=2,tensor=2".split(' '));
        command.args([
            format!("--model={fixtures}/gpt2-tiny"),
            format!("--data={fixtures}/corpus.txt"),
        ]);
        let job = run(&mut command);
        assert_eq!(job.status, Some(0), "{job:#?}");
        let lines = fs::read_to_string(network.folder.path().join(metrics)).unwrap();
        let loss = |line| serde_json::from_str::<Value>(line).unwrap()["loss"].as_f64().unwrap();
        Vec::from_iter(lines.lines().map(loss))
    };
    let one = losses(launch("shm", 4, &["--threads", "1"]), "one.jsonl");
    let two = losses(on_both(&network, "--nproc 2 --threads 1 --timeout 60"), "two.jsonl");
    assert_eq!((two.len(), two), (4, one));
    network.assert_nothing_is_left();
}

#[test]
fn every_collective_works_between_hosts_in_each_order_of_sums() {
    as_rank(|world| {
        every_collective(&world)?;
        let is_by_rank = env::var("OARLOCK_SUM_ORDER").unwrap() == "rank";
        if is_by_rank { floats_add_in_rank_order(&world) } else { Ok(()) }
    });
    let Some(network) = Network::new() else { return };
    for (order, per_host) in [("host", 3), ("rank", 2), ("mpi", 2)] {
        let options = format!("--sum-order {order} --nproc {per_host} --timeout 60");
        assert_all_finish(&run(run_self(&mut on_both(&network, &options))), 2 * per_host);
    }
}

#[test]
fn a_gradient_crosses_the_cable_once_in_a_step() {
    const WIDTH: usize = 128;
    const LAYERS: usize = 2;
    let Some(network) = Network::new() else { return };
    let model = network.folder.path().join("model");
    let config = serde_json::json!({
        "model_type": "gpt2", "vocab_size": 256, "n_positions": 8,
        "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 2,
    });
    fs::create_dir(&model).unwrap();
    fs::write(model.join("config.json"), config.to_string()).unwrap();
    let parameters = (256 + 8 + 2 + LAYERS * (12 * WIDTH + 13)) * WIDTH;
    let sent_in = |steps: u64| {
        let mut command = on_both(&network, "--nproc 3 --threads 1 --timeout 60 oarlock train");
        command.args("--model model --parallel data --batch 6 --seq 8".split(' '));
        command.arg(concat!("--data=", env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/corpus.txt"));
        let before = network.bytes_sent();
        let job = run(command.arg(format!("--steps={steps}")));
        assert_eq!(job.status, Some(0), "{job:#?}");
        let after = network.bytes_sent();
        [0, 1].map(|host| after[host] - before[host])
    };
    // The difference leaves out the job's start.
    for (few, many) in sent_in(1).into_iter().zip(sent_in(9)) {
        let gradients = (many - few) as f64 / (8 * 4 * parameters) as f64;
        assert!((0.95..=1.1).contains(&gradients), "a step sent {gradients} gradients");
    }
}

#[test]
fn ranks_lie_in_the_order_of_the_hosts_and_get_their_arguments_unchanged() {
    let Some(network) = Network::new() else { return };
    let [a, b] = &network.names;
    fs::write(network.folder.path().join("hosts"), format!("{b} slots=9\n{a}\n")).unwrap();
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $(hostname) $MASTER_ADDR $NCCL_X $(ls hosts) $OARLOCK_RESTARTS; \
                  printf '%s|' \"$@\" > arguments-$RANK; [ $RANK$OARLOCK_RESTARTS != 10 ]";
    let mut command = network.launch_on(0, "--hostfile hosts --nproc 2 --max-restarts 1 sh -c");
    command.args([script, "sh", "a 'b' \"$c\"", "", ":", "-x", "`d`;\n*"]);
    let job = run(command.arg(OsStr::from_bytes(b"\xff")).env("NCCL_X", "x y"));
    assert_says_once(&job, 0, "restart 1 of 1");
    for (rank, host) in [b, b, a, a].into_iter().enumerate() {
        let line = format!("{rank}/4 {} {host} {b} x y hosts 1\n", rank % 2);
        assert!(job.stdout.contains(&line), "no `{line}`: {job:#?}");
        let arguments = fs::read(network.folder.path().join(format!("arguments-{rank}")));
        assert_eq!(arguments.unwrap(), b"a 'b' \"$c\"||:|-x|`d`;\n*|\xff|");
    }
}

/// Says who it is once all ranks have met, and then keeps them meeting.
fn meet_forever(world: World) -> Result<()> {
    world.barrier()?;
    println!("met as {} {} {}", world.rank(), process::id(), env::var("OARLOCK_SECRET").unwrap());
    loop {
        world.barrier()?;
        thread::sleep(std::time::Duration::from_millis(10));
    }
}

/// The job, the process of its rank on the second host, and its secret.
fn start_meeting(network: &Network, options: &str) -> (Running, String, String) {
    let mut command = on_both(network, options);
    run_self(&mut command);
    let mut job = Running::start(command);
    let last = job.expect(2, "met as ").into_iter().max().unwrap();
    let (pid, secret) = last.strip_prefix("1 ").unwrap().split_once(' ').unwrap();
    (job, pid.into(), secret.into())
}

#[test]
fn a_rank_killed_on_the_other_host_ends_the_job_and_the_secret_never_shows() {
    as_rank(meet_forever);
    let Some(network) = Network::new() else { return };
    let (job, remote, secret) = start_meeting(&network, "--nproc 1 --timeout 60 --verbose");
    let pids = network.pids();
    assert!(pids.contains(&remote) && secret.len() == 32);
    for pid in pids {
        let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&words).contains(&secret));
    }
    signal(&remote, Signal::KILL);
    let job = job.finish();
    assert_says_once(&job, 137, "rank 1 was killed by signal 9");
    assert!(!job.stderr.contains(&secret));
    network.assert_nothing_is_left();
}

#[test]
fn a_cut_link_ends_the_job_on_both_sides() {
    as_rank(meet_forever);
    let Some(network) = Network::new() else { return };
    let (job, ..) = start_meeting(&network, "--nproc 1 --timeout 3");
    network.cut();
    let job = job.finish();
    // Either the launcher or the rank beside it is the first to give up.
    let named = ["lost rank 1: its watchdog on", "waiting for rank 1 in barrier"];
    assert!(job.status == Some(1) && named.iter().any(|it| job.stderr.contains(it)), "{job:#?}");
    network.assert_nothing_is_left();
}

#[test]
fn a_request_to_stop_reaches_both_hosts() {
    as_rank(step_until_stopped);
    let Some(network) = Network::new() else { return };
    let mut command = on_both(&network, "--nproc 1 --timeout 60");
    run_self(&mut command);
    let mut job = Running::start(command);
    job.expect(2, "watching in ");
    job.signal(Signal::TERM);
    assert_stop_together(&mut job, 2);
    assert_eq!(job.status(), Some(0));
    network.assert_nothing_is_left();
}

#[test]
fn a_host_that_cannot_be_entered_is_an_error() {
    let Some(network) = Network::new() else { return };
    let absent = format!("{}sent", network.names[0]);
    let job = run(&mut network.launch_on(0, &format!("--hosts {absent} --nproc 1 true")));
    assert_says_once(&job, 1, "mpirun ended early");
    assert!(job.stderr.contains(&absent), "{job:#?}");
    network.assert_nothing_is_left();
}
