use std::ops::Range;

use crate::error::ensure;
use crate::{Array, DType, Device, Result, Scalar};

impl Array {
    /// A contiguous array with `value` in every element.
    pub fn full(device: &Device, dtype: DType, shape: &[usize], value: Scalar) -> Result<Array> {
        let out = Array::scratch(device, dtype, shape)?;
        if !out.is_empty() {
            device.0.fill(value, &out)?;
        }
        Ok(out)
    }

    /// A contiguous array of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Array> {
        Array::full(device, dtype, shape, Scalar::Int(0))
    }

    /// The integers in `range`, as `i64`.
    pub fn iota(device: &Device, range: Range<usize>) -> Result<Array> {
        let out = Array::scratch(device, DType::I64, &[range.len()])?;
        if !out.is_empty() {
            device.0.iota(range.start as i64, &out)?;
        }
        Ok(out)
    }

    /// Converts the elements as [`Element::from_scalar`](crate::Element::from_scalar) does.
    pub fn cast(&self, dtype: DType) -> Result<Array> {
        if dtype == self.dtype { Ok(self.clone()) } else { self.copied(dtype) }
    }

    /// This array if it is contiguous, or else a contiguous copy.
    pub fn contiguous(&self) -> Result<Array> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copied(self.dtype) }
    }

    /// A copy with the order along one dimension reversed.
    pub fn flip(&self, dim: usize) -> Result<Array> {
        ensure!(dim < self.ndim(), "{self:?} has no dimension {dim}");
        let mut reversed = self.clone();
        if !self.is_empty() {
            reversed.offset += (self.shape[dim] - 1) * self.strides[dim] as usize;
            reversed.strides[dim] *= -1;
        }
        reversed.copied(self.dtype)
    }

    /// Overwrites a box with `source`, which broadcasts to it. In place, if nothing else shares
    /// the buffer.
    pub fn write(self, ranges: &[Range<usize>], source: &Array) -> Result<Array> {
        self.write_stepped(ranges, &[], source)
    }

    /// As [`write`](Array::write), but to every `steps[d]`-th index of the box along dimension `d`.
    pub fn write_stepped(
        self,
        ranges: &[Range<usize>],
        steps: &[usize],
        source: &Array,
    ) -> Result<Array> {
        let out = self.into_writable()?;
        let stepped = |view: Array, (dim, &step)| view.step_by(dim, step);
        let target = steps.iter().enumerate().try_fold(out.region(ranges)?, stepped)?;
        let source = source.broadcast_to(target.shape())?;
        out.expect(&source, out.dtype, target.shape())?;
        if !target.is_empty() {
            out.backend().copy(&source, &target)?;
        }
        Ok(out)
    }

    pub(crate) fn copied(&self, dtype: DType) -> Result<Array> {
        self.compute(dtype, &self.shape, |backend, out| backend.copy(self, out))
    }
}
