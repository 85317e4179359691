//! Starting the watchdogs, directly or through `mpirun`.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::error::context;
use crate::options::Options;
use crate::port::Port;
use crate::rank::{Transport, cores};
use crate::{control, process, rendezvous, watchdog};

/// The launcher's children. None of them ends by itself while the job runs.
pub(crate) struct Starter {
    pub transport: Transport,
    _memory: Option<File>,
    children: JoinSet<String>,
    mpirun: Option<u32>,
    /// The children's own output. It is shown only if one of them ends early, since
    /// `mpirun` prints long notes about ranks that the launcher has already reported.
    log: File,
}

impl Starter {
    /// Starts a watchdog for each of this launcher's ranks. With `--nnodes`, it has an `address`.
    pub(crate) fn start(
        options: &Options,
        port: &Port,
        address: Option<IpAddr>,
    ) -> io::Result<Starter> {
        let launch = env::current_exe()?;
        let (transport, memory) = match address {
            Some(address) => (Transport::Tcp(address), None),
            None if options.uses_mpirun() => (Transport::Mpi, None),
            None => memory_file().map(|file| (Transport::Shm(path(&file)), Some(file)))?,
        };
        let mut starter = Starter {
            transport,
            _memory: memory,
            children: JoinSet::new(),
            mpirun: None,
            log: memory_file()?,
        };
        if options.uses_mpirun() {
            let mut command = mpirun(options)?;
            command.arg(launch).args([watchdog::FLAG, watchdog::RANK_FROM_MPI]);
            let asked = if options.hosts.is_empty() { "--backend mpi" } else { "a list of hosts" };
            starter.mpirun = (starter.spawn("mpirun".into(), command, port))
                .map_err(context(format!("{asked} needs Open MPI, but mpirun cannot be run")))?;
        } else {
            for rank in options.own_ranks() {
                let mut command = Command::new(&launch);
                command.args([watchdog::FLAG, &rank.to_string()]);
                (starter.spawn(format!("the watchdog of rank {rank}"), command, port))
                    .map_err(context(format!("cannot start rank {rank}")))?;
            }
        }
        Ok(starter)
    }

    /// Waits for a child to end, and describes that.
    pub(crate) async fn failure(&mut self) -> Option<String> {
        let ending = self.children.join_next().await?.ok()?;
        let log = fs::read(path(&self.log)).unwrap_or_default();
        Some(format!("{ending}\n{}", String::from_utf8_lossy(&log)).trim_end().into())
    }

    /// Waits for the children, which end once the launcher has disconnected from the watchdogs.
    pub(crate) async fn finish(mut self) {
        let all = async { while self.children.join_next().await.is_some() {} };
        if tokio::time::timeout(Duration::from_secs(3), all).await.is_err() {
            tracing::debug!("killing the children that remain");
            // An ssh to a host that is cut off would outlast it by hours.
            self.mpirun.into_iter().for_each(process::kill_children);
            self.children.shutdown().await;
        }
    }

    fn spawn(
        &mut self,
        name: String,
        mut command: Command,
        port: &Port,
    ) -> io::Result<Option<u32>> {
        command
            .env(control::ADDRESS, &port.addresses)
            .env(rendezvous::SECRET, port.secret.reveal());
        command.stdin(Stdio::null()).stdout(self.log.try_clone()?).stderr(self.log.try_clone()?);
        // In its own process group it gets no signals from the terminal, and can still clean up
        // when the launcher's group is killed.
        let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
        let pid = child.id();
        tracing::debug!(pid, "started {name}");
        self.children.spawn(async move {
            match child.wait().await {
                Ok(status) => format!("{name} ended early ({status})"),
                Err(cause) => format!("lost {name}: {cause}"),
            }
        });
        Ok(pid)
    }
}

/// The variables that ranks on other hosts are given, by how their names start. Those hosts have
/// their own GPUs and credentials, so `CUDA_VISIBLE_DEVICES` and `HF_TOKEN` are not among them.
const FORWARDED: [&str; 7] =
    ["OARLOCK_", "NCCL_", "RUST_", "HF_HOME", "HF_HUB_", "HF_ENDPOINT", "LD_LIBRARY_PATH"];

fn mpirun(options: &Options) -> io::Result<Command> {
    let mut command = Command::new("mpirun");
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    // As variables, these give way to the user's own.
    let defaults = [
        // The watchdogs have ended the ranks by the time that mpirun would, so it need not wait.
        ("odls_base_sigkill_timeout", true, "0"),
        ("orte_allowed_exit_without_sync", true, "1"),
        ("mpi_yield_when_idle", options.nproc > cores(), "1"),
    ];
    for (name, applies, value) in defaults {
        let name = format!("OMPI_MCA_{name}");
        if applies && env::var_os(&name).is_none() {
            command.env(name, value);
        }
    }
    // Bound to one core, a rank's compute threads would take turns.
    command.args(["-n", &options.size().to_string(), "--oversubscribe", "--bind-to", "none"]);
    // By name, which keeps the secret off the command line.
    command.args(["-x", control::ADDRESS, "-x", rendezvous::SECRET]);
    if !options.hosts.is_empty() {
        // A host for each rank, or else mpirun would put its own host first.
        let hosts = (0..options.size()).map(|rank| &*options.hosts[rank / options.nproc]);
        command.args(["--host", &Vec::from_iter(hosts).join(","), "--map-by", "seq"]);
        // Otherwise a host that lacks this folder would run the ranks in another.
        command.arg("--wdir").arg(env::current_dir()?);
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if FORWARDED.iter().any(|start| name.starts_with(start)) {
                command.args(["-x", &name]);
            }
        }
    }
    command.args(&options.mpirun_args);
    Ok(command)
}

/// A file with no name, which the kernel frees when the last process lets go of it.
fn memory_file() -> io::Result<File> {
    let file = memfd_create("oarlock", MemfdFlags::CLOEXEC).map_err(context("no shared memory"))?;
    fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    Ok(file.into())
}

/// A path that opens the file, for this user alone and only while the launcher holds it.
fn path(file: &File) -> PathBuf {
    // In a PID namespace, /proc may know this process by another number than it does itself.
    let me =
        fs::canonicalize("/proc/self").unwrap_or(format!("/proc/{}", std::process::id()).into());
    me.join(format!("fd/{}", file.as_raw_fd()))
}
