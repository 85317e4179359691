//! Signs that this process is getting on with its work, which keep time-outs from running.
//!
//! They belong to the process and not to a [`World`](crate::World), since a download or a tokenizer
//! has none. No result depends on them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

static COUNT: AtomicU64 = AtomicU64::new(0);
static WORKING: AtomicUsize = AtomicUsize::new(0);

/// Tells the job that this rank has made progress, so that its time-out starts again.
///
/// Oarlock's own work does this. Call it now and then from code of your own that may take longer
/// than `launch --timeout`. It is as cheap as an atomic addition, and any thread may call it.
pub fn report_progress() {
    COUNT.fetch_add(1, Relaxed);
}

/// Rises with each report.
pub fn count() -> u64 {
    COUNT.load(Relaxed)
}

/// Work that is known to end. While this lives, the process makes progress whenever it computes,
/// reads or writes. Elsewhere that proves nothing, since a loop may be stuck.
#[must_use]
pub struct Working(());

impl Working {
    /// The work ends when the result is dropped.
    pub fn start() -> Working {
        WORKING.fetch_add(1, Relaxed);
        Working(())
    }

    /// Whether any thread has such work.
    pub fn is_under_way() -> bool {
        WORKING.load(Relaxed) > 0
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        WORKING.fetch_sub(1, Relaxed);
        report_progress();
    }
}
