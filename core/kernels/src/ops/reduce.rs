use crate::error::ensure;
use crate::{Array, DType, Dims, Result, Scalar};

/// A way to fold many elements into one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Of any dtype but `bool`.
    Sum,
    /// Of any dtype. NaN wins.
    Max,
    /// Of any dtype. NaN wins.
    Min,
    /// Of floats.
    SumOfSquares,
    /// The same as `f64`, which no square of a narrower float overflows.
    WideSumOfSquares,
    /// Of floats, without overflow. If the largest element is infinite, that is the result.
    LogSumExp,
}

impl Reduction {
    /// The dtype of the result, if this reduction takes `dtype`. Sums of 16-bit floats are `f32`.
    pub fn result(self, dtype: DType) -> Option<DType> {
        match self {
            Reduction::Max | Reduction::Min => Some(dtype),
            Reduction::Sum => (dtype != DType::Bool).then_some(dtype.widened()),
            Reduction::WideSumOfSquares => dtype.is_float().then_some(DType::F64),
            _ => dtype.is_float().then_some(dtype.widened()),
        }
    }

    /// The result for no elements.
    fn identity(self, dtype: DType) -> Scalar {
        match self {
            Reduction::Max if dtype == DType::Bool => Scalar::Int(0),
            Reduction::Sum | Reduction::SumOfSquares | Reduction::WideSumOfSquares => {
                Scalar::Int(0)
            }
            Reduction::Max | Reduction::LogSumExp => Scalar::Float(f64::NEG_INFINITY),
            Reduction::Min => Scalar::Float(f64::INFINITY),
        }
    }
}

impl Array {
    /// Folds the dimensions `dims`, given in increasing order, and drops them.
    pub fn reduce(&self, op: Reduction, dims: &[usize]) -> Result<Array> {
        let Some(dtype) = op.result(self.dtype) else {
            return Err(crate::Error::Invalid(format!("{op:?} is not defined on {self:?}")));
        };
        let ordered = dims.is_sorted_by(|a, b| a < b) && dims.iter().all(|&dim| dim < self.ndim());
        ensure!(ordered, "{dims:?} are not increasing dimensions of {self:?}");
        let kept: Dims = (0..self.ndim()).filter(|dim| !dims.contains(dim)).collect();
        let sizes = |dims: &[usize]| dims.iter().map(|&dim| self.shape[dim]).collect::<Dims>();
        let shape = sizes(&kept);
        if self.is_empty() {
            return Array::full(self.device(), dtype, &shape, op.identity(dtype));
        }
        // Bring the folded dimensions together, where the last of them is.
        let last = dims.last().copied().unwrap_or(0);
        let (outer, inner) = kept.split_at(kept.partition_point(|&dim| dim < last));
        let merged = [outer, dims, inner].map(|group| sizes(group).iter().product());
        let x = self.permute(&[outer, dims, inner].concat())?.reshape(&merged)?;
        let out_shape = [merged[0], merged[2]];
        x.compute(dtype, &out_shape, |backend, out| backend.reduce(op, &x, out))?.reshape(&shape)
    }

    /// The sum of the squares of all elements of at least one array of floats, as `f64`.
    pub fn sum_of_squares(arrays: &[Array]) -> Result<Array> {
        ensure!(!arrays.is_empty(), "there are no arrays to sum");
        let (first, op) = (&arrays[0], Reduction::WideSumOfSquares);
        arrays.iter().try_for_each(|it| first.expect(it, it.dtype, &it.shape))?;
        let is_plain = |it: &Array| it.dtype == DType::F32 && it.is_contiguous() && !it.is_empty();
        let (plain, others): (Vec<_>, Vec<_>) = arrays.iter().cloned().partition(is_plain);
        let together = (!plain.is_empty()).then(|| {
            first.compute(DType::F64, &[], |backend, out| backend.sum_of_squares(&plain, out))
        });
        let alone = others.iter().map(|it| it.reduce(op, &Dims::from_iter(0..it.ndim())));
        match &together.into_iter().chain(alone).collect::<Result<Vec<_>>>()?[..] {
            [only] => Ok(only.clone()),
            terms => Array::pack(terms)?.reduce(Reduction::Sum, &[0]),
        }
    }

    /// For each row of floats, its largest element and `log(sum(exp(x - largest)))`, along a last
    /// dimension of 2. Their sum is the log-sum-exp, in which a large offset would round the
    /// second away. That is NaN if the largest is +∞.
    pub fn normalizers(&self) -> Result<Array> {
        ensure!(self.dtype.is_float(), "a softmax is not defined on {self:?}");
        let (x, dtype, mut shape) = (self.rows()?, self.dtype.widened(), self.shape.clone());
        shape[self.ndim() - 1] = 2;
        if x.is_empty() {
            return Array::full(x.device(), dtype, &shape, Scalar::Float(f64::NEG_INFINITY));
        }
        x.compute(dtype, &[x.shape[0], 2], |backend, out| backend.normalizers(&x, out))?
            .reshape(&shape)
    }

    /// The running sums along one dimension, each including its own element.
    pub fn cumsum(&self, dim: usize) -> Result<Array> {
        ensure!(self.dtype != DType::Bool, "a running sum is not defined on {self:?}");
        let x = self.contiguous()?.around(dim)?;
        x.compute(x.dtype, &x.shape, |backend, out| backend.cumsum(&x, out))?.reshape(&self.shape)
    }

    /// The positions of the `k` largest elements along the last dimension, as `i64`: largest
    /// first, NaN above all, and the lowest position first in a tie.
    pub fn top_k(&self, k: usize) -> Result<Array> {
        let x = self.contiguous()?.rows()?;
        ensure!(k <= x.shape[1], "the rows of {self:?} have fewer than {k} elements");
        let mut shape = self.shape.clone();
        shape[self.ndim() - 1] = k;
        x.compute(DType::I64, &[x.shape[0], k], |backend, out| backend.top_k(&x, out))?
            .reshape(&shape)
    }

    /// The positions that put the last dimension in order, as `i64`. NaN is above all, and equal
    /// elements keep their order.
    pub fn argsort(&self, descending: bool) -> Result<Array> {
        let x = self.contiguous()?.rows()?;
        x.compute(DType::I64, &x.shape, |backend, out| backend.argsort(descending, &x, out))?
            .reshape(&self.shape)
    }
}
