//! Norms, the gradient of cross-entropy and AdamW, each in one pass over memory.

use crate::{Array, DType, Result};

/// Scales each row to unit variance: `(x - mean) / sqrt(variance + eps) * weight + bias`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Norm {
    /// If false, the mean is taken to be zero, which gives RMS norm.
    pub centered: bool,
    /// Added to the biased variance.
    pub eps: f64,
}

/// One step of AdamW, as PyTorch defines it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the corrected second moment.
    pub eps: f64,
    /// The parameter is first multiplied by `1 - lr * weight_decay`.
    pub weight_decay: f64,
}

impl Array {
    /// Normalises along the last dimension.
    pub fn norm(&self, norm: Norm, weight: &Array, bias: Option<&Array>) -> Result<Array> {
        self.expect_fusable()?;
        let x = self.contiguous()?.rows()?;
        let weight = x.row_parameter(weight)?;
        let bias = bias.map(|bias| x.row_parameter(bias)).transpose()?;
        x.compute(x.dtype, &x.shape, |backend, out| {
            backend.norm(norm, &x, &weight, bias.as_ref(), out)
        })?
        .reshape(&self.shape)
    }

    /// The gradients of [`norm`](Array::norm) for this array, the weight and the bias.
    pub fn norm_grad(&self, norm: Norm, weight: &Array, dy: &Array) -> Result<[Array; 3]> {
        self.expect_fusable()?;
        self.expect(dy, self.dtype, &self.shape)?;
        let (x, dy) = (self.contiguous()?.rows()?, dy.contiguous()?.rows()?);
        let weight = x.row_parameter(weight)?;
        let allocate = if x.is_empty() { Array::zeros } else { Array::scratch };
        let like = |array: &Array| allocate(x.device(), x.dtype, &array.shape);
        let [dx, dweight, dbias] = [like(&x)?, like(&weight)?, like(&weight)?];
        if !x.is_empty() {
            x.backend().norm_grad(norm, &x, &weight, &dy, [&dx, &dweight, &dbias])?;
        }
        Ok([dx.reshape(&self.shape)?, dweight, dbias])
    }

    /// For logits whose last dimension has the classes from `first_class` on, gives
    /// `(softmax - [class == label]) * scale`. For each row there is an `i64` label, the `f32`
    /// [`normalizers`](Array::normalizers) of all its classes, and an `f32` scale.
    pub fn cross_entropy_grad(
        self,
        first_class: usize,
        labels: &Array,
        normalizers: &Array,
        scales: &Array,
    ) -> Result<Array> {
        self.expect_fusable()?;
        let (shape, mut logits) = (self.shape.clone(), self.rows()?);
        drop(self);
        let row_shape = &shape[..shape.len() - 1];
        logits.expect(labels, DType::I64, row_shape)?;
        logits.expect(normalizers, DType::F32, &[row_shape, &[2]].concat())?;
        logits.expect(scales, DType::F32, row_shape)?;
        if logits.is_empty() {
            return logits.reshape(&shape);
        }
        let (rows, classes) = (logits.shape[0], logits.shape[1]);
        if logits.strides[1] != 1 || logits.strides[0] < classes as isize {
            logits = logits.copied(logits.dtype)?;
        }
        let out = if logits.may_overwrite() {
            logits.clone()
        } else {
            let padded = [rows, logits.strides[0] as usize];
            Array::scratch(logits.device(), logits.dtype, &padded)?.narrow(1, 0..classes)?
        };
        let per_row = [labels.flatten()?, normalizers.flatten()?, scales.flatten()?];
        logits.backend().cross_entropy_grad(first_class, &logits, per_row.each_ref(), &out)?;
        out.reshape(&shape)
    }

    /// Takes this array, times the one element of `scale`, as the gradient, and updates the
    /// parameter and its first and second moments. All are `f32`. A scale of NaN changes nothing.
    ///
    /// `count` is the `i64` number of the step, from 1. It stays on the device because it depends
    /// on which steps were skipped.
    pub fn adamw(
        &self,
        step: &AdamW,
        scale: &Array,
        count: &Array,
        state: [Array; 3],
    ) -> Result<[Array; 3]> {
        self.expect(count, DType::I64, &[])?;
        self.expect(scale, DType::F32, &[])?;
        for array in state.iter().chain([self]) {
            self.expect(array, DType::F32, &self.shape)?;
        }
        let [parameter, first, second] = state.map(Array::into_writable);
        let state = [parameter?, first?, second?];
        if !self.is_empty() {
            self.backend().adamw(step, &self.contiguous()?, scale, count, state.each_ref())?;
        }
        Ok(state)
    }

    fn row_parameter(&self, parameter: &Array) -> Result<Array> {
        self.expect(parameter, self.dtype, &self.shape[1..])?;
        parameter.contiguous()
    }
}
