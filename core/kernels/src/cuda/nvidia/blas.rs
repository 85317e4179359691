//! cuBLASLt, in its own terms: matrices are column-major.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as ComputeType, cublasLtEpilogue_t as Epilogue,
    cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Operation, cublasLtMatmulDescAttributes_t as OperationAttribute,
    cublasLtMatmulHeuristicResult_t as Heuristic, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute, cublasLtMatrixLayout_t as Layout,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
    cublasLtReductionScheme_t as ReductionScheme, cublasStatus_t, cudaDataType_t as Type,
    cudaStream_t,
};

use super::library::{Library, Status};
use super::stream::Stream;
use crate::{DType, Error, Result};

crate::nvidia_api! {
    CublasLt, sys, cublasStatus_t;
    cublasLtCreate(*mut Handle);
    cublasLtDestroy(Handle);
    cublasLtMatmulDescCreate(*mut Operation, ComputeType, Type);
    cublasLtMatmulDescSetAttribute(Operation, OperationAttribute, *const c_void, usize);
    cublasLtMatmulDescDestroy(Operation);
    cublasLtMatrixLayoutCreate(*mut Layout, Type, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(Layout, LayoutAttribute, *const c_void, usize);
    cublasLtMatrixLayoutDestroy(Layout);
    cublasLtMatmulPreferenceCreate(*mut Preference);
    cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceAttribute, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Preference);
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Operation, Layout, Layout, Layout, Layout, Preference, c_int, *mut Heuristic,
        *mut c_int
    );
    cublasLtMatmul(
        Handle, Operation, *const c_void, *const c_void, Layout, *const c_void, Layout,
        *const c_void, *const c_void, Layout, *mut c_void, Layout, *const Algorithm, *mut c_void,
        usize, cudaStream_t
    );
}

/// What NVIDIA recommends for Hopper, and more than older GPUs need.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
/// The cache of plans starts again at this size.
const MOST_PLANS: usize = 4096;
const NOT_SUPPORTED: Status = cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Status;

/// `D = A B + addend`, where A is `m` by `k` and B is `k` by `n`, for each of a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Gemm {
    /// The float type of C and D.
    pub dtype: DType,
    /// That of A and B: the same, or 16 bits for `f32`.
    pub factors: DType,
    /// Whether factors of `f32` may be rounded to TF32.
    pub tf32: bool,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// A, B, C and D. The last two are not transposed.
    pub operands: [Operand; 4],
    pub addend: Addend,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    /// Whether memory holds the transpose.
    pub transposed: bool,
    /// Elements from one stored column to the next.
    pub leading: usize,
    pub batch_stride: usize,
    /// Bytes to which every matrix of the batch is aligned.
    pub alignment: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Addend {
    None,
    /// The matrix C.
    Matrix,
    /// A dense vector of `m` elements at C's address, aligned to 16 bytes, for every column.
    Bias,
}

/// A handle, and the algorithm that it chose for each product so far.
pub(crate) struct Blas {
    handle: Owned<sys::cublasLtContext>,
    plans: HashMap<Gemm, Option<Plan>>,
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 4],
    algorithm: Algorithm,
}

impl Blas {
    /// Uses the current context, which must also be current for every product.
    pub(crate) fn new() -> Result<Blas> {
        let api = api()?;
        // SAFETY: it writes one handle.
        let handle = Owned::new(|out| unsafe { (api.cublasLtCreate)(out) }, api.cublasLtDestroy)?;
        Ok(Blas { handle, plans: HashMap::new() })
    }

    pub(crate) fn has_met(&self, gemm: &Gemm) -> bool {
        self.plans.contains_key(gemm)
    }

    /// Queues the product, or returns `false` if cuBLASLt has no algorithm for it.
    ///
    /// # Safety
    ///
    /// The addresses are of live memory that is as `gemm` describes, and the workspace has
    /// [`WORKSPACE_BYTES`] that only this stream uses.
    pub(crate) unsafe fn multiply(
        &mut self,
        gemm: &Gemm,
        [a, b, c, d]: [usize; 4],
        workspace: usize,
        stream: &Stream,
    ) -> Result<bool> {
        if !self.has_met(gemm) {
            if self.plans.len() >= MOST_PLANS {
                self.plans.clear();
            }
            self.plans.insert(*gemm, self.plan(gemm, c)?);
        }
        let Some(plan) = &self.plans[gemm] else { return Ok(false) };
        if gemm.addend == Addend::Bias {
            set_bias(&plan.operation, c)?;
        }
        let (singles, doubles) = ([0f32, 1.], [0f64, 1.]);
        let scalar = |value: usize| match gemm.dtype {
            DType::F64 => from_ref(&doubles[value]).cast(),
            _ => from_ref(&singles[value]).cast(),
        };
        let (beta, c) = if gemm.addend == Addend::Matrix { (1, c) } else { (0, d) };
        let [of_a, of_b, of_c, of_d] = plan.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the plan is for this product, and the caller vouches for the memory.
        let status = unsafe {
            (api()?.cublasLtMatmul)(
                self.handle.raw,
                plan.operation.raw,
                scalar(1),
                a as _,
                of_a,
                b as _,
                of_b,
                scalar(beta),
                c as _,
                of_c,
                d as _,
                of_d,
                &plan.algorithm,
                workspace as _,
                WORKSPACE_BYTES,
                stream.handle().cast(),
            )
        };
        if status == NOT_SUPPORTED {
            return Ok(false);
        }
        check(status).map(|()| true)
    }

