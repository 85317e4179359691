//! Ops. Each is defined once, in its family's file: types, sharding, kernel call and gradient.

mod adamw;
pub(crate) mod apply;
mod assign;
mod attention;
mod binary;
mod chain;
mod clamp;
mod contract;
mod create;
mod cross_entropy;
mod custom;
mod experts;
mod image;
mod index;
pub(crate) mod intrinsic;
mod linear_cross_entropy;
mod movement;
mod norm;
mod normalizers;
mod operators;
mod random;
mod rearrange;
mod reduce;
mod reshape;
mod row_wise;
mod scalar;
mod scan;
mod squares;
mod triangle;
mod unary;
mod variance;

use std::any::Any;
use std::sync::Arc;

pub(crate) use adamw::AdamWUpdates;
pub use adamw::{AdamWStep, Setting};
pub use attention::{Attention, MaskedAttention};
pub(crate) use binary::Select;
pub(crate) use contract::AddProduct;
pub use contract::einsum;
pub use cross_entropy::IGNORED_LABEL;
pub use custom::CustomOp;
pub(crate) use experts::Grouped;
use experts::RoutedOp;
pub use experts::Routing;
pub use image::{Convolution, Pooling};
pub(crate) use norm::{NormGrad, ResidualNorm};
use oarlock_kernels::{Array, Device, Scalar};
pub use operators::Operand;
pub(crate) use random::Dropout;
pub(crate) use rearrange::Rearrange;
pub use rearrange::{concat, concat_by, stack};
pub(crate) use reduce::Reduce;
pub(crate) use scalar::WithScalar;
pub(crate) use unary::{Cast, Casts};

use crate::autodiff::{Backward, Gradients, Saves, pullback};
use crate::error::ensure;
use crate::graph::Value;
use crate::graph::trace::RowRange;
use crate::spmd::faults::Hazard;
use crate::spmd::layout::Spec;
use crate::spmd::overflow::Terms;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::{Binder, SymInt};
use crate::{DType, Error, Key, Mesh, Placement, Result, Tensor};

