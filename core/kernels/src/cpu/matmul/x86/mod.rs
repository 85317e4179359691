//! The `f32` product, blocked for the caches.
//!
//! A block of `b` is packed, and stays in the second-level cache while `a` passes over it, sixteen
//! rows at a time. Those are read where they lie, or packed just before their use if `a` is
//! transposed. Meanwhile the next rows and the next block are fetched, a few lines for each tile.

mod ahead;
mod avx2;
mod avx512;
mod pack;
mod strip;
#[cfg(test)]
mod tests;

use self::ahead::{Ahead, Runs};
use self::avx2::Avx2;
use self::avx512::Avx512;
use self::pack::{Left, Right};
use self::strip::{Strip, Tile};
use crate::cpu::Cpu;
use crate::cpu::threads::pieces;
use crate::cpu::view::Matrix;
use crate::cpu::x86::available;
use crate::{DType, Result};

/// Floats in a cache line.
const LINE: usize = 16;
/// Vectors in a row of a tile.
const VECTORS: usize = 3;
/// The next block is fetched during the last so many rows, so that it is still near when needed.
const FETCHING_ROWS: usize = 256;
/// The largest slab of `a`, which stays in the last-level cache while all of `b` passes: 4 MiB.
const SLAB_ROWS: usize = 1024;
const SLAB_DEPTH: usize = 1024;
/// An operand is not worth packing if it spans at most this many elements and is seldom reused.
const COMPACT: usize = 1 << 17;
const FEW_COLUMNS: usize = 128;
const FEW_ROWS: usize = 48;
/// Nor if it spans this many, which stay in the first-level cache.
const FIRST_LEVEL: usize = 1 << 12;

/// What differs between instruction sets.
trait Isa {
    /// Floats in a vector.
    const LANES: usize;
    /// The rows and columns of the largest tile.
    const ROWS: usize;
    const COLUMNS: usize = VECTORS * Self::LANES;
    /// The depth and the columns of the largest block of `b`, which takes about half of the
    /// second-level cache. If `a` is packed anew for each block, a wider one is better.
    const BLOCK: [usize; 2];
    const WIDE_BLOCK: [usize; 2];

    /// [`Strip::compute`], compiled for these instructions.
    unsafe fn strip(strip: &Strip, ahead: &mut Ahead);

    /// Computes `R` rows of `V` vectors.
    unsafe fn tile<const R: usize, const V: usize>(tile: Tile);
}

/// Whether [`product`] is the faster way to this result. `gemm` has kernels for vectors.
pub(super) fn suits(out: Matrix) -> bool {
    let [m, n] = out.shape();
    out.dtype() == DType::F32 && out.strides()[1] == 1 && m > 1 && n > 1 && available()
}

/// # Safety
/// As for [`crate::cpu::matmul::product`], and `out` [`suits`]. `addend` has adjacent columns.
pub(super) unsafe fn product(
    cpu: &Cpu,
    operands: [Matrix; 2],
    addend: Option<Matrix>,
    out: Matrix,
) -> Result<()> {
    // SAFETY: the processor has the instructions, and the caller sees to the rest.
    unsafe {
        match is_x86_feature_detected!("avx512f") {
            true => product_with::<Avx512>(cpu, operands, addend, out),
            false => product_with::<Avx2>(cpu, operands, addend, out),
        }
    }
}

