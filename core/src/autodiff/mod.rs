//! Reverse-mode gradients. Rules are written in tensor ops, so they need no thought of ranks, and
//! can be differentiated in turn.

mod accumulate;
mod backward;
mod history;
mod inner;
mod sums;
mod tape;

pub use accumulate::{Accumulation, Objective, Totals};
pub(crate) use backward::{Backward, Gradients, Order, pullback, unplaced_gradients};
pub(crate) use history::{Carried, Question};
pub(crate) use inner::{Inner, Run};
pub(crate) use tape::{Derivative, Edge, Recording, Saves, Slot};

use crate::error::ensure;
use crate::graph::Action;
use crate::ops::apply::composite;
use crate::tensor::array;
use crate::{Result, Tensor, Tree};
use backward::{backpropagate, zeros_like};

/// The gradient of `y`, which has one element, with respect to each of `xs`.
///
/// Each of `xs` must come from [`Tensor::requires_grad`]. Its gradient lies as it does, and is zero
/// if `y` does not depend on it. The results can be differentiated again, so they keep the
/// forward pass alive; [`value_and_grad`] frees it as it goes.
#[track_caller]
pub fn grad<const N: usize>(y: &Tensor, xs: [&Tensor; N]) -> Result<[Tensor; N]> {
    let mut gradients = y.gradients(&xs)?.into_iter();
    Ok(xs.map(|_| gradients.next().expect("each target has a gradient")))
}

/// Runs `f`, whose result has one element, and returns that and its gradient for each leaf.
///
/// Each gradient is summed across ranks into its leaf's placements as soon as it is complete, and
/// each value of the forward pass is freed once the backward pass has used it.
#[track_caller]
pub fn value_and_grad<T: Tree>(
    inputs: &T,
    f: impl FnOnce(&T) -> Result<Tensor>,
) -> Result<(Tensor, T)> {
    let mut tree = inputs.map_leaves(|_, leaf| Ok(leaf.watched()))?;
    let y = f(&tree)?;
    let described = y.detach();
    composite("value_and_grad", &[&described], || {
        let targets: Vec<&Tensor> = tree.leaves().into_iter().map(|(_, leaf)| leaf).collect();
        // Inside another differentiation, the results must stay connected to its inputs.
        let (order, value) = match y.depends_only_on(&targets) {
            true => (Order::First, y.detach()),
            false => (Order::Higher, y.clone()),
        };
        let gradients = differentiate(y, &targets, order)?;
        for ((_, leaf), gradient) in tree.leaves_mut().into_iter().zip(gradients) {
            *leaf = gradient;
        }
        Ok((value, tree))
    })
}

impl Tensor {
    /// Marks this tensor as one for which [`grad`] may be asked.
    pub fn requires_grad(self) -> Tensor {
        if self.origin.is_some() { self } else { self.watched() }
    }

    /// The same value, through which no gradient flows.
    #[doc(alias = "stop_gradient")]
    pub fn detach(&self) -> Tensor {
        let (world, mut detached) = (self.mesh().world(), Tensor { origin: None, ..self.clone() });
        // If it cannot be recorded, it is from a finished graph, and its next use will say so.
        if self.origin.is_some()
            && world.is_tracing()
            && let Ok(mut marked) =
                world.record(Action::Detach, std::slice::from_ref(self), vec![(*self.spec).clone()])
        {
            detached = Tensor { compute: detached.compute, ..marked.swap_remove(0) };
        }
        detached
    }

    /// [`grad`], for a number of tensors that is known only at run time.
    #[track_caller]
    pub fn gradients(&self, xs: &[&Tensor]) -> Result<Vec<Tensor>> {
        composite("grad", &[&[self], xs].concat(), || {
            differentiate(self.clone(), xs, Order::Higher)
        })
    }
}

fn differentiate(y: Tensor, xs: &[&Tensor], order: Order) -> Result<Vec<Tensor>> {
    ensure!(
        y.spec.ty.may_be_one_element(),
        "the value to differentiate must have exactly one element"
    );
    ensure!(y.dtype().is_float(), "the value to differentiate must be a float");
    for (index, x) in xs.iter().enumerate() {
        ensure!(x.dtype().is_float(), "input {index} is {}, which has no gradient", x.dtype());
        ensure!(x.origin.is_some(), "input {index} was not marked with `requires_grad`");
        ensure!(x.mesh().is_kin(y.mesh()), "input {index} is on another mesh");
    }
    y.mesh().world().note(Question::new(&y, xs));
    // If a size is unknown, this checks it when the graph runs.
    let y = y.reshape([0usize; 0])?;
    let one = y.mesh().replicated().ones([], y.dtype())?;
    let gradients = backpropagate(vec![(y, one)], xs, order)?;
    let or_zeros = |(gradient, x): (Option<Tensor>, &&Tensor)| match gradient {
        Some(gradient) => Ok(gradient),
        None if x.spec.ty.is_array() => array::filled_like(zeros_like(&x.spec)?, x),
        None => zeros_like(&x.spec),
    };
    gradients.into_iter().zip(xs).map(or_zeros).collect()
}
