//! The Newton-Schulz iteration, which brings the singular values of a matrix near 1.
//!
//! It runs in `bf16` and amplifies rounding, so a product that ranks shared would make its result
//! depend on the layout. Each matrix therefore goes whole to one rank, and ranks take different ones.

use super::matrix::Flat;
use crate::{CustomOp, DType, Placement, Replicate, Result, Shard, Tensor, einsum, stack};

#[derive(Clone, Copy)]
pub(super) struct NewtonSchulz {
    pub coefficients: [f64; 3],
    pub steps: usize,
    pub eps: f64,
}

impl NewtonSchulz {
    /// Orthogonalizes `bf16` tensors of one shape and layout. The results lie as they do.
    pub fn orthogonalize(self, tensors: &[Tensor], flat: Flat) -> Result<Vec<Tensor>> {
        let (count, [first, second]) = (tensors.len(), flat.sizes);
        let behind_stack = |placement: &Placement| match *placement {
            Shard(dim) => Shard(dim + 1),
            other => other,
        };
        let home = Vec::from_iter(tensors[0].placements().iter().map(behind_stack));
        let dealt_out = |&ranks: &usize| if ranks > 1 { Shard(0) } else { Replicate };
        let dealt = Vec::from_iter(tensors[0].mesh().sizes().iter().map(dealt_out));

        let stacked = stack(&Vec::from_iter(tensors), 0)?.reshard(dealt)?;
        let matrices = stacked.reshape([count, first, second])?;
        let op = CustomOp::new("newton_schulz", "nAB->nAB", move |own| self.iterate(&own[0], flat));
        let results = op.apply(&[&matrices])?.reshape(&stacked.shape()[..])?.reshard(home)?;
        results.split(&vec![1; count], 0)?.iter().map(|it| it.squeeze(0)).collect()
    }

    /// On one rank's `[matrices, _, _]`. It rounds where PyTorch does.
    fn iterate(self, matrices: &Tensor, flat: Flat) -> Result<Tensor> {
        let ([a, b, c], [rows, columns]) = (self.coefficients, flat.rows_and_columns());
        // The Gram matrix is that of the shorter side.
        let is_turned = flat.is_transposed != (rows > columns);
        let turned = |x: Tensor| if is_turned { x.transpose(1, 2) } else { Ok(x) };

        let x = turned(matrices.clone())?;
        let wide = x.cast(DType::F32)?;
        let norms = (&wide * &wide)?.sum_keepdim([1, 2])?.sqrt()?.cast(DType::BF16)?;
        drop(wide);
        let mut x = (x / norms.maximum(self.eps))?;
        for _ in 0..self.steps {
            let gram = einsum("nik,njk->nij", &x, &x)?;
            x = add_product(a, 1.0, &add_product(b, c, &gram, &gram)?, &x)?;
        }
        turned(x)
    }
}

/// `beta * y + alpha * x y`.
fn add_product(beta: f64, alpha: f64, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let wide = y.cast(DType::F32)?;
    // A CPU multiplies in `f32` anyway, so it can round only the sum, as PyTorch's `addmm` does. A
    // GPU is many times faster in `bf16`, which rounds the product too.
    let product = match y.mesh().world().device().is_host() {
        true => einsum("nik,nkj->nij", &x.cast(DType::F32)?, &wide)?,
        false => einsum("nik,nkj->nij", x, y)?.cast(DType::F32)?,
    };
    ((wide * beta)? + product * alpha)?.cast(DType::BF16)
}
