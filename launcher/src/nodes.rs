//! The launchers of a job with `--nnodes`, and the events that they exchange.
//!
//! Each watches its own ranks. Node 0 forwards every node's events to the rest in one order, so all
//! see every rank end, and restart together.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::control::{self, Ending, Order, Role};
use crate::error::{context, invalid};
use crate::options::Options;
use crate::rendezvous::{self, Connection, HELLO_BYTES, Rendezvous, Secret};
use crate::{hosts, net};

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) enum NodeEvent {
    Ended(usize, Ending),
    /// The rank waits for its peers at this address.
    Listening(usize, SocketAddr),
    /// A node has been asked to stop, with this signal.
    Stop(i32),
    /// The rank has called `init`.
    Joined(usize),
    /// From node 0 to one other: the shell command that starts MPI's daemon.
    StartDaemon(Vec<u8>),
}

/// The options in which all nodes must agree.
#[derive(Debug, PartialEq, Encode, Decode, derive_more::Display)]
#[display("--nnodes {nnodes} --nproc {nproc} --max-restarts {max_restarts}")]
pub(crate) struct SharedOptions {
    nnodes: usize,
    nproc: usize,
    max_restarts: usize,
    /// A checksum of `--rdzv-id`.
    job: u32,
    uses_mpi: bool,
}

/// This launcher's connections to the others. A job with one launcher has none.
pub(crate) struct Nodes {
    /// The job's secret, and this host's address as the others reach it.
    pub shared: Option<(Secret, IpAddr)>,
    /// On node 0, whether two nodes have the same host name.
    pub share_a_host: bool,
    /// Whether some node is lost, so that the job cannot start again.
    pub is_broken: bool,
    writers: BTreeMap<usize, OwnedWriteHalf>,
    inbox: mpsc::UnboundedReceiver<(usize, io::Result<NodeEvent>)>,
    _readers: JoinSet<()>,
}

impl Nodes {
    /// Waits until every node has connected.
    pub(crate) async fn meet(options: &Options) -> io::Result<Nodes> {
        let (mut shared, mut streams, mut names) = (None, BTreeMap::new(), BTreeSet::new());
        if options.nnodes > 1 {
            let secret = Secret::from_environment()?;
            streams = match options.node() {
                0 => gather(options, &secret, &mut names).await?,
                _ => [(0, join(options, &secret).await?)].into(),
            };
            let address = streams.values().next().map(TcpStream::local_addr).transpose()?;
            shared = address.map(|address| (secret, address.ip().to_canonical()));
        }
        let (sender, inbox) = mpsc::unbounded_channel();
        let (mut writers, mut readers) = (BTreeMap::new(), JoinSet::new());
        for (node, stream) in streams {
            let ((mut reader, writer), sender) = (stream.into_split(), sender.clone());
            writers.insert(node, writer);
            readers.spawn(async move {
                loop {
                    let event = control::read_async(&mut reader, control::MESSAGE_BYTES).await;
                    let is_last = event.is_err();
                    if sender.send((node, event)).is_err() || is_last {
                        return;
                    }
                }
            });
        }
        let share_a_host = names.len() < options.nnodes;
        Ok(Nodes { shared, share_a_host, is_broken: false, writers, inbox, _readers: readers })
    }

    /// The next event and the node that sent it, or the error that ended that node's connection.
    pub(crate) async fn receive(&mut self) -> Option<(usize, io::Result<NodeEvent>)> {
        self.inbox.recv().await.inspect(|(_, event)| {
            self.is_broken |= matches!(event, Err(_) | Ok(NodeEvent::Ended(_, Ending::Lost(_))))
        })
    }

    /// Sends an event to those of the connected nodes that it `is_for`.
    pub(crate) async fn send(&mut self, event: &NodeEvent, is_for: impl Fn(usize) -> bool) {
        for (_, writer) in self.writers.iter_mut().filter(|(node, _)| is_for(**node)) {
            // The connection's reader reports a failure.
            let _ = control::write_async(writer, event).await;
        }
    }
}

