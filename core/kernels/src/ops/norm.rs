//! Layer and RMS norm, with the sums of a residual stream around them.

use crate::error::ensure;
use crate::{Array, DType, Dropout, Result};

/// Scales each row to unit variance: `(x - mean) / sqrt(variance + eps) * weight + bias`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Norm {
    /// If false, the mean is taken to be zero, which gives RMS norm.
    pub centered: bool,
    /// Added to the biased variance.
    pub eps: f64,
}

/// What a kernel adds to its input before it normalises that.
#[derive(Clone, Copy)]
pub(crate) struct Residual<'a> {
    pub branch: &'a Array,
    /// For the branch, as `[rows / positions, positions, width]`. Only a GPU gets one.
    pub dropout: Option<(&'a Dropout, usize)>,
    /// Takes the sum. It may be the very same view as the branch.
    pub sum: &'a Array,
}

impl Array {
    /// Normalises along the last dimension. The parameters of 16-bit rows may be `f32`.
    pub fn norm(&self, norm: Norm, weight: &Array, bias: Option<&Array>) -> Result<Array> {
        self.norm_after(None, norm, weight, bias)
    }

    /// Gives `self + dropout(branch)`, and the [`norm`](Array::norm) of that.
    pub fn residual_norm(
        &self,
        (branch, dropout): (Array, Option<&Dropout>),
        norm: Norm,
        weight: &Array,
        bias: Option<&Array>,
    ) -> Result<[Array; 2]> {
        self.expect(&branch, self.dtype, &self.shape)?;
        ensure!(self.ndim() > 0, "{self:?} has no dimensions");
        dropout.map(|it| it.check(self.ndim())).transpose()?;
        let fused = dropout.filter(|_| self.ndim() == 3 && !self.device().acts_as_host());
        let mut branch = match dropout.filter(|_| fused.is_none()) {
            Some(dropout) => { branch }.dropout(dropout)?,
            None => { branch }.contiguous()?,
        };
        let sum = branch.reused_or_new()?;
        let dropout = fused.map(|it| (it, self.shape[1]));
        let residual = Residual { branch: &branch.rows()?, dropout, sum: &sum.rows()? };
        let normed = self.norm_after(Some(residual), norm, weight, bias)?;
        Ok([sum, normed])
    }

    /// The gradients of [`norm`](Array::norm): that of this array plus any `addend`, and those of the
    /// weight and the bias in `f32`.
    pub fn norm_grad(
        &self,
        norm: Norm,
        weight: &Array,
        dy: &Array,
        addend: Option<Array>,
    ) -> Result<[Array; 3]> {
        self.expect_fusable()?;
        [dy].into_iter()
            .chain(&addend)
            .try_for_each(|it| self.expect(it, self.dtype, &self.shape))?;
        let (x, dy) = (self.contiguous()?.rows()?, dy.contiguous()?.rows()?);
        let weight = x.row_parameter(weight, weight)?;
        let mut addend = addend.map(|it| it.contiguous()?.rows()).transpose()?;
        let dx = match &mut addend {
            Some(addend) => addend.reused_or_new()?,
            None => Array::scratch(x.device(), x.dtype, &x.shape)?,
        };
        let allocate = if x.is_empty() { Array::zeros } else { Array::scratch };
        let sums = allocate(x.device(), DType::F32, &[2, weight.len()])?;
        if !x.is_empty() {
            x.backend().norm_grad(norm, [&x, &weight, &dy], addend.as_ref(), [&dx, &sums])?;
        }
        let [dweight, dbias] = [0, 1].map(|it| sums.narrow(0, it..it + 1)?.reshape(&weight.shape));
        Ok([dx.reshape(&self.shape)?, dweight?, dbias?])
    }

    fn norm_after(
        &self,
        residual: Option<Residual>,
        norm: Norm,
        weight: &Array,
        bias: Option<&Array>,
    ) -> Result<Array> {
        self.expect_fusable()?;
        let x = self.contiguous()?.rows()?;
        let weight = x.row_parameter(weight, weight)?;
        let bias = bias.map(|bias| x.row_parameter(bias, &weight)).transpose()?;
        x.compute(x.dtype, &x.shape, |backend, out| {
            backend.norm(norm, &x, residual, &weight, bias.as_ref(), out)
        })?
        .reshape(&self.shape)
    }

    /// Room for a result of this type, which is this array if it may be overwritten.
    fn reused_or_new(&mut self) -> Result<Array> {
        match self.is_writable() {
            true => Ok(self.clone()),
            false => Array::scratch(self.device(), self.dtype, &self.shape),
        }
    }

    fn row_parameter(&self, parameter: &Array, weight: &Array) -> Result<Array> {
        let dtype = if weight.dtype == DType::F32 { DType::F32 } else { self.dtype };
        self.expect(parameter, dtype, &self.shape[1..])?;
        parameter.contiguous()
    }
}
