use std::ops::Range;

use oarlock_kernels::Dims;
use smallvec::SmallVec;

use crate::error::ensure;
use crate::tensor::shape::Type;
use crate::{DType, Mesh, Result};

/// How the ranks along one mesh axis hold a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Placement {
    /// Each holds a piece of this dimension. Over `k` ranks, a size of `n` is cut into pieces of
    /// `ceil(n / k)`, so the last ranks may hold less, or nothing. When two axes shard one
    /// dimension, the later cuts each piece of the earlier.
    Shard(usize),
    /// Each holds the same values.
    Replicate,
    /// The tensor is the sum of what they hold.
    Partial,
}

/// A mesh, and a placement for each of its axes. Its methods create tensors that lie so.
#[derive(Clone, PartialEq, derive_more::Debug, derive_more::Display)]
#[debug("{}", self)]
#[display("{placements:?} on {mesh}")]
pub struct Layout {
    pub(crate) mesh: Mesh,
    pub(crate) placements: Placements,
}

pub(crate) type Placements = SmallVec<[Placement; 3]>;

/// A box of global indices: one range for each dimension.
pub(crate) type Region = SmallVec<[Range<usize>; 6]>;

/// Everything about a tensor but its values.
#[derive(Clone, PartialEq, derive_more::Display)]
#[display("{ty} as {layout}")]
pub(crate) struct Spec {
    pub ty: Type,
    pub layout: Layout,
}

impl Layout {
    /// The mesh.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The placement on each mesh axis.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// This layout for a tensor with only so many dimensions, which is replicated along each axis
    /// that would shard a later one.
    pub fn for_ndim(&self, ndim: usize) -> Layout {
        let kept = |&placement| match placement {
            Placement::Shard(dim) if dim >= ndim => Placement::Replicate,
            placement => placement,
        };
        Layout { mesh: self.mesh.clone(), placements: self.placements.iter().map(kept).collect() }
    }

    /// Fails unless a tensor of this type can lie so.
    pub(crate) fn check(&self, ty: &Type) -> Result<()> {
        let Layout { mesh, placements } = self;
        ensure!(
            placements.len() == mesh.sizes().len(),
            "the mesh {mesh} needs one placement for each axis, not {placements:?}"
        );
        for placement in placements {
            match *placement {
                Placement::Shard(dim) => {
                    ensure!(dim < ty.ndim(), "{ty} has no dimension {dim} to shard")
                }
                Placement::Partial => {
                    ensure!(ty.dtype != DType::Bool, "{ty} cannot be a partial sum")
                }
                Placement::Replicate => {}
            }
        }
        match !ty.shape.is_known() && mesh.world().is_capturing() {
            true => Type::new(ty.dtype, ty.shape.assuming(1)).check_size(),
            false => ty.check_size(),
        }
    }

    /// This layout with `Replicate` in place of `Partial`.
    pub(crate) fn summed(&self) -> Layout {
        let summed = |&it| if it == Placement::Partial { Placement::Replicate } else { it };
        Layout { mesh: self.mesh.clone(), placements: self.placements.iter().map(summed).collect() }
    }

    /// The mesh axes that shard `dim`, outermost first.
    pub(crate) fn axes_sharding(&self, dim: usize) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.placements.len())
            .filter(move |&axis| self.placements[axis] == Placement::Shard(dim))
    }
}

impl Spec {
    /// The indices that this rank holds.
    pub fn region(&self) -> Region {
        let Layout { mesh, placements } = &self.layout;
        region_at(&self.ty.shape, placements, mesh.sizes(), mesh.coordinates())
    }

    /// The extents of [`region`](Spec::region), which would take a small op too long to build.
    pub fn local_shape(&self) -> Dims {
        let (Layout { mesh, placements }, mut shape) =
            (&self.layout, Dims::from_slice(&self.ty.shape));
        for (axis, placement) in placements.iter().enumerate() {
            if let Placement::Shard(dim) = *placement {
                shape[dim] =
                    piece(&(0..shape[dim]), mesh.sizes()[axis], mesh.coordinates()[axis]).len();
            }
        }
        shape
    }

    /// Those of the first rank, which all ranks can decide by.
    pub fn largest_piece_bytes(&self) -> usize {
        let Layout { mesh, placements } = &self.layout;
        let first = Dims::from_elem(0, placements.len());
        volume(&region_at(&self.ty.shape, placements, mesh.sizes(), &first)) * self.ty.dtype.size()
    }

    pub fn outline(&self) -> Spec {
        Spec { ty: self.ty.outline(), layout: self.layout.clone() }
    }
}

/// The indices that the rank at `coordinates` of a grid of `sizes` holds.
pub(crate) fn region_at(
    shape: &[usize],
    placements: &[Placement],
    sizes: &[usize],
    coordinates: &[usize],
) -> Region {
    let mut region: Region = shape.iter().map(|&size| 0..size).collect();
    for (axis, placement) in placements.iter().enumerate() {
        if let Placement::Shard(dim) = *placement {
            region[dim] = piece(&region[dim], sizes[axis], coordinates[axis]);
        }
    }
    region
}

/// Piece number `index` of `range` cut into `count`.
pub(crate) fn piece(range: &Range<usize>, count: usize, index: usize) -> Range<usize> {
    let length = range.len().div_ceil(count);
    let cut = |index: usize| (range.start + index * length).min(range.end);
    cut(index)..cut(index + 1)
}

/// Ranges of these lengths, one after another.
pub(crate) fn spans(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(0, |end, &length| {
        *end += length;
        Some(*end - length..*end)
    })
}

pub(crate) fn extents(region: &[Range<usize>]) -> Dims {
    region.iter().map(Range::len).collect()
}

pub(crate) fn volume(region: &[Range<usize>]) -> usize {
    region.iter().map(Range::len).product()
}

pub(crate) fn intersection(a: &[Range<usize>], b: &[Range<usize>]) -> Region {
    a.iter().zip(b).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect()
}
