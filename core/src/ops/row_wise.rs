//! Runs any op that treats the rows of a routed tensor one by one, such as an activation, on the
//! rows where they lie. The op's own rule tells whether it does.

use std::sync::Arc;

use super::Op;
use crate::Placement::Shard;
use crate::spmd::layout::Spec;
use crate::spmd::rule::{Factors, Rule};
use crate::spmd::slots::Slots;
use crate::tensor::shape::Type;
use crate::{Result, Tensor};

/// Says of an ordinary op's results whether they will be routed.
pub(super) fn mark_results(op: &dyn Op, rule: &Rule, operands: &[&Type], results: &mut [Type]) {
    let Some(first) = operands.iter().position(|ty| ty.routed.is_some()) else { return };
    let routed = (operands[first].routed)
        .filter(|it| operands_with_rows(op, rule, operands, results, (first, it.dim)).is_some());
    results.iter_mut().for_each(|ty| ty.routed = routed);
}

/// One call of such an op.
pub(super) struct RowWise {
    slots: Arc<Slots>,
    /// Whether each operand has the rows. All rows share the others.
    has_rows: Vec<bool>,
}

impl RowWise {
    /// `None` if no operand is routed, or if the op needs ordinary pieces. All ranks decide alike.
    pub fn of(op: &dyn Op, operands: &[Tensor], results: &[Arc<Spec>]) -> Option<RowWise> {
        let first = operands.iter().position(|it| it.slots().is_some())?;
        let slots = operands[first].slots().filter(|_| op.on_rows_of_experts().is_none())?.clone();
        let (routed, like) = (slots.routed, &operands[first].spec);
        let types = Vec::from_iter(operands.iter().map(|it| &it.spec.ty));
        let result_types = Vec::from_iter(results.iter().map(|it| it.ty.clone()));
        let rule = op.rule(&types, &result_types);
        let has_rows = operands_with_rows(op, &rule, &types, &result_types, (first, routed.dim))?;

        // An op that fetches takes and gives its tensors wherever they lie.
        let taken = operands.iter().zip(&has_rows).filter(|it| *it.1).map(|it| &it.0.spec);
        let lie_alike = taken.chain(results).all(|spec| routed.lie_alike(like, spec));
        let cuts_features = |spec: &Arc<Spec>| {
            spec.layout.placements.iter().any(|it| matches!(*it, Shard(dim) if dim > routed.dim))
        };
        let regroups = op.is_reshape() && [like, &results[0]].into_iter().any(cuts_features);
        (lie_alike && !regroups).then_some(RowWise { slots, has_rows })
    }

    /// Has `compute` run the op on ordinary tensors that stand for this rank's rows.
    pub fn run(
        self,
        op: &dyn Op,
        operands: Vec<Tensor>,
        results: &[Arc<Spec>],
        compute: impl FnOnce(Vec<Tensor>, &[Arc<Spec>]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let slots = &self.slots;
        let flat = |(operand, has_rows): (Tensor, bool)| {
            if !has_rows {
                return Ok(operand);
            }
            let spec = operand.spec.of_rows(slots);
            let piece = operand.into_rows(slots)?.reshape(&spec.local_shape())?;
            Ok(Tensor::new(Arc::new(spec), piece))
        };
        let operands =
            operands.into_iter().zip(self.has_rows).map(flat).collect::<Result<Vec<_>>>()?;
        // The attributes of a reshape have the global sizes, and the last step does its work.
        let made = match op.is_reshape() {
            true => operands,
            false => {
                let specs = results.iter().map(|spec| Arc::new(spec.of_rows(slots)));
                compute(operands, &Vec::from_iter(specs))?
            }
        };
        let routed = |(flat, spec): (Tensor, &Arc<Spec>)| {
            let rows = flat.into_piece()?.reshape(&slots.shape_of_rows(spec))?;
            Ok(Tensor::routed(spec.clone(), rows, slots))
        };
        made.into_iter().zip(results).map(routed).collect()
    }
}

/// Which operands have the rows of operand `first`, whose choices lie along `dim`. It is `None`
/// unless every result has them too, and the op does not care which row is which.
fn operands_with_rows(
    op: &dyn Op,
    rule: &Rule,
    operands: &[&Type],
    results: &[Type],
    (first, dim): (usize, usize),
) -> Option<Vec<bool>> {
    if op.key().is_some() || op.runs_user_code() || rule.fixed.is_some() {
        return None;
    }
    let (leading, sizes) = (rule.operands[first].get(..=dim)?, &operands[first].shape[..=dim]);
    let has_rows = |(factors, ty): (&Factors, &Type)| {
        factors.starts_with(leading) && ty.shape.starts_with(sizes)
    };
    let is_shared = |factors: &Factors| !factors.iter().any(|it| leading.contains(it));
    let with_rows =
        Vec::from_iter(rule.operands.iter().zip(operands.iter().copied()).map(has_rows));
    let reads_position = || (0..=dim).any(|dim| op.reads_position(operands, dim, usize::MAX));
    let is_row_wise = !leading.contains(&None)
        && rule.results.iter().zip(results).all(has_rows)
        && rule.operands.iter().zip(&with_rows).all(|(factors, &has)| has || is_shared(factors))
        && !(with_rows[0] && reads_position());
    is_row_wise.then_some(with_rows)
}
