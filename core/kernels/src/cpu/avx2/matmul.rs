//! The `f32` product, blocked for the caches.
//!
//! A block of `b` is packed, and stays in the second-level cache while `a` passes over it, sixteen
//! rows at a time. Those are read where they lie, or packed just before their use if `a` is
//! transposed. Meanwhile the next rows and the next block are fetched, a few lines for each tile.

use super::ahead::{Ahead, Runs};
use super::pack::{Left, Right};
use super::tile::{COLUMNS, Strip};
use super::{LANES, LINE, Rows};
use crate::cpu::Cpu;
use crate::cpu::threads::pieces;
use crate::cpu::view::Matrix;
use crate::{DType, Result};

/// The depth and the columns of the largest block of `b`: about 200 KiB. If `a` is packed anew for
/// each block, a wider one is better.
const BLOCK: [usize; 2] = [256, 192];
const WIDE_BLOCK: [usize; 2] = [192, 264];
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

/// Whether [`product`] is the faster way to this result. `gemm` has wider kernels for AVX-512,
/// and its own for vectors.
pub(in crate::cpu) fn suits(out: Matrix) -> bool {
    let [m, n] = out.shape();
    let fits = out.dtype() == DType::F32 && out.strides()[1] == 1 && m > 1 && n > 1;
    fits && super::available() && !is_x86_feature_detected!("avx512f")
}

/// # Safety
/// As for [`crate::cpu::matmul::product`], and `out` [`suits`]. `addend` has adjacent columns.
#[target_feature(enable = "avx2,fma")]
pub(in crate::cpu) unsafe fn product(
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
    let b_in_place = small && n.is_multiple_of(LANES);
    let (slab_rows, slab_depth) = (even(m, SLAB_ROWS, LINE), even(k, SLAB_DEPTH, LINE));
    let [deepest, widest] = if a_in_place { BLOCK } else { WIDE_BLOCK };
    let (block_depth, block_columns) = (even(slab_depth, deepest, LINE), even(n, widest, COLUMNS));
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
        unsafe { block.compute(spaces, next.map_or(Runs::NONE, Runs::of)) };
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
    #[target_feature(enable = "avx2,fma")]
    unsafe fn compute(&self, [mut a_space, b_space]: [Option<&mut [f32]>; 2], next_b: Runs) {
        let ([m, depth], columns) = (self.a.shape(), self.b.shape()[1]);
        let b = b_space.map_or(Right::in_place(self.b), |space| Right::packed(self.b, space));
        let (mut ahead, mut next_b) = (Ahead { a: Runs::NONE, b: Runs::NONE }, Some(next_b));
        for rows in pieces(0..m, LINE) {
            if let Some(runs) = next_b.take_if(|_| m - rows.start <= FETCHING_ROWS) {
                ahead.b = runs;
            }
            let (a, next_a) =
                (self.a.rows(rows.clone()), self.a.rows(rows.end..m.min(rows.end + LINE)));
            ahead.a = Runs::of(next_a);
            let strip = Strip {
                sizes: [rows.len(), depth, columns],
                a: a_space.as_mut().map_or(Left::in_place(a), |space| Left::packed(a, space)),
                b,
                addend: self.addend.map(|addend| addend.from(rows.start, 0)),
                out: self.out.from(rows.start, 0),
            };
            // SAFETY: the strip is within the block, and `b` is padded to whole vectors.
            unsafe { strip.compute(&mut ahead) };
        }
    }
}
