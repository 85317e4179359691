//! Layer and RMS norm.

use super::reduce::reduce;
use super::{THREADS, WARP, pack};
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::driver::Grid;
use crate::ops::Residual;
use crate::{Array, DType, Norm, Reduction, Result, Stream};

static NORM: Unit = unit!("philox", "norm");

/// The most packs of a row that a thread keeps in registers.
const MOST_HELD: usize = 4;
/// The gradient also keeps two sums for each element, so it holds fewer packs where it can.
const HELD_FOR_GRADIENT: usize = 3;

pub(crate) fn forward(
    gpu: &Gpu,
    norm: Norm,
    x: &Array,
    residual: Option<Residual>,
    weight: &Array,
    bias: Option<&Array>,
    out: &Array,
) -> Result<()> {
    let (branch, sum) = residual.map(|it| (it.branch, it.sum)).unzip();
    let addresses = addresses([Some(x), Some(weight), bias, Some(out), branch, sum]);
    let (shape, (kernel, grid)) =
        (Shape::new(norm, x), plan("norm", [x, weight], MOST_HELD, &addresses));
    let [x, weight, bias, out, branch, sum] = addresses;
    let mut added = Added { branch, sum, positions: 1, ..Added::default() };
    if let Some((dropout, positions)) = residual.and_then(|it| it.dropout) {
        let Stream { key, origin, ref strides } = dropout.stream;
        let (threshold, strides) = (dropout.threshold().into(), [strides[0], strides[1]]);
        added =
            Added { key, threshold, origin, positions, strides, scale: dropout.scale(), ..added };
    }
    // SAFETY: the arrays are contiguous, with this shape.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, added, weight, bias, out]) }
}

pub(crate) fn backward(
    gpu: &Gpu,
    norm: Norm,
    [x, weight, dy]: [&Array; 3],
    addend: Option<&Array>,
    [dx, of_parameters]: [&Array; 2],
) -> Result<()> {
    let addresses = addresses([Some(x), Some(weight), Some(dy), addend, Some(dx)]);
    let shape = Shape::new(norm, x);
    let (kernel, mut grid) = plan("norm_grad", [x, weight], HELD_FOR_GRADIENT, &addresses);
    grid.blocks = grid.blocks.min(gpu.resident_blocks(&kernel, grid.threads.iter().product())?);
    let partial = Array::scratch(x.device(), DType::F32, &[2, grid.blocks, shape.width])?;
    let ([x, weight, dy, addend, dx], sums) = (addresses, partial.address());
    // SAFETY: the arrays are contiguous, with this shape, and `partial` has rows for each block.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, weight, dy, addend, dx, sums]) }?;
    reduce(gpu, Reduction::Sum, &partial, of_parameters)
}

/// Null for those that are absent.
fn addresses<const N: usize>(arrays: [Option<&Array>; N]) -> [usize; N] {
    arrays.map(|it| it.map_or(0, Array::address))
}

pub(super) fn kernel(name: &str, [dtype, weight]: [DType; 2], held: usize, whole: bool) -> Kernel {
    Kernel::new(&NORM, format!("{name}<Row<{dtype}, {held}, {whole}>, {weight}>"))
}

/// Gives each row enough threads that each holds at most `wanted` packs, if a block has so many.
fn plan(
    name: &str,
    [x, weight]: [&Array; 2],
    wanted: usize,
    addresses: &[usize],
) -> (Kernel, Grid) {
    let (rows, width, pack) = (x.shape[0], x.shape[1], pack(x.dtype));
    let packs = width.div_ceil(pack);
    let threads = match packs {
        ..WARP => packs.next_power_of_two(),
        _ => packs.div_ceil(wanted).next_multiple_of(WARP).min(THREADS),
    };
    let held = Some(packs.div_ceil(threads)).filter(|&held| held <= MOST_HELD).unwrap_or(0);
    let whole = threads * held * pack == width && addresses.iter().all(|at| at.is_multiple_of(16));
    (kernel(name, [x.dtype, weight.dtype], held, whole), Grid::of_rows(rows, threads))
}

/// `Residual` in `norm.cu`.
#[derive(Default)]
#[repr(C)]
struct Added {
    branch: usize,
    sum: usize,
    key: u64,
    threshold: u64,
    origin: u64,
    positions: usize,
    strides: [usize; 2],
    scale: f64,
}

/// `NormShape` in `norm.cu`.
#[repr(C)]
struct Shape {
    rows: usize,
    width: usize,
    centered: usize,
    eps: f64,
}

impl Shape {
    fn new(norm: Norm, x: &Array) -> Shape {
        Shape { rows: x.shape[0], width: x.shape[1], centered: norm.centered.into(), eps: norm.eps }
    }
}
