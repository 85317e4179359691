//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::GpusFor;
use crate::rank::{DEFAULT_TIMEOUT, cores, parse_count, parse_seconds};

/// Starts the ranks of a job, passes on their output, and ends them all when one fails.
#[derive(Parser)]
#[command(
    name = "launch",
    version,
    override_usage = "launch --nproc N [OPTIONS] PROGRAM [ARGS]...\n       \
                      launch --nproc N [OPTIONS] --example NAME [-- ARGS...]"
)]
pub(crate) struct Options {
    /// Ranks on this host; `auto` is one for each GPU, or else for each core
    #[arg(long = "nproc", value_name = "N", value_parser = parse_ranks)]
    #[arg(visible_alias = "nproc-per-node", alias = "nproc_per_node")]
    ranks: Ranks,

    /// Set by `fit_to_host`.
    #[arg(skip)]
    pub nproc: usize,

    /// What carries tensors between ranks
    #[arg(long, value_enum, default_value = "auto")]
    pub backend: Backend,

    /// Compute threads for each rank [default: the cores divided among the ranks]
    #[arg(long, value_name = "K", value_parser = parse_count)]
    threads: Option<usize>,

    /// Build this cargo example (release), and start it in place of PROGRAM
    #[arg(long, value_name = "NAME")]
    pub example: Option<String>,

    /// Cargo features for --example; `mpi` is added when the back end needs it
    #[arg(long, value_name = "F", requires = "example")]
    pub features: Vec<String>,

    /// Start all ranks again after a failure, up to K times
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub max_restarts: usize,

    /// How long ranks may wait for one that makes no progress [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,

    /// Also write each rank's output to DIR/rank-N.log
    #[arg(long, value_name = "DIR")]
    pub log_dir: Option<PathBuf>,

    /// Write all ranks' kernels and transfers to FILE, as one timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// Log what the launcher itself does
    #[arg(long)]
    pub verbose: bool,

    /// Any executable, looked for beside `launch` and then on PATH, and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present = "example")]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Backend {
    /// The best for this job: shm on one host, or nccl if the program runs on GPUs
    Auto,
    /// Shared memory
    Shm,
    /// MPI, through mpirun; the program needs the cargo feature `mpi`
    Mpi,
    /// NCCL, with one GPU for each rank
    Nccl,
}

#[derive(Clone, Copy)]
enum Ranks {
    Auto,
    Exactly(usize),
}

/// More ranks than this on one host is a slip of the finger, and would swamp it.
const MAX_RANKS: usize = 1024;

impl Options {
    /// Settles the number of ranks, and fails early if they need GPUs that the host lacks.
    pub(crate) fn fit_to_host(&mut self, gpus_for: GpusFor) -> Result<(), String> {
        self.nproc = match (self.ranks, self.backend) {
            (Ranks::Exactly(ranks), _) => ranks,
            (Ranks::Auto, Backend::Shm) => cores(),
            (Ranks::Auto, _) => gpus_for(1).unwrap_or_else(|_| cores()),
        };
        if self.backend == Backend::Nccl {
            gpus_for(self.nproc)?;
        }
        Ok(())
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads.unwrap_or((cores() / self.nproc).max(1))
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}

fn parse_ranks(text: &str) -> Result<Ranks, String> {
    if text == "auto" {
        return Ok(Ranks::Auto);
    }
    (parse_count(text).ok())
        .filter(|&ranks| ranks <= MAX_RANKS)
        .map(Ranks::Exactly)
        .ok_or(format!("expected `auto` or a number from 1 to {MAX_RANKS}"))
}
