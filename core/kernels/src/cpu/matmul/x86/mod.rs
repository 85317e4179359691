//! The product of `f32` or `bf16`, blocked for the caches.
//!
//! A block of `b` is packed, and stays in the second-level cache while `a` passes over it, sixteen
//! rows at a time. Those are read where they lie, or packed just before their use if `a` is
//! transposed. Meanwhile the next rows and the next block are fetched, a few lines for each tile.
//!
//! Tiles multiply words of 32 bits: an `f32`, or two `bf16` that follow each other in a sum. Packing
//! makes those words, so `bf16` takes no pass of its own.

mod ahead;
mod avx2;
mod avx512;
mod choice;
#[cfg(any(test, feature = "emulator"))]
mod emulated;
mod narrow;
mod pack;
mod strip;
#[cfg(test)]
mod tests;

use self::ahead::{Ahead, Runs};
use self::pack::{Left, Right};
use self::strip::{Strip, Tile};
use crate::cpu::allocator::Allocator;
use crate::cpu::threads::pieces;
use crate::cpu::view::Matrix;
use crate::cpu::x86::available;
use crate::{DType, Result};

/// Floats in a cache line.
const LINE: usize = 16;
/// Vectors in a row of a tile.
const VECTORS: usize = 3;
/// The next block is fetched during the last so many rows, so that it is still near when needed.
const FETCHING_ROWS: usize = 512;
/// The largest slab of `a`, which stays in the last-level cache while all of `b` passes: 4 MiB.
const SLAB_ROWS: usize = 1024;
const SLAB_DEPTH: usize = 1024;
/// An operand is not worth packing if it spans at most this many elements and is seldom reused.
const COMPACT: usize = 1 << 17;
const FEW_COLUMNS: usize = 128;
const FEW_ROWS: usize = 48;
const FEW_TERMS: usize = 32;
/// Nor if it spans this many, which stay in the first-level cache.
const FIRST_LEVEL: usize = 1 << 12;

/// What differs between instruction sets.
trait Isa {
    /// Floats in a vector.
    const LANES: usize;
    /// The rows and columns of the largest tile.
    const ROWS: usize;
    const COLUMNS: usize = VECTORS * Self::LANES;
    /// How many terms of a sum are in a word.
    const TERMS: usize;
    /// The depth in words and the columns of the largest block of `b`, which takes about half of the
    /// second-level cache. If a transposed `a` is packed anew for each block, a wider one is better.
    const BLOCK: [usize; 2];
    const WIDE_BLOCK: [usize; 2];

    /// [`Strip::compute`], compiled for these instructions.
    unsafe fn strip(strip: &Strip, ahead: &mut Ahead);

    /// Computes `R` rows of `V` vectors.
    unsafe fn tile<const R: usize, const V: usize>(tile: Tile);
}

/// [`product_with`] some instructions.
pub(super) type Kernel =
    unsafe fn(&Allocator, [Matrix; 2], Option<Matrix>, Matrix, &[Matrix]) -> Result<()>;

/// The kernel for this product, unless `gemm` is the faster way, as it is for vectors of `f32`.
/// `factors` is the dtype to which the operands may be rounded.
pub(super) fn kernel(factors: DType, a: Matrix, out: Matrix) -> Option<Kernel> {
    let [m, n] = out.shape();
    let suits = a.dtype() == DType::BF16
        || out.dtype() == DType::F32 && out.strides()[1] == 1 && m > 1 && n > 1;
    let pairing = || (factors == DType::BF16).then(choice::pairing).flatten();
    (suits && available()).then(|| pairing().unwrap_or_else(choice::widening))
}

