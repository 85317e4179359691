//! Layer norm and RMS norm.

use std::sync::Arc;

use oarlock_kernels::{Array, Norm};

use super::{Composition, Dropout, Local, Op, same_float_dtype};
use crate::autodiff::{Backward, Gradients, pullback};
use crate::error::ensure;
use crate::ops::apply::{apply, apply_all};
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Factors, Rule};
use crate::tensor::shape::Type;
use crate::{DType, Key, Placement, Result, Tensor};

impl Tensor {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, with the biased
    /// variance. The parameters of a 16-bit `x` may be `f32`, here and in `rms_norm`.
    #[track_caller]
    pub fn layer_norm(&self, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
        apply(Norm { centered: true, eps }, [self.clone(), weight.clone(), bias.clone()])
    }

    /// `x / sqrt(mean(x²) + eps) * weight` over the last axis.
    #[track_caller]
    pub fn rms_norm(&self, weight: &Tensor, eps: f64) -> Result<Tensor> {
        apply(Norm { centered: false, eps }, [self.clone(), weight.clone()])
    }
}

/// Rows can be cut apart, but not cut.
pub(super) fn whole_rows(ty: &Type) -> Factors {
    (0..ty.ndim()).map(|dim| (dim + 1 < ty.ndim()).then_some(dim)).collect()
}

impl Op for Norm {
    fn name(&self) -> &'static str {
        if self.centered { "layer_norm" } else { "rms_norm" }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        // Near 1, 16 bits are too few for what a weight learns, so the parameters may stay `f32`.
        let is_widened = operands[1].dtype == operands[0].dtype.widened();
        same_float_dtype(&operands[usize::from(is_widened)..])?;
        let width = &operands[0].shape[operands[0].ndim().saturating_sub(1)..];
        let fits =
            !width.is_empty() && operands[1..].iter().all(|it| it.shape.agreed(width).is_some());
        ensure!(fits, "each parameter must be a vector as long as the last axis");
        Ok(vec![operands[0].clone()])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::new(operands.iter().copied().map(whole_rows), results.iter().map(whole_rows))
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![operands[0].norm(*self, &operands[1], operands.get(2))?])
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let operands = [backward.operand(0)?, backward.operand(1)?, backward.cotangent(0)?];
        let op = NormGrad { norm: *self, widens: backward.is_summed_wider(1) };
        Ok(apply_all(op, operands)?.into_iter().map(Some).collect())
    }
}

impl Composition for Norm {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut x = operands[0].widened()?;
        if self.centered {
            // Far from zero, the rounding of the mean would pass for a deviation.
            x = x.below_max(-1)?;
            x = (&x - x.mean_keepdim(-1))?;
        }
        let scale = ((&x * &x)?.mean_keepdim(-1)? + self.eps)?.rsqrt()?;
        let mut y = ((x * scale)? * operands[1].widened())?;
        if let Some(bias) = operands.get(2) {
            y = (y + bias.widened())?;
        }
        Ok(vec![y.into_dtype(operands[0].dtype())?])
    }

    /// When rows are cut, the composition exchanges only their statistics.
    fn kernel_takes(&self, operands: &[Tensor]) -> bool {
        let x = &operands[0];
        x.dtype() != DType::F64 && !x.placements().contains(&Placement::Shard(x.ndim() - 1))
    }
}

/// What a graph makes of a sum and its norm. From `x`, a branch, the weight and any bias, it gives
/// `x + dropout(branch)`, and the norm of that.
#[derive(Debug, PartialEq)]
pub(crate) struct ResidualNorm {
    pub norm: Norm,
    pub dropout: Option<Dropout>,
}

impl Op for ResidualNorm {
    fn name(&self) -> &'static str {
        if self.norm.centered { "residual_layer_norm" } else { "residual_rms_norm" }
    }

    fn attributes(&self) -> String {
        self.dropout.map(|it| format!("dropout {}", it.probability)).unwrap_or_default()
    }

    fn key(&self) -> Option<Key> {
        self.dropout.map(|it| it.key)
    }

    fn rekeyed(&self, key: Key) -> Option<Arc<dyn Op>> {
        Some(Arc::new(ResidualNorm { dropout: Some(Dropout { key, ..self.dropout? }), ..*self }))
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        self.norm.rule(operands, results)
    }

    fn run(&self, local: &Local, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let (branch, spec) = (operands.remove(1), &local.operands[1]);
        let dropout =
            self.dropout.map(|it| it.for_piece(&spec.ty.shape, &spec.region())).transpose()?;
        let (branch, bias) = ((branch, dropout.as_ref()), operands.get(2));
        Ok(operands[0].residual_norm(branch, self.norm, &operands[1], bias)?.into())
    }
}

/// From `x`, the weight and the cotangent, gives the gradients of `x`, the weight and the bias. A
/// lowered graph may give it a fourth operand, which it adds to the first.
#[derive(Debug, PartialEq)]
pub(crate) struct NormGrad {
    norm: Norm,
    /// Whether the last two are `f32` for 16-bit operands.
    widens: bool,
}

impl NormGrad {
    fn dtype_of_sums(&self, operands: DType) -> DType {
        if self.widens { operands.widened() } else { operands }
    }
}

impl Op for NormGrad {
    fn name(&self) -> &'static str {
        "norm_grad"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let sums = Type { dtype: self.dtype_of_sums(operands[1].dtype), ..operands[1].clone() };
        Ok(vec![operands[0].clone(), sums.clone(), sums])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        self.norm.rule(operands, results).linear_in([2])
    }

    fn terms(&self, _: &[Tensor]) -> Terms {
        Terms::Grown
    }

    fn run(&self, _: &Local, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let (dtype, addend) = (self.dtype_of_sums(operands[1].dtype()), operands.drain(3..).next());
        let [dx, weight, bias] =
            operands[0].norm_grad(self.norm, &operands[1], &operands[2], addend)?;
        Ok(vec![dx, weight.cast(dtype)?, bias.cast(dtype)?])
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }
}

impl Composition for NormGrad {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        // No gradient depends on the value of the bias, so the weight's stands in for it.
        let weight = operands[1].cast(self.dtype_of_sums(operands[1].dtype()))?;
        let inputs = [operands[0].clone(), weight.clone(), weight.detach()];
        let gradients = pullback(&inputs, vec![operands[2].clone()], |it| self.norm.compose(it))?;
        Ok(gradients.into_iter().flatten().collect())
    }
}
