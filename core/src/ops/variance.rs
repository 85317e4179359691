//! The variance and the standard deviation.

use oarlock_kernels::Reduction;

use super::reduce::{Over, mean};
use crate::tensor::symbolic::SymInt;
use crate::{Int, Ints, Result, Tensor};

impl Tensor {
    /// The variance over one axis or several, which are dropped.
    ///
    /// It is the sum of the `n` squared deviations from the mean, divided by `n - correction`.
    /// PyTorch's default correction is 1, and NumPy's is 0.
    #[track_caller]
    pub fn var(&self, axes: impl Ints, correction: usize) -> Result<Tensor> {
        self.fold("var", axes, false, |x, over| var(x, over, correction))
    }

    /// [`var`](Tensor::var) over one axis or several, which are kept with size 1.
    #[track_caller]
    pub fn var_keepdim(&self, axes: impl Ints, correction: usize) -> Result<Tensor> {
        self.fold("var", axes, true, |x, over| var(x, over, correction))
    }

    /// [`var`](Tensor::var) over all axes.
    #[track_caller]
    pub fn var_all(&self, correction: usize) -> Result<Tensor> {
        self.var(Vec::from_iter(0..self.ndim()), correction)
    }

    /// The standard deviation over one axis or several, which are dropped.
    ///
    /// It is the square root of [`var`](Tensor::var). Where it is 0, so is its gradient.
    #[track_caller]
    pub fn std(&self, axes: impl Ints, correction: usize) -> Result<Tensor> {
        self.fold("std", axes, false, |x, over| std(x, over, correction))
    }

    /// [`std`](Tensor::std) over one axis or several, which are kept with size 1.
    #[track_caller]
    pub fn std_keepdim(&self, axes: impl Ints, correction: usize) -> Result<Tensor> {
        self.fold("std", axes, true, |x, over| std(x, over, correction))
    }

    /// [`std`](Tensor::std) over all axes.
    #[track_caller]
    pub fn std_all(&self, correction: usize) -> Result<Tensor> {
        self.std(Vec::from_iter(0..self.ndim()), correction)
    }
}

fn var(x: &Tensor, over: Over, correction: usize) -> Result<Tensor> {
    wide_variance(x, over, correction)?.into_dtype(x.dtype())
}

fn std(x: &Tensor, over: Over, correction: usize) -> Result<Tensor> {
    let variance = wide_variance(x, over, correction)?;
    // The root's slope is infinite at zero, and the selection keeps that out of the gradient.
    let is_zero = variance.eq(0)?;
    is_zero.select(0, is_zero.select(1, variance)?.sqrt())?.into_dtype(x.dtype())
}

/// As `f64`, so that the squares overflow only if the result does.
fn wide_variance(x: &Tensor, over: Over, correction: usize) -> Result<Tensor> {
    let (x, kept) = (x.widened()?, Over { keepdim: true, ..over.clone() });
    let sizes = [over.count(&x)?, SymInt::size(correction)];
    let degrees_of_freedom =
        SymInt::compute(x.mesh(), "degrees_of_freedom", &sizes, |it| Ok((it[0] - it[1]).max(0)))?;
    // Far from zero, the rounding of the first mean would pass for a deviation. The second removes it.
    let shifted = (&x - mean(&x.detach(), kept.clone()))?;
    let error = mean(&shifted, kept)?;
    let error = error.clone().moved(error.layout().summed().placements())?;
    // In a row with an infinity it is NaN, where PyTorch's gradient has infinite deviations.
    let deviations = (shifted - error.eq(&error)?.select(&error, 0))?;
    let squares = over.reduce(Reduction::WideSumOfSquares, deviations)?.summed()?;
    squares / Int::of(degrees_of_freedom, x.mesh())
}
