//! The routes of a reshape, whose two sides number the same elements in different ways.
//!
//! At most one side is sharded on a dimension that is not the outermost of its group. On the other,
//! a rank holds one range of each group's elements, and such a range is a few boxes of indices of
//! the first side. So the elements move as boxes, like any others.

use std::cmp::Ordering;
use std::ops::Range;

use oarlock_kernels::{Array, Dims, Scalar};
use smallvec::SmallVec;

use super::route::{Route, Tiling, deliver};
use crate::Placement::Shard;
use crate::Result;
use crate::spmd::layout::{Region, Spec, extents, region_at};
use crate::spmd::mesh::all_coordinates;

/// Consecutive dimensions of the operand, and those of the result that hold the same elements.
pub(crate) type Group = [Range<usize>; 2];

/// Returns this rank's piece of the result, which has elements.
pub(crate) fn regroup(specs: [&Spec; 2], groups: &[Group], piece: &Array) -> Result<Array> {
    let [from, to] = [0, 1].map(|side| View::new(specs[side], groups, side));
    let (mesh, shape) = (&from.spec.layout.mesh, to.spec.local_shape());
    let (held, wanted) = (from.region(mesh.coordinates()), to.region(mesh.coordinates()));
    // Other ranks may still have elements to trade, which a watched world must hear of.
    let is_plain = from.is_flat() && to.is_flat() && from.sharding().eq(to.sharding());
    if is_plain && held == wanted && !mesh.world().is_watched() {
        return Ok(piece.reshape(&shape)?);
    }
    let piece = piece.reshape(&extents(&held))?;
    let moved =
        if to.is_flat() { flatten(&from, &to, piece) } else { unflatten(&from, &to, piece) };
    Ok(moved?.reshape(&shape)?)
}

/// Whether [`regroup`] moves any element between ranks.
pub(crate) fn crosses(specs: [&Spec; 2], groups: &[Group]) -> bool {
    let [from, to] = [0, 1].map(|side| View::new(specs[side], groups, side));
    let mesh = &from.spec.layout.mesh;
    match to.is_flat() {
        true => (Boxes { flat: &to, other: &from }.routes())
            .any(|(target, route)| route.crosses(mesh, &from.tiling(), &target)),
        false => (Boxes { flat: &from, other: &to }.routes())
            .any(|(source, route)| route.reversed().crosses(mesh, &source, &to.tiling())),
    }
}

/// Whether the operand is sharded on a dimension that is not the outermost of its group.
pub(crate) fn has_inner_shard(operand: &Spec, groups: &[Group]) -> bool {
    !View::new(operand, groups, 0).is_flat()
}

fn flatten(from: &View, to: &View, piece: Array) -> Result<Array> {
    let (mesh, boxes) = (&from.spec.layout.mesh, Boxes { flat: to, other: from });
    let (targets, routes): (Vec<_>, Vec<_>) = boxes.routes().unzip();
    let mut parts = deliver(mesh, &[(from.tiling(), piece)], &targets, &routes, Scalar::Int(0))?;
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let shape = extents(&to.region(mesh.coordinates()));
    let blank = Array::scratch(mesh.world().device(), to.spec.ty.dtype, &shape)?;
    boxes.own_spans().zip(parts).try_fold(blank, |whole, (span, part)| {
        Ok(whole.write(&span, &part.reshape(&extents(&span))?)?)
    })
}

fn unflatten(from: &View, to: &View, piece: Array) -> Result<Array> {
    let (mesh, boxes) = (&from.spec.layout.mesh, Boxes { flat: from, other: to });
    let (mut sources, mut routes) = (Vec::new(), Vec::new());
    for ((tiling, route), span) in boxes.routes().zip(boxes.own_spans()) {
        let part = piece.region(&span)?.reshape(&extents(&tiling.region(mesh.coordinates())))?;
        sources.push((tiling, part));
        routes.push(route.reversed());
    }
    Ok(deliver(mesh, &sources, &[to.tiling()], &routes, Scalar::Int(0))?.remove(0))
}

/// One side, with the dimensions of each group merged as far as its shards allow.
struct View<'a> {
    spec: &'a Spec,
    /// For each dimension of the view, those of the tensor that it merges.
    merged: SmallVec<[Range<usize>; 6]>,
    /// For each group, its dimensions of the view.
    groups: SmallVec<[Range<usize>; 6]>,
}