/// # Safety
/// As for [`crate::cpu::matmul::product`], and the processor has `I`. The factors are `bf16`, or all
/// are `f32`. `addend` and `out` have adjacent columns.
unsafe fn product_with<I: Isa>(
    allocator: &Allocator,
    [a, b]: [Matrix; 2],
    addend: Option<Matrix>,
    out: Matrix,
    later: &[Matrix],
) -> Result<()> {
    let ([m, n], k) = (out.shape(), a.shape()[1]);
    let (converts, rounds) = (converts::<I>(a), out.dtype() != DType::F32);
    let compact = |pitch: isize| k * pitch.unsigned_abs() <= COMPACT;
    // Columns that are an even number of lines apart crowd into few sets of the cache.
    let spreads = |pitch: isize| k <= FEW_TERMS || pitch % (2 * LINE as isize) != 0;
    let step = a.strides()[1];
    let a_in_place = !converts && (step == 1 || compact(step) && spreads(step) && n <= FEW_COLUMNS);
    let small = b.strides()[1] == 1
        && compact(b.strides()[0])
        && (m <= FEW_ROWS || k * b.strides()[0].unsigned_abs() <= FIRST_LEVEL);
    let b_in_place = !converts && small && n.is_multiple_of(I::LANES);
    let unit = LINE * I::TERMS;
    // Sums that will be rounded are kept for one block of columns at a time.
    let slab_depth = even(k, if rounds { k } else { SLAB_DEPTH * I::TERMS }, unit);
    let slab_rows = even(m, SLAB_ROWS, LINE);
    let [deepest, widest] = if a_in_place || step == 1 { I::BLOCK } else { I::WIDE_BLOCK };
    let block_depth = even(slab_depth, deepest * I::TERMS, unit);
    let block_columns = even(n, widest, I::COLUMNS);
    let space = |is_needed: bool, len| is_needed.then(|| allocator.scratch(len)).transpose();
    let mut a_space = space(!a_in_place, LINE * block_depth / I::TERMS)?;
    let mut b_space = space(!b_in_place, block_depth / I::TERMS * block_columns)?;
    let kept_rows = if k <= block_depth { LINE } else { slab_rows };
    let mut unrounded = space(rounds, kept_rows * block_columns)?;
    let unrounded = (unrounded.as_deref_mut())
        .map(|it: &mut [f32]| Matrix::in_slice(it, [kept_rows, block_columns], block_columns));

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
        let part = |x| Matrix::rows(x, rows.clone()).columns(columns.clone());
        let block = Block {
            a: a.rows(rows.clone()).columns(depth.clone()),
            b: b.rows(depth.clone()).columns(columns.clone()),
            addend: addend.map(part),
            unrounded: unrounded.map(|it| it.columns(0..columns.len())),
            out: part(out),
            is_first: depth.start == 0,
            is_last: depth.end == k,
        };
        let next = blocks.peek().cloned().map(|(_, depth, columns)| b.rows(depth).columns(columns));
        let ahead = Ahead { a: Runs::NONE, b: next.map_or(Runs::NONE, Runs::of), later };
        let spaces = [a_space.as_deref_mut(), b_space.as_deref_mut()];
        // SAFETY: each part is within its matrix, and the caller has `out` alone.
        unsafe { block.compute::<I>(spaces, ahead) };
    }
    Ok(())
}

/// Whether the elements of an operand are not yet the words that `I` takes.
fn converts<I: Isa>(operand: Matrix) -> bool {
    operand.dtype() != DType::F32 || I::TERMS > 1
}

/// A multiple of `unit` that cuts `size` into the fewest equal parts of up to about `most`.
fn even(size: usize, most: usize, unit: usize) -> usize {
    if size <= most { size } else { size.div_ceil(size.div_ceil(most)) }.next_multiple_of(unit)
}

struct Block<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    addend: Option<Matrix<'a>>,
    /// Where the sums are kept, if `out` is narrower. Strips take turns if it has too few rows.
    unrounded: Option<Matrix<'a>>,
    out: Matrix<'a>,
    /// Whether it has the first terms of its sums, and the last.
    is_first: bool,
    is_last: bool,
}

impl Block<'_> {
    /// An operand with no space is read in place.
    ///
    /// # Safety
    /// The processor has `I` and AVX2, and nothing else uses `out` or `unrounded` meanwhile.
    unsafe fn compute<I: Isa>(&self, [mut a_space, b_space]: [Option<&mut [f32]>; 2], next: Ahead) {
        let ([m, depth], columns) = (self.a.shape(), self.b.shape()[1]);
        let converts = converts::<I>(self.a);
        // SAFETY: as the caller promises.
        let b = unsafe {
            match (b_space, &mut a_space) {
                (Some(space), Some(spare)) if converts => {
                    Right::converted::<I>(self.b, space, spare)
                }
                (Some(space), _) => Right::packed::<I>(self.b, space),
                (None, _) => Right::in_place(self.b),
            }
        };
        let (mut ahead, mut next) = (Ahead::NONE, Some(next));
        for rows in pieces(0..m, LINE) {
            if let Some(next) = next.take_if(|_| m - rows.start <= FETCHING_ROWS) {
                ahead = next;
            }
            let (a, next_a) =
                (self.a.rows(rows.clone()), self.a.rows(rows.end..m.min(rows.end + LINE)));
            ahead.a = Runs::of(next_a);
            let out = self.out.rows(rows.clone());
            let sums = self.unrounded.map_or(out, |all| {
                let start = rows.start % all.shape()[0];
                all.rows(start..start + rows.len())
            });
            // SAFETY: the strip is within the block, and `b` is padded to whole vectors.
            unsafe {
                let addend = match self.addend.map(|it| it.rows(rows.clone())) {
                    _ if !self.is_first => Some(sums),
                    Some(narrow) if narrow.dtype() != DType::F32 => {
                        narrow::convert(narrow, sums);
                        Some(sums)
                    }
                    addend => addend,
                };
                let a = match &mut a_space {
                    Some(space) if converts => Left::converted::<I>(a, space),
                    Some(space) => Left::packed::<I>(a, space),
                    None => Left::in_place::<I>(a),
                };
                let (sizes, addend) =
                    ([rows.len(), depth.div_ceil(I::TERMS), columns], addend.map(Rows::of));
                I::strip(&Strip { sizes, a, b, addend, out: Rows::of(sums) }, &mut ahead);
                if self.is_last && self.unrounded.is_some() {
                    narrow::convert(sums, out);
                }
            }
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
