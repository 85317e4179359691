//! cuBLASLt: `D = alpha op(A) op(B) + beta C + bias`, on batches of column-major matrices.

use std::ffi::{c_int, c_void};

use half::{bf16, f16};

use crate::driver::is_device_memory;
use crate::order::{Access, Marker};
use crate::{Status, create, destroy, refuse};

const INVALID_VALUE: Status = 7;
const NOT_SUPPORTED: Status = 15;

const R_32F: c_int = 0;
const R_64F: c_int = 1;
const R_16F: c_int = 2;
const R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const EPILOGUE_DEFAULT: u32 = 1;
const EPILOGUE_BIAS: u32 = 4;

struct Operation {
    compute: c_int,
    scale: c_int,
    transposed: [c_int; 2],
    epilogue: u32,
    bias: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct Layout {
    dtype: c_int,
    rows: usize,
    columns: usize,
    leading: usize,
    batch: i32,
    batch_stride: usize,
}

/// A preference, and the start of the algorithm that was chosen with it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Promises {
    alignments: [u32; 4],
    workspace_bytes: usize,
    reduction_schemes: u32,
}

/// Sets a field to an attribute's value, which must have the field's size.
unsafe fn set<T>(field: &mut T, value: *const c_void, bytes: usize) -> Status {
    if bytes != size_of::<T>() {
        return refuse(INVALID_VALUE, "an attribute has the wrong size");
    }
    // SAFETY: the caller passed this many bytes.
    *field = unsafe { value.cast::<T>().read_unaligned() };
    0
}

crate::export! {
    cublasLtGetProperty(which: c_int, out: &mut c_int) {
        *out = if which == 0 { 13 } else { 0 };
        0
    }
    cublasLtCreate(out: *mut *mut u8) { create(out, 0) }
    cublasLtDestroy(handle: *mut u8) { destroy(handle) }

    cublasLtMatmulDescCreate(out: *mut *mut Operation, compute: c_int, scale: c_int) {
        let epilogue = EPILOGUE_DEFAULT;
        create(out, Operation { compute, scale, transposed: [0; 2], epilogue, bias: 0 })
    }
    cublasLtMatmulDescDestroy(operation: *mut Operation) { destroy(operation) }
    cublasLtMatmulDescSetAttribute(
        operation: &mut Operation, attribute: c_int, value: *const c_void, bytes: usize
    ) {
        match attribute {
            3 => set(&mut operation.transposed[0], value, bytes),
            4 => set(&mut operation.transposed[1], value, bytes),
            7 => set(&mut operation.epilogue, value, bytes),
            8 => set(&mut operation.bias, value, bytes),
            _ => NOT_SUPPORTED,
        }
    }

    cublasLtMatrixLayoutCreate(
        out: *mut *mut Layout, dtype: c_int, rows: usize, columns: usize, leading: usize
    ) {
        create(out, Layout { dtype, rows, columns, leading, batch: 1, batch_stride: 0 })
    }
    cublasLtMatrixLayoutDestroy(layout: *mut Layout) { destroy(layout) }
    cublasLtMatrixLayoutSetAttribute(
        layout: &mut Layout, attribute: c_int, value: *const c_void, bytes: usize
    ) {
        match attribute {
            5 => set(&mut layout.batch, value, bytes),
            6 => set(&mut layout.batch_stride, value, bytes),
            _ => NOT_SUPPORTED,
        }
    }

    cublasLtMatmulPreferenceCreate(out: *mut *mut Promises) {
        create(out, Promises { alignments: [256; 4], workspace_bytes: 0, reduction_schemes: 7 })
    }
    cublasLtMatmulPreferenceDestroy(preference: *mut Promises) { destroy(preference) }
    cublasLtMatmulPreferenceSetAttribute(
        preference: &mut Promises, attribute: c_int, value: *const c_void, bytes: usize
    ) {
        match attribute {
            1 => set(&mut preference.workspace_bytes, value, bytes),
            3 => set(&mut preference.reduction_schemes, value, bytes),
            5..=8 => set(&mut preference.alignments[attribute as usize - 5], value, bytes),
            _ => NOT_SUPPORTED,
        }
    }

    cublasLtMatmulAlgoGetHeuristic(
        _handle: &u8, operation: &Operation, a: &Layout, b: &Layout, c: &Layout, d: &Layout,
        preference: &Promises, _wanted: c_int, results: *mut Promises, found: &mut c_int
    ) {
        if let Err(why) = check_shapes(operation, [*a, *b, *c, *d]) {
            return refuse(INVALID_VALUE, why);
        }
        results.write(*preference);
        *found = 1;
        0
    }

    cublasLtMatmul(
        _handle: &u8, operation: &Operation, alpha: usize, a: usize, of_a: &Layout, b: usize,
        of_b: &Layout, beta: usize, c: usize, of_c: &Layout, d: usize, of_d: &Layout,
        algorithm: &Promises, workspace: usize, workspace_bytes: usize, stream: &Marker
    ) {
        let (addresses, layouts) = ([a, b, c, d], [*of_a, *of_b, *of_c, *of_d]);
        let workspace_fits = workspace_bytes >= algorithm.workspace_bytes
            && workspace.is_multiple_of(256)
            && is_device_memory(workspace, workspace_bytes);
        let checked = require(stream.is_current(), "the stream is another GPU's")
            .and(require(workspace_fits, "the workspace is not as promised"))
            .and(check_shapes(operation, layouts))
            .and_then(|()| check_memory(operation, addresses, layouts, algorithm))
            .and_then(|()| stream.queue(&accesses(operation, addresses, layouts)));
        if let Err(why) = checked {
            return refuse(INVALID_VALUE, why);
        }
        let scales = [alpha, beta].map(|address| read(operation.scale, address, 0));
        multiply(operation, scales, addresses, layouts);
        0
    }
}

