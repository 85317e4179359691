//! Tests that run on several ranks, as threads and as processes under `launch`.

mod collectives;
mod failures;
mod harness;
mod launch;
mod trace;
