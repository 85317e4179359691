//! Every CUDA kernel against the CPU's, on GPU 0 or on the emulator.
//!
//! `OARLOCK_EMULATED_GPUS=2 cargo test -p oarlock-kernels --features emulator --test cuda`

mod attention;
mod batches;
mod device;
mod elementwise;
mod experts;
mod fused;
mod images;
mod index;
mod matmul;
mod reduce;
mod sparse_attention;
mod streams;
mod support;
