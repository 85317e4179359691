//! Jobs with `--nnodes`: a launcher for each node. CPU ranks join through MPI, and GPU ranks need none.

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{self, Command};

use oarlock_dist::Device;
use rustix::process::Signal;

use crate::collectives;
use crate::failures::{assert_names_the_circle, assert_says_once, wait_in_a_circle};
use crate::gpus::gpus;
use crate::harness::{Finished, Running, as_rank_on, assert_all_finish, launcher, run, run_self};
use crate::network::{ADDRESSES, Network};
use crate::stop::step_until_stopped;

const SECRET: (&str, &str) = ("OARLOCK_SECRET", "known to these tests alone");

/// The command of each of `N` nodes on this host, if it has a GPU.
fn nodes<const N: usize>(options: &str) -> Option<[Command; N]> {
    let share = u8::from(gpus()? < 4).to_string();
    Some(on_loopback(options).map(|mut node| {
        node.env("OARLOCK_SHARE_GPU", &share);
        node
    }))
}

fn on_loopback<const N: usize>(options: &str) -> [Command; N] {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    std::array::from_fn(|node| {
        let place =
            format!("--nnodes {N} --node-rank {node} --master-addr 127.0.0.1 --master-port {port}");
        let mut command = Command::new(launcher());
        command.args(place.split(' ')).args(options.split(' '));
        command.envs([SECRET]);
        command
    })
}

fn start<const N: usize>(nodes: [Command; N], mut add: impl FnMut(&mut Command)) -> [Running; N] {
    nodes.map(|mut node| {
        add(&mut node);
        Running::start(node)
    })
}

fn run_all<const N: usize>(nodes: [Command; N], add: impl FnMut(&mut Command)) -> [Finished; N] {
    start(nodes, add).map(Running::finish)
}

fn without_gpus(node: &mut Command) -> &mut Command {
    node.env_remove("OARLOCK_EMULATED_GPUS").env("CUDA_VISIBLE_DEVICES", "")
}

#[cfg(feature = "mpi")]
#[test]
fn cpu_ranks_join_across_nodes_with_no_remote_shell() {
    as_rank_on(Device::Cpu, |world| {
        assert_eq!((world.size(), world.backend()), (4, "mpi"));
        collectives::every_collective(&world)
    });
    let options = "--nproc 2 --timeout 60";
    let run_on = |nodes: [Command; 2]| {
        let jobs = run_all(nodes, |node| {
            without_gpus(node).env("OMPI_MCA_plm_rsh_agent", "false");
            run_self(node.env("OMPI_MCA_mpi_yield_when_idle", "1").envs([SECRET]));
        });
        jobs.iter().for_each(|job| assert_all_finish(job, 2));
    };
    run_on(on_loopback(options));
    let Some(network) = Network::new() else { return };
    let options = format!("--nnodes 2 --master-addr {} {options}", ADDRESSES[0]);
    run_on([0, 1].map(|node| network.launch_on(node, &format!("{options} --node-rank {node}"))));
    network.assert_nothing_is_left();
}

#[cfg(feature = "mpi")]
#[test]
fn cpu_nodes_keep_their_own_folders_and_fail_and_restart_together() {
    let script = "echo $RANK $OARLOCK_RESTARTS $NODE $(ls); [ $RANK$OARLOCK_RESTARTS != 20 ]";
    let folders = [0, 1, 2].map(|_| tempfile::tempdir().unwrap());
    let mut nodes = on_loopback::<3>("--backend mpi --nproc 1 --max-restarts 1 --timeout 60 sh -c");
    for (index, (node, folder)) in nodes.iter_mut().zip(&folders).enumerate() {
        std::fs::write(folder.path().join(format!("file-{index}")), "").unwrap();
        node.current_dir(folder).env("NODE", format!("node-{index}")).arg(script);
    }
    for (node, job) in run_all(nodes, |_| ()).iter().enumerate() {
        assert_says_once(job, 0, "rank 2 exited with status 1");
        assert!(job.stdout.contains(&format!("{node} 1 node-{node} file-{node}\n")), "{job:#?}");
    }
    for lost in [0, 1] {
        let nodes = on_loopback::<2>("--backend mpi --nproc 1 --timeout 60 sh -c");
        let mut jobs = Vec::from(start(nodes, |node| _ = node.arg("echo up; exec sleep 600")));
        jobs.iter_mut().for_each(|job| _ = job.expect(1, "up"));
        drop(jobs.remove(lost));
        assert_says_once(&jobs.remove(0).finish(), 1, &format!("node {lost} has vanished"));
    }
}

#[test]
fn every_collective_works_across_nodes() {
    as_rank_on(Device::Cuda, |world| {
        assert_eq!((world.size(), world.backend()), (4, "nccl"));
        collectives::every_collective(&world)
    });
    let Some(nodes) = nodes::<2>("--nproc 2 --timeout 60") else { return };
    run_all(nodes, |node| _ = run_self(node)).iter().for_each(|job| assert_all_finish(job, 2));
}

