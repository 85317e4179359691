//! Functions of one element, casts, and changes of placement.

use std::f64::consts::FRAC_2_SQRT_PI;

use oarlock_kernels::{Array, Binary, Unary};

use super::{Local, Op, exactly};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::spmd::layout::Placements;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::{DType, Placement, Result, Tensor};

macro_rules! unary_ops {
    ($($(#[$doc:meta])* $method:ident => $op:ident,)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(&self) -> Result<Tensor> {
                apply(Unary::$op, [self.clone()])
            }
        )*}

        fn name(op: Unary) -> &'static str {
            match op {
                Unary::SignedZero => "signed_zero",
                $(Unary::$op => stringify!($method),)*
            }
        }
    };
}

unary_ops! {
    /// `-x`.
    neg => Neg,
    /// `|x|`, with gradient 0 at 0.
    abs => Abs,
    /// -1, 0 or 1. NaN gives 0.
    sign => Sign,
    /// `max(x, 0)`, with gradient 0 at 0.
    relu => Relu,
    /// The largest whole number that is not above `x`, in the same dtype. Its gradient is 0.
    floor => Floor,
    /// `e^x`.
    exp => Exp,
    /// The natural logarithm.
    log => Log,
    /// `log(1 + x)`, which stays accurate for small `x`.
    log1p => Log1p,
    /// The square root.
    sqrt => Sqrt,
    /// `1 / sqrt(x)`.
    rsqrt => Rsqrt,
    /// The hyperbolic tangent.
    tanh => Tanh,
    /// `1 / (1 + e^-x)`.
    sigmoid => Sigmoid,
    /// The Gaussian error linear unit, in its tanh form.
    gelu => Gelu,
    /// `x * (1 + erf(x / sqrt(2))) / 2`, which is PyTorch's default GELU.
    gelu_exact => GeluExact,
    /// The error function.
    erf => Erf,
    /// `log(1 + e^x)`. As in PyTorch, it is `x` itself above 20.
    softplus => Softplus,
    /// `x * sigmoid(x)`.
    silu => Silu,
    /// The sine.
    sin => Sin,
    /// The cosine.
    cos => Cos,
    /// Logical negation of booleans.
    not => Not,
}

impl Tensor {
    /// Converts the elements. Floats become integers by truncation, and all but zero is `true`.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        self.clone().into_dtype(dtype)
    }

    /// The same value under other placements, one for each mesh axis.
    #[track_caller]
    pub fn reshard(&self, placements: impl AsRef<[Placement]>) -> Result<Tensor> {
        composite("reshard", &[self], || {
            self.mesh().world().allow_transfers(|| self.clone().settled(placements.as_ref()))
        })
    }

    /// The same value under these placements, in a buffer that holds nothing else.
    pub(super) fn settled(self, placements: &[Placement]) -> Result<Tensor> {
        apply(Identity::At(placements.into()), [self])
    }

    #[track_caller]
    pub(crate) fn into_dtype(self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype() { Ok(self) } else { apply(Cast(dtype), [self]) }
    }

    /// The same value, no longer partial, for a composition that would otherwise sum it at each use.
    pub(crate) fn summed(&self) -> Result<Tensor> {
        match self.placements().contains(&Placement::Partial) {
            true => apply(Identity::Summed, [self.clone()]),
            false => Ok(self.clone()),
        }
    }

    /// This float tensor ready for a composition: summed, and in `f32` if it has 16 bits.
    pub(crate) fn widened(&self) -> Result<Tensor> {
        ensure!(self.dtype().is_float(), "it takes floats, not {}", self.dtype());
        self.summed()?.into_dtype(self.dtype().widened())
    }
}

