mod build;
mod print;
mod read;

use std::ops::Range;
use std::sync::Arc;

use oarlock_kernels::Array;

use crate::apply::composite;
use crate::autodiff::Edge;
use crate::error::ensure;
use crate::layout::Spec;
use crate::shape::Type;
use crate::spmd::reshard::reshard;
use crate::spmd::solver::Given;
use crate::{DType, Ints, Layout, Mesh, Placement, Result, Shape};

/// An n-dimensional array that lies across the ranks of a mesh.
///
/// A tensor always stands for the whole, global value, whatever part this rank holds. Every rank
/// runs the same ops on it, and the ops communicate where they must. Cloning is cheap, and no op
/// changes a value that another handle can see.
///
/// Create one from a [`Layout`]. Axes may be negative, to count from the end.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) spec: Arc<Spec>,
    /// This rank's piece.
    pub(crate) local: Array,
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

    /// The global shape.
    pub fn shape(&self) -> &Shape {
        &self.spec.ty.shape
    }

    /// The global shape as a replicated vector of `i64`.
    #[track_caller]
    pub fn shape_of(&self) -> Result<Tensor> {
        self.mesh().replicated().from_slice(&self.shape().to_ints(), [self.ndim()])
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The global size of one dimension.
    #[track_caller]
    pub fn dim(&self, axis: isize) -> Result<usize> {
        composite("dim", &[self], || Ok(self.shape()[self.shape().dim_of(axis)?]))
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

    /// The global indices that this rank holds along each dimension.
    pub fn local_region(&self) -> Vec<Range<usize>> {
        self.spec.region().into_vec()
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
            let ty = Type::new(dtype, self.shape());
            self.mesh().place(&placements).check(&ty)?;
            Ok(Tensor {
                spec: Arc::new(Spec { ty, layout: self.layout().clone() }),
                local: self.local.cast(dtype)?,
                origin: self.origin.clone(),
                compute: Some(placements.as_ref().into()),
            })
        })
    }

    pub(crate) fn new(spec: Arc<Spec>, local: Array) -> Tensor {
        debug_assert_eq!((local.dtype(), local.shape()), (spec.ty.dtype, &*spec.local_shape()));
        Tensor { spec, local, origin: None, compute: None }
    }

    /// How the solver is to see this operand.
    pub(crate) fn given(&self) -> Given<'_> {
        let placements = self.compute.as_deref().unwrap_or(self.placements());
        Given { ty: &self.spec.ty, placements, pinned: self.compute.is_some() }
    }

    /// The same value under other placements. Its derivative is one, so it keeps its origin.
    pub(crate) fn moved(self, placements: &[Placement]) -> Result<Tensor> {
        if self.placements() == placements {
            return Ok(self);
        }
        let spec = Spec { ty: self.spec.ty.clone(), layout: self.mesh().place(placements) };
        let run = || reshard(&self.spec, self.local, placements);
        let local = match self.compute.as_deref() == Some(placements) {
            true => spec.layout.mesh.world().allow_transfers(run)?,
            false => run()?,
        };
        Ok(Tensor { origin: self.origin, ..Tensor::new(Arc::new(spec), local) })
    }
}
