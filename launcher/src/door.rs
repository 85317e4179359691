//! How the two ends of a connection prove that they hold the job's secret, without sending it.
//!
//! Both must: a keeper runs whatever the far end tells it to.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bincode::{Decode, Encode};
use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::control::{self, Role};

/// The variable that holds the job's secret.
pub(crate) const SECRET: &str = "OARLOCK_SECRET";

/// How long a stranger may hold a connection.
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// The most that a stranger can have read.
pub(crate) const HELLO_BYTES: usize = 256;
/// Beyond this many connections that have yet to say hello, more wait to be accepted.
const MOST_STRANGERS: usize = 256;

/// A program may have been built with another release than its launcher.
const VERSION: u32 = 2;

/// It has no `Debug` or `Display`, so that no log can show it.
#[derive(Clone)]
pub(crate) struct Secret(Arc<str>);

/// A listening socket that hands over only the holders of a secret.
pub(crate) struct Door {
    listener: TcpListener,
    secret: Secret,
    strangers: JoinSet<io::Result<Guest>>,
}

pub(crate) struct Guest {
    pub stream: TcpStream,
    pub role: Role,
    /// Its rank, or its node's.
    pub index: usize,
}

type Nonce = [u8; 16];
type Proof = [u8; 32];

/// The caller's reply to the door's nonce. The door replies with its own proof, and its version.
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
            _ => Err(control::invalid(format!("{SECRET} is not set"))),
        }
    }

    /// For the environment of the job's processes.
    pub(crate) fn reveal(&self) -> &str {
        &self.0
    }

    /// Gets through the door at the far end of `stream`, if that holds this secret too.
    pub(crate) fn knock(
        &self,
        stream: &mut (impl Read + Write),
        role: Role,
        index: usize,
    ) -> io::Result<()> {
        let (theirs, nonce) = (control::read(stream)?, nonce()?);
        let proof = self.prove("guest", theirs, nonce);
        control::write(stream, &Hello { nonce, proof, version: VERSION, role, index })?;
        let denied = || io::Error::other(format!("its {SECRET} is not the same"));
        match control::read::<(Proof, u32)>(stream) {
            Ok((proof, _)) if !is_same(proof, self.prove("door", theirs, nonce)) => Err(denied()),
            Ok((_, version)) => check_version(version),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(denied()),
            Err(cause) => Err(cause),
        }
    }

    async fn admit(self, mut stream: TcpStream) -> io::Result<Guest> {
        stream.set_nodelay(true)?;
        let nonce = nonce()?;
        control::write_async(&mut stream, &nonce).await?;
        let hello: Hello = control::read_async(&mut stream, HELLO_BYTES).await?;
        if !is_same(hello.proof, self.prove("guest", nonce, hello.nonce)) {
            return Err(control::invalid("wrong secret"));
        }
        let proof = self.prove("door", nonce, hello.nonce);
        control::write_async(&mut stream, &(proof, VERSION)).await?;
        check_version(hello.version)?;
        Ok(Guest { stream, role: hello.role, index: hello.index })
    }

    fn prove(&self, side: &str, door: Nonce, guest: Nonce) -> Proof {
        HMAC::mac([&door, &guest, side.as_bytes()].concat(), self.0.as_bytes())
    }
}

impl Door {
    pub(crate) fn new(listener: TcpListener, secret: Secret) -> Door {
        Door { listener, secret, strangers: JoinSet::new() }
    }

    /// Waits for the next holder of the secret. Giving up the wait loses nobody.
    pub(crate) async fn next(&mut self) -> Guest {
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if self.strangers.len() < MOST_STRANGERS => {
                    let Ok((stream, _)) = accepted else {
                        // Out of descriptors, most likely; strangers give theirs back in time.
                        sleep(Duration::from_millis(50)).await;
                        continue;
                    };
                    let admitted = timeout(HELLO_TIMEOUT, self.secret.clone().admit(stream));
                    self.strangers.spawn(async { admitted.await? });
                }
                Some(Ok(admitted)) = self.strangers.join_next() => match admitted {
                    Ok(guest) => return guest,
                    Err(cause) => tracing::debug!(%cause, "dropped a connection"),
                }
            }
        }
    }
}

fn nonce() -> io::Result<Nonce> {
    let mut random = Nonce::default();
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(random)
}

/// Takes as long wherever they differ.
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
    use std::net::{Ipv4Addr, TcpStream};

    use super::*;

    /// Runs `visit` with the address of a door, and returns the index of the first guest.
    async fn first_guest(visit: fn(&dyn Fn() -> TcpStream, &Secret)) -> usize {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, secret) = (listener.local_addr().unwrap(), Secret::random().unwrap());
        let mut door = Door::new(listener, secret.clone());
        let visitor = tokio::task::spawn_blocking(move || {
            let connect = || TcpStream::connect(address).unwrap();
            visit(&connect, &secret);
            secret.knock(&mut connect(), Role::Rank, 7).unwrap();
        });
        let guest = timeout(HELLO_TIMEOUT / 2, door.next()).await;
        drop(door);
        visitor.await.unwrap();
        guest.unwrap().index
    }

    #[tokio::test]
    async fn only_a_holder_of_the_secret_gets_in() {
        let guest = first_guest(|connect, secret| {
            let _silent = connect();
            for other in ["", &secret.reveal()[1..], Secret::random().unwrap().reveal()] {
                let error = Secret(other.into()).knock(&mut connect(), Role::Rank, 0).unwrap_err();
                assert_eq!(error.to_string(), "its OARLOCK_SECRET is not the same");
            }
            let mut oversized = connect();
            oversized.write_all(&(HELLO_BYTES as u64 + 1).to_le_bytes()).unwrap();
            oversized.read_to_end(&mut Vec::new()).unwrap();
        });
        assert_eq!(guest.await, 7);
    }

    #[tokio::test]
    async fn a_proof_serves_once_and_for_one_release() {
        let guest = first_guest(|connect, secret| {
            let (mut first, mut second, nonce) = (connect(), connect(), [0; 16]);
            let proof = secret.prove("guest", control::read(&mut first).unwrap(), nonce);
            let hello = |version| Hello { nonce, proof, version, role: Role::Rank, index: 0 };
            for (stream, version) in [(&mut second, VERSION), (&mut first, VERSION + 1)] {
                control::write(stream, &hello(version)).unwrap();
                stream.read_to_end(&mut Vec::new()).unwrap();
            }
        });
        assert_eq!(guest.await, 7);
    }

    #[test]
    fn a_door_without_the_secret_is_not_believed_and_does_not_learn_it() {
        let (mut guest, mut door) = std::os::unix::net::UnixStream::pair().unwrap();
        control::write(&mut door, &Nonce::default()).unwrap();
        control::write(&mut door, &(Proof::default(), VERSION)).unwrap();
        let secret = Secret::random().unwrap();
        let error = secret.knock(&mut guest, Role::Keeper, 0).unwrap_err();
        assert!(error.to_string().contains("not the same"), "{error}");
        drop(guest);
        let mut heard = Vec::new();
        door.read_to_end(&mut heard).unwrap();
        assert!(!heard.is_empty() && !String::from_utf8_lossy(&heard).contains(secret.reveal()));
    }
}
