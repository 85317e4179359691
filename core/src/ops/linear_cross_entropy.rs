//! The product with a vocabulary and the cross-entropy of its scores, a chunk of rows at a time.
//!
//! The result is one sum, so its gradients are known up to a factor while a chunk's scores are
//! there. The forward pass takes them then, and the scores are neither kept nor computed twice.

use std::ops::Range;
use std::sync::Arc;

use oarlock_kernels::{Array, Binary, Device, Reduction, Scalar, Window};

use super::cross_entropy::{IGNORED_LABEL, own_losses};
use super::normalizers::of_whole_rows;
use super::{Composition, Local, Op, exactly, same_float_dtype};
use crate::autodiff::{Backward, Gradients, Saves, pullback};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::spmd::faults::Hazard;
use crate::spmd::layout::Spec;
use crate::spmd::rule::{Factors, Rule, factors};
use crate::tensor::shape::{Type, agreed};
use crate::{DType, Result, Tensor};

impl Tensor {
    /// For states `[.., width]`, a weight `[classes, width]` and integer labels `[..]`, the sum of the
    /// [`cross_entropies`](Tensor::cross_entropies) of `states · weightᵀ`, and the number of labels
    /// that count. The sum is `f32` for 16-bit states.
    ///
    /// It never holds all the scores, and computes none for a row whose label is [`IGNORED_LABEL`].
    /// That is so for `f32` and `bf16`, and up to the first gradient.
    #[track_caller]
    pub fn linear_cross_entropy(
        &self,
        weight: &Tensor,
        labels: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        self.affine_cross_entropy(weight, None, labels)
    }

    /// [`linear_cross_entropy`](Tensor::linear_cross_entropy), with a bias for each class.
    #[doc(hidden)]
    #[track_caller]
    pub fn affine_cross_entropy(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        labels: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        composite("linear_cross_entropy", &[self, weight, labels], || {
            let labels = labels.as_indices()?;
            let operands = [self, weight].into_iter().chain(bias).chain([&labels]).cloned();
            let sum = apply(LinearCrossEntropy::default(), Vec::from_iter(operands))?;
            Ok((sum, labels.ne(IGNORED_LABEL)?.sum_all()?))
        })
    }
}

/// From states, a weight, any bias and labels. After the sum, it gives some of the sum's gradients.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct LinearCrossEntropy {
    /// Whether it gives that of the states, of the weight, and of the bias.
    gives: [bool; 3],
}

impl LinearCrossEntropy {
    /// The operands whose gradients it gives.
    fn differentiated(&self) -> impl Iterator<Item = usize> {
        (0..3).filter(|&operand| self.gives[operand])
    }
}

