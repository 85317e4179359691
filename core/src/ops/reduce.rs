//! Reductions, and softmax. Along a sharded axis, ranks exchange only their summaries.

use oarlock_kernels::Reduction::{SumOfSquares, WideSumOfSquares};
use oarlock_kernels::{Array, Dims, Reduction};

use super::{Local, Op};
use crate::autodiff::{Backward, Derivative, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::ops::intrinsic::{Intrinsic, perform};
use crate::spmd::Combine;
use crate::spmd::layout::Spec;
use crate::spmd::rule::{Rule, factors};
use crate::tensor::int::known_ints;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::{SymInt, SymShape};
use crate::{DType, Error, Int, Ints, Result, Shape, Tensor};

macro_rules! reductions {
    ($($what:literal $(, $note:literal)?: $name:ident $keepdim:ident $all:ident => $fold:expr;)*) => {
        impl Tensor {$(
            #[doc = concat!($what, " over one axis or several, which are dropped.")]
            $(#[doc = $note])?
            #[track_caller]
            pub fn $name(&self, axes: impl Ints) -> Result<Tensor> {
                self.fold(stringify!($name), axes, false, $fold)
            }

            #[doc = concat!($what, " over one axis or several, which are kept with size 1.")]
            #[track_caller]
            pub fn $keepdim(&self, axes: impl Ints) -> Result<Tensor> {
                self.fold(stringify!($name), axes, true, $fold)
            }

            #[doc = concat!($what, " over all axes.")]
            #[track_caller]
            pub fn $all(&self) -> Result<Tensor> {
                self.fold(stringify!($name), Vec::from_iter(0..self.ndim()), false, $fold)
            }
        )*}
    };
}

reductions! {
    "The sum", "Integers and booleans are summed as `i64`. Over a sharded axis, the result is partial.":
        sum sum_keepdim sum_all => sum;
    "The mean": mean mean_keepdim mean_all => mean;
    "The largest element", "Ties share the gradient evenly.":
        max max_keepdim max_all => |x, over| over.extreme(Reduction::Max, x);
    "The smallest element", "Ties share the gradient evenly.":
        min min_keepdim min_all => |x, over| over.extreme(Reduction::Min, x);
    "`log(sum(exp(x)))`, without overflow,": logsumexp logsumexp_keepdim logsumexp_all =>
        |x, over| over.reduce(Reduction::LogSumExp, x.clone())?.into_dtype(x.dtype());
    "Whether any element is not zero": any any_keepdim any_all =>
        |x, over| over.reduce(Reduction::Max, x.cast(DType::Bool)?);
    "Whether no element is zero": all all_keepdim all_all =>
        |x, over| over.reduce(Reduction::Min, x.cast(DType::Bool)?);
}

impl Tensor {
    /// The sum of the squares of all elements, in one pass. It is `f32` for 16-bit floats.
    #[track_caller]
    pub fn sum_of_squares(&self) -> Result<Tensor> {
        Over::new(0..self.ndim(), false).reduce(SumOfSquares, self.clone())
    }

    /// The same as `f64`, which the squares of narrower floats cannot overflow.
    #[doc(hidden)]
    #[track_caller]
    pub fn wide_sum_of_squares(&self) -> Result<Tensor> {
        Over::new(0..self.ndim(), false).reduce(WideSumOfSquares, self.clone())
    }

    /// `exp(x) / sum(exp(x))` along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Tensor> {
        composite("softmax", &[self], || {
            let powers = self.below_max(axis)?.exp()?;
            (&powers / powers.sum_keepdim(axis))?.into_dtype(self.dtype())
        })
    }

    /// The logarithm of [`softmax`](Tensor::softmax), without underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Result<Tensor> {
        composite("log_softmax", &[self], || {
            let shifted = self.below_max(axis)?;
            (&shifted - shifted.logsumexp_keepdim(axis))?.into_dtype(self.dtype())
        })
    }

    /// The reverse of broadcasting from `sizes`. Sums of 16-bit floats stay `f32`.
    pub(super) fn sum_to(self, sizes: SymShape) -> Result<Tensor> {
        let (own, added) = (self.extents(), self.ndim() - sizes.len());
        let differs = |dim: usize| own[dim] != sizes[dim - added];
        let grown =
            |&dim: &usize| dim < added || (differs(dim) && sizes[dim - added] == SymInt::ONE);
        let unsure = |dim: usize| differs(dim) && sizes[dim - added].known().is_none();
        let over = Over::new((0..self.ndim()).filter(grown), false);
        let kept = (added..self.ndim()).map(|dim| if grown(&dim) { SymInt::ONE } else { own[dim] });
        let (kept, is_unsure) = (kept.collect(), (added..self.ndim()).any(unsure));
        let sum = if over.dims.is_empty() {
            self
        } else {
            over.reduce(Reduction::Sum, self)?.into_shape(kept)?
        };
        if !is_unsure {
            return Ok(sum);
        }
        let (mesh, dtype) = (sum.mesh().clone(), sum.dtype().widened());
        let operands =
            [sum.into_dtype(dtype)?].into_iter().chain(sizes.iter().map(|size| size.tensor(&mesh)));
        perform(Unbroadcast(sizes.outline()), operands.collect())
    }

    pub(super) fn below_max(&self, axis: isize) -> Result<Tensor> {
        let (x, over) = (self.widened()?, Over::new([self.shape().dim_of(axis)?], true));
        &x - over.reduce(Reduction::Max, x.detach())
    }

    #[track_caller]
    pub(super) fn fold(
        &self,
        name: &'static str,
        axes: impl Ints,
        keepdim: bool,
        fold: impl FnOnce(&Tensor, Over) -> Result<Tensor>,
    ) -> Result<Tensor> {
        composite(name, &[self], || {
            fold(self, Over::new(self.shape().dims_of(&known_ints(&axes)?)?, keepdim))
        })
    }
}

