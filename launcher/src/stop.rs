//! A rank's side of a request to stop, for programs that save before they exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;
use std::{io, thread};

use crate::control::{self, Order, Role};
use crate::{process, rank, rendezvous, signals};

/// Whether this process has been asked to stop, by a signal or by its launcher.
pub struct StopFlag(Arc<AtomicBool>);

impl StopFlag {
    /// From now on, the first SIGTERM, SIGINT or SIGUSR1 only raises the flag. The second kills.
    pub fn watch() -> io::Result<StopFlag> {
        let raised = Arc::new(AtomicBool::new(false));
        catch_signals(&raised)?;
        // The launcher sends a message and not a signal. A signal would count twice when a
        // scheduler signals both processes, and would end a shell script that wraps this program.
        if let Some(rank) = rank::launched_as()? {
            let (mut connection, _) = rendezvous::connect(Role::StopListener, rank)?;
            let raised = raised.clone();
            let listen = move || {
                while let Ok(Order::Stop) = control::read(&mut connection) {
                    raised.store(true, SeqCst);
                }
            };
            thread::Builder::new().name("oarlock-stop".into()).spawn(listen)?;
        }
        Ok(StopFlag(raised))
    }

    /// Whether a request has come.
    pub fn is_raised(&self) -> bool {
        self.0.load(SeqCst)
    }
}

fn catch_signals(raised: &Arc<AtomicBool>) -> io::Result<()> {
    const NEVER: u64 = u64::MAX;
    let (start, first) = (Instant::now(), Arc::new(AtomicU64::new(NEVER)));
    for signal in signals::STOPS {
        let (raised, first) = (raised.clone(), first.clone());
        let handler = move || {
            let now = start.elapsed().as_micros() as u64;
            let since = now.saturating_sub(first.fetch_min(now, SeqCst));
            if since > signals::ECHO.as_micros() as u64 {
                process::die_of(signal);
            }
            raised.store(true, SeqCst);
        };
        // SAFETY: the handler only reads the clock, uses atomics and raises a signal, all of which
        // are allowed in a signal's context.
        unsafe { signal_hook_registry::register(signal.as_raw(), handler) }?;
    }
    Ok(())
}