impl Op for LinearCrossEntropy {
    fn name(&self) -> &'static str {
        "linear_cross_entropy"
    }

    fn replaces(&self) -> &'static [&'static str] {
        &["contract", "logsumexp", "cross_entropy", "sum"]
    }

    fn may_fault(&self) -> bool {
        true
    }

    fn hazard(&self, operands: &[Arc<Spec>]) -> Option<Hazard> {
        Some(Hazard::Label { classes: operands[1].ty.shape[0] })
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (labels, floats) = operands.split_last().expect("there are labels");
        let dtype = same_float_dtype(floats)?.widened();
        let (Some((&width, rows)), &[classes, of_weight]) =
            (operands[0].shape.split_last(), &*operands[1].shape)
        else {
            return Err(crate::Error::invalid(
                "the states must be [.., width], and the weight [classes, width]",
            ));
        };
        ensure!(agreed(width, of_weight).is_some(), "the widths {width} and {of_weight} differ");
        ensure!(
            floats.get(2).is_none_or(|bias| bias.shape.agreed(&[classes]).is_some()),
            "the bias must have one number for each class"
        );
        ensure!(
            labels.shape.agreed(rows).is_some(),
            "the labels must have the shape of the states without the last axis"
        );
        let gradients = self.differentiated().map(|it| Type { dtype, ..operands[it].clone() });
        Ok([Type::new(dtype, [0usize; 0])].into_iter().chain(gradients).collect())
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let class = operands[0].ndim() - 1;
        let with_width = |ids: Range<usize>| ids.map(Some).chain([None]).collect::<Factors>();
        let mut all = vec![with_width(0..class), with_width(class..class + 1)];
        all.extend((operands.len() > 3).then(|| factors([class])));
        all.push(factors(0..class));
        let gradients = self.differentiated().map(|operand| all[operand].clone());
        Rule::new(all.clone(), [Factors::new()].into_iter().chain(gradients))
    }

    fn for_gradient(&self, operands: &[Tensor]) -> Option<Arc<dyn Op>> {
        let gives = [0, 1, 2].map(|it| it + 1 < operands.len() && operands[it].origin.is_some());
        let is_bare = *self == LinearCrossEntropy::default();
        (is_bare && gives != self.gives).then(|| Arc::new(LinearCrossEntropy { gives }) as _)
    }

    fn transfers(&self, local: &Local) -> Vec<String> {
        let axes = class_axes(local).into_iter();
        axes.map(|axis| format!("all_gather<{}>", local.mesh.names()[axis])).collect()
    }

    fn run(&self, local: &Local, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let bias = (operands.len() > 3).then(|| operands.remove(2));
        let [states, weight, labels] = exactly(operands)?;
        let (device, axes) = (local.device(), class_axes(local));
        let (classes, held) = (local.operands[1].ty.shape[0], local.operands[1].region().remove(0));
        let counted = Counted::among(&labels)?;
        let (rows, width) = (counted.labels.len(), weight.shape()[1]);
        let x = counted.picked(&states.reshape(&[labels.len(), width])?)?;
        let (x, weight) = (one_matrix(&x)?, one_matrix(&weight)?);
        let bias = bias.map(|it| it.reshape(&[1, 1, held.len()])).transpose()?;
        let zeros = |shape: &[usize]| Array::zeros(device, DType::F32, shape);

        let shards = axes.iter().map(|&axis| local.mesh.sizes()[axis]).product();
        let chunks = Chunks::new(device, labels.len(), classes, shards);
        let ones = Array::full(device, DType::F32, &[chunks.rows], Scalar::Int(1))?;
        let (mut losses, mut d_states, mut d_weight) = (Vec::new(), Vec::new(), None);
        let mut d_bias = self.gives[2].then(|| zeros(&[held.len()])).transpose()?;
        for chunk in chunks.of(rows) {
            let (x, labels) =
                (x.narrow(1, chunk.clone())?, counted.labels.narrow(0, chunk.clone())?);
            // Their gradient overwrites them, so no second handle may stay.
            let scores = x
                .matmul(&transposed(&weight)?, bias.clone())?
                .reshape(&[chunk.len(), held.len()])?;
            let mut normalizers = scores.normalizers()?;
            if !axes.is_empty() {
                // The size of a transfer does not depend on the labels.
                let padded =
                    zeros(&[chunks.rows, 2])?.write(&[0..chunk.len(), 0..2], &normalizers)?;
                normalizers = of_whole_rows(local, &axes, padded)?.narrow(0, 0..chunk.len())?;
            }
            losses.push(own_losses(local, [&scores, &labels, &normalizers], classes, &held)?);
            if self.gives == [false; 3] {
                continue;
            }
            let errors = one_matrix(&scores.cross_entropy_grad(
                held.start,
                &labels,
                &normalizers,
                &ones.narrow(0, 0..chunk.len())?,
            )?)?;
            if self.gives[0] {
                d_states.push(errors.matmul_widened(&weight, None)?);
            }
            if let Some(so_far) = d_bias.take() {
                let own = errors.reduce(Reduction::Sum, &[0, 1])?;
                d_bias = Some(so_far.binary(Binary::Add, own.flatten()?, &[held.len()], 0)?);
            }
            if self.gives[1] {
                d_weight = Some(transposed(&errors)?.matmul_widened(&x, d_weight)?);
            }
        }
        let sum = Array::pack(&losses)?.reduce(Reduction::Sum, &[0])?;
        let d_states = self.gives[0].then(|| {
            let own = Array::pack(&{ d_states })?.reshape(&[rows, width])?;
            Ok(counted.spread(own)?.reshape(states.shape())?)
        });
        let d_weight = d_weight.map(|it| Ok(it.reshape(&[held.len(), width])?));
        [Ok(sum)].into_iter().chain(d_states).chain(d_weight).chain(d_bias.map(Ok)).collect()
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }

    fn saves(&self) -> Saves {
        Saves::Everything
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let given = backward.given();
        let floats = backward.operands.len() - 1;
        let is_known = (0..floats).all(|operand| self.gives[operand] || !backward.wants(operand));
        if let [Some(factor), rest @ ..] = &given[..]
            && is_known
            && rest.iter().all(Option::is_none)
        {
            let mut gradients = vec![None; floats];
            for (result, operand) in (1..).zip(self.differentiated()) {
                let known = backward.result(result)?;
                gradients[operand] =
                    backward.if_wanted(operand, || known.times_cotangent(factor))?;
            }
            return Ok(gradients);
        }
        let (operands, wanted) = (backward.saved_operands()?, given.clone());
        pullback(&operands, given.into_iter().flatten().collect(), |operands| {
            let results = self.compose(operands)?.into_iter().zip(wanted);
            Ok(results.filter_map(|(result, cotangent)| cotangent.and(Some(result))).collect())
        })
    }
}