fn sum(x: &Tensor, over: Over) -> Result<Tensor> {
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::I64 };
    over.reduce(Reduction::Sum, x.cast(dtype)?)?.into_dtype(dtype)
}

pub(super) fn mean(x: &Tensor, over: Over) -> Result<Tensor> {
    ensure!(x.dtype().is_float(), "it takes floats, not {}", x.dtype());
    let count = Int::of(over.count(x)?, x.mesh());
    over.reduce(Reduction::Sum, x.clone())?.per(count)?.into_dtype(x.dtype())
}

/// The dimensions that a reduction folds.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Over {
    pub dims: Dims,
    pub keepdim: bool,
}

impl Over {
    fn new(dims: impl IntoIterator<Item = usize>, keepdim: bool) -> Over {
        let mut dims = Dims::from_iter(dims);
        dims.sort_unstable();
        Over { dims, keepdim }
    }

    #[track_caller]
    pub fn reduce(self, reduction: Reduction, x: Tensor) -> Result<Tensor> {
        apply(Reduce { reduction, over: self, needs_elements: false }, [x])
    }

    fn extreme(self, reduction: Reduction, x: &Tensor) -> Result<Tensor> {
        apply(Reduce { reduction, over: self, needs_elements: true }, [x.clone()])
    }

    pub fn count(&self, x: &Tensor) -> Result<SymInt> {
        let sizes = x.extents();
        SymInt::product(x.mesh(), &Vec::from_iter(self.dims.iter().map(|&dim| sizes[dim])))
    }

    /// For each dimension of the result, that of the operand, unless it is a folded one.
    fn kept(&self, ndim: usize) -> impl Iterator<Item = Option<usize>> {
        let kept = (0..ndim).map(|dim| (!self.dims.contains(&dim)).then_some(dim));
        kept.filter(|dim| self.keepdim || dim.is_some())
    }

