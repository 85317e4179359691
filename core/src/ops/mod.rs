//! Ops. Each is defined once, in its family's file: types, sharding, kernel call and gradient.

mod adamw;
mod assign;
mod attention;
mod binary;
mod contract;
mod create;
mod cross_entropy;
mod custom;
mod index;
mod norm;
mod operators;
mod random;
mod rearrange;
mod reduce;
mod reshape;
mod scan;
mod unary;

use std::sync::Arc;

pub use attention::Attention;
pub use contract::einsum;
pub use cross_entropy::IGNORED_LABEL;
pub use custom::CustomOp;
use oarlock_kernels::{Array, Device};
pub use operators::Operand;
pub use rearrange::{concat, concat_by, stack};

use crate::autodiff::{Backward, Gradients, Saves, pullback};
use crate::error::ensure;
use crate::faults::Hazard;
use crate::layout::Spec;
use crate::shape::Type;
use crate::spmd::rule::Rule;
use crate::{DType, Error, Mesh, Result, Tensor};

/// A primitive. The value holds its attributes, which are the same on every rank.
pub(crate) trait Op: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// Checks the operands, and gives the types of the results.
    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>>;

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule;

    /// Computes this rank's pieces of the results from its pieces of the operands.
    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>>;

    /// For a fused op, the same function in plainer ops.
    fn composition(&self) -> Option<&dyn Composition> {
        None
    }

    /// What [`gradient`](Op::gradient) reads.
    fn saves(&self) -> Saves {
        if self.composition().is_some() { Saves::Operands } else { Saves::Nothing }
    }

    /// The operands' gradients, in any float dtype. By default, those of the composition.
    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let Some(plain) = self.composition() else {
            return Err(Error::invalid(format!("`{}` has no gradient", self.name())));
        };
        let operands = (0..backward.operands.len()).map(|index| backward.operand(index));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        pullback(&operands, backward.cotangents()?, |operands| plain.compose(operands))
    }
}

/// The plain form of a fused op. It serves higher orders, and what the kernel cannot take.
pub(crate) trait Composition {
    /// May leave out trailing results that only the fused gradient reads.
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>>;

    fn kernel_takes(&self, operands: &[Tensor]) -> bool {
        operands[0].dtype().widened() == DType::F32
    }
}

/// Where this rank's pieces lie in the operands and results of an op.
pub(crate) struct Local<'a> {
    pub mesh: &'a Mesh,
    pub operands: &'a [Arc<Spec>],
    pub results: &'a [Arc<Spec>],
}

impl Local<'_> {
    pub fn device(&self) -> &Device {
        self.mesh.world().device()
    }

    pub fn fault_tag(&self, hazard: Hazard) -> u32 {
        self.mesh.world().fault_tag(if self.mesh.is_alone() { Hazard::Local } else { hazard })
    }
}

/// The operands of an op that takes exactly `N`.
fn exactly<T, const N: usize>(operands: Vec<T>) -> Result<[T; N]> {
    operands.try_into().map_err(|_| Error::invalid(format!("expected {N} operands")))
}

fn same_dtype(operands: &[&Type]) -> Result<DType> {
    let dtype = operands[0].dtype;
    for other in operands {
        ensure!(other.dtype == dtype, "the dtypes {dtype} and {} differ; cast one", other.dtype);
    }
    Ok(dtype)
}

fn same_float_dtype(operands: &[&Type]) -> Result<DType> {
    let dtype = same_dtype(operands)?;
    ensure!(dtype.is_float(), "it takes floats, not {dtype}");
    Ok(dtype)
}
