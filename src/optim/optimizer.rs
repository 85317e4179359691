//! What every optimizer does, and one step of any of them.

use std::collections::BTreeMap;

use super::clip::{clip_factor, global_norm};
use super::rates::Rates;
use super::tensors::{Tensors, check_gradients, parameters};
use crate::errors::invalid;
use crate::{Operand, Result, Tensor, Tree};

/// The settings of an optimizer as text, by name.
pub type Settings = BTreeMap<String, String>;

/// A rule that updates parameters from their gradients.
///
/// An optimizer starts as settings alone, so it can be made before the model. After
/// [`init`](Optimizer::init) its leaves are its state, which compiled functions pass on and
/// checkpoints hold. Keep all that a step changes in tensors, counts included, and mark settings
/// `#[tree(skip)]`. [`step`] runs one.
pub trait Optimizer: Tree {
    /// Whether [`update`](Optimizer::update) itself multiplies the gradients by [`Rates::scale`],
    /// and changes nothing if that is NaN.
    ///
    /// Otherwise [`step`] does both, and keeps the old parameters and state until all the new ones
    /// exist. `update` then gets only the parameters that have gradients, and each gradient in the
    /// dtype and layout of its parameter.
    const APPLIES_SCALE: bool = false;

    /// Makes all the state for these parameters, in place of any that it had.
    fn init(&mut self, parameters: &Tensors) -> Result<()>;

    /// Updates each parameter that has a gradient. The others and their state stay as they are.
    fn update(&mut self, parameters: &mut Tensors, gradients: Tensors, rates: &Rates)
    -> Result<()>;

    /// What decides the updates besides the state, so that a resumed run can tell what has changed.
    ///
    /// An optimizer that heeds [`Rates::weight_decay`] says so by listing a `weight_decay`.
    fn settings(&self) -> Settings {
        Settings::new()
    }
}

/// Clips the gradients to `max_norm`, and updates the parameters of `model` that have one. Returns
/// the global norm before clipping. If that is not finite, nothing changes.
///
/// `gradients` is any tree with the paths of the parameters: a value of the model's type, or
/// [`Tensors`] for some of them. `lr` is a number or a scalar tensor. As an input of a compiled
/// function, a tensor lets one graph serve every rate.
pub fn step(
    optimizer: &mut impl Optimizer,
    model: &mut impl Tree,
    gradients: impl Tree,
    lr: impl Operand,
    max_norm: Option<f64>,
) -> Result<Tensor> {
    let norm = global_norm(&gradients)?.detach();
    let mut rates = Rates::new(lr, norm.mesh())?;
    rates.scale = Some(clip_factor(&norm, max_norm)?);
    let by_path = parameters(&gradients);
    drop(gradients);

    let mut leaves = BTreeMap::new();
    for (path, leaf) in model.leaves_mut() {
        let is_trained = leaf.dtype().is_float() && by_path.contains_key(&path);
        if is_trained && leaves.insert(path.clone(), leaf).is_some() {
            return Err(invalid(format!("two parameters have the path `{path}`")));
        }
    }
    // The model lends out its only handles, so that the update can overwrite their buffers.
    let lend = |(path, leaf): (&String, &mut &mut Tensor)| {
        (path.clone(), std::mem::replace(*leaf, norm.clone()))
    };
    let mut lent = Tensors::from_iter(leaves.iter_mut().map(lend));
    let outcome = update_scaled(optimizer, &mut lent, by_path, &rates);
    for (path, leaf) in leaves {
        let lost = || invalid(format!("the optimizer has removed the parameter `{path}`"));
        *leaf = lent.remove(&path).ok_or_else(lost)?;
    }
    outcome.map(|()| norm)
}

/// Updates with the gradients times [`Rates::scale`], whether or not the optimizer applies that.
pub(super) fn update_scaled<O: Optimizer>(
    optimizer: &mut O,
    parameters: &mut Tensors,
    gradients: Tensors,
    rates: &Rates,
) -> Result<()> {
    if O::APPLIES_SCALE {
        return optimizer.update(parameters, gradients, rates);
    }
    check_gradients(parameters, &gradients)?;
    let scale = rates.scale()?;
    let old = gradients.map_leaves(|path, _| Ok(parameters[path].detach()))?;
    let gradients = gradients.map_leaves(|path, gradient| {
        let gradient = like(&old[path], gradient)?;
        &gradient * scale.cast(gradient.dtype())
    })?;
    let (mut updated, mut new) = (optimizer.clone(), old.clone());
    updated.update(&mut new, gradients, &Rates { scale: None, ..rates.clone() })?;
    let is_taken = scale.eq(&scale)?;
    let new = select(&is_taken, &new, &old)?;
    *optimizer = select(&is_taken, &updated, optimizer)?;
    parameters.extend(new);
    Ok(())
}

/// The settings of one of our optimizers.
pub(super) fn settings(name: &str, values: &[(&str, &dyn std::fmt::Debug)]) -> Settings {
    let values = values.iter().map(|(key, value)| (key.to_string(), format!("{value:?}")));
    values.chain([("optimizer".to_owned(), name.to_owned())]).collect()
}

/// `value` in the dtype and layout of `other`.
fn like(other: &Tensor, value: &Tensor) -> Result<Tensor> {
    let value = value.detach().cast(other.dtype())?.to_mesh(other.mesh())?;
    if value.layout() == other.layout() { Ok(value) } else { value.reshard(other.placements()) }
}

/// The leaves of `new` if `is_new`, and else those of `old`, whose types and layouts they keep.
fn select<T: Tree>(is_new: &Tensor, new: &T, old: &T) -> Result<T> {
    let refusal = |path: &str| {
        invalid(format!(
            "an update may change only the elements of tensors that `init` saw or made, but it \
             changed more at `{path}`"
        ))
    };
    if let Some(path) = new.difference(old, "") {
        return Err(refusal(&path));
    }
    let mut old = old.leaves().into_iter();
    new.map_leaves(|path, new| match old.next() {
        Some((_, old)) if old.shape() == new.shape() => {
            like(old, &is_new.select(like(old, new)?, old)?)
        }
        _ => Err(refusal(path)),
    })
}