    fn shape(&self, of: &Shape) -> Shape {
        self.kept(of.len()).map(|dim| dim.map_or(1, |dim| of[dim])).collect()
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Reduce {
    pub reduction: Reduction,
    over: Over,
    needs_elements: bool,
}

impl Op for Reduce {
    fn name(&self) -> &'static str {
        match self.reduction {
            Reduction::Sum => "sum",
            Reduction::Max => "max",
            Reduction::Min => "min",
            SumOfSquares | WideSumOfSquares => "sum_of_squares",
            Reduction::LogSumExp => "logsumexp",
        }
    }

    fn attributes(&self) -> String {
        format!("{:?}", self.over.dims)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let Type { dtype, shape, .. } = operands[0];
        let is_empty = self.over.dims.iter().any(|&dim| shape[dim] == 0);
        ensure!(!(self.needs_elements && is_empty), "an axis to reduce is empty");
        let undefined = || Error::invalid(format!("it is not defined on {dtype}"));
        Ok(vec![Type::new(
            self.reduction.result(*dtype).ok_or_else(undefined)?,
            self.over.shape(shape),
        )])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let ndim = operands[0].ndim();
        let rule = Rule::new([factors(0..ndim)], [self.over.kept(ndim).collect()]);
        match self.reduction {
            Reduction::Sum => rule.linear_in([0]),
            SumOfSquares | WideSumOfSquares => rule,
            _ => Rule { combines: true, ..rule },
        }
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        match self.reduction {
            Reduction::Sum | SumOfSquares | WideSumOfSquares => Vec::new(),
            Reduction::Max | Reduction::Min => local.collectives("all_reduce", &self.over.dims),
            Reduction::LogSumExp => local.collectives("all_gather", &self.over.dims),
        }
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (mesh, layout) = (local.mesh, &local.operands[0].layout);
        let mut summary = operands[0].reduce(self.reduction, &self.over.dims)?;
        for axis in self.over.dims.iter().flat_map(|&dim| layout.axes_sharding(dim)) {
            summary = match self.reduction {
                Reduction::Sum | SumOfSquares | WideSumOfSquares => summary,
                Reduction::Max => mesh.all_reduce(axis, summary, Combine::Max)?,
                Reduction::Min => mesh.all_reduce(axis, summary, Combine::Min)?,
                Reduction::LogSumExp => {
                    mesh.stack_summaries(&[axis], &summary)?.reduce(self.reduction, &[0])?
                }
            };
        }
        Ok(vec![summary.reshape(&local.results[0].local_shape())?])
    }

    fn saves(&self) -> Saves {
        if self.reduction == Reduction::Sum { Saves::Nothing } else { Saves::Everything }
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (dtype, shape) = (&backward.operands[0].ty.dtype, backward.operands[0].ty.extents());
        let over = Over { keepdim: true, ..self.over.clone() };
        let kept: SymShape =
            over.kept(shape.len()).map(|dim| dim.map_or(SymInt::ONE, |dim| shape[dim])).collect();
        let dy = backward.cotangent(0)?.into_shape(kept.clone())?;
        let dx = match self.reduction {
            Reduction::Sum => dy.into_dtype(*dtype)?.broadcast_to(shape),
            SumOfSquares | WideSumOfSquares => {
                backward.operand(0)?.widened()? * (dy.into_dtype(dtype.widened())? * 2)
            }
            Reduction::LogSumExp => {
                dy * (backward.operand(0)?.widened()? - backward.result(0)?.into_shape(kept))?.exp()
            }
            Reduction::Max | Reduction::Min => {
                let extreme = backward.result(0)?.into_shape(kept)?;
                let ties = backward.operand(0)?.eq(&extreme)?;
                let count = over.reduce(Reduction::Sum, ties.cast(*dtype)?)?;
                // Nothing ties with NaN, which then reaches every element's gradient.
                let others = count.eq(0)?.select(extreme.detach().into_dtype(count.dtype()), 0);
                ties.select(dy.into_dtype(count.dtype())? / count, others)
            }
        };
        Ok(vec![Some(dx?)])
    }
}

/// Sums along the dimensions whose sizes, which follow as operands, turn out to be 1.
#[derive(Debug, PartialEq)]
struct Unbroadcast(Shape);

impl Intrinsic for Unbroadcast {
    fn name(&self) -> &'static str {
        "sum_to"
    }

    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![Spec {
            ty: Type::new(operands[0].ty.dtype, &self.0),
            layout: operands[0].layout.clone(),
        }])
    }

    fn evaluate(&self, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let sizes = operands[1..].iter().map(SymInt::held_by).collect::<Result<_>>()?;
        Ok(vec![operands.swap_remove(0).sum_to(sizes)?])
    }
}

impl Derivative for Unbroadcast {
    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?.broadcast_to(backward.operands[0].ty.extents())?)])
    }
}
