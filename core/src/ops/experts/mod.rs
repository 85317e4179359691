//! Mixtures of experts: routing, dispatch, the grouped product and combining.
//!
//! As values, dispatch is a broadcast, the grouped product looks up a matrix for each row, and
//! combining is a sum. What the ops add is where the rows lie: see [`crate::spmd::slots`].

mod grouped;
mod route;
mod transfer;

use std::sync::Arc;

pub(crate) use self::grouped::Grouped;
use self::grouped::Part;
use self::route::Route;
use self::transfer::{Direction, Transfer};
use super::{Local, exactly};
use crate::Placement::{self, Shard};
use crate::error::ensure;
use crate::ops::apply::{apply, apply_all, composite};
use crate::spmd::layout::Placements;
use crate::spmd::reshard::reshard;
use crate::spmd::rule::{Factors, factors};
use crate::spmd::slots::{Slots, Unit};
use crate::tensor::shape::{Routed, Type};
use crate::{DType, Error, Result, Tensor};

/// The experts that each token has chosen, and the weight of each choice. No token is dropped,
/// however many choose one expert.
///
/// Tokens may have any number of dimensions, such as `[batch, position]`. Between
/// [`dispatch`](Routing::dispatch) and [`combine`](Routing::combine), a tensor has a row for each
/// choice of each token: `[batch, position, k, width]`. Every op takes it. Those that work within
/// rows, such as activations, leave the rows with their experts.
///
/// ```
/// # use oarlock_core::{Result, Routing, Tensor};
/// /// `router` is `[width, experts]`, and the others are `[experts, outputs, inputs]`.
/// fn mixture(x: &Tensor, router: &Tensor, up: &Tensor, down: &Tensor) -> Result<Tensor> {
///     let routing = Routing::top_k(&x.matmul(router)?.softmax(-1)?, 2, up)?;
///     let hidden = routing.grouped_linear(&routing.dispatch(x)?, up)?.gelu()?;
///     routing.combine(&routing.grouped_linear(&hidden, down)?)
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Routing {
    routed: Routed,
    /// With their tokens.
    choices: Tensor,
    /// The choices again, with their experts.
    slots: Tensor,
    weights: Tensor,
}

impl Routing {
    /// Each token chooses the `k` experts with its highest `scores`, which are `[tokens.., experts]`
    /// and become the weights. The lowest index wins a tie. `experts` is as for [`new`](Routing::new).
    #[track_caller]
    pub fn top_k(scores: &Tensor, k: usize, experts: &Tensor) -> Result<Routing> {
        composite("top_k", &[scores, experts], || {
            let fits = scores.ndim() > 1 && scores.shape().last() == experts.shape().first();
            ensure!(
                fits,
                "the scores must have a row for each token, and a column for each expert"
            );
            let (weights, choices) = scores.topk(k, -1)?;
            Routing::new(&choices, &weights, experts)
        })
    }

    /// Takes any integer `choices` and their `weights`, both `[tokens.., k]`.
    ///
    /// `experts` is one of the experts' weights, `[experts, outputs, inputs]`. It is not read: it
    /// tells how many experts there are, and where. A choice that is no expert is an error at the
    /// next read by the host.
    #[track_caller]
    pub fn new(choices: &Tensor, weights: &Tensor, experts: &Tensor) -> Result<Routing> {
        composite("route", &[choices, weights, experts], || {
            let fits =
                weights.dtype().is_float() && weights.shape().agreed(choices.shape()).is_some();
            ensure!(fits, "the weights must be floats, with the shape of the choices");
            let routed = Route::check(&choices.spec.ty, &experts.spec.ty)?;
            let results = apply_all(Route, [choices.as_indices()?, experts.clone()])?;
            let [choices, slots] = exactly(results)?;
            Ok(Routing { routed, choices, slots, weights: weights.clone() })
        })
    }

    /// The same choices, with weights that add up to one for each token.
    #[track_caller]
    pub fn normalized(self) -> Result<Routing> {
        let Routing { weights, .. } = &self;
        let weights = composite("normalized", &[weights], || weights / weights.sum_keepdim(-1))?;
        Ok(Routing { weights, ..self })
    }

    /// The experts that each token has chosen, as `i64[tokens.., k]`.
    pub fn choices(&self) -> &Tensor {
        &self.choices
    }

    /// The weight of each choice, `[tokens.., k]`.
    pub fn weights(&self) -> &Tensor {
        &self.weights
    }

    /// How often each expert is chosen, as `i64[experts]`.
    #[track_caller]
    pub fn counts(&self) -> Result<Tensor> {
        let choices = &self.choices;
        composite("counts", &[choices], || {
            let zeros = choices.mesh().replicated().zeros([self.routed.experts], DType::I64)?;
            zeros.index_add(choices, &choices.ge(0)?.cast(DType::I64)?, 0)
        })
    }

