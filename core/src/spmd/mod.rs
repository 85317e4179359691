//! One program, many ranks: choosing placements and moving data between them.

mod communicator;

pub use crate::error::Site;
pub use communicator::{Combine, Communicator};
