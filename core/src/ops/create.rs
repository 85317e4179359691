//! Tensors from nothing. Each rank makes only its own piece.

use std::sync::Arc;

use oarlock_kernels::{Array, Distribution, Scalar};

use super::random::{shuffled, stream};
use super::{Local, Op};
use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::{apply_on, attribute};
use crate::spmd::layout::Placements;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::tensor::symbolic::{Binder, SymInt, SymShape};
use crate::{DType, Element, Int, Key, Layout, Result, Sizes, Tensor};

impl Layout {
    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(&self, shape: impl Sizes, dtype: DType) -> Result<Tensor> {
        self.create("zeros", dtype, shape, Contents::Constant(Scalar::Int(0)))
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(&self, shape: impl Sizes, dtype: DType) -> Result<Tensor> {
        self.create("ones", dtype, shape, Contents::Constant(Scalar::Int(1)))
    }

    /// A tensor with `value` in every element.
    #[track_caller]
    pub fn full<T: Element>(&self, shape: impl Sizes, value: T) -> Result<Tensor> {
        self.filled(shape, T::DTYPE, value.into())
    }

    /// The integers from 0 up to `end`, as `i64`.
    #[track_caller]
    pub fn arange(&self, end: impl Into<Int>) -> Result<Tensor> {
        self.create("arange", DType::I64, (end.into(),), Contents::Indices)
    }

    /// `f32` values drawn evenly from `0.0..1.0`. They do not depend on the layout.
    #[track_caller]
    pub fn uniform(&self, key: Key, shape: impl Sizes) -> Result<Tensor> {
        let contents = Contents::Random(Distribution::Uniform, key);
        self.create("uniform", DType::F32, shape, contents)
    }

    /// `f32` values with mean 0 and variance 1. They do not depend on the layout.
    #[track_caller]
    pub fn normal(&self, key: Key, shape: impl Sizes) -> Result<Tensor> {
        let contents = Contents::Random(Distribution::Normal, key);
        self.create("normal", DType::F32, shape, contents)
    }

    /// `i64` values drawn evenly from `low..high`. They do not depend on the layout.
    #[track_caller]
    pub fn randint(
        &self,
        key: Key,
        shape: impl Sizes,
        low: impl Into<Int>,
        high: impl Into<Int>,
    ) -> Result<Tensor> {
        attribute(self.mesh.world(), "randint", [].into_iter(), || {
            let (sizes, ends) = (shape.extents()?, [low.into().sym_int()?, high.into().sym_int()?]);
            let count = SymInt::compute(&self.mesh, "range_length", &ends, |it| {
                let (range, (count, overflows)) = (it[0]..it[1], it[1].overflowing_sub(it[0]));
                ensure!(!range.is_empty(), "the range {range:?} is empty");
                ensure!(!overflows, "the range {range:?} has more than {} values", i64::MAX);
                Ok(count)
            })?;
            // The remainders of only 32 bits would favour the start of a long range.
            let [upper, lower] = key.split().map(|key| {
                let contents = Contents::Random(Distribution::Bits, key);
                self.summed().create("randint", DType::I64, sizes.clone(), contents)
            });
            let bits = ((upper? * (1i64 << 32))? + lower)?;
            let [count, low] = [count, ends[0]].map(|it| Int::of(it, &self.mesh));
            (bits.rem(count)? + low)?.moved(&self.placements)
        })
    }

    /// The integers from 0 up to `len` in a random order, as `i64`. It does not depend on the
    /// layout.
    #[doc(alias("randperm", "shuffle"))]
    #[track_caller]
    pub fn permutation(&self, key: Key, len: impl Into<Int>) -> Result<Tensor> {
        self.create("permutation", DType::I64, (len.into(),), Contents::Shuffled(key))
    }

    #[track_caller]
    pub(super) fn filled(&self, shape: impl Sizes, dtype: DType, value: Scalar) -> Result<Tensor> {
        self.create("full", dtype, shape, Contents::Constant(value))
    }

    #[track_caller]
    fn create(
        &self,
        name: &'static str,
        dtype: DType,
        sizes: impl Sizes,
        contents: Contents,
    ) -> Result<Tensor> {
        attribute(self.mesh.world(), name, [].into_iter(), || {
            let (sizes, contents) =
                (sizes.extents()?, contents.with_key(|key| key.here(&self.mesh))?);
            self.check(&Type::new(dtype, sizes.outline()))?;
            let op = Create { dtype, sizes, placements: self.summed().placements, contents };
            apply_on(&self.mesh, Arc::new(op), Vec::new())?.swap_remove(0).moved(&self.placements)
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
struct Create {
    dtype: DType,
    sizes: SymShape,
    placements: Placements,
    contents: Contents,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Contents {
    Constant(Scalar),
    Indices,
    Random(Distribution, Key),
    Shuffled(Key),
}

impl Contents {
    fn with_key(self, change: impl FnOnce(Key) -> Result<Key>) -> Result<Contents> {
        Ok(match self {
            Contents::Random(distribution, key) => Contents::Random(distribution, change(key)?),
            Contents::Shuffled(key) => Contents::Shuffled(change(key)?),
            Contents::Constant(_) | Contents::Indices => self,
        })
    }
}

impl Op for Create {
    fn name(&self) -> &'static str {
        match self.contents {
            Contents::Constant(_) => "full",
            Contents::Indices => "arange",
            Contents::Random(..) => "random",
            Contents::Shuffled(_) => "permutation",
        }
    }

    fn attributes(&self) -> String {
        match self.contents {
            Contents::Constant(value) => value.to_f64().to_string(),
            Contents::Random(distribution, _) => format!("{distribution:?}").to_lowercase(),
            Contents::Indices | Contents::Shuffled(_) => String::new(),
        }
    }

    fn key(&self) -> Option<Key> {
        if let Contents::Random(_, key) = self.contents { Some(key) } else { None }
    }

    fn rekeyed(&self, key: Key) -> Option<Arc<dyn Op>> {
        let contents = self.contents.with_key(|_| Ok(key)).ok()?;
        Some(Arc::new(Create { contents, ..self.clone() }))
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        let (sizes, contents) =
            (self.sizes.bound(bind)?, self.contents.with_key(|key| key.bound(bind))?);
        Ok(Some(Arc::new(Create { sizes, contents, placements: self.placements.clone(), ..*self })))
    }

    fn reads_position(&self, _: &[&Type], _: usize, _: usize) -> bool {
        matches!(self.contents, Contents::Indices | Contents::Shuffled(_))
    }

    fn on_rows(&self, _: &[&Type], rows: RowRange) -> Option<Arc<dyn Op>> {
        let contents = self.contents.with_key(|key| Ok(key.on_rows(rows))).ok()?;
        Some(Arc::new(Create { sizes: self.sizes.on_rows(rows), contents, ..self.clone() }))
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![self.sizes.typed(self.dtype)])
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::fixed(&self.placements)
    }

    fn fold(&self, _: &[Scalar]) -> Option<Scalar> {
        if let Contents::Constant(value) = self.contents { Some(value) } else { None }
    }

    fn run(&self, local: &Local, _: Vec<Array>) -> Result<Vec<Array>> {
        let (device, result) = (local.device(), &local.results[0]);
        let (region, shape) = (result.region(), result.local_shape());
        Ok(vec![match self.contents {
            Contents::Constant(value) => Array::full(device, self.dtype, &shape, value)?,
            Contents::Indices => Array::iota(device, region[0].clone())?,
            Contents::Random(distribution, key) => Array::random(
                device,
                distribution,
                &stream(key, &result.ty.shape, &region)?,
                &shape,
            )?,
            Contents::Shuffled(key) => {
                // The allocator refuses what does not fit, where a `Vec` would abort.
                let mut piece: Vec<i64> = Array::iota(device, region[0].clone())?.to_vec()?;
                let (seed, len) = (key.seed()?, result.ty.shape[0] as u64);
                piece.iter_mut().for_each(|it| *it = shuffled(seed, *it as u64, len) as i64);
                Array::from_slice(device, &piece, &shape)?
            }
        }])
    }
}