impl Op for Unary {
    fn name(&self) -> &'static str {
        name(*self)
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        ensure!(self.accepts(operands[0].dtype), "it is not defined on {}", operands[0].dtype);
        Ok(vec![operands[0].clone()])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let rule = Rule::elementwise(operands, results);
        if *self == Unary::Neg { rule.linear_in([0]) } else { rule }
    }

    fn is_pointwise_within(&self, dtype: DType) -> bool {
        self.accepts(dtype)
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [x] = exactly(operands)?;
        Ok(vec![x.unary(*self)?])
    }

    fn saves(&self) -> Saves {
        use Unary::*;
        match self {
            Neg | Sign | SignedZero | Floor | Not => Saves::Nothing,
            Relu | Exp | Sqrt | Rsqrt | Tanh | Sigmoid => Saves::Results,
            Abs | Log | Log1p | Gelu | GeluExact | Erf | Softplus | Silu | Sin | Cos => {
                Saves::Operands
            }
        }
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let dy = backward.cotangent(0)?;
        let dx = match self {
            Unary::Sign | Unary::SignedZero | Unary::Floor | Unary::Not => return Ok(Vec::new()),
            Unary::Neg => -dy,
            Unary::Abs => dy * backward.operand(0)?.sign(),
            Unary::Relu => backward.result(0)?.le(0)?.select(0, dy),
            Unary::Exp => dy * backward.result(0),
            Unary::Log => dy / backward.operand(0),
            Unary::Log1p => dy / (backward.operand(0)? + 1),
            Unary::Sqrt => dy / (backward.result(0)? * 2),
            Unary::Rsqrt => backward.result(0).and_then(|y| dy * (y.pow(3)? * -0.5)),
            Unary::Tanh => backward.result(0).and_then(|y| dy * (1.0 - (&y * &y)?)),
            Unary::Sigmoid => backward.result(0).and_then(|y| dy * ((1.0 - &y) * y)),
            Unary::Gelu => backward.operand(0)?.binary(Binary::GeluGrad, dy),
            Unary::GeluExact => backward.operand(0)?.binary(Binary::GeluExactGrad, dy),
            Unary::Erf => {
                let x = backward.operand(0)?;
                dy * ((-(&x * &x)?)?.exp()? * FRAC_2_SQRT_PI)
            }
            Unary::Softplus => {
                backward.operand(0).and_then(|x| dy * x.gt(20)?.select(1, x.sigmoid()))
            }
            Unary::Silu => backward.operand(0)?.binary(Binary::SiluGrad, dy),
            Unary::Sin => dy * backward.operand(0)?.cos(),
            Unary::Cos => dy * -backward.operand(0)?.sin()?,
        };
        Ok(vec![Some(dx?)])
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Cast(DType);

impl Op for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type { dtype: self.0, ..operands[0].clone() }])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let (from, to) = (operands[0].dtype, self.0);
        let keeps_values = to.is_float() || (from.is_integer() && to == DType::I64);
        let rule = Rule { keeps_values, ..Rule::elementwise(operands, results) };
        // Rounding the terms of a sum is not rounding the sum.
        let exact = from.is_float() && to.is_float() && to.size() > from.size();
        if exact { rule.linear_in([0]) } else { rule }
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![operands[0].cast(self.0)?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?)])
    }
}

/// What a graph makes of several casts, each to the dtype of its result.
#[derive(Debug, PartialEq)]
pub(crate) struct Casts;

impl Op for Casts {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::default()
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let casts = operands.into_iter().zip(local.results.iter().map(|it| it.ty.dtype));
        Ok(Array::cast_all(&Vec::from_iter(casts))?)
    }
}

/// Changes no value, so its rule is what counts.
#[derive(Debug, PartialEq)]
enum Identity {
    At(Placements),
    Summed,
}

impl Op for Identity {
    fn name(&self) -> &'static str {
        "reshard"
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        match self {
            Identity::At(placements) => Rule::fixed(placements),
            Identity::Summed => Rule { keeps_values: true, ..Rule::elementwise(operands, results) },
        }
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [x] = exactly(operands)?;
        Ok(vec![if matches!(self, Identity::At(_)) { x.compact()? } else { x }])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(backward.cotangent(0)?)])
    }
}
