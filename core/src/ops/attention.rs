//! Scaled dot-product attention.

use std::sync::Arc;

use oarlock_kernels::{self as kernels, Array};

use super::random::Dropout;
use super::{Composition, Local, Op, einsum, exactly, same_float_dtype};
use crate::autodiff::{Backward, Gradients, Saves, pullback};
use crate::error::ensure;
use crate::ops::apply::{apply, apply_all, composite};
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Factors, Rule};
use crate::tensor::shape::{Type, agreed};
use crate::tensor::symbolic::SymInt;
use crate::{DType, Error, Key, Result, Shape, Tensor};

/// The options of [`Tensor::attention`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Attention {
    causal: bool,
    dropout: Option<Dropout>,
    scale: Option<f64>,
}

/// [`Attention`] with a mask or a bias. It is a type of its own because it holds tensors, and so
/// is not `Copy`.
#[derive(Debug, Clone)]
pub struct MaskedAttention {
    options: Attention,
    bias: Option<Tensor>,
    mask: Option<Tensor>,
}

impl Attention {
    /// Every query sees every key.
    pub fn full() -> Attention {
        Attention { causal: false, dropout: None, scale: None }
    }

    /// Of `t` queries and `s` keys, query `j` sees the keys up to `j + s - t`.
    pub fn causal() -> Attention {
        Attention { causal: true, ..Attention::full() }
    }

    /// Applies [`dropout`](Tensor::dropout) to the attention probabilities.
    pub fn with_dropout(self, probability: f64, key: Key) -> Attention {
        Attention { dropout: (probability != 0.0).then_some(Dropout { probability, key }), ..self }
    }

    /// Multiplies the dot products by this finite number, in place of `1 / sqrt(d)`.
    pub fn with_scale(self, scale: f64) -> Attention {
        Attention { scale: Some(scale), ..self }
    }

    /// Lets a query see a key only where these booleans are true. They broadcast to the scores, so
    /// a mask of padded keys is `[batch, 1, 1, s]`.
    pub fn with_mask(self, mask: &Tensor) -> MaskedAttention {
        MaskedAttention::from(self).with_mask(mask)
    }

    /// Adds to the scaled dot products. The bias broadcasts to the scores, is `f32` or has the
    /// queries' dtype, and gets a gradient. Where it is -∞, the key is hidden.
    pub fn with_bias(self, bias: &Tensor) -> MaskedAttention {
        MaskedAttention::from(self).with_bias(bias)
    }
}

impl MaskedAttention {
    /// See [`Attention::with_dropout`].
    pub fn with_dropout(self, probability: f64, key: Key) -> MaskedAttention {
        MaskedAttention { options: self.options.with_dropout(probability, key), ..self }
    }

    /// See [`Attention::with_scale`].
    pub fn with_scale(self, scale: f64) -> MaskedAttention {
        MaskedAttention { options: self.options.with_scale(scale), ..self }
    }

    /// See [`Attention::with_mask`]. It replaces an earlier mask.
    pub fn with_mask(self, mask: &Tensor) -> MaskedAttention {
        MaskedAttention { mask: Some(mask.clone()), ..self }
    }

    /// See [`Attention::with_bias`]. It replaces an earlier bias.
    pub fn with_bias(self, bias: &Tensor) -> MaskedAttention {
        MaskedAttention { bias: Some(bias.clone()), ..self }
    }
}

impl From<Attention> for MaskedAttention {
    fn from(options: Attention) -> MaskedAttention {
        MaskedAttention { options, bias: None, mask: None }
    }
}

