//! The AdamW update of one parameter.

use oarlock_kernels::{AdamW, Array};

use super::{Composition, Local, Op, exactly};
use crate::apply::{apply_all, composite};
use crate::error::ensure;
use crate::shape::Type;
use crate::spmd::rule::Rule;
use crate::{DType, Placement, Result, Tensor};

impl Tensor {
    /// Updates this parameter and its two moments from `gradient * scale`, in place unless they
    /// are shared. They keep their layout. Programs use `optim::AdamW`.
    #[doc(hidden)]
    #[track_caller]
    pub fn adamw_update(
        &mut self,
        step: AdamW,
        [first, second]: [&mut Tensor; 2],
        gradient: &Tensor,
        scale: &Tensor,
    ) -> Result<()> {
        // All that a caller can get wrong is found before the state is handed over.
        let (gradient, scale) = composite("adamw", &[self, gradient], || {
            let (ty, layout) = (&self.spec.ty, self.layout());
            ensure!(
                ty.dtype.is_float() && !layout.placements.contains(&Placement::Partial),
                "a parameter must be a float, and not partial"
            );
            ensure!(gradient.shape() == self.shape(), "the gradient has another shape");
            for moment in [&first, &second] {
                let fits = moment.spec.ty == Type::new(ty.dtype.widened(), &ty.shape);
                ensure!(fits && moment.layout() == layout, "the optimizer was made for {moment:?}");
            }
            ensure!(gradient.mesh() == self.mesh(), "the gradient is on another mesh");
            let gradient =
                gradient.detach().into_dtype(first.dtype())?.moved(&layout.placements)?;
            let scale = scale.detach().into_dtype(first.dtype())?;
            Ok((gradient, scale.moved(&layout.mesh.replicated().placements)?))
        })?;
        let state = [self, first, second];
        let mut operands = vec![gradient, scale.clone()];
        let state = state.map(|slot| {
            let old = std::mem::replace(slot, scale.clone());
            operands.push(Tensor { origin: None, compute: None, ..old });
            slot
        });
        for (slot, updated) in state.into_iter().zip(apply_all(step, operands)?) {
            *slot = updated;
        }
        Ok(())
    }
}

/// From the gradient, its scale, the parameter and the moments, gives the last three anew.
impl Op for AdamW {
    fn name(&self) -> &'static str {
        "adamw"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(operands[2..].iter().copied().cloned().collect())
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results)
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [gradient, scale, state @ ..]: [Array; 5] = exactly(operands)?;
        Ok(gradient.adamw(self, &scale, state)?.into())
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }
}

impl Composition for AdamW {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let [gradient, scale, parameter, first, second] = exactly(operands.to_vec())?;
        let (gradient, [beta1, beta2]) = ((gradient * scale)?, self.betas);
        let first = ((first * beta1)? + &gradient * (1.0 - beta1))?;
        let second = ((second * beta2)? + (&gradient * &gradient)? * (1.0 - beta2))?;
        let [correction1, correction2] = self.bias_corrections();
        let change =
            (&first * (self.lr / correction1))? / ((&second / correction2)?.sqrt()? + self.eps);
        let decayed = (parameter.widened()? * (1.0 - self.lr * self.weight_decay))?;
        Ok(vec![(decayed - change)?.into_dtype(parameter.dtype())?, first, second])
    }

    fn kernel_takes(&self, operands: &[Tensor]) -> bool {
        operands[2].dtype() == DType::F32
    }
}
