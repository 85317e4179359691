//! How a job's processes connect. Both ends prove that they hold the job's secret, without sending
//! it. The server must too, because a watchdog runs whatever command the server gives it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bincode::{Decode, Encode};
use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::control::{self, ADDRESS, Order, Role};
use crate::error::{context, invalid};
use crate::net;

/// The variable that holds the job's secret.
pub(crate) const SECRET: &str = "OARLOCK_SECRET";

/// How long a client may take to authenticate.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest message that is read from a client before it has authenticated.
pub(crate) const HELLO_BYTES: usize = 256;
/// While this many handshakes are in progress, no more connections are accepted.
const MAX_HANDSHAKES: usize = 256;

/// A program may have been built with another release than its launcher.
const VERSION: u32 = 2;
/// What each end adds to its proof. These are part of the protocol.
const CLIENT: &str = "guest";
const SERVER: &str = "door";

/// It has no `Debug` or `Display`, so that no log can show it.
#[derive(Clone)]
pub(crate) struct Secret(Arc<str>);

/// A listening socket that accepts only clients that hold the secret.
pub(crate) struct Rendezvous {
    listener: TcpListener,
    secret: Secret,
    handshakes: JoinSet<io::Result<Connection>>,
}

/// An authenticated client.
pub(crate) struct Connection {
    pub stream: tokio::net::TcpStream,
    pub role: Role,
    /// Its rank, or its node rank.
    pub index: usize,
}

type Nonce = [u8; 16];
type Proof = [u8; 32];

/// The client's reply to the server's nonce. The server answers with its own proof and version.
#[derive(Debug, Encode, Decode)]
pub(crate) struct Hello {
    nonce: Nonce,
    proof: Proof,
    version: u32,
    role: Role,
    index: usize,
}

impl Secret {
    pub(crate) fn random() -> io::Result<Secret> {
        Ok(Secret(format!("{:032x}", u128::from_le_bytes(nonce()?)).into()))
    }

    pub(crate) fn from_environment() -> io::Result<Secret> {
        match std::env::var(SECRET) {
            Ok(secret) if !secret.is_empty() => Ok(Secret(secret.into())),
            _ => Err(invalid(format!("{SECRET} is not set"))),
        }
    }

    /// For the environment of the job's processes.
    pub(crate) fn reveal(&self) -> &str {
        &self.0
    }

    /// The client's side of the handshake. It fails unless the server holds this secret too.
    fn authenticate(
        &self,
        stream: &mut (impl Read + Write),
        role: Role,
        index: usize,
    ) -> io::Result<()> {
        let (theirs, nonce) = (control::read(stream)?, nonce()?);
        let proof = self.prove(CLIENT, theirs, nonce);
        control::write(stream, &Hello { nonce, proof, version: VERSION, role, index })?;
        let denied = || io::Error::other(format!("its {SECRET} is not the same"));
        match control::read::<(Proof, u32)>(stream) {
            Ok((proof, _)) if !is_same(proof, self.prove(SERVER, theirs, nonce)) => Err(denied()),
            Ok((_, version)) => check_version(version),
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => Err(denied()),
            Err(cause) => Err(cause),
        }
    }

    /// The server's side of the handshake.
    async fn admit(self, mut stream: tokio::net::TcpStream) -> io::Result<Connection> {
        stream.set_nodelay(true)?;
        let nonce = nonce()?;
        control::write_async(&mut stream, &nonce).await?;
        let hello: Hello = control::read_async(&mut stream, HELLO_BYTES).await?;
        if !is_same(hello.proof, self.prove(CLIENT, nonce, hello.nonce)) {
            return Err(invalid("wrong secret"));
        }
        let proof = self.prove(SERVER, nonce, hello.nonce);
        control::write_async(&mut stream, &(proof, VERSION)).await?;
        check_version(hello.version)?;
        Ok(Connection { stream, role: hello.role, index: hello.index })
    }

    fn prove(&self, side: &str, server: Nonce, client: Nonce) -> Proof {
        HMAC::mac([&server, &client, side.as_bytes()].concat(), self.0.as_bytes())
    }
}

impl Rendezvous {
    pub(crate) fn new(listener: TcpListener, secret: Secret) -> Rendezvous {
        Rendezvous { listener, secret, handshakes: JoinSet::new() }
    }

    /// Waits for the next authenticated client. Cancelling the wait loses no connection.
    pub(crate) async fn accept(&mut self) -> Connection {
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if self.handshakes.len() < MAX_HANDSHAKES => {
                    let Ok((stream, _)) = accepted else {
                        // Most likely out of descriptors, which come back as handshakes time out.
                        sleep(Duration::from_millis(50)).await;
                        continue;
                    };
                    let admitted = timeout(HANDSHAKE_TIMEOUT, self.secret.clone().admit(stream));
                    self.handshakes.spawn(async { admitted.await? });
                }
                Some(Ok(admitted)) = self.handshakes.join_next() => match admitted {
                    Ok(connection) => return connection,
                    Err(cause) => tracing::debug!(%cause, "dropped a connection"),
                }
            }
        }
    }
}

