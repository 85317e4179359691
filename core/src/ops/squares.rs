//! The sum of the squares of many tensors, as the norm of all gradients needs it.

use oarlock_kernels::Array;

use super::apply::{apply, composite};
use super::{Local, Op};
use crate::Placement::{Partial, Shard};
use crate::spmd::rule::{Factors, Rule};
use crate::tensor::shape::Type;
use crate::{DType, Result, Tensor};

/// On CPUs, a tensor with so many elements for each rank is summed alone, so that a graph can do that
/// while it is still in the cache.
const LARGE: usize = 1 << 17;

impl Tensor {
    /// Terms that add up to the [`wide_sum_of_squares`](Tensor::wide_sum_of_squares) of all these
    /// tensors, in the order of the first that each covers. Those that are cut alike share a term.
    #[doc(hidden)]
    #[track_caller]
    pub fn wide_sums_of_squares(tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
        let mut groups = Vec::<(Option<_>, Vec<&Tensor>)>::new();
        for &tensor in tensors {
            let kind = cuts(tensor).map(|cuts| (tensor.mesh(), cuts));
            match groups.iter_mut().find(|it| kind.is_some() && it.0 == kind) {
                Some((_, members)) => members.push(tensor),
                None => groups.push((kind, vec![tensor])),
            }
        }
        let mut terms = Vec::new();
        for (_, members) in groups {
            terms.push(match members[..] {
                [only] => only.wide_sum_of_squares()?,
                _ => composite("sum_of_squares", &members[..1], || {
                    let op = SumOfSquares(members.iter().copied().map(factors).collect());
                    apply(op, Vec::from_iter(members.iter().copied().cloned()))
                })?,
            });
        }
        Ok(terms)
    }
}

/// For each mesh axis, the factor that it cuts. `None` for a tensor that needs an op of its own: one
/// that has a gradient, does not yet lie where it will be read, or is [`LARGE`].
fn cuts(tensor: &Tensor) -> Option<Vec<Option<usize>>> {
    let is_settled = tensor.origin.is_none()
        && tensor.compute.is_none()
        && tensor.dtype().is_float()
        && tensor.shape().is_known()
        && !tensor.spec.ty.is_array()
        && tensor.spec.ty.routed.is_none()
        && !tensor.placements().contains(&Partial)
        && !tensor.mesh().world().is_tracing();
    let (world, shape) = (tensor.mesh().world(), tensor.shape());
    let is_large = || world.device().acts_as_host() && shape.numel() >= LARGE * world.size();
    let factors = (is_settled && !is_large()).then(|| factors(tensor))?;
    let cut = |placement| if let &Shard(dim) = placement { factors[dim] } else { None };
    Some(tensor.placements().iter().map(cut).collect())
}

/// A dimension's factor is the first mesh axis that shards it.
fn factors(tensor: &Tensor) -> Factors {
    (0..tensor.ndim()).map(|dim| tensor.layout().axes_sharding(dim).next()).collect()
}

/// It has the factors of each operand.
#[derive(Debug, PartialEq)]
struct SumOfSquares(Vec<Factors>);

impl Op for SumOfSquares {
    fn name(&self) -> &'static str {
        "sum_of_squares"
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(DType::F64, [0usize; 0])])
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::new(self.0.clone(), [Factors::new()])
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![Array::sum_of_squares(&operands)?])
    }
}
