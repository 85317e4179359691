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
use crate::door::Secret;
use crate::environment::Environment;
use crate::nodes::{News, Nodes};
use crate::options::Options;
use crate::output::{self, Output};
use crate::port::{Event, Port};
use crate::rank::{STARTING_TIME, Transport};
use crate::signals;
use crate::starter::Starter;

/// After a rank exits with an error, the time that the others get to do the same. Rank 0 may be
/// the only one that explains it.
const GRACE: Duration = Duration::from_millis(500);

/// From the first failure to SIGKILL.
const LAST_CHANCE: Duration = Duration::from_millis(1000);

/// The least time that another host gets to answer, and that a rank gets to join after the first.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs the job, and returns the launcher's exit status.
pub(crate) async fn run(options: &Options, program: &[OsString]) -> io::Result<u8> {
    let logs = output::open_logs(options.log_dir.as_deref(), options.size(), options.own_ranks())?;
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
    environment: Environment<'a>,
    is_last: bool,
    nodes: &'a mut Nodes,
    /// Those of other nodes too.
    ranks: Vec<Rank>,
    first_failure: Option<(usize, Ending)>,
    stop_asked: bool,
    /// Whether this launcher was asked itself. A scheduler asks every node's, and means it once.
    was_signalled: bool,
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
    /// Whether the process that joined has ended.
    has_left: bool,
    /// What its keeper was last told.
    straggles: bool,
    watchers: Vec<OwnedWriteHalf>,
    address: Option<SocketAddr>,
    ending: Option<Ending>,
}