impl Tensor {
    /// `softmax(q · kᵀ / sqrt(d)) · v`, with this tensor as the queries.
    ///
    /// Keys and values are `[batch, groups, s, d]`. Queries are `[batch, groups, heads, t, d]`,
    /// where the heads of a group share its keys, or `[batch, groups * heads, t, d]`. The scores
    /// are shaped as the queries, with `s` in place of `d`. They are never all in memory, and a
    /// mask or a bias is not expanded to their shape. A query that sees no key gives zeros.
    #[track_caller]
    pub fn attention(
        &self,
        keys: &Tensor,
        values: &Tensor,
        options: impl Into<MaskedAttention>,
    ) -> Result<Tensor> {
        let MaskedAttention { options, bias, mask } = options.into();
        let given = Vec::from_iter([self, keys, values].into_iter().chain(&bias).chain(&mask));
        composite("attention", &given, || {
            let mut queries = self.clone();
            if let (&[_, heads, _, _], &[_, groups, _, _]) = (&*self.extents(), &*keys.extents()) {
                let in_group =
                    SymInt::compute(self.mesh(), "heads_in_group", &[heads, groups], |it| {
                        let (heads, groups) = (it[0], it[1]);
                        let in_group = if heads == groups {
                            1
                        } else {
                            heads.checked_div(groups).unwrap_or(0)
                        };
                        ensure!(
                            in_group * groups == heads,
                            "{heads} heads do not divide into {groups} groups"
                        );
                        Ok(in_group)
                    })?;
                queries = queries.into_shape(self.extents().replacing(1, &[groups, in_group]))?;
            }
            let scores = scores_shape(queries.shape(), keys.shape())?;
            let scores = self.shape().replacing(self.ndim() - 1, &scores[4..]);
            let mut operands = vec![queries.clone(), keys.clone(), values.clone()];
            for &per_score in &given[3..] {
                check_broadcast(per_score.shape(), &scores)?;
                operands.push(grouped_like(per_score, &queries, scores.len())?);
            }
            let op = Attend { options, has_bias: bias.is_some(), has_mask: mask.is_some() };
            apply(op.with_key(|key| key.here(self.mesh()))?, operands)?.into_shape(self.extents())
        })
    }
}

/// Gives the five dimensions of `queries` to a mask or a bias for scores that have `ndim`.
fn grouped_like(per_score: &Tensor, queries: &Tensor, ndim: usize) -> Result<Tensor> {
    let mut sizes = vec![SymInt::ONE; ndim - per_score.ndim()];
    sizes.extend(per_score.extents().iter());
    if let &[batch, heads, t, s] = &sizes[..] {
        let unless_shared = |dim: usize| match heads.known() {
            Some(1) => Ok(SymInt::ONE),
            Some(_) => Ok(queries.extents()[dim]),
            None => {
                let both = [heads, queries.extents()[dim]];
                SymInt::compute(queries.mesh(), "unless_one", &both, |it| {
                    Ok(it[usize::from(it[0] != 1)])
                })
            }
        };
        sizes = vec![batch, unless_shared(1)?, unless_shared(2)?, t, s];
    }
    per_score.clone().into_shape(sizes.into_iter().collect())
}

fn scores_shape(queries: &Shape, keys: &Shape) -> Result<Shape> {
    match (&**queries, &**keys) {
        (&[batch, groups, heads, t, _], &[_, _, s, _]) => Ok([batch, groups, heads, t, s].into()),
        _ => Err(Error::invalid("queries must have 4 or 5 dimensions, and keys 4")),
    }
}

fn check_broadcast(shape: &Shape, scores: &Shape) -> Result<()> {
    let fits = |(&size, &wanted): (&usize, &usize)| size == 1 || agreed(size, wanted).is_some();
    ensure!(
        shape.len() <= scores.len() && shape.iter().rev().zip(scores.iter().rev()).all(fits),
        "a mask or a bias of shape {shape} does not broadcast to the scores, which are {scores}"
    );
    Ok(())
}

/// Takes queries, keys and values, then any bias, then any mask. Gives the result, and the
/// log-sum-exp of each query's scores for the gradient.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Attend {
    options: Attention,
    has_bias: bool,
    has_mask: bool,
}

/// The bias's place among the operands.
const BIAS: usize = 3;

impl Attend {
    fn operand_count(&self) -> usize {
        BIAS + usize::from(self.has_bias) + usize::from(self.has_mask)
    }

