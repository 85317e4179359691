//! Watching the ranks: passing signals on, ending all when one fails, and starting again.

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use crate::control::{self, Ending, Order, Role};
use crate::options::{Backend, Options};
use crate::output::{self, Output};
use crate::port::{Event, Port};
use crate::rank::{self, Transport};
use crate::starter::Starter;
use crate::{context, signals};

/// After a rank exits with an error, the time that the others get to do the same. Rank 0 may be
/// the only one that explains it.
const GRACE: Duration = Duration::from_millis(500);

/// From the first failure to SIGKILL.
const LAST_CHANCE: Duration = Duration::from_millis(1000);

const KILLED: Ending = Ending::Signal(libc::SIGKILL as u8);

/// Runs the job, and returns the launcher's exit status.
pub(crate) async fn run(options: &Options, program: &[OsString]) -> io::Result<u8> {
    let launch = std::env::current_exe()?;
    let logs = output::open_logs(options.log_dir.as_deref(), options.nproc)?;
    let mut signals = signals::catch()?;
    let mut restarts = 0;
    loop {
        let mut job = Job::new(options, program, restarts)?;
        let Some(ending) = job.run(&launch, Output::start(logs.clone()), &mut signals).await?
        else {
            return Ok(0);
        };
        let hopeless = matches!(ending, Ending::NotStarted(_));
        if restarts == options.max_restarts || job.stop_asked || hopeless || !signals.is_empty() {
            return Ok(ending.status());
        }
        restarts += 1;
        output::say(format_args!("restart {restarts} of {}", options.max_restarts));
    }
}

/// One start of all the ranks.
struct Job<'a> {
    options: &'a Options,
    program: &'a [OsString],
    restarts: usize,
    master_port: u16,
    ranks: Vec<Rank>,
    first_failure: Option<(usize, Ending)>,
    stop_asked: bool,
    /// Whether any rank has watched for a request to stop.
    is_watched: bool,
    /// The signals sent so far, for keepers that have yet to connect.
    sent: Vec<Signal>,
    /// What is due, latest first.
    schedule: Vec<(Instant, Step)>,
}

#[derive(Default)]
struct Rank {
    keeper: Option<OwnedWriteHalf>,
    member: Option<OwnedWriteHalf>,
    watchers: Vec<OwnedWriteHalf>,
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
enum Step {
    Send(Signal),
    StopWaiting,
}

impl<'a> Job<'a> {
    fn new(options: &'a Options, program: &'a [OsString], restarts: usize) -> io::Result<Job<'a>> {
        // Left free for programs that hold their own rendezvous there, as PyTorch does.
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(context("no free port"))?;
        Ok(Job {
            options,
            program,
            restarts,
            master_port: free.local_addr()?.port(),
            ranks: (0..options.nproc).map(|_| Rank::default()).collect(),
            first_failure: None,
            stop_asked: false,
            is_watched: false,
            sent: Vec::new(),
            schedule: Vec::new(),
        })
    }

