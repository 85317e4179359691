//! Functions of two elements, and the choice between two. Operands broadcast as in NumPy.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};
use std::sync::Arc;

use oarlock_kernels::{Array, Binary, Scalar};

use super::operators::Side;
use super::{Local, Op, Operand, exactly, same_dtype};
use crate::autodiff::{Backward, Gradients, Saves, pullback};
use crate::error::ensure;
use crate::ops::apply::apply;
use crate::spmd::faults::Hazard;
use crate::spmd::layout::Spec;
use crate::spmd::overflow::Terms;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::{DType, Error, Result, Tensor};

macro_rules! binary_ops {
    ($($(#[$doc:meta])* $method:ident => $op:ident,)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(&self, y: impl Operand) -> Result<Tensor> {
                self.clone().binary(Binary::$op, y)
            }
        )*}

        fn name(op: Binary) -> &'static str {
            match op {
                Binary::Add => "add",
                Binary::Sub => "sub",
                Binary::Mul => "mul",
                Binary::Div => "div",
                Binary::GeluGrad => "gelu_grad",
                Binary::GeluExactGrad => "gelu_exact_grad",
                Binary::SiluGrad => "silu_grad",
                $(Binary::$op => stringify!($method),)*
            }
        }
    };
}

binary_ops! {
    /// `x` to the power `y`, for floats.
    pow => Pow,
    /// The larger of each pair. At a tie, each side gets half the gradient.
    maximum => Maximum,
    /// The smaller of each pair. At a tie, each side gets half the gradient.
    minimum => Minimum,
    /// Integer division that rounds down, as in Python.
    floor_div => FloorDiv,
    /// The remainder of [`floor_div`](Tensor::floor_div), which has the sign of `y`.
    rem => Rem,
    /// `x < y`.
    lt => Lt,
    /// `x <= y`.
    le => Le,
    /// `x > y`.
    gt => Gt,
    /// `x >= y`.
    ge => Ge,
    /// `x == y`.
    eq => Eq,
    /// `x != y`.
    ne => Ne,
    /// Logical and of booleans.
    and => And,
    /// Logical or of booleans.
    or => Or,
}

impl Tensor {
    /// Takes from `x` where this boolean tensor is true, and from `y` elsewhere.
    /// One of the two may be a number.
    #[doc(alias = "where")]
    #[track_caller]
    pub fn select(&self, x: impl Operand, y: impl Operand) -> Result<Tensor> {
        let like = match x.tensor().or(y.tensor()) {
            Some(like) => like.clone(),
            None => self.mesh().replicated().zeros([], DType::F32)?,
        };
        apply(Select, [self.clone(), x.beside(&like, "select")?, y.beside(&like, "select")?])
    }

    #[track_caller]
    pub(super) fn binary(self, op: Binary, y: impl Operand) -> Result<Tensor> {
        self.combined(op, y, Side::Right)
    }
}

