//! Which of a group's ranks share a host.

/// The members of a group, host by host. Hosts are in the order of their first members.
pub(super) struct Topology {
    pub hosts: Vec<Host>,
    /// This rank's host, and its place there.
    pub host: usize,
    pub place: usize,
    /// On each host, the rank that acts for this one. On its own host, that is this rank.
    pub proxies: Vec<usize>,
    /// The first rank of each host.
    pub leaders: Vec<usize>,
}

/// The members on one host, in the group's order.
#[derive(Default)]
pub(super) struct Host {
    /// Their ranks in the job.
    pub ranks: Vec<usize>,
    /// Their ranks in the group.
    pub members: Vec<usize>,
}

impl Topology {
    /// This rank is `members[me]`. `hosts` has a number for the host of each rank in the job.
    pub(super) fn new(members: &[usize], me: usize, hosts: &[usize]) -> Topology {
        let (mut found, mut own) = (Vec::<Host>::new(), (0, 0));
        for (member, &rank) in members.iter().enumerate() {
            let known = found.iter().position(|host| hosts[host.ranks[0]] == hosts[rank]);
            let host = known.unwrap_or(found.len());
            found.resize_with(found.len().max(host + 1), Host::default);
            if member == me {
                own = (host, found[host].ranks.len());
            }
            found[host].ranks.push(rank);
            found[host].members.push(member);
        }
        let (host, place) = own;
        let proxies = found.iter().map(|it| it.ranks[place % it.ranks.len()]).collect();
        let leaders = found.iter().map(|it| it.ranks[0]).collect();
        Topology { hosts: found, host, place, proxies, leaders }
    }

    /// This rank's host.
    pub(super) fn local(&self) -> &Host {
        &self.hosts[self.host]
    }

    pub(super) fn remote(&self) -> impl Iterator<Item = &Host> {
        others(&self.hosts, self.host).map(|(_, host)| host)
    }

    /// The other ranks of this host, with their places there.
    pub(super) fn local_peers(&self) -> impl Iterator<Item = (usize, usize)> {
        others(&self.local().ranks, self.place).map(|(place, &rank)| (place, rank))
    }

    /// Whether there are several hosts, each with equally many ranks.
    pub(super) fn is_grid(&self) -> bool {
        self.hosts.len() > 1 && self.remote().all(|it| it.ranks.len() == self.local().ranks.len())
    }

    /// The most ranks that meet in one phase of a collective: those of a host, or one of each.
    pub(super) fn width(&self) -> usize {
        self.hosts.iter().map(|host| host.ranks.len()).fold(self.hosts.len(), usize::max)
    }
}

/// The items but for `own`, with their indices. Each rank starts at its successor, so that they do
/// not all send to the same one at once.
pub(super) fn others<T>(items: &[T], own: usize) -> impl Iterator<Item = (usize, &T)> {
    (own + 1..items.len()).chain(0..own).map(|index| (index, &items[index]))
}
