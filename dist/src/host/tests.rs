//! What the collectives send, on links that count it and pretend to join several hosts.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use oarlock_core::spmd::{Combine, Communicator, Site};
use oarlock_kernels::{Array, Device};

use super::shm::Segment;
use super::*;

const PACKET_BYTES: usize = 16 << 10;
const SITES: [Site; 3] = [Location::caller(), Location::caller(), Location::caller()];

/// What one rank has sent.
#[derive(Default)]
struct Sent {
    packets: AtomicUsize,
    remote_bytes: AtomicUsize,
}

struct Counting {
    link: Box<dyn Link>,
    hosts: Vec<usize>,
    sent: Arc<Sent>,
}

impl Link for Counting {
    fn properties(&self) -> Properties {
        let (inner, hosts) = (self.link.properties(), self.hosts.clone());
        let depth = inner.window as usize;
        Properties { hosts, packet_bytes: PACKET_BYTES, one_step_ranks: 4, depth, ..inner }
    }

    fn try_send(&mut self, to: usize, signature: &Signature, payload: &[u8]) -> Result<bool> {
        assert!(payload.len() <= PACKET_BYTES);
        let count = usize::from(self.link.try_send(to, signature, payload)?);
        self.sent.packets.fetch_add(count, Relaxed);
        if self.hosts[to] != self.hosts[self.link.properties().rank] {
            self.sent.remote_bytes.fetch_add(count * payload.len(), Relaxed);
        }
        Ok(count == 1)
    }

    fn is_flushed(&mut self, to: usize) -> Result<bool> {
        self.link.is_flushed(to)
    }

    fn poll(&mut self, from: usize) -> Result<bool> {
        self.link.poll(from)
    }

    fn packet(&self, from: usize) -> (&Signature, &[u8]) {
        self.link.packet(from)
    }

    fn consume(&mut self, from: usize) {
        self.link.consume(from);
    }

    fn is_gone(&mut self, peer: usize) -> Result<bool> {
        self.link.is_gone(peer)
    }

    fn post_status(&mut self, words: &[u64]) -> Result<()> {
        self.link.post_status(words)
    }

    fn read_status(&mut self, peer: usize, words: &mut [u64]) -> Result<()> {
        self.link.read_status(peer, words)
    }

    fn idle(&mut self, waited: Duration) -> Result<()> {
        self.link.idle(waited)
    }
}

