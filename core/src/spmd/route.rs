//! The one mechanism that moves elements: it copies boxes of global indices from their owners to
//! their new owners. Only elements that change owner cross between ranks.

use std::ops::Range;

use oarlock_kernels::{Array, Binary, Dims, Patch, Scalar};
use smallvec::SmallVec;

use super::subject::Subject;
use crate::spmd::layout::{Region, Spec, extents, intersection, region_at, volume};
use crate::spmd::mesh::all_coordinates;
use crate::{Mesh, Placement, Result};

/// Copies a box of one source into a box of one target. Routes never overlap at either end.
#[derive(Clone)]
pub(crate) struct Route {
    pub from: End,
    pub to: End,
    /// The number of elements along each dimension.
    pub extents: Dims,
}

#[derive(Clone)]
pub(crate) struct End {
    pub tensor: usize,
    pub lanes: SmallVec<[Lane; 6]>,
}

/// Along one dimension, the route's element `k` is at index `first + k * step`.
#[derive(Clone, Copy)]
pub(crate) struct Lane {
    pub first: usize,
    pub step: isize,
}

/// Which rank holds which indices.
pub(crate) struct Tiling<'a> {
    placements: &'a [Placement],
    region: Box<RegionAt<'a>>,
    /// Whether `region` is right only for the ranks that this one trades with.
    is_of_line: bool,
}

/// The indices that the rank at some coordinates holds.
type RegionAt<'a> = dyn Fn(&[usize]) -> Region + 'a;

impl Route {
    /// Copies all of the first source to the same indices of the first target.
    pub fn whole(shape: &[usize]) -> Route {
        let end =
            End { tensor: 0, lanes: shape.iter().map(|_| Lane { first: 0, step: 1 }).collect() };
        Route { from: end.clone(), to: end, extents: shape.into() }
    }

    pub fn reversed(self) -> Route {
        Route { from: self.to, to: self.from, ..self }
    }

    /// Ranks that roll or slice by other amounts may still send equally much.
    fn add_to(subject: Subject, route: &Route) -> Subject {
        let subject = subject.and(route.from.tensor).and(route.to.tensor).and_sizes(&route.extents);
        let lanes = route.from.lanes.iter().chain(&route.to.lanes);
        lanes.fold(subject, |subject, lane| subject.and(lane.first).and(lane.step as usize))
    }

    /// The route's elements that start within `source` and end within `target`, if any.
    fn part(&self, source: &Region, target: &Region) -> Option<Region> {
        let within = |end: &End, region: &Region| -> Region {
            let lanes = end.lanes.iter().zip(region).zip(&self.extents);
            lanes.map(|((lane, range), &count)| lane.within(range, count)).collect()
        };
        let part = intersection(&within(&self.from, source), &within(&self.to, target));
        (volume(&part) > 0).then_some(part)
    }

    /// Whether any rank needs an element of the route that it does not hold. Where a rank cannot
    /// tell that of all others, all take it to be so.
    pub fn crosses(&self, mesh: &Mesh, source: &Tiling, target: &Tiling) -> bool {
        if source.is_of_line || target.is_of_line {
            return true;
        }
        let everything = Region::from_elem(0..usize::MAX, self.extents.len());
        all_coordinates(mesh.sizes()).any(|rank| {
            let (held, wanted) = (source.region(&rank), target.region(&rank));
            self.part(&held, &wanted) != self.part(&everything, &wanted)
        })
    }
}

impl Lane {
    /// The `k` below `count` whose index is in `range`.
    fn within(self, range: &Range<usize>, count: usize) -> Range<usize> {
        let (near, far) = match self.step > 0 {
            true => (range.start.saturating_sub(self.first), range.end.saturating_sub(self.first)),
            false => (
                (self.first + 1).saturating_sub(range.end),
                (self.first + 1).saturating_sub(range.start),
            ),
        };
        let steps = |distance: usize| distance.div_ceil(self.step.unsigned_abs()).min(count);
        steps(near)..steps(far)
    }
}

