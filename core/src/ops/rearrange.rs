//! Ops that only move elements. Each is a list of routes, so each stays sharded along the axis
//! that it moves, passes `Partial` on, and has its routes reversed as its gradient.

use std::ops::{Bound, RangeBounds};
use std::panic::Location;

use oarlock_kernels::{Array, Dims, Scalar};

use super::{Local, Op, same_dtype};
use crate::apply::{apply, apply_all, composite};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::shape::{Type, resolve_axis};
use crate::spmd::route::{Lane, Route, Tiling, deliver};
use crate::spmd::rule::{Destination, Rule, factors};
use crate::{Element, Error, Ints, Placement, Result, Shape, Tensor};

/// Joins tensors along an existing axis. They have one dtype, and the same sizes off the axis.
#[doc(alias("cat", "concatenate"))]
#[track_caller]
pub fn concat(tensors: &[&Tensor], axis: isize) -> Result<Tensor> {
    not_empty("concat", tensors)?;
    composite("concat", tensors, || {
        let movement = Movement::Concat { dim: tensors[0].shape().dim_of(axis)? };
        apply(Rearrange::new(movement), Vec::from_iter(tensors.iter().copied().cloned()))
    })
}

/// [`concat()`] along the axis that an integer tensor of one element holds. It reads that tensor.
#[track_caller]
pub fn concat_by(tensors: &[&Tensor], axis: &Tensor) -> Result<Tensor> {
    composite("concat_by", &[tensors, &[axis]].concat(), || {
        let fits = axis.dtype().is_integer() && axis.shape().numel() == 1;
        ensure!(fits, "the axis must be one integer");
        concat(tensors, axis.item::<i64>()? as isize)
    })
}

/// Joins tensors of one type along a new dimension, which is `axis` of the result.
#[track_caller]
pub fn stack(tensors: &[&Tensor], axis: isize) -> Result<Tensor> {
    not_empty("stack", tensors)?;
    composite("stack", tensors, || {
        ensure!(tensors.iter().all(|it| it.shape() == tensors[0].shape()), "the shapes differ");
        let layers = tensors.iter().map(|it| it.unsqueeze(axis)).collect::<Result<Vec<_>>>()?;
        concat(&Vec::from_iter(&layers), axis)
    })
}

impl Tensor {
    /// Cuts an axis into consecutive parts of these sizes, which add up to its own.
    #[track_caller]
    pub fn split(&self, sizes: &[usize], axis: isize) -> Result<Vec<Tensor>> {
        composite("split", &[self], || {
            let movement = Movement::Split { dim: self.shape().dim_of(axis)?, sizes: sizes.into() };
            apply_all(Rearrange::new(movement), [self.clone()])
        })
    }

    /// The reverse of [`stack`], for an axis of size `N`.
    #[track_caller]
    pub fn unstack<const N: usize>(&self, axis: isize) -> Result<[Tensor; N]> {
        composite("unstack", &[self], || {
            let layers = self.split(&[1; N], axis)?;
            super::exactly(layers.iter().map(|layer| layer.squeeze(axis)).collect::<Result<_>>()?)
        })
    }