    fn plan(&self, gemm: &Gemm, bias: usize) -> Result<Option<Plan>> {
        let (operation, preference) = (operation(gemm, bias)?, preference(gemm)?);
        let Gemm { m, n, k, operands: [a, b, c, d], .. } = *gemm;
        let layouts = [
            layout(gemm, gemm.factors, a, [m, k])?,
            layout(gemm, gemm.factors, b, [k, n])?,
            layout(gemm, gemm.dtype, c, [m, n])?,
            layout(gemm, gemm.dtype, d, [m, n])?,
        ];
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.raw);
        let (choose, handle) = (api()?.cublasLtMatmulAlgoGetHeuristic, self.handle.raw);
        // The result has a status too, so it is never read as a whole.
        let (mut result, mut found) = (MaybeUninit::<Heuristic>::zeroed(), 0);
        let best = result.as_mut_ptr();
        // SAFETY: the descriptors are alive, and there is room for the one result asked for.
        let status = unsafe {
            choose(handle, operation.raw, a, b, c, d, preference.raw, 1, best, &mut found)
        };
        if status != NOT_SUPPORTED {
            check(status)?;
        }
        // SAFETY: an algorithm is a few integers, and these are initialised.
        Ok((found > 0).then_some(Plan { operation, layouts, algorithm: unsafe { (*best).algo } }))
    }
}

fn operation(gemm: &Gemm, bias: usize) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    use OperationAttribute::*;
    let api = api()?;
    // These compute types rule out sums of 16-bit floats in their own type.
    let (compute, scale) = match gemm.dtype {
        DType::F64 => (ComputeType::CUBLAS_COMPUTE_64F, Type::CUDA_R_64F),
        _ if gemm.tf32 => (ComputeType::CUBLAS_COMPUTE_32F_FAST_TF32, Type::CUDA_R_32F),
        _ => (ComputeType::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F),
    };
    // SAFETY: it writes one handle.
    let create = |out| unsafe { (api.cublasLtMatmulDescCreate)(out, compute, scale) };
    let operation = Owned::new(create, api.cublasLtMatmulDescDestroy)?;
    let set = api.cublasLtMatmulDescSetAttribute;
    operation.set(set, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(gemm.operands[0].transposed))?;
    operation.set(set, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(gemm.operands[1].transposed))?;
    if gemm.addend == Addend::Bias {
        operation.set(set, CUBLASLT_MATMUL_DESC_EPILOGUE, Epilogue::CUBLASLT_EPILOGUE_BIAS)?;
        set_bias(&operation, bias)?;
    }
    Ok(operation)
}

fn set_bias(operation: &Owned<sys::cublasLtMatmulDescOpaque_t>, address: usize) -> Result<()> {
    let attribute = OperationAttribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
    operation.set(api()?.cublasLtMatmulDescSetAttribute, attribute, address)
}

fn layout(
    gemm: &Gemm,
    dtype: DType,
    operand: Operand,
    [rows, columns]: [usize; 2],
) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    use LayoutAttribute::*;
    let api = api()?;
    let dtype = match dtype {
        DType::F64 => Type::CUDA_R_64F,
        DType::F16 => Type::CUDA_R_16F,
        DType::BF16 => Type::CUDA_R_16BF,
        _ => Type::CUDA_R_32F,
    };
    let (rows, columns) = if operand.transposed { (columns, rows) } else { (rows, columns) };
    let (rows, columns, leading) = (rows as u64, columns as u64, operand.leading as i64);
    // SAFETY: it writes one handle.
    let create =
        |out| unsafe { (api.cublasLtMatrixLayoutCreate)(out, dtype, rows, columns, leading) };
    let layout = Owned::new(create, api.cublasLtMatrixLayoutDestroy)?;
    let set = api.cublasLtMatrixLayoutSetAttribute;
    layout.set(set, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm.batch as i32)?;
    layout.set(set, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride as i64)?;
    Ok(layout)
}

fn preference(gemm: &Gemm) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    use PreferenceAttribute::*;
    let api = api()?;
    // SAFETY: it writes one handle.
    let create = |out| unsafe { (api.cublasLtMatmulPreferenceCreate)(out) };
    let preference = Owned::new(create, api.cublasLtMatmulPreferenceDestroy)?;
    let set = api.cublasLtMatmulPreferenceSetAttribute;
    preference.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
    // An algorithm that splits k must keep its partial sums wide too.
    let wide = ReductionScheme::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    preference.set(set, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, wide)?;
    let alignments = [
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    ];
    for (attribute, operand) in alignments.into_iter().zip(gemm.operands) {
        preference.set(set, attribute, operand.alignment)?;
    }
    Ok(preference)
}

/// A handle or descriptor, with the function that destroys it.
struct Owned<T> {
    raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> Status,
}

// SAFETY: cuBLASLt's objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> Status,
        destroy: unsafe extern "C" fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw)).map(|()| Owned { raw, destroy })
    }

    fn set<A, V>(
        &self,
        setter: unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> Status,
        attribute: A,
        value: V,
    ) -> Result<()> {
        // SAFETY: the setter copies the value, and refuses one of the wrong size.
        check(unsafe { setter(self.raw, attribute, from_ref(&value).cast(), size_of::<V>()) })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is not used again, and queued work does not refer to it.
        unsafe { (self.destroy)(self.raw) };
    }
}

fn check(status: Status) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Device(format!("cuBLASLt failed: {}", Library::CublasLt.explain(status)))),
    }
}
