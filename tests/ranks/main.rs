//! Tests that run on several ranks, as threads and as processes under `launch`.

mod collectives;
mod failures;
mod gpus;
mod harness;
mod launch;
mod stop;
mod trace;
