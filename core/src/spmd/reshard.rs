//! From any layout to any other on the same mesh: a plan, its cost, and carrying it out.

use std::ops::Range;

use oarlock_kernels::{Array, Dims, Patch, Scalar, Unary};
use smallvec::SmallVec;

use super::collectives::share_of_others;
use super::route::{Route, Tiling, deliver};
use super::{Collective, Combine};
use crate::Placement::{self, Partial, Replicate, Shard};
use crate::Result;
use crate::spmd::layout::{
    Placements, Region, Spec, extents, intersection, piece, region_at, spans, volume,
};
use crate::spmd::mesh::all_coordinates;
use crate::tensor::shape::Type;

/// One collective, or one local change, on the way to other placements.
#[allow(missing_docs)]
pub enum Step {
    AllReduce {
        axis: usize,
    },
    ReduceScatter {
        axis: usize,
        dim: usize,
    },
    AllGather {
        axis: usize,
        dim: usize,
    },
    AllToAll {
        axis: usize,
        from: usize,
        to: usize,
    },
    /// Any other change between `Shard` and `Replicate`, local slicing included.
    Route,
    /// To `Partial`, with no transfer: each element stays on one rank, and is zero on the others.
    Isolate,
}

/// A step, and the placements before and after it.
type Stage = (Step, Placements, Placements);

/// Returns this rank's piece of the tensor under the placements `to`.
pub(crate) fn reshard(spec: &Spec, local: Array, to: &[Placement]) -> Result<Array> {
    let (mesh, shape) = (&spec.layout.mesh, &spec.ty.shape);
    let region =
        |placements: &Placements| region_at(shape, placements, mesh.sizes(), mesh.coordinates());
    let run = |local: Array, (step, before, after): &Stage| match *step {
        Step::AllReduce { axis } => mesh.all_reduce(axis, local, Combine::Sum),
        Step::ReduceScatter { axis, dim } => {
            let blocks = Blocks::new(local.shape(), dim, mesh.sizes()[axis]);
            let (data, counts) = (blocks.cut_flat(&local)?, blocks.counts());
            let own = extents(&blocks.regions[mesh.coordinates()[axis]]);
            Ok(mesh.collective(axis, Collective::ReduceScatter { data, counts })?.reshape(&own)?)
        }
        Step::AllGather { axis, dim } => {
            let blocks = Blocks::new(&extents(&region(after)), dim, mesh.sizes()[axis]);
            let (piece, counts) = (local.flatten()?, blocks.counts());
            blocks.join_flat(&mesh.collective(axis, Collective::AllGather { piece, counts })?)
        }
        Step::AllToAll { axis, from, to } => {
            let sent = Blocks::new(local.shape(), to, mesh.sizes()[axis]).cut(&local)?;
            let blocks = Blocks::new(&extents(&region(after)), from, mesh.sizes()[axis]);
            blocks.join(&mesh.all_to_all(axis, &sent, &blocks.counts())?)
        }
        Step::Route => {
            let (source, target) = (Tiling::placed(spec, before), Tiling::placed(spec, after));
            let routes = [Route::whole(shape)];
            Ok(deliver(mesh, &[(source, local)], &[target], &routes, Scalar::Int(0))?.remove(0))
        }
        Step::Isolate => {
            let silent = |axis: usize| {
                (before[axis], after[axis]) == (Replicate, Partial) && mesh.coordinates()[axis] > 0
            };
            isolate(local, &region(before), &region(after), (0..before.len()).any(silent))
        }
    };
    let _subject = mesh.world().concern(|it| it.and_tensor(spec).and_placements(to));
    plan(mesh.sizes(), &spec.layout.placements, to).iter().try_fold(local, |local, stage| {
        let moved = run(local, stage)?;
        mesh.world().list_transfers(&spec.ty, &stage.1, &stage.2);
        Ok(moved)
    })
}

