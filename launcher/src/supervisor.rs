//! Watching the ranks: passing signals on, ending all when one fails, and starting again.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rustix::process::Signal;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use crate::control::{self, Ending, Order, Role, Start};
use crate::nodes::{NodeEvent, Nodes};
use crate::options::Options;
use crate::output::{self, Output};
use crate::port::{Event, Port};
use crate::rank::{STARTING_TIME, Transport};
use crate::rendezvous::Secret;
use crate::starter::Starter;
use crate::{environment, signals};

/// After a rank exits with an error, the time that the others get to do the same. Rank 0 may be
/// the only one that explains it.
const GRACE: Duration = Duration::from_millis(500);

/// From the first failure to SIGKILL.
const KILL_DELAY: Duration = Duration::from_millis(1000);

/// A lower bound on the time-out, for another host to answer and for a rank to join.
const MIN_WAIT: Duration = Duration::from_secs(2);

/// Runs the job, and returns the launcher's exit status.
pub(crate) async fn run(options: &Options, program: &[OsString]) -> io::Result<u8> {
    let logs = output::open_logs(options)?;
    let mut nodes = Nodes::meet(options).await?;
    let mut signals = signals::catch()?;
    let mut restarts = 0;
    loop {
        let mut job = Job::new(options, program, restarts, &mut nodes)?;
        let Some(ending) = job.run(Output::start(logs.clone()), &mut signals).await? else {
            return Ok(0);
        };
        let hopeless = matches!(ending, Ending::NotStarted(_));
        if !job.may_restart() || hopeless || !signals.is_empty() {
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
    nodes: &'a mut Nodes,
    /// Every rank of the job, on any node.
    ranks: Vec<Rank>,
    first_failure: Option<(usize, Ending)>,
    stop_asked: bool,
    /// Whether this launcher got a signal itself. One that reaches every node counts only once.
    was_signalled: bool,
    /// Whether any rank has listened for a request to stop.
    has_stop_listener: bool,
    /// The signals sent so far, for watchdogs that have yet to connect.
    sent: Vec<Signal>,
    /// What is due, latest first.
    schedule: Vec<(Instant, Step)>,
}

#[derive(Default)]
struct Rank {
    watchdog: Option<OwnedWriteHalf>,
    member: Option<OwnedWriteHalf>,
    /// Whether it has called `init`, on any node.
    has_joined: bool,
    /// Whether the process that joined has ended.
    has_left: bool,
    /// The last [`Order::Straggles`] sent to its watchdog.
    straggles: bool,
    stop_listeners: Vec<OwnedWriteHalf>,
    address: Option<SocketAddr>,
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
enum Step {
    Send(Signal),
    /// Fails the job if a watchdog has not connected.
    CountWatchdogs,
    /// Fails the job if a rank has not joined, which the others cannot tell from within `init`.
    CountMembers,
    /// Gives up on the ranks that have not been seen to end.
    GiveUp,
    StopWaiting,
}

impl<'a> Job<'a> {
    fn new(
        options: &'a Options,
        program: &'a [OsString],
        restarts: usize,
        nodes: &'a mut Nodes,
    ) -> io::Result<Job<'a>> {
        Ok(Job {
            options,
            program,
            restarts,
            master_port: environment::master_port(options)?,
            nodes,
            ranks: (0..options.size()).map(|_| Rank::default()).collect(),
            first_failure: None,
            stop_asked: false,
            was_signalled: false,
            has_stop_listener: false,
            sent: Vec::new(),
            schedule: Vec::new(),
        })
    }

    fn may_restart(&self) -> bool {
        self.restarts < self.options.max_restarts && !self.stop_asked && !self.nodes.is_broken
    }

    /// Returns how the first rank to fail did so, once every process has ended and all is printed.
    async fn run(
        &mut self,
        mut output: Output,
        signals: &mut UnboundedReceiver<Signal>,
    ) -> io::Result<Option<Ending>> {
        let secret = self.nodes.shared.clone().map_or_else(Secret::random, |it| Ok(it.0))?;
        let mut port = Port::open(self.options, secret, output.reports()).await?;
        let mut starter = Starter::start(self.options, &port, self.nodes)?;
        self.after(self.options.timeout().saturating_add(STARTING_TIME), Step::CountWatchdogs);
        let mut broken = None;
        while broken.is_none() && self.ranks.iter().any(|rank| rank.ending.is_none()) {
            self.mark_stragglers().await;
            let due = self.schedule.last().map(|(time, _)| *time);
            tokio::select! {
                Some(event) = port.events.recv() => self.handle(event, &starter.transport).await,
                Some((node, event)) = self.nodes.receive() => match event {
                    Ok(NodeEvent::StartDaemon(command)) if node == 0 => {
                        starter.start_daemon(&command, &port)?
                    }
                    event => self.receive(node, event, &output).await,
                },
                Some(signal) = signals.recv() => self.forward(signal).await,
                // As in any pipeline, the job has no reason to go on once its reader has left.
                () = output.closed(), if !self.stop_asked => self.forward(Signal::TERM).await,
                failure = starter.failure() => {
                    // What else fails after a rank has is of no interest.
                    let failure = failure.filter(|_| self.first_failure.is_none());
                    broken = Some(failure.unwrap_or_default());
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    match self.schedule.pop() {
                        Some((_, Step::Send(signal))) => self.send(signal).await,
                        Some((_, Step::StopWaiting)) | None => {
                            self.ranks.clear();
                            drop(port);
                            starter.finish().await;
                            return Ok(Some(Ending::Signal(libc::SIGKILL as u8)));
                        }
                        Some((_, count)) => broken = self.missing_rank(count),
                    }
                }
            }
        }
        // The other nodes have not seen the same end, so they would not start again in step.
        self.nodes.is_broken |= broken.is_some() && self.options.nnodes > 1;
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
        broken.iter().filter(|message| !message.is_empty()).for_each(output::say);
        Ok(failure.or(broken.map(Ending::Lost)))
    }

    async fn handle(&mut self, event: Event, transport: &Transport) {
        match event {
            Event::Connected(Role::Watchdog, rank, writer) => self.start(rank, writer).await,
            Event::Connected(Role::Rank, rank, writer) => {
                self.welcome(rank, writer, transport).await
            }
            Event::Connected(Role::StopListener, rank, mut writer) => {
                let missed = self.stop_asked.then_some(Order::Stop);
                tell(&mut writer, [Order::Admitted].into_iter().chain(missed)).await;
                self.ranks[rank].stop_listeners.push(writer);
                self.has_stop_listener = true;
            }
            Event::Connected(Role::RemoteShell, _, mut writer) => {
                tell(&mut writer, [Order::Admitted]).await
            }
            Event::StartDaemon(node, command) => {
                self.nodes.send(&NodeEvent::StartDaemon(command), |it| it == node).await
            }
            Event::Connected(Role::Node | Role::Peer, ..) => {}
            Event::StopListenerLeft(rank) => self.ranks[rank].stop_listeners.clear(),
            Event::Left(rank) => self.ranks[rank].has_left = true,
            Event::Shared(event) => self.share(event, None).await,
        }
    }

    async fn receive(&mut self, node: usize, event: io::Result<NodeEvent>, output: &Output) {
        let all = match event {
            Ok(event) => vec![event],
            // Losing node 0 loses all other nodes, since their events come through it.
            Err(cause) => (0..self.ranks.len())
                .filter(|rank| node == 0 || rank / self.options.nproc == node)
                .filter(|rank| !self.options.own_ranks().contains(rank))
                .filter(|&rank| self.ranks[rank].ending.is_none())
                .map(|rank| NodeEvent::Ended(rank, Ending::lost(&format!("node {node}"), &cause)))
                .collect(),
        };
        for event in all {
            match &event {
                NodeEvent::Ended(rank, _)
                | NodeEvent::Listening(rank, _)
                | NodeEvent::Joined(rank)
                    if *rank >= self.ranks.len() =>
                {
                    continue;
                }
                NodeEvent::Ended(rank, ending) => output.note_end(*rank, ending.clone()),
                _ => {}
            }
            self.share(event, Some(node)).await;
        }
    }

    /// Forwards an event to the other nodes, and acts on it.
    async fn share(&mut self, event: NodeEvent, from: Option<usize>) {
        self.nodes.send(&event, |node| Some(node) != from).await;
        match event {
            NodeEvent::Ended(rank, ending) => self.end(rank, ending).await,
            NodeEvent::Listening(rank, address) => {
                self.ranks[rank].address = Some(address);
                let all: Option<Vec<_>> = self.ranks.iter().map(|rank| rank.address).collect();
                if let Some(all) = all {
                    self.tell_members(Order::Peers(all)).await;
                }
            }
            NodeEvent::Joined(rank) => self.ranks[rank].has_joined = true,
            NodeEvent::StartDaemon(_) => {}
            NodeEvent::Stop(number) => {
                let is_first = !std::mem::replace(&mut self.stop_asked, true);
                match Signal::from_named_raw(number) {
                    Some(signal) if is_first || signal == Signal::KILL => self.send(signal).await,
                    _ => {}
                }
            }
        }
    }

    async fn start(&mut self, rank: usize, mut watchdog: OwnedWriteHalf) {
        let start = Order::Start(Start {
            command: self.program.iter().map(|word| word.as_bytes().to_vec()).collect(),
            environment: environment::of(rank, self.options, self.restarts, self.master_port),
            ranks_on_host: self.options.nproc,
            timeout: self.options.timeout(),
        });
        let missed = self.sent.iter().map(|signal| Order::Signal(signal.as_raw()));
        tell(&mut watchdog, [start].into_iter().chain(missed)).await;
        self.ranks[rank].watchdog = Some(watchdog);
    }

    async fn welcome(&mut self, rank: usize, mut member: OwnedWriteHalf, transport: &Transport) {
        if self.ranks[rank].member.is_some() {
            let reason = format!("rank {rank} has joined this job before: call init only once");
            return tell(&mut member, [Order::Refused(reason)]).await;
        }
        let is_first = self.ranks.iter().all(|rank| rank.member.is_none());
        if is_first && !matches!(transport, Transport::Shm(_)) {
            self.after(self.options.timeout().max(MIN_WAIT), Step::CountMembers);
        }
        let size = self.ranks.len();
        let exited = (0..size).filter(|&peer| self.ranks[peer].ending == Some(Ending::Status(0)));
        let welcome = Order::Welcome { size, transport: transport.clone() };
        tell(&mut member, [welcome].into_iter().chain(exited.map(Order::Exited))).await;
        self.ranks[rank].member = Some(member);
        self.share(NodeEvent::Joined(rank), None).await;
    }

    /// A process that has joined watches its own progress. Any other is left to its watchdog.
    async fn mark_stragglers(&mut self) {
        let one_has_finished = self.ranks.iter().any(|it| it.ending == Some(Ending::Status(0)));
        for rank in self.ranks.iter_mut().filter(|rank| rank.ending.is_none()) {
            let straggles = one_has_finished && (rank.member.is_none() || rank.has_left);
            if let Some(watchdog) = &mut rank.watchdog
                && std::mem::replace(&mut rank.straggles, straggles) != straggles
            {
                tell(watchdog, [Order::Straggles(straggles)]).await;
            }
        }
    }

    /// Names the first rank that has not done what `step` expects of it by now.
    fn missing_rank(&self, step: Step) -> Option<String> {
        let own = self.options.own_ranks();
        self.ranks.iter().enumerate().filter(|(_, it)| it.ending.is_none()).find_map(
            |(rank, it)| {
                let what = match step {
                    Step::CountWatchdogs if it.watchdog.is_none() && own.contains(&rank) => {
                        "has not started within --timeout"
                    }
                    Step::CountMembers if !it.has_joined => {
                        "has not joined the job within --timeout of the first rank to do so"
                    }
                    Step::GiveUp => "has not been seen to end: its host may be cut off",
                    _ => return None,
                };
                Some(format!("rank {rank}{} {what}", self.options.place(rank)))
            },
        )
    }

    /// Peers are told only of a success. After a failure they are killed where they wait, so that
    /// errors of their own do not hide the cause.
    async fn end(&mut self, rank: usize, ending: Ending) {
        tracing::debug!(rank, ?ending, "ended");
        self.ranks[rank].ending = Some(ending.clone());
        if ending.is_success() {
            self.tell_members(Order::Exited(rank)).await;
        } else if self.first_failure.is_none() {
            self.after(KILL_DELAY, Step::Send(Signal::KILL));
            if !self.stop_asked {
                let grace = if let Ending::Status(_) = ending { GRACE } else { Duration::ZERO };
                self.after(grace, Step::Send(Signal::TERM));
            }
            // It takes a second request to kill a rank that watches for the first.
            let killed_by = |signal: &Signal| ending == Ending::Signal(signal.as_raw() as u8);
            self.stop_asked |= self.has_stop_listener && signals::STOPS.iter().any(killed_by);
            if self.options.has_remote_watchdogs() || self.options.nnodes > 1 {
                // New ranks must not meet the old, which can be slow to give their GPUs back.
                let wait = if self.may_restart() { self.options.timeout() } else { Duration::ZERO };
                self.after(wait.max(MIN_WAIT).saturating_add(KILL_DELAY), Step::GiveUp);
            }
            self.first_failure = Some((rank, ending));
        }
    }

    /// The second request to stop kills the ranks.
    async fn forward(&mut self, mut signal: Signal) {
        if !(signals::asks_to_stop(signal) || self.has_stop_listener && signal == Signal::USR1) {
            return self.send(signal).await;
        }
        if std::mem::replace(&mut self.was_signalled, true) {
            self.after(KILL_DELAY, Step::StopWaiting);
            signal = Signal::KILL;
        }
        self.share(NodeEvent::Stop(signal.as_raw()), None).await;
    }

    async fn send(&mut self, signal: Signal) {
        tracing::debug!(?signal, "signalling the ranks");
        if !self.sent.contains(&signal) {
            self.sent.push(signal);
        }
        for Rank { watchdog, stop_listeners, .. } in &mut self.ranks {
            let Some(watchdog) = watchdog else { continue };
            if stop_listeners.is_empty() || !signals::STOPS.contains(&signal) {
                tell(watchdog, [Order::Signal(signal.as_raw())]).await;
            } else if self.first_failure.is_some() {
                // It could not finish its step without the rank that failed.
                tell(watchdog, [Order::Signal(libc::SIGKILL)]).await;
            } else {
                for listener in stop_listeners {
                    tell(listener, [Order::Stop]).await;
                }
            }
        }
    }

    async fn tell_members(&mut self, order: Order) {
        for member in self.ranks.iter_mut().filter_map(|rank| rank.member.as_mut()) {
            tell(member, [order.clone()]).await;
        }
    }

    /// Schedules a step. One beyond the clock's range is never due.
    fn after(&mut self, delay: Duration, step: Step) {
        self.schedule.extend(Instant::now().checked_add(delay).map(|time| (time, step)));
        self.schedule.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    }
}

async fn tell(writer: &mut OwnedWriteHalf, orders: impl IntoIterator<Item = Order>) {
    for order in orders {
        // The process has ended if this fails, which its watchdog's connection reports.
        if let Err(cause) = control::write_async(writer, &order).await {
            tracing::debug!(%cause, "an order was not delivered");
        }
    }
}