impl Layout {
    fn element_bytes(&self) -> usize {
        match self.dtype {
            R_64F => 8,
            R_32F => 4,
            _ => 2,
        }
    }

    fn shape(&self, transposed: c_int) -> [usize; 2] {
        if transposed == 0 { [self.rows, self.columns] } else { [self.columns, self.rows] }
    }

    /// The bytes from the first element to the end of the last.
    fn span(&self) -> usize {
        self.offset(self.batch as usize - 1, self.rows, self.columns - 1) * self.element_bytes()
    }

    fn offset(&self, batch: usize, row: usize, column: usize) -> usize {
        batch * self.batch_stride + column * self.leading + row
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn check_shapes(operation: &Operation, layouts: [Layout; 4]) -> Result<(), &'static str> {
    let [a, b, c, d] = layouts;
    let types = if d.dtype == R_64F { (COMPUTE_64F, R_64F) } else { (COMPUTE_32F, R_32F) };
    let rounds =
        (operation.compute, operation.scale, a.dtype) == (COMPUTE_32F_FAST_TF32, R_32F, R_32F);
    require(
        rounds || (operation.compute, operation.scale) == types,
        "the compute type does not fit",
    )?;
    require([R_64F, R_32F, R_16F, R_16BF].contains(&d.dtype), "the dtype is not a float")?;
    let widens = d.dtype == R_32F && [R_16F, R_16BF].contains(&a.dtype);
    let agree = a.dtype == b.dtype && c.dtype == d.dtype && (a.dtype == d.dtype || widens);
    require(agree, "the dtypes do not go together")?;
    for layout in layouts {
        require(layout.batch == d.batch, "the batches differ")?;
        require(layout.leading >= layout.rows, "a leading dimension is less than the rows")?;
    }
    let ([m, k], [depth, n]) = (a.shape(operation.transposed[0]), b.shape(operation.transposed[1]));
    require(k == depth && c.shape(0) == [m, n] && d.shape(0) == [m, n], "the shapes do not fit")?;
    require(m * n * k > 0 && d.batch > 0, "the product is empty")
}

fn check_memory(
    operation: &Operation,
    addresses: [usize; 4],
    layouts: [Layout; 4],
    promises: &Promises,
) -> Result<(), &'static str> {
    for ((address, x), alignment) in addresses.into_iter().zip(layouts).zip(promises.alignments) {
        require(is_device_memory(address, x.span()), "a matrix is outside the GPU's memory")?;
        require(address.is_multiple_of(alignment as usize), "a matrix is not aligned as promised")?;
    }
    let [_, _, c, d] = layouts;
    require(addresses[2] != addresses[3] || c == d, "C and D share memory but not a layout")?;
    let has_bias = is_device_memory(operation.bias, d.rows * d.element_bytes());
    let epilogue = operation.epilogue;
    require(epilogue == EPILOGUE_DEFAULT || epilogue == EPILOGUE_BIAS && has_bias, "no bias")
}

