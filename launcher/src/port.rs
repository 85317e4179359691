//! The control port: admitting watchdogs and ranks, and reading what they report.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::control::{self, Ending, Order, Report, Role};
use crate::net;
use crate::nodes::NodeEvent;
use crate::options::Options;
use crate::rendezvous::{Connection, HELLO_BYTES, Rendezvous, Secret};

/// Listens until it is dropped.
pub(crate) struct Port {
    /// Its addresses, separated by commas.
    pub addresses: String,
    pub secret: Secret,
    pub events: mpsc::UnboundedReceiver<Event>,
    _listener: JoinSet<()>,
}

pub(crate) enum Event {
    Connected(Role, usize, OwnedWriteHalf),
    /// News for all nodes. A rank's end comes after all of its reports have been queued.
    Shared(NodeEvent),
    /// The process that listened for a request to stop has ended. A wrapper script may still run.
    StopListenerLeft(usize),
    /// The process that called `init` has ended. A wrapper script may still run.
    Left(usize),
    /// `mpirun` wants this node to run this shell command.
    StartDaemon(usize, Vec<u8>),
}

#[derive(Clone)]
struct Server {
    /// How messages refer to each rank's watchdog.
    watchdogs: Arc<[String]>,
    timeout: Duration,
    events: mpsc::UnboundedSender<Event>,
    /// Bounded, so that slow readers of the output slow the ranks down.
    reports: mpsc::Sender<(usize, Report)>,
}

impl Port {
    /// Opens a free port: on loopback, unless there are watchdogs on other hosts.
    pub(crate) async fn open(
        options: &Options,
        secret: Secret,
        reports: mpsc::Sender<(usize, Report)>,
    ) -> io::Result<Port> {
        let (bound, hosts) = match options.has_remote_watchdogs() {
            true => (Ipv4Addr::UNSPECIFIED, net::own_addresses()?),
            false => (Ipv4Addr::LOCALHOST, vec![Ipv4Addr::LOCALHOST.into()]),
        };
        if hosts.is_empty() {
            return Err(io::Error::other("this host has no IPv4 address for the others to reach"));
        }
        let listener = TcpListener::bind((bound, 0)).await?;
        let port = listener.local_addr()?.port();
        let addresses = Vec::from_iter(hosts.iter().map(|host| format!("{host}:{port}"))).join(",");
        let (sender, events) = mpsc::unbounded_channel();
        let watchdogs = (0..options.size())
            .map(|rank| format!("its watchdog{}", options.place(rank)))
            .collect();
        let server = Server { watchdogs, timeout: options.timeout(), events: sender, reports };
        let mut task = JoinSet::new();
        task.spawn(server.listen(Rendezvous::new(listener, secret.clone())));
        Ok(Port { addresses, secret, events, _listener: task })
    }
}

impl Server {
    async fn listen(self, mut rendezvous: Rendezvous) {
        let mut clients = JoinSet::new();
        loop {
            tokio::select! {
                client = rendezvous.accept() => drop(clients.spawn(self.clone().serve(client))),
                Some(served) = clients.join_next() => if let Ok(Err(cause)) = served {
                    tracing::debug!(%cause, "a connection ended");
                }
            }
        }
    }

    async fn serve(self, client: Connection) -> io::Result<()> {
        let Connection { mut stream, role, index: rank } = client;
        if rank >= self.watchdogs.len() {
            let reason = format!("a job of {} has no rank {rank}", self.watchdogs.len());
            return control::write_async(&mut stream, &Order::Refused(reason)).await;
        }
        tracing::debug!(?role, rank, "connected");
        net::set_keepalive(&stream, stream.peer_addr()?.ip(), self.timeout)?;
        let (mut reader, writer) = stream.into_split();
        // Sending fails only once the job is over, when nobody needs to know.
        let _ = self.events.send(Event::Connected(role, rank, writer));
        let _ = self.events.send(match role {
            Role::Watchdog => Event::Shared(NodeEvent::Ended(rank, self.relay(rank, reader).await)),
            Role::Rank => {
                while let Ok(address) = control::read_async(&mut reader, HELLO_BYTES).await {
                    let _ = self.events.send(Event::Shared(NodeEvent::Listening(rank, address)));
                }
                Event::Left(rank)
            }
            Role::StopListener => {
                let _ = control::read_async::<()>(&mut reader, 0).await;
                Event::StopListenerLeft(rank)
            }
            Role::RemoteShell => {
                let command = control::read_async(&mut reader, control::MESSAGE_BYTES).await?;
                Event::StartDaemon(rank, command)
            }
            Role::Node | Role::Peer => return Ok(()),
        });
        Ok(())
    }

    async fn relay(&self, rank: usize, mut watchdog: OwnedReadHalf) -> Ending {
        let ending = loop {
            match control::read_async(&mut watchdog, control::MESSAGE_BYTES).await {
                Ok(Report::Ended(ending)) => break ending,
                Ok(output) => _ = self.reports.send((rank, output)).await,
                Err(cause) => break Ending::lost(&self.watchdogs[rank], &cause),
            }
        };
        let _ = self.reports.send((rank, Report::Ended(ending.clone()))).await;
        ending
    }
}