impl<'a> View<'a> {
    fn new(spec: &'a Spec, groups: &[Group], side: usize) -> View<'a> {
        let is_cut = |&dim: &usize| {
            spec.layout.axes_sharding(dim).any(|axis| spec.layout.mesh.sizes()[axis] > 1)
        };
        let mut view = View { spec, merged: SmallVec::new(), groups: SmallVec::new() };
        for dims in groups.iter().map(|group| &group[side]) {
            let (first, mut start) = (view.merged.len(), dims.start);
            for end in dims.clone().skip(1).filter(is_cut).chain([dims.end]) {
                view.merged.push(std::mem::replace(&mut start, end)..end);
            }
            view.groups.push(first..view.merged.len());
        }
        view
    }

    /// Whether each group is one dimension.
    fn is_flat(&self) -> bool {
        self.merged.len() == self.groups.len()
    }

    /// For each mesh axis, whether it shards.
    fn sharding(&self) -> impl Iterator<Item = bool> {
        self.spec.layout.placements.iter().map(|it| matches!(it, Shard(_)))
    }

    fn shape(&self) -> Dims {
        self.merged.iter().map(|dims| self.spec.ty.shape[dims.clone()].iter().product()).collect()
    }

    fn region(&self, rank: &[usize]) -> Region {
        let Spec { ty, layout } = self.spec;
        let region = region_at(&ty.shape, &layout.placements, layout.mesh.sizes(), rank);
        let merge = |dims: &Range<usize>| {
            let Some(inner) = ty.shape.get(dims.start + 1..dims.end) else { return 0..1 };
            let (outer, size) = (&region[dims.start], inner.iter().product::<usize>());
            outer.start * size..outer.end * size
        };
        self.merged.iter().map(merge).collect()
    }

    fn tiling(&self) -> Tiling<'_> {
        Tiling::new(&self.spec.layout.placements, |rank| self.region(rank))
    }
}

/// Each rank's piece of a flat view, as equally many boxes of the other view. Some may be empty.
#[derive(Clone, Copy)]
struct Boxes<'a> {
    flat: &'a View<'a>,
    other: &'a View<'a>,
}

impl<'a> Boxes<'a> {
    /// For each box, which indices of the other view a rank has in it, and the route to it.
    fn routes(self) -> impl Iterator<Item = (Tiling<'a>, Route)> {
        self.picks().enumerate().map(move |(index, picks)| {
            let mut route = Route::whole(&self.other.shape());
            route.to.tensor = index;
            let placements = &self.flat.spec.layout.placements;
            (Tiling::new(placements, move |rank| self.locate(&picks, rank).1), route)
        })
    }

    /// Where each box lies within this rank's piece of the flat view.
    fn own_spans(self) -> impl Iterator<Item = Region> {
        let here = self.flat.spec.layout.mesh.coordinates();
        self.picks().map(move |picks| self.locate(&picks, here).0)
    }

    /// A box is one of the [`stretches`] of each group.
    fn picks(self) -> impl Iterator<Item = Dims> {
        let counts = Dims::from_iter(self.other.groups.iter().map(|dims| 2 * dims.len() - 1));
        Vec::from_iter(all_coordinates(&counts)).into_iter()
    }

    /// A box within a rank's piece of the flat view, and in the other view.
    fn locate(self, picks: &[usize], rank: &[usize]) -> (Region, Region) {
        let (shape, mut span, mut indices) = (self.other.shape(), Region::new(), Region::new());
        for ((range, dims), &pick) in
            self.flat.region(rank).iter().zip(&self.other.groups).zip(picks)
        {
            let (stretch, part) = stretches(range, &shape[dims.clone()]).swap_remove(pick);
            span.push(stretch.start - range.start..stretch.end - range.start);
            indices.extend(part);
        }
        (span, indices)
    }
}

/// Cuts a range of row-major positions in `shape` into stretches that are boxes of indices: the
/// rest of a row, the rest of a plane and so on, and then back down to the start of the last row.
fn stretches(range: &Range<usize>, shape: &[usize]) -> Vec<(Range<usize>, Region)> {
    let stride = |dim: usize| shape[dim + 1..].iter().product::<usize>();
    let mut end = range.start;
    let along = |dim: usize| {
        let (start, row) = (end, stride(dim) * shape[dim]);
        end = (range.end - range.end % stride(dim)).min((start / row + 1) * row).max(start);
        let indices = |other: usize| {
            let first = start / stride(other) % shape[other];
            match other.cmp(&dim) {
                Ordering::Less => first..first + 1,
                Ordering::Equal => first..first + (end - start) / stride(dim),
                Ordering::Greater => 0..shape[other],
            }
        };
        (start..end, (0..shape.len()).map(indices).collect())
    };
    (1..shape.len()).rev().chain(0..shape.len()).map(along).collect()
}
