//! Cross-entropy. When the classes are sharded, ranks exchange only a summary of each row.

use std::ops::Range;
use std::sync::Arc;

use oarlock_kernels::{Array, Window};

use super::norm::whole_rows;
use super::normalizers::Normalizers;
use super::{Composition, Local, Op, exactly};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::spmd::faults::Hazard;
use crate::spmd::layout::Spec;
use crate::spmd::rule::{Rule, factors};
use crate::tensor::shape::Type;
use crate::{Result, Tensor};

/// The label of a row that does not count toward the loss.
pub const IGNORED_LABEL: i64 = -100;

impl Tensor {
    /// The mean of [`cross_entropies`](Tensor::cross_entropies) over the rows that count.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Tensor) -> Result<Tensor> {
        composite("cross_entropy", &[self, labels], || {
            let total = self.cross_entropies(labels)?.sum_all()?;
            let count = labels.as_indices()?.ne(IGNORED_LABEL)?.sum_all()?;
            let count = count.cast(total.dtype())?;
            total.per(count)
        })
    }

    /// For logits `[.., classes]` and integer labels `[..]`, each row's `-log(softmax[label])`,
    /// or 0 if its label is [`IGNORED_LABEL`]. The result is `f32` for 16-bit logits.
    ///
    /// Any other label outside `0..classes` is an error at the next read by the host.
    #[track_caller]
    pub fn cross_entropies(&self, labels: &Tensor) -> Result<Tensor> {
        composite("cross_entropy", &[self, labels], || {
            check_labels(&self.spec.ty, &labels.spec.ty)?;
            let logits = self.summed()?;
            let normalizers = apply(Normalizers, [logits.detach()])?;
            apply(CrossEntropy, [logits, labels.as_indices()?, normalizers])
        })
    }
}

fn check_labels(logits: &Type, labels: &Type) -> Result<()> {
    let fits =
        logits.shape.split_last().is_some_and(|(_, rows)| labels.shape.agreed(rows).is_some());
    ensure!(fits, "the labels must have the shape of the logits without the last axis");
    Ok(())
}

/// From logits, labels and each row's [`Normalizers`]. The last are a function of the first, and
/// the gradient accounts for that. Only the rank that holds a row's label gives its loss.
#[derive(Debug, PartialEq)]
struct CrossEntropy;

impl Op for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn may_fault(&self) -> bool {
        true
    }

    fn hazard(&self, operands: &[Arc<Spec>]) -> Option<Hazard> {
        operands[0].ty.shape.last().map(|&classes| Hazard::Label { classes })
    }

    fn reads_position(&self, operands: &[&Type], dim: usize, _: usize) -> bool {
        dim + 1 == operands[0].ndim()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        check_labels(operands[0], operands[1])?;
        Ok(vec![Type::new(operands[2].dtype, &operands[2].shape[..operands[1].ndim()])])
    }

    /// It also serves for more operands that have one number for each row.
    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        let all = |ty: &Type| factors(0..ty.ndim());
        let mut rule = Rule::new(operands.iter().copied().map(all), results.iter().map(all));
        rule.operands[2] = whole_rows(operands[2]);
        rule
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [logits, labels, normalizers] = exactly(operands)?;
        let (spec, last) = (&local.operands[0], labels.ndim());
        let (classes, held) = (spec.ty.shape[last], spec.region().remove(last));
        Ok(vec![own_losses(local, [&logits, &labels, &normalizers], classes, &held)?])
    }

    fn saves(&self) -> Saves {
        Saves::Operands
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let [logits, labels, normalizers] =
            [backward.operand(0)?, backward.operand(1)?, backward.operand(2)?];
        let scales = labels.ne(IGNORED_LABEL)?.select(backward.cotangent(0), 0)?;
        Ok(vec![Some(apply(CrossEntropyGrad, [logits, labels, normalizers, scales])?)])
    }
}

/// The losses of the rows whose labels are among the classes that this rank holds, and else zeros.
pub(super) fn own_losses(
    local: &Local,
    [logits, labels, normalizers]: [&Array; 3],
    classes: usize,
    held: &Range<usize>,
) -> Result<Array> {
    let tag = local.fault_tag(Hazard::Label { classes });
    let window = Window { start: held.start, total: classes, tag };
    Ok(logits.cross_entropies((window, IGNORED_LABEL), labels, normalizers)?)
}

/// `(softmax(logits) - one_hot(labels)) * scales`, given the normalizers as its third operand.
#[derive(Debug, PartialEq)]
struct CrossEntropyGrad;

impl Op for CrossEntropyGrad {
    fn name(&self) -> &'static str {
        "cross_entropy_grad"
    }

    fn reads_position(&self, operands: &[&Type], dim: usize, _: usize) -> bool {
        dim + 1 == operands[0].ndim()
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        CrossEntropy.rule(operands, results)
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [logits, labels, normalizers, scales] = exactly(operands)?;
        let first_class = local.operands[0].region()[labels.ndim()].start;
        Ok(vec![logits.cross_entropy_grad(first_class, &labels, &normalizers, &scales)?])
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }
}

impl Composition for CrossEntropyGrad {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let (logits, labels, scales) = (&operands[0], &operands[1], &operands[3]);
        let probabilities = logits.widened()?.softmax(-1)?;
        // Cut as the logits are, so that no rank compares its labels with every class.
        let classes = logits.positions(labels.ndim())?;
        let is_label = labels.unsqueeze(-1)?.eq(classes)?;
        let errors = is_label.select(&probabilities - 1, &probabilities)?;
        Ok(vec![(errors * scales.unsqueeze(-1))?.into_dtype(logits.dtype())?])
    }
}
