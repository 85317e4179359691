//! Loops and branches. Run eagerly, they are Rust's own; captured, each is one node of the graph.

mod branch;
pub(crate) mod micro_batches;
mod repeat;
mod settle;

use std::panic::Location;

use crate::error::ensure;
use crate::ops::apply::{attribute_to, composite};
use crate::spmd::layout::Spec;
use crate::tensor::array;
use crate::tensor::symbolic::SymInt;
use crate::tree::{Skeleton, describe_path, into_leaves};
use crate::{DType, Error, Int, Result, Tensor, Tree, compile};
use branch::choose;
pub(crate) use branch::wrapped;
use settle::Loop;

/// Replaces `variables` with `body(variables)` for as long as `test` gives true.
///
/// The body keeps the structure, the host values and the dtypes of the variables, and may change
/// their sizes. The test gives one boolean, however it lies, and all ranks take the same path.
/// Random ops in the body give fresh values in each iteration. Gradients of any order flow to the
/// variables and to whatever the closures use.
///
/// In a compiled function, the closures are called a few times to capture them, whatever the number
/// of iterations. There a variable may change its number of dimensions only in the first few
/// iterations, and it is an error if the loop ends before that.
#[track_caller]
pub fn while_loop<T: Tree>(
    variables: T,
    mut test: impl FnMut(&T) -> Result<Tensor>,
    mut body: impl FnMut(T) -> Result<T>,
) -> Result<T> {
    let site = Site::here("while_loop");
    let (skeleton, paths) = (Skeleton::of(&variables), paths(&variables));
    if paths.is_empty() {
        return Err(site.error("there must be at least one variable"));
    }
    let mut test = |leaves: &[Tensor]| test(&skeleton.filled(leaves.to_vec()));
    let mut body = |leaves| {
        let next = body(skeleton.filled(leaves))?;
        site.check(&skeleton, &next, "the body changes")?;
        Ok(into_leaves(next))
    };
    let mut repeated = Loop { site, paths: &paths, test: &mut test, body: &mut body };
    Ok(skeleton.filled(repeated.run(into_leaves(variables))?))
}

