//! The ways to move elements, each as the shapes of its results and the routes to them.

use std::ops::{Bound, RangeBounds};

use oarlock_kernels::Dims;

use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::spmd::route::{Lane, Route};
use crate::tensor::shape::{agreed, resolve_axis};
use crate::tensor::symbolic::{Binder, SymInt};
use crate::{Error, Mesh, Result, Shape};

/// The start of a slice and the index after its last, as in Python: a negative one counts from the
/// end, and the extremes of `isize` leave a side open.
pub(super) type Bounds = [isize; 2];

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Movement {
    Concat {
        axis: SymInt,
    },
    Split {
        dim: usize,
        sizes: Vec<usize>,
    },
    Slice {
        dim: usize,
        bounds: Bounds,
        step: usize,
    },
    Pad {
        dim: usize,
        before: usize,
        after: usize,
    },
    Flip {
        dims: Dims,
    },
    /// Each shift has its dimension. With `carries`, an index that wraps adds to that of the
    /// dimension before, like a digit.
    Roll {
        shifts: Vec<(usize, SymInt)>,
        carries: bool,
    },
}

impl Movement {
    pub fn name(&self) -> &'static str {
        match self {
            Movement::Concat { .. } => "concat",
            Movement::Split { .. } => "split",
            Movement::Slice { .. } => "slice",
            Movement::Pad { .. } => "pad",
            Movement::Flip { .. } => "flip",
            Movement::Roll { .. } => "roll",
        }
    }

    pub fn attributes(&self) -> String {
        match self {
            Movement::Concat { axis } => axis.to_string(),
            Movement::Split { dim, .. } => dim.to_string(),
            Movement::Slice { dim, bounds: [start, end], step } => {
                let start = if *start == isize::MIN { String::new() } else { start.to_string() };
                let end = if *end == isize::MAX { String::new() } else { end.to_string() };
                format!("{start}:{end}:{step} along {dim}")
            }
            Movement::Pad { dim, before, after } => format!("{before} and {after} along {dim}"),
            Movement::Flip { dims } => format!("{dims:?}"),
            Movement::Roll { shifts, .. } => {
                Vec::from_iter(shifts.iter().map(|(dim, shift)| format!("{shift} along {dim}")))
                    .join(", ")
            }
        }
    }

    pub fn bound(&self, bind: &mut Binder) -> Result<Movement> {
        let mut movement = self.clone();
        match &mut movement {
            Movement::Concat { axis } => *axis = axis.bound(bind)?,
            Movement::Roll { shifts, .. } => {
                for (_, shift) in shifts {
                    *shift = shift.bound(bind)?;
                }
            }
            _ => {}
        }
        Ok(movement)
    }

    /// Whether it moves elements `along` a dimension in other than whole runs of `period`.
    pub fn reads_position(&self, operands: &[Shape], along: usize, period: usize) -> bool {
        let splits_a_run = |sizes: &[usize]| sizes.iter().any(|size| size % period != 0);
        match *self {
            Movement::Concat { .. } => {
                splits_a_run(&Vec::from_iter(operands.iter().map(|it| it[along])))
            }
            Movement::Split { dim, ref sizes } => dim == along && splits_a_run(sizes),
            Movement::Slice { dim, bounds, step } => {
                dim == along && (step > 1 || splits_a_run(&clamped(bounds, operands[0][dim])))
            }
            Movement::Pad { dim, .. } => dim == along,
            Movement::Flip { ref dims } => dims.contains(&along),
            Movement::Roll { ref shifts, carries } => {
                carries || shifts.iter().any(|&(dim, _)| dim == along)
            }
        }
    }

    /// The same for some rows of an operand of this shape.
    pub fn on_rows(&self, operand: &Shape, rows: RowRange) -> Movement {
        match *self {
            Movement::Split { dim, ref sizes } if dim == rows.along.dim => {
                Movement::Split { dim, sizes: sizes.iter().map(|&it| rows.shortened(it)).collect() }
            }
            Movement::Slice { dim, bounds, step } if dim == rows.along.dim => {
                let bounds = clamped(bounds, operand[dim]).map(|it| rows.shortened(it) as isize);
                Movement::Slice { dim, bounds, step }
            }
            _ => self.clone(),
        }
    }

    /// Checks the operands, whose sizes may be unknown.
    pub fn shapes(&self, operands: &[&Shape]) -> Result<Vec<Shape>> {
        let shape = operands[0];
        Ok(vec![match *self {
            Movement::Concat { axis } => {
                let dim = axis.known().map(|axis| resolve_axis(axis, shape.len())).transpose()?;
                let off_axis = |it: &Shape| match dim {
                    Some(dim) if dim < it.len() => it.replacing(dim, &[Shape::UNKNOWN]),
                    _ => it.iter().map(|_| Shape::UNKNOWN).collect(),
                };
                let mut joined = off_axis(shape);
                for other in operands {
                    let differ = || {
                        Error::invalid(format!(
                            "the shapes {shape} and {other} differ off dimension {}",
                            dim.map_or(axis, SymInt::size)
                        ))
                    };
                    joined = joined.agreed(&off_axis(other)).ok_or_else(differ)?;
                }
                match dim {
                    Some(dim) => joined.replacing(
                        dim,
                        &[operands.iter().fold(0, |total, it| grown(total, it[dim]))],
                    ),
                    None => joined,
                }
            }
            Movement::Split { dim, ref sizes } => {
                let total = sizes.iter().fold(0, |total, &size| grown(total, size.min(LARGEST)));
                let fits = agreed(total, shape[dim]).is_some() && !sizes.is_empty();
                ensure!(fits, "the sizes {sizes:?} do not add up to {}", shape[dim]);
                return Ok(sizes
                    .iter()
                    .map(|&size| shape.replacing(dim, &[size.min(LARGEST)]))
                    .collect());
            }
            Movement::Slice { dim, .. } if shape[dim] == Shape::UNKNOWN => shape.clone(),
            Movement::Slice { dim, bounds, step } => {
                Shape::from(&*slice_route(shape, dim, bounds, step).extents)
            }
            Movement::Pad { dim, before, after } => shape
                .replacing(dim, &[grown(shape[dim], before.saturating_add(after).min(LARGEST))]),
            Movement::Flip { .. } | Movement::Roll { .. } => shape.clone(),
        }])
    }

    /// The operands have passed [`shapes`](Movement::shapes), and all is known.
    pub fn routes(&self, operands: &[&Shape]) -> Result<Vec<Route>> {
        let (shape, mut whole) = (operands[0], Route::whole(operands[0]));
        match *self {
            Movement::Concat { axis } => {
                return Ok(end_to_end(
                    operands.iter().copied(),
                    resolve_axis(axis.get()?, shape.len())?,
                ));
            }
            Movement::Split { dim, ref sizes } => {
                let parts = Vec::from_iter(sizes.iter().map(|&size| shape.replacing(dim, &[size])));
                return Ok(end_to_end(&parts, dim).into_iter().map(Route::reversed).collect());
            }
            Movement::Slice { dim, bounds, step } => {
                return Ok(vec![slice_route(shape, dim, bounds, step)]);
            }
            Movement::Pad { dim, before, .. } => whole.to.lanes[dim].first = before,
            Movement::Flip { ref dims } => {
                for &dim in dims {
                    whole.from.lanes[dim] = Lane { first: shape[dim].saturating_sub(1), step: -1 };
                }
            }
            Movement::Roll { ref shifts, carries } => {
                let mut totals = vec![0; shape.len()];
                for &(dim, shift) in shifts {
                    totals[dim] += i128::from(shift.get()?);
                }
                return Ok(rolled(shape, &totals, carries));
            }
        }
        Ok(vec![whole])
    }
}