unsafe fn product_with<I: Isa>(
    cpu: &Cpu,
    [a, b]: [Matrix; 2],
    addend: Option<Matrix>,
    out: Matrix,
) -> Result<()> {
    let ([m, n], k) = (out.shape(), a.shape()[1]);
    let compact = |pitch: isize| k * pitch.unsigned_abs() <= COMPACT;
    let a_in_place = a.strides()[1] == 1 || compact(a.strides()[1]) && n <= FEW_COLUMNS;
    let small = b.strides()[1] == 1
        && compact(b.strides()[0])
        && (m <= FEW_ROWS || k * b.strides()[0].unsigned_abs() <= FIRST_LEVEL);
    let b_in_place = small && n.is_multiple_of(I::LANES);
    let (slab_rows, slab_depth) = (even(m, SLAB_ROWS, LINE), even(k, SLAB_DEPTH, LINE));
    let [deepest, widest] = if a_in_place { I::BLOCK } else { I::WIDE_BLOCK };
    let (block_depth, block_columns) =
        (even(slab_depth, deepest, LINE), even(n, widest, I::COLUMNS));
    let space = |in_place: bool, len| (!in_place).then(|| cpu.allocator.scratch(len)).transpose();
    let mut a_space = space(a_in_place, LINE * block_depth)?;
    let mut b_space = space(b_in_place, block_depth * block_columns)?;

    let slabs = pieces(0..k, slab_depth)
        .flat_map(|slab| pieces(0..m, slab_rows).map(move |rows| (slab.clone(), rows)));
    let blocks = slabs.flat_map(|(slab, rows)| {
        pieces(0..n, block_columns).flat_map(move |columns| {
            let rows = rows.clone();
            pieces(slab.clone(), block_depth)
                .map(move |depth| (rows.clone(), depth, columns.clone()))
        })
    });
    let mut blocks = blocks.peekable();
    while let Some((rows, depth, columns)) = blocks.next() {
        let part = |x: Matrix| Rows::of(x).from(rows.start, columns.start);
        let block = Block {
            a: a.rows(rows.clone()).columns(depth.clone()),
            b: b.rows(depth.clone()).columns(columns.clone()),
            addend: if depth.start == 0 { addend } else { Some(out) }.map(part),
            out: part(out),
        };
        let next = blocks.peek().cloned().map(|(_, depth, columns)| b.rows(depth).columns(columns));
        let spaces = [a_space.as_deref_mut(), b_space.as_deref_mut()];
        // SAFETY: each part is within its matrix, and the caller has `out` alone.
        unsafe { block.compute::<I>(spaces, next.map_or(Runs::NONE, Runs::of)) };
    }
    Ok(())
}

/// A multiple of `unit` that cuts `size` into the fewest equal parts of up to about `most`.
fn even(size: usize, most: usize, unit: usize) -> usize {
    if size <= most { size } else { size.div_ceil(size.div_ceil(most)) }.next_multiple_of(unit)
}

struct Block<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    addend: Option<Rows>,
    out: Rows,
}

impl Block<'_> {
    /// An operand with no space is read in place.
    unsafe fn compute<I: Isa>(
        &self,
        [mut a_space, b_space]: [Option<&mut [f32]>; 2],
        next_b: Runs,
    ) {
        let ([m, depth], columns) = (self.a.shape(), self.b.shape()[1]);
        // SAFETY: the processor has AVX2.
        let b =
            b_space.map_or(Right::in_place(self.b), |it| unsafe { Right::packed::<I>(self.b, it) });
        let (mut ahead, mut next_b) = (Ahead { a: Runs::NONE, b: Runs::NONE }, Some(next_b));
        for rows in pieces(0..m, LINE) {
            if let Some(runs) = next_b.take_if(|_| m - rows.start <= FETCHING_ROWS) {
                ahead.b = runs;
            }
            let (a, next_a) =
                (self.a.rows(rows.clone()), self.a.rows(rows.end..m.min(rows.end + LINE)));
            ahead.a = Runs::of(next_a);
            // SAFETY: the processor has AVX2.
            let packed = a_space.as_mut().map(|space| unsafe { Left::packed::<I>(a, space) });
            let strip = Strip {
                sizes: [rows.len(), depth, columns],
                a: packed.unwrap_or(Left::in_place::<I>(a)),
                b,
                addend: self.addend.map(|addend| addend.from(rows.start, 0)),
                out: self.out.from(rows.start, 0),
            };
            // SAFETY: the strip is within the block, and `b` is padded to whole vectors.
            unsafe { I::strip(&strip, &mut ahead) };
        }
    }
}

/// The first element of a matrix, and the elements from one row to the next.
#[derive(Clone, Copy)]
struct Rows {
    first: *mut f32,
    pitch: isize,
}

impl Rows {
    fn of(matrix: Matrix) -> Rows {
        Rows { first: matrix.address() as *mut f32, pitch: matrix.strides()[0] }
    }

    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.first.wrapping_offset(row as isize * self.pitch).wrapping_add(column)
    }

    #[inline(always)]
    fn from(self, row: usize, column: usize) -> Rows {
        Rows { first: self.at(row, column), ..self }
    }
}
