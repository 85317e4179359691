//! What Linux offers for keeping hold of processes.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Has the kernel kill the command's process when the thread that spawns it ends.
pub(crate) fn die_with_parent(command: &mut Command) {
    let parent = process::getpid();
    let ask = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the request.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
    };
    // SAFETY: between fork and exec, the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(ask) };
}

/// Kills and reaps every descendant of a subreaper, which inherits each in turn as its parent dies.
pub(crate) fn kill_descendants() {
    // One that has changed its user cannot be killed.
    let deadline = Instant::now() + Duration::from_secs(1);
    while let Ok(reaped) = process::wait(WaitOptions::NOHANG)
        && Instant::now() < deadline
    {
        if reaped.is_none() {
            kill_children(std::process::id());
            thread::sleep(Duration::from_millis(1));
        }
    }
}

pub(crate) fn kill_children(parent: u32) {
    children(parent).for_each(|child| _ = process::kill_process(child, Signal::KILL));
}

pub(crate) fn ignore(signal: Signal) {
    // SAFETY: this installs no handler, so no code of ours runs in a signal's context.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_IGN) };
}

/// Ends this process as if the signal had no handler. It is safe within one.
pub(crate) fn die_of(signal: Signal) {
    // SAFETY: this installs no handler, so no code of ours runs in a signal's context.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
    let _ = process::kill_process(process::getpid(), signal);
}

pub(crate) fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    (status.lines().find_map(|line| line.strip_prefix("SigIgn:")))
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

fn children(parent: u32) -> impl Iterator<Item = Pid> {
    let parent = parent.to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The fields are: id, name in brackets, state, parent.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        (str::from_utf8(after_name).ok()?.split_whitespace().nth(1)? == parent).then_some(pid)
    })
}