impl Composition for LinearCrossEntropy {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let sum = |it: &[Tensor]| {
            let (labels, floats) = it.split_last().expect("there are labels");
            let scores = it[0].linear(&it[1].transpose(0, 1)?, floats.get(2), 1)?;
            scores.cross_entropies(labels)?.sum_all()
        };
        let mut results = vec![sum(operands)?];
        if self.gives != [false; 3] {
            let one = results[0].mesh().replicated().ones([], results[0].dtype())?;
            let gradients = pullback(operands, vec![one], |it| Ok(vec![sum(it)?]))?;
            for gradient in self.differentiated().filter_map(|it| gradients[it].as_ref()) {
                results.push(gradient.widened()?);
            }
        }
        Ok(results)
    }

    /// In `f16`, gradients could overflow before their factor is known.
    fn kernel_takes(&self, operands: &[Tensor]) -> bool {
        matches!(operands[0].dtype(), DType::F32 | DType::BF16)
    }
}

/// The mesh axes that cut the classes.
fn class_axes(local: &Local) -> Vec<usize> {
    let axes = local.operands[1].layout.axes_sharding(0);
    axes.filter(|&axis| local.mesh.sizes()[axis] > 1).collect()
}

/// A batch of one matrix, as products take it.
fn one_matrix(matrix: &Array) -> Result<Array> {
    Ok(matrix.reshape(&[&[1], matrix.shape()].concat())?)
}

fn transposed(batch: &Array) -> Result<Array> {
    Ok(batch.permute(&[0, 2, 1])?)
}

/// The rows whose labels count.
struct Counted {
    labels: Array,
    /// Their positions as a column, unless they are all the rows.
    positions: Option<Array>,
    among: Window,
}

impl Counted {
    fn among(labels: &Array) -> Result<Counted> {
        let among = Window { start: 0, total: labels.len(), tag: 0 };
        let all = labels.to_vec::<i64>()?;
        if !all.contains(&IGNORED_LABEL) {
            return Ok(Counted { labels: labels.flatten()?, positions: None, among });
        }
        let (positions, counted): (Vec<i64>, Vec<i64>) =
            (0..).zip(all).filter(|(_, label)| *label != IGNORED_LABEL).unzip();
        let positions = Array::from_slice(labels.device(), &positions, &[counted.len(), 1])?;
        let labels = Array::from_slice(labels.device(), &counted, &[counted.len()])?;
        Ok(Counted { labels, positions: Some(positions), among })
    }

    /// These rows of a matrix.
    fn picked(&self, all: &Array) -> Result<Array> {
        let Some(positions) = &self.positions else { return Ok(all.clone()) };
        let positions = positions.broadcast_to(&[positions.len(), all.shape()[1]])?;
        Ok(all.gather(0, &positions, self.among)?)
    }

    /// The reverse, with zeros in the other rows.
    fn spread(&self, picked: Array) -> Result<Array> {
        let Some(positions) = &self.positions else { return Ok(picked) };
        let all =
            Array::zeros(picked.device(), picked.dtype(), &[self.among.total, picked.shape()[1]])?;
        Ok(all.scatter_add(0, &positions.broadcast_to(picked.shape())?, &picked, self.among)?)
    }
}

/// How rows are taken. The number and the room of the chunks follow from shapes alone.
struct Chunks {
    count: usize,
    /// The most rows in one.
    rows: usize,
    /// A CPU is faster with fewer and fuller products. A GPU reuses the layout of its last step's
    /// buffers, and so wants the same number of them.
    are_filled: bool,
}

impl Chunks {
    /// A chunk has enough rows to pay for a pass over the weight, and more if the classes are few.
    /// A CPU packs the weight for each, so it takes more rows of a weight that is cut into `shards`.
    fn new(device: &Device, rows: usize, classes: usize, shards: usize) -> Chunks {
        let is_host = device.acts_as_host();
        let (least_rows, least_scores) =
            if is_host { (176 * shards, 1 << 20) } else { (4096, 1 << 28) };
        let wanted = usize::max(least_rows, least_scores / classes.max(1));
        let count = ((rows + wanted / 2) / wanted).max(1);
        Chunks { count, rows: rows.div_ceil(count).max(1), are_filled: is_host }
    }

    /// Shares out so many rows. The last chunks may get none.
    fn of(&self, counted: usize) -> impl Iterator<Item = Range<usize>> {
        let used = if self.are_filled { counted.div_ceil(self.rows).max(1) } else { self.count };
        let edge = move |index: usize| (index * counted.div_ceil(used)).min(counted);
        (0..self.count).map(move |index| edge(index)..edge(index + 1))
    }
}
