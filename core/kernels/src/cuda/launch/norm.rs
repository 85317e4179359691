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
pub(super) const MOST_HELD: usize = 4;

pub(crate) fn forward(
    gpu: &Gpu,
    norm: Norm,
    x: &Array,
    weight: &Array,
    bias: Option<&Array>,
    out: &Array,
) -> Result<()> {
    let shape = Shape::new(norm, x);
    let (width, held) = spread(x, MOST_HELD);
    let [x, weight, bias, y] =
        [Some(x), Some(weight), bias, Some(out)].map(|array| array.map_or(0, Array::address));
    let (kernel, grid) = (kernel("norm", out.dtype, held), Grid::of_rows(shape.rows, width));
    // SAFETY: the arrays are contiguous, with this shape.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, weight, bias, y]) }
}

pub(crate) fn backward(
    gpu: &Gpu,
    norm: Norm,
    x: &Array,
    weight: &Array,
    dy: &Array,
    [dx, dweight, dbias]: [&Array; 3],
) -> Result<()> {
    let shape = Shape::new(norm, x);
    // Each held pack takes registers for two sums too, so rows are spread as thinly as they can be.
    let (width, held) = spread(x, 1);
    let (kernel, mut grid) = (kernel("norm_grad", x.dtype, held), Grid::of_rows(shape.rows, width));
    grid.blocks = grid.blocks.min(gpu.resident_blocks(&kernel, width * grid.threads[1])?);
    let partial = Array::scratch(x.device(), DType::F32, &[2, grid.blocks, shape.width])?;
    let [x, weight, dy, dx, sums] = [x, weight, dy, dx, &partial].map(Array::address);
    // SAFETY: the arrays are contiguous, with this shape, and `partial` has rows for each block.
    unsafe { gpu.launch(&kernel, grid, parameters![shape, x, weight, dy, dx, sums]) }?;
    reduce(gpu, Reduction::Sum, &partial.narrow(0, 0..1)?, dweight)?;
    reduce(gpu, Reduction::Sum, &partial.narrow(0, 1..2)?, dbias)
}

pub(super) fn kernel(name: &str, dtype: DType, held: usize) -> Kernel {
    Kernel::new(&NORM, format!("{name}<{dtype}, {held}>"))
}

/// Returns the threads for a row, and the packs that each holds: `wanted` or fewer if possible.
fn spread(x: &Array, wanted: usize) -> (usize, usize) {
    let packs = x.shape[1].div_ceil(pack(x.dtype));
    let threads = match packs {
        ..WARP => packs.next_power_of_two(),
        _ => packs.div_ceil(wanted).next_multiple_of(WARP).min(THREADS),
    };
    let held = packs.div_ceil(threads);
    (threads, if held <= MOST_HELD { held } else { 0 })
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
