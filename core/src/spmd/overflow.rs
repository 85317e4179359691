//! Keeps a partial result right where its terms leave the range of their dtype.
//!
//! `(a + b) · c` is `a · c + b · c` only while both products are finite: `3 · ∞ + 0 · ∞` is NaN.
//! So after an op that can do this, the ranks check their terms and agree on one flag. If any is
//! out of range, they repeat the op on the whole values, as one device would.

use std::sync::Arc;

use oarlock_kernels::{Array, Reduction};

use super::reshard::reshard;
use crate::Placement::{Partial, Replicate};
use crate::ops::{Local, Op};
use crate::spmd::layout::{Placements, Spec};
use crate::{DType, Mesh, Result, Tensor, bf16, f16};

/// What an op does to each rank's term of a partial result.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Terms {
    /// It makes none larger.
    Bounded,
    /// It adds to them, or scales them moderately, which overflows only the narrow range of `f16`.
    Grown,
    /// It multiplies the terms of an operand by values that may be large or infinite.
    Scaled,
    /// It makes zeros of them, whose signs no longer tell that of their sum.
    Zeroed,
}

impl Terms {
    pub fn of_product(factors: &[Tensor]) -> Terms {
        let is_partial = |factor: &Tensor| count_terms(&factor.spec) > 1;
        if factors.iter().any(is_partial) { Terms::Scaled } else { Terms::Grown }
    }
}

/// The check that one call of an op needs.
pub(crate) struct Guard(Terms);

impl Guard {
    pub fn of(op: &dyn Op, operands: &[Tensor], results: &[Arc<Spec>]) -> Option<Guard> {
        let dtype = results.iter().find(|result| count_terms(result) > 1)?.ty.dtype;
        let terms = op.terms(operands);
        let is_needed = match terms {
            Terms::Bounded => false,
            Terms::Grown => dtype == DType::F16,
            Terms::Scaled | Terms::Zeroed => dtype.is_float(),
        };
        is_needed.then_some(Guard(terms))
    }

    /// [`Op::run`], with the check.
    pub fn run(self, op: &dyn Op, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        if self.0 != Terms::Zeroed {
            let (pieces, mut overflows) = (op.run(local, operands.clone())?, false);
            for (piece, spec) in pieces.iter().zip(local.results) {
                overflows |= !is_in_range(piece, count_terms(spec))?;
            }
            if !on_any_rank(local.mesh, overflows)? {
                return Ok(pieces);
            }
        }
        // No program can foresee these transfers, so strict mode lets them pass.
        local.mesh.world().allow_transfers(|| run_on_whole_values(op, local, operands))
    }
}

/// How many ranks add to each element.
fn count_terms(spec: &Spec) -> usize {
    let axes = spec.layout.placements.iter().zip(spec.layout.mesh.sizes());
    axes.filter(|(placement, _)| **placement == Partial).map(|(_, ranks)| ranks).product()
}

/// Whether so many `terms` as large as this one can be added in any order without overflow.
fn is_in_range(piece: &Array, terms: usize) -> Result<bool> {
    let largest = match piece.dtype() {
        DType::F16 => f16::MAX.into(),
        DType::BF16 => bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    };
    Ok(terms == 1 || is_within(piece, largest / terms as f64)?)
}

/// Whether no element is NaN or further from zero than `limit`. It waits for the device.
pub(crate) fn is_within(array: &Array, limit: f64) -> Result<bool> {
    let dims = Vec::from_iter(0..array.ndim());
    let (least, most) =
        (array.reduce(Reduction::Min, &dims)?, array.reduce(Reduction::Max, &dims)?);
    Ok(-limit <= least.to_vec::<f64>()?[0] && most.to_vec::<f64>()?[0] <= limit)
}

/// This is a check, so it does not count as traffic.
pub(crate) fn on_any_rank(mesh: &Mesh, flag: bool) -> Result<bool> {
    mesh.world().finish_background();
    let mut lines = (0..mesh.sizes().len()).filter_map(|axis| mesh.line(axis));
    lines.try_fold(flag, |flag, line| line.any(flag, mesh.world().site()))
}

/// Runs the op replicated along each axis on which a result is partial.
fn run_on_whole_values(op: &dyn Op, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
    let is_partial = |axis| local.results.iter().any(|it| it.layout.placements[axis] == Partial);
    let whole = |spec: &Arc<Spec>| {
        let axes = spec.layout.placements.iter().enumerate();
        let placements: Placements =
            axes.map(|(axis, &it)| if is_partial(axis) { Replicate } else { it }).collect();
        Arc::new(Spec { ty: spec.ty.clone(), layout: local.mesh.place(placements) })
    };
    let [given, made] =
        [local.operands, local.results].map(|specs| Vec::from_iter(specs.iter().map(whole)));
    let moved = |pieces: Vec<Array>, from: &[Arc<Spec>], to: &[Arc<Spec>]| {
        let moves = pieces.into_iter().zip(from).zip(to);
        moves.map(|((piece, from), to)| reshard(from, piece, &to.layout.placements)).collect()
    };
    let operands: Result<Vec<Array>> = moved(operands, local.operands, &given);
    let results =
        op.run(&Local { mesh: local.mesh, operands: &given, results: &made }, operands?)?;
    moved(results, &made, local.results)
}
