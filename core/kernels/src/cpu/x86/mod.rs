//! The few loops that the compiler cannot vectorise well, written for AVX2 with FMA.

mod philox;
mod transpose;

pub(super) use philox::philox_blocks;
pub(super) use transpose::transpose;

/// Floats in a vector of AVX2.
const LANES: usize = 8;

/// Whether the processor can run this module's functions.
pub(super) fn available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}
