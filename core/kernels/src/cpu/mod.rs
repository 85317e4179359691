//! The host's processor as a back end.
//!
//! Kernels are loops over slices of `f32`, `f64` or `i64`, which the compiler vectorises. A
//! [`Line`](view::Line) turns any dtype and stride into such slices, a block at a time, so each
//! kernel is compiled three times at most.

mod activation;
mod adamw;
mod allocator;
mod arena;
mod attention;
mod chain;
mod channels;
mod conv;
mod copy;
mod cross_entropy;
mod elementwise;
mod index;
mod isa;
mod math;
mod matmul;
mod memory;
mod norm;
mod number;
mod pool;
mod random;
mod reduce;
mod rotation;
mod simd;
mod threads;
mod view;
mod walk;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::{Arc, Mutex};

use self::allocator::Allocator;
pub use self::allocator::trim_heap;
pub use self::memory::{MemoryPool, memory_pools};
use self::number::{with_float, with_number};
use self::threads::Threads;
use crate::backend::{Backend, delegate};
use crate::lock;
use crate::ops::{Convolution, Residual};
use crate::{
    Array, Attention, Binary, Chain, Distribution, Divisor, Dropout, Fault, MemoryUse, Norm,
    Reduction, Result, Scalar, Side, Stream, Unary, Update, Window, Windows,
};

const NAME: &str = "cpu";

pub(crate) struct Cpu {
    allocator: Allocator,
    threads: Threads,
    fault: Mutex<Option<Fault>>,
}

impl Cpu {
    pub(crate) fn open(threads: usize) -> Result<Arc<dyn Backend>> {
        isa::choice()?;
        let threads = Threads::new(threads)?;
        Ok(Arc::new(Cpu { allocator: Allocator::new(), threads, fault: Mutex::new(None) }))
    }

    fn record(&self, fault: Fault) {
        lock(&self.fault).get_or_insert(fault);
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        NAME.into()
    }

    fn is_host(&self) -> bool {
        true
    }

