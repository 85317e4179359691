//! How `mpirun` reaches the other nodes of a job with `--nnodes`, with no ssh.
//!
//! Node 0 runs `mpirun`, and gives it `launch` as its remote shell. That passes the command of MPI's
//! daemon through node 0 to the launcher of the node in question, which runs it.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;

use crate::control::{self, Role};
use crate::error::invalid;
use crate::rendezvous;

/// The hidden option that makes `launch` a remote shell. A host and a command follow it.
pub(crate) const FLAG: &str = "--remote-shell";

const HOST_PREFIX: &str = "oarlock-node-";

/// What `mpirun` calls a node. The real names may not resolve, or may all be one host.
pub(crate) fn host_name(node: usize) -> String {
    if node == 0 { "localhost".into() } else { format!("{HOST_PREFIX}{node}") }
}

pub(crate) fn run(host: &OsString, words: &[OsString]) -> io::Result<()> {
    let node = host.to_str().and_then(|host| host.strip_prefix(HOST_PREFIX)?.parse().ok());
    let node = node.ok_or_else(|| invalid(format!("{} is not a node", host.display())))?;
    let (mut launcher, _) = rendezvous::connect(Role::RemoteShell, node)?;
    control::write(&mut launcher, &words.join(" ".as_ref()).as_bytes())
}
