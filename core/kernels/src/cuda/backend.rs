//! Connects each method of [`Backend`] to its kernel.

use super::gpu::{device_name, out_of_memory};
use super::launch::{
    adamw, channels, conv, copies, cross_entropy, index, map, matmul, norm, pool, reduce,
};
use super::{Gpu, flash, lock};
use crate::backend::{Backend, delegate};
use crate::ops::{Convolution, Residual};
use crate::{
    Array, Attention, Binary, Chain, Distribution, Divisor, Dropout, Fault, MemoryUse, Norm,
    Reduction, Result, Scalar, Side, Stream, Unary, Update, Window, Windows,
};

impl Backend for Gpu {
    fn name(&self) -> String {
        device_name(self.info())
    }

    fn is_host(&self) -> bool {
        false
    }

    /// Waits for the kernels and the transfers.
    fn synchronize(&self) -> Result<()> {
        self.await_transfer(u64::MAX);
        self.checked(self.stream().synchronize())
    }

    fn take_fault(&self) -> Result<Option<Fault>> {
        self.checked(self.read_fault())
    }

    fn memory_use(&self) -> MemoryUse {
        lock(&self.pool).usage
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.context.free_bytes()? + lock(&self.pool).idle_bytes())
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut pool = lock(&self.pool);
        let address = pool.take(bytes, self)?;
        address.ok_or_else(|| out_of_memory(self.info(), bytes, pool.usage.live_bytes))
    }

    fn release(&self, address: usize, bytes: usize) {
        self.give_memory_back(address, bytes, 0);
    }

    fn upload(&self, data: &[u8], out: &Array) -> Result<()> {
        // SAFETY: `out` is contiguous, and has the size of `data`.
        unsafe { lock(&self.staging).upload(data, out.address(), &self.context, self.stream()) }
    }

    fn download(&self, source: &Array, out: &mut [u8]) -> Result<()> {
        // SAFETY: `source` is contiguous, and has the size of `out`.
        self.checked(unsafe { self.stream().download(source.address(), out) })
    }

    fn matmul_row_alignment(&self) -> usize {
        matmul::ROW_ALIGNMENT
    }

    delegate! {
        fill(value: Scalar, out: &Array) => map::fill;
        copy(source: &Array, out: &Array) => map::copy;
        copies(pairs: &[[Array; 2]]) => copies::copies;
        iota(start: i64, out: &Array) => map::iota;
        random(distribution: Distribution, stream: &Stream, out: &Array) => map::random;
        dropout(dropout: &Dropout, x: &Array, out: &Array) => map::dropout;
        unary(op: Unary, x: &Array, out: &Array) => map::unary;
        binary(op: Binary, xy: [&Array; 2], tag: u32, out: &Array) => map::binary;
        chain(chain: &Chain, inputs: &[Array], outs: &[Array]) => map::chain;
        select(inputs: [&Array; 3], out: &Array) => map::select;
        reduce(op: Reduction, x: &Array, out: &Array) => reduce::reduce;
        sum_of_squares(arrays: &[Array], out: &Array) => reduce::sum_of_squares_of_all;
        normalizers(x: &Array, out: &Array) => reduce::normalizers;
        cumsum(x: &Array, out: &Array) => reduce::cumsum;
        top_k(x: &Array, out: &Array) => reduce::top_k;
        argsort(descending: bool, x: &Array, out: &Array) => reduce::argsort;
        gather(window: Window, source: &Array, indices: &Array, out: &Array) => index::gather;
        scatter_add(window: Window, indices: &Array, values: &Array, out: &Array)
            => index::scatter_add;
        sum_rows(source: &Array, indices: &Array, out: &Array) => index::sum_rows;
        matmul(a: &Array, b: &Array, addend: Option<&Array>, out: &Array) => matmul::matmul;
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
        ) => norm::forward;
        norm_grad(norm: Norm, inputs: [&Array; 3], addend: Option<&Array>, out: [&Array; 2])
            => norm::backward;
        attention(attention: &Attention, qkv: [&Array; 3], out: &Array, log_sums: &Array)
            => flash::forward;
        attention_grad(
            attention: &Attention, qkv: [&Array; 3], forward: [&Array; 2], dy: &Array,
            out: [&Array; 3], d_bias: Option<&Array>
        ) => flash::backward;
        cross_entropies(
            classes: Window, ignored: i64, logits: &Array, per_row: [&Array; 2], out: &Array
        ) => cross_entropy::losses;
        cross_entropy_grad(first_class: usize, logits: &Array, per_row: [&Array; 3], out: &Array)
            => cross_entropy::gradient;
        adamw(updates: &[Update]) => adamw::adamw;
    }
}
