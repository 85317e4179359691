//! Reductions, running sums, ranks and sorting.

use super::{THREADS, WARP, pack, table};
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::cuda::gpu::{COUNTERS, parameters};
use crate::cuda::nvidia::driver::Grid;
use crate::{Array, DType, Reduction, Result};

static REDUCE: Unit = unit!("table", "reduce");
static ORDER: Unit = unit!("order");

/// Lines are cut into parts until each multiprocessor has this many blocks.
const BLOCKS_EACH: usize = 4;
/// A thread folds at least this many packs before a line is cut.
const LEAST_PACKS: usize = 16;
/// As in `meet`, in `reduce.cu`.
const MOST_FOLD_WORDS: usize = 16;
/// The elements whose squares one block sums.
const SQUARED_SPAN: usize = 1 << 15;

/// `out` may have any dtype, to which the results are converted.
pub(crate) fn reduce(gpu: &Gpu, op: Reduction, x: &Array, out: &Array) -> Result<()> {
    let ([outer, n, inner], pack) = ([0, 1, 2].map(|dim| x.shape[dim]), pack(x.dtype));
    let by_columns = inner >= pack && x.strides[2] == 1;
    let (width, step) = if by_columns {
        // Eight packs are a cache line. Blocks are no taller than short lines can keep busy.
        let tallest = n.div_ceil(4).next_power_of_two().min(THREADS / 8);
        let width = inner.div_ceil(pack).next_power_of_two().min(THREADS / tallest);
        (width, THREADS / width)
    } else {
        let width = threads_for_line(n, x.dtype);
        (width, width * pack)
    };
    let grid = |parts: usize| match by_columns {
        true => {
            Grid { blocks: outer * parts * inner.div_ceil(width * pack), ..Grid::of_rows(1, width) }
        }
        false => Grid::of_rows(outer * parts * inner, width),
    };
    let wanted = ((gpu.info().multiprocessors * BLOCKS_EACH).min(COUNTERS) / grid(1).blocks).max(1);
    let part_length = n.div_ceil(wanted).max(LEAST_PACKS * step).next_multiple_of(step);
    let parts = n.div_ceil(part_length);

    let strides = [0, 1, 2].map(|dim| x.strides[dim] as usize);
    let extent = [outer, n, inner, strides[0], strides[1], strides[2], parts, part_length];
    let (grid, from) = (grid(parts), x.address());
    if by_columns {
        let words = if parts > 1 { grid.blocks * width * MOST_FOLD_WORDS } else { 0 };
        let words = Array::scratch(x.device(), DType::I32, &[words])?;
        let (kernel, meeting) =
            (reduce_kernel(op, true, x.dtype, out.dtype), [gpu.counters(), words.address()]);
        // SAFETY: the extent is that of `x`, and `out` has an element for each line. With several
        // parts, each column of each block has its words, and each meeting a counter.
        return unsafe {
            gpu.launch(&kernel, grid, parameters![extent, from, out.address(), meeting])
        };
    }
    let mut results = out.clone();
    if parts > 1 {
        let dtype = op.result(x.dtype).unwrap_or(x.dtype);
        results = Array::scratch(x.device(), dtype, &[outer, parts, inner])?;
    }
    let kernel = reduce_kernel(op, false, x.dtype, results.dtype);
    // SAFETY: the extent is that of `x`, and `results` has an element for each part of each line.
    unsafe { gpu.launch(&kernel, grid, parameters![extent, from, results.address()]) }?;
    match op {
        _ if parts == 1 => Ok(()),
        Reduction::SumOfSquares | Reduction::WideSumOfSquares => {
            reduce(gpu, Reduction::Sum, &results, out)
        }
        _ => reduce(gpu, op, &results, out),
    }
}

pub(crate) fn sum_of_squares_of_all(gpu: &Gpu, arrays: &[Array], out: &Array) -> Result<()> {
    let blocks = |array: &Array| array.len().div_ceil(SQUARED_SPAN);
    let sums = Array::scratch(out.device(), DType::F64, &[1, arrays.iter().map(blocks).sum(), 1])?;
    let jobs = arrays.iter().scan(sums.address(), |next, array| {
        let own = std::mem::replace(next, *next + blocks(array) * size_of::<f64>());
        Some((blocks(array), [array.address(), array.len(), own]))
    });
    // SAFETY: each job is a `Squared` of a contiguous array, with a sum for each of its blocks.
    unsafe { table::launch(gpu, &sum_squares_kernel(), &Vec::from_iter(jobs)) }?;
    reduce(gpu, Reduction::Sum, &sums, out)
}

