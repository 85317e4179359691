//! Runs elementwise formulas over strided arrays.

use smallvec::{SmallVec, smallvec};

use super::formula::Formula;
use crate::array::Strides;
use crate::cuda::Gpu;
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::driver::Grid;
use crate::{
    Array, Binary, Chain, Dims, Distribution, Dropout, Element, Result, Scalar, Stream, Unary,
    with_element,
};

/// As in `map.cu`.
const MAX_DIMS: usize = 5;

pub(crate) fn fill(gpu: &Gpu, value: Scalar, out: &Array) -> Result<()> {
    let mut bits = [0; 8];
    with_element!(out.dtype, T => {
        bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&T::from_scalar(value)));
    });
    let constants = Constants { integer: u64::from_le_bytes(bits), ..Constants::default() };
    run(gpu, &Formula::fill(out.dtype), [], constants, out)
}

pub(crate) fn copy(gpu: &Gpu, source: &Array, out: &Array) -> Result<()> {
    run(gpu, &Formula::copy(source.dtype, out.dtype), [source.into()], Constants::default(), out)
}

pub(crate) fn iota(gpu: &Gpu, start: i64, out: &Array) -> Result<()> {
    let counter = Operand { address: start as usize, size: 1, strides: smallvec![1] };
    run(gpu, &Formula::iota(), [counter], Constants::default(), out)
}

pub(crate) fn random(gpu: &Gpu, kind: Distribution, stream: &Stream, out: &Array) -> Result<()> {
    let constants = Constants { key: stream.key, ..Constants::default() };
    run(gpu, &Formula::random(kind), [stream.into()], constants, out)
}

pub(crate) fn dropout(gpu: &Gpu, dropout: &Dropout, x: &Array, out: &Array) -> Result<()> {
    let (stream, integer, real) = (&dropout.stream, dropout.threshold().into(), dropout.scale());
    let constants = Constants { key: stream.key, integer, real, ..Constants::default() };
    run(gpu, &Formula::dropout(x.dtype), [x.into(), stream.into()], constants, out)
}

pub(crate) fn unary(gpu: &Gpu, op: Unary, x: &Array, out: &Array) -> Result<()> {
    run(gpu, &Formula::unary(op, x.dtype), [x.into()], Constants::default(), out)
}

pub(crate) fn binary(gpu: &Gpu, op: Binary, xy: [&Array; 2], tag: u32, out: &Array) -> Result<()> {
    let constants = Constants { faults: gpu.faults(tag), ..Constants::default() };
    let formula = Formula::binary(op, xy.map(Array::dtype), out.dtype);
    run(gpu, &formula, xy.map(Operand::from), constants, out)
}

pub(crate) fn chain(gpu: &Gpu, chain: &Chain, inputs: &[Array], outs: &[Array]) -> Result<()> {
    let others = outs[1..].iter().chain(inputs).map(Operand::from);
    run(gpu, &Formula::chain(chain, inputs.len()), others, Constants::default(), &outs[0])
}

pub(crate) fn select(gpu: &Gpu, inputs: [&Array; 3], out: &Array) -> Result<()> {
    run(gpu, &Formula::select(out.dtype), inputs.map(Operand::from), Constants::default(), out)
}

/// As in `map.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Constants {
    faults: [usize; 2],
    key: u64,
    integer: u64,
    real: f64,
}

/// An array, or a counter that starts at `address`.
pub(super) struct Operand {
    address: usize,
    /// What a stride of 1 adds to the address.
    size: usize,
    pub strides: Strides,
}

impl From<&Array> for Operand {
    fn from(array: &Array) -> Operand {
        let strides = array.strides.clone();
        Operand { address: array.address(), size: array.dtype.size(), strides }
    }
}

impl From<&Stream> for Operand {
    fn from(stream: &Stream) -> Operand {
        let strides = stream.strides.iter().map(|&stride| stride as isize).collect();
        Operand { address: stream.origin as usize, size: 1, strides }
    }
}

type Operands = SmallVec<[Operand; 4]>;

fn run(
    gpu: &Gpu,
    formula: &Formula,
    others: impl IntoIterator<Item = Operand>,
    constants: Constants,
    out: &Array,
) -> Result<()> {
    let mut operands: Operands = [out.into()].into_iter().chain(others).collect();
    let sizes = merge_dimensions(&out.shape, &mut operands);
    let (inner, outer) = sizes.split_at(sizes.len().min(MAX_DIMS));
    let packs = inner[0].div_ceil(formula.pack) * inner[1..].iter().product::<usize>();
    // The host loops over any dimensions that the kernel has no room for.
    for mut rest in 0..outer.iter().product() {
        let indices: Dims = (outer.iter())
            .map(|&size| {
                let index = rest % size;
                rest /= size;
                index
            })
            .collect();
        let mut walk: SmallVec<[usize; 32]> = smallvec![packs, inner.len()];
        walk.extend(padded(inner.iter().copied()));
        for Operand { address, size, strides } in &operands {
            let steps = indices.iter().zip(&strides[inner.len()..]);
            let offset: isize = steps.map(|(&index, stride)| index as isize * stride).sum();
            walk.push(address.wrapping_add_signed(offset * *size as isize));
            walk.extend(padded(strides.iter().map(|&stride| stride as usize)));
        }
        let grid = Grid::of_threads(packs);
        // SAFETY: `walk` is a `Walk` over the arrays' own elements, for the formula's operands.
        unsafe { gpu.launch(&formula.kernel, grid, parameters![walk[..], constants]) }?;
    }
    Ok(())
}

fn padded(values: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    values.chain(std::iter::repeat(0)).take(MAX_DIMS)
}

/// Rewrites the strides for the fewest dimensions, but at least one, from the innermost. Returns
/// their sizes.
pub(super) fn merge_dimensions(shape: &[usize], operands: &mut [Operand]) -> Dims {
    let (mut sizes, mut kept) = (Dims::new(), Dims::new());
    for (dim, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size > 1) {
        let continues = |run: usize, inner: usize| {
            operands.iter().all(|x| x.strides[dim] == x.strides[inner] * run as isize)
        };
        match sizes.last_mut().zip(kept.last()) {
            Some((run, &inner)) if continues(*run, inner) => *run *= size,
            _ => {
                sizes.push(size);
                kept.push(dim);
            }
        }
    }
    for operand in operands {
        operand.strides = kept.iter().map(|&dim| operand.strides[dim]).collect();
        operand.strides.resize(kept.len().max(1), 0);
    }
    sizes.resize(kept.len().max(1), 1);
    sizes
}
