//! The one path that every op takes: check types, choose placements, reshard, and then run it
//! or add it to a graph.

use std::panic::Location;
use std::sync::Arc;

use oarlock_kernels::{Element, Scalar, with_element};
use smallvec::SmallVec;

use crate::autodiff::Recording;
use crate::error::{Site, ensure};
use crate::graph::Action;
use crate::ops::row_wise::{RowWise, mark_results};
use crate::ops::{Local, Op, symbolic_attributes};
use crate::progress::Working;
use crate::spmd::layout::{Layout, Placements, Spec};
use crate::spmd::overflow::Guard;
use crate::spmd::solver::{Given, solve};
use crate::spmd::watch::Policy;
use crate::spmd::world::Call;
use crate::tensor::Data;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::SymInt;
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
    let mesh = latest_mesh(&operands).expect("there is an operand").clone();
    apply_on(&mesh, Arc::new(op), operands)
}

/// The mesh on which an op runs.
pub(crate) fn latest_mesh(operands: &[Tensor]) -> Option<&Mesh> {
    operands.iter().rev().map(Tensor::mesh).max_by_key(|mesh| mesh.stage_index())
}

#[track_caller]
pub(crate) fn apply_on(mesh: &Mesh, op: Arc<dyn Op>, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let specs: SmallVec<[_; 4]> = operands.iter().map(|operand| operand.spec.clone()).collect();
    attribute(mesh.world(), op.name(), specs.iter().map(|spec| &**spec), || {
        match evident_result(mesh, &*op, &operands) {
            Some(result) => run_as_they_lie(mesh, op, operands, result),
            None => solve_and_run(mesh, op, operands),
        }
    })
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
    attribute_to(world, op, Location::caller(), operands, body)
}

/// [`attribute`], to a given line.
pub(crate) fn attribute_to<'a, T>(
    world: &World,
    op: &'static str,
    site: Site,
    operands: impl ExactSizeIterator<Item = &'a Spec>,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if world.current_call().is_some() {
        return body();
    }
    let allowed = world.policy() == Policy::Allowed;
    let source = world.source();
    let _call = world.enter(Call { op, site, source, allowed, gradient: false });
    body().map_err(|it: Error| it.locate_call((site, source), |it| describe(op, it, operands)))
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

/// The result of the commonest eager op, for which solving would take longer than a small kernel:
/// a pointwise one, whose operands lie alike or are replicated scalars.
fn evident_result(mesh: &Mesh, op: &dyn Op, operands: &[Tensor]) -> Option<Arc<Spec>> {
    let result = &operands.iter().max_by_key(|operand| operand.ndim())?.spec;
    let is_scalar = |it: &Tensor| {
        (it.ndim(), it.dtype(), it.mesh()) == (0, result.ty.dtype, mesh)
            && !it.placements().contains(&Placement::Partial)
    };
    let fits = |it: &Tensor| {
        let is_plain = it.compute.is_none() && it.value().is_none() && !it.spec.ty.is_array();
        is_plain && (Arc::ptr_eq(&it.spec, result) || is_scalar(it) || it.spec == *result)
    };
    let is_evident = op.is_pointwise_within(result.ty.dtype)
        && result.layout.mesh == *mesh
        && !result.layout.placements.contains(&Placement::Partial)
        && operands.iter().all(fits)
        && !mesh.world().is_capturing();
    is_evident.then(|| result.clone())
}

fn run_as_they_lie(
    mesh: &Mesh,
    op: Arc<dyn Op>,
    mut operands: Vec<Tensor>,
    result: Arc<Spec>,
) -> Result<Vec<Tensor>> {
    let results = std::slice::from_ref(&result);
    let Some(mut recording) = Recording::start(&op, &operands, [&result.ty]) else {
        return compute(mesh, &*op, operands, results);
    };
    operands = operands.into_iter().map(|it| recording.keep(it)).collect::<Result<_>>()?;
    let mut results = compute(mesh, &*op, operands, results)?;
    let divided = result.layout.placements.iter().map(|&it| it != Placement::Replicate);
    recording.finish(&divided.collect::<SmallVec<[_; 3]>>(), &mut results);
    Ok(results)
}