fn accesses(operation: &Operation, addresses: [usize; 4], layouts: [Layout; 4]) -> [Access; 5] {
    let [a, b, c, d] = [0, 1, 2, 3].map(|it| Access::reading(addresses[it], layouts[it].span()));
    let bias = if operation.epilogue == EPILOGUE_BIAS { layouts[3].rows } else { 0 };
    let bias = Access::reading(operation.bias, bias * layouts[3].element_bytes());
    [a, b, c, bias, Access { writes: true, ..d }]
}

/// The addresses must have passed [`check_memory`].
unsafe fn multiply(
    operation: &Operation,
    [alpha, beta]: [f64; 2],
    addresses: [usize; 4],
    layouts: [Layout; 4],
) {
    let d = layouts[3];
    let depth = layouts[0].shape(operation.transposed[0])[1];
    // SAFETY: the indices are within the layout.
    let element = |which: usize, batch, row, column| unsafe {
        read(layouts[which].dtype, addresses[which], layouts[which].offset(batch, row, column))
    };
    for batch in 0..d.batch as usize {
        // The rows of op(A) or the columns of op(B), one after another.
        let lines = |which: usize, count: usize| -> Vec<f64> {
            let are_columns = (operation.transposed[which] == 0) == (which == 1);
            (0..count * depth)
                .map(|at| (at / depth, at % depth))
                .map(|(line, k)| if are_columns { (k, line) } else { (line, k) })
                .map(|(row, column)| element(which, batch, row, column))
                .map(|x| if operation.compute == COMPUTE_32F_FAST_TF32 { to_tf32(x) } else { x })
                .collect()
        };
        let (rows, columns) = (lines(0, d.rows), lines(1, d.columns));
        for (j, column) in columns.chunks(depth).enumerate() {
            for (i, row) in rows.chunks(depth).enumerate() {
                let mut sum = alpha * row.iter().zip(column).map(|(x, y)| x * y).sum::<f64>();
                // C may hold anything if beta is 0.
                if beta != 0. {
                    sum += beta * element(2, batch, i, j);
                }
                // SAFETY: the indices are within D and the bias.
                unsafe {
                    if operation.epilogue == EPILOGUE_BIAS {
                        sum += read(d.dtype, operation.bias, i);
                    }
                    write(d.dtype, addresses[3], d.offset(batch, i, j), sum);
                }
            }
        }
    }
}

/// Keeps ten bits of the mantissa.
fn to_tf32(x: f64) -> f64 {
    let rounded = f32::from_bits((x as f32).to_bits().wrapping_add(0x1000) & !0x1fff);
    if x.is_nan() { x } else { rounded.into() }
}

unsafe fn read(dtype: c_int, address: usize, index: usize) -> f64 {
    // SAFETY: the caller vouches for the element.
    unsafe {
        match dtype {
            R_64F => *(address as *const f64).add(index),
            R_32F => (*(address as *const f32).add(index)).into(),
            R_16F => (*(address as *const f16).add(index)).into(),
            _ => (*(address as *const bf16).add(index)).into(),
        }
    }
}

unsafe fn write(dtype: c_int, address: usize, index: usize, value: f64) {
    // SAFETY: the caller vouches for the element.
    unsafe {
        match dtype {
            R_64F => *(address as *mut f64).add(index) = value,
            R_32F => *(address as *mut f32).add(index) = value as f32,
            R_16F => *(address as *mut f16).add(index) = f16::from_f64(value),
            _ => *(address as *mut bf16).add(index) = bf16::from_f64(value),
        }
    }
}
