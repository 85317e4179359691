//! Ops that only move elements. Each is a list of routes, so each stays sharded along the axis
//! that it moves, passes `Partial` on, and has its routes reversed as its gradient.

use std::ops::RangeBounds;
use std::panic::Location;
use std::sync::Arc;

use oarlock_kernels::{Array, Scalar};

use super::movement::{Movement, bounds_of};
use super::{Local, Op, same_dtype};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::{apply, apply_all, composite};
use crate::spmd::layout::Spec;
use crate::spmd::route::{Route, Tiling, deliver};
use crate::spmd::rule::{Destination, Rule, factors};
use crate::tensor::int::{known_ints, sym_ints};
use crate::tensor::shape::{Type, agreed, resolve_axis};
use crate::tensor::symbolic::{Binder, SymInt, SymShape};
use crate::{Element, Error, Int, Ints, Placement, Result, Shape, Tensor};

/// Joins tensors along an existing axis. They have one dtype, and the same sizes off the axis.
#[doc(alias("cat", "concatenate"))]
#[track_caller]
pub fn concat(tensors: &[&Tensor], axis: isize) -> Result<Tensor> {
    not_empty("concat", tensors)?;
    composite("concat", tensors, || joined(tensors, SymInt::Known(axis as i64)))
}

/// [`concat()`] along the axis that an integer tensor of one element holds.
#[track_caller]
pub fn concat_by(tensors: &[&Tensor], axis: &Tensor) -> Result<Tensor> {
    not_empty("concat_by", tensors)?;
    composite("concat_by", &[tensors, &[axis]].concat(), || {
        let fits = axis.dtype().is_integer() && axis.spec.ty.may_be_one_element();
        ensure!(fits, "the axis must be one integer");
        joined(tensors, SymInt::read(axis)?)
    })
}

fn joined(tensors: &[&Tensor], axis: SymInt) -> Result<Tensor> {
    ensure!(axis.known().is_some() || tensors[0].ndim() > 0, "scalars have no axis");
    apply(
        Rearrange::new(Movement::Concat { axis }),
        Vec::from_iter(tensors.iter().copied().cloned()),
    )
}