#[derive(Clone, Copy)]
enum Step {
    Send(Signal),
    /// Fails the job if a keeper has not connected.
    CountKeepers,
    /// Fails the job if a rank has not joined, which the others cannot tell from within `init`.
    CountMembers,
    /// Gives up on the ranks that have not been seen to end.
    WriteOff,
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
            environment: Environment::new(options, restarts)?,
            is_last: restarts == options.max_restarts,
            nodes,
            ranks: (0..options.size()).map(|_| Rank::default()).collect(),
            first_failure: None,
            stop_asked: false,
            was_signalled: false,
            is_watched: false,
            sent: Vec::new(),
            schedule: Vec::new(),
        })
    }

    fn may_restart(&self) -> bool {
        !(self.is_last || self.stop_asked || self.nodes.is_broken)
    }

    /// Returns how the first rank to fail did so, once every process has ended and all is printed.
    async fn run(
        &mut self,
        mut output: Output,
        signals: &mut UnboundedReceiver<Signal>,
    ) -> io::Result<Option<Ending>> {
        let (secret, host) = self.nodes.shared.clone().unzip();
        let secret = secret.map_or_else(Secret::random, Ok)?;
        let mut port = Port::open(self.options, secret, output.reports()).await?;
        let mut starter = Starter::start(self.options, &port, host)?;
        self.plan(self.options.timeout().saturating_add(STARTING_TIME), Step::CountKeepers);
        let mut broken = None;
        while broken.is_none() && self.ranks.iter().any(|rank| rank.ending.is_none()) {
            self.mark_stragglers().await;
            let due = self.schedule.last().map(|(time, _)| *time);
            tokio::select! {
                Some(event) = port.events.recv() => self.handle(event, &starter.transport).await,
                Some((node, news)) = self.nodes.hear() => self.hear(node, news, &output).await,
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
                        Some((_, count)) => broken = self.absentee(count),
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
            Event::Connected(Role::Keeper, rank, line) => self.start(rank, line).await,
            Event::Connected(Role::Rank, rank, line) => self.welcome(rank, line, transport).await,
            Event::Connected(Role::Watcher, rank, mut line) => {
                let missed = self.stop_asked.then_some(Order::Stop);
                tell(&mut line, [Order::Noted].into_iter().chain(missed)).await;
                self.ranks[rank].watchers.push(line);
                self.is_watched = true;
            }
            Event::Connected(Role::Node | Role::Peer, ..) => {}
            Event::Unwatched(rank) => self.ranks[rank].watchers.clear(),
            Event::Left(rank) => self.ranks[rank].has_left = true,
            Event::Listening(rank, address) => {
                self.share(News::Listening(rank, address), None).await
            }
            Event::Ended(rank, ending) => self.share(News::Ended(rank, ending), None).await,
        }
    }

    async fn hear(&mut self, node: usize, news: io::Result<News>, output: &Output) {
        let all = match news {
            Ok(news) => vec![news],
            // Node 0 speaks for all the others.
            Err(cause) => (0..self.ranks.len())
                .filter(|rank| node == 0 || rank / self.options.nproc == node)
                .filter(|rank| !self.options.own_ranks().contains(rank))
                .filter(|&rank| self.ranks[rank].ending.is_none())
                .map(|rank| News::Ended(rank, Ending::lost(&format!("node {node}"), &cause)))
                .collect(),
        };
        for news in all {
            match &news {
                News::Ended(rank, _) | News::Listening(rank, _) if *rank >= self.ranks.len() => {
                    continue;
                }
                News::Ended(rank, ending) => output.note_end(*rank, ending.clone()),
                _ => {}
            }
            self.share(news, Some(node)).await;
        }
    }

    /// Passes news on to the other nodes, and acts on it.
    async fn share(&mut self, news: News, from: Option<usize>) {
        self.nodes.tell(&news, from).await;
        match news {
            News::Ended(rank, ending) => self.end(rank, ending).await,
            News::Listening(rank, address) => {
                self.ranks[rank].address = Some(address);
                let all: Option<Vec<_>> = self.ranks.iter().map(|rank| rank.address).collect();
                if let Some(all) = all {
                    self.tell_members(Order::Peers(all)).await;
                }
            }
            News::Stop(number) => {
                let is_first = !std::mem::replace(&mut self.stop_asked, true);
                match Signal::from_named_raw(number) {
                    Some(signal) if is_first || signal == Signal::KILL => self.send(signal).await,
                    _ => {}
                }
            }
        }
    }

    async fn start(&mut self, rank: usize, mut keeper: OwnedWriteHalf) {
        let start = Order::Start(Start {
            command: self.program.iter().map(|word| word.as_bytes().to_vec()).collect(),
            environment: self.environment.of(rank),
            ranks_on_host: self.options.nproc,
            timeout: self.options.timeout(),
        });
        let missed = self.sent.iter().map(|signal| Order::Signal(signal.as_raw()));
        tell(&mut keeper, [start].into_iter().chain(missed)).await;
        self.ranks[rank].keeper = Some(keeper);
    }

    async fn welcome(&mut self, rank: usize, mut member: OwnedWriteHalf, transport: &Transport) {
        if self.ranks[rank].member.is_some() {
            let reason = format!("rank {rank} has joined this job before: call init only once");
            return tell(&mut member, [Order::Refused(reason)]).await;
        }
        let is_first = self.ranks.iter().all(|rank| rank.member.is_none());
        if is_first && !matches!(transport, Transport::Shm(_)) {
            self.plan(self.options.timeout().max(PATIENCE), Step::CountMembers);
        }
        let size = self.ranks.len();
        let exited = (0..size).filter(|&peer| self.ranks[peer].ending == Some(Ending::Status(0)));
        let welcome = Order::Welcome { size, transport: transport.clone() };
        tell(&mut member, [welcome].into_iter().chain(exited.map(Order::Exited))).await;
        self.ranks[rank].member = Some(member);
    }

    /// A process that has joined watches its own progress. Any other is left to its keeper.
    async fn mark_stragglers(&mut self) {
        let one_has_finished = self.ranks.iter().any(|it| it.ending == Some(Ending::Status(0)));
        for rank in self.ranks.iter_mut().filter(|rank| rank.ending.is_none()) {
            let straggles = one_has_finished && (rank.member.is_none() || rank.has_left);
            if let Some(keeper) = &mut rank.keeper
                && std::mem::replace(&mut rank.straggles, straggles) != straggles
            {
                tell(keeper, [Order::Straggles(straggles)]).await;
            }
        }
    }

    /// Names the first rank that has not done what `step` expects of it by now.
    fn absentee(&self, step: Step) -> Option<String> {
        let own = self.options.own_ranks();
        self.ranks.iter().enumerate().filter(|(_, it)| it.ending.is_none()).find_map(
            |(rank, it)| {
                let what = match step {
                    Step::CountKeepers if it.keeper.is_none() && own.contains(&rank) => {
                        "has not started within --timeout"
                    }
                    Step::CountMembers if it.member.is_none() && it.address.is_none() => {
                        "has not joined the job within --timeout of the first rank to do so"
                    }
                    Step::WriteOff => "has not been seen to end: its host may be cut off",
                    _ => return None,
                };
                Some(format!("rank {rank}{} {what}", self.options.place(rank)))
            },
        )
    }

    /// Peers hear only of a success. After a failure they are ended where they wait, so that they
    /// print no errors of their own to bury its cause.
    async fn end(&mut self, rank: usize, ending: Ending) {
        tracing::debug!(rank, ?ending, "ended");
        self.ranks[rank].ending = Some(ending.clone());
        if ending.is_success() {
            self.tell_members(Order::Exited(rank)).await;
        } else if self.first_failure.is_none() {
            self.plan(LAST_CHANCE, Step::Send(Signal::KILL));
            if !self.stop_asked {
                let grace = if let Ending::Status(_) = ending { GRACE } else { Duration::ZERO };
                self.plan(grace, Step::Send(Signal::TERM));
            }
            // It takes a second request to kill a rank that watches for the first.
            let killed_by = |signal: &Signal| ending == Ending::Signal(signal.as_raw() as u8);
            self.stop_asked |= self.is_watched && signals::STOPS.iter().any(killed_by);
            if self.options.has_remote_keepers() || self.options.nnodes > 1 {
                // New ranks must not meet the old, which can be slow to give their GPUs back.
                let wait = if self.may_restart() { self.options.timeout() } else { Duration::ZERO };
                self.plan(wait.max(PATIENCE).saturating_add(LAST_CHANCE), Step::WriteOff);
            }
            self.first_failure = Some((rank, ending));
        }
    }

    /// The second request to stop kills the ranks.
    async fn forward(&mut self, mut signal: Signal) {
        if !(signals::asks_to_stop(signal) || self.is_watched && signal == Signal::USR1) {
            return self.send(signal).await;
        }
        if std::mem::replace(&mut self.was_signalled, true) {
            self.plan(LAST_CHANCE, Step::StopWaiting);
            signal = Signal::KILL;
        }
        self.share(News::Stop(signal.as_raw()), None).await;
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

    async fn tell_members(&mut self, order: Order) {
        for member in self.ranks.iter_mut().filter_map(|rank| rank.member.as_mut()) {
            tell(member, [order.clone()]).await;
        }
    }

    /// A step beyond the clock's range is never due.
    fn plan(&mut self, delay: Duration, step: Step) {
        self.schedule.extend(Instant::now().checked_add(delay).map(|time| (time, step)));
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