/// Too large for any tensor, and yet not taken for unknown.
const LARGEST: usize = Shape::UNKNOWN - 1;

/// The sum of two sizes, which may be unknown.
fn grown(size: usize, by: usize) -> usize {
    if size.max(by) == Shape::UNKNOWN {
        Shape::UNKNOWN
    } else {
        size.saturating_add(by).min(LARGEST)
    }
}

/// Routes that lay the parts one after another along `dim`.
fn end_to_end<'a>(parts: impl IntoIterator<Item = &'a Shape>, dim: usize) -> Vec<Route> {
    let (mut total, mut routes) = (0usize, Vec::new());
    for (index, part) in parts.into_iter().enumerate() {
        let mut route = Route::whole(part);
        (route.from.tensor, route.to.lanes[dim].first) = (index, total);
        routes.push(route);
        total += part[dim];
    }
    routes
}

/// The route from a tensor of this shape to a slice of it.
pub(super) fn slice_route(shape: &Shape, dim: usize, bounds: Bounds, step: usize) -> Route {
    let [first, end] = clamped(bounds, shape[dim]);
    let mut route =
        Route::whole(&shape.replacing(dim, &[end.saturating_sub(first).div_ceil(step)]));
    route.from.lanes[dim] = Lane { first, step: step.min(shape[dim].max(1)) as isize };
    route
}

/// The length of a slice of a dimension of this size.
pub(super) fn slice_length(mesh: &Mesh, size: SymInt, bounds: Bounds) -> Result<SymInt> {
    let [start, end] = bounds.map(|it| SymInt::Known(it as i64));
    SymInt::compute(mesh, "slice_length", &[start, end, size], |it| {
        let [first, end] = clamped([it[0] as isize, it[1] as isize], it[2] as usize);
        Ok(end.saturating_sub(first) as i64)
    })
}

pub(super) fn bounds_of(range: impl RangeBounds<isize>) -> Bounds {
    let after = |index: isize| if index == -1 { isize::MAX } else { index.saturating_add(1) };
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => after(index),
        Bound::Unbounded => isize::MIN,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => after(index),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => isize::MAX,
    };
    [start, end]
}

fn clamped(bounds: Bounds, size: usize) -> [usize; 2] {
    bounds.map(|it| if it < 0 { size.saturating_add_signed(it) } else { size.min(it as usize) })
}

/// Along each dimension, a box splits into the indices that wrap around and those that do not.
fn rolled(shape: &Shape, shifts: &[i128], carries: bool) -> Vec<Route> {
    if shape.contains(&0) {
        return Vec::new();
    }
    let mut boxes = vec![(Route::whole(shape), 0)];
    for (dim, &size) in shape.iter().enumerate().rev() {
        let halves = |(route, carry): (Route, i128)| {
            let total = shifts[dim] + if carries { carry } else { 0 };
            let (turns, shift) =
                (total.div_euclid(size as i128), total.rem_euclid(size as i128) as usize);
            let stay = size - shift;
            [(0, shift, stay, turns), (stay, 0, shift, turns + 1)].map(
                |(from, to, count, carry)| {
                    let mut half = route.clone();
                    (half.from.lanes[dim].first, half.to.lanes[dim].first) = (from, to);
                    half.extents[dim] = count;
                    (half, carry)
                },
            )
        };
        boxes =
            boxes.into_iter().flat_map(halves).filter(|(half, _)| half.extents[dim] > 0).collect();
    }
    boxes.into_iter().map(|(route, _)| route).collect()
}
