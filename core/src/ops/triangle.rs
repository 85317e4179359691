//! The triangles of a matrix.

use oarlock_kernels::Binary;

use crate::Placement::{Replicate, Shard};
use crate::error::ensure;
use crate::ops::apply::composite;
use crate::{Result, Tensor};

impl Tensor {
    /// The lower triangle of each matrix in the last two axes, with zeros above it. It keeps the
    /// elements for which `column - row <= diagonal`.
    #[track_caller]
    pub fn tril(&self, diagonal: isize) -> Result<Tensor> {
        composite("tril", &[self], || self.triangle(Binary::Le, diagonal))
    }

    /// The upper triangle of each matrix in the last two axes, with zeros below it. It keeps the
    /// elements for which `column - row >= diagonal`.
    #[track_caller]
    pub fn triu(&self, diagonal: isize) -> Result<Tensor> {
        composite("triu", &[self], || self.triangle(Binary::Ge, diagonal))
    }

    fn triangle(&self, keeps: Binary, diagonal: isize) -> Result<Tensor> {
        ensure!(self.ndim() >= 2, "it takes at least two dimensions");
        let (rows, columns) = (self.positions(self.ndim() - 2)?, self.positions(self.ndim() - 1)?);
        // No matrix reaches this far, and adding a row's index to it cannot overflow.
        let diagonal = (diagonal as i64).min(i64::MAX / 2);
        columns.binary(keeps, (rows + diagonal)?.unsqueeze(1))?.select(self, 0)
    }

    /// The indices along a dimension, sharded as that is, so a rank makes only its part of a mask.
    pub(super) fn positions(&self, dim: usize) -> Result<Tensor> {
        let along = |&it| if it == Shard(dim) { Shard(0) } else { Replicate };
        let placements = Vec::from_iter(self.given().placements.iter().map(along));
        self.mesh().place(placements).arange(self.dim(dim as isize)?)
    }
}
