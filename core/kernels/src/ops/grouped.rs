//! Products in which each group of rows has a matrix of its own.

use std::ops::Range;

use crate::error::ensure;
use crate::{Array, DType, Error, Result, Scalar};

impl Array {
    /// Multiplies each group of the rows `[n, k]` by its own of the `matrices`, which are
    /// `[groups, k, m]`. The groups follow one another, and `sizes` has the rows of each.
    /// An `addend` is `[n, m]`.
    pub fn grouped_matmul(
        &self,
        matrices: &Array,
        sizes: &[usize],
        addend: Option<Array>,
    ) -> Result<Array> {
        let (&[n, k], &[_, _, m]) = (self.shape(), matrices.shape()) else {
            return Err(Error::Invalid(format!("cannot multiply {self:?} by {matrices:?}")));
        };
        self.expect(matrices, self.dtype, &[sizes.len(), k, m])?;
        let groups = self.groups(sizes)?.enumerate().filter(|(_, rows)| !rows.is_empty());
        addend.iter().try_for_each(|it| self.expect(it, self.dtype, &[n, m]))?;
        if [n, k, m].contains(&0) {
            return addend.map_or_else(|| Array::zeros(self.device(), self.dtype, &[n, m]), Ok);
        }
        let adds = addend.is_some();
        let out = match addend {
            Some(addend) => addend.into_writable()?,
            None => Array::scratch(self.device(), self.dtype, &[n, m])?,
        };
        let product = |(group, rows): (usize, Range<usize>)| {
            let matrix = matrices.narrow(0, group..group + 1)?;
            Ok([self.batch_of(&rows)?, matrix, out.batch_of(&rows)?])
        };
        self.backend().matmuls(&groups.map(product).collect::<Result<Vec<_>>>()?, adds)?;
        Ok(out)
    }

    /// For each group of rows, the transpose of those in `[n, k]` times those in `other`, which is
    /// `[n, m]`. The result is `[groups, k, m]`, with zeros for a group that has no rows. Its `dtype`
    /// is that of the operands, or `f32` for 16-bit ones.
    pub fn grouped_outer(&self, other: &Array, sizes: &[usize], dtype: DType) -> Result<Array> {
        let (&[n, k], &[_, m]) = (self.shape(), other.shape()) else {
            return Err(Error::Invalid(format!("cannot multiply {self:?} by {other:?}")));
        };
        self.expect(other, self.dtype, &[n, m])?;
        let groups = self.groups(sizes)?;
        ensure!([self.dtype, self.dtype.widened()].contains(&dtype), "{self:?} gives no {dtype}");
        self.compute(dtype, &[sizes.len(), k, m], |backend, out| {
            let mut products = Vec::new();
            for (group, rows) in groups.enumerate() {
                let out = out.narrow(0, group..group + 1)?;
                if rows.is_empty() {
                    backend.fill(Scalar::Int(0), &out)?;
                    continue;
                }
                let transposed = self.batch_of(&rows)?.permute(&[0, 2, 1])?;
                products.push([transposed, other.batch_of(&rows)?, out]);
            }
            backend.matmuls(&products, false)
        })
    }

    /// The rows of each group.
    fn groups(&self, sizes: &[usize]) -> Result<impl Iterator<Item = Range<usize>>> {
        ensure!(self.dtype != DType::Bool, "a product is not defined on {self:?}");
        let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
        ensure!(total == self.shape[0], "groups of {sizes:?} are not the rows of {self:?}");
        Ok(sizes.iter().scan(0, |end, &size| {
            *end += size;
            Some(*end - size..*end)
        }))
    }

    /// Some rows of a matrix, as a batch of one.
    fn batch_of(&self, rows: &Range<usize>) -> Result<Array> {
        self.narrow(0, rows.clone())?.broadcast_to(&[1, rows.len(), self.shape[1]])
    }
}
