use crate::error::ensure;
use crate::{Array, DType, Dropout, Error, Result};

/// Scaled dot-product attention, in memory that grows linearly with the sequence.
///
/// Queries are `[batch, group, head, t, d]`, and keys and values are `[batch, group, s, d]`: the
/// heads of a group share them. Scores are scaled by `1 / sqrt(d)`.
#[derive(Debug, Clone)]
pub struct Attention {
    /// Query `j` sees only the keys up to `j + s - t`. Needs `s >= t`.
    pub causal: bool,
    /// Applied to the probabilities, as an array `[batch, group, head, t, s]`.
    pub dropout: Option<Dropout>,
}

impl Attention {
    /// Returns the result, shaped as the queries, and the log-sum-exp of each query's scaled
    /// scores, as `f32[batch, group, head, t]`.
    pub fn forward(&self, qkv: [&Array; 3]) -> Result<[Array; 2]> {
        let qkv = self.checked(qkv)?;
        let q = &qkv[0];
        let out = token_major(q)?;
        let log_sums = Array::scratch(q.device(), DType::F32, &q.shape[..4])?;
        if !out.is_empty() {
            q.backend().attention(self, qkv.each_ref(), &out, &log_sums)?;
        }
        Ok([out, log_sums])
    }

    /// Returns the gradients of the queries, keys and values, given both results of
    /// [`forward`](Attention::forward) and the gradient of the first.
    pub fn backward(
        &self,
        qkv: [&Array; 3],
        forward: [&Array; 2],
        dy: &Array,
    ) -> Result<[Array; 3]> {
        let qkv = self.checked(qkv)?;
        let [q, k, v] = &qkv;
        q.expect(forward[0], q.dtype, &q.shape)?;
        q.expect(forward[1], DType::F32, &q.shape[..4])?;
        q.expect(dy, q.dtype, &q.shape)?;
        if q.is_empty() {
            let zeros = |like: &Array| Array::zeros(q.device(), q.dtype, &like.shape);
            return Ok([zeros(q)?, zeros(k)?, zeros(v)?]);
        }
        let forward = [dense_rows(forward[0])?, forward[1].contiguous()?];
        let (dy, out) = (dense_rows(dy)?, [token_major(q)?, token_major(k)?, token_major(v)?]);
        q.backend().attention_grad(
            self,
            qkv.each_ref(),
            forward.each_ref(),
            &dy,
            out.each_ref(),
        )?;
        Ok(out)
    }

    fn checked(&self, [q, k, v]: [&Array; 3]) -> Result<[Array; 3]> {
        let (&[batch, groups, _, t, d], &[_, _, s, _]) = (q.shape(), k.shape()) else {
            return Err(Error::Invalid(format!("{q:?} cannot attend to {k:?}")));
        };
        q.expect_fusable()?;
        q.expect(k, q.dtype, &[batch, groups, s, d])?;
        q.expect(v, q.dtype, &k.shape)?;
        ensure!(d > 0, "the heads of {q:?} have no width");
        let least_keys = if self.causal { t } else { t.min(1) };
        ensure!(s >= least_keys, "some of {t} queries would see none of {s} keys");
        if let Some(dropout) = &self.dropout {
            dropout.check(5)?;
        }
        Ok([dense_rows(q)?, dense_rows(k)?, dense_rows(v)?])
    }
}

fn dense_rows(array: &Array) -> Result<Array> {
    if array.strides.last() == Some(&1) { Ok(array.clone()) } else { array.copied(array.dtype) }
}

/// Allocates an array shaped as `like` that keeps each token's heads together in memory, which is
/// how the projections around attention read them.
fn token_major(like: &Array) -> Result<Array> {
    let (stored, shown): (&[usize], &[usize]) = match like.ndim() {
        5 => (&[0, 3, 1, 2, 4], &[0, 2, 3, 1, 4]),
        _ => (&[0, 2, 1, 3], &[0, 2, 1, 3]),
    };
    Array::scratch(like.device(), like.dtype, like.permute(stored)?.shape())?.permute(shown)
}
