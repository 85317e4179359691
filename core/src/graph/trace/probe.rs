//! The ways in which an op's own rule lets one mesh axis share its work, and what each costs.
//! Costs come from running the op and its gradient on the meta device, so no op states its own.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use oarlock_kernels::{Array, Event};

use crate::Placement::{self, Partial, Replicate, Shard};
use crate::autodiff::unplaced_gradients;
use crate::ops::apply::apply_on;
use crate::ops::{Op, custom};
use crate::spmd::layout::Spec;
use crate::spmd::meta::meta_world;
use crate::spmd::rule::Rule;
use crate::spmd::slots::Slots;
use crate::spmd::solver::{Solution, strategies};
use crate::spmd::world::Call;
use crate::tensor::shape::{Routed, Type};
use crate::{DType, Error, Mesh, Result, Tensor, World};

/// One way for the ranks of an axis to carry out an op.
pub struct Strategy {
    /// Where each operand lies.
    pub operands: Vec<Placement>,
    /// Where each result lies.
    pub results: Vec<Placement>,
    /// Whether the ranks divide the work, rather than repeat it.
    pub divides: bool,
}

/// Equal for ops that cost the same, such as those of repeated layers.
#[derive(Clone)]
pub struct OpKey {
    pub(super) op: Arc<dyn Op>,
    pub(super) operands: Vec<Type>,
    pub(super) results: Vec<Type>,
    /// Which operands get a gradient.
    pub(super) tracked: Vec<bool>,
    /// Whether some size or attribute stands for one that only a call can tell.
    pub(super) is_guessed: bool,
    /// For errors.
    pub(super) call: Option<Call>,
}

impl PartialEq for OpKey {
    fn eq(&self, other: &OpKey) -> bool {
        let [own, others] = [self, other].map(|it| (&it.operands, &it.results, &it.tracked));
        self.op.dyn_eq(&*other.op) && own == others
    }
}

impl Eq for OpKey {}

impl Hash for OpKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.operands.iter().chain(&self.results).for_each(|it| it.shape.hash(state));
    }
}

impl OpKey {
    /// The strategies on axis number `axis`, if that has several ranks. Unless the program has
    /// pinned the op, they are the same on every axis, and the first repeats the op on every rank.
    pub fn strategies(&self, axis: usize) -> Vec<Strategy> {
        let (OpKey { operands, results, .. }, rule) = (self, self.rule());
        if let Some(fixed) = &rule.fixed {
            let all =
                |types: &[Type]| vec![fixed.get(axis).copied().unwrap_or(Replicate); types.len()];
            return vec![Strategy {
                operands: all(operands),
                results: all(results),
                divides: false,
            }];
        }
        let suits = |(ty, placement): (&Type, &Placement)| match *placement {
            Shard(dim) => Routed::divisible(ty.routed, &ty.shape, dim) > 1,
            Partial => ty.dtype != DType::Bool,
            Replicate => true,
        };
        let strategy = |solution: Solution| Strategy {
            operands: solution.operands.iter().map(|it| it[0]).collect(),
            results: solution.results.iter().map(|it| it[0]).collect(),
            divides: solution.divided[0],
        };
        let is_sensible = |it: &Strategy| {
            operands.iter().zip(&it.operands).chain(results.iter().zip(&it.results)).all(suits)
        };
        strategies(&rule).into_iter().map(strategy).filter(is_sensible).collect()
    }

    /// The kernels and transfers of the op, and those of its gradient, on the first rank of a mesh
    /// whose axes have these strategies and sizes. The other arguments are those of [`meta_world`].
    pub fn events(
        &self,
        axes: &[(&Strategy, usize)],
        is_host: bool,
        imbalance: f64,
    ) -> Result<[Vec<Event>; 2]> {
        if self.rule().fixed.is_some() {
            return Ok(Default::default());
        }
        // A mesh has at least one axis.
        let idle = axes.is_empty();
        let sizes = Vec::from_iter(axes.iter().map(|it| it.1).chain(idle.then_some(1)));
        let world = meta_world(0, sizes.iter().product(), is_host, false, imbalance);
        let mesh =
            world.mesh(sizes.iter().enumerate().map(|(axis, &it)| (axis.to_string(), it)))?;
        let placed = |(index, ty): (usize, &Type)| {
            let of = |it: &Strategy| it.operands.iter().chain(&it.results).nth(index).copied();
            let placements = axes.iter().filter_map(|it| of(it.0)).chain(idle.then_some(Replicate));
            Spec { ty: ty.clone(), layout: mesh.place(Vec::from_iter(placements)) }
        };
        let specs =
            Vec::from_iter(self.operands.iter().chain(&self.results).enumerate().map(placed));
        match events(&mesh, self, &specs[..self.operands.len()]) {
            Ok(events) => Ok(events),
            // An op may refuse guessed sizes, and a user's op may need values, or the axes of its own
            // mesh. Each of its passes is then taken to read or write its pieces once.
            Err(_) if self.is_guessed || custom(&self.op).is_some() => {
                let bytes =
                    |it: &Spec| it.local_shape().iter().product::<usize>() * it.ty.dtype.size();
                let pass = Event::pass(specs.iter().map(|it| bytes(it) as f64).sum());
                Ok([vec![pass], Vec::from_iter(self.tracked.contains(&true).then_some(pass))])
            }
            Err(cause) => {
                let message = format!("the planner cannot price it: {}", cause.message());
                Err(self.call.into_iter().fold(Error::invalid(message), |it, call| call.blame(it)))
            }
        }
    }