impl End {
    /// Where `part` lies in the array that holds `region`: the box around it, and its steps.
    fn locate(&self, part: &Region, region: &Region) -> (Region, Dims) {
        let span = |((lane, part), held): ((&Lane, &Range<usize>), &Range<usize>)| {
            let index =
                |k: usize| lane.first.wrapping_add_signed(k as isize * lane.step) - held.start;
            let (a, b) = (index(part.start), index(part.end - 1));
            (a.min(b)..a.max(b) + 1, lane.step.unsigned_abs())
        };
        self.lanes.iter().zip(part).zip(region).map(span).unzip()
    }

    /// Converts between the route's order and that of increasing indices.
    fn orient(&self, array: Array) -> Result<Array> {
        let mut backward = (0..self.lanes.len()).filter(|&dim| self.lanes[dim].step < 0);
        Ok(backward.try_fold(array, |array, dim| array.flip(dim))?)
    }

    fn read(&self, part: &Region, region: &Region, array: &Array) -> Result<Array> {
        let (span, steps) = self.locate(part, region);
        let stepped = |view: Array, (dim, &step)| view.step_by(dim, step);
        self.orient(steps.iter().enumerate().try_fold(array.region(&span)?, stepped)?)
    }
}

impl<'a> Tiling<'a> {
    /// `region` may differ between ranks only along the axes that `placements` shard.
    pub fn new(placements: &'a [Placement], region: impl Fn(&[usize]) -> Region + 'a) -> Self {
        Tiling { placements, region: Box::new(region), is_of_line: false }
    }

    /// For the ranks that differ from this one only along the axes that `placements` shard. The
    /// other lines of the mesh may have other tilings, as when their data decides them.
    pub fn of_line(placements: &'a [Placement], region: impl Fn(&[usize]) -> Region + 'a) -> Self {
        Tiling { is_of_line: true, ..Tiling::new(placements, region) }
    }

    pub fn of(spec: &'a Spec) -> Self {
        Tiling::placed(spec, &spec.layout.placements)
    }

    /// How this tensor would lie under other placements.
    pub fn placed(spec: &'a Spec, placements: &'a [Placement]) -> Self {
        let sizes = spec.layout.mesh.sizes();
        Tiling::new(placements, move |rank| region_at(&spec.ty.shape, placements, sizes, rank))
    }

    pub fn region(&self, coordinates: &[usize]) -> Region {
        (self.region)(coordinates)
    }

    /// Of the ranks that hold an element, a rank takes it from the one that agrees with it on every
    /// axis that does not shard. That is itself whenever it can be, and keeps partial terms apart.
    fn links(&self, a: &[usize], b: &[usize]) -> bool {
        (self.placements.iter().enumerate())
            .all(|(axis, placement)| matches!(placement, Placement::Shard(_)) || a[axis] == b[axis])
    }
}

/// Returns this rank's piece of each target. Elements that no route reaches are `fill`.
/// A target that is all in one local source is a view of it.
pub(crate) fn deliver(
    mesh: &Mesh,
    sources: &[(Tiling, Array)],
    targets: &[Tiling],
    routes: &[Route],
    fill: Scalar,
) -> Result<Vec<Array>> {
    let (device, dtype) = (mesh.world().device(), sources[0].1.dtype());
    let assemble = |(target, mut parts): (&Tiling, Vec<Arrival>)| {
        let region = target.region(mesh.coordinates());
        let complete = parts.iter().map(|part| part.2.len()).sum::<usize>() == volume(&region);
        if complete && parts.len() == 1 {
            let (end, _, elements) = parts.remove(0);
            return end.orient(elements);
        }
        let blank = match complete {
            true => Array::scratch(device, dtype, &extents(&region))?,
            false => Array::full(device, dtype, &extents(&region), fill)?,
        };
        write(blank, &region, parts)
    };
    targets.iter().zip(fetch(mesh, sources, targets, routes)?).map(assemble).collect()
}

