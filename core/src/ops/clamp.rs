//! Limiting elements to a range.

use oarlock_kernels::{Array, Binary};

use super::{Local, Op, Operand, same_dtype};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::apply;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// Raises each element to at least `min`, and then lowers it to at most `max`. NaN stays NaN.
    ///
    /// As in PyTorch, an element that equals a bound gets no gradient if the bounds are numbers.
    /// If a bound is a tensor, the element and the bound get half each.
    #[doc(alias = "clip")]
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Result<Tensor> {
        let are_numbers = min.tensor().is_none() && max.tensor().is_none();
        let op = if are_numbers { Clamp::BetweenNumbers } else { Clamp::BetweenTensors };
        apply(op, [self.clone(), min.beside(self, "clamp")?, max.beside(self, "clamp")?])
    }

    /// [`clamp`](Tensor::clamp) with only a lower bound.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Result<Tensor> {
        match min.tensor() {
            Some(_) => self.maximum(min),
            None => apply(Clamp::AboveNumber, [self.clone(), min.beside(self, "clamp")?]),
        }
    }

    /// [`clamp`](Tensor::clamp) with only an upper bound.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Result<Tensor> {
        match max.tensor() {
            Some(_) => self.minimum(max),
            None => apply(Clamp::BelowNumber, [self.clone(), max.beside(self, "clamp")?]),
        }
    }
}

/// Its operands are a tensor and its bounds. It differs from `maximum` and `minimum` only in its
/// gradients at a bound and at NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Clamp {
    AboveNumber,
    BelowNumber,
    BetweenNumbers,
    BetweenTensors,
}

impl Clamp {
    /// For each bound, the op that applies it, and the test for elements that are strictly inside.
    fn limits(self) -> &'static [(Binary, Binary)] {
        const BOTH: &[(Binary, Binary)] =
            &[(Binary::Maximum, Binary::Gt), (Binary::Minimum, Binary::Lt)];
        match self {
            Clamp::AboveNumber => &BOTH[..1],
            Clamp::BelowNumber => &BOTH[1..],
            Clamp::BetweenNumbers | Clamp::BetweenTensors => BOTH,
        }
    }
}

impl Op for Clamp {
    fn name(&self) -> &'static str {
        "clamp"
    }

    fn attributes(&self) -> String {
        let side = match self {
            Clamp::AboveNumber => "min",
            Clamp::BelowNumber => "max",
            Clamp::BetweenNumbers | Clamp::BetweenTensors => "",
        };
        side.to_owned()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let dtype = same_dtype(operands)?;
        ensure!(dtype != DType::Bool, "it is not defined on bool");
        let first = operands[0].shape.clone();
        let shape = operands[1..].iter().try_fold(first, |all, it| all.broadcast(&it.shape))?;
        Ok(vec![Type::new(dtype, shape)])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results)
    }

    fn is_pointwise_within(&self, dtype: DType) -> bool {
        dtype != DType::Bool
    }

    fn run(&self, local: &Local, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let (mut x, shape) = (operands.remove(0), local.results[0].local_shape());
        for (&(limit, _), bound) in self.limits().iter().zip(operands) {
            x = x.binary(limit, bound, &shape, 0)?;
        }
        Ok(vec![x])
    }

    fn saves(&self) -> Saves {
        Saves::Operands
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (mut dy, operands) = (backward.cotangent(0)?, backward.saved_operands()?);
        let x = &operands[0];
        if *self != Clamp::BetweenTensors {
            for (&(_, is_inside), bound) in self.limits().iter().zip(&operands[1..]) {
                dy = x.clone().binary(is_inside, bound)?.select(dy, 0)?;
            }
            return Ok(vec![Some(dy)]);
        }
        // Bounds that are equal share nothing, and of bounds that cross, the upper takes all.
        let (min, max) = (&operands[1], &operands[2]);
        let (are_apart, are_ordered, half) = (min.lt(max)?, min.le(max)?, (&dy * 0.5)?);
        let (at_min, at_max) = (x.eq(min)?.and(&are_apart)?, x.eq(max)?.and(&are_apart)?);
        let (is_below, is_above) = (x.lt(min)?, x.gt(max)?);
        let gradient = |operand: usize| {
            let (shares, takes_all) = match operand {
                0 => (at_min.or(&at_max)?, is_below.or(&is_above)?.not()?),
                1 => (at_min.clone(), is_below.and(&are_ordered)?),
                _ => (at_max.clone(), is_above.and(&are_ordered)?.or(max.lt(min))?),
            };
            let sizes = backward.operands[operand].ty.extents();
            shares.select(&half, takes_all.select(&dy, 0))?.sum_to(sizes)
        };
        (0..3).map(|operand| backward.if_wanted(operand, || gradient(operand))).collect()
    }
}