    fn bias_and_mask<'a, T>(&self, operands: &'a [T]) -> [Option<&'a T>; 2] {
        let mask = BIAS + usize::from(self.has_bias);
        [self.has_bias.then(|| &operands[BIAS]), self.has_mask.then(|| &operands[mask])]
    }

    fn with_key(mut self, change: impl FnOnce(Key) -> Result<Key>) -> Result<Attend> {
        if let Some(dropout) = &mut self.options.dropout {
            dropout.key = change(dropout.key)?;
        }
        Ok(self)
    }

    fn for_piece(&self, local: &Local, operands: &[Array]) -> Result<kernels::Attention> {
        let Attention { causal, dropout, scale } = self.options;
        let (queries, keys) = (&local.operands[0], local.operands[1].ty.shape[2]);
        let mut region = queries.region();
        region[4] = 0..keys;
        let scores = queries.ty.shape.replacing(4, &[keys]);
        let dropout = dropout.map(|dropout| dropout.for_piece(&scores, &region)).transpose()?;
        let [bias, mask] = self.bias_and_mask(operands).map(|it| it.cloned());
        Ok(kernels::Attention { causal, dropout, scale, bias, mask })
    }

    /// A mask or a bias is cut with the queries, except where it broadcasts.
    fn operand_factors(&self, operands: &[&Type]) -> Vec<Factors> {
        let per_score = |ty: &&Type| {
            let is_cut =
                |dim: usize| dim < 3 && (ty.shape[dim] != 1 || operands[0].shape[dim] == 1);
            (0..5).map(|dim| is_cut(dim).then_some(dim)).collect()
        };
        let others = operands[BIAS..self.operand_count()].iter().map(per_score);
        [leading(3, 5), leading(2, 4), leading(2, 4)].into_iter().chain(others).collect()
    }
}

/// The first `cut` of batch, group and head can be cut; the sequence and the width cannot.
fn leading(cut: usize, ndim: usize) -> Factors {
    (0..ndim).map(|dim| (dim < cut).then_some(dim)).collect()
}

impl Op for Attend {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn attributes(&self) -> String {
        let flags =
            [(self.options.causal, "causal"), (self.has_bias, "bias"), (self.has_mask, "mask")];
        let words = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, it)| it.to_owned());
        Vec::from_iter(words.chain(self.options.scale.map(|it| format!("scale {it}")))).join(", ")
    }

    fn key(&self) -> Option<Key> {
        self.options.dropout.map(|dropout| dropout.key)
    }

    fn rekeyed(&self, key: Key) -> Option<Arc<dyn Op>> {
        Some(Arc::new(self.with_key(|_| Ok(key)).ok()?))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let Attention { causal, dropout, scale } = self.options;
        let dtype = same_float_dtype(&operands[..BIAS])?;
        dropout.as_ref().map(Dropout::check).transpose()?;
        if let Some(scale) = scale {
            ensure!((scale as f32).is_finite(), "the scale {scale:e} is not a finite `f32`");
        }
        let [q, k, v] = [0, 1, 2].map(|index| &operands[index].shape);
        let scores = scores_shape(q, k)?;
        let (t, s) = (scores[3], scores[4]);
        let wanted = Shape::from([q[0], q[1], s, q[4]]);
        ensure!(
            wanted.agreed(k).and_then(|it| it.agreed(v)).is_some(),
            "keys and values must both be {wanted}"
        );
        let least = if causal { t } else { t.min(1) };
        ensure!(
            s >= least || t == Shape::UNKNOWN,
            "some of the {t} queries would see none of the {s} keys"
        );
        let [bias, mask] = self.bias_and_mask(operands).map(|it| it.map(|ty| ty.dtype));
        if let Some(bias) = bias {
            let fits = bias == dtype || bias == DType::F32;
            ensure!(fits, "the bias must be f32 or have the queries' dtype, not {bias}");
        }
        if let Some(mask) = mask {
            let fits = mask == DType::Bool;
            ensure!(fits, "the mask must be bool, not {mask}; numbers to add go to `with_bias`");
        }
        operands[BIAS..].iter().try_for_each(|ty| check_broadcast(&ty.shape, &scores))?;
        Ok(vec![operands[0].clone(), Type::new(DType::F32, &q[..4])])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        Rule::new(self.operand_factors(operands), [leading(3, 5), leading(3, 4)])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let qkv = [0, 1, 2].map(|index| &operands[index]);
        Ok(self.for_piece(local, &operands)?.forward(qkv)?.into())
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }

    fn saves(&self) -> Saves {
        Saves::Everything
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let op = AttendGrad { forward: *self, gives_bias: self.has_bias && backward.wants(BIAS) };
        let mut operands = backward.saved_operands()?;
        operands.extend([backward.result(0)?.detach(), backward.result(1)?.detach()]);
        operands.push(backward.cotangent(0)?);
        Ok(apply_all(op, operands)?.into_iter().map(Some).collect())
    }
}

