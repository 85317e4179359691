//! The options that only torchrun has: those that `launch` accepts, and advice for the rest.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Args, ValueEnum};

use crate::rank::parse_count;

#[derive(Args)]
#[command(next_help_heading = "As in torchrun")]
pub(crate) struct Torchrun {
    /// Run on this host alone, and ignore --rdzv-endpoint
    #[arg(long)]
    pub standalone: bool,

    /// Node 0's address and port; overrides --master-addr and --master-port
    #[arg(long, value_name = "HOST[:PORT]", alias = "rdzv_endpoint", value_parser = parse_endpoint)]
    rdzv_endpoint: Option<Endpoint>,

    /// With either, the nodes meet at node 0, and each needs its --node-rank
    #[arg(long, value_name = "NAME", alias = "rdzv_backend", default_value = "static")]
    rdzv_backend: RendezvousBackend,

    /// The job's name, which must be the same on all nodes
    #[arg(long, value_name = "ID", alias = "rdzv_id", default_value = "none")]
    pub rdzv_id: String,

    /// Run PROGRAM itself, as launch always does
    #[arg(long, alias = "no_python")]
    no_python: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum RendezvousBackend {
    Static,
    C10d,
}

#[derive(Clone)]
struct Endpoint {
    host: String,
    port: Option<u16>,
}

const PYTHON: &str = "give the interpreter as the program, as in `launch --nproc 2 python -m name`";
const OUTPUT: &str = "all output is shown with its rank, and --log-dir keeps a copy of each rank's";
const GRACE: &str = "ranks that are asked to stop are killed only by a second signal";

/// torchrun's other options, and what to know instead.
const LACKING: [(&[&str], &str); 11] = [
    (&["-m", "--module", "--run-path", "--start-method"], PYTHON),
    (&["-r", "--redirects", "-t", "--tee", "--local-ranks-filter", "--logs-specs"], OUTPUT),
    (&["--log-line-prefix-template", "--role", "--event-log-handler"], OUTPUT),
    (&["--duplicate-stdout-filters", "--duplicate-stderr-filters"], OUTPUT),
    (&["--rdzv-conf", "--exit-barrier-timeout"], "--timeout says how long anything is waited for"),
    (&["--monitor-interval"], "a rank's end is seen at once"),
    (&["--local-addr"], "a node listens on the address from which it reaches node 0"),
    (&["--numa-binding"], "start the program through numactl"),
    (&["--signals-to-handle", "--shutdown-timeout"], GRACE),
    (&["--virtual-local-rank"], "each rank picks its own GPU among those that it sees"),
    (&["--print-completion"], "see --help"),
];

impl Torchrun {
    /// Node 0's address and port, if `--rdzv-endpoint` gives them. Port 0 asks for any free one.
    pub(crate) fn master(&self) -> Option<(String, Option<u16>)> {
        let Endpoint { host, port } = self.rdzv_endpoint.clone().filter(|_| !self.standalone)?;
        let usual = match self.rdzv_backend {
            RendezvousBackend::Static => 29500,
            RendezvousBackend::C10d => 29400,
        };
        Some((host, Some(port.unwrap_or(usual)).filter(|&port| port != 0)))
    }
}

/// Why an argument is not known, if torchrun has it.
pub(crate) fn refusal(error: &clap::Error) -> Option<String> {
    let (ErrorKind::UnknownArgument, Some(ContextValue::String(given))) =
        (error.kind(), error.get(ContextKind::InvalidArg))
    else {
        return None;
    };
    let name = given.replace('_', "-");
    let (_, instead) = LACKING.iter().find(|(names, _)| names.contains(&&*name))?;
    Some(format!("launch does not have torchrun's {given}: {instead}"))
}

/// `N`, or `N:N`.
pub(crate) fn parse_nodes(text: &str) -> Result<usize, &'static str> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (parse_count(least)?, parse_count(most)?) {
        (least, most) if least == most => Ok(least),
        _ => Err("a job is not elastic: give one number of nodes"),
    }
}

/// An IPv6 address may stand in brackets.
pub(crate) fn parse_host(text: &str) -> Result<String, &'static str> {
    let host = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
    Ok(host.into())
}

fn parse_endpoint(text: &str) -> Result<Endpoint, &'static str> {
    const EXPECTED: &str = "expected HOST or HOST:PORT, with an IPv6 address in brackets";
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().map_err(|_| EXPECTED)?)),
        None => (text, None),
    };
    if host.is_empty() || host.contains(':') && !host.starts_with('[') {
        return Err(EXPECTED);
    }
    Ok(Endpoint { host: parse_host(host)?, port })
}