/// The bytes that [`reshard`] makes the busiest rank of each step receive.
pub(crate) fn cost(ty: &Type, mesh: &[usize], from: &[Placement], to: &[Placement]) -> usize {
    let shape = ty.shape.typical();
    let bytes = |(step, before, after): Stage| {
        let received = |coordinates: Dims| {
            let held = region_at(&shape, &before, mesh, &coordinates);
            let wanted = region_at(&shape, &after, mesh, &coordinates);
            let size = ty.dtype.size();
            match step {
                Step::AllReduce { axis } => 2 * share_of_others(volume(&held) * size, mesh[axis]),
                Step::ReduceScatter { axis, .. } => volume(&wanted) * size * (mesh[axis] - 1),
                Step::Isolate => 0,
                _ => (volume(&wanted) - volume(&intersection(&held, &wanted))) * size,
            }
        };
        // On a long axis, the busiest rank is one of the first or the last.
        let ends = Dims::from_iter(mesh.iter().map(|&size| size.min(4)));
        let spread = |picks: Dims| {
            picks.iter().zip(mesh).map(|(&it, &size)| if it == 3 { size - 1 } else { it }).collect()
        };
        all_coordinates(&ends).map(spread).map(received).max().unwrap_or(0)
    };
    plan(mesh, from, to).into_iter().map(bytes).fold(0, usize::saturating_add)
}

/// The fewest bytes that a rank must receive before a tensor so placed is no longer partial.
pub(crate) fn cost_to_sum(ty: &Type, mesh: &[usize], placements: &[Placement]) -> usize {
    let first = region_at(&ty.shape.typical(), placements, mesh, &Dims::from_elem(0, mesh.len()));
    let terms = mesh.iter().zip(placements).filter(|(_, it)| **it == Partial).map(|(size, _)| size);
    share_of_others(volume(&first) * ty.dtype.size(), terms.product())
}

/// The names of the steps from one layout to another.
pub(crate) fn describe(from: &Spec, to: &Spec) -> String {
    let mesh = &from.layout.mesh;
    let name = |(step, before, after): &Stage| match *step {
        Step::AllReduce { axis } => format!("all_reduce<{}>", mesh.names()[axis]),
        Step::ReduceScatter { axis, .. } => format!("reduce_scatter<{}>", mesh.names()[axis]),
        Step::AllGather { axis, .. } => format!("all_gather<{}>", mesh.names()[axis]),
        Step::AllToAll { axis, .. } => format!("all_to_all<{}>", mesh.names()[axis]),
        Step::Route if cost(&from.ty, mesh.sizes(), before, after) > 0 => "exchange".to_owned(),
        Step::Route => "keep_own".to_owned(),
        Step::Isolate => "to_partial".to_owned(),
    };
    let steps = plan(mesh.sizes(), &from.layout.placements, &to.layout.placements);
    if steps.is_empty() {
        "relabel".to_owned()
    } else {
        Vec::from_iter(steps.iter().map(name)).join(" then ")
    }
}

/// The steps between two layouts on a mesh of these sizes, each with the placements before and after it.
pub fn plan(mesh: &[usize], from: &[Placement], to: &[Placement]) -> SmallVec<[Stage; 2]> {
    // On an axis of one rank, all placements hold the same.
    let significant = |placements: &[Placement]| -> Placements {
        mesh.iter()
            .zip(placements)
            .map(|(&size, &it)| if size == 1 { Replicate } else { it })
            .collect()
    };
    let (mut now, to) = (significant(from), significant(to));
    let mut stages = SmallVec::new();
    let mut advance = |now: &mut Placements, step: Step, next: Placements| {
        if *now != next {
            stages.push((step, std::mem::replace(now, next.clone()), next));
        }
    };
    let with = |placements: &Placements, axis: usize, placement: Placement| {
        let mut changed = placements.clone();
        changed[axis] = placement;
        changed
    };
    let axes = 0..mesh.len();
    let must_sum = |now: &Placements, axis: usize| now[axis] == Partial && to[axis] != Partial;

    // Shrink the pieces first, so that the sums that follow are of less.
    if axes.clone().any(|axis| must_sum(&now, axis)) {
        for axis in axes.clone() {
            let step = match (now[axis], to[axis]) {
                (Partial, Shard(dim)) if cuts_last(&now, axis, dim) => {
                    Step::ReduceScatter { axis, dim }
                }
                (Replicate, Shard(dim)) if cuts_last(&now, axis, dim) => Step::Route,
                _ => continue,
            };
            let next = with(&now, axis, to[axis]);
            advance(&mut now, step, next);
        }
    }
    for axis in axes.clone() {
        if must_sum(&now, axis) {
            let next = with(&now, axis, Replicate);
            advance(&mut now, Step::AllReduce { axis }, next);
        }
    }

    // An axis that becomes partial waits as it is, provided its pieces lie within the final ones.
    let moved: Placements = (axes.clone())
        .map(|axis| match (now[axis], to[axis]) {
            (Shard(dim), Partial) if !cuts_last(&to, axis, dim) => Replicate,
            (current, Partial) => current,
            (_, wanted) => wanted,
        })
        .collect();
    let changing: Dims = axes.filter(|&axis| now[axis] != moved[axis]).collect();
    let step = match *changing {
        [axis] => match (now[axis], moved[axis]) {
            (Shard(dim), Replicate) if cuts_last(&now, axis, dim) => Step::AllGather { axis, dim },
            (Shard(from), Shard(to))
                if cuts_last(&now, axis, from) && cuts_last(&now, axis, to) =>
            {
                Step::AllToAll { axis, from, to }
            }
            _ => Step::Route,
        },
        _ => Step::Route,
    };
    advance(&mut now, step, moved);
    advance(&mut now, Step::Isolate, to);
    stages
}