/// Opens a connection to the launcher that the environment names, and returns its first order.
pub(crate) fn connect(role: Role, rank: usize) -> io::Result<(TcpStream, Order)> {
    let list = std::env::var(ADDRESS).map_err(|_| invalid(format!("{ADDRESS} is not set")))?;
    let secret = Secret::from_environment()?;
    let reach = || {
        let addresses = list.split(',').map(str::parse).collect::<Result<Vec<SocketAddr>, _>>();
        let mut addresses = addresses.map_err(invalid)?;
        if addresses.iter().any(|address| !address.ip().is_loopback()) {
            addresses = net::worth_trying(&addresses, &net::own_addresses()?);
        }
        dial(&addresses, &secret, role, rank)
    };
    let mut stream = reach().map_err(context(format!("cannot reach the launcher at {list}")))?;
    let order = control::first_order(&mut stream)?;
    Ok((stream, order))
}

/// Connects and authenticates at whichever of a server's addresses answers first.
pub(crate) fn dial(
    addresses: &[SocketAddr],
    secret: &Secret,
    role: Role,
    index: usize,
) -> io::Result<TcpStream> {
    let (sender, answers) = mpsc::channel();
    for &address in addresses {
        let sender = sender.clone();
        let connect =
            move || _ = sender.send(TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT));
        thread::Builder::new().spawn(connect)?;
    }
    drop(sender);
    let enter = |mut stream: TcpStream| {
        stream.set_nodelay(true)?;
        // A launcher on this host may be suspended, so it gets no time limit.
        let is_remote = !stream.peer_addr()?.ip().is_loopback();
        stream.set_read_timeout(is_remote.then_some(3 * HANDSHAKE_TIMEOUT))?;
        secret.authenticate(&mut stream, role, index)?;
        stream.set_read_timeout(None)?;
        Ok(stream)
    };
    let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
    for answer in answers {
        match answer.and_then(enter) {
            Ok(stream) => return Ok(stream),
            // A refusal says more than an address that leads nowhere.
            Err(_) if failure.kind() == ErrorKind::Other => {}
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

fn nonce() -> io::Result<Nonce> {
    let mut random = Nonce::default();
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(random)
}

/// Compares in constant time.
fn is_same(a: Proof, b: Proof) -> bool {
    std::hint::black_box(a.iter().zip(b).fold(0, |bits, (x, y)| bits | (x ^ y))) == 0
}

fn check_version(version: u32) -> io::Result<()> {
    match version {
        VERSION => Ok(()),
        _ => Err(io::Error::other("it comes from another release of Oarlock")),
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Runs `visit` against a new server, and returns the index of the first client admitted.
    async fn first_admitted(visit: fn(&dyn Fn() -> TcpStream, &Secret)) -> usize {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, secret) = (listener.local_addr().unwrap(), Secret::random().unwrap());
        let mut server = Rendezvous::new(listener, secret.clone());
        let visitor = tokio::task::spawn_blocking(move || {
            let connect = || TcpStream::connect(address).unwrap();
            visit(&connect, &secret);
            secret.authenticate(&mut connect(), Role::Rank, 7).unwrap();
        });
        let client = timeout(HANDSHAKE_TIMEOUT / 2, server.accept()).await;
        drop(server);
        visitor.await.unwrap();
        client.unwrap().index
    }

    #[tokio::test]
    async fn only_a_holder_of_the_secret_gets_in() {
        let client = first_admitted(|connect, secret| {
            let _silent = connect();
            for other in ["", &secret.reveal()[1..], Secret::random().unwrap().reveal()] {
                let error =
                    Secret(other.into()).authenticate(&mut connect(), Role::Rank, 0).unwrap_err();
                assert_eq!(error.to_string(), "its OARLOCK_SECRET is not the same");
            }
            let mut oversized = connect();
            oversized.write_all(&(HELLO_BYTES as u64 + 1).to_le_bytes()).unwrap();
            oversized.read_to_end(&mut Vec::new()).unwrap();
        });
        assert_eq!(client.await, 7);
    }

    #[tokio::test]
    async fn a_proof_serves_once_and_for_one_release() {
        let client = first_admitted(|connect, secret| {
            let (mut first, mut second, nonce) = (connect(), connect(), [0; 16]);
            let proof = secret.prove(CLIENT, control::read(&mut first).unwrap(), nonce);
            let hello = |version| Hello { nonce, proof, version, role: Role::Rank, index: 0 };
            for (stream, version) in [(&mut second, VERSION), (&mut first, VERSION + 1)] {
                control::write(stream, &hello(version)).unwrap();
                stream.read_to_end(&mut Vec::new()).unwrap();
            }
        });
        assert_eq!(client.await, 7);
    }

    #[test]
    fn a_server_without_the_secret_is_not_believed_and_does_not_learn_it() {
        let (mut client, mut server) = std::os::unix::net::UnixStream::pair().unwrap();
        control::write(&mut server, &Nonce::default()).unwrap();
        control::write(&mut server, &(Proof::default(), VERSION)).unwrap();
        let secret = Secret::random().unwrap();
        let error = secret.authenticate(&mut client, Role::Watchdog, 0).unwrap_err();
        assert!(error.to_string().contains("not the same"), "{error}");
        drop(client);
        let mut heard = Vec::new();
        server.read_to_end(&mut heard).unwrap();
        assert!(!heard.is_empty() && !String::from_utf8_lossy(&heard).contains(secret.reveal()));
    }
}