/// Calls `step` on each row of `rows` in turn, passing `carry` from one call to the next. Returns
/// the last carry, and the second results of all calls, stacked.
///
/// The leaves of `rows` have one size along their first dimension. It is a [`while_loop`], and the
/// same rules hold.
#[track_caller]
pub fn scan<C: Tree, X: Tree, Y: Tree>(
    carry: C,
    rows: &X,
    step: impl Fn(C, X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let site = Site::here("scan");
    let leaves = into_leaves(rows.clone());
    let first =
        leaves.first().ok_or_else(|| site.error("there must be at least one tensor of rows"))?;
    let mesh = first.mesh();
    let length = composite("scan", &Vec::from_iter(&leaves), || {
        let lengths = leaves.iter().map(|it| it.dim(0)?.sym_int()).collect::<Result<Vec<_>>>()?;
        SymInt::compute(mesh, "same", &lengths, |it| {
            ensure!(it.iter().all(|&length| length == it[0]), "the numbers of rows {it:?} differ");
            Ok(it[0])
        })
    })?;
    if length == SymInt::Known(0) && !mesh.world().is_capturing() {
        // Only capturing the step tells what it would have given.
        let scan = |(carry, rows): (C, X)| scan_rows(site, carry, &rows, length, &step);
        return compile(scan).call((carry, rows.clone()));
    }
    scan_rows(site, carry, rows, length, &step)
}

#[track_caller]
fn scan_rows<C: Tree, X: Tree, Y: Tree>(
    site: Site,
    carry: C,
    rows: &X,
    length: SymInt,
    step: &dyn Fn(C, X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let mesh = rows.leaves()[0].1.mesh().clone();
    let (carried, mut stacked) = (Skeleton::of(&carry), None);
    let paths = [paths(&carry), vec!["the row".to_owned()]].concat();
    let variables = [into_leaves(carry), vec![SymInt::Known(0).tensor(&mesh)]].concat();
    let mut test = |leaves: &[Tensor]| leaves[leaves.len() - 1].lt(Int::of(length, &mesh));
    let mut body = |mut leaves: Vec<Tensor>| {
        let index = leaves.swap_remove(paths.len() - 1);
        let row =
            rows.map_leaves(|_, leaf| site.attribute(leaf, || leaf.index_select(&index, 0)))?;
        let (carry, outputs) = step(carried.filled(leaves), row)?;
        site.check(&carried, &carry, "the step changes")?;
        let first = stacked.get_or_insert_with(|| Skeleton::of(&outputs));
        site.check(first, &outputs, "the step changes the result")?;
        Ok([into_leaves(carry), vec![(index + 1)?], into_leaves(outputs)].concat())
    };
    let mut variables =
        Loop { site, paths: &paths, test: &mut test, body: &mut body }.collect(variables)?;
    let stack = |array: Tensor| {
        composite("scan", &[&array], || {
            let all = array::stacked(array.clone())?;
            all.clone().into_shape(all.extents().replacing(0, &[length]))
        })
    };
    let collected = variables.drain(paths.len()..).map(stack).collect::<Result<_>>()?;
    Ok((carried.filled(variables), stacked.expect("the step has been called").filled(collected)))
}

/// `then()` if the one boolean in `predicate` is true, or else `otherwise()`.
///
/// Only the chosen closure runs, and it is the same on all ranks. In a compiled function both are
/// captured, and must give the same structure, host values, dtypes and numbers of dimensions. An
/// op that cannot take its operands is an error only if its branch is taken, as in eager mode.
#[track_caller]
pub fn cond<T: Tree>(
    predicate: &Tensor,
    then: impl FnOnce() -> Result<T>,
    otherwise: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let site = Site::here("cond");
    let taken = site.attribute(predicate, || decide(predicate))?;
    let (mut then, mut otherwise) = (Some(then), Some(otherwise));
    let mut arm = |arm| {
        let run =
            if arm == 0 { otherwise.take().map(|it| it()) } else { then.take().map(|it| it()) };
        run.expect("each arm is asked for once")
    };
    branch(site, &taken.tensor(predicate.mesh()), 2, &mut arm)
}

/// `arm(Some(case))` if the one integer in `index` is among `cases`, or else `arm(None)`.
///
/// The rules are those of [`cond`].
#[track_caller]
pub fn switch<T: Tree>(
    index: &Tensor,
    cases: &[i64],
    mut arm: impl FnMut(Option<i64>) -> Result<T>,
) -> Result<T> {
    let site = Site::here("switch");
    let position = site.attribute(index, || {
        let repeated = (1..cases.len()).find(|&it| cases[..it].contains(&cases[it]));
        ensure!(repeated.is_none(), "the cases {cases:?} have a number twice");
        let arguments = [Int::from(index).sym_int()?]
            .into_iter()
            .chain(cases.iter().map(|&it| SymInt::Known(it)));
        SymInt::compute(index.mesh(), "position", &Vec::from_iter(arguments), |it| {
            Ok(it[1..].iter().take_while(|&&case| case != it[0]).count() as i64)
        })
    })?;
    branch(site, &position.tensor(index.mesh()), cases.len() + 1, &mut |it| {
        arm(cases.get(it).copied())
    })
}

fn branch<T: Tree>(
    site: Site,
    taken: &Tensor,
    arms: usize,
    arm: &mut dyn FnMut(usize) -> Result<T>,
) -> Result<T> {
    let mut first = None;
    let mut flat = |index| {
        let tree = arm(index)?;
        site.check(
            first.get_or_insert_with(|| Skeleton::of(&tree)),
            &tree,
            "the branches differ in",
        )?;
        Ok((paths(&tree), into_leaves(tree)))
    };
    let leaves = choose(site, taken, arms, &mut flat)?;
    Ok(first.expect("an arm has been called").filled(leaves))
}

/// The value of a predicate, as 0 or 1.
fn decide(predicate: &Tensor) -> Result<SymInt> {
    let fits = predicate.dtype() == DType::Bool && predicate.spec.ty.may_be_one_element();
    ensure!(fits, "the predicate must be one boolean, not {}", predicate.spec.ty);
    SymInt::read(predicate)
}

fn paths(tree: &impl Tree) -> Vec<String> {
    tree.leaves().into_iter().map(|(path, _)| describe_path(&path)).collect()
}

/// The user's call of a loop or a branch. The ops in its closures keep their own lines.
#[derive(Clone, Copy)]
struct Site {
    op: &'static str,
    location: crate::error::Site,
}

impl Site {
    #[track_caller]
    fn here(op: &'static str) -> Site {
        Site { op, location: Location::caller() }
    }

    fn error(self, message: impl std::fmt::Display) -> Error {
        Error::invalid(message).locate(self.location, |message| format!("{}: {message}", self.op))
    }

    /// Attributes the errors and transfers of `body`, which works on `subject`.
    fn attribute<T>(self, subject: &Tensor, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let no_operands = std::iter::empty::<&Spec>();
        attribute_to(subject.mesh().world(), self.op, self.location, no_operands, body)
    }

    fn check<T: Tree>(self, expected: &Skeleton<T>, given: &T, complaint: &str) -> Result<()> {
        let error = |difference| self.error(format!("{complaint} {difference}")).of_capture();
        expected.difference(given).map(error).map_or(Ok(()), Err)
    }
}

impl Spec {
    /// That of a value that may be either, if there is one. It lies as `later` does.
    fn widened(&self, later: &Spec) -> Option<Spec> {
        if self.ty.is_array() {
            return Some(self.merged(later));
        }
        let ty =
            crate::tensor::shape::Type::new(self.ty.dtype, self.ty.shape.joined(&later.ty.shape)?);
        Some(Spec { ty, layout: later.layout.clone() })
    }
}