impl Op for Binary {
    fn name(&self) -> &'static str {
        name(*self)
    }

    fn may_fault(&self) -> bool {
        matches!(self, Binary::FloorDiv | Binary::Rem)
    }

    fn hazard(&self, _: &[Arc<Spec>]) -> Option<Hazard> {
        self.may_fault().then_some(Hazard::ZeroDivisor)
    }

    /// What counters and their tests need.
    fn fold(&self, operands: &[Scalar]) -> Option<Scalar> {
        let &[Scalar::Int(x), Scalar::Int(y)] = operands else { return None };
        Some(Scalar::Int(match self {
            Binary::Add => x.checked_add(y)?,
            Binary::Sub => x.checked_sub(y)?,
            Binary::Mul => x.checked_mul(y)?,
            Binary::And => x & y,
            Binary::Or => x | y,
            Binary::Lt => (x < y).into(),
            Binary::Le => (x <= y).into(),
            Binary::Gt => (x > y).into(),
            Binary::Ge => (x >= y).into(),
            Binary::Eq => (x == y).into(),
            Binary::Ne => (x != y).into(),
            _ => return None,
        }))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let dtype = same_dtype(operands)?;
        let undefined = || Error::invalid(format!("it is not defined on {dtype}"));
        let shape = operands[0].shape.broadcast(&operands[1].shape)?;
        Ok(vec![Type::new(self.result(dtype).ok_or_else(undefined)?, shape)])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let rule = Rule::elementwise(operands, results);
        match self {
            Binary::Add | Binary::Sub => rule.linear_in([0, 1]),
            Binary::Mul => rule.linear_in([0]).linear_in([1]),
            Binary::Div => rule.linear_in([0]),
            Binary::GeluGrad | Binary::GeluExactGrad | Binary::SiluGrad => rule.linear_in([1]),
            _ => rule,
        }
    }

    fn is_pointwise_within(&self, dtype: DType) -> bool {
        self.result(dtype) == Some(dtype)
    }

    fn terms(&self, operands: &[Tensor]) -> Terms {
        let factor = match (self, operands.iter().find_map(Tensor::number)) {
            (Binary::Add | Binary::Sub, _)
            | (Binary::GeluGrad | Binary::GeluExactGrad | Binary::SiluGrad, _) => {
                return Terms::Grown;
            }
            (Binary::Mul, Some(number)) => number.to_f64().abs(),
            (Binary::Div, Some(number)) => number.to_f64().abs().recip(),
            _ => return Terms::Scaled,
        };
        match factor {
            0.0 => Terms::Zeroed,
            ..=1.0 => Terms::Bounded,
            _ => Terms::Scaled,
        }
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [x, y] = exactly(operands)?;
        let tag = if self.may_fault() { local.fault_tag(Hazard::ZeroDivisor) } else { 0 };
        Ok(vec![x.binary(*self, y, &local.results[0].local_shape(), tag)?])
    }

    fn saves(&self) -> Saves {
        if matches!(self, Binary::Add | Binary::Sub) { Saves::Nothing } else { Saves::Operands }
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let dz = backward.cotangent(0)?;
        match self {
            Binary::Add => return unbroadcast(backward, 0, || Ok(dz.clone()), || Ok(dz.clone())),
            Binary::Sub => return unbroadcast(backward, 0, || Ok(dz.clone()), || -&dz),
            _ => {}
        }
        let (x, y) = (backward.operand(0)?, backward.operand(1)?);
        match self {
            Binary::Mul => unbroadcast(backward, 0, || &dz * &y, || &dz * &x),
            Binary::Div => unbroadcast(backward, 0, || &dz / &y, || &dz * -((&x / &y) / &y)?),
            Binary::Pow => {
                // The selections keep 0 · ∞ out of both gradients at a base of zero, and
                // a base of NaN out of the first at a power of zero.
                let lowered = || x.abs()?.gt(0)?.or(y.ne(0))?.select(&y - 1, 0);
                let log = || x.eq(0)?.and(y.ge(0))?.select(1, &x)?.log();
                unbroadcast(
                    backward,
                    0,
                    || &dz * (&y * x.pow(lowered())),
                    || &dz * (x.pow(&y)? * log()),
                )
            }
            Binary::Maximum | Binary::Minimum => {
                let loses = if *self == Binary::Maximum { Binary::Lt } else { Binary::Gt };
                let share = |own: &Tensor, other: &Tensor| {
                    own.clone()
                        .binary(loses, other)?
                        .select(0, own.eq(other)?.select(&dz * 0.5, &dz))
                };
                unbroadcast(backward, 0, || share(&x, &y), || share(&y, &x))
            }
            Binary::GeluGrad | Binary::GeluExactGrad | Binary::SiluGrad => {
                let slope = match self {
                    Binary::GeluGrad => gelu_slope,
                    Binary::GeluExactGrad => gelu_exact_slope,
                    _ => silu_slope,
                };
                pullback(&[x, y], vec![dz], |it| Ok(vec![(&it[1] * slope(&it[0]))?]))
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// The wanted gradients of operands `first` and `first + 1`, summed back to their shapes.
fn unbroadcast(
    backward: &Backward,
    first: usize,
    dx: impl FnOnce() -> Result<Tensor>,
    dy: impl FnOnce() -> Result<Tensor>,
) -> Result<Gradients> {
    let shape = |operand: usize| backward.operands[operand].ty.extents();
    let mut gradients = vec![None; first];
    gradients.push(backward.if_wanted(first, || dx()?.sum_to(shape(first)))?);
    gradients.push(backward.if_wanted(first + 1, || dy()?.sum_to(shape(first + 1)))?);
    Ok(gradients)
}

fn gelu_slope(x: &Tensor) -> Result<Tensor> {
    const CUBIC: f64 = 0.044715;
    let scale = FRAC_2_PI.sqrt();
    let square = (x * x)?;
    let tanh = (x * ((&square * (scale * CUBIC))? + scale))?.tanh()?;
    let inner_slope = ((square * (3.0 * scale * CUBIC))? + scale)?;
    ((((1.0 - (&tanh * &tanh)?) * inner_slope) * x + tanh)? + 1)? * 0.5
}

fn silu_slope(x: &Tensor) -> Result<Tensor> {
    let gate = x.sigmoid()?;
    ((x * (1.0 - &gate))? + 1) * gate
}

fn gelu_exact_slope(x: &Tensor) -> Result<Tensor> {
    let density = (((x * x)? * -0.5)?.exp()? / TAU.sqrt())?;
    (((x * FRAC_1_SQRT_2)?.erf()? + 1)? * 0.5)? + (x * density)
}

#[derive(Debug, PartialEq)]
pub(crate) struct Select;

impl Op for Select {
    fn name(&self) -> &'static str {
        "select"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        ensure!(operands[0].dtype == DType::Bool, "the condition must be bool");
        let shape =
            operands[0].shape.broadcast(&operands[1].shape)?.broadcast(&operands[2].shape)?;
        Ok(vec![Type::new(same_dtype(&operands[1..])?, shape)])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results).linear_in([1, 2])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [condition, x, y] = exactly(operands)?;
        Ok(vec![condition.select(&x, &y, &local.results[0].local_shape())?])
    }

    fn saves(&self) -> Saves {
        Saves::Operand(0)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (condition, dz) = (backward.operand(0)?, backward.cotangent(0)?);
        unbroadcast(backward, 1, || condition.select(&dz, 0), || condition.select(0, &dz))
    }
}