#[test]
fn ranks_that_disagree_or_leave_end_every_node() {
    as_rank_on(Device::Cuda, |world| match (&*env::var("HOW").unwrap(), world.rank()) {
        ("circle", _) => wait_in_a_circle(&world),
        ("leave", 1) => process::exit(0),
        ("fail", 1) => process::exit(7),
        _ => world.barrier(),
    });
    for how in ["circle", "leave", "fail"] {
        let Some(nodes) = nodes::<3>("--nproc 1 --timeout 60") else { return };
        let jobs = run_all(nodes, |node| _ = run_self(node).env("HOW", how));
        let all: String = jobs.iter().map(|job| &*job.stderr).collect();
        match how {
            "circle" => assert_names_the_circle(&all),
            "leave" => assert!(all.contains("rank 1 has exited, but rank"), "{all}"),
            _ => {
                jobs.iter().for_each(|job| assert_says_once(job, 7, "rank 1 exited with status 7"))
            }
        }
        assert_eq!(all.contains("error:"), how != "fail", "{all}");
    }
}

#[test]
fn nodes_start_again_together() {
    let script =
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK $OARLOCK_RESTARTS; [ $RANK$OARLOCK_RESTARTS != 50 ]";
    let Some(nodes) = nodes::<3>("--nproc 2 --max-restarts 2 --timeout 60 sh -c") else { return };
    for (node, job) in run_all(nodes, |node| _ = node.arg(script)).iter().enumerate() {
        assert_says_once(job, 0, "restart ");
        assert!(job.stdout.contains(&format!("[rank {0}] {0}/6 1 1\n", 2 * node + 1)), "{job:#?}");
    }
}

#[test]
fn a_signal_to_one_node_or_to_each_is_one_request_to_stop() {
    as_rank_on(Device::Cuda, step_until_stopped);
    for first in [1, 0] {
        let Some(nodes) = nodes::<2>("--nproc 1 --timeout 60") else { return };
        let mut jobs = start(nodes, |node| _ = run_self(node));
        jobs.iter_mut().for_each(|job| _ = job.expect(1, "watching in "));
        jobs[first..].iter().for_each(|job| job.signal(Signal::TERM));
        let [a, b] = jobs.map(|mut job| (job.expect(1, "stopped after "), job.status()));
        assert!(a == b && a.1 == Some(0), "{a:?} {b:?}");
    }
}

#[test]
fn a_lost_node_ends_the_others_with_no_restart() {
    let script = "echo up; exec sleep 600";
    for lost in [0, 2] {
        let Some(nodes) = nodes::<3>("--nproc 1 --max-restarts 9 --timeout 60 sh -c") else {
            return;
        };
        let mut jobs = Vec::from(start(nodes, |node| _ = node.arg(script)));
        jobs.iter_mut().for_each(|job| _ = job.expect(1, "up"));
        drop(jobs.remove(lost));
        for job in jobs.into_iter().map(Running::finish) {
            assert_says_once(&job, 1, &format!("node {lost} has vanished"));
            assert!(!job.stderr.contains("restart"), "{job:#?}");
        }
    }
}

#[test]
fn a_cut_link_ends_both_nodes() {
    let Some(network) = gpus().and_then(|_| Network::new()) else { return };
    let options = format!("--nnodes 2 --master-addr {} --nproc 1 --timeout 3", ADDRESSES[0]);
    let nodes =
        [0, 1].map(|node| network.launch_on(node, &format!("{options} --node-rank {node}")));
    let mut jobs =
        start(nodes, |node| _ = node.envs([SECRET]).args(["sh", "-c", "echo up; sleep 600"]));
    jobs.iter_mut().for_each(|job| _ = job.expect(1, "up"));
    network.cut();
    for (job, other) in jobs.into_iter().zip([1, 0]) {
        assert_says_once(&job.finish(), 1, &format!("lost rank {other}: node {other} is cut off"));
    }
    network.assert_nothing_is_left();
}

#[test]
fn nodes_that_do_not_fit_are_told_why() {
    as_rank_on(Device::Cpu, |_| Ok(()));
    let Some(pair) = nodes::<2>("--nproc 1 --timeout 60") else { return };
    let jobs = run_all(pair, |node| _ = run_self(node));
    assert!(jobs.iter().any(|job| job.stderr.contains("CPU ranks on several hosts need MPI")));

    let mut pair = nodes::<2>("--nproc 1 --timeout 60").unwrap();
    pair[1].args(["--max-restarts", "1"]);
    for job in run_all(pair, |node| _ = node.arg("true")) {
        assert_says_once(&job, 1, "node 1 has --nnodes 2 --nproc 1 --max-restarts 1, but node 0");
    }

    let mut pair = nodes::<2>("--nproc 1 --timeout 60").unwrap();
    without_gpus(&mut pair[1]);
    for job in run_all(pair, |node| _ = node.arg("true")) {
        assert_says_once(
            &job,
            1,
            "node 1 uses MPI, as a node with no GPU does, but node 0 does not",
        );
    }

    let mut pair = nodes::<2>("--nproc 1 --timeout 2 true").unwrap();
    assert_says_once(&run(pair[1].env(SECRET.0, "")), 1, "needs the same random OARLOCK_SECRET");
    pair[1].env(SECRET.0, "another");
    let [first, second] = run_all(pair, |_| ());
    assert_says_once(&first, 1, "node 1 has not come");
    assert_says_once(&second, 1, "its OARLOCK_SECRET is not the same");
}
