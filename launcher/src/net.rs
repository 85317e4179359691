//! A host's addresses, and noticing when another host stops answering.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;

use crate::error::context;

/// This host's IPv4 addresses that another host might reach.
pub(crate) fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let all = if_addrs::get_if_addrs().map_err(context("cannot list this host's addresses"))?;
    Ok(all.iter().map(|it| it.ip()).filter(|ip| ip.is_ipv4() && !ip.is_loopback()).collect())
}

/// Which of a host's addresses to try from this one. An address that both have, such as that of a
/// container bridge, is left out. If all are shared, it is the same host, and loopback is used.
pub(crate) fn worth_trying(addresses: &[SocketAddr], own: &[IpAddr]) -> Vec<SocketAddr> {
    let foreign = addresses.iter().copied().filter(|address| !own.contains(&address.ip()));
    match (Vec::from_iter(foreign), addresses.first()) {
        (none, Some(first)) if none.is_empty() => vec![(Ipv4Addr::LOCALHOST, first.port()).into()],
        (foreign, _) => foreign,
    }
}

/// Makes the connection fail once the peer's host has not answered for `limit`. The kernel there
/// answers the probes, so a process that is slow or suspended does not time out.
pub(crate) fn set_keepalive(socket: impl AsFd, peer: IpAddr, limit: Duration) -> io::Result<()> {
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
pub(crate) fn is_unreachable(cause: &io::Error) -> bool {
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
