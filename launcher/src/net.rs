//! Reaching a door on this host or another, and noticing when that host falls silent.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::net::sockopt;

use crate::context;
use crate::control::Role;
use crate::door::{HELLO_TIMEOUT, Secret};

/// This host's IPv4 addresses that another host might reach.
pub(crate) fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let all = if_addrs::get_if_addrs().map_err(context("cannot list this host's addresses"))?;
    Ok(all.iter().map(|it| it.ip()).filter(|ip| ip.is_ipv4() && !ip.is_loopback()).collect())
}

/// Which of a host's addresses to try from this one. Hosts can have some in common, such as that of
/// a container bridge; with all in common, this is that host.
pub(crate) fn worth_trying(addresses: &[SocketAddr], own: &[IpAddr]) -> Vec<SocketAddr> {
    let foreign = addresses.iter().copied().filter(|address| !own.contains(&address.ip()));
    match (Vec::from_iter(foreign), addresses.first()) {
        (none, Some(first)) if none.is_empty() => vec![(Ipv4Addr::LOCALHOST, first.port()).into()],
        (foreign, _) => foreign,
    }
}

/// Gets through a door at whichever of its addresses answers first.
pub(crate) fn dial(
    addresses: &[SocketAddr],
    secret: &Secret,
    role: Role,
    index: usize,
) -> io::Result<TcpStream> {
    let (sender, answers) = mpsc::channel();
    for &address in addresses {
        let sender = sender.clone();
        let connect = move || _ = sender.send(TcpStream::connect_timeout(&address, HELLO_TIMEOUT));
        thread::Builder::new().spawn(connect)?;
    }
    drop(sender);
    let enter = |mut stream: TcpStream| {
        stream.set_nodelay(true)?;
        // A launcher on this host is there for sure, but may be suspended.
        let is_remote = !stream.peer_addr()?.ip().is_loopback();
        stream.set_read_timeout(is_remote.then_some(3 * HELLO_TIMEOUT))?;
        secret.knock(&mut stream, role, index)?;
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

/// Has the connection fail once the peer's host has not answered for `limit`. Its kernel answers
/// for it, so a process that is slow or suspended is left alone.
pub(crate) fn expect_answers(socket: impl AsFd, peer: IpAddr, limit: Duration) -> io::Result<()> {
    if peer.is_loopback() {
        return Ok(());
    }
    let interval = Duration::from_secs((limit.as_secs() / 8).clamp(1, 10));
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, interval)?;
    sockopt::set_tcp_keepintvl(&socket, interval)?;
    // The last answer may have come a whole interval before the silence began.
    let milliseconds =
        limit.max(interval).saturating_add(interval).as_millis().min(i32::MAX as u128);
    Ok(sockopt::set_tcp_user_timeout(&socket, milliseconds as u32)?)
}

/// Whether a connection ended because the far host fell silent, and not because a process ended.
pub(crate) fn is_cut(cause: &io::Error) -> bool {
    use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_both_hosts_have_is_not_tried() {
        let [bridge, launcher, other, loopback] =
            ["172.17.0.1", "10.0.0.1", "10.0.0.2", "127.0.0.1"]
                .map(|ip| SocketAddr::new(ip.parse().unwrap(), 5));
        assert_eq!(worth_trying(&[bridge, launcher], &[bridge.ip(), other.ip()]), [launcher]);
        assert_eq!(worth_trying(&[bridge, launcher], &[bridge.ip(), launcher.ip()]), [loopback]);
    }
}
