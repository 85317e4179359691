//! The control port: admitting keepers and ranks, and reading what they report.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::control::{self, Ending, Order, Report, Role};
use crate::door::{Door, Guest, HELLO_BYTES, Secret};
use crate::net;
use crate::options::Options;

/// Listens until it is dropped.
pub(crate) struct Port {
    /// Where it can be reached, with commas between.
    pub addresses: String,
    pub secret: Secret,
    pub events: mpsc::UnboundedReceiver<Event>,
    _listener: JoinSet<()>,
}

pub(crate) enum Event {
    Connected(Role, usize, OwnedWriteHalf),
    /// The rank waits for its peers at this address.
    Listening(usize, SocketAddr),
    /// Comes after all of the rank's reports have been queued.
    Ended(usize, Ending),
    /// The process that watched for a request to stop has ended, which its rank may outlast.
    Unwatched(usize),
    /// The process that joined has ended, which its rank may outlast.
    Left(usize),
}

#[derive(Clone)]
struct Desk {
    /// What to call each rank's keeper.
    keepers: Arc<[String]>,
    timeout: Duration,
    events: mpsc::UnboundedSender<Event>,
    /// Bounded, so that slow readers of the output slow the ranks down.
    reports: mpsc::Sender<(usize, Report)>,
}

impl Port {
    /// Opens a free port: on loopback, unless there are keepers on other hosts.
    pub(crate) async fn open(
        options: &Options,
        secret: Secret,
        reports: mpsc::Sender<(usize, Report)>,
    ) -> io::Result<Port> {
        let (bound, hosts) = match options.has_remote_keepers() {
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
        let keepers =
            (0..options.size()).map(|rank| format!("its keeper{}", options.place(rank))).collect();
        let desk = Desk { keepers, timeout: options.timeout(), events: sender, reports };
        let mut task = JoinSet::new();
        task.spawn(desk.attend(Door::new(listener, secret.clone())));
        Ok(Port { addresses, secret, events, _listener: task })
    }
}

impl Desk {
    async fn attend(self, mut door: Door) {
        let mut guests = JoinSet::new();
        loop {
            tokio::select! {
                guest = door.next() => drop(guests.spawn(self.clone().serve(guest))),
                Some(served) = guests.join_next() => if let Ok(Err(cause)) = served {
                    tracing::debug!(%cause, "a connection ended");
                }
            }
        }
    }

    async fn serve(self, guest: Guest) -> io::Result<()> {
        let Guest { mut stream, role, index: rank } = guest;
        if rank >= self.keepers.len() {
            let reason = format!("a job of {} has no rank {rank}", self.keepers.len());
            return control::write_async(&mut stream, &Order::Refused(reason)).await;
        }
        tracing::debug!(?role, rank, "connected");
        net::expect_answers(&stream, stream.peer_addr()?.ip(), self.timeout)?;
        let (mut reader, writer) = stream.into_split();
        // Sending fails only once the job is over, when nobody needs to know.
        let _ = self.events.send(Event::Connected(role, rank, writer));
        let _ = self.events.send(match role {
            Role::Keeper => Event::Ended(rank, self.relay(rank, reader).await),
            Role::Rank => {
                while let Ok(address) = control::read_async(&mut reader, HELLO_BYTES).await {
                    let _ = self.events.send(Event::Listening(rank, address));
                }
                Event::Left(rank)
            }
            Role::Watcher => {
                let _ = control::read_async::<()>(&mut reader, 0).await;
                Event::Unwatched(rank)
            }
            Role::Node | Role::Peer => return Ok(()),
        });
        Ok(())
    }

    async fn relay(&self, rank: usize, mut keeper: OwnedReadHalf) -> Ending {
        let ending = loop {
            match control::read_async(&mut keeper, control::MESSAGE_BYTES).await {
                Ok(Report::Ended(ending)) => break ending,
                Ok(output) => _ = self.reports.send((rank, output)).await,
                Err(cause) => break Ending::lost(&self.keepers[rank], &cause),
            }
        };
        let _ = self.reports.send((rank, Report::Ended(ending.clone()))).await;
        ending
    }
}
