//! The process that holds one rank on the launcher's behalf.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use rustix::process::{self as os, Pid, Signal, WaitOptions};

use crate::control::{self, Ending, Order, Report, Role, Start, Stream};
use crate::rank::{THREADS, cores};
use crate::{net, process, signals};

/// The hidden option that makes `launch` a keeper. Its value is a rank, or [`RANK_FROM_MPI`].
pub(crate) const FLAG: &str = "--keep-rank";
pub(crate) const RANK_FROM_MPI: &str = "mpi";

/// Returns once the launcher hangs up. Staying until then keeps `mpirun` from stepping in.
pub(crate) fn run(rank: &OsStr) -> io::Result<()> {
    let is_under_mpirun = rank == RANK_FROM_MPI;
    let rank = match rank.to_str() {
        Some(RANK_FROM_MPI) => env::var("OMPI_COMM_WORLD_RANK").ok(),
        other => other.map(String::from),
    };
    let rank = (rank.and_then(|rank| rank.parse().ok())).ok_or_else(|| {
        control::invalid("no rank was given: --backend mpi needs Open MPI's mpirun")
    })?;
    let (mut orders, Order::Start(start)) = control::connect(Role::Keeper, rank)? else {
        return Err(control::invalid("the launcher's reply names no program"));
    };
    let starter = os::getppid();
    let launcher = orders.peer_addr()?;
    net::expect_answers(&orders, launcher.ip(), start.timeout)?;
    // Whichever thread meets the connection's error first is the only one to see it.
    let is_cut_off = AtomicBool::new(false);
    let note = |cause: &io::Error| _ = is_cut_off.fetch_or(net::is_cut(cause), Ordering::SeqCst);
    let reports = Mutex::new(orders.try_clone()?);
    let report = |report: Report| {
        control::write(&mut *reports.lock().unwrap_or_else(PoisonError::into_inner), &report)
            .inspect_err(note)
    };
    os::set_child_subreaper(Some(os::getpid()))?;
    let mut child = match spawn(start, launcher) {
        Ok(child) => child,
        Err(cause) => {
            report(Report::Ended(Ending::NotStarted(cause.to_string())))?;
            return io::copy(&mut orders, &mut io::sink()).map(drop);
        }
    };
    // A scheduler signals every process of a job. The rank decides what follows, not its keeper.
    signals::FORWARDED.into_iter().for_each(process::ignore);

    let (pid, reaped) = (Pid::from_child(&child), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| note(&obey(orders, pid, &reaped)));
        let ending = thread::scope(|relays| {
            let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
            relays.spawn(|| stdout.map(|pipe| relay(pipe, Stream::Stdout, &report)));
            relays.spawn(|| stderr.map(|pipe| relay(pipe, Stream::Stderr, &report)));
            let ending = wait(pid);
            reaped.store(true, Ordering::SeqCst);
            // This also closes every other copy of the pipes, which ends the relays.
            process::kill_descendants();
            ending
        });
        // With the launcher gone there is nobody to tell.
        let _ = report(Report::Ended(ending));
    });
    // MPI's daemon on this host would wait for `mpirun` for many minutes more.
    if is_under_mpirun && is_cut_off.into_inner() && os::getppid() == starter {
        starter.into_iter().for_each(|daemon| _ = os::kill_process(daemon, Signal::TERM));
    }
    Ok(())
}

fn spawn(start: Start, launcher: SocketAddr) -> io::Result<Child> {
    let mut words = start.command.iter().map(|word| OsStr::from_bytes(word));
    let program = words.next().unwrap_or_default();
    let mut command = Command::new(program);
    command.env(THREADS, (cores() / start.ranks_on_host.max(1)).max(1).to_string());
    command.env(control::ADDRESS, launcher.to_string());
    command.args(words).envs(start.environment).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    process::die_with_parent(&mut command);
    command.spawn().map_err(crate::context(program.display()))
}

/// Passes the launcher's signals to the rank's process group, and kills it if the launcher goes.
/// Returns how that showed.
fn obey(mut orders: TcpStream, rank: Pid, reaped: &AtomicBool) -> io::Error {
    let send = |signal| {
        // A rank that has made a group of its own still gets it.
        if !reaped.load(Ordering::SeqCst) && os::kill_process_group(rank, signal).is_err() {
            let _ = os::kill_process(rank, signal);
        }
    };
    loop {
        match control::read(&mut orders) {
            Ok(Order::Signal(number)) => Signal::from_named_raw(number).into_iter().for_each(send),
            Ok(_) => {}
            Err(cause) => {
                send(Signal::KILL);
                return cause;
            }
        }
    }
}

fn relay(
    mut pipe: impl Read,
    stream: Stream,
    report: &impl Fn(Report) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match pipe.read(&mut buffer)? {
            0 => return Ok(()),
            bytes => report(Report::Output(stream, buffer[..bytes].to_vec()))?,
        }
    }
}

/// Reaps orphans until the rank itself ends.
fn wait(rank: Pid) -> Ending {
    loop {
        match os::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == rank => {
                return match status.terminating_signal() {
                    Some(signal) => Ending::Signal(signal as u8),
                    None => Ending::Status(status.exit_status().unwrap_or(1) as u8),
                };
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(cause) => return Ending::Lost(format!("its keeper cannot wait for it: {cause}")),
        }
    }
}
