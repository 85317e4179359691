use std::ops::Range;

use crate::error::ensure;
use crate::{Array, DType, Device, Dims, Result, Scalar};

/// New values for a box of an array.
pub struct Patch {
    /// The box.
    pub ranges: Vec<Range<usize>>,
    /// Along dimension `d`, only every `steps[d]`-th index is written. Those left out are 1.
    pub steps: Dims,
    /// It broadcasts to those indices.
    pub source: Array,
}

impl Array {
    /// A contiguous array with `value` in every element.
    pub fn full(device: &Device, dtype: DType, shape: &[usize], value: Scalar) -> Result<Array> {
        let out = Array::scratch(device, dtype, shape)?;
        if !out.is_empty() {
            device.0.fill(value, &out)?;
        }
        Ok(out)
    }

    /// A contiguous array of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Array> {
        Array::full(device, dtype, shape, Scalar::Int(0))
    }

    /// The integers in `range`, as `i64`.
    pub fn iota(device: &Device, range: Range<usize>) -> Result<Array> {
        let out = Array::scratch(device, DType::I64, &[range.len()])?;
        if !out.is_empty() {
            device.0.iota(range.start as i64, &out)?;
        }
        Ok(out)
    }

    /// Converts the elements as [`Element::from_scalar`](crate::Element::from_scalar) does.
    pub fn cast(&self, dtype: DType) -> Result<Array> {
        if dtype == self.dtype { Ok(self.clone()) } else { self.copied(dtype) }
    }

    /// This array if it is contiguous, or else a contiguous copy.
    pub fn contiguous(&self) -> Result<Array> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copied(self.dtype) }
    }

    /// A copy with the order along one dimension reversed.
    pub fn flip(&self, dim: usize) -> Result<Array> {
        ensure!(dim < self.ndim(), "{self:?} has no dimension {dim}");
        self.reversed(dim).copied(self.dtype)
    }

    /// Overwrites a box with `source`, which broadcasts to it. In place, if nothing else shares
    /// the buffer.
    pub fn write(self, ranges: &[Range<usize>], source: &Array) -> Result<Array> {
        self.write_all(&[Patch {
            ranges: ranges.into(),
            steps: Dims::new(),
            source: source.clone(),
        }])
    }

    /// As [`write`](Array::write), for several patches that do not overlap.
    pub fn write_all(self, patches: &[Patch]) -> Result<Array> {
        let out = self.into_writable()?;
        let pair = |Patch { ranges, steps, source }: &Patch| {
            let stepped = |view: Array, (dim, &step)| view.step_by(dim, step);
            let target = steps.iter().enumerate().try_fold(out.region(ranges)?, stepped)?;
            let source = source.broadcast_to(target.shape())?;
            out.expect(&source, out.dtype, target.shape()).map(|()| [source, target])
        };
        out.copy_all(patches.iter().map(pair).collect::<Result<_>>()?)?;
        Ok(out)
    }

    /// The elements of at least one array, in row-major order, as one vector.
    pub fn pack(parts: &[Array]) -> Result<Array> {
        ensure!(!parts.is_empty(), "there are no arrays to pack");
        if let [only] = parts {
            return only.flatten();
        }
        let total = parts.iter().map(Array::len).sum();
        let (flat, mut end) = (Array::scratch(parts[0].device(), parts[0].dtype, &[total])?, 0);
        let pair = |part: &Array| {
            flat.expect(part, flat.dtype, part.shape())?;
            end += part.len();
            Ok([part.clone(), flat.narrow(0, end - part.len()..end)?.reshape(part.shape())?])
        };
        flat.copy_all(parts.iter().map(pair).collect::<Result<_>>()?)?;
        Ok(flat)
    }

    /// A copy of each array in its other dtype. All are on one device.
    pub fn cast_all(casts: &[(Array, DType)]) -> Result<Vec<Array>> {
        let Some((first, _)) = casts.first() else { return Ok(Vec::new()) };
        let pair = |(source, dtype): &(Array, DType)| {
            first.expect(source, source.dtype, source.shape())?;
            Ok([source.clone(), Array::scratch(first.device(), *dtype, source.shape())?])
        };
        let pairs = casts.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let outs = pairs.iter().map(|[_, out]| out.clone()).collect();
        first.copy_all(pairs).map(|()| outs)
    }

    fn copy_all(&self, mut pairs: Vec<[Array; 2]>) -> Result<()> {
        pairs.retain(|[_, out]| !out.is_empty());
        self.backend().copies(&pairs)
    }

    pub(crate) fn copied(&self, dtype: DType) -> Result<Array> {
        self.compute(dtype, &self.shape, |backend, out| backend.copy(self, out))
    }
}
