//! The one path that every op takes: check types, choose placements, reshard, record, run.

use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::autodiff::Recording;
use crate::error::ensure;
use crate::layout::{Layout, Placements, Spec};
use crate::ops::{Local, Op};
use crate::shape::Type;
use crate::spmd::solver::{Given, solve};
use crate::spmd::watch::Policy;
use crate::world::Call;
use crate::{Error, Mesh, Placement, Result, Tensor, World};

/// Applies an op with one result. An operand that nothing else shares may lend it its buffer.
#[track_caller]
pub(crate) fn apply(op: impl Op, operands: impl Into<Vec<Tensor>>) -> Result<Tensor> {
    Ok(apply_all(op, operands)?.swap_remove(0))
}

/// Applies an op to at least one operand, and returns all its results.
#[track_caller]
pub(crate) fn apply_all(op: impl Op, operands: impl Into<Vec<Tensor>>) -> Result<Vec<Tensor>> {
    let operands = operands.into();
    let mesh = operands[0].mesh().clone();
    apply_on(&mesh, Arc::new(op), operands)
}

#[track_caller]
pub(crate) fn apply_on(mesh: &Mesh, op: Arc<dyn Op>, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let specs: SmallVec<[_; 4]> = operands.iter().map(|operand| operand.spec.clone()).collect();
    attribute(mesh.world(), op.name(), specs.iter().map(|spec| &**spec), || run(mesh, op, operands))
}

/// Runs `body`, which is made of other ops, as one call by the user of the op `name`.
#[track_caller]
pub(crate) fn composite<T>(
    name: &'static str,
    operands: &[&Tensor],
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let specs = operands.iter().map(|operand| &*operand.spec);
    attribute(operands[0].mesh().world(), name, specs, body)
}

/// Attributes the errors and transfers of `body` to the caller's line, unless a call is under way.
#[track_caller]
pub(crate) fn attribute<'a, T>(
    world: &World,
    op: &'static str,
    operands: impl ExactSizeIterator<Item = &'a Spec>,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if world.current_call().is_some() {
        return body();
    }
    let site = Location::caller();
    let allowed = world.policy() == Policy::Allowed;
    let _call = world.enter(Call { op, site, allowed, gradient: false });
    body().map_err(|error: Error| error.locate(site, |message| describe(op, message, operands)))
}

fn describe<'a>(
    op: &str,
    message: &str,
    operands: impl ExactSizeIterator<Item = &'a Spec>,
) -> String {
    const SHOWN: usize = 6;
    let count = operands.len();
    let mut shown: Vec<String> = operands.take(SHOWN).map(Spec::to_string).collect();
    if count > SHOWN {
        shown.push(format!("{} more", count - SHOWN));
    }
    match count {
        0 => format!("{op}: {message}"),
        _ => format!("{op}: {message}; given {}", shown.join(" and ")),
    }
}

fn run(mesh: &Mesh, op: Arc<dyn Op>, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
    ensure!(operands.iter().all(|it| it.mesh() == mesh), "the operands are on different meshes");
    let types: SmallVec<[&Type; 4]> = operands.iter().map(|operand| &operand.spec.ty).collect();
    let result_types = op.infer(&types)?;
    result_types.iter().try_for_each(Type::check_size)?;
    if let Some(plain) = op.composition().filter(|plain| !plain.kernel_takes(&operands)) {
        return plain.compose(&operands);
    }

    let rule = op.rule(&types, &result_types);
    let given: Vec<Given> = operands.iter().map(Tensor::given).collect();
    let mut solution = solve(&rule, &given, &result_types, mesh.sizes());
    if rule.fetches {
        for (solved, given) in solution.operands.iter_mut().zip(&given) {
            settle(solved, given.placements.iter().copied().map(Some));
        }
        for (solved, destination) in solution.results.iter_mut().zip(&rule.destinations) {
            settle(solved, destination.iter().copied());
        }
    }
    drop((given, types));
    let result_spec = |(ty, placements)| {
        let layout = Layout { mesh: mesh.clone(), placements };
        layout.check(&ty).map(|()| Arc::new(Spec { ty, layout }))
    };
    let results = result_types.into_iter().zip(solution.results).map(result_spec);
    let results = results.collect::<Result<Vec<_>>>()?;

    let mut recording = Recording::start(&op, &operands, &results);
    let (mut specs, mut arrays) = (Vec::new(), Vec::new());
    for (index, (operand, placements)) in operands.into_iter().zip(solution.operands).enumerate() {
        let placed = match &mut recording {
            Some(recording) => recording.place(index, operand, &placements)?,
            None => operand.moved(&placements)?,
        };
        specs.push(placed.spec);
        arrays.push(placed.local);
    }

    let world = mesh.world();
    let _span = tracing::trace_span!("kernel", name = op.name(), line = %world.site()).entered();
    let arrays = op.run(&Local { mesh, operands: &specs, results: &results }, arrays)?;
    if let Some(first) = specs.first().filter(|_| !mesh.is_alone()) {
        world.list_transfers(&first.ty, &first.layout.placements, &results[0].layout.placements);
    }
    let mut results: Vec<_> =
        results.into_iter().zip(arrays).map(|(spec, local)| Tensor::new(spec, local)).collect();
    if let Some(recording) = recording {
        recording.finish(specs, &solution.divided, &mut results);
    }
    Ok(results)
}

/// An op that fetches reaches its operands and results wherever they lie. So the solver's choice
/// stands only where it or the preferred placement is `Partial`.
fn settle(solved: &mut Placements, preferred: impl Iterator<Item = Option<Placement>>) {
    for (solved, preferred) in solved.iter_mut().zip(preferred) {
        if let Some(preferred) = preferred
            && ![*solved, preferred].contains(&Placement::Partial)
        {
            *solved = preferred;
        }
    }
}
