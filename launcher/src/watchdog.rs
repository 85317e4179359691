//! The parent process of one rank: it relays the rank's output and status, and cleans up after it.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use rustix::process::{self as os, Pid, Signal, WaitOptions};

use crate::activity::Descendants;
use crate::control::{self, Ending, Order, Report, Role, Start, Stream};
use crate::error::{context, invalid};
use crate::rank::{ProgressTimer, THREADS, cores};
use crate::{net, process, rendezvous, signals};

/// The hidden option that makes `launch` a watchdog. Its value is a rank, or [`RANK_FROM_MPI`].
pub(crate) const FLAG: &str = "--watchdog";
pub(crate) const RANK_FROM_MPI: &str = "mpi";

/// Returns once the launcher disconnects. An earlier exit would make `mpirun` end the other ranks.
pub(crate) fn run(rank: &OsStr) -> io::Result<()> {
    let is_under_mpirun = rank == RANK_FROM_MPI;
    let rank = match rank.to_str() {
        Some(RANK_FROM_MPI) => env::var("OMPI_COMM_WORLD_RANK").ok(),
        other => other.map(String::from),
    };
    let rank = (rank.and_then(|rank| rank.parse().ok()))
        .ok_or_else(|| invalid("no rank was given: --backend mpi needs Open MPI's mpirun"))?;
    let (mut orders, Order::Start(start)) = rendezvous::connect(Role::Watchdog, rank)? else {
        return Err(invalid("the launcher's reply names no program"));
    };
    let starter = os::getppid();
    let launcher = orders.peer_addr()?;
    net::set_keepalive(&orders, launcher.ip(), start.timeout)?;
    // Whichever thread meets the connection's error first is the only one to see it.
    let is_cut_off = AtomicBool::new(false);
    let note =
        |cause: &io::Error| _ = is_cut_off.fetch_or(net::is_unreachable(cause), Ordering::SeqCst);
    let reports = Mutex::new(orders.try_clone()?);
    let report = |report: Report| {
        control::write(&mut *reports.lock().unwrap_or_else(PoisonError::into_inner), &report)
            .inspect_err(note)
    };
    os::set_child_subreaper(Some(os::getpid()))?;
    let timer = ProgressTimer::fallback(start.timeout);
    let mut child = match spawn(start, launcher) {
        Ok(child) => child,
        Err(cause) => {
            report(Report::Ended(Ending::NotStarted(cause.to_string())))?;
            return io::copy(&mut orders, &mut io::sink()).map(drop);
        }
    };
    // A scheduler signals every process of a job. The rank decides what follows, not its watchdog.
    signals::FORWARDED.into_iter().for_each(process::ignore);

    let rank =
        &Rank { pid: Pid::from_child(&child), reaped: false.into(), straggles: false.into() };
    thread::scope(|scope| {
        scope.spawn(|| note(&follow_orders(orders, rank)));
        let (running, ended) = mpsc::channel();
        let stall_check = scope.spawn(move || watch(rank, timer, &ended));
        let ending = thread::scope(|relays| {
            let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
            relays.spawn(|| stdout.map(|pipe| relay(pipe, Stream::Stdout, &report)));
            relays.spawn(|| stderr.map(|pipe| relay(pipe, Stream::Stderr, &report)));
            let ending = wait(rank.pid);
            rank.reaped.store(true, Ordering::SeqCst);
            drop(running);
            // This also closes every other copy of the pipes, which ends the relays.
            process::kill_descendants();
            ending
        });
        let ending = stall_check.join().ok().flatten().unwrap_or(ending);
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
    command.spawn().map_err(context(program.display()))
}

struct Rank {
    pid: Pid,
    reaped: AtomicBool,
    /// The launcher's latest [`Order::Straggles`].
    straggles: AtomicBool,
}

impl Rank {
    /// Signals its process group. A rank that has made a group of its own still gets it.
    fn send(&self, signal: Signal) {
        if !self.reaped.load(Ordering::SeqCst) && os::kill_process_group(self.pid, signal).is_err()
        {
            let _ = os::kill_process(self.pid, signal);
        }
    }
}

/// Follows the launcher's orders, and kills the rank once the connection ends. Returns why it did.
fn follow_orders(mut orders: TcpStream, rank: &Rank) -> io::Error {
    loop {
        match control::read(&mut orders) {
            Ok(Order::Signal(number)) => {
                Signal::from_named_raw(number).into_iter().for_each(|signal| rank.send(signal))
            }
            Ok(Order::Straggles(straggles)) => rank.straggles.store(straggles, Ordering::SeqCst),
            Ok(_) => {}
            Err(cause) => {
                rank.send(Signal::KILL);
                return cause;
            }
        }
    }
}

/// Kills a rank that stays stopped by a signal, or idle after others have finished, and says why.
/// Such a rank cannot report itself, and no peer may be waiting for it.
fn watch(rank: &Rank, mut timer: ProgressTimer, ended: &Receiver<()>) -> Option<Ending> {
    let mut processes = Descendants::default();
    while ended.recv_timeout(timer.interval()) == Err(RecvTimeoutError::Timeout) {
        let (has_worked, was_stopped) = (processes.have_worked(), processes.any_is_stopped());
        let is_suspect = was_stopped || rank.straggles.load(Ordering::SeqCst);
        if timer.has_expired(has_worked || !is_suspect) {
            rank.send(Signal::KILL);
            return Some(Ending::Stalled { was_stopped });
        }
    }
    None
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
            Err(cause) => return Ending::Lost(format!("its watchdog cannot wait for it: {cause}")),
        }
    }
}
