//! Cross-entropy and its gradient, for logits that may hold only some of the classes.

use crate::error::ensure;
use crate::{Array, DType, Result, Window};

impl Array {
    /// For logits whose last dimension has the `classes` of a window, each row's `-log(softmax[label])`
    /// if the label is among those, and else zero. The `ignored` label is no fault. For each row there
    /// is an `i64` label, and the [`normalizers`](Array::normalizers) of all its classes.
    pub fn cross_entropies(
        &self,
        (classes, ignored): (Window, i64),
        labels: &Array,
        normalizers: &Array,
    ) -> Result<Array> {
        ensure!(self.dtype.is_float(), "cross-entropy is not defined on {self:?}");
        let (logits, dtype) = (self.rows()?, self.dtype.widened());
        let row_shape = &self.shape[..self.ndim() - 1];
        self.expect(labels, DType::I64, row_shape)?;
        self.expect(normalizers, dtype, &[row_shape, &[2]].concat())?;
        let per_row = [labels.flatten()?, normalizers.flatten()?];
        self.compute(dtype, row_shape, |backend, out| {
            backend.cross_entropies(classes, ignored, &logits, per_row.each_ref(), out)
        })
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
}