impl Composition for Attend {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let [q, k, v] = [operands[0].widened()?, operands[1].widened()?, operands[2].widened()?];
        let (t, s, everywhere) = (q.dim(3)?, k.dim(2)?, q.mesh().replicated());
        let products = einsum("bghtd,bgsd->bghts", &q, &k)?;
        let mut scores = match self.options.scale {
            Some(scale) => (products * scale)?,
            None => (products / (everywhere.zeros([], q.dtype())? + q.dim(4)?)?.sqrt())?,
        };
        let [bias, mask] = self.bias_and_mask(operands);
        if let Some(bias) = bias {
            scores = (scores + bias.cast(q.dtype()))?;
        }
        if let Some(mask) = mask {
            scores = mask.select(scores, f64::NEG_INFINITY)?;
        }
        if self.options.causal {
            let last_seen = (everywhere.arange(&t)? + (s.clone() - t)?)?.unsqueeze(1)?;
            scores = everywhere.arange(s)?.le(last_seen)?.select(scores, f64::NEG_INFINITY)?;
        }
        let mut probabilities = if self.has_bias || self.has_mask {
            // The inner `select` keeps NaN out of the gradients too.
            let sees_none = scores.eq(f64::NEG_INFINITY)?.all_keepdim(-1)?;
            sees_none.select(0.0, sees_none.select(0.0, scores)?.softmax(-1)?)?
        } else {
            scores.softmax(-1)?
        };
        if let Some(dropout) = self.options.dropout {
            probabilities = apply(dropout, [probabilities])?;
        }
        Ok(vec![einsum("bghts,bgsd->bghtd", &probabilities, &v)?.into_dtype(operands[0].dtype())?])
    }
}

/// From the operands, both results and the cotangent, gives the gradients of the queries, keys and
/// values, and that of the bias if it is wanted.
#[derive(Debug, Clone, Copy, PartialEq)]
struct AttendGrad {
    forward: Attend,
    gives_bias: bool,
}

impl AttendGrad {
    fn result_count(&self) -> usize {
        BIAS + usize::from(self.gives_bias)
    }
}

impl Op for AttendGrad {
    fn name(&self) -> &'static str {
        "attention_grad"
    }

    fn key(&self) -> Option<Key> {
        self.forward.key()
    }

    fn rekeyed(&self, key: Key) -> Option<Arc<dyn Op>> {
        Some(Arc::new(AttendGrad { forward: self.forward.with_key(|_| Ok(key)).ok()?, ..*self }))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let mut results = Vec::from_iter(operands[..self.result_count()].iter().copied().cloned());
        // Ranks may add their terms of it, so it is not rounded to 16 bits yet.
        if let Some(d_bias) = results.get_mut(BIAS) {
            d_bias.dtype = d_bias.dtype.widened();
        }
        Ok(results)
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let mut factors = self.forward.operand_factors(operands);
        let results = factors[..self.result_count()].to_vec();
        factors.extend([leading(3, 5), leading(3, 4), leading(3, 5)]);
        Rule::new(factors, results).linear_in([operands.len() - 1])
    }

    fn terms(&self, _: &[Tensor]) -> Terms {
        Terms::Grown
    }

    fn run(&self, local: &Local, mut operands: Vec<Array>) -> Result<Vec<Array>> {
        let [y, log_sums, dy] = &exactly(operands.split_off(self.forward.operand_count()))?;
        let kernel = self.forward.for_piece(local, &operands)?;
        let qkv = [0, 1, 2].map(|index| &operands[index]);
        Ok(match self.gives_bias {
            true => kernel.backward_with_bias(qkv, [y, log_sums], dy)?.into(),
            false => kernel.backward(qkv, [y, log_sums], dy)?.into(),
        })
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }
}

impl Composition for AttendGrad {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let (inputs, rest) = operands.split_at(self.forward.operand_count());
        let gradients = pullback(inputs, vec![rest[2].clone()], |it| self.forward.compose(it))?;
        Ok(gradients.into_iter().take(self.result_count()).flatten().collect())
    }
}
