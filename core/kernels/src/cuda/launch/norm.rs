//! Layer and RMS norm.

use super::reduce::reduce;
use super::{THREADS, WARP, pack};
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::driver::Grid;
use crate::{Array, DType, Norm, Reduction, Result};

static NORM: Unit = unit!("norm");

/// The most packs of a row that a thread keeps in registers.
const MOST_HELD: usize = 4;
/// The gradient also keeps two sums for each element, so it holds fewer packs where it can.
const HELD_FOR_GRADIENT: usize = 3;

pub(crate) fn forward(
    gpu: &Gpu,
    norm: Norm,
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    out: &Array,
) -> Result<()> {
    let addresses = [x.address(), weight.address(), bias.map_or(0, Array::address), out.address()];
    let (shape, (kernel, grid)) = (Shape::new(norm, x), plan("norm", x, MOST_HELD, addresses));
    let [x, weight, bias, out] = addresses;
    // SAFETY: the arrays are contiguous, with this shape.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, weight, bias, out]) }
}

pub(crate) fn backward(
    gpu: &Gpu,
    norm: Norm,
    x: &Array,
    weight: &Array,
    dy: &Array,
    [dx, dweight, dbias]: [&Array; 3],
) -> Result<()> {
    let (shape, addresses) = (Shape::new(norm, x), [x, weight, dy, dx].map(Array::address));
    let (kernel, mut grid) = plan("norm_grad", x, HELD_FOR_GRADIENT, addresses);
    grid.blocks = grid.blocks.min(gpu.resident_blocks(&kernel, grid.threads.iter().product())?);
    let partial = Array::scratch(x.device(), DType::F32, &[2, grid.blocks, shape.width])?;
    let [x, weight, dy, dx] = addresses;
    // SAFETY: the arrays are contiguous, with this shape, and `partial` has rows for each block.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, weight, dy, dx, partial.address()]) }?;
    reduce(gpu, Reduction::Sum, &partial.narrow(0, 0..1)?, dweight)?;
    reduce(gpu, Reduction::Sum, &partial.narrow(0, 1..2)?, dbias)
}

pub(super) fn kernel(name: &str, dtype: DType, held: usize, whole: bool) -> Kernel {
    Kernel::new(&NORM, format!("{name}<Row<{dtype}, {held}, {whole}>>"))
}

/// Gives each row enough threads that each holds at most `wanted` packs, if a block has so many.
fn plan(name: &str, x: &Array, wanted: usize, addresses: [usize; 4]) -> (Kernel, Grid) {
    let (rows, width, pack) = (x.shape[0], x.shape[1], pack(x.dtype));
    let packs = width.div_ceil(pack);
    let threads = match packs {
        ..WARP => packs.next_power_of_two(),
        _ => packs.div_ceil(wanted).next_multiple_of(WARP).min(THREADS),
    };
    let held = Some(packs.div_ceil(threads)).filter(|&held| held <= MOST_HELD).unwrap_or(0);
    let whole = threads * held * pack == width && addresses.iter().all(|at| at.is_multiple_of(16));
    (kernel(name, x.dtype, held, whole), Grid::of_rows(rows, threads))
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
