//! Clipping by the global norm of the gradients.

use super::checks::check_size;
use super::tensors::{Tensors, floats, no_parameters};
use crate::{DType, Result, Tensor, Tree};

/// The Euclidean norm of all float leaves together. A replica counts once.
pub fn global_norm(tree: &impl Tree) -> Result<Tensor> {
    let mut leaves = Vec::from_iter(floats(tree).map(|(_, leaf)| leaf));
    // The total passes through the stages of a pipeline once.
    leaves.sort_by_key(|leaf| leaf.mesh().stage_index());
    let dtype =
        if leaves.iter().any(|leaf| leaf.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
    // The terms stay partial as they are added, so the ranks sum only once.
    let mut squares = Tensor::wide_sums_of_squares(&leaves)?.into_iter();
    let first = squares.next().ok_or_else(no_parameters)?;
    let norm = squares.try_fold(first, |total, square| total + square)?.sqrt()?.cast(dtype)?;
    norm.to_mesh(norm.mesh().whole())
}

/// The factor that brings gradients of this [`global_norm`] down to `max_norm`, as PyTorch's
/// `clip_grad_norm_` does. It is at most 1.
///
/// If the norm is not finite, the factor is NaN, which makes an optimizer skip the step.
pub fn clip_factor(norm: &Tensor, max_norm: Option<f64>) -> Result<Tensor> {
    check_size("the clipping norm", max_norm.unwrap_or(0.0))?;
    let norm = norm.detach();
    let factor = match max_norm {
        Some(max_norm) => (max_norm / (&norm + 1e-6)?)?.minimum(1)?,
        None => norm.layout().ones([], norm.dtype())?,
    };
    norm.lt(f64::INFINITY)?.select(factor, f64::NAN)
}

/// `scale`, lowered as far as an optimizer's own `clip` field asks.
pub(super) fn clipped_further(
    scale: Tensor,
    gradients: &Tensors,
    clip: Option<f64>,
) -> Result<Tensor> {
    if clip.is_none() || gradients.is_empty() {
        return Ok(scale);
    }
    let norm = (global_norm(gradients)?.cast(scale.dtype()) * &scale)?;
    clip_factor(&norm, clip) * scale
}
