//! What Linux offers for tracking and ending processes.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{self, Signal, WaitOptions};
use sysinfo::{Process, ProcessRefreshKind, RefreshKind, System};

/// Makes the kernel kill the command's process when the thread that spawns it ends.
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
    let all = all();
    all.iter().flat_map(|all| children(all, parent)).for_each(|child| _ = child.kill());
}

pub(crate) fn ignore(signal: Signal) {
    // SAFETY: this installs no handler, so no code of ours runs in a signal's context.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_IGN) };
}

/// Ends this process as if the signal had no handler. A signal handler may call it.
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

/// The host's processes as they are now.
pub(crate) fn all() -> Option<System> {
    let details = ProcessRefreshKind::nothing().without_tasks().with_cpu();
    System::new_with_specifics(RefreshKind::nothing().with_processes(details)).ok()
}

pub(crate) fn children(all: &System, parent: u32) -> impl Iterator<Item = &Process> {
    all.processes().values().filter(move |it| it.parent() == Some(sysinfo::Pid::from_u32(parent)))
}

/// The processor time of this process, less that of this thread. `/proc` rounds both to 10 ms.
pub(crate) fn time_of_other_threads() -> Duration {
    let read = |clock| {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a live local.
        unsafe { libc::clock_gettime(clock, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    let own = read(libc::CLOCK_THREAD_CPUTIME_ID);
    read(libc::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(own)
}
