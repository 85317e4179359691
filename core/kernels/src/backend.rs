//! What a device must implement.

use std::any::Any;

use crate::ops::{Convolution, Residual};
use crate::{
    Array, Attention, Binary, Chain, Distribution, Divisor, Dropout, Fault, MemoryUse, Norm,
    Reduction, Result, Scalar, Side, Stream, Unary, Update, Window, Windows,
};

/// The kernels of one device. The methods of [`Array`] in `ops/` are their only callers, and
/// define what each computes. They guarantee, for every call:
///
/// - All arrays are on this device, with the dtypes and shapes that the method documents.
/// - Arrays named `out`, and those said to be updated, belong to the call alone and have no
///   repeated elements, so a kernel may write them. They are contiguous unless stated otherwise.
/// - The main result is not empty.
/// - Inputs have any strides, zero included, unless stated otherwise.
///
/// Arithmetic on 16-bit floats is done in `f32`. Arithmetic on integers wraps.
pub(crate) trait Backend: Any + Send + Sync {
    fn name(&self) -> String;
    fn is_host(&self) -> bool;
    fn threads(&self) -> usize {
        1
    }
    fn synchronize(&self) -> Result<()>;
    fn take_fault(&self) -> Result<Option<Fault>>;
    fn memory_use(&self) -> MemoryUse;
    fn free_bytes(&self) -> Result<usize>;

    /// Returns the address of at least one byte, aligned to 64 or more, with arbitrary contents.
    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn release(&self, address: usize, bytes: usize);
    fn upload(&self, data: &[u8], out: &Array) -> Result<()>;
    /// `source` is contiguous.
    fn download(&self, source: &Array, out: &mut [u8]) -> Result<()>;

    fn fill(&self, value: Scalar, out: &Array) -> Result<()>;
    /// Converts between dtypes. `out` is strided too, and `source` may have negative strides.
    fn copy(&self, source: &Array, out: &Array) -> Result<()>;
    /// The `source` and `out` of any number of copies. No two results overlap.
    fn copies(&self, pairs: &[[Array; 2]]) -> Result<()> {
        pairs.iter().try_for_each(|[source, out]| self.copy(source, out))
    }
    /// `out` is a vector of `i64`.
    fn iota(&self, start: i64, out: &Array) -> Result<()>;
    fn random(&self, distribution: Distribution, stream: &Stream, out: &Array) -> Result<()>;
    /// `x` is contiguous.
    fn dropout(&self, dropout: &Dropout, x: &Array, out: &Array) -> Result<()>;

    /// `out` may be the very same view as `x`.
    fn unary(&self, op: Unary, x: &Array, out: &Array) -> Result<()>;
    /// All have one shape. `out` may be the very same view as an operand, of which one may be
    /// `f32` beside 16-bit floats.
    fn binary(&self, op: Binary, xy: [&Array; 2], tag: u32, out: &Array) -> Result<()>;
    /// All have one shape, and the inputs are swapped already, by negative strides. Each of `outs`
    /// may be the very same view as an input.
    fn chain(&self, chain: &Chain, inputs: &[Array], outs: &[Array]) -> Result<()>;
    /// `inputs` are the condition, then the values for true and for false. All have one shape.
    fn select(&self, inputs: [&Array; 3], out: &Array) -> Result<()>;

    /// `x` is `[outer, n, inner]` with `n > 0`, and `out` is `[outer, inner]`.
    fn reduce(&self, op: Reduction, x: &Array, out: &Array) -> Result<()>;
    /// The arrays are contiguous `f32`, and none is empty. `out` is one `f64`.
    fn sum_of_squares(&self, arrays: &[Array], out: &Array) -> Result<()>;
    /// `logits` is floats `[rows, n]`, where `n` may be 0. `per_row` has the contiguous labels (`i64`)
    /// and pairs of normalizers, which have the dtype of `out`.
    fn cross_entropies(
        &self,
        classes: Window,
        ignored: i64,
        logits: &Array,
        per_row: [&Array; 2],
        out: &Array,
    ) -> Result<()>;
    /// `x` is floats `[rows, n]` with `n > 0`, and `out` is `[rows, 2]`.
    fn normalizers(&self, x: &Array, out: &Array) -> Result<()>;
    /// Both are contiguous `[outer, n, inner]`, summed along `n`.
    fn cumsum(&self, x: &Array, out: &Array) -> Result<()>;
    /// `x` is contiguous `[rows, n]`, and `out` is `i64[rows, k]`.
    fn top_k(&self, x: &Array, out: &Array) -> Result<()>;
    /// `x` is contiguous `[rows, n]`, and `out` is `i64[rows, n]`.
    fn argsort(&self, descending: bool, x: &Array, out: &Array) -> Result<()>;

    /// `source` is `[outer, n, inner]`, where `n` may be 0. `indices` (`i64`) and `out` are
    /// `[outer, m, inner]`. A stride of 0 along the `inner` of `indices` means whole rows.
    fn gather(&self, window: Window, source: &Array, indices: &Array, out: &Array) -> Result<()>;
    /// Updates `out`, which is `[outer, n, inner]` and never a 16-bit float. `values` has its
    /// dtype, or widens to it. `indices` and `values` are `[outer, m, inner]` and not empty.
    fn scatter_add(
        &self,
        window: Window,
        indices: &Array,
        values: &Array,
        out: &Array,
    ) -> Result<()>;
    /// All are contiguous. `source` is floats `[n, width]`, where `n` may be 0. `indices` is
    /// `i64[m, terms]`, and `out` is `[m, width]`.
    fn sum_rows(&self, source: &Array, indices: &Array, out: &Array) -> Result<()>;