    /// Returns how the first rank to fail did so, once every process has ended and all is printed.
    async fn run(
        &mut self,
        launch: &Path,
        mut output: Output,
        signals: &mut UnboundedReceiver<Signal>,
    ) -> io::Result<Option<Ending>> {
        let mut port = Port::open(self.options.nproc, output.reports()).await?;
        let mut starter = Starter::start(self.options, launch, &port)?;
        let mut broken = None;
        while broken.is_none() && self.ranks.iter().any(|rank| rank.ending.is_none()) {
            let due = self.schedule.last().map(|(time, _)| *time);
            tokio::select! {
                Some(event) = port.events.recv() => match event {
                    Event::Connected(Role::Keeper, rank, line) => self.start(rank, line).await,
                    Event::Connected(Role::Rank, rank, line) => {
                        self.welcome(rank, line, &starter.transport).await;
                    }
                    Event::Connected(Role::Watcher, rank, mut line) => {
                        let missed = self.stop_asked.then_some(Order::Stop);
                        tell(&mut line, [Order::Noted].into_iter().chain(missed)).await;
                        self.ranks[rank].watchers.push(line);
                        self.is_watched = true;
                    }
                    Event::Unwatched(rank) => self.ranks[rank].watchers.clear(),
                    Event::Ended(rank, ending) => self.end(rank, ending).await,
                },
                Some(signal) = signals.recv() => self.forward(signal).await,
                // As in any pipeline, the job has no reason to go on once its reader has left.
                () = output.closed(), if !self.stop_asked => self.forward(Signal::TERM).await,
                failure = starter.failure() => broken = Some(failure.unwrap_or_default()),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    match self.schedule.pop() {
                        Some((_, Step::Send(signal))) => self.send(signal).await,
                        _ => return Ok(Some(KILLED)),
                    }
                }
            }
        }
        self.ranks.clear();
        drop(port);
        let (culprit, failure) = self.first_failure.take().unzip();
        let printed = async {
            tokio::select! {
                () = output.finish(culprit) => {}
                Some(_) = signals.recv() => self.stop_asked = true,
            }
        };
        tokio::join!(printed, starter.finish());
        match (failure, broken) {
            (None, Some(message)) => {
                output::say(message);
                Ok(Some(Ending::Lost))
            }
            (failure, _) => Ok(failure),
        }
    }

    async fn start(&mut self, rank: usize, mut keeper: OwnedWriteHalf) {
        let command = self.program.iter().map(|word| word.as_bytes().to_vec()).collect();
        let start = Order::Start { command, environment: self.environment(rank) };
        let missed = self.sent.iter().map(|signal| Order::Signal(signal.as_raw()));
        tell(&mut keeper, [start].into_iter().chain(missed)).await;
        self.ranks[rank].keeper = Some(keeper);
    }

    fn environment(&self, rank: usize) -> Vec<(String, String)> {
        let variables = [
            ("RANK", rank.to_string()),
            ("LOCAL_RANK", rank.to_string()),
            ("WORLD_SIZE", self.options.nproc.to_string()),
            ("LOCAL_WORLD_SIZE", self.options.nproc.to_string()),
            ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
            ("MASTER_PORT", self.master_port.to_string()),
            ("OARLOCK_RESTARTS", self.restarts.to_string()),
            (rank::THREADS, self.options.threads().to_string()),
            (rank::TIMEOUT, self.options.timeout().as_secs_f64().to_string()),
            (rank::TERMINAL, u8::from(rank == 0 && rank::has_terminal()).to_string()),
            (rank::NEEDS_GPU, u8::from(self.options.backend == Backend::Nccl).to_string()),
        ];
        // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        let as_a_host = [
            ("NCCL_HOSTID", format!("oarlock-rank-{rank}")),
            ("NCCL_NET", "Socket".into()),
            ("NCCL_SOCKET_IFNAME", "lo".into()),
        ];
        let as_a_host = as_a_host.into_iter().filter(|_| rank::shares_gpus());
        let trace = self.options.trace.as_deref().map(crate::trace::variable);
        let variables = variables.into_iter().chain(as_a_host);
        variables.map(|(name, value)| (name.into(), value)).chain(trace).collect()
    }

    async fn welcome(&mut self, rank: usize, mut member: OwnedWriteHalf, transport: &Transport) {
        if self.ranks[rank].member.is_some() {
            let reason = format!("rank {rank} has joined this job before: call init only once");
            return tell(&mut member, [Order::Refused(reason)]).await;
        }
        let size = self.ranks.len();
        let exited = (0..size).filter(|&peer| self.ranks[peer].ending == Some(Ending::Status(0)));
        let welcome = Order::Welcome { size, transport: transport.clone() };
        tell(&mut member, [welcome].into_iter().chain(exited.map(Order::Exited))).await;
        self.ranks[rank].member = Some(member);
    }

    /// Peers hear only of a success. After a failure they are ended where they wait, so that they
    /// print no errors of their own to bury its cause.
    async fn end(&mut self, rank: usize, ending: Ending) {
        tracing::debug!(rank, ?ending, "ended");
        self.ranks[rank].ending = Some(ending.clone());
        if ending.is_success() {
            for member in self.ranks.iter_mut().filter_map(|peer| peer.member.as_mut()) {
                tell(member, [Order::Exited(rank)]).await;
            }
        } else if self.first_failure.is_none() {
            self.plan(LAST_CHANCE, Step::Send(Signal::KILL));
            if !self.stop_asked {
                let grace = if let Ending::Status(_) = ending { GRACE } else { Duration::ZERO };
                self.plan(grace, Step::Send(Signal::TERM));
            }
            // It takes a second request to kill a rank that watches for the first.
            let killed_by = |signal: &Signal| ending == Ending::Signal(signal.as_raw() as u8);
            self.stop_asked |= self.is_watched && signals::STOPS.iter().any(killed_by);
            self.first_failure = Some((rank, ending));
        }
    }

    /// The second request to stop kills the ranks.
    async fn forward(&mut self, signal: Signal) {
        let stops = signals::asks_to_stop(signal) || self.is_watched && signal == Signal::USR1;
        if stops && std::mem::replace(&mut self.stop_asked, true) {
            self.plan(LAST_CHANCE, Step::StopWaiting);
            self.send(Signal::KILL).await;
        } else {
            self.send(signal).await;
        }
    }

    async fn send(&mut self, signal: Signal) {
        tracing::debug!(?signal, "signalling the ranks");
        if !self.sent.contains(&signal) {
            self.sent.push(signal);
        }
        for Rank { keeper, watchers, .. } in &mut self.ranks {
            let Some(keeper) = keeper else { continue };
            if watchers.is_empty() || !signals::STOPS.contains(&signal) {
                tell(keeper, [Order::Signal(signal.as_raw())]).await;
            } else if self.first_failure.is_some() {
                // It could not finish its step without the rank that failed.
                tell(keeper, [Order::Signal(libc::SIGKILL)]).await;
            } else {
                for watcher in watchers {
                    tell(watcher, [Order::Stop]).await;
                }
            }
        }
    }

    fn plan(&mut self, delay: Duration, step: Step) {
        self.schedule.push((Instant::now() + delay, step));
        self.schedule.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    }
}

async fn tell(line: &mut OwnedWriteHalf, orders: impl IntoIterator<Item = Order>) {
    for order in orders {
        // The process has ended if this fails, which its keeper's connection reports.
        if let Err(cause) = control::write_async(line, &order).await {
            tracing::debug!(%cause, "an order was not delivered");
        }
    }
}