/// `PartialEq` for ops behind a pointer. Two ops compute alike if their types and attributes are equal.
pub(crate) trait DynEq: Any {
    fn dyn_eq(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> DynEq for T {
    fn dyn_eq(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// A primitive. The value holds its attributes, which are the same on every rank.
pub(crate) trait Op: DynEq + Send + Sync {
    fn name(&self) -> &'static str;

    /// What a printed graph shows after the name.
    fn attributes(&self) -> String {
        String::new()
    }

    /// The key from which it draws a random number for each element, if it does.
    fn key(&self) -> Option<Key> {
        None
    }

    /// If it has a key, this op with another. Ops that differ only in their keys cost the same.
    fn rekeyed(&self, _key: Key) -> Option<Arc<dyn Op>> {
        None
    }

    /// If any attribute may be [`SymInt`], this op with what `bind` gives for each. By default,
    /// only its key may be.
    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        let Some(key) = self.key() else { return Ok(None) };
        Ok(self.rekeyed(key.bound(bind)?))
    }

    /// Checks the operands, and gives the types of the results. If a size is unknown, it is asked
    /// again when the graph runs. By default, the one result has the type of the first operand.
    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![operands[0].clone()])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule;

    /// Whether what it does to an element depends on where that lies within a run of `period`,
    /// along a dimension of the first operand, or of the result if it has none. Ranks can still
    /// divide such a dimension, since they know their indices and communicate. Micro-batches cannot.
    fn reads_position(&self, _operands: &[&Type], _dim: usize, _period: usize) -> bool {
        false
    }

    /// If its attributes have sizes, indices or a key, the op that gives these rows of its first
    /// result. The operands are those of the whole batch.
    fn on_rows(&self, _operands: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        self.rekeyed(self.key()?.on_rows(rows))
    }

    /// Whether it gives its operand's elements in the same order, with other sizes.
    fn is_reshape(&self) -> bool {
        false
    }

    /// Whether operands of this dtype give one result of it, under [`Rule::elementwise`].
    fn is_pointwise_within(&self, _dtype: DType) -> bool {
        false
    }

    /// What it does to each rank's term, where a result is partial.
    fn terms(&self, _operands: &[Tensor]) -> Terms {
        Terms::Bounded
    }

    /// Computes this rank's pieces of the results from its pieces of the operands.
    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>>;

    /// For an op of a mixture of experts, what takes the place of [`run`](Op::run).
    fn on_rows_of_experts(&self) -> Option<&dyn RoutedOp> {
        None
    }

    /// What [`run`](Op::run) itself communicates, for a printed graph. Sizes may be unknown.
    fn transfers(&self, _: &Local) -> Vec<String> {
        Vec::new()
    }

    /// The result for numbers on the host, if it is exact there.
    fn fold(&self, _operands: &[Scalar]) -> Option<Scalar> {
        None
    }

    /// Whether [`run`](Op::run) calls a user's function.
    fn runs_user_code(&self) -> bool {
        false
    }

    /// Whether some values of operands with fitting types are an error.
    fn may_fault(&self) -> bool {
        false
    }

    /// What is wrong with such values. An op that [`may_fault`](Op::may_fault) tags its kernel so.
    fn hazard(&self, _operands: &[Arc<Spec>]) -> Option<Hazard> {
        self.may_fault().then_some(Hazard::Local)
    }

    /// The ops that plans from before it was fused list in its place.
    fn replaces(&self) -> &'static [&'static str] {
        &[]
    }

    /// The op to run in its place if gradients flow to some operands. That one has more results,
    /// which only its own gradient reads.
    fn for_gradient(&self, _operands: &[Tensor]) -> Option<Arc<dyn Op>> {
        None
    }

    /// For a fused op, the same function in plainer ops.
    fn composition(&self) -> Option<&dyn Composition> {
        None
    }

    /// What [`gradient`](Op::gradient) reads.
    fn saves(&self) -> Saves {
        if self.composition().is_some() { Saves::Operands } else { Saves::Nothing }
    }

    /// The same, given which operands want a gradient. It may be less.
    fn saves_for(&self, _is_tracked: &dyn Fn(usize) -> bool) -> Saves {
        self.saves()
    }

    /// The operands' gradients, in any float dtype. By default, those of the composition.
    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let Some(plain) = self.composition() else {
            return Err(Error::invalid(format!("`{}` has no gradient", self.name())));
        };
        let operands = backward.saved_operands()?;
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

    /// A collective along each mesh axis that cuts one of these dimensions of the first operand.
    pub fn collectives(&self, kind: &str, dims: &[usize]) -> Vec<String> {
        let axes = dims.iter().flat_map(|&dim| self.operands[0].layout.axes_sharding(dim));
        let axes = axes.filter(|&axis| self.mesh.sizes()[axis] > 1);
        axes.map(|axis| format!("{kind}<{}>", self.mesh.names()[axis])).collect()
    }

    /// An exchange, if some element `crosses` between ranks. That is asked only of known sizes.
    pub fn exchange(&self, crosses: impl FnOnce() -> Result<bool>) -> Vec<String> {
        let is_cut = |spec: &Arc<Spec>| {
            let mut axes = spec.layout.placements.iter().zip(self.mesh.sizes());
            axes.any(|(placement, &ranks)| matches!(placement, Placement::Shard(_)) && ranks > 1)
        };
        let is_known = self.operands.iter().chain(self.results).all(|it| it.ty.shape.is_known());
        match (self.operands.iter().any(is_cut), is_known.then(crosses)) {
            (false, _) | (_, Some(Ok(false))) => Vec::new(),
            (_, Some(Ok(true))) => vec!["exchange".to_owned()],
            _ => vec!["exchange if needed".to_owned()],
        }
    }

    pub fn fault_tag(&self, hazard: Hazard) -> u32 {
        self.mesh.world().fault_tag(if self.mesh.is_alone() { Hazard::Local } else { hazard })
    }
}

/// The values that an op's attributes wait for, in the order in which it binds them.
pub(crate) fn symbolic_attributes(op: &dyn Op) -> Vec<Value> {
    let mut values = Vec::new();
    let _unchanged = op.bound(&mut |value| {
        values.push(value);
        Ok(SymInt::Captured(value))
    });
    values
}

/// The op with these numbers for its symbolic attributes, in the order in which it lists them.
pub(crate) fn with_symbols(
    op: &Arc<dyn Op>,
    mut numbers: impl ExactSizeIterator<Item = Tensor>,
) -> Result<Arc<dyn Op>> {
    if numbers.len() == 0 {
        return Ok(op.clone());
    }
    let mut next =
        |_| SymInt::held_by(&numbers.next().expect("each symbolic attribute has an operand"));
    Ok(op.bound(&mut next)?.unwrap_or_else(|| op.clone()))
}

/// The op, if it is a user's.
pub(crate) fn custom(op: &Arc<dyn Op>) -> Option<&CustomOp> {
    (&**op as &dyn Any).downcast_ref()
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
