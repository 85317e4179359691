//! Other views of the same buffer.

use std::ops::Range;

use crate::array::{Strides, checked_span, row_major_strides};
use crate::error::ensure;
use crate::{Array, Result};

impl Array {
    /// The indices in `range` along one dimension.
    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Result<Array> {
        let fits = dim < self.ndim() && range.start <= range.end && range.end <= self.shape[dim];
        ensure!(fits, "{range:?} along dimension {dim} is outside {self:?}");
        let mut view = self.clone();
        view.shape[dim] = range.len();
        if !view.is_empty() {
            view.offset += range.start * self.strides[dim] as usize;
        }
        Ok(view)
    }

    /// The box with these indices along each dimension.
    pub fn region(&self, ranges: &[Range<usize>]) -> Result<Array> {
        ensure!(ranges.len() == self.ndim(), "{ranges:?} is not a box in {self:?}");
        (ranges.iter().enumerate())
            .try_fold(self.clone(), |view, (dim, range)| view.narrow(dim, range.clone()))
    }

    /// Every `step`-th index along one dimension, from 0.
    pub fn step_by(&self, dim: usize, step: usize) -> Result<Array> {
        ensure!(dim < self.ndim() && step > 0, "no step {step} along dimension {dim} of {self:?}");
        let mut view = self.clone();
        view.shape[dim] = self.shape[dim].div_ceil(step);
        if view.shape[dim] > 1 {
            view.strides[dim] *= step as isize;
        }
        Ok(view)
    }

    /// The indices along one dimension in reverse, as a negative stride. Only copies and chains take that.
    pub(crate) fn reversed(&self, dim: usize) -> Array {
        let mut view = self.clone();
        if !self.is_empty() {
            view.offset += (self.shape[dim] - 1) * self.strides[dim] as usize;
            view.strides[dim] *= -1;
        }
        view
    }

    /// Dimension `i` of the result is dimension `order[i]` of this array.
    pub fn permute(&self, order: &[usize]) -> Result<Array> {
        let whole = order.len() == self.ndim() && (0..self.ndim()).all(|dim| order.contains(&dim));
        ensure!(whole, "{order:?} is not an order of the dimensions of {self:?}");
        let mut view = self.clone();
        view.shape = order.iter().map(|&dim| self.shape[dim]).collect();
        view.strides = order.iter().map(|&dim| self.strides[dim]).collect();
        Ok(view)
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Array> {
        let fits = shape.len() >= self.ndim()
            && (self.shape.iter().rev().zip(shape.iter().rev())).all(|(a, b)| a == b || *a == 1);
        ensure!(fits, "{self:?} does not broadcast to {shape:?}");
        checked_span(self.dtype, shape)?;
        let added = shape.len() - self.ndim();
        let mut view = self.clone();
        view.shape = shape.into();
        view.strides = (0..shape.len())
            .map(|dim| match dim.checked_sub(added) {
                Some(own) if self.shape[own] == shape[dim] => self.strides[own],
                _ => 0,
            })
            .collect();
        Ok(view)
    }

    /// The same elements in row-major order with another shape. Copies only if no view has them.
    pub fn reshape(&self, shape: &[usize]) -> Result<Array> {
        checked_span(self.dtype, shape)?;
        let len: usize = shape.iter().product();
        ensure!(len == self.len(), "{self:?} cannot take the shape {shape:?}");
        let (mut view, strides) = match self.reshaped_strides(shape) {
            Some(strides) => (self.clone(), strides),
            None => (self.contiguous()?, row_major_strides(shape)),
        };
        view.shape = shape.into();
        view.strides = strides;
        Ok(view)
    }

    /// The elements in row-major order, as one contiguous dimension.
    pub fn flatten(&self) -> Result<Array> {
        self.contiguous()?.reshape(&[self.len()])
    }

    fn reshaped_strides(&self, shape: &[usize]) -> Option<Strides> {
        if self.is_contiguous() {
            return Some(row_major_strides(shape));
        }
        // From the innermost dimension out, cut the new dimensions from evenly spaced runs.
        let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size != 1);
        let mut strides = Strides::from_elem(0, shape.len());
        let (mut run, mut stride) = (1, 1);
        for (dim, &size) in shape.iter().enumerate().rev() {
            while run % size != 0 {
                let (&next_size, &next_stride) = old.next()?;
                if run == 1 {
                    stride = next_stride;
                } else if next_stride != stride * run as isize {
                    return None;
                }
                run *= next_size;
            }
            strides[dim] = stride;
            stride *= size as isize;
            run /= size;
        }
        Some(strides)
    }
}
