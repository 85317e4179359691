//! Tensors from nothing. Each rank makes only its own piece.

use std::sync::Arc;

use oarlock_kernels::{Array, Distribution, Scalar};

use super::random::{shuffled, stream};
use super::{Local, Op};
use crate::apply::{apply_on, attribute};
use crate::layout::Placements;
use crate::shape::Type;
use crate::spmd::rule::Rule;
use crate::{DType, Element, Key, Layout, Result, Shape, Tensor};

impl Layout {
    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.create("zeros", Type::new(dtype, shape), Contents::Constant(Scalar::Int(0)))
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.create("ones", Type::new(dtype, shape), Contents::Constant(Scalar::Int(1)))
    }

    /// A tensor with `value` in every element.
    #[track_caller]
    pub fn full<T: Element>(&self, shape: impl Into<Shape>, value: T) -> Result<Tensor> {
        self.filled(shape, T::DTYPE, value.into())
    }

    /// The integers from 0 up to `end`, as `i64`.
    #[track_caller]
    pub fn arange(&self, end: usize) -> Result<Tensor> {
        self.create("arange", Type::new(DType::I64, [end]), Contents::Indices)
    }

    /// `f32` values drawn evenly from `0.0..1.0`. They do not depend on the layout.
    #[track_caller]
    pub fn uniform(&self, key: Key, shape: impl Into<Shape>) -> Result<Tensor> {
        let contents = Contents::Random(Distribution::Uniform, key);
        self.create("uniform", Type::new(DType::F32, shape), contents)
    }

    /// `f32` values with mean 0 and variance 1. They do not depend on the layout.
    #[track_caller]
    pub fn normal(&self, key: Key, shape: impl Into<Shape>) -> Result<Tensor> {
        let contents = Contents::Random(Distribution::Normal, key);
        self.create("normal", Type::new(DType::F32, shape), contents)
    }

    /// The integers from 0 up to `len` in a random order, as `i64`. It does not depend on the
    /// layout.
    #[doc(alias("randperm", "shuffle"))]
    #[track_caller]
    pub fn permutation(&self, key: Key, len: usize) -> Result<Tensor> {
        attribute(self.mesh.world(), "permutation", [].into_iter(), || {
            self.from_fn([len], |region| {
                // The allocator refuses what does not fit, where a `Vec` would abort.
                let mut piece =
                    Array::iota(self.mesh.world().device(), region[0].clone())?.to_vec()?;
                piece
                    .iter_mut()
                    .for_each(|it: &mut i64| *it = shuffled(key, *it as u64, len as u64) as i64);
                Ok(piece)
            })
        })
    }

    #[track_caller]
    pub(super) fn filled(
        &self,
        shape: impl Into<Shape>,
        dtype: DType,
        value: Scalar,
    ) -> Result<Tensor> {
        self.create("full", Type::new(dtype, shape), Contents::Constant(value))
    }

    #[track_caller]
    fn create(&self, name: &'static str, ty: Type, contents: Contents) -> Result<Tensor> {
        attribute(self.mesh.world(), name, [].into_iter(), || {
            self.check(&ty)?;
            let op = Create { ty, placements: self.summed().placements, contents };
            apply_on(&self.mesh, Arc::new(op), Vec::new())?.swap_remove(0).moved(&self.placements)
        })
    }
}

struct Create {
    ty: Type,
    placements: Placements,
    contents: Contents,
}

enum Contents {
    Constant(Scalar),
    Indices,
    Random(Distribution, Key),
}

impl Op for Create {
    fn name(&self) -> &'static str {
        "create"
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![self.ty.clone()])
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::fixed(&self.placements)
    }

    fn run(&self, local: &Local, _: Vec<Array>) -> Result<Vec<Array>> {
        let (device, result) = (local.device(), &local.results[0]);
        let (region, shape) = (result.region(), result.local_shape());
        Ok(vec![match self.contents {
            Contents::Constant(value) => Array::full(device, self.ty.dtype, &shape, value)?,
            Contents::Indices => Array::iota(device, region[0].clone())?,
            Contents::Random(distribution, key) => {
                Array::random(device, distribution, &stream(key, &self.ty.shape, &region), &shape)?
            }
        }])
    }
}
