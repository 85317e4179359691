//! The ways in which an op's own rule lets one mesh axis share its work, and what each costs.
//! Costs come from running the op and its gradient on a meta device, so no op states its own.

use std::collections::HashMap;
use std::sync::Arc;

use oarlock_kernels::{Array, Event};

use super::{Flow, Operation};
use crate::Placement::{self, Partial, Replicate, Shard};
use crate::autodiff::unplaced_gradients;
use crate::ops::Op;
use crate::ops::apply::apply_on;
use crate::spmd::layout::Spec;
use crate::spmd::solver::{Solution, strategies};
use crate::tensor::shape::Type;
use crate::tensor::symbolic::SymInt;
use crate::{DType, Mesh, Result, Tensor, World};

/// One way for the ranks of an axis to carry out an op.
pub struct Strategy {
    /// Where each operand lies.
    pub operands: Vec<Placement>,
    /// Where each result lies.
    pub results: Vec<Placement>,
    /// Whether the ranks divide the work, rather than repeat it.
    pub divides: bool,
    /// What the first rank does for the op, and for its gradient.
    pub events: [Vec<Event>; 2],
}

/// Remembers each op's strategies, so that repeated layers are probed once.
#[derive(Default)]
pub struct Probes(HashMap<(String, usize), Arc<[Strategy]>>);

impl Probes {
    /// The strategies on axis number `axis`, which has so many ranks. Unless the program has pinned
    /// the op, the first repeats it on every rank.
    pub fn strategies(
        &mut self,
        flow: &Flow,
        operation: &Operation,
        axis: usize,
        ranks: usize,
    ) -> Arc<[Strategy]> {
        let Some((op, operands, results)) = &operation.kernel else { return Arc::new([]) };
        let key = (operation.signature.clone(), ranks);
        if let Some(known) = self.0.get(&key) {
            return known.clone();
        }
        let rule = op.rule(&Vec::from_iter(operands), results);
        if let Some(fixed) = &rule.fixed {
            let all =
                |types: &[Type]| vec![fixed.get(axis).copied().unwrap_or(Replicate); types.len()];
            return Arc::new([Strategy {
                operands: all(operands),
                results: all(results),
                divides: false,
                events: Default::default(),
            }]);
        }
        let is_sensible = |solution: &Solution| {
            let placements = solution.operands.iter().chain(&solution.results);
            operands.iter().chain(results).zip(placements).all(|(ty, placements)| match placements
                [0]
            {
                Shard(dim) => ranks > 1 && ty.shape[dim] > 1,
                Partial => ranks > 1 && ty.dtype != DType::Bool,
                Replicate => true,
            })
        };
        let tracked = Vec::from_iter(operation.operands.iter().map(|&it| flow.data[it].is_tracked));
        let probed = |solution: Solution| Strategy {
            // An op that refuses the guesses for unknown sizes counts as free.
            events: events(op, operands, &tracked, &solution, ranks).unwrap_or_default(),
            operands: solution.operands.iter().map(|it| it[0]).collect(),
            results: solution.results.iter().map(|it| it[0]).collect(),
            divides: solution.divided[0],
        };
        let all: Arc<[Strategy]> =
            strategies(&rule).into_iter().filter(is_sensible).map(probed).collect();
        self.0.insert(key, all.clone());
        all
    }
}

fn events(
    op: &Arc<dyn Op>,
    types: &[Type],
    tracked: &[bool],
    solution: &Solution,
    ranks: usize,
) -> Result<[Vec<Event>; 2]> {
    let mesh = World::meta(0, ranks).mesh([("axis", ranks)])?;
    let op = op.bound(&mut |_| Ok(SymInt::ONE))?.unwrap_or_else(|| op.clone());
    let operands =
        types.iter().zip(&solution.operands).map(|(ty, placements)| blank(&mesh, ty, placements));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let spent = || {
        let all = mesh.world().device().take_events().into_iter();
        Vec::from_iter(all.filter(|it| matches!(it, Event::Kernel { .. } | Event::Transfer { .. })))
    };
    let watch =
        |(operand, &tracked): (Tensor, &bool)| if tracked { operand.watched() } else { operand };
    let operands = Vec::from_iter(operands.into_iter().zip(tracked).map(watch));
    let results = apply_on(&mesh, op, operands.clone())?;
    let forward = spent();
    let cotangents =
        results.iter().map(|it| blank(&mesh, &it.spec.ty, &it.layout().summed().placements));
    let cotangents = cotangents.collect::<Result<Vec<_>>>()?;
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
            let placements = vec![dim.map_or(Replicate, Shard); axes];
            blank(&mesh, &Type::new(ty.dtype, ty.shape.typical()), &placements)
        };
        apply_on(&mesh, op.clone(), operands.iter().zip(dims).map(operand).collect::<Result<_>>()?)
    };
    // It may fail on values that are not there, but only what it has sent by then matters.
    let _ = run();
    world.device().take_events().iter().any(|event| matches!(event, Event::Transfer { .. }))
}

fn blank(mesh: &Mesh, ty: &Type, placements: &[Placement]) -> Result<Tensor> {
    let spec = Spec { ty: ty.clone(), layout: mesh.place(placements) };
    let piece = Array::scratch(mesh.world().device(), ty.dtype, &spec.local_shape())?;
    Ok(Tensor::new(Arc::new(spec), piece))
}
