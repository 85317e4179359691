//! Ops that work on whole values, with no sharding rule or kernel of their own: those of tensor
//! arrays, of numbers on the host, and a few that are made of other ops once sizes are known.

use std::sync::Arc;

use super::DynEq;
use crate::autodiff::{Derivative, Recording};
use crate::graph::Action;
use crate::spmd::layout::Spec;
use crate::tensor::symbolic::integer;
use crate::{Error, Result, Tensor};

pub(crate) trait Intrinsic: Derivative + DynEq {
    fn name(&self) -> &'static str;

    /// What a printed graph shows after the name.
    fn attributes(&self) -> String {
        String::new()
    }

    /// The results, as far as a graph can know them. When it runs, it moves each result to the
    /// placements that are promised here. By default, there is one: a number on the host.
    fn infer(&self, operands: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(vec![integer(&operands[0].layout.mesh)])
    }

    /// Computes the results from operands that have values, and no origins.
    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>>;

    /// Whether it must run even if nothing uses its results.
    fn has_effect(&self) -> bool {
        false
    }

    /// What its results have of its operands, which tells whether it can run on a micro-batch.
    fn passes(&self) -> Passes {
        Passes::Nothing
    }

    /// The error that it always ends with, if it does.
    fn failure(&self) -> Option<&Error> {
        None
    }
}

/// What an intrinsic does with the elements of its operands.
#[derive(Clone, Copy)]
pub(crate) enum Passes {
    /// Nothing that it could do to a part of them alone.
    Nothing,
    /// Its results do not depend on them.
    NoElements,
    /// It hands on the elements or items of these operands, or their sums, where they lie.
    Operands(&'static [usize]),
    /// It hands on the items of an array along a new dimension.
    Stacked { axis: isize },
}

/// Runs or records an intrinsic with one result.
pub(crate) fn perform(intrinsic: impl Intrinsic, operands: Vec<Tensor>) -> Result<Tensor> {
    Ok(perform_all(Arc::new(intrinsic), operands)?.swap_remove(0))
}

/// Runs or records an intrinsic of at least one operand.
pub(crate) fn perform_all(
    intrinsic: Arc<dyn Intrinsic>,
    operands: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    let world = operands[0].mesh().world().clone();
    Recording::around(intrinsic.clone(), operands, |operands| {
        if !world.is_capturing() {
            return intrinsic.evaluate(operands);
        }
        let results = intrinsic.infer(&Vec::from_iter(operands.iter().map(|it| &*it.spec)))?;
        world.record(Action::Intrinsic(intrinsic), &operands, results)
    })
}