/// Joins tensors of one type along a new dimension, which is `axis` of the result.
#[track_caller]
pub fn stack(tensors: &[&Tensor], axis: isize) -> Result<Tensor> {
    not_empty("stack", tensors)?;
    composite("stack", tensors, || {
        ensure!(
            tensors.iter().all(|it| it.shape().agreed(tensors[0].shape()).is_some()),
            "the shapes differ"
        );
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
            let (dim, bounds) = (self.shape().dim_of(axis)?, bounds_of(range));
            self.rearranged(Movement::Slice { dim, bounds, step })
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
            self.rearranged(Movement::Flip { dims: self.shape().dims_of(&known_ints(&axes)?)? })
        })
    }

    /// Shifts elements toward higher indices along each axis, wrapping around, as in NumPy.
    /// The shifts of a repeated axis add up.
    #[track_caller]
    pub fn roll(&self, shifts: impl Ints, axes: impl Ints) -> Result<Tensor> {
        composite("roll", &[self], || {
            let (shifts, axes) = (sym_ints(&shifts)?, known_ints(&axes)?);
            let shown = SymShape::from_iter(shifts.clone());
            ensure!(
                shifts.len() == axes.len(),
                "the shifts {shown} do not pair with the axes {axes:?}"
            );
            let paired = |(axis, shift)| Ok((resolve_axis(axis, self.ndim())?, shift));
            let shifts = axes.into_iter().zip(shifts).map(paired).collect::<Result<_>>()?;
            self.rearranged(Movement::Roll { shifts, carries: false })
        })
    }

    /// [`roll`](Tensor::roll) by the shifts that an integer tensor holds.
    #[track_caller]
    pub fn roll_by(&self, shifts: &Tensor, axes: impl Ints) -> Result<Tensor> {
        composite("roll_by", &[self, shifts], || {
            let fits = shifts.dtype().is_integer() && shifts.ndim() <= 1;
            ensure!(fits, "the shifts must be an integer or a vector of them");
            if !self.mesh().world().is_capturing() {
                return self.roll(shifts.to_vec::<i64>()?, axes);
            }
            let axes = known_ints(&axes)?;
            let pairs = agreed(shifts.shape().numel(), axes.len()).is_some();
            ensure!(pairs, "the shifts do not pair with the axes {axes:?}");
            let all =
                shifts.reshard(self.mesh().replicated().placements())?.reshape([axes.len()])?;
            let shift = |index| all.slice(0, index..=index).map(Int::from);
            self.roll((0..axes.len() as isize).map(shift).collect::<Result<Vec<_>>>()?, axes)
        })
    }

    /// Rolls the elements in row-major order, as if the tensor were flat, and keeps its shape.
    #[track_caller]
    pub fn roll_flat(&self, shift: impl Into<Int>) -> Result<Tensor> {
        composite("roll", &[self], || {
            let shifts =
                Vec::from_iter(self.ndim().checked_sub(1).zip(Some(shift.into().sym_int()?)));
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

#[derive(Debug, PartialEq)]
pub(crate) struct Rearrange {
    movement: Movement,
    /// For the elements that no route reaches.
    fill: Scalar,
    /// If set, the movement runs backward, to operands of these sizes.
    back_to: Option<Vec<SymShape>>,
    destinations: Vec<Destination>,
}

impl Rearrange {
    fn new(movement: Movement) -> Rearrange {
        Rearrange { movement, fill: Scalar::Int(0), back_to: None, destinations: Vec::new() }
    }

    /// Whether all that it does is to swap the halves of each rank's last dimension.
    pub fn swaps_halves(&self, operand: &Spec, result: &Spec) -> bool {
        let Movement::Roll { shifts, carries: false } = &self.movement else { return false };
        let (&[(dim, SymInt::Known(shift))], shape) = (&shifts[..], &operand.ty.shape) else {
            return false;
        };
        dim + 1 == shape.len()
            && shift != 0
            && shift.unsigned_abs().checked_mul(2) == Some(shape[dim] as u64)
            && operand == result
            && operand.ty.routed.is_none()
            && operand.layout.axes_sharding(dim).all(|axis| operand.layout.mesh.sizes()[axis] == 1)
    }

    /// The shapes from which the movement starts when it runs forward.
    fn forward_operands(&self, operands: &[&Type]) -> Vec<Shape> {
        match &self.back_to {
            Some(sizes) => sizes.iter().map(SymShape::outline).collect(),
            None => operands.iter().map(|it| it.shape.clone()).collect(),
        }
    }

    fn routes(&self, local: &Local) -> Result<Vec<Route>> {
        let sources = if self.back_to.is_some() { local.results } else { local.operands };
        let routes =
            self.movement.routes(&Vec::from_iter(sources.iter().map(|it| &it.ty.shape)))?;
        Ok(if self.back_to.is_some() {
            routes.into_iter().map(Route::reversed).collect()
        } else {
            routes
        })
    }
}

impl Op for Rearrange {
    fn name(&self) -> &'static str {
        self.movement.name()
    }

    fn attributes(&self) -> String {
        self.movement.attributes() + if self.back_to.is_some() { ", reversed" } else { "" }
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        let movement = self.movement.bound(bind)?;
        let back_to =
            self.back_to.as_ref().map(|all| all.iter().map(|it| it.bound(bind)).collect());
        let (back_to, destinations) = (back_to.transpose()?, self.destinations.clone());
        Ok(Some(Arc::new(Rearrange { movement, back_to, destinations, ..*self })))
    }

    fn reads_position(&self, operands: &[&Type], dim: usize, period: usize) -> bool {
        let shapes = self.forward_operands(operands);
        self.movement.reads_position(&shapes, dim, period)
    }

    fn on_rows(&self, operands: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        let movement = self.movement.on_rows(&self.forward_operands(operands)[0], rows);
        let back_to =
            self.back_to.as_ref().map(|all| all.iter().map(|it| it.on_rows(rows)).collect());
        Some(Arc::new(Rearrange { movement, back_to, destinations: Vec::new(), ..*self }))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let dtype = same_dtype(operands)?;
        if let Some(sizes) = &self.back_to {
            return Ok(sizes.iter().map(|sizes| sizes.typed(dtype)).collect());
        }
        let shapes = self.movement.shapes(&Vec::from_iter(operands.iter().map(|ty| &ty.shape)))?;
        Ok(shapes.into_iter().map(|shape| Type::new(dtype, shape)).collect())
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let each = |count| std::iter::repeat_n(factors(0..operands[0].ndim()), count);
        let rule = Rule::new(each(operands.len()), each(results.len()));
        let (fills, destinations) = (self.fill.to_f64() != 0.0, self.destinations.clone());
        Rule { fetches: true, fills, destinations, ..rule }.linear_in(0..operands.len())
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        let crosses = |route: &Route| {
            let (from, to) = (&local.operands[route.from.tensor], &local.results[route.to.tensor]);
            route.crosses(local.mesh, &Tiling::of(from), &Tiling::of(to))
        };
        local.exchange(|| Ok(self.routes(local)?.iter().any(crosses)))
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let routes = self.routes(local)?;
        let sources: Vec<_> =
            local.operands.iter().map(|spec| Tiling::of(spec)).zip(operands).collect();
        let targets: Vec<_> = local.results.iter().map(|spec| Tiling::of(spec)).collect();
        // Of a partial result, only one term has the fill. The others have the zero of its sign.
        let mut axes = local.results[0].layout.placements.iter().zip(local.mesh.coordinates());
        let silent = axes.any(|(&placement, &index)| placement == Placement::Partial && index > 0);
        let fill =
            if silent { Scalar::Float(0f64.copysign(self.fill.to_f64())) } else { self.fill };
        deliver(local.mesh, &sources, &targets, &routes, fill)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let shapes = backward.operands.iter().map(|spec| spec.ty.extents());
        let back_to = self.back_to.is_none().then(|| shapes.collect());
        let destinations = backward.destinations();
        let reversed = Rearrange { back_to, destinations, ..Rearrange::new(self.movement.clone()) };
        Ok(apply_all(reversed, backward.cotangents()?)?.into_iter().map(Some).collect())
    }
}
