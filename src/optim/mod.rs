//! Optimizers, clipping and learning-rate schedules.
//!
//! Optimizer state lies as its parameter does, so a sharded model has sharded state.

mod adamw;
mod schedule;
mod sgd;

pub use adamw::AdamW;
pub use schedule::Schedule;
pub use sgd::Sgd;

use std::collections::BTreeMap;

use crate::errors::invalid;
use crate::{DType, Error, Mesh, Operand, Result, Tensor, Tree};

/// The Euclidean norm of all float leaves together. A replica counts once.
pub fn global_norm(tree: &impl Tree) -> Result<Tensor> {
    let mut leaves = floats(tree);
    // The total passes through the stages of a pipeline once.
    leaves.sort_by_key(|leaf| leaf.mesh().stage_index());
    let dtype =
        if leaves.iter().any(|leaf| leaf.dtype() == DType::F64) { DType::F64 } else { DType::F32 };
    // The terms stay partial as they are added, so the ranks sum only once.
    let mut squares = leaves.into_iter().map(Tensor::wide_sum_of_squares);
    let first = squares.next().ok_or_else(no_parameters)?;
    let norm = squares.try_fold(first?, |total, square| total + square)?.sqrt()?.cast(dtype)?;
    norm.to_mesh(norm.mesh().whole())
}

/// The gradients' norm, and the factor that brings it down to `max_norm`, as in PyTorch.
/// The factor is NaN unless the norm is finite.
fn norm_and_scale(gradients: &impl Tree, max_norm: Option<f64>) -> Result<(Tensor, Tensor)> {
    let norm = global_norm(gradients)?.detach();
    let scale = match max_norm {
        Some(max_norm) => (max_norm / (&norm + 1e-6)?)?.minimum(1)?,
        None => norm.layout().ones([], norm.dtype())?,
    };
    let scale = norm.lt(f64::INFINITY)?.select(scale, f64::NAN)?;
    Ok((norm, scale))
}

fn floats(tree: &impl Tree) -> Vec<&Tensor> {
    tree.leaves().into_iter().map(|(_, leaf)| leaf).filter(|leaf| leaf.dtype().is_float()).collect()
}

/// State for each float parameter, by its path.
type Slots = BTreeMap<String, Tensor>;

fn slots(model: &impl Tree) -> Result<Slots> {
    let floats = model.leaves().into_iter().filter(|(_, leaf)| leaf.dtype().is_float());
    let zeros = |leaf: &Tensor| leaf.layout().zeros(leaf.shape(), leaf.dtype().widened());
    floats.map(|(path, leaf)| Ok((path, zeros(leaf)?))).collect()
}

/// Pairs each float parameter with its gradient on its stage, in the order of `state`. It checks all of them
/// first, so that a mistake leaves the model as it was.
fn paired<'a, T: Tree>(
    model: &'a mut T,
    gradients: &T,
    state: &Slots,
) -> Result<Vec<(&'a mut Tensor, Tensor)>> {
    let (mut parameters, gradients) = (model.leaves_mut(), floats(gradients));
    parameters.retain(|(_, leaf)| leaf.dtype().is_float());
    let counts = [parameters.len(), gradients.len(), state.len()];
    if counts != [counts[0]; 3] {
        let [parameters, gradients, state] = counts;
        return Err(invalid(format!(
            "the optimizer was made for {state} parameters, but got {parameters} and {gradients} gradients"
        )));
    }
    let mut pairs = BTreeMap::new();
    for ((path, parameter), gradient) in parameters.into_iter().zip(gradients) {
        let unknown = || invalid(format!("the optimizer was not made for `{path}`"));
        let state = state.get(&path).ok_or_else(unknown)?;
        let shapes_fit =
            parameter.shape() == gradient.shape() && parameter.shape() == state.shape();
        if !shapes_fit || parameter.layout() != state.layout() {
            return Err(invalid(format!(
                "`{path}` is {parameter:?}, but has the gradient {gradient:?} and the state {state:?}"
            )));
        }
        let gradient = gradient.to_mesh(parameter.mesh())?;
        pairs.insert(path, (parameter, gradient));
    }
    Ok(pairs.into_values().collect())
}

fn no_parameters() -> Error {
    invalid("there are no float parameters")
}

/// Fails unless `value` is in `range`, which NaN never is.
fn check(name: &str, value: f64, range: std::ops::Range<f64>) -> Result<()> {
    match range.contains(&value) {
        true => Ok(()),
        false => Err(invalid(format!("{name} is {value}, which is not in {range:?}"))),
    }
}

/// As an `f64` scalar.
fn learning_rate(lr: impl Operand, mesh: &Mesh) -> Result<Tensor> {
    check("the learning rate", lr.number().unwrap_or(0.0), 0.0..f64::INFINITY)?;
    let lr = lr.beside(&mesh.replicated().scalar(0.0)?, "step")?;
    match lr.ndim() == 0 && lr.mesh() == mesh {
        true => lr.detach().cast(DType::F64),
        false => Err(invalid(format!("the learning rate is {lr:?}, not a scalar on {mesh}"))),
    }
}

/// Checks the settings that all optimizers have.
fn check_common(weight_decay: f64, clip: Option<f64>) -> Result<()> {
    check("the weight decay", weight_decay, 0.0..f64::INFINITY)?;
    check("the clipping norm", clip.unwrap_or(0.0), 0.0..f64::INFINITY)
}
