//! Connects each method of [`Backend`] to its kernel.

use super::gpu::device_name;
use super::launch::{fused, index, map, matmul, norm, reduce};
use super::{Gpu, flash};
use crate::backend::Backend;
use crate::{
    AdamW, Array, Attention, Binary, Chain, Distribution, Dropout, Fault, MemoryUse, Norm,
    Reduction, Result, Scalar, Stream, Unary, Window,
};

impl Backend for Gpu {
    fn name(&self) -> String {
        device_name(self.info())
    }

    fn is_host(&self) -> bool {
        false
    }

    fn synchronize(&self) -> Result<()> {
        self.finish()
    }

    fn take_fault(&self) -> Result<Option<Fault>> {
        self.checked(self.read_fault())
    }

    fn memory_use(&self) -> MemoryUse {
        self.usage()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.available_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.take_memory(bytes)
    }

    fn release(&self, address: usize, bytes: usize) {
        self.give_memory_back(address, bytes, 0);
    }

    fn upload(&self, data: &[u8], out: &Array) -> Result<()> {
        self.stage(data, out)
    }

    fn download(&self, source: &Array, out: &mut [u8]) -> Result<()> {
        // SAFETY: `source` is contiguous, and has the size of `out`.
        self.checked(unsafe { self.stream().download(source.address(), out) })
    }

    fn fill(&self, value: Scalar, out: &Array) -> Result<()> {
        map::fill(self, value, out)
    }

    fn copy(&self, source: &Array, out: &Array) -> Result<()> {
        map::copy(self, source, out)
    }

    fn iota(&self, start: i64, out: &Array) -> Result<()> {
        map::iota(self, start, out)
    }

    fn random(&self, distribution: Distribution, stream: &Stream, out: &Array) -> Result<()> {
        map::random(self, distribution, stream, out)
    }

    fn dropout(&self, dropout: &Dropout, x: &Array, out: &Array) -> Result<()> {
        map::dropout(self, dropout, x, out)
    }

    fn unary(&self, op: Unary, x: &Array, out: &Array) -> Result<()> {
        map::unary(self, op, x, out)
    }

    fn binary(&self, op: Binary, x: &Array, y: &Array, tag: u32, out: &Array) -> Result<()> {
        map::binary(self, op, [x, y], tag, out)
    }

    fn chain(&self, chain: &Chain, inputs: &[Array], out: &Array) -> Result<()> {
        map::chain(self, chain, inputs, out)
    }

    fn select(&self, condition: &Array, x: &Array, y: &Array, out: &Array) -> Result<()> {
        map::select(self, [condition, x, y], out)
    }

    fn reduce(&self, op: Reduction, x: &Array, out: &Array) -> Result<()> {
        reduce::reduce(self, op, x, out)
    }

    fn normalizers(&self, x: &Array, out: &Array) -> Result<()> {
        reduce::normalizers(self, x, out)
    }

    fn cumsum(&self, x: &Array, out: &Array) -> Result<()> {
        reduce::cumsum(self, x, out)
    }

    fn top_k(&self, x: &Array, out: &Array) -> Result<()> {
        reduce::top_k(self, x, out)
    }

    fn argsort(&self, descending: bool, x: &Array, out: &Array) -> Result<()> {
        reduce::argsort(self, descending, x, out)
    }

    fn gather(&self, window: Window, source: &Array, indices: &Array, out: &Array) -> Result<()> {
        index::gather(self, window, source, indices, out)
    }

    fn scatter_add(
        &self,
        window: Window,
        indices: &Array,
        values: &Array,
        out: &Array,
    ) -> Result<()> {
        index::scatter_add(self, window, indices, values, out)
    }

    fn matmul_row_alignment(&self) -> usize {
        matmul::ROW_ALIGNMENT
    }

    fn matmul(&self, a: &Array, b: &Array, addend: Option<&Array>, out: &Array) -> Result<()> {
        matmul::matmul(self, a, b, addend, out)
    }

    fn norm(
        &self,
        norm: Norm,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        out: &Array,
    ) -> Result<()> {
        norm::forward(self, norm, x, weight, bias, out)
    }

    fn norm_grad(
        &self,
        norm: Norm,
        x: &Array,
        weight: &Array,
        dy: &Array,
        out: [&Array; 3],
    ) -> Result<()> {
        norm::backward(self, norm, x, weight, dy, out)
    }

    fn attention(
        &self,
        attention: &Attention,
        qkv: [&Array; 3],
        out: &Array,
        log_sums: &Array,
    ) -> Result<()> {
        flash::forward(self, attention, qkv, out, log_sums)
    }

    fn attention_grad(
        &self,
        attention: &Attention,
        qkv: [&Array; 3],
        forward: [&Array; 2],
        dy: &Array,
        out: [&Array; 3],
        d_bias: Option<&Array>,
    ) -> Result<()> {
        flash::backward(self, attention, qkv, forward, dy, out, d_bias)
    }

    fn cross_entropy_grad(
        &self,
        first_class: usize,
        logits: &Array,
        per_row: [&Array; 3],
        out: &Array,
    ) -> Result<()> {
        fused::cross_entropy_grad(self, first_class, logits, per_row, out)
    }

    fn adamw(
        &self,
        step: &AdamW,
        grad: &Array,
        grad_scale: &Array,
        count: &Array,
        state: [&Array; 3],
    ) -> Result<()> {
        fused::adamw(self, step, grad, grad_scale, count, state)
    }
}