fn solve_and_run(mesh: &Mesh, op: Arc<dyn Op>, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
    ensure!(
        operands.iter().all(|it| it.mesh().is_kin(mesh)),
        "the operands are on different meshes"
    );
    let operands = operands.into_iter().map(|it| it.sent_to(mesh)).collect::<Result<Vec<_>>>()?;
    ensure!(!operands.iter().any(|it| it.spec.ty.is_array()), "it does not take tensor arrays");
    let (world, op) = (mesh.world(), mesh.world().resolve_op(op, mesh)?);
    if let Some(value) = operands.iter().find_map(Tensor::value)
        && !world.is_capturing()
    {
        return Err(world.unreadable(value));
    }
    let types: SmallVec<[&Type; 4]> = operands.iter().map(|operand| &operand.spec.ty).collect();
    let mut result_types = op.infer(&types)?;
    result_types.iter().try_for_each(|ty| mesh.replicated().check(ty))?;
    if let Some(plain) = op.composition().filter(|plain| !plain.kernel_takes(&operands)) {
        return plain.compose(&operands);
    }
    // Whether a trace is differentiated shows only when it runs.
    if let Some(op) = op.for_gradient(&operands).filter(|_| !world.is_tracing()) {
        drop(types);
        let results = solve_and_run(mesh, op, operands)?;
        return Ok(results.into_iter().take(result_types.len()).collect());
    }

    let rule = op.rule(&types, &result_types);
    if op.on_rows_of_experts().is_none() {
        mark_results(&*op, &rule, &types, &mut result_types);
    }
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
    if let Some(guide) = rule.guide {
        solution.operands[guide] = operands[guide].placements().into();
    }
    drop((given, types));
    let result_spec = |(ty, placements)| {
        let layout = Layout { mesh: mesh.clone(), placements };
        layout.check(&ty).map(|()| Spec { ty, layout })
    };
    let results = result_types.into_iter().zip(solution.results).map(result_spec);
    let results = results.collect::<Result<Vec<_>>>()?;

    let mut recording = Recording::start(&op, &operands, results.iter().map(|it| &it.ty));
    let place = |(operand, placements): (Tensor, Placements)| match &mut recording {
        Some(recording) => recording.place(operand, &placements),
        None => operand.moved(&placements),
    };
    let operands =
        operands.into_iter().zip(solution.operands).map(place).collect::<Result<Vec<_>>>()?;
    let mut results = match world.is_capturing() && folded(&*op, &operands, &results[0]).is_none() {
        true => capture(mesh, op, operands, results)?,
        false => compute(mesh, &*op, operands, &Vec::from_iter(results.into_iter().map(Arc::new)))?,
    };
    if let Some(recording) = recording {
        recording.finish(&solution.divided, &mut results);
    }
    Ok(results)
}

/// Runs the kernel of an op whose operands lie as it needs them.
pub(crate) fn compute(
    mesh: &Mesh,
    op: &dyn Op,
    operands: Vec<Tensor>,
    results: &[Arc<Spec>],
) -> Result<Vec<Tensor>> {
    if let Some(number) = folded(op, &operands, &results[0]) {
        return Ok(vec![Tensor::holding(results[0].clone(), Data::Number(number))]);
    }
    let specs: SmallVec<[_; 4]> = operands.iter().map(|operand| operand.spec.clone()).collect();
    if !mesh.has_this_rank() {
        // All ranks number the possible faults alike.
        op.hazard(&specs).into_iter().for_each(|hazard| _ = mesh.world().fault_tag(hazard));
        return Ok(results.iter().cloned().map(Tensor::absent).collect());
    }
    if let Some(row_wise) = RowWise::of(op, &operands, results) {
        return row_wise.run(op, operands, results, |rows, specs| compute(mesh, op, rows, specs));
    }
    let world = mesh.world();
    let _span = tracing::trace_span!("kernel", name = op.name(), line = %world.site()).entered();
    let may_communicate = world.size() > 1 && !op.is_pointwise_within(results[0].ty.dtype);
    let tensors = specs.iter().chain(results).map(|spec| &**spec);
    let _subject = may_communicate.then(|| world.concern(|it| it.and_tensors(tensors)));
    // A user's function may be stuck, so only the ops within it show progress.
    let _working = (!op.runs_user_code()).then(Working::start);
    let local = Local { mesh, operands: &specs, results };
    let made = match op.on_rows_of_experts() {
        Some(op) => op.run_routed(&local, operands)?,
        None => run_on_pieces(op, &local, operands)?,
    };
    if let Some(first) = specs.first().filter(|_| !mesh.is_alone()) {
        world.list_transfers(&first.ty, &first.layout.placements, &results[0].layout.placements);
    }
    Ok(made)
}

fn run_on_pieces(op: &dyn Op, local: &Local, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let guard = Guard::of(op, &operands, local.results);
    // `collect` would reuse the operands' memory, and take longer to shrink it.
    let mut pieces = Vec::with_capacity(operands.len());
    for operand in operands {
        pieces.push(operand.into_piece()?);
    }
    let pieces = match guard {
        Some(guard) => guard.run(op, local, pieces)?,
        None => op.run(local, pieces)?,
    };
    let results = local.results.iter().zip(pieces);
    Ok(results.map(|(spec, piece)| Tensor::new(spec.clone(), piece)).collect())
}

/// The result of an op on numbers that the host knows, if the host can compute it.
fn folded(op: &dyn Op, operands: &[Tensor], result: &Spec) -> Option<Scalar> {
    if result.ty.ndim() > 0 || result.layout.placements.contains(&Placement::Partial) {
        return None;
    }
    let numbers: SmallVec<[Scalar; 2]> =
        operands.iter().map(Tensor::number).collect::<Option<_>>()?;
    let number = op.fold(&numbers)?;
    let rounded = with_element!(result.ty.dtype, T => T::from_scalar(number).to_scalar());
    // An integer that overflows its dtype is left to the kernel, which wraps it.
    (operands.is_empty() || rounded == number).then_some(rounded)
}

fn capture(
    mesh: &Mesh,
    op: Arc<dyn Op>,
    mut operands: Vec<Tensor>,
    results: Vec<Spec>,
) -> Result<Vec<Tensor>> {
    let sized =
        operands.iter().map(|it| &*it.spec).chain(&results).all(|it| it.ty.shape.is_known());
    let symbols = symbolic_attributes(&*op);
    operands.extend(symbols.iter().map(|&value| SymInt::Captured(value).tensor(mesh)));
    mesh.world().record(Action::Kernel { op, symbols: symbols.len(), sized }, &operands, results)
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