    fn rule(&self) -> Rule {
        self.op.rule(&Vec::from_iter(&self.operands), &self.results)
    }
}

fn events(mesh: &Mesh, key: &OpKey, specs: &[Spec]) -> Result<[Vec<Event>; 2]> {
    let (OpKey { op, tracked, .. }, slots) = (key, assumed_slots(specs)?);
    let operand = |it: &Spec| blank(it.clone(), slots.as_ref().filter(|_| it.ty.routed.is_some()));
    let operands = specs.iter().map(operand).collect::<Result<Vec<_>>>()?;
    mesh.world().device().take_events();
    let spent = || {
        let all = mesh.world().device().take_events().into_iter();
        Vec::from_iter(all.filter(|it| matches!(it, Event::Kernel { .. } | Event::Transfer { .. })))
    };
    let watch =
        |(operand, &tracked): (Tensor, &bool)| if tracked { operand.watched() } else { operand };
    let operands = Vec::from_iter(operands.into_iter().zip(tracked).map(watch));
    let results = apply_on(mesh, op.clone(), operands.clone())?;
    let forward = spent();
    let cotangent = |it: &Tensor| {
        blank(Spec { ty: it.spec.ty.clone(), layout: it.layout().summed() }, it.slots())
    };
    let cotangents = results.iter().map(cotangent).collect::<Result<Vec<_>>>()?;
    unplaced_gradients(results.into_iter().zip(cotangents), &operands)?;
    Ok([forward, spent()])
}

/// Whether an op makes a transfer of its own when its operands are sharded on these dimensions,
/// along every axis of a mesh like this one.
pub(super) fn communicates(
    op: &Arc<dyn Op>,
    operands: &[&Type],
    dims: &[Option<usize>],
    like: &Mesh,
) -> bool {
    let axes = like.names().len();
    let world = World::meta(0, 1 << axes);
    let run = || {
        let mesh = world.mesh(like.names().iter().map(|name| (name, 2)))?;
        let operand = |(ty, dim): (&&Type, &Option<usize>)| {
            let layout = mesh.place(vec![dim.map_or(Replicate, Shard); axes]);
            blank(Spec { ty: Type::new(ty.dtype, ty.shape.typical()), layout }, None)
        };
        apply_on(&mesh, op.clone(), operands.iter().zip(dims).map(operand).collect::<Result<_>>()?)
    };
    // It may fail on values that are not there, but only what it has sent by then matters.
    let _ = run();
    world.device().take_events().iter().any(|event| matches!(event, Event::Transfer { .. }))
}

/// The routing of those operands that are routed. Its tokens lie as the other operands have them.
fn assumed_slots(operands: &[Spec]) -> Result<Option<Arc<Slots>>> {
    let first = operands.iter().find_map(|it| Some((it, it.ty.routed?)));
    let Some((spec, routed)) = first else { return Ok(None) };
    let home = |(axis, &placement): (usize, &Placement)| match placement {
        Shard(dim) if dim == routed.dim => {
            let mut all = operands.iter().map(|it| it.layout.placements[axis]);
            all.find(|it| matches!(*it, Shard(dim) if dim < routed.dim)).unwrap_or(Shard(0))
        }
        _ if routed.cuts_rows(placement) => placement,
        _ => Replicate,
    };
    let home = spec.layout.placements.iter().enumerate().map(home).collect();
    Ok(Some(Arc::new(Slots::assumed(spec, routed, home)?)))
}

/// A tensor with no values. With `slots`, its rows lie by that routing.
fn blank(spec: Spec, slots: Option<&Arc<Slots>>) -> Result<Tensor> {
    let shape = slots.map_or_else(|| spec.local_shape(), |it| it.shape_of_rows(&spec));
    let piece = Array::scratch(spec.layout.mesh.world().device(), spec.ty.dtype, &shape)?;
    Ok(match slots {
        Some(slots) => Tensor::routed(Arc::new(spec), piece, slots),
        None => Tensor::new(Arc::new(spec), piece),
    })
}
