//! A training loop for any model: planning, the compiled step, validation, metrics, checkpoints and
//! resuming.
//!
//! ```
//! use oarlock::nn::{Init, Linear, Params};
//! use oarlock::optim::Schedule;
//! use oarlock::train::Trainer;
//! use oarlock::{Key, Layout, Plan, Tensor};
//!
//! let model = |plan: &Plan| {
//!     Linear::new(&Params::random(plan, Key::new(0)), &[4], &[4], Init::Normal(0.1))
//! };
//! let batches = |index: u64, rows: &Layout| rows.normal(Key::new(1).at(index), [16, 4]);
//! // The sum of the squared errors, and how many there are.
//! let loss = |model: &Linear, x: &Tensor, _: Option<Key>| {
//!     let errors = (model.forward(x)? - x)?;
//!     Ok((errors.sum_of_squares()?, x.mesh().replicated().scalar(16 * 4)?))
//! };
//!
//! oarlock::run_on_threads(2, |world| {
//!     let mut trainer = Trainer::builder(&world, model, batches, loss)
//!         .plan(Plan::new(&world.mesh([("data", 2)])?).data("data")?)
//!         .schedule(Schedule::constant(0.05, 0))
//!         .steps(40)
//!         .build()?;
//!     trainer.run()?;
//!     assert!(trainer.evaluate([batches(99, &trainer.plan().batch())])?.loss < 0.1);
//!     Ok(())
//! })?;
//! # Ok::<(), oarlock::Error>(())
//! ```
//!
//! The manual's page `own-model.md` has a whole program.

mod builder;
mod driven;
mod evaluate;
mod figures;
mod fingerprint;
mod frozen;
mod log;
mod metrics;
mod placement;
mod record;
mod recovery;
mod report;
mod settings;
mod start;
mod stepper;
mod tensorboard;
mod trainer;
mod utilisation;

pub(crate) use builder::Format;
pub use builder::TrainerBuilder;
pub(crate) use driven::Start;
pub use evaluate::evaluate;
pub use figures::{Evaluation, Step};
pub(crate) use frozen::Frozen;
pub(crate) use record::{Record, changes, differences, plain};
pub use trainer::Trainer;
