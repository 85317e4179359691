//! The AdamW update of one parameter.

use std::sync::Arc;

use oarlock_kernels::{self as kernels, Array};

use super::{Local, Op, exactly};
use crate::error::ensure;
use crate::ops::apply::{apply_all, composite};
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::{Binder, SymInt};
use crate::{DType, Placement, Result, Tensor};

/// What one step of AdamW does to every parameter. Programs use `optim::AdamW`.
#[doc(hidden)]
pub struct AdamWStep {
    pub betas: [Setting; 2],
    pub eps: Setting,
    pub weight_decay: Setting,
    /// An `f64` scalar.
    pub lr: Tensor,
    /// Multiplies `lr` on the host, where a product of tensors would have to be read back.
    pub lr_factor: f64,
    /// An `i64` scalar, from 1.
    pub count: Tensor,
    /// Multiplies the gradients. If it is NaN, nothing changes.
    pub scale: Tensor,
}

/// A number that is part of a graph, or an `f64` scalar that may differ in each of its runs.
#[doc(hidden)]
pub enum Setting {
    Fixed(f64),
    Varying(Tensor),
}

impl Setting {
    fn bits(&self) -> Result<SymInt> {
        match self {
            Setting::Fixed(number) => Ok(SymInt::Known(number.to_bits() as i64)),
            Setting::Varying(scalar) => SymInt::read(scalar),
        }
    }
}

impl Tensor {
    /// Updates this parameter and its two moments, in place unless they are shared. They keep
    /// their layout.
    #[doc(hidden)]
    #[track_caller]
    pub fn adamw_update(
        &mut self,
        step: &AdamWStep,
        [first, second]: [&mut Tensor; 2],
        gradient: &Tensor,
    ) -> Result<()> {
        // All that a caller can get wrong is found before the state is handed over.
        let (gradient, [scale, count], update) = composite("adamw", &[self, gradient], || {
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
            let here = |scalar: Tensor| {
                scalar.moved(&layout.mesh.replicated().placements)?.sent_to(&layout.mesh)
            };
            let scale = here(step.scale.detach().into_dtype(first.dtype())?)?;
            let AdamWStep { betas: [beta1, beta2], eps, weight_decay, lr, lr_factor, .. } = step;
            let settings = [
                SymInt::read(lr)?,
                beta1.bits()?,
                beta2.bits()?,
                eps.bits()?,
                weight_decay.bits()?,
            ];
            let update = AdamWUpdates(vec![Update { settings, lr_factor: *lr_factor }]);
            Ok((gradient, [scale, here(step.count.clone())?], update))
        })?;
        let state = [self, first, second];
        let mut operands = vec![gradient, scale.clone(), count];
        let state = state.map(|slot| {
            let old = std::mem::replace(slot, scale.clone());
            operands.push(Tensor { origin: None, compute: None, ..old });
            slot
        });
        let updated = match operands[3].dtype() {
            DType::F32 => apply_all(update, operands)?,
            _ => step.in_plain_ops(operands)?,
        };
        state.into_iter().zip(updated).for_each(|(slot, updated)| *slot = updated);
        Ok(())
    }
}

/// From each parameter's gradient, its scale, the number of the step, the parameter and the moments,
/// gives the last three anew. Only a lowered graph has one for several parameters.
#[derive(Debug, PartialEq)]
pub(crate) struct AdamWUpdates(pub Vec<Update>);

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Update {
    /// The bits of the learning rate, both betas, eps and the weight decay.
    settings: [SymInt; 5],
    lr_factor: f64,
}

impl Op for AdamWUpdates {
    fn name(&self) -> &'static str {
        "adamw"
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        let mut updates = self.0.clone();
        for setting in updates.iter_mut().flat_map(|it| &mut it.settings) {
            *setting = setting.bound(bind)?;
        }
        Ok(Some(Arc::new(AdamWUpdates(updates))))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(operands[3..].iter().copied().cloned().collect())
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results)
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let mut operands = operands.into_iter();
        let update = |Update { settings, lr_factor }: &Update| {
            let [lr, beta1, beta2, eps, weight_decay] =
                settings.map(|it| it.get().map(|bits| f64::from_bits(bits as u64)));
            let (lr, betas) = (lr? * lr_factor, [beta1?, beta2?]);
            let step = kernels::AdamW { lr, betas, eps: eps?, weight_decay: weight_decay? };
            let [gradient, scale, count, state @ ..]: [Array; 6] =
                exactly(operands.by_ref().take(6).collect())?;
            Ok(kernels::Update { step, gradient, scale, count, state })
        };
        let updates = self.0.iter().map(update).collect::<Result<_>>()?;
        Ok(kernels::Update::apply(updates)?.into_flattened())
    }
}

impl AdamWStep {
    /// What [`AdamWUpdates`] does, in any dtype.
    fn in_plain_ops(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [gradient, scale, count, old @ ..]: [Tensor; 6] = exactly(operands)?;
        let (gradient, dtype) = ((gradient * &scale)?, scale.dtype());
        let scalar = |setting: &Setting| match setting {
            Setting::Fixed(number) => self.lr.layout().scalar(*number),
            Setting::Varying(scalar) => Ok(scalar.clone()),
        };
        let (beta1, beta2) = (&scalar(&self.betas[0])?, &scalar(&self.betas[1])?);
        let share = |beta: &Tensor| (1.0 - beta)?.cast(dtype);
        let first = ((&old[1] * beta1.cast(dtype))? + &gradient * share(beta1))?;
        let second = ((&old[2] * beta2.cast(dtype))? + (&gradient * share(beta2))? * &gradient)?;
        let (lr, count) = (&(&self.lr * self.lr_factor)?, count.cast(DType::F64)?);
        let correction = |beta: &Tensor| 1.0 - beta.pow(&count)?;
        let root = (second.sqrt()? / correction(beta2)?.sqrt()?.cast(dtype))?;
        let root = (root + scalar(&self.eps)?.cast(dtype))?;
        let change = (&first * (lr / correction(beta1))?.cast(dtype)) / root;
        let kept = (1.0 - (lr * scalar(&self.weight_decay))?)?;
        let decayed = (old[0].widened()? * kept.cast(dtype))?;
        let (new, is_number) =
            ([(decayed - change)?.into_dtype(old[0].dtype())?, first, second], scale.eq(&scale)?);
        new.into_iter().zip(old).map(|(new, old)| is_number.select(new, old)).collect()
    }
}
