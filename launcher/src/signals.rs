//! The signals that the launcher passes on to the ranks.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::process;

pub(crate) const FORWARDED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

/// Those that a program can take as a request to save and stop.
pub(crate) const STOPS: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::USR1];

/// A signal this soon after the first is the same one again: `timeout`, for one, signals both its
/// child and its process group.
pub(crate) const ECHO: Duration = Duration::from_millis(20);

/// Catches the forwarded signals from now on.
pub(crate) fn catch() -> io::Result<mpsc::UnboundedReceiver<Signal>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    for kind in FORWARDED {
        // Under `nohup`, the ranks must inherit the ignoring.
        if kind == Signal::HUP && process::is_ignored(kind) {
            continue;
        }
        let (mut arrivals, sender) = (signal(SignalKind::from_raw(kind.as_raw()))?, sender.clone());
        tokio::spawn(async move {
            let mut last: Option<Instant> = None;
            while arrivals.recv().await.is_some() {
                let is_echo = last.replace(Instant::now()).is_some_and(|at| at.elapsed() < ECHO);
                if !is_echo && sender.send(kind).is_err() {
                    break;
                }
            }
        });
    }
    Ok(receiver)
}

/// Whether the sender wants the job to end. The two user signals mean what the program makes of them.
pub(crate) fn asks_to_stop(signal: Signal) -> bool {
    signal != Signal::USR1 && signal != Signal::USR2
}

pub(crate) fn name(number: u8) -> String {
    let name = match i32::from(number) {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        libc::SIGUSR1 => "SIGUSR1",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGUSR2 => "SIGUSR2",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGTERM => "SIGTERM",
        _ => return format!("signal {number}"),
    };
    format!("signal {number} ({name})")
}