    fn threads(&self) -> usize {
        self.threads.count()
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_fault(&self) -> Result<Option<Fault>> {
        Ok(lock(&self.fault).take())
    }

    fn memory_use(&self) -> MemoryUse {
        self.allocator.memory_use()
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(memory::least(|pool| pool.free_bytes))
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.allocator.allocate(bytes)
    }

    fn release(&self, address: usize, bytes: usize) {
        self.allocator.release(address, bytes);
    }

    fn upload(&self, data: &[u8], out: &Array) -> Result<()> {
        // SAFETY: `out` is contiguous, as long as `data`, and this call's alone.
        unsafe { data.as_ptr().copy_to_nonoverlapping(out.address() as *mut u8, data.len()) };
        Ok(())
    }

    fn download(&self, source: &Array, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(source.host_bytes()?);
        Ok(())
    }

    fn iota(&self, start: i64, out: &Array) -> Result<()> {
        copy::iota(start, out);
        Ok(())
    }

    fn dropout(&self, dropout: &Dropout, x: &Array, out: &Array) -> Result<()> {
        with_number!(x.dtype, T => random::dropout::<T>(self, dropout, x, out))
    }

    fn unary(&self, op: Unary, x: &Array, out: &Array) -> Result<()> {
        with_number!(x.dtype, T => elementwise::unary::<T>(self, op, x, out))
    }

    fn binary(&self, op: Binary, xy: [&Array; 2], tag: u32, out: &Array) -> Result<()> {
        with_number!(xy[0].dtype, T => elementwise::binary::<T>(self, op, xy, tag, out))
    }

    fn chain(&self, chain: &Chain, inputs: &[Array], outs: &[Array]) -> Result<()> {
        with_float!(chain.number(), T => chain::chain::<T>(self, chain, inputs, outs))
    }

    fn cross_entropies(
        &self,
        classes: Window,
        ignored: i64,
        logits: &Array,
        per_row: [&Array; 2],
        out: &Array,
    ) -> Result<()> {
        let labels = (classes, ignored);
        with_float!(out.dtype, T => cross_entropy::losses::<T>(self, labels, logits, per_row, out));
        Ok(())
    }

    fn select(&self, inputs: [&Array; 3], out: &Array) -> Result<()> {
        with_number!(out.dtype, T => elementwise::select::<T>(self, inputs, out))
    }

    fn reduce(&self, op: Reduction, x: &Array, out: &Array) -> Result<()> {
        with_number!(x.dtype, T => reduce::reduce::<T>(self, op, x, out))
    }

    fn cumsum(&self, x: &Array, out: &Array) -> Result<()> {
        with_number!(x.dtype, T => reduce::cumsum::<<T as number::Number>::Wide>(self, x, out))
    }

    fn top_k(&self, x: &Array, out: &Array) -> Result<()> {
        with_number!(x.dtype, T => reduce::top_k::<<T as number::Number>::Wide>(self, x, out))
    }

    fn argsort(&self, descending: bool, x: &Array, out: &Array) -> Result<()> {
        with_number!(x.dtype, T => reduce::argsort::<<T as number::Number>::Wide>(self, descending, x, out))
    }

    fn scatter_add(
        &self,
        window: Window,
        indices: &Array,
        values: &Array,
        out: &Array,
    ) -> Result<()> {
        with_number!(out.dtype, T => index::scatter_add::<T>(self, window, indices, values, out))
    }

    fn sum_rows(&self, source: &Array, indices: &Array, out: &Array) -> Result<()> {
        with_number!(out.dtype, T => index::sum_rows::<T>(self, source, indices, out))
    }

    delegate! {
        fill(value: Scalar, out: &Array) => copy::fill;
        copy(source: &Array, out: &Array) => copy::copy;
        random(distribution: Distribution, stream: &Stream, out: &Array) => random::random;
        sum_of_squares(arrays: &[Array], out: &Array) => reduce::sum_of_squares_of_all;
        normalizers(x: &Array, out: &Array) => reduce::normalizers;
        gather(window: Window, source: &Array, indices: &Array, out: &Array) => index::gather;
        matmul(a: &Array, b: &Array, addend: Option<&Array>, out: &Array) => matmul::matmul;
        matmuls(products: &[[Array; 3]], adds: bool) => matmul::matmuls;
        convolve(conv: &Convolution, toward: Side, sides: [&Array; 3], bias: Option<&Array>)
            => conv::convolve;
        max_pool(windows: [Windows; 2], x: &Array, out: [&Array; 2]) => pool::max_pool;
        avg_pool(windows: [Windows; 2], divisor: Divisor, x: &Array, out: &Array) => pool::avg_pool;
        unpool(
            windows: [Windows; 2], divisor: Divisor, positions: Option<&Array>, dy: &Array,
            out: &Array
        ) => pool::unpool;
        channel_sums(x: &Array, other: Option<&Array>, centers: &Array, out: &Array)
            => channels::sums;
        channel_affine(x: &Array, other: Option<&Array>, terms: &[Array], out: &Array)
            => channels::affine;
        norm(
            norm: Norm, x: &Array, residual: Option<Residual>, weight: &Array,
            bias: Option<&Array>, out: &Array
        ) => norm::norm;
        norm_grad(norm: Norm, inputs: [&Array; 3], addend: Option<&Array>, out: [&Array; 2])
            => norm::norm_grad;
        attention(attention: &Attention, qkv: [&Array; 3], out: &Array, log_sums: &Array)
            => attention::forward;
        attention_grad(
            attention: &Attention, qkv: [&Array; 3], forward: [&Array; 2], dy: &Array,
            out: [&Array; 3], d_bias: Option<&Array>
        ) => attention::backward;
        cross_entropy_grad(first_class: usize, logits: &Array, per_row: [&Array; 3], out: &Array)
            => cross_entropy::gradient;
        adamw(updates: &[Update]) => adamw::adamw;
    }
}
