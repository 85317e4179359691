//! Parameters, gradients and optimizer state as flat maps, and how they are matched by path.

use std::collections::BTreeMap;

use crate::errors::{ensure, invalid};
use crate::{Error, Result, Tensor, Tree};

/// Tensors by path. As a [`Tree`], it has the paths of the model that it was taken from.
pub type Tensors = BTreeMap<String, Tensor>;

/// The float leaves of a model or of its gradients. Remove those that are not to be trained.
pub fn parameters(tree: &impl Tree) -> Tensors {
    floats(tree).map(|(path, leaf)| (path, leaf.clone())).collect()
}

pub(super) fn floats(tree: &impl Tree) -> impl Iterator<Item = (String, &Tensor)> {
    tree.leaves().into_iter().filter(|(_, leaf)| leaf.dtype().is_float())
}

pub(super) fn no_parameters() -> Error {
    invalid("there are no float parameters")
}

/// New state for each parameter. That of 16-bit parameters is `f32`.
pub(super) fn zeros_for(parameters: &Tensors) -> Result<Tensors> {
    parameters.map_leaves(|_, leaf| leaf.layout().zeros(leaf.shape(), leaf.dtype().widened()))
}

/// Fails unless each gradient has a parameter of its shape.
pub(super) fn check_gradients(parameters: &Tensors, gradients: &Tensors) -> Result<()> {
    gradients.iter().try_for_each(|(path, gradient)| match parameters.get(path) {
        Some(parameter) if parameter.shape() == gradient.shape() => Ok(()),
        Some(parameter) => {
            Err(invalid(format!("`{path}` is {parameter:?}, but has the gradient {gradient:?}")))
        }
        None => Err(invalid(format!("`{path}` has a gradient, but is no float parameter"))),
    })
}

/// A parameter that is to be updated.
pub(super) struct Slot<'a> {
    pub path: &'a str,
    pub parameter: &'a mut Tensor,
    /// On the parameter's stage.
    pub gradient: Tensor,
    pub state: &'a mut Tensor,
}

/// Each parameter that has a gradient, in the order of the paths. It checks all of them first, so
/// that a mistake leaves the model as it was.
pub(super) fn slots<'a>(
    parameters: &'a mut Tensors,
    mut gradients: Tensors,
    state: &'a mut Tensors,
) -> Result<Vec<Slot<'a>>> {
    check_gradients(parameters, &gradients)?;
    let (mut slots, mut state) = (Vec::new(), BTreeMap::from_iter(state));
    for (path, parameter) in parameters {
        let Some(gradient) = gradients.remove(path) else { continue };
        let unknown = || invalid(format!("the optimizer was not made for `{path}`"));
        let state = state.remove(path).ok_or_else(unknown)?;
        let fits = (parameter.shape(), parameter.layout()) == (state.shape(), state.layout());
        ensure!(fits, "`{path}` is {parameter:?}, but has the state {state:?}");
        slots.push(Slot { path, gradient: gradient.to_mesh(parameter.mesh())?, parameter, state });
    }
    Ok(slots)
}

/// Fails unless the model, its gradients and the state have equally many float leaves.
pub(super) fn check_counts<T: Tree>(model: &T, gradients: &T, state: &Tensors) -> Result<()> {
    match [floats(model).count(), floats(gradients).count(), state.len()] {
        counts if counts == [state.len(); 3] => Ok(()),
        [parameters, gradients, state] => Err(invalid(format!(
            "the optimizer was made for {state} parameters, but got {parameters} and {gradients} gradients"
        ))),
    }
}
