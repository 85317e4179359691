//! What cross-entropy subtracts from a row of logits, to full precision at any offset.

use oarlock_kernels::{Array, Binary, Reduction};

use super::norm::whole_rows;
use super::{Local, Op, same_float_dtype};
use crate::Result;
use crate::spmd::overflow::{is_within, on_any_rank};
use crate::spmd::rule::{Rule, factors};
use crate::tensor::shape::Type;

/// Up to this size, rounding a log-sum-exp to one `f32` errs by at most 2e-5.
const LARGEST_IN_ONE_NUMBER: f64 = 512.0;

/// Gives each row's log-sum-exp as two terms, along a last dimension of 2: an offset near the
/// largest logit, and the rest. In their sum, a large offset would round the rest away.
#[derive(Debug, PartialEq)]
pub(super) struct Normalizers;

impl Op for Normalizers {
    fn name(&self) -> &'static str {
        "logsumexp"
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (dtype, shape) = (same_float_dtype(operands)?, &operands[0].shape);
        Ok(vec![Type::new(dtype.widened(), shape.replacing(shape.len() - 1, &[2]))])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let rule = Rule::new([factors(0..operands[0].ndim())], [whole_rows(&results[0])]);
        Rule { combines: true, ..rule }
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        local.collectives("all_gather", &[local.operands[0].ty.ndim() - 1])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let (own, last) = (operands[0].normalizers()?, operands[0].ndim() - 1);
        let axes = Vec::from_iter(local.operands[0].layout.axes_sharding(last));
        if axes.iter().all(|&axis| local.mesh.sizes()[axis] == 1) {
            return Ok(vec![own]);
        }
        Ok(vec![match merged_as_sums(local, &axes, &own)? {
            Some(terms) => overwritten(own, terms)?,
            None => of_whole_rows(local, &axes, own)?,
        }])
    }
}

/// The normalizers of whole rows, from those of the pieces that the ranks along these axes have.
pub(super) fn of_whole_rows(local: &Local, axes: &[usize], own: Array) -> Result<Array> {
    let terms = merged(&local.mesh.stack_summaries(axes, &own)?)?;
    overwritten(own, terms)
}

fn overwritten(normalizers: Array, [offset, rest]: [Array; 2]) -> Result<Array> {
    let rows = &normalizers.shape()[..normalizers.ndim() - 1];
    let column = |at| Vec::from_iter(rows.iter().map(|&size| 0..size).chain([at]));
    let (first, second) = (column(0..1), column(1..2));
    Ok(normalizers.write(&first, &offset)?.write(&second, &rest)?)
}

/// The two terms of normalizers, each with a last dimension of 1.
fn terms_of(normalizers: &Array) -> Result<[Array; 2]> {
    let last = normalizers.ndim() - 1;
    Ok([normalizers.narrow(last, 0..1)?, normalizers.narrow(last, 1..2)?])
}

/// The terms for whole rows, from the stacked normalizers of their pieces.
fn merged(pieces: &Array) -> Result<[Array; 2]> {
    let [offsets, rests] = terms_of(pieces)?;
    let (offset, shape) = (offsets.reduce(Reduction::Max, &[0])?, rests.shape().to_vec());
    let below = offsets.binary(Binary::Sub, offset.clone(), &shape, 0)?;
    let rests = below.binary(Binary::Add, rests, &shape, 0)?;
    Ok([offset, rests.reduce(Reduction::LogSumExp, &[0])?])
}

/// The same from half the bytes, unless some row turns out to have a large offset. For a GPU,
/// waiting to learn that would cost more than the bytes.
fn merged_as_sums(local: &Local, axes: &[usize], own: &Array) -> Result<Option<[Array; 2]>> {
    if !local.device().is_host() && !local.device().is_meta() {
        return Ok(None);
    }
    let [offset, rest] = terms_of(own)?;
    let sum = offset.binary(Binary::Add, rest.clone(), rest.shape(), 0)?;
    let whole = local.mesh.stack_summaries(axes, &sum)?.reduce(Reduction::LogSumExp, &[0])?;
    if on_any_rank(local.mesh, !is_within(&whole, LARGEST_IN_ONE_NUMBER)?)? {
        return Ok(None);
    }
    Ok(Some([whole, Array::zeros(local.device(), own.dtype(), &[])?]))
}
