//! The kernels as methods of [`Array`]: argument checks and allocation, shared by all devices.

mod adamw;
mod attention;
mod band;
mod chain;
mod channels;
mod conv;
mod copy;
mod cross_entropy;
mod elementwise;
mod grouped;
mod index;
mod matmul;
mod norm;
mod pool;
mod random;
mod reduce;

pub use adamw::{AdamW, Update};
pub use attention::{Attention, Segments};
pub use band::Band;
pub use chain::{Chain, Link};
pub(crate) use conv::{Axis, Convolution};
pub use conv::{Side, Slide};
pub use copy::Patch;
pub use elementwise::{Binary, Unary};
pub use index::Window;
pub use norm::Norm;
pub(crate) use norm::Residual;
pub use pool::{Divisor, Windows};
pub use random::{Distribution, Dropout, Stream, philox};
#[cfg(target_arch = "x86_64")]
pub(crate) use random::{PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS};
pub use reduce::Reduction;

use crate::backend::Backend;
use crate::error::ensure;
use crate::{Array, DType, Result};

impl Array {
    fn backend(&self) -> &dyn Backend {
        &*self.device().0
    }

    /// Allocates a result on this array's device, and runs `kernel` unless the result is empty.
    fn compute(
        &self,
        dtype: DType,
        shape: &[usize],
        kernel: impl FnOnce(&dyn Backend, &Array) -> Result<()>,
    ) -> Result<Array> {
        let out = Array::scratch(self.device(), dtype, shape)?;
        if !out.is_empty() {
            kernel(self.backend(), &out)?;
        }
        Ok(out)
    }

    /// Checks that `other` is on this array's device, with this dtype and shape.
    fn expect(&self, other: &Array, dtype: DType, shape: &[usize]) -> Result<()> {
        let device = self.device();
        let fits = other.device() == device && other.dtype == dtype && other.shape() == shape;
        ensure!(fits, "expected {dtype}{shape:?} on {device}, found {other:?}");
        Ok(())
    }

    /// Checks that the fused kernels take this array's dtype.
    fn expect_fusable(&self) -> Result<()> {
        ensure!(self.dtype.widened() == DType::F32, "no fused kernel takes {self:?}");
        Ok(())
    }

    /// Merges the dimensions before `dim`, and those after it: `[outer, n, inner]`.
    fn around(&self, dim: usize) -> Result<Array> {
        ensure!(dim < self.ndim(), "{self:?} has no dimension {dim}");
        let (outer, inner) = (&self.shape[..dim], &self.shape[dim + 1..]);
        self.reshape(&[outer.iter().product(), self.shape[dim], inner.iter().product()])
    }

    /// Merges all dimensions but the last: `[rows, width]`.
    fn rows(&self) -> Result<Array> {
        ensure!(self.ndim() > 0, "{self:?} has no dimensions");
        let (leading, width) = self.shape.split_at(self.ndim() - 1);
        self.reshape(&[leading.iter().product(), width[0]])
    }
}
