//! The tensor, and the values that its methods take: shapes, integers and keys.

pub(crate) mod array;
mod build;
mod data;
pub(crate) mod int;
pub(crate) mod key;
mod print;
pub(crate) mod ragged;
mod read;
mod routed;
pub(crate) mod shape;
mod show;
pub(crate) mod symbolic;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use data::Data;

use crate::autodiff::Edge;
use crate::error::ensure;
use crate::graph::Action;
use crate::ops::apply::composite;
use crate::spmd::layout::Spec;
use crate::spmd::solver::Given;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::{SymInt, SymShape};
use crate::{DType, Int, Layout, Mesh, Placement, Result, Shape, stack};

/// An n-dimensional array that lies across the ranks of a mesh.
///
/// A tensor always stands for the whole, global value, whatever part this rank holds. Every rank
/// runs the same ops on it, and the ops communicate where they must. Cloning is cheap, and no op
/// changes a value that another handle can see.
///
/// Create one from a [`Layout`]. Axes may be negative, to count from the end.
///
/// `Debug` prints the type and layout: `f32[4, 6] as [Shard(0)] on data=2`.
#[derive(derive_more::Debug, Clone)]
#[debug("{spec}")]
pub struct Tensor {
    pub(crate) spec: Arc<Spec>,
    pub(crate) data: Data,
    /// Where gradients go, if they are wanted.
    pub(crate) origin: Option<Edge>,
    /// The placements to which each op brings this tensor for as long as it needs it.
    pub(crate) compute: Option<Arc<[Placement]>>,
}

impl Tensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec.ty.dtype
    }

    /// The global shape. While a function is captured, some sizes may be [`Shape::UNKNOWN`].
    pub fn shape(&self) -> &Shape {
        &self.spec.ty.shape
    }

    /// The global shape as a replicated vector of `i64`.
    #[track_caller]
    pub fn shape_of(&self) -> Result<Tensor> {
        composite("shape_of", &[self], || {
            let sizes = self.extents();
            match sizes.iter().map(|size| size.known()).collect::<Option<Vec<i64>>>() {
                Some(known) => self.mesh().replicated().from_slice(&known, [self.ndim()]),
                None => stack(
                    &Vec::from_iter(&Vec::from_iter(sizes.iter().map(|it| it.tensor(self.mesh())))),
                    0,
                ),
            }
        })
    }

    /// Whether there are no elements, as a boolean that a loop or a branch can take.
    #[track_caller]
    pub fn is_empty(&self) -> Result<Tensor> {
        composite("is_empty", &[self], || {
            SymInt::product(self.mesh(), &self.extents())?.tensor(self.mesh()).eq(0)
        })
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The global size of one dimension, also if it is unknown until a compiled function runs.
    #[track_caller]
    pub fn dim(&self, axis: isize) -> Result<Int> {
        composite("dim", &[self], || {
            Ok(Int::of(self.extents()[self.shape().dim_of(axis)?], self.mesh()))
        })
    }

    /// [`dim`](Tensor::dim) of each dimension.
    pub fn dims(&self) -> Vec<Int> {
        self.extents().iter().map(|&size| Int::of(size, self.mesh())).collect()
    }

    /// The mesh and placements, from which more tensors can be made.
    pub fn layout(&self) -> &Layout {
        &self.spec.layout
    }

    /// The ranks across which the tensor lies.
    pub fn mesh(&self) -> &Mesh {
        &self.layout().mesh
    }

    /// The placement on each mesh axis.
    pub fn placements(&self) -> &[Placement] {
        &self.layout().placements
    }

    /// The global indices that this rank holds along each dimension. On a rank outside the mesh,
    /// the ranges are empty.
    pub fn local_region(&self) -> Vec<Range<usize>> {
        if self.mesh().has_this_rank() {
            self.spec.region().into_vec()
        } else {
            vec![0..0; self.ndim()]
        }
    }

    /// This parameter as ops should see it: in `dtype`, and under `placements`.
    ///
    /// The result stays where it is stored. Each op that uses it, in the backward pass too, brings
    /// it to `placements` just for that op, and moves its other operands to fit. Its gradient
    /// comes back in the stored dtype and placements.
    #[track_caller]
    pub fn computed_as(&self, dtype: DType, placements: impl AsRef<[Placement]>) -> Result<Tensor> {
        composite("computed_as", &[self], || {
            let floats = dtype.is_float() && self.dtype().is_float();
            ensure!(floats || dtype == self.dtype(), "only floats can be computed as {dtype}");
            self.mesh().place(&placements).check(&Type::new(dtype, self.shape()))?;
            let stored = Tensor { origin: None, compute: None, ..self.clone() };
            let (origin, compute) = (self.origin.clone(), Some(placements.as_ref().into()));
            Ok(Tensor { origin, compute, ..stored.into_dtype(dtype)? })
        })
    }

    /// [`computed_as`](Tensor::computed_as), but moved now, once for all its uses.
    #[track_caller]
    pub fn held_as(&self, dtype: DType, placements: &[Placement]) -> Result<Tensor> {
        let mut marked = self.computed_as(dtype, placements)?;
        let compute = marked.compute.take();
        let held = composite("computed_as", &[self], || {
            self.mesh().world().allow_transfers(|| marked.moved(placements))
        })?;
        Ok(Tensor { compute, ..held })
    }

    pub(crate) fn extents(&self) -> SymShape {
        self.spec.ty.extents()
    }

    /// How the solver is to see this operand.
    pub(crate) fn given(&self) -> Given<'_> {
        let placements = self.compute.as_deref().unwrap_or(self.placements());
        Given { ty: &self.spec.ty, placements, pinned: self.compute.is_some() }
    }

    /// The same value under other placements. Its derivative is one, so it keeps its origin.
    /// The items of an array stay where they are.
    pub(crate) fn moved(mut self, placements: &[Placement]) -> Result<Tensor> {
        if self.placements() == placements || self.spec.ty.is_array() {
            return Ok(self);
        }
        let (from, origin) = (self.spec.clone(), self.origin.take());
        let (world, transient) =
            (from.layout.mesh.world(), self.compute.as_deref() == Some(placements));
        let to = Spec { ty: from.ty.clone(), layout: self.mesh().place(placements) };
        let run = || match world.is_capturing() {
            true => Ok(world.record(Action::Move { transient }, &[self], vec![to])?.swap_remove(0)),
            false if !to.layout.mesh.has_this_rank() => Ok(Tensor::absent(Arc::new(to))),
            false => self.resharded(Arc::new(to)),
        };
        Ok(Tensor { origin, ..if transient { world.allow_transfers(run)? } else { run()? } })
    }
}
