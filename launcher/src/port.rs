//! The control port: admitting keepers and ranks, and reading what they report.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::control::{self, Ending, Hello, Order, Report, Role};

/// How long a stranger may hold a connection.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// Listens until it is dropped.
pub(crate) struct Port {
    pub address: SocketAddr,
    pub secret: String,
    pub events: mpsc::UnboundedReceiver<Event>,
    _listener: JoinSet<()>,
}

pub(crate) enum Event {
    Connected(Role, usize, OwnedWriteHalf),
    /// Comes after all of the rank's reports have been queued.
    Ended(usize, Ending),
    /// The process that watched for a request to stop has ended, which its rank may outlast.
    Unwatched(usize),
}

#[derive(Clone)]
struct Door {
    secret: Arc<str>,
    ranks: usize,
    events: mpsc::UnboundedSender<Event>,
    /// Bounded, so that slow readers of the output slow the ranks down.
    reports: mpsc::Sender<(usize, Report)>,
}

impl Port {
    /// Opens a free loopback port for a job of this many ranks, with a new secret.
    pub(crate) async fn open(
        ranks: usize,
        reports: mpsc::Sender<(usize, Report)>,
    ) -> io::Result<Port> {
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let secret = format!("{:032x}", u128::from_le_bytes(random));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let (sender, events) = mpsc::unbounded_channel();
        let door = Door { secret: secret.as_str().into(), ranks, events: sender, reports };
        let mut task = JoinSet::new();
        task.spawn(door.listen(listener));
        Ok(Port { address, secret, events, _listener: task })
    }
}

impl Door {
    async fn listen(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = connections.spawn(self.clone().serve(stream)),
                // Out of descriptors, most likely; strangers give theirs back in time.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
            while let Some(served) = connections.try_join_next() {
                if let Ok(Err(cause)) = served {
                    tracing::debug!(%cause, "dropped a connection");
                }
            }
        }
    }

    async fn serve(self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let hello = control::read_async::<Hello>(&mut stream, control::HELLO_BYTES);
        let Hello { secret, version, role, rank } = timeout(HELLO_TIMEOUT, hello).await??;
        if !same_in_constant_time(&secret, &self.secret) {
            return Err(control::invalid("wrong secret"));
        }
        let refusal = if version != control::VERSION {
            Some("the program and launch come from releases of Oarlock that do not match".into())
        } else {
            (rank >= self.ranks).then(|| format!("a job of {} has no rank {rank}", self.ranks))
        };
        if let Some(reason) = refusal {
            return control::write_async(&mut stream, &Order::Refused(reason)).await;
        }
        tracing::debug!(?role, rank, "connected");
        let (mut reader, writer) = stream.into_split();
        // Sending fails only once the job is over, when nobody needs to know.
        let _ = self.events.send(Event::Connected(role, rank, writer));
        match role {
            Role::Keeper => {}
            Role::Rank => return Ok(()),
            Role::Watcher => {
                let _ = reader.read_u8().await;
                let _ = self.events.send(Event::Unwatched(rank));
                return Ok(());
            }
        }
        let ending = loop {
            match control::read_async(&mut reader, control::MESSAGE_BYTES).await {
                Ok(Report::Ended(ending)) => break ending,
                Ok(output) => _ = self.reports.send((rank, output)).await,
                Err(_) => break Ending::Lost,
            }
        };
        let _ = self.reports.send((rank, Report::Ended(ending.clone()))).await;
        let _ = self.events.send(Event::Ended(rank, ending));
        Ok(())
    }
}

fn same_in_constant_time(a: &str, b: &str) -> bool {
    let difference = a.bytes().zip(b.bytes()).fold(0, |bits, (x, y)| bits | (x ^ y));
    a.len() == b.len() && std::hint::black_box(difference) == 0
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn greet(port: &Port, secret: &str, version: u32, rank: usize) -> TcpStream {
        let mut stream = TcpStream::connect(port.address).await.unwrap();
        let hello = Hello { secret: secret.into(), version, role: Role::Rank, rank };
        control::write_async(&mut stream, &hello).await.unwrap();
        stream
    }

    #[tokio::test]
    async fn only_a_holder_of_the_secret_gets_in() {
        let mut port = Port::open(2, mpsc::channel(1).0).await.unwrap();
        assert!(port.address.ip().is_loopback());
        let other_job = Port::open(2, mpsc::channel(1).0).await.unwrap();
        for secret in ["", &port.secret[1..], &other_job.secret] {
            let mut stream = greet(&port, secret, control::VERSION, 0).await;
            assert!(stream.read_u8().await.is_err());
        }
        let mut oversized = TcpStream::connect(port.address).await.unwrap();
        oversized.write_u32_le(control::HELLO_BYTES as u32 + 1).await.unwrap();
        assert!(timeout(HELLO_TIMEOUT / 2, oversized.read_u8()).await.unwrap().is_err());
        for (version, rank) in [(control::VERSION + 1, 0), (control::VERSION, 2)] {
            let mut stream = greet(&port, &port.secret, version, rank).await;
            let reply = control::read_async(&mut stream, control::MESSAGE_BYTES).await;
            assert!(matches!(reply, Ok(Order::Refused(_))), "{reply:?}");
        }
        assert!(port.events.is_empty());

        let _stream = greet(&port, &port.secret, control::VERSION, 1).await;
        assert!(matches!(port.events.recv().await, Some(Event::Connected(Role::Rank, 1, _))));
    }
}
