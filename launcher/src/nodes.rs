//! The launchers of a job with `--nnodes`, and the news that they share.
//!
//! Each watches its own ranks. Node 0 passes every node's news on to the rest in one order, so all
//! see every rank end, and start again together.

use std::collections::BTreeMap;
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
use crate::door::{Door, Guest, HELLO_BYTES, Secret};
use crate::options::Options;
use crate::{context, net};

#[derive(Debug, Clone, Encode, Decode)]
pub(crate) enum News {
    Ended(usize, Ending),
    /// The rank waits for its peers at this address.
    Listening(usize, SocketAddr),
    /// A node has been asked to stop, with this signal.
    Stop(i32),
}

/// The options in which all nodes must agree.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Terms {
    nnodes: usize,
    nproc: usize,
    max_restarts: usize,
    /// A checksum of `--rdzv-id`.
    job: u32,
}

/// This launcher's lines to the others. A job with one launcher has none.
pub(crate) struct Nodes {
    /// The job's secret, and this host's address as the others reach it.
    pub shared: Option<(Secret, IpAddr)>,
    /// Whether some node is lost, so that the job cannot start again.
    pub is_broken: bool,
    lines: BTreeMap<usize, OwnedWriteHalf>,
    inbox: mpsc::UnboundedReceiver<(usize, io::Result<News>)>,
    _readers: JoinSet<()>,
}

impl Nodes {
    /// Waits until every node has come.
    pub(crate) async fn meet(options: &Options) -> io::Result<Nodes> {
        let (mut shared, mut streams) = (None, BTreeMap::new());
        if options.nnodes > 1 {
            let secret = Secret::from_environment()?;
            streams = match options.node() {
                0 => gather(options, &secret).await?,
                _ => [(0, join(options, &secret).await?)].into(),
            };
            let address = streams.values().next().map(TcpStream::local_addr).transpose()?;
            shared = address.map(|address| (secret, address.ip().to_canonical()));
        }
        let (sender, inbox) = mpsc::unbounded_channel();
        let (mut lines, mut readers) = (BTreeMap::new(), JoinSet::new());
        for (node, stream) in streams {
            let ((mut reader, writer), sender) = (stream.into_split(), sender.clone());
            lines.insert(node, writer);
            readers.spawn(async move {
                loop {
                    let news = control::read_async(&mut reader, control::MESSAGE_BYTES).await;
                    let is_last = news.is_err();
                    if sender.send((node, news)).is_err() || is_last {
                        return;
                    }
                }
            });
        }
        Ok(Nodes { shared, is_broken: false, lines, inbox, _readers: readers })
    }

    /// The next news and the node that it came through, or why that node has no more.
    pub(crate) async fn hear(&mut self) -> Option<(usize, io::Result<News>)> {
        self.inbox.recv().await.inspect(|(_, news)| {
            self.is_broken |= matches!(news, Err(_) | Ok(News::Ended(_, Ending::Lost(_))))
        })
    }

    /// Tells the other nodes, but for the one that it came from.
    pub(crate) async fn tell(&mut self, news: &News, from: Option<usize>) {
        for (_, line) in self.lines.iter_mut().filter(|(node, _)| Some(**node) != from) {
            // The line's reader reports a failure.
            let _ = control::write_async(line, news).await;
        }
    }
}

/// Node 0's part. It then frees the port, which becomes the program's `MASTER_PORT`.
async fn gather(options: &Options, secret: &Secret) -> io::Result<BTreeMap<usize, TcpStream>> {
    let (name, port) = options.master();
    let is_ipv6 = (name, port).to_socket_addrs().is_ok_and(|mut all| all.all(|it| it.is_ipv6()));
    let any =
        if is_ipv6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    let listener = TcpListener::bind((any, port)).await;
    let listener = listener.map_err(context(format!("cannot listen on --master-port {port}")))?;
    let (mut streams, limit) = (BTreeMap::new(), options.timeout());
    let admit_all = async {
        let mut door = Door::new(listener, secret.clone());
        while streams.len() + 1 < options.nnodes {
            let Guest { mut stream, role: Role::Node, index: node } = door.next().await else {
                continue;
            };
            net::expect_answers(&stream, stream.peer_addr()?.ip(), limit)?;
            let terms: Terms = control::read_async(&mut stream, HELLO_BYTES).await?;
            let (own, earlier) = (Terms::of(options), streams.insert(node, stream));
            if terms.job != own.job {
                return Err(control::invalid(format!("nodes 0 and {node} differ in --rdzv-id")));
            } else if terms != own {
                return Err(control::invalid(format!(
                    "node {node} has {terms}, but node 0 has {own}"
                )));
            } else if let Some(stream) = earlier {
                streams.insert(0, stream);
                return Err(control::invalid(format!("two nodes have --node-rank {node}")));
            }
        }
        Ok(())
    };
    let outcome = timeout(limit, admit_all).await.unwrap_or_else(|_| {
        let absent = (1..options.nnodes).find(|node| !streams.contains_key(node)).unwrap_or(0);
        Err(io::Error::other(format!("node {absent} has not come to port {port} after {limit:?}")))
    });
    let reply =
        outcome.as_ref().map_or_else(|it| Order::Refused(it.to_string()), |()| Order::Noted);
    for stream in streams.values_mut() {
        // A node that has left is found out by its line's reader.
        let _ = control::write_async(stream, &reply).await;
    }
    outcome.map(|()| streams)
}

/// Another node's part. Node 0 may be the last to start, and have no name until it does.
async fn join(options: &Options, secret: &Secret) -> io::Result<TcpStream> {
    let ((name, port), began) = (options.master(), Instant::now());
    let doing = || context(format!("cannot join node 0 at {name}:{port}"));
    let mut stream = loop {
        let addresses = (name, port).to_socket_addrs().map(Vec::from_iter);
        match addresses.and_then(|all| net::dial(&all, secret, Role::Node, options.node())) {
            Ok(stream) => break stream,
            Err(cause)
                if cause.kind() == ErrorKind::Other || began.elapsed() > options.timeout() =>
            {
                return Err(doing()(cause));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    };
    net::expect_answers(&stream, stream.peer_addr()?.ip(), options.timeout())?;
    control::write(&mut stream, &Terms::of(options)).map_err(doing())?;
    control::first_order(&mut stream).map_err(doing())?;
    stream.set_nonblocking(true)?;
    TcpStream::from_std(stream)
}

impl Terms {
    fn of(options: &Options) -> Terms {
        Terms {
            nnodes: options.nnodes,
            nproc: options.nproc,
            max_restarts: options.max_restarts,
            job: crc32fast::hash(options.torchrun.rdzv_id.as_bytes()),
        }
    }
}

impl std::fmt::Display for Terms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Terms { nnodes, nproc, max_restarts, .. } = self;
        write!(f, "--nnodes {nnodes} --nproc {nproc} --max-restarts {max_restarts}")
    }
}
