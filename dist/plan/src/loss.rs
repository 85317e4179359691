//! What a loss function gives.

use std::collections::BTreeMap;
use std::rc::Rc;

use oarlock_core::planning::Objective;
use oarlock_core::{DType, Error, ErrorKind, Key, Result, Tensor, Tree, ensure};

use crate::pattern::starts;

/// From a model, a batch and a key, what the batch adds to the loss.
pub type LossFn<'a, M, B> = &'a dyn Fn(&M, &B, Key) -> Result<Loss>;

/// The loss of a batch, with extra terms, metrics, and updates of the model's state.
///
/// Each figure is a scalar sum and the count of what it has summed, so that it means the same
/// however the batch is divided. A plain `(sum, count)` converts into a `Loss`.
#[derive(Clone)]
pub struct Loss {
    figures: Vec<Figure>,
    updates: Vec<Update>,
}

/// A mean that a loss gives.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Figure {
    /// It is `loss` for the main term.
    pub name: String,
    /// Whether it is a term of what is minimised, rather than a metric.
    pub is_term: bool,
    /// A scalar.
    pub sum: Tensor,
    /// What the sum is divided by.
    pub count: Tensor,
}

#[derive(Clone)]
struct Update {
    path: String,
    totals: Vec<Tensor>,
    next: Rc<Next>,
}

type Next = dyn Fn(&Tensor, Vec<Tensor>) -> Result<Tensor>;

impl Loss {
    /// The main term: a sum of losses, and how many it has summed.
    pub fn new(sum: Tensor, count: Tensor) -> Loss {
        Loss { figures: Vec::new(), updates: Vec::new() }.term("loss", sum, count)
    }

    /// Adds `sum / count` to what is minimised, and reports it under `name`.
    pub fn term(mut self, name: &str, sum: Tensor, count: Tensor) -> Loss {
        self.figures.push(Figure { name: name.to_owned(), is_term: true, sum, count });
        self
    }

    /// Reports `sum / count` under `name`. It has no effect on training.
    pub fn metric(mut self, name: &str, sum: Tensor, count: Tensor) -> Loss {
        self.figures.push(Figure { name: name.to_owned(), is_term: false, sum, count });
        self
    }

    /// Makes the leaf at `path` state, such as a running mean, which no optimizer changes.
    ///
    /// `totals` are sums or means over the batch, or values that do not depend on it. Once a step,
    /// `next(leaf, totals)` gives the leaf's next value. It sees the leaf in its stored dtype, and
    /// the totals of the whole batch with at least 32 bits, so it may do anything with them.
    pub fn update<const N: usize>(
        mut self,
        path: &str,
        totals: [Tensor; N],
        next: impl Fn(&Tensor, [Tensor; N]) -> Result<Tensor> + 'static,
    ) -> Loss {
        let next = move |leaf: &Tensor, all: Vec<Tensor>| {
            next(leaf, all.try_into().expect("there is a total for each that was given"))
        };
        self.updates.push(Update {
            path: path.to_owned(),
            totals: totals.into(),
            next: Rc::new(next),
        });
        self
    }

    /// The paths of the leaves that it updates.
    pub fn updated_paths(&self) -> impl Iterator<Item = &str> {
        self.updates.iter().map(|it| it.path.as_str())
    }

    /// Its tensors: the terms' sums and counts, those of the metrics, and the updates' totals.
    pub(crate) fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.figures.sort_by_key(|it| !it.is_term);
        let figures = self.figures.iter_mut().flat_map(|it| [&mut it.sum, &mut it.count]);
        figures.chain(self.updates.iter_mut().flat_map(|it| &mut it.totals))
    }

    pub(crate) fn terms(&self) -> usize {
        self.figures.iter().filter(|it| it.is_term).count()
    }

    /// Tells apart tensors in the order of [`tensors`](Loss::tensors).
    pub(crate) fn objective(&self, mut tensors: Vec<Tensor>) -> Objective {
        let totals = tensors.split_off(2 * self.terms());
        Objective { terms: tensors.as_chunks().0.to_vec(), totals }
    }

    /// Checks it against the paths of its model, and gives the indices of those that it updates.
    pub(crate) fn check(&self, paths: &[String]) -> Result<Vec<usize>> {
        for (index, Figure { name, sum, count, .. }) in self.figures.iter().enumerate() {
            let is_new = self.figures[..index].iter().all(|earlier| earlier.name != *name);
            ensure!(is_new, "the loss has two figures named `{name}`");
            ensure!(
                sum.ndim() == 0 && count.ndim() == 0,
                "`{name}` must give a float scalar, and a scalar count, not the shapes {} and {}",
                sum.shape(),
                count.shape()
            );
        }
        let mut updated = Vec::new();
        for Update { path, .. } in &self.updates {
            let Some(index) = paths.iter().position(|known| known == path) else {
                let message = format!("the loss updates `{path}`, which the model lacks");
                return Err(Error::new(ErrorKind::Invalid, message));
            };
            ensure!(!updated.contains(&index), "the loss updates `{path}` twice");
            updated.push(index);
        }
        Ok(updated)
    }

    /// Given the tensors of the whole batch, the figures, and the next value of each updated leaf.
    pub(crate) fn finish(
        mut self,
        totals: impl IntoIterator<Item = Tensor>,
        model: &[(String, &Tensor)],
    ) -> Result<(Vec<Figure>, BTreeMap<String, Tensor>)> {
        self.tensors().zip(totals).for_each(|(slot, total)| *slot = total);
        for Figure { sum, count, .. } in &mut self.figures {
            let (everywhere, dtype) = (sum.mesh().whole().replicated(), sum.dtype());
            let dtype = if dtype.is_float() { dtype } else { DType::F64 };
            for total in [sum, count] {
                *total = total
                    .reshard(everywhere.placements())?
                    .to_mesh(everywhere.mesh())?
                    .cast(dtype)?;
            }
        }
        let mut updates = BTreeMap::new();
        for (path, leaf) in model {
            let Some(update) = self.updates.iter().find(|it| it.path == *path) else { continue };
            let next = (update.next)(leaf, update.totals.clone())?;
            let (shape, own) = (next.shape(), leaf.shape());
            ensure!(shape == own, "the update of `{path}` has the shape {shape}, not {own}");
            let next = next.reshard(leaf.placements())?.to_mesh(leaf.mesh())?;
            updates.insert(path.clone(), next.cast(leaf.dtype())?);
        }
        Ok((self.figures, updates))
    }
}

impl From<(Tensor, Tensor)> for Loss {
    fn from((sum, count): (Tensor, Tensor)) -> Loss {
        Loss::new(sum, count)
    }
}

/// The model with the leaves under these paths detached. In a path, `*` stands for any one name or
/// index.
///
/// A parameter that a loss uses only detached is frozen: it gets no gradient, no optimizer state
/// and no reduction, and the planner prices it so.
pub fn freeze<M: Tree>(model: &M, paths: &[impl AsRef<str>]) -> Result<M> {
    let leaves = model.leaves();
    for pattern in paths.iter().map(AsRef::as_ref) {
        let matches = leaves.iter().any(|(path, _)| starts(pattern, path));
        ensure!(matches, "freeze: no parameter's path matches `{pattern}`");
    }
    model.map_leaves(|path, leaf| match paths.iter().any(|it| starts(it.as_ref(), path)) {
        true => Ok(leaf.detach()),
        false => Ok(leaf.clone()),
    })
}
