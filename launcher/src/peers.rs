//! A connection between every two ranks, for a job on several hosts without MPI.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{io, thread};

use crate::control::{self, Order, Role};
use crate::error::{context, invalid};
use crate::rendezvous::{self, Connection, Rendezvous, Secret};

/// Each rank connects to the lower ranks and accepts the higher ones. Its own entry is empty.
pub(crate) fn connect(
    launcher: &mut TcpStream,
    rank: usize,
    host: IpAddr,
    timeout: Duration,
) -> io::Result<Vec<Option<TcpStream>>> {
    let secret = Secret::from_environment()?;
    let listener =
        TcpListener::bind((host, 0)).map_err(context(format!("cannot listen on {host}")))?;
    control::write(launcher, &listener.local_addr()?)?;
    let addresses = match control::read(launcher)? {
        Order::Peers(addresses) if rank < addresses.len() => addresses,
        Order::Exited(peer) => {
            return Err(io::Error::other(format!(
                "rank {peer} has exited without joining the job"
            )));
        }
        _ => return Err(invalid("the launcher's reply names no peers")),
    };
    let (server_secret, size) = (secret.clone(), addresses.len());
    // On its own thread, it can have a runtime whether or not the program has one.
    let callers = thread::Builder::new().spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(answer(listener, server_secret, rank, size, timeout))
    })?;
    let call = |(peer, &address)| {
        (rendezvous::dial(&[address], &secret, Role::Peer, rank).map(Some))
            .map_err(context(format!("rank {rank} cannot reach rank {peer} at {address}")))
    };
    let mut streams =
        addresses[..rank].iter().enumerate().map(call).collect::<io::Result<Vec<_>>>()?;
    streams.push(None);
    streams.extend(callers.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))?);
    Ok(streams)
}

async fn answer(
    listener: TcpListener,
    secret: Secret,
    rank: usize,
    size: usize,
    limit: Duration,
) -> io::Result<Vec<Option<TcpStream>>> {
    listener.set_nonblocking(true)?;
    let mut server = Rendezvous::new(tokio::net::TcpListener::from_std(listener)?, secret);
    let mut streams = Vec::from_iter((rank + 1..size).map(|_| None));
    while let Some(absent) = streams.iter().position(Option::is_none) {
        let Ok(Connection { stream, role, index }) =
            tokio::time::timeout(limit, server.accept()).await
        else {
            let peer = rank + 1 + absent;
            return Err(io::Error::other(format!(
                "rank {rank} timed out after {limit:?} waiting for rank {peer} to connect"
            )));
        };
        if role == Role::Peer && (rank + 1..size).contains(&index) {
            streams[index - rank - 1] = Some(stream.into_std()?);
        }
    }
    Ok(streams)
}