    /// The number of elements of which the row stride of a large product should be a multiple.
    fn matmul_row_alignment(&self) -> usize {
        1
    }
    /// `a` is `[batch, m, k]` and `b` is `[batch, k, n]` with `k > 0`. `addend` and `out` are
    /// `[batch, m, n]`. The rows of `out` may be padded, and `addend` may be the very same view.
    /// Those two have the dtype of the factors, or `f32` for 16-bit ones.
    fn matmul(&self, a: &Array, b: &Array, addend: Option<&Array>, out: &Array) -> Result<()>;
    /// The `a`, `b` and `out` of several products, each a batch of one. No two results overlap.
    /// If it `adds`, each `out` is its own addend.
    fn matmuls(&self, products: &[[Array; 3]], adds: bool) -> Result<()> {
        products.iter().try_for_each(|[a, b, out]| self.matmul(a, b, adds.then_some(out), out))
    }

    // The kernels for images take contiguous floats.

    /// Computes one of the `sides` from the other two. None is empty.
    fn convolve(
        &self,
        conv: &Convolution,
        toward: Side,
        sides: [&Array; 3],
        bias: Option<&Array>,
    ) -> Result<()>;
    /// `x` has all that the windows cover, as have the inputs of the next two.
    fn max_pool(&self, windows: [Windows; 2], x: &Array, out: [&Array; 2]) -> Result<()>;
    fn avg_pool(
        &self,
        windows: [Windows; 2],
        divisor: Divisor,
        x: &Array,
        out: &Array,
    ) -> Result<()>;
    fn unpool(
        &self,
        windows: [Windows; 2],
        divisor: Divisor,
        positions: Option<&Array>,
        dy: &Array,
        out: &Array,
    ) -> Result<()>;
    /// `x` is not empty.
    fn channel_sums(
        &self,
        x: &Array,
        other: Option<&Array>,
        centers: &Array,
        out: &Array,
    ) -> Result<()>;
    /// With `other`, there is a fourth term, and `out` may be the very same view as `other`.
    fn channel_affine(
        &self,
        x: &Array,
        other: Option<&Array>,
        terms: &[Array],
        out: &Array,
    ) -> Result<()>;

    // The fused kernels below take `f32`, `f16` or `bf16`.

    /// All are contiguous. `x` and `out` are `[rows, width]`.
    fn norm(
        &self,
        norm: Norm,
        x: &Array,
        residual: Option<Residual>,
        weight: &Array,
        bias: Option<&Array>,
        out: &Array,
    ) -> Result<()>;
    /// All are contiguous. `inputs` are `x`, the weight and the cotangent. `out` has the gradient of
    /// `x`, which may be the very same view as `addend`, and those of the weight and the bias as
    /// `f32[2, width]`.
    fn norm_grad(
        &self,
        norm: Norm,
        inputs: [&Array; 3],
        addend: Option<&Array>,
        out: [&Array; 2],
    ) -> Result<()>;
    /// The bias and the mask have the scores' shape, and any strides. The last dimension of every
    /// other array has stride 1. Only `log_sums` and the segment ids are contiguous, and those are
    /// `i64` with a row for each of the batch.
    fn attention(
        &self,
        attention: &Attention,
        qkv: [&Array; 3],
        out: &Array,
        log_sums: &Array,
    ) -> Result<()>;
    /// Strides are as in `attention`. `forward` has its result and log sums. `out` has the
    /// gradients of `qkv`. `d_bias` is contiguous `f32` zeros, to be replaced by the gradient of the
    /// scores, summed over those of the first four dimensions in which its size is 1.
    fn attention_grad(
        &self,
        attention: &Attention,
        qkv: [&Array; 3],
        forward: [&Array; 2],
        dy: &Array,
        out: [&Array; 3],
        d_bias: Option<&Array>,
    ) -> Result<()>;
    /// `logits` and `out` are `[rows, classes]` with the same strides: rows may be padded.
    /// `out` may be the very same view. `per_row` has the contiguous labels (`i64`), pairs of
    /// normalizers (`f32`) and scales (`f32`).
    fn cross_entropy_grad(
        &self,
        first_class: usize,
        logits: &Array,
        per_row: [&Array; 3],
        out: &Array,
    ) -> Result<()>;
    /// Updates each state. All arrays are contiguous, and none is empty.
    fn adamw(&self, updates: &[Update]) -> Result<()>;
}

/// Implements kernels of [`Backend`] by functions that take the device, then the same arguments.
macro_rules! delegate {
    ($($name:ident($($parameter:ident: $type:ty),+) => $function:path;)+) => {$(
        fn $name(&self, $($parameter: $type),+) -> $crate::Result<()> {
            $function(self, $($parameter),+)
        }
    )+};
}
pub(crate) use delegate;
