//! Scaled dot-product attention.

use std::sync::Arc;

use oarlock_kernels::{self as kernels, Array};

use super::random::Dropout;
use super::{Composition, Local, Op, einsum, exactly, same_float_dtype};
use crate::autodiff::{Backward, Gradients, Saves, pullback};
use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::{apply, apply_all, composite};
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Factors, Rule};
use crate::tensor::shape::Type;
use crate::tensor::symbolic::{Binder, SymInt};
use crate::{DType, Error, Key, Result, Shape, Tensor};

/// The options of [`Tensor::attention`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Attention {
    causal: bool,
    dropout: Option<Dropout>,
}

impl Attention {
    /// Every query sees every key.
    pub fn full() -> Attention {
        Attention { causal: false, dropout: None }
    }

    /// Of `t` queries and `s` keys, query `j` sees the keys up to `j + s - t`.
    pub fn causal() -> Attention {
        Attention { causal: true, dropout: None }
    }

    /// Applies [`dropout`](Tensor::dropout) to the attention probabilities.
    pub fn with_dropout(self, probability: f64, key: Key) -> Attention {
        Attention { dropout: (probability != 0.0).then_some(Dropout { probability, key }), ..self }
    }
}

impl Tensor {
    /// `softmax(q · kᵀ / sqrt(d)) · v`, with this tensor as the queries.
    ///
    /// Keys and values are `[batch, groups, s, d]`. Queries are `[batch, groups, heads, t, d]`,
    /// where the heads of a group share its keys, or `[batch, groups * heads, t, d]`.
    #[track_caller]
    pub fn attention(&self, keys: &Tensor, values: &Tensor, options: Attention) -> Result<Tensor> {
        composite("attention", &[self, keys, values], || {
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
            let options = options.with_key(|key| key.here(self.mesh()))?;
            apply(options, [queries, keys.clone(), values.clone()])?.into_shape(self.extents())
        })
    }
}

impl Attention {
    fn with_key(self, change: impl FnOnce(Key) -> Result<Key>) -> Result<Attention> {
        let dropout = self.dropout.map(|it| change(it.key).map(|key| Dropout { key, ..it }));
        Ok(Attention { dropout: dropout.transpose()?, ..self })
    }

    fn for_piece(&self, local: &Local) -> Result<kernels::Attention> {
        let (queries, keys) = (&local.operands[0], local.operands[1].ty.shape[2]);
        let mut region = queries.region();
        region[4] = 0..keys;
        let scores = queries.ty.shape.replacing(4, &[keys]);
        let dropout =
            self.dropout.map(|dropout| dropout.for_piece(&scores, &region)).transpose()?;
        Ok(kernels::Attention { causal: self.causal, dropout })
    }
}

/// The first `cut` of batch, group and head can be cut; the sequence and the width cannot.
fn leading(cut: usize, ndim: usize) -> Factors {
    (0..ndim).map(|dim| (dim < cut).then_some(dim)).collect()
}

fn qkv_factors() -> [Factors; 3] {
    [leading(3, 5), leading(2, 4), leading(2, 4)]
}

/// Gives the result, and the log-sum-exp of each query's scores for the gradient.
impl Op for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn attributes(&self) -> String {
        if self.causal { "causal" } else { "" }.to_owned()
    }

    fn key(&self) -> Option<Key> {
        self.dropout.map(|dropout| dropout.key)
    }

    fn unseeded(&self) -> Option<Arc<dyn Op>> {
        Some(Arc::new(self.with_key(|_| Ok(Key::new(0))).ok()?))
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(self.with_key(|key| key.bound(bind))?)))
    }

    fn on_rows(&self, _: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        Some(Arc::new(self.with_key(|key| Ok(key.on_rows(rows))).ok()?))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        same_float_dtype(operands)?;
        self.dropout.as_ref().map(Dropout::check).transpose()?;
        let [q, k, v] = [0, 1, 2].map(|index| &operands[index].shape);
        let (&[batch, groups, _, t, d], &[_, _, s, _]) = (&**q, &**k) else {
            return Err(Error::invalid("queries must have 4 or 5 dimensions, and keys 4"));
        };
        let wanted = Shape::from([batch, groups, s, d]);
        ensure!(
            wanted.agreed(k).and_then(|it| it.agreed(v)).is_some(),
            "keys and values must both be {wanted}"
        );
        let least = if self.causal { t } else { t.min(1) };
        ensure!(
            s >= least || t == Shape::UNKNOWN,
            "some of the {t} queries would see none of the {s} keys"
        );
        Ok(vec![operands[0].clone(), Type::new(DType::F32, &q[..4])])
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::new(qkv_factors(), [leading(3, 5), leading(3, 4)])
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(self.for_piece(local)?.forward(exactly(operands)?.each_ref())?.into())
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }

    fn saves(&self) -> Saves {
        Saves::Everything
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let mut operands =
            (0..3).map(|index| backward.operand(index)).collect::<Result<Vec<_>>>()?;
        operands.extend([backward.result(0)?.detach(), backward.result(1)?.detach()]);
        operands.push(backward.cotangent(0)?);
        Ok(apply_all(AttentionGrad(*self), operands)?.into_iter().map(Some).collect())
    }
}

impl Composition for Attention {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let [q, k, v] = [operands[0].widened()?, operands[1].widened()?, operands[2].widened()?];
        let (t, s, everywhere) = (q.dim(3)?, k.dim(2)?, q.mesh().replicated());
        let root = (everywhere.zeros([], q.dtype())? + q.dim(4)?)?.sqrt();
        let mut scores = (einsum("bghtd,bgsd->bghts", &q, &k)? / root)?;
        if self.causal {
            let last_seen = (everywhere.arange(&t)? + (s.clone() - t)?)?.unsqueeze(1)?;
            scores = everywhere.arange(s)?.le(last_seen)?.select(scores, f64::NEG_INFINITY)?;
        }
        let mut probabilities = scores.softmax(-1)?;
        if let Some(dropout) = self.dropout {
            probabilities = apply(dropout, [probabilities])?;
        }
        Ok(vec![einsum("bghts,bgsd->bghtd", &probabilities, &v)?.into_dtype(operands[0].dtype())?])
    }
}

/// From the operands, both results and the cotangent, gives the operands' gradients.
#[derive(Debug, PartialEq)]
struct AttentionGrad(Attention);

impl Op for AttentionGrad {
    fn name(&self) -> &'static str {
        "attention_grad"
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        Ok(Some(Arc::new(AttentionGrad(self.0.with_key(|key| key.bound(bind))?))))
    }

    fn key(&self) -> Option<Key> {
        self.0.key()
    }

    fn on_rows(&self, _: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        Some(Arc::new(AttentionGrad(self.0.with_key(|key| Ok(key.on_rows(rows))).ok()?)))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        Ok(operands[..3].iter().copied().cloned().collect())
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        let operands =
            qkv_factors().into_iter().chain([leading(3, 5), leading(3, 4), leading(3, 5)]);
        Rule::new(operands, qkv_factors()).linear_in([5])
    }

    fn terms(&self, _: &[Tensor]) -> Terms {
        Terms::Grown
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [q, k, v, y, log_sums, dy] = &exactly(operands)?;
        Ok(self.0.for_piece(local)?.backward([q, k, v], [y, log_sums], dy)?.into())
    }

    fn composition(&self) -> Option<&dyn Composition> {
        Some(self)
    }
}

impl Composition for AttentionGrad {
    fn compose(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let gradients =
            pullback(&operands[..3], vec![operands[5].clone()], |it| self.0.compose(it))?;
        Ok(gradients.into_iter().flatten().collect())
    }
}
