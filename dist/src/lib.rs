//! Joining a job, and the communicators between its ranks.
//!
//! A program calls [`init`] once. A test calls [`run_on_threads`].

mod host;
mod init;
mod plan;
mod threads;

pub use init::{Device, init, on_terminal};
pub use plan::Plan;
pub use threads::run_on_threads;