/// Accepts the other nodes, on node 0. It then frees the port for the program's own use.
async fn gather(
    options: &Options,
    secret: &Secret,
    host_names: &mut BTreeSet<String>,
) -> io::Result<BTreeMap<usize, TcpStream>> {
    let (name, port) = options.master();
    let is_ipv6 = (name, port).to_socket_addrs().is_ok_and(|mut all| all.all(|it| it.is_ipv6()));
    let any =
        if is_ipv6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    let listener = TcpListener::bind((any, port)).await;
    let listener = listener.map_err(context(format!("cannot listen on --master-port {port}")))?;
    let (mut streams, limit) = (BTreeMap::new(), options.timeout());
    host_names.insert(hosts::own_name());
    let admit_all = async {
        let mut server = Rendezvous::new(listener, secret.clone());
        while streams.len() + 1 < options.nnodes {
            let Connection { mut stream, role: Role::Node, index: node } = server.accept().await
            else {
                continue;
            };
            net::set_keepalive(&stream, stream.peer_addr()?.ip(), limit)?;
            let (terms, name): (SharedOptions, _) =
                control::read_async(&mut stream, HELLO_BYTES).await?;
            host_names.insert(name);
            let (own, earlier) = (SharedOptions::of(options), streams.insert(node, stream));
            if terms.job != own.job {
                return Err(invalid(format!("nodes 0 and {node} differ in --rdzv-id")));
            } else if terms.uses_mpi != own.uses_mpi {
                let (with, without) = if own.uses_mpi { (0, node) } else { (node, 0) };
                return Err(invalid(format!(
                    "node {with} uses MPI, as a node with no GPU does, but node {without} does not: \
                     give all the same --backend"
                )));
            } else if terms != own {
                return Err(invalid(format!("node {node} has {terms}, but node 0 has {own}")));
            } else if let Some(stream) = earlier {
                streams.insert(0, stream);
                return Err(invalid(format!("two nodes have --node-rank {node}")));
            }
        }
        Ok(())
    };
    let outcome = timeout(limit, admit_all).await.unwrap_or_else(|_| {
        let absent = (1..options.nnodes).find(|node| !streams.contains_key(node)).unwrap_or(0);
        Err(io::Error::other(format!("node {absent} has not come to port {port} after {limit:?}")))
    });
    let reply =
        outcome.as_ref().map_or_else(|it| Order::Refused(it.to_string()), |()| Order::Admitted);
    for stream in streams.values_mut() {
        // A node that has left is noticed by its connection's reader.
        let _ = control::write_async(stream, &reply).await;
    }
    outcome.map(|()| streams)
}

/// Connects to node 0. It retries, since node 0 may start last, and its name may not resolve yet.
async fn join(options: &Options, secret: &Secret) -> io::Result<TcpStream> {
    let ((name, port), began) = (options.master(), Instant::now());
    let doing = || context(format!("cannot join node 0 at {name}:{port}"));
    let mut stream = loop {
        let addresses = (name, port).to_socket_addrs().map(Vec::from_iter);
        match addresses.and_then(|all| rendezvous::dial(&all, secret, Role::Node, options.node())) {
            Ok(stream) => break stream,
            Err(cause)
                if cause.kind() == ErrorKind::Other || began.elapsed() > options.timeout() =>
            {
                return Err(doing()(cause));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    };
    net::set_keepalive(&stream, stream.peer_addr()?.ip(), options.timeout())?;
    control::write(&mut stream, &(SharedOptions::of(options), hosts::own_name()))
        .map_err(doing())?;
    control::first_order(&mut stream).map_err(doing())?;
    stream.set_nonblocking(true)?;
    TcpStream::from_std(stream)
}

impl SharedOptions {
    fn of(options: &Options) -> SharedOptions {
        SharedOptions {
            nnodes: options.nnodes,
            nproc: options.nproc,
            max_restarts: options.max_restarts,
            job: crc32fast::hash(options.torchrun.rdzv_id.as_bytes()),
            uses_mpi: options.uses_mpirun(),
        }
    }
}
