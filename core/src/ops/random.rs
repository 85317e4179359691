//! Dropout, shuffling, and the random stream of one rank's piece.

use std::ops::Range;
use std::sync::Arc;

use oarlock_kernels::{self as kernels, Array, Dims, Stream, philox};

use super::{Local, Op, same_float_dtype};
use crate::autodiff::{Backward, Gradients};
use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::{apply, composite};
use crate::spmd::overflow::Terms;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::{Key, Result, Tensor};

impl Tensor {
    /// Zeroes each element with this probability, and scales the others to keep the mean.
    /// The mask depends on the key and the shape, and not on the layout.
    #[track_caller]
    pub fn dropout(&self, probability: f64, key: Key) -> Result<Tensor> {
        if probability == 0.0 {
            return Ok(self.clone());
        }
        composite("dropout", &[self], || {
            apply(Dropout { probability, key: key.here(self.mesh())? }, [self.clone()])
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Dropout {
    pub probability: f64,
    pub key: Key,
}

impl Dropout {
    pub fn check(&self) -> Result<()> {
        let probability = self.probability;
        ensure!(
            (0.0..1.0).contains(&probability),
            "the probability {probability} is not in [0, 1)"
        );
        Ok(())
    }

    /// The mask of the piece at `region` of a tensor of this shape.
    pub fn for_piece(&self, shape: &[usize], region: &[Range<usize>]) -> Result<kernels::Dropout> {
        Ok(kernels::Dropout {
            probability: self.probability,
            stream: stream(self.key, shape, region)?,
        })
    }
}

impl Op for Dropout {
    fn name(&self) -> &'static str {
        "dropout"
    }

    fn attributes(&self) -> String {
        self.probability.to_string()
    }

    fn key(&self) -> Option<Key> {
        Some(self.key)
    }

    fn rekeyed(&self, key: Key) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Dropout { key, ..*self }))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        self.check()?;
        same_float_dtype(operands)?;
        Ok(vec![operands[0].clone()])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results).linear_in([0])
    }

    fn terms(&self, _: &[Tensor]) -> Terms {
        Terms::Grown
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let x = &local.operands[0];
        Ok(vec![operands[0].dropout(&self.for_piece(&x.ty.shape, &x.region())?)?])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        Ok(vec![Some(apply(*self, [backward.cotangent(0)?])?)])
    }
}

/// Numbers the elements of a piece by their row-major positions in the whole tensor.
pub(super) fn stream(key: Key, shape: &[usize], region: &[Range<usize>]) -> Result<Stream> {
    let (mut shape, mut starts) =
        (Dims::from(shape), Dims::from_iter(region.iter().map(|it| it.start)));
    if let Some(rows @ RowRange { along, total, .. }) = key.rows {
        shape[along.dim] = total * along.inner;
        starts[along.dim] += rows.start()?;
    }
    let strides: Dims = (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect();
    let origin: usize = starts.iter().zip(&strides).map(|(start, stride)| start * stride).sum();
    Ok(Stream { key: key.seed()?, origin: origin as u64, strides })
}

/// Element `index` of a random permutation of `0..len`, found without the others.
///
/// A Feistel network permutes the numbers of so many bits. Applied until it gives one below `len`,
/// it permutes those.
pub(super) fn shuffled(seed: u64, mut index: u64, len: u64) -> u64 {
    const ROUNDS: u64 = 8;
    // With fewer bits, some orders would be much more likely than others.
    let half = (u64::BITS - len.leading_zeros()).div_ceil(2).max(4);
    let mask = (1 << half) - 1;
    loop {
        let (left, right) =
            (0..ROUNDS).fold((index >> half, index & mask), |(left, right), round| {
                (right, left ^ (u64::from(philox(seed, round << 32 | right)[0]) & mask))
            });
        index = left << half | right;
        if index < len {
            return index;
        }
    }
}
