//! Starting the keepers, directly or through `mpirun`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::options::{Backend, Options};
use crate::port::Port;
use crate::rank::{Transport, cores};
use crate::{context, control, keeper};

/// The launcher's children. None of them ends by itself while the job runs.
pub(crate) struct Starter {
    pub transport: Transport,
    _memory: Option<File>,
    children: JoinSet<String>,
    /// What the children say for themselves. It is shown only if one of them ends early, since
    /// `mpirun` has much to say about ranks that the launcher has already reported.
    log: File,
}

impl Starter {
    /// Starts a keeper for each rank. `launch` is this program.
    pub(crate) fn start(options: &Options, launch: &Path, port: &Port) -> io::Result<Starter> {
        let memory = (options.backend != Backend::Mpi).then(memory_file).transpose()?;
        let transport = memory.as_ref().map_or(Transport::Mpi, |file| Transport::Shm(path(file)));
        let mut starter =
            Starter { transport, _memory: memory, children: JoinSet::new(), log: memory_file()? };
        if options.backend == Backend::Mpi {
            let mut command = mpirun(options.nproc);
            command.arg(launch).args([keeper::FLAG, keeper::RANK_FROM_MPI]);
            (starter.spawn("mpirun".into(), command, port))
                .map_err(context("--backend mpi needs Open MPI, but mpirun cannot be run"))?;
        } else {
            for rank in 0..options.nproc {
                let mut command = Command::new(launch);
                command.args([keeper::FLAG, &rank.to_string()]);
                (starter.spawn(format!("the keeper of rank {rank}"), command, port))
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

    /// Waits for the children, which end once the launcher has hung up on the keepers.
    pub(crate) async fn finish(mut self) {
        let all = async { while self.children.join_next().await.is_some() {} };
        if tokio::time::timeout(Duration::from_secs(3), all).await.is_err() {
            tracing::debug!("killing the children that remain");
            self.children.shutdown().await;
        }
    }

    fn spawn(&mut self, name: String, mut command: Command, port: &Port) -> io::Result<()> {
        command.env(control::ADDRESS, port.address.to_string()).env(control::SECRET, &port.secret);
        command.stdin(Stdio::null()).stdout(self.log.try_clone()?).stderr(self.log.try_clone()?);
        // In a group of its own it is spared the terminal's signals, and outlasts a launcher that
        // is killed with its group for long enough to clean up.
        let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
        tracing::debug!(pid = child.id(), "started {name}");
        self.children.spawn(async move {
            match child.wait().await {
                Ok(status) => format!("{name} ended early ({status})"),
                Err(cause) => format!("lost {name}: {cause}"),
            }
        });
        Ok(())
    }
}

fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    // Bound to one core, a rank's compute threads would take turns.
    command.args(["-n", &ranks.to_string(), "--oversubscribe", "--bind-to", "none"]);
    // By name, which keeps the secret off the command line.
    command.args(["-x", control::ADDRESS, "-x", control::SECRET]);
    // The keepers have ended the ranks by the time that mpirun would, so it need not wait.
    command.args(["--mca", "odls_base_sigkill_timeout", "0"]);
    command.args(["--mca", "orte_allowed_exit_without_sync", "1"]);
    if ranks > cores() {
        command.args(["--mca", "mpi_yield_when_idle", "1"]);
    }
    command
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