/// As [`deliver`], for sources that overlap: each element is the sum of all that reach it, in at
/// least 32 bits. That is the gradient of a delivery to targets that overlap. No lane may step.
pub(crate) fn deliver_sums(
    mesh: &Mesh,
    sources: &[(Tiling, Array)],
    targets: &[Tiling],
    routes: &[Route],
) -> Result<Vec<Array>> {
    let (device, dtype) = (mesh.world().device(), sources[0].1.dtype());
    let sum = |(target, parts): (&Tiling, Vec<Arrival>)| {
        let region = target.region(mesh.coordinates());
        let mut total = Array::zeros(device, dtype.widened(), &extents(&region))?;
        for (end, part, terms) in parts {
            total = add_within(total, &end.locate(&part, &region).0, terms)?;
        }
        Ok(total.cast(dtype)?)
    };
    targets.iter().zip(fetch(mesh, sources, targets, routes)?).map(sum).collect()
}

/// Adds `terms` to a box of `total`.
pub(crate) fn add_within(total: Array, span: &Region, terms: Array) -> Result<Array> {
    if terms.is_empty() {
        return Ok(total);
    }
    let terms = { terms }.cast(total.dtype())?;
    let sums = terms.binary(Binary::Add, total.region(span)?, &extents(span), 0)?;
    Ok(total.write(span, &sums)?)
}

/// As [`deliver`], into a piece that exists already.
pub(crate) fn overwrite(
    mesh: &Mesh,
    source: (Tiling, Array),
    (target, piece): (Tiling, Array),
    route: Route,
) -> Result<Array> {
    let (region, routes) = (target.region(mesh.coordinates()), [route]);
    write(piece, &region, fetch(mesh, &[source], &[target], &routes)?.remove(0))
}

/// Where a route ends, a part of that route, and the part's elements.
type Arrival<'a> = (&'a End, Region, Array);

/// For each target, what belongs in this rank's piece.
fn fetch<'a>(
    mesh: &Mesh,
    sources: &[(Tiling, Array)],
    targets: &[Tiling],
    routes: &'a [Route],
) -> Result<Vec<Vec<Arrival<'a>>>> {
    let (here, dtype) = (mesh.coordinates(), sources[0].1.dtype());
    let mut arrivals = vec![Vec::new(); targets.len()];
    let (mut sends, mut receives, mut awaited) = (Vec::new(), Vec::new(), Vec::new());
    for route in routes {
        let ((source, array), target) = (&sources[route.from.tensor], &targets[route.to.tensor]);
        let (held, wanted) = (source.region(here), target.region(here));
        let ranks = all_coordinates(mesh.sizes()).enumerate();
        for (rank, there) in ranks.filter(|(_, there)| source.links(here, there)) {
            if let Some(part) = route.part(&held, &target.region(&there)) {
                let elements = route.from.read(&part, &held, array)?;
                if *there == *here {
                    arrivals[route.to.tensor].push((&route.to, part, elements));
                    continue;
                }
                sends.push((rank, elements.flatten()?));
            }
            if let Some(part) = route.part(&source.region(&there), &wanted) {
                receives.push((rank, volume(&part)));
                awaited.push((&route.to, part));
            }
        }
    }
    let crosses = |route: &Route| {
        route.crosses(mesh, &sources[route.from.tensor].0, &targets[route.to.tensor])
    };
    let _subject = mesh.world().concern(|it| routes.iter().fold(it, Route::add_to));
    let received = mesh.exchange(dtype, &sends, &receives, || routes.iter().any(crosses))?;
    for ((end, part), flat) in awaited.into_iter().zip(received) {
        let elements = flat.reshape(&extents(&part))?;
        arrivals[end.tensor].push((end, part, elements));
    }
    Ok(arrivals)
}

fn write(piece: Array, region: &Region, parts: Vec<Arrival>) -> Result<Array> {
    let patch = |(end, part, elements): Arrival| {
        let (span, steps) = end.locate(&part, region);
        Ok(Patch { ranges: span.into_vec(), steps, source: end.orient(elements)? })
    };
    Ok(piece.write_all(&parts.into_iter().map(patch).collect::<Result<Vec<_>>>()?)?)
}
