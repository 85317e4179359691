//! Optimizers, parameter groups, clipping and learning-rate schedules.
//!
//! Optimizer state lies as its parameter does, so a sharded model has sharded state. The manual's
//! page `optimizers.md` has examples.

mod adamw;
mod checks;
mod clip;
mod groups;
mod muon;
mod optimizer;
mod pattern;
mod rates;
mod schedule;
mod sgd;
mod tensors;

pub use adamw::AdamW;
pub use clip::{clip_factor, global_norm};
pub use groups::Groups;
pub use muon::{Matrix, Muon, RateAdjustment};
pub use optimizer::{Optimizer, Settings, step};
pub use rates::Rates;
pub use schedule::Schedule;
pub use sgd::Sgd;
pub use tensors::{Tensors, parameters};