/// Runs a rank on each of these hosts, and returns their results.
fn on_hosts<T: Send>(hosts: &[usize], body: impl Fn(&Group, &Sent) -> T + Sync) -> Vec<T> {
    let segment = Segment::private(hosts.len()).unwrap();
    let run = |rank| {
        let sent = Arc::<Sent>::default();
        let link = Counting { link: segment.link(rank), hosts: hosts.into(), sent: sent.clone() };
        let timeout = Duration::from_secs(60);
        let result = body(&Group::world(Box::new(link), Device::cpu(1).unwrap(), timeout), &sent);
        segment.mark_gone(rank);
        result
    };
    thread::scope(|scope| {
        let ranks = Vec::from_iter((0..hosts.len()).map(|rank| scope.spawn(move || run(rank))));
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn vector(group: &Group, values: impl Iterator<Item = f32>) -> Array {
    let values = Vec::from_iter(values);
    Array::from_slice(group.device(), &values, &[values.len()]).unwrap()
}

fn values(array: Result<Array>) -> Vec<f32> {
    array.unwrap().to_vec().unwrap()
}

#[test]
fn the_messages_of_a_small_collective_grow_as_the_logarithm_of_the_ranks() {
    // Four times the ranks take three messages more.
    for (ranks, per_host, most) in [(4, 4, 3), (16, 16, 6), (64, 64, 9), (16, 1, 6), (16, 4, 9)] {
        on_hosts(&Vec::from_iter((0..ranks).map(|rank| rank / per_host)), |group, sent| {
            let (me, site, ones) = (group.rank(), SITES[0], vec![1; ranks]);
            let check = |what| {
                let packets = sent.packets.swap(0, Relaxed);
                assert!(packets <= most, "{packets} messages in {what} of {ranks} ranks");
            };
            let all = || vector(group, (0..ranks).map(|index| (index * me) as f32));
            let sums = Vec::from_iter((0..ranks).map(|it| (it * ranks * (ranks - 1) / 2) as f32));
            assert_eq!(values(group.all_reduce(all(), Combine::Sum, site)), sums);
            check("an all-reduce");
            assert_eq!(values(group.reduce_scatter(&all(), &ones, site)), [sums[me]]);
            check("a reduce-scatter");
            let gathered = group.all_gather(&vector(group, [sums[me]].into_iter()), &ones, site);
            assert_eq!(values(gathered), sums);
            check("an all-gather");
            assert!(group.any(me == 2, site).unwrap() && sent.packets.swap(0, Relaxed) <= most);
            group.barrier(site).unwrap();
            check("a barrier");
            group.agree(Kind::AllGather, DType::F32, 1 << 30, &ones, site).unwrap();
            check("a handshake");
        });
    }
}

const LAYOUTS: [&[usize]; 7] = [
    &[0, 1],
    &[0, 0, 1, 1],
    &[0, 1, 0, 1, 0, 1],
    &[5, 5, 5, 2],
    &[0, 1, 2, 3, 4],
    &[0, 1, 1, 2, 2, 2, 2, 2, 0],
    &[0; 7],
];

fn term(rank: usize, index: usize) -> f32 {
    ((index * 16 + rank) as f32).sin() * 1e3
}

#[test]
fn sums_of_any_size_add_each_host_and_then_the_hosts() {
    for (hosts, length) in LAYOUTS.into_iter().flat_map(|it| [0, 3, 700, 120_011].map(|n| (it, n)))
    {
        let ranks = hosts.len();
        let firsts = (0..ranks).filter(|&rank| !hosts[..rank].contains(&hosts[rank]));
        let sum = |index| {
            let on_host = |first| (0..ranks).filter(move |&rank| hosts[rank] == hosts[first]);
            firsts.clone().map(|it| on_host(it).map(|rank| term(rank, index)).sum::<f32>()).sum()
        };
        let sums: Vec<f32> = (0..length).map(sum).collect();
        // Later pieces are longer, and the first few may be empty.
        let edge = |rank: usize| length * rank.pow(2) / ranks.pow(2);
        let counts = Vec::from_iter((0..ranks).map(|rank| edge(rank + 1) - edge(rank)));
        on_hosts(hosts, |group, _| {
            let (me, site) = (group.rank(), SITES[0]);
            let terms = |rank| vector(group, (0..length).map(|index| term(rank, index)));
            assert!(values(group.all_reduce(terms(me), Combine::Sum, site)) == sums);
            let piece = group.reduce_scatter(&terms(me), &counts, site).unwrap();
            assert!(values(group.all_gather(&piece, &counts, site)) == sums);
            for root in [0, ranks / 2, ranks - 1] {
                assert!(values(group.broadcast(terms(me), root, site)) == values(Ok(terms(root))));
            }
        });
    }
}

#[test]
fn data_crosses_between_two_hosts_once() {
    for hosts in [&[0, 0, 1, 1][..], &[0, 1, 0, 1, 0, 1], &[0, 0, 0, 0, 1, 1, 1, 1]] {
        let (ranks, length) = (hosts.len(), 120_000);
        let counts = vec![length / ranks; ranks];
        let sent = on_hosts(hosts, |group, sent| {
            let (data, site) = (|length| vector(group, (0..length).map(|it| it as f32)), SITES[0]);
            let bytes = |result: Result<Array>| result.map(|_| sent.remote_bytes.swap(0, Relaxed));
            [
                bytes(group.all_reduce(data(length), Combine::Sum, site)),
                bytes(group.all_reduce(data(100), Combine::Sum, site)),
                bytes(group.reduce_scatter(&data(length), &counts, site)),
                bytes(group.all_gather(&data(length / ranks), &counts, site)),
                bytes(group.broadcast(data(length), 0, site)),
            ]
            .map(Result::unwrap)
        });
        for (host, broadcast) in [(0, length), (1, 0)] {
            let of_host = || sent.iter().zip(hosts).filter(|it| *it.1 == host);
            let floats: [usize; 5] =
                std::array::from_fn(|call| of_host().map(|it| it.0[call] / 4).sum());
            assert_eq!(floats, [length, 100, length / 2, length / 2, broadcast]);
        }
    }
}

#[track_caller]
fn assert_names_both(error: &Error, [a, b]: [Site; 2]) {
    let message = error.message();
    let named = message.contains(&a.to_string()) && message.contains(&b.to_string());
    assert!(named && message.starts_with("ranks disagree: "), "{message}");
}

#[test]
fn all_of_sixteen_ranks_get_both_lines_of_a_disagreement() {
    for (per_host, length) in [(16, 1), (16, 100_000), (4, 1), (4, 100_000)] {
        let hosts = Vec::from_iter((0..16).map(|rank| rank / per_host));
        let errors = on_hosts(&hosts, |group, _| {
            let (length, site) = if group.rank() == 6 { (length, SITES[1]) } else { (1, SITES[0]) };
            group
                .all_reduce(vector(group, (0..length).map(|_| 1.0)), Combine::Sum, site)
                .unwrap_err()
        });
        errors.iter().for_each(|error| assert_names_both(error, [SITES[0], SITES[1]]));
    }
}

/// Runs a graph whose calls have these sizes, and returns how many of them took a handshake.
fn run_graph(group: &Group, sent: &Sent, id: usize, sizes: &[usize]) -> Result<usize> {
    group.enter_graph(id);
    let handshakes = sizes.iter().try_fold(0, |handshakes, &size| {
        let site = SITES[usize::from(size == 0)];
        group.agree(Kind::AllGather, DType::F32, size, &[], site)?;
        Ok(handshakes + sent.packets.swap(0, Relaxed).min(1))
    });
    group.leave_graph();
    handshakes
}

#[test]
fn a_graph_that_runs_again_takes_one_handshake_unless_it_changes() {
    on_hosts(&[0; 6], |group, sent| {
        // Each rank has its own names for the graphs.
        let run =
            |id: usize, sizes: &[_]| run_graph(group, sent, id + group.rank(), sizes).unwrap();
        let (step, other) = ([1, 2, 3, 2, 3, 4], [1, 5, 6]);
        assert_eq!([run(10, &step), run(20, &other)], [6, 3]);
        assert_eq!([run(10, &step), run(20, &other), run(10, &step)], [1, 1, 1]);
        // A loop that runs longer and then shorter, and a size that changes.
        assert_eq!(run(10, &[1, 2, 3, 2, 3, 2, 3, 4]), 3);
        assert_eq!(run(10, &[1, 2, 3, 4]), 2);
        assert_eq!(run(10, &[1, 7, 3, 4]), 3);
        // One rank makes the same calls in a graph that is new to it.
        assert_eq!(run(if group.rank() == 4 { 30 } else { 20 }, &other), 3);
        assert_eq!(run(20, &other), 1);
        group.barrier(SITES[0]).unwrap();
    });
}

#[test]
fn a_rank_that_leaves_the_agreed_sequence_is_found_with_both_lines() {
    for how in ["another call", "another group", "a receive"] {
        let errors = on_hosts(&[0; 6], |group, sent| {
            let me = group.rank();
            let half = group.sub_group(&[me / 3 * 3, me / 3 * 3 + 1, me / 3 * 3 + 2])?;
            run_graph(group, sent, 1, &[1, 2, 3])?;
            run_graph(group, sent, 1, if me == 4 { &[1] } else { &[1, 2, 3] })?;
            match (me, how) {
                (4, "another call") => drop(run_graph(group, sent, 1, &[0])?),
                (4, "another group") => half.barrier(SITES[1])?,
                (4, _) => drop(group.exchange(DType::U8, &[], &[(0, 1)], SITES[1])?),
                _ => {}
            }
            group.barrier(SITES[2])
        });
        // The ranks that went ahead know where they were. The one behind may see their later line.
        for error in errors.into_iter().map(Result::unwrap_err) {
            let is_later = how != "another call" && error.message().contains(&SITES[2].to_string());
            assert_names_both(&error, [SITES[if is_later { 2 } else { 0 }], SITES[1]]);
        }
    }
}