pub(crate) fn normalizers(gpu: &Gpu, x: &Array, out: &Array) -> Result<()> {
    let (rows, n) = (x.shape[0], x.shape[1]);
    let lines = [rows, n, x.strides[0] as usize, x.strides[1] as usize];
    let (kernel, grid) =
        (normalizers_kernel(x.dtype), Grid::of_rows(rows, threads_for_line(n, x.dtype)));
    // SAFETY: the lines are those of `x`, and `out` has two elements for each.
    unsafe { gpu.launch(&kernel, grid, parameters![lines, x.address(), out.address()]) }
}

/// How many threads share a line in `fold_line`.
fn threads_for_line(n: usize, dtype: DType) -> usize {
    n.div_ceil(2 * pack(dtype)).next_power_of_two().min(THREADS)
}

pub(crate) fn cumsum(gpu: &Gpu, x: &Array, out: &Array) -> Result<()> {
    let (n, inner) = (x.shape[1], x.shape[2]);
    // Neighbouring threads take neighbouring lines if those are neighbours in memory.
    let widest = if inner < WARP { WARP } else { 1 };
    let (lines, width) = (x.len() / n, n.div_ceil(pack(x.dtype)).next_power_of_two().min(widest));
    let (kernel, grid) = (cumsum_kernel(x.dtype), Grid::of_rows(lines, width));
    // SAFETY: both arrays are contiguous, with these sizes.
    unsafe { gpu.launch(&kernel, grid, parameters![lines, n, inner, x.address(), out.address()]) }
}

pub(crate) fn top_k(gpu: &Gpu, x: &Array, out: &Array) -> Result<()> {
    let (rows, n, k) = (x.shape[0], x.shape[1], out.shape[1]);
    let (kernel, grid) = (top_k_kernel(x.dtype), Grid::of_threads(x.len()));
    // SAFETY: both arrays are contiguous, with these sizes.
    unsafe { gpu.launch(&kernel, grid, parameters![rows, n, k, x.address(), out.address()]) }
}

pub(crate) fn argsort(gpu: &Gpu, descending: bool, x: &Array, out: &Array) -> Result<()> {
    let (rows, n, descending) = (x.shape[0], x.shape[1], i64::from(descending));
    let (kernel, spare) =
        (merge_runs_kernel(x.dtype), Array::scratch(x.device(), DType::I64, &x.shape)?);
    let passes = n.next_power_of_two().ilog2().max(1);
    for pass in 0..passes {
        // The passes go back and forth between two arrays, and the last writes `out`.
        let [from, to] = if (passes - pass) % 2 == 1 { [&spare, out] } else { [out, &spare] };
        let ([x, from, to], run) = ([x, from, to].map(Array::address), 1usize << pass);
        let grid = Grid::of_threads(rows * n);
        // SAFETY: all three arrays are contiguous, with these sizes, and the pass before has
        // filled `from` with positions below `n`.
        unsafe { gpu.launch(&kernel, grid, parameters![rows, n, run, descending, x, from, to]) }?;
    }
    Ok(())
}

pub(super) fn reduce_kernel(op: Reduction, by_columns: bool, from: DType, to: DType) -> Kernel {
    let by = if by_columns { "columns" } else { "rows" };
    Kernel::new(&REDUCE, format!("reduce_{by}<{op:?}<{from}>, {from}, {to}>"))
}

pub(super) fn sum_squares_kernel() -> Kernel {
    Kernel::new(&REDUCE, format!("sum_squares<{SQUARED_SPAN}>"))
}

pub(super) fn normalizers_kernel(dtype: DType) -> Kernel {
    Kernel::new(&REDUCE, format!("normalizers<{dtype}>"))
}

pub(super) fn cumsum_kernel(dtype: DType) -> Kernel {
    Kernel::new(&ORDER, format!("cumsum<{dtype}>"))
}

pub(super) fn top_k_kernel(dtype: DType) -> Kernel {
    Kernel::new(&ORDER, format!("top_k<{dtype}>"))
}

pub(super) fn merge_runs_kernel(dtype: DType) -> Kernel {
    Kernel::new(&ORDER, format!("merge_runs<{dtype}>"))
}