    /// A range of an axis, by Python's rules: negative bounds count from the end, and bounds past
    /// either end are clamped. Clippy takes `1..-1` for a mistake, so allow
    /// `reversed_empty_ranges` there.
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl RangeBounds<isize>) -> Result<Tensor> {
        self.slice_step(axis, range, 1)
    }

    /// Every `step`-th index of a [`slice`](Tensor::slice).
    #[track_caller]
    pub fn slice_step(
        &self,
        axis: isize,
        range: impl RangeBounds<isize>,
        step: usize,
    ) -> Result<Tensor> {
        composite("slice", &[self], || {
            ensure!(step > 0, "the step must be positive");
            let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
            self.rearranged(Movement::Slice { dim: self.shape().dim_of(axis)?, bounds, step })
        })
    }

    /// Adds `before` and `after` copies of `value` at the ends of an axis.
    #[track_caller]
    pub fn pad(
        &self,
        axis: isize,
        before: usize,
        after: usize,
        value: impl Element,
    ) -> Result<Tensor> {
        composite("pad", &[self], || {
            let movement = Movement::Pad { dim: self.shape().dim_of(axis)?, before, after };
            let fill = self.representable(value.into())?;
            apply(Rearrange { fill, ..Rearrange::new(movement) }, [self.clone()])
        })
    }

    /// Reverses the order along one axis or several.
    #[track_caller]
    pub fn flip(&self, axes: impl Ints) -> Result<Tensor> {
        composite("flip", &[self], || {
            self.rearranged(Movement::Flip { dims: self.shape().dims_of(&axes.to_ints())? })
        })
    }

    /// Shifts elements toward higher indices along each axis, wrapping around, as in NumPy.
    /// The shifts of a repeated axis add up.
    #[track_caller]
    pub fn roll(&self, shifts: impl Ints, axes: impl Ints) -> Result<Tensor> {
        composite("roll", &[self], || {
            let (shifts, axes) = (shifts.to_ints(), axes.to_ints());
            ensure!(
                shifts.len() == axes.len(),
                "the shifts {shifts:?} do not pair with the axes {axes:?}"
            );
            let mut totals = vec![0; self.ndim()];
            for (shift, axis) in shifts.into_iter().zip(axes) {
                totals[resolve_axis(axis, self.ndim())?] += i128::from(shift);
            }
            self.rearranged(Movement::Roll { shifts: totals, carries: false })
        })
    }

    /// [`roll`](Tensor::roll) by the shifts that an integer tensor holds. It reads that tensor.
    #[track_caller]
    pub fn roll_by(&self, shifts: &Tensor, axes: impl Ints) -> Result<Tensor> {
        composite("roll_by", &[self, shifts], || {
            let fits = shifts.dtype().is_integer() && shifts.ndim() <= 1;
            ensure!(fits, "the shifts must be an integer or a vector of them");
            self.roll(shifts.to_vec::<i64>()?, axes)
        })
    }

    /// Rolls the elements in row-major order, as if the tensor were flat, and keeps its shape.
    #[track_caller]
    pub fn roll_flat(&self, shift: i64) -> Result<Tensor> {
        composite("roll", &[self], || {
            let mut shifts = vec![0; self.ndim()];
            shifts.last_mut().into_iter().for_each(|last| *last = shift.into());
            self.rearranged(Movement::Roll { shifts, carries: true })
        })
    }

    fn rearranged(&self, movement: Movement) -> Result<Tensor> {
        apply(Rearrange::new(movement), [self.clone()])
    }
}

#[track_caller]
fn not_empty(op: &str, tensors: &[&Tensor]) -> Result<()> {
    if tensors.is_empty() {
        let error = Error::invalid("there are no tensors to join");
        return Err(error.locate(Location::caller(), |message| format!("{op}: {message}")));
    }
    Ok(())
}

#[derive(Clone)]
enum Movement {
    Concat {
        dim: usize,
    },
    Split {
        dim: usize,
        sizes: Vec<usize>,
    },
    Slice {
        dim: usize,
        bounds: (Bound<isize>, Bound<isize>),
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
    /// With `carries`, an index that wraps adds to that of the dimension before, like a digit.
    Roll {
        shifts: Vec<i128>,
        carries: bool,
    },
}

impl Movement {
    /// The shapes of the results, and the routes to them.
    fn plan(&self, operands: &[&Shape]) -> Result<(Vec<Shape>, Vec<Route>)> {
        let shape = operands[0];
        match *self {
            Movement::Concat { dim } => {
                for other in operands {
                    let fits = other.len() == shape.len()
                        && other.replacing(dim, &[]) == shape.replacing(dim, &[]);
                    ensure!(fits, "the shapes {shape} and {other} differ off dimension {dim}");
                }
                let (total, routes) = end_to_end(operands.iter().copied(), dim);
                Ok((vec![shape.replacing(dim, &[total])], routes))
            }
            Movement::Split { dim, ref sizes } => {
                let parts: Vec<Shape> =
                    sizes.iter().map(|&size| shape.replacing(dim, &[size])).collect();
                let (total, routes) = end_to_end(&parts, dim);
                let fits = total == shape[dim] && !sizes.is_empty();
                ensure!(fits, "the sizes {sizes:?} do not add up to {}", shape[dim]);
                Ok((parts, routes.into_iter().map(Route::reversed).collect()))
            }
            Movement::Slice { dim, bounds, step } => {
                let route = slice_route(shape, dim, bounds, step);
                Ok((vec![Shape::from(&*route.extents)], vec![route]))
            }
            Movement::Pad { dim, before, after } => {
                let mut route = Route::whole(shape);
                route.to.lanes[dim].first = before;
                let padded = shape[dim].saturating_add(before).saturating_add(after);
                Ok((vec![shape.replacing(dim, &[padded])], vec![route]))
            }
            Movement::Flip { ref dims } => {
                let mut route = Route::whole(shape);
                for &dim in dims {
                    route.from.lanes[dim] = Lane { first: shape[dim].saturating_sub(1), step: -1 };
                }
                Ok((vec![shape.clone()], vec![route]))
            }
            Movement::Roll { ref shifts, carries } => {
                Ok((vec![shape.clone()], rolled(shape, shifts, carries)))
            }
        }
    }
}

/// Routes that lay the parts one after another along `dim`, and their total size.
fn end_to_end<'a>(parts: impl IntoIterator<Item = &'a Shape>, dim: usize) -> (usize, Vec<Route>) {
    let (mut total, mut routes) = (0usize, Vec::new());
    for (index, part) in parts.into_iter().enumerate() {
        let mut route = Route::whole(part);
        (route.from.tensor, route.to.lanes[dim].first) = (index, total);
        routes.push(route);
        total = total.saturating_add(part[dim]);
    }
    (total, routes)
}