    /// From `[tokens.., width]` to `[tokens.., k, width]`: a copy of each token for each of its
    /// choices. A token is sent once to each rank that has an expert of its choice.
    #[track_caller]
    pub fn dispatch(&self, x: &Tensor) -> Result<Tensor> {
        composite("dispatch", &[x, &self.choices], || {
            self.transfer(Direction::Dispatch, Unit::Token, x.clone())
        })
    }

    /// Multiplies each row of `x`, which is `[tokens.., k, inputs]`, by the matrix of its expert.
    /// `weight` is `[experts, outputs, inputs]`, and the result is `[tokens.., k, outputs]`.
    #[doc(alias("grouped_matmul", "grouped_gemm", "ragged_dot"))]
    #[track_caller]
    pub fn grouped_linear(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        composite("grouped_linear", &[x, weight, &self.choices], || {
            let op = Grouped { routed: self.routed, gives: Part::Outputs, widens: false };
            apply(op, [x.clone(), weight.clone(), self.slots.clone()])
        })
    }

    /// From `[tokens.., k, width]` to `[tokens.., width]`: the weighted sum of each token's rows,
    /// back where the token lay.
    #[track_caller]
    pub fn combine(&self, y: &Tensor) -> Result<Tensor> {
        composite("combine", &[y, &self.choices], || self.combine_unweighted(&self.weigh(y)?))
    }

    /// Multiplies each row of `[tokens.., k, width]` by the weight of its choice.
    ///
    /// Weighing an expert's last input, and not its output, saves keeping that output for the
    /// gradient. It is also less work if the input is narrower.
    #[track_caller]
    pub fn weigh(&self, x: &Tensor) -> Result<Tensor> {
        composite("weigh", &[x, &self.choices], || {
            width_of(&x.spec.ty, self.choices.shape())?;
            let weights = self.weights.cast(x.dtype())?.unsqueeze(-1)?;
            x * self.transfer(Direction::Dispatch, Unit::Slot, weights)?
        })
    }

    /// [`combine`](Routing::combine) for rows that have been [weighed](Routing::weigh) already.
    #[track_caller]
    pub fn combine_unweighted(&self, y: &Tensor) -> Result<Tensor> {
        composite("combine", &[y, &self.choices], || {
            self.transfer(Direction::Combine, Unit::Token, y.clone())
        })
    }

    fn transfer(&self, direction: Direction, unit: Unit, x: Tensor) -> Result<Tensor> {
        let op = Transfer { routed: self.routed, direction, unit };
        apply(op, [x, self.choices.clone(), self.slots.clone()])
    }
}

/// An op that makes routed tensors or needs them, and so works on more than arrays.
pub(crate) trait RoutedOp {
    /// As [`Op::run`](super::Op::run).
    fn run_routed(&self, local: &Local, operands: Vec<Tensor>) -> Result<Vec<Tensor>>;
}

fn has_no_arrays() -> Error {
    Error::invalid("it works on routed tensors, not on arrays")
}

/// The last size of a type of floats, whose other sizes must be these.
fn width_of(ty: &Type, leading: &[usize]) -> Result<usize> {
    ensure!(ty.dtype.is_float(), "it takes floats, not {}", ty.dtype);
    let width = ty.shape.last().copied().unwrap_or(0);
    let wanted = crate::Shape::from_iter(leading.iter().copied().chain([width]));
    let fits = wanted.agreed(&ty.shape).is_some();
    ensure!(fits, "the routing needs the shape {wanted}, not {}", ty.shape);
    Ok(width)
}

/// The dimensions of the tokens have the first factors, and the experts have the next.
fn token_factors<const N: usize>(routed: Routed, rest: [Option<usize>; N]) -> Factors {
    factors(0..routed.dim).into_iter().chain(rest).collect()
}

/// The transfers that take rows to or from experts with these placements.
fn all_to_alls(local: &Local, placements: &[Placement], routed: Routed) -> Vec<String> {
    let axes = placements.iter().zip(local.mesh.sizes()).zip(local.mesh.names());
    let crossed = axes.filter(|((it, ranks), _)| **it == Shard(routed.dim) && **ranks > 1);
    crossed.map(|(_, name)| format!("all_to_all<{name}>")).collect()
}

/// The routing that an operand of choices carries. If they have been moved or sent to another
/// stage, it is worked out again.
fn slots_of(choices: Tensor, routed: Routed) -> Result<Arc<Slots>> {
    if let Some(slots) = choices.slots() {
        return Ok(slots.clone());
    }
    let spec = choices.spec.clone();
    let with_tokens = |&it: &Placement| if it == Shard(routed.dim) { Shard(0) } else { it };
    let home = Placements::from_iter(spec.layout.placements.iter().map(with_tokens));
    let piece = reshard(&spec, choices.into_piece()?, &home)?;
    Ok(Arc::new(Slots::new(&spec, routed, home, &piece)?.0))
}