/// Whether no later axis shards `dim`, so that `axis` cuts each rank's own piece of it.
fn cuts_last(placements: &[Placement], axis: usize, dim: usize) -> bool {
    !placements[axis + 1..].contains(&Shard(dim))
}

/// The zeros leave the sign of a zero element alone. A `silent` rank has a replica, so its zeros
/// take the elements' own signs, which holds even once the terms are negated. The others are -0.
fn isolate(local: Array, held: &Region, wanted: &Region, silent: bool) -> Result<Array> {
    let (device, dtype, shape) = (local.device().clone(), local.dtype(), extents(wanted));
    let zeros = |shape: &[usize]| Array::full(&device, dtype, shape, Scalar::Float(-0.0));
    if local.is_empty() || (silent && !dtype.is_float()) {
        return Ok(zeros(&[])?.broadcast_to(&shape)?);
    }
    let local = if silent { local.unary(Unary::SignedZero)? } else { local };
    if held == wanted {
        return Ok(local);
    }
    let relative = |(held, wanted): (&Range<usize>, &Range<usize>)| {
        held.start - wanted.start..held.end - wanted.start
    };
    let within: Region = held.iter().zip(wanted).map(relative).collect();
    Ok(zeros(&shape)?.write(&within, &local)?)
}

/// An array cut along one dimension, into a block for each rank of a line.
pub(super) struct Blocks {
    shape: Dims,
    regions: Vec<Region>,
    /// Whether the blocks already follow one another in row-major order.
    consecutive: bool,
}

impl Blocks {
    pub fn new(shape: &[usize], dim: usize, ranks: usize) -> Blocks {
        let block = |rank| {
            let mut region: Region = shape.iter().map(|&size| 0..size).collect();
            region[dim] = piece(&region[dim], ranks, rank);
            region
        };
        let consecutive = shape[..dim].iter().all(|&size| size == 1);
        Blocks { shape: shape.into(), regions: (0..ranks).map(block).collect(), consecutive }
    }

    pub fn counts(&self) -> Vec<usize> {
        self.regions.iter().map(|region| volume(region)).collect()
    }

    pub fn cut(&self, whole: &Array) -> Result<Vec<Array>> {
        self.regions.iter().map(|region| Ok(whole.region(region)?)).collect()
    }

    pub fn cut_flat(&self, whole: &Array) -> Result<Array> {
        if self.consecutive {
            return Ok(whole.flatten()?);
        }
        Ok(Array::pack(&self.cut(whole)?)?)
    }

    fn join(&self, blocks: &[Array]) -> Result<Array> {
        let blank = Array::scratch(blocks[0].device(), blocks[0].dtype(), &self.shape)?;
        let patch = |(block, region): (&Array, &Region)| {
            let source = block.reshape(&extents(region))?;
            Ok(Patch { ranges: region.to_vec(), steps: Dims::new(), source })
        };
        let patches = blocks.iter().zip(&self.regions).map(patch);
        Ok(blank.write_all(&patches.collect::<Result<Vec<_>>>()?)?)
    }

    pub fn join_flat(&self, flat: &Array) -> Result<Array> {
        if self.consecutive {
            return Ok(flat.reshape(&self.shape)?);
        }
        let blocks: Result<Vec<_>, _> =
            spans(&self.counts()).map(|span| flat.narrow(0, span)).collect();
        self.join(&blocks?)
    }
}