/// The route from a tensor of this shape to a slice of it.
pub(super) fn slice_route(
    shape: &Shape,
    dim: usize,
    bounds: (Bound<isize>, Bound<isize>),
    step: usize,
) -> Route {
    let (first, end) = clamped(bounds, shape[dim]);
    let mut route =
        Route::whole(&shape.replacing(dim, &[end.saturating_sub(first).div_ceil(step)]));
    route.from.lanes[dim] = Lane { first, step: step.min(shape[dim].max(1)) as isize };
    route
}

fn clamped((start, end): (Bound<isize>, Bound<isize>), size: usize) -> (usize, usize) {
    let position = |index: isize, past: isize| {
        let from_start = if index < 0 { index + size as isize } else { index };
        from_start.saturating_add(past).clamp(0, size as isize) as usize
    };
    let first = match start {
        Bound::Included(index) => position(index, 0),
        Bound::Excluded(index) => position(index, 1),
        Bound::Unbounded => 0,
    };
    let end = match end {
        Bound::Included(index) => position(index, 1),
        Bound::Excluded(index) => position(index, 0),
        Bound::Unbounded => size,
    };
    (first, end)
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

struct Rearrange {
    movement: Movement,
    /// For the elements that no route reaches.
    fill: Scalar,
    /// If set, the movement runs backward, to operands of these shapes.
    back_to: Option<Vec<Shape>>,
    destinations: Vec<Destination>,
}

impl Rearrange {
    fn new(movement: Movement) -> Rearrange {
        Rearrange { movement, fill: Scalar::Int(0), back_to: None, destinations: Vec::new() }
    }

    fn plan<'a>(
        &self,
        operands: impl Iterator<Item = &'a Type>,
    ) -> Result<(Vec<Shape>, Vec<Route>)> {
        let Some(shapes) = &self.back_to else {
            return self.movement.plan(&Vec::from_iter(operands.map(|ty| &ty.shape)));
        };
        let (_, routes) = self.movement.plan(&Vec::from_iter(shapes))?;
        Ok((shapes.clone(), routes.into_iter().map(Route::reversed).collect()))
    }
}

impl Op for Rearrange {
    fn name(&self) -> &'static str {
        "rearrange"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let dtype = same_dtype(operands)?;
        let (shapes, _) = self.plan(operands.iter().copied())?;
        Ok(shapes.into_iter().map(|shape| Type::new(dtype, shape)).collect())
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let each = |count| std::iter::repeat_n(factors(0..operands[0].ndim()), count);
        let rule = Rule::new(each(operands.len()), each(results.len()));
        Rule { fetches: true, destinations: self.destinations.clone(), ..rule }
            .linear_in(0..operands.len())
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (_, routes) = self.plan(local.operands.iter().map(|spec| &spec.ty))?;
        let sources: Vec<_> =
            local.operands.iter().map(|spec| Tiling::of(spec)).zip(operands).collect();
        let targets: Vec<_> = local.results.iter().map(|spec| Tiling::of(spec)).collect();
        // Of a partial result, only one term has the fill.
        let mut axes = local.results[0].layout.placements.iter().zip(local.mesh.coordinates());
        let silent = axes.any(|(&placement, &index)| placement == Placement::Partial && index > 0);
        let fill = if silent { Scalar::Int(0) } else { self.fill };
        deliver(local.mesh, &sources, &targets, &routes, fill)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let shapes = backward.operands.iter().map(|spec| spec.ty.shape.clone());
        let back_to = self.back_to.is_none().then(|| shapes.collect());
        let destinations = backward.destinations();
        let reversed = Rearrange { back_to, destinations, ..Rearrange::new(self.movement.clone()) };
        Ok(apply_all(reversed, backward.cotangents()?)?.into_iter().map(Some).collect())
    }
}
