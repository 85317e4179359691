//! The few loops that the compiler cannot vectorise well, written for AVX2 with FMA.

mod philox;
mod rows;
mod transpose;

pub(super) use philox::philox_blocks;
pub(super) use rows::copy_short_rows;
pub(super) use transpose::transpose;

use super::isa::{self, Level};

/// Floats in a vector of AVX2.
const LANES: usize = 8;

/// Whether this module's functions may run.
pub(super) fn available() -> bool {
    isa::level() >= Level::Avx2
}
