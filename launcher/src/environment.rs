//! The variables that a rank is started with.

use std::io;
use std::net::{Ipv4Addr, TcpListener};

use clap::ValueEnum;

use crate::error::context;
use crate::options::{Backend, Options};
use crate::{hosts, rank, trace};

/// The same for all ranks, from one start or restart to the next.
pub(crate) fn master_port(options: &Options) -> io::Result<u16> {
    if options.nnodes > 1 || options.master_port.is_some() {
        return Ok(options.master().1);
    }
    // Left free for programs that hold their own rendezvous there, as PyTorch does.
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(context("no free port"))?;
    Ok(free.local_addr()?.port())
}

/// The watchdog adds the compute threads, which depend on its host.
pub(crate) fn of(
    rank: usize,
    options: &Options,
    restarts: usize,
    master_port: u16,
) -> Vec<(String, String)> {
    let master = match &options.master_addr {
        None if options.has_remote_watchdogs() => hosts::public_name(&options.hosts[0]),
        _ => options.master().0.into(),
    };
    let variables = [
        ("RANK", rank.to_string()),
        ("LOCAL_RANK", (rank % options.nproc).to_string()),
        ("WORLD_SIZE", options.size().to_string()),
        ("LOCAL_WORLD_SIZE", options.nproc.to_string()),
        ("MASTER_ADDR", master),
        ("MASTER_PORT", master_port.to_string()),
        ("OARLOCK_RESTARTS", restarts.to_string()),
        (rank::TIMEOUT, options.timeout().as_secs_f64().to_string()),
        (rank::TERMINAL, u8::from(rank == 0 && rank::has_terminal()).to_string()),
        (rank::NEEDS_GPU, u8::from(options.backend == Backend::Nccl).to_string()),
    ];
    // NCCL refuses two ranks on one GPU, unless they appear to be on different hosts.
    let as_a_host = [
        ("NCCL_HOSTID", format!("oarlock-rank-{rank}")),
        ("NCCL_NET", "Socket".into()),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
    ];
    let as_a_host = as_a_host.into_iter().filter(|_| rank::shares_gpus());
    let threads = options.threads.map(|threads| (rank::THREADS, threads.to_string()));
    let trace = options.trace.as_deref().map(trace::variable);
    let order = options.sum_order.and_then(|order| order.to_possible_value());
    let order = order.map(|order| (rank::SUM_ORDER, order.get_name().into()));
    let variables = variables.into_iter().chain(as_a_host).chain(threads).chain(order);
    variables.map(|(name, value)| (name.into(), value)).chain(trace).collect()
}
