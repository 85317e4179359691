//! The `launch` command, mostly with shell scripts as its ranks.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::{fs, thread};

use rustix::process::Signal;

use crate::harness::{
    BACKENDS, Running, as_rank, assert_all_end, here, launch, launch_self, run, stat,
};

fn shell(backend: &str, ranks: usize, options: &[&str], script: &str) -> Command {
    let mut command = launch(backend, ranks, options);
    command.args(["sh", "-c", script]);
    command
}

fn bare(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_launch"));
    command.args(arguments.split_whitespace());
    command
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_get_their_environment_and_all_but_the_first_a_prefix() {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR \
                  $OARLOCK_THREADS $OARLOCK_TERMINAL; echo same >&2";
    for backend in BACKENDS {
        let job = run(&mut shell(backend, 2, &["--threads", "3"], script));
        assert_eq!(job.status, Some(0), "{job:#?}");
        let expected = ["0/2 0/2 127.0.0.1 3 0", "[rank 1] 1/2 1/2 127.0.0.1 3 0"];
        assert_eq!(sorted_lines(&job.stdout), expected);
        assert_eq!(sorted_lines(&job.stderr), ["[rank 1] same", "same"]);
    }
}

#[test]
fn the_spellings_of_torchrun_are_taken() {
    let cores = thread::available_parallelism().unwrap();
    for (options, expected) in [
        ("--standalone --nnodes=1:1 --max_restarts 1 --no_python", "1 127.0.0.1:".to_owned()),
        ("--nproc_per_node cpu --nnode 1 --node_rank 0", format!("{cores} 127.0.0.1:")),
        ("--nproc-per-node 2 --master_addr [::1] --master_port 7", "2 ::1:7".into()),
        ("--rdzv_backend c10d --rdzv_id 5 --rdzv_endpoint localhost", "1 localhost:29400".into()),
        ("--rdzv-endpoint=[::1]:7 --master-port 8", "1 ::1:7".into()),
        ("--rdzv-endpoint localhost:0", "1 localhost:".into()),
    ] {
        let job =
            run(bare(options).args(["sh", "-c", "echo $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"]));
        let is_taken =
            job.stdout.lines().any(|it| it.starts_with(&expected) && !it.ends_with(":0"));
        assert!(is_taken && job.status == Some(0), "{options}: {job:#?}");
    }
}

#[test]
fn arguments_arrive_unchanged() {
    for backend in BACKENDS {
        let mut command = launch(backend, 1, &[]);
        command.args(["printf", "%s|", "--nproc", "-h", "--", ":", "a 'b' \"$c\"", ""]);
        let output = command.arg(OsStr::from_bytes(b"\xff")).output().unwrap();
        assert_eq!(output.stdout, b"--nproc|-h|--|:|a 'b' \"$c\"||\xff|");
    }
}

#[test]
fn much_output_arrives_in_whole_lines_and_in_the_logs() {
    let directory = tempfile::tempdir().unwrap();
    let options = ["--log-dir", directory.path().to_str().unwrap()];
    let job = run(&mut shell("shm", 2, &options, "seq 20000"));
    let expected: String = (1..=20000).map(|number| format!("{number}\n")).collect();
    let (second, first): (Vec<_>, Vec<_>) =
        job.stdout.split_inclusive('\n').partition(|line| line.starts_with("[rank 1] "));
    assert!(first.concat() == expected && second.concat().replace("[rank 1] ", "") == expected);
    for log in ["rank-0.log", "rank-1.log"] {
        assert!(fs::read_to_string(directory.path().join(log)).unwrap() == expected);
    }
}

#[test]
fn a_progress_bar_is_not_held_back() {
    let command = shell("shm", 1, &[], r"printf '\r50%%'; exec sleep 60");
    let (mut job, mut bar) = (Running::start(command), [0; 4]);
    job.1.read_exact(&mut bar).unwrap();
    job.signal(Signal::TERM);
    assert_eq!((&bar, job.status()), (b"\r50%", Some(143)));
}

#[test]
fn the_first_failure_gives_the_status_and_ends_even_a_stubborn_rank() {
    let script = "trap '' TERM; if [ $RANK = 1 ]; then echo why >&2; exit 7; fi; sleep 600";
    for backend in BACKENDS {
        let job = run(&mut shell(backend, 3, &[], script));
        assert_eq!(job.status, Some(7));
        assert_eq!(job.stderr, "[rank 1] why\nlaunch: rank 1 exited with status 7\n");
    }
}

#[test]
fn an_error_that_every_rank_has_is_said_once() {
    for backend in BACKENDS {
        let job = run(&mut shell(backend, 3, &[], "echo 'error: no such model' >&2; exit 2"));
        assert_eq!((job.status, job.stderr.matches("no such model").count()), (Some(2), 1));
    }
}

#[test]
fn signals_are_forwarded_and_the_second_request_to_stop_kills() {
    let script = "trap 'echo got USR1' USR1; trap 'echo got TERM' TERM; echo ready; \
                  while :; do sleep 600 & wait; done";
    for backend in BACKENDS {
        let mut job = Running::start(shell(backend, 2, &[], script));
        job.expect(2, "ready");
        for (signal, name) in [(Signal::USR1, "USR1"), (Signal::TERM, "TERM")] {
            job.signal(signal);
            assert_eq!(job.expect(2, "got "), [name; 2]);
        }
        job.signal(Signal::INT);
        assert_eq!(job.status(), Some(137));
    }
}

#[test]
fn an_interrupted_job_is_not_restarted() {
    let mut job =
        Running::start(shell("shm", 1, &["--max-restarts", "3"], "echo up; exec sleep 5"));
    job.expect(1, "up");
    job.signal(Signal::INT);
    assert_eq!(job.status(), Some(130));
}

#[test]
fn a_failed_job_is_restarted_as_often_as_allowed() {
    let script = "echo try $OARLOCK_RESTARTS; [ $OARLOCK_RESTARTS = 2 ] || exit 5";
    let job = run(&mut shell("shm", 1, &["--max-restarts", "5"], script));
    assert_eq!((job.status, &*job.stdout), (Some(0), "try 0\ntry 1\ntry 2\n"));
    let job = run(&mut shell("shm", 1, &["--max-restarts", "1"], script));
    assert_eq!((job.status, &*job.stdout), (Some(5), "try 0\ntry 1\n"));
}

#[test]
fn a_job_ends_when_its_reader_leaves() {
    let mut child = launch("shm", 2, &[])
        .arg("yes")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn a_finished_rank_leaves_no_descendants() {
    let job = run(&mut shell("shm", 1, &[], "sleep 600 & echo $!; setsid sleep 600 & echo $!"));
    assert_eq!((job.status, job.stdout.lines().count()), (Some(0), 2));
    assert_all_end(job.stdout.lines());
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    as_rank(|world| {
        world.communicator().barrier(here())?;
        let mut daemon = Command::new("setsid").args(["sleep", "600"]).spawn().unwrap();
        let me = std::process::id().to_string();
        let watchdog = stat(&me).unwrap().1;
        let starter = stat(&watchdog).unwrap().1;
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let files = maps.split_whitespace().filter(|word| word.starts_with("/dev/shm/"));
        let files = files.collect::<Vec<_>>().join(" ");
        println!("left: {} {me} {watchdog} {starter} {files}", daemon.id());
        daemon.wait().unwrap();
        Ok(())
    });
    for backend in BACKENDS {
        let mut job = Running::start(launch_self(backend, 2, &[]));
        let left = job.expect(2, "left: ").join(" ");
        job.signal(Signal::KILL);
        let (files, pids): (Vec<_>, Vec<_>) =
            left.split_whitespace().partition(|word| word.starts_with('/'));
        assert_all_end(pids);
        assert!(files.iter().all(|file| !fs::exists(file).unwrap()), "{files:?}");
    }
}

#[test]
fn two_jobs_at_once_never_meet() {
    as_rank(|world| {
        (0..500).try_for_each(|_| world.communicator().barrier(here()))?;
        let variables = ["OARLOCK_CONTROL", "OARLOCK_SECRET", "MASTER_PORT"];
        println!("job: {}", variables.map(|name| std::env::var(name).unwrap()).join(" "));
        loop {
            thread::park();
        }
    });
    for backend in BACKENDS {
        let mut jobs =
            [2, 3].map(|ranks| (ranks, Running::start(launch_self(backend, ranks, &[]))));
        let [a, b] = jobs.each_mut().map(|(ranks, job)| job.expect(*ranks, "job: "));
        assert!(a.iter().all(|line| *line == a[0]) && b.iter().all(|line| *line == b[0]));
        assert!(a[0].split(' ').zip(b[0].split(' ')).take(2).all(|(a, b)| a != b));
    }
}

#[test]
fn on_one_host_the_port_and_the_memory_are_closed_to_others() {
    let script = "port=$(printf %04X ${OARLOCK_CONTROL##*:}); grep -o \"[0-9A-F]*:$port 0*:0000\" /proc/net/tcp; \
                  launch=$(cut -d' ' -f4 /proc/$PPID/stat); \
                  find /proc/$launch/fd -lname '/memfd:*' -exec stat -L -c %a {} +";
    let job = run(&mut shell("shm", 1, &[], script));
    let (listener, modes) = job.stdout.split_once('\n').unwrap();
    assert!(listener.starts_with("0100007F:") && modes == "600\n600\n", "{job:#?}");
}

#[test]
fn every_spelling_of_nproc_works_and_programs_are_found_beside_launch() {
    for option in ["--nproc 2", "--nproc-per-node 2", "--nproc_per_node=2"] {
        assert_eq!(run(&mut bare(&format!("{option} echo hi"))).stdout.lines().count(), 2);
    }
    let cores = thread::available_parallelism().unwrap().get();
    assert_eq!(
        run(&mut bare("--nproc auto echo hi")).stdout.lines().count(),
        oarlock_dist::gpus_for(1).unwrap_or(cores)
    );
    assert!(run(bare("--nproc 1 launch --version").env("PATH", "")).stdout.starts_with("launch "));
}

#[test]
fn bad_command_lines_get_one_message() {
    for (arguments, status, message) in [
        ("--nproc xpu true", 2, "`cpu`, `gpu`"),
        ("--nnodes 1:4 true", 2, "not elastic"),
        ("--standalone --nnodes 2 true", 2, "--standalone is for one host"),
        ("--rdzv_backend etcd true", 2, "possible values"),
        ("--rdzv-endpoint a:b true", 2, "HOST:PORT"),
        ("--monitor_interval=5 true", 2, "does not have torchrun's --monitor_interval"),
        ("-m name", 2, "does not have torchrun's -m"),
        ("--nproc 2", 2, "not provided"),
        ("--nproc 0 true", 2, "a number from 1"),
        ("--nproc 2 --threads 0 true", 2, "above 0"),
        ("--nproc 2 --timeout nan true", 2, "seconds above 0"),
        ("--nproc 2 --backend tcp true", 2, "possible values"),
        ("--nproc 2 --features mpi true", 2, "not provided"),
        ("--nproc 2 --frobnicate true", 2, "unexpected argument"),
        ("--nproc 2 --hosts a:2 true", 2, "--nproc gives the ranks"),
        ("--nproc 2 --hosts a,,b true", 2, "expected a host's name"),
        ("--nproc 2 --hosts a,a true", 2, "a host twice"),
        ("--nproc 2 --hosts a,b --backend shm true", 2, "need MPI"),
        ("--nproc 2 --hosts a,b --nnodes 2 true", 2, "cannot be used with"),
        ("--nproc 2 --hosts a,b --trace t true", 2, "one host only"),
        ("--nproc 2 --hostfile /no/such/file true", 1, "cannot read the hosts in /no/such/file"),
        ("--nproc 2 --mpirun-arg -v true", 2, "needs --hosts"),
        ("--nproc 2 --nnodes 2 true", 2, "needs --node-rank"),
        ("--nproc 2 --nnodes 2 --node-rank 2 --master-addr a true", 2, "less than --nnodes"),
        ("--nproc 2 no-such-program", 1, "no program `no-such-program`"),
        ("--nproc 2 --max-restarts 3 /no/such/program", 126, "cannot start /no/such/program"),
        ("--nproc 2 --log-dir /dev/null/logs true", 1, "cannot create /dev/null/logs"),
    ] {
        let job = run(&mut bare(arguments));
        assert_eq!(
            (job.status, job.stderr.matches(message).count()),
            (Some(status), 1),
            "{job:#?}"
        );
    }
    let job = run(bare("--nproc 2 --backend mpi /bin/true").env("PATH", "/no/such/directory"));
    assert!(job.status == Some(1) && job.stderr.contains("needs Open MPI"), "{job:#?}");
}

#[test]
fn an_example_is_built_once_and_then_started() {
    let project = tempfile::tempdir().unwrap();
    let manifest = "[package]\nname = \"oarlock\"\nedition = \"2024\"\n[features]\nloud = []\nmpi = []\n[workspace]";
    let source = r#"fn main() {
        let words: Vec<_> = std::env::args().skip(1).collect();
        println!("{words:?} {} {}", cfg!(feature = "loud"), cfg!(feature = "mpi"));
    }"#;
    fs::create_dir(project.path().join("examples")).unwrap();
    fs::write(project.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(project.path().join("examples/greet.rs"), source).unwrap();
    let in_project = |mut command: Command| {
        run(command.current_dir(&project).env("CARGO_TARGET_DIR", project.path().join("target")))
    };
    for backend in BACKENDS {
        let options = ["--example", "greet", "--features", "loud"];
        let mut command = launch(backend, 2, &options);
        command.args(["--", "--to", "all"]);
        let job = in_project(command);
        let line = format!(r#"["--to", "all"] true {}"#, *backend == "mpi");
        assert_eq!(job.stdout.matches(&line).count(), 2, "{job:#?}");
        assert_eq!(job.stderr.matches("Compiling").count(), 1, "{job:#?}");
    }
    let job = in_project(bare("--nproc 2 --example absent"));
    assert!(job.status == Some(1) && job.stderr.contains("could not build the example `absent`"));
}
