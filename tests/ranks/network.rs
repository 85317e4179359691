//! Two hosts on one machine: network namespaces with a cable between them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::harness::{launcher, run, wait_until};

/// Addresses set aside for examples. Nothing but the cable leaves either namespace.
pub const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

/// Runs its arguments on the host that the first names.
const ENTER: &str = r#"#!/bin/sh
exec ip netns exec "$1" unshare -u sh -c 'hostname "$1"; shift; exec "$@"' sh "$@"
"#;

/// Stands in for ssh: a shell reads the words again, in another folder and a bare environment.
/// No signal gets from one host to the other, and with the cable cut it hangs.
const SSH: &str = r#"#!/bin/sh
host=$1; shift; cd /
setsid env -i PATH="$PATH" TMPDIR="$TMPDIR" "${0%/*}/enter" "$host" sh -c "$*" &
wait $!; status=$?
ip -n "$host" link show cable | grep -q "state DOWN" && exec sleep 600
exit $status
"#;

pub struct Network {
    pub names: [String; 2],
    pub folder: TempDir,
}

impl Network {
    /// Or else a notice that the test was skipped.
    pub fn new() -> Option<Network> {
        static NETWORKS: AtomicUsize = AtomicUsize::new(0);
        let id = format!("oarlock-{}-{}", process::id(), NETWORKS.fetch_add(1, Ordering::Relaxed));
        let names = ["a", "b"].map(|host| format!("{id}-{host}"));
        let network = Network { names, folder: TempDir::new().unwrap() };
        for (name, script) in [("enter", ENTER), ("remote-shell", SSH)] {
            let path = network.folder.path().join(name);
            fs::write(&path, script).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
        }
        let [a, b] = &network.names;
        let made = [format!("netns add {a}"), format!("netns add {b}")]
            .into_iter()
            .chain([format!("-n {a} link add cable type veth peer name cable netns {b}")])
            .try_for_each(|arguments| ip(&arguments).map(drop));
        made.inspect_err(|why| oarlock_skip::skip(format!("no network namespaces: {why}"))).ok()?;
        for (name, address) in network.names.iter().zip(ADDRESSES) {
            ip(&format!("-n {name} address add {address}/24 dev cable")).unwrap();
            ip(&format!("-n {name} link set cable up")).unwrap();
            ip(&format!("-n {name} link set lo up")).unwrap();
        }
        let is_up = || ip(&format!("-n {a} link show cable")).unwrap().contains("state UP");
        wait_until("the cable is up", is_up);
        Some(network)
    }

    /// `launch` on one of the hosts.
    pub fn launch_on(&self, host: usize, options: &str) -> Command {
        let mut command = Command::new(self.folder.path().join("enter"));
        command.arg(&self.names[host]).arg(launcher()).args(options.split_whitespace());
        command.current_dir(&self.folder).env("TMPDIR", self.folder.path());
        command.env("OMPI_MCA_plm_rsh_agent", self.folder.path().join("remote-shell"));
        command
    }

    /// The bytes that each host has sent through the cable, with all headers.
    #[cfg(feature = "mpi")]
    pub fn bytes_sent(&self) -> [u64; 2] {
        self.names.each_ref().map(|name| {
            let text = ip(&format!("-n {name} -json -stats link show cable")).unwrap();
            let links: serde_json::Value = serde_json::from_str(&text).unwrap();
            links[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
        })
    }

    /// From now on, packets vanish and neither host is told.
    pub fn cut(&self) {
        ip(&format!("-n {} link set cable down", self.names[1])).unwrap();
    }

    pub fn pids(&self) -> Vec<String> {
        let lists = self.names.iter().filter_map(|name| ip(&format!("netns pids {name}")).ok());
        lists.collect::<String>().lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        wait_until("both hosts are empty", || self.pids().is_empty());
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for pid in self.pids().iter().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        self.names.iter().for_each(|name| _ = ip(&format!("netns delete {name}")));
    }
}

fn ip(arguments: &str) -> Result<String, String> {
    let job = run(Command::new("env").arg("ip").args(arguments.split(' ')));
    if job.status == Some(0) { Ok(job.stdout) } else { Err(job.stderr.trim().into()) }
}
