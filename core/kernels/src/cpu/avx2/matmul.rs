//! The `f32` product, blocked for the caches.
//!
//! A block of `b` is packed into panels one tile wide, and stays in the second-level cache while
//! the rows of `a` pass over it, six at a time. Those are read where they lie, unless `a` is
//! transposed. Meanwhile the next rows and the next block are fetched, a few lines for each tile.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
use std::ops::Range;

use super::tile::{COLUMNS, ROWS, Rows, Tile};
use crate::cpu::Cpu;
use crate::cpu::copy::copy_matrix;
use crate::cpu::threads::pieces;
use crate::cpu::view::Matrix;
use crate::{DType, Result};

/// The largest block of `b`: 256 KiB.
const BLOCK_DEPTH: usize = 256;
const BLOCK_COLUMNS: usize = 256;
/// The largest slab of `a`, which stays in the last-level cache while all of `b` passes: 4 MiB.
const SLAB_ROWS: usize = 1024;
const SLAB_DEPTH: usize = 1024;
/// An operand is not worth packing if it spans at most this many elements and is seldom reused.
const COMPACT: usize = 1 << 17;
const FEW_USES: usize = 8;
/// Nor if it spans this many, which stay in the first-level cache.
const FIRST_LEVEL: usize = 1 << 12;
/// Floats in a cache line.
const LINE: usize = 16;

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
    let a_in_place = a.strides()[1] == 1 || compact(a.strides()[1]) && n <= FEW_USES * COLUMNS;
    let small = b.strides()[1] == 1
        && compact(b.strides()[0])
        && (m <= FEW_USES * ROWS || k * b.strides()[0].unsigned_abs() <= FIRST_LEVEL);
    let b_in_place = small && n.is_multiple_of(COLUMNS);
    let (slab_rows, slab_depth) = (even(m, SLAB_ROWS, ROWS), even(k, SLAB_DEPTH, LINE));
    let (block_depth, block_columns) =
        (even(slab_depth, BLOCK_DEPTH, LINE), even(n, BLOCK_COLUMNS, COLUMNS));
    let space = |in_place: bool, len| (!in_place).then(|| cpu.allocator.scratch(len)).transpose();
    let mut a_space = space(a_in_place, slab_rows * slab_depth)?;
    let mut b_space = space(b_in_place, block_depth * block_columns)?;

    for slab in pieces(0..k, slab_depth) {
        for rows in pieces(0..m, slab_rows) {
            let a = a.rows(rows.clone()).columns(slab.clone());
            let a = a_space.as_mut().map_or(Left::in_place(a), |space| Left::pack(a, space));
            let mut blocks = pieces(0..n, block_columns)
                .flat_map(|columns| {
                    pieces(slab.clone(), block_depth).map(move |d| (d, columns.clone()))
                })
                .peekable();
            let block = |(depth, columns)| b.rows(depth).columns(columns);
            while let Some((depth, columns)) = blocks.next() {
                let next = blocks.peek().cloned().or_else(|| {
                    let start = if rows.end < m { slab.start } else { slab.end };
                    (start < k)
                        .then(|| (start..k.min(start + block_depth), 0..n.min(block_columns)))
                });
                let b = block((depth.clone(), columns.clone()));
                let b = b_space.as_mut().map_or(Right::in_place(b), |space| Right::pack(b, space));
                let addend = if depth.start == 0 { addend } else { Some(out) };
                let part = |x: Matrix| rows_of(x).from(rows.start, columns.start);
                let product = BlockProduct {
                    sizes: [rows.len(), depth.len(), columns.len()],
                    a: a.skip_columns(depth.start - slab.start),
                    b,
                    addend: addend.map(part),
                    out: part(out),
                    small,
                };
                // SAFETY: each part is within its matrix, and the caller has `out` alone.
                unsafe { product.compute(next.filter(|_| !small).map(block)) };
            }
        }
    }
    Ok(())
}

/// A multiple of `unit` that cuts `size` into the fewest equal parts of up to about `most`.
fn even(size: usize, most: usize, unit: usize) -> usize {
    if size <= most { size } else { size.div_ceil(size.div_ceil(most)) }.next_multiple_of(unit)
}

fn rows_of(matrix: Matrix) -> Rows {
    Rows { first: matrix.address() as *mut f32, pitch: matrix.strides()[0] }
}

/// The rows of each line of tiles. Eight last rows make two fours, which still keep the
/// multipliers busy.
fn tile_rows(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let left = rows - start;
        let height = if left == ROWS + 1 || left == ROWS + 2 { 4 } else { left.min(ROWS) };
        start += height;
        (height > 0).then_some(start - height..start)
    })
}

struct BlockProduct {
    /// Rows, depth and columns.
    sizes: [usize; 3],
    a: Left,
    b: Right,
    addend: Option<Rows>,
    out: Rows,
    /// Whether the operands are too small to be worth fetching ahead.
    small: bool,
}

impl BlockProduct {
    #[target_feature(enable = "avx2,fma")]
    unsafe fn compute(&self, next_block: Option<Matrix>) {
        let [m, depth, n] = self.sizes;
        let panels = n.div_ceil(COLUMNS);
        let mut next_b = Prefetch::of(next_block, panels * m.div_ceil(ROWS));
        for (index, rows) in tile_rows(m).enumerate() {
            let mut next_a = match self.small {
                true => Prefetch::NOTHING,
                false => self.a.prefetch(index + 1, rows.end, depth, panels),
            };
            let mut tile = Tile {
                rows: rows.len(),
                columns: 0,
                depth,
                a: self.a.panel(index, rows.start),
                a_step: self.a.step,
                b: self.b.first,
                addend: None,
                out: self.out,
            };
            for column in (0..n).step_by(COLUMNS) {
                tile.columns = COLUMNS.min(n - column);
                tile.addend = self.addend.map(|addend| addend.from(rows.start, column));
                tile.out = self.out.from(rows.start, column);
                next_a.advance();
                next_b.advance();
                // SAFETY: the tile is within the block, and `b` is padded to whole panels.
                unsafe { tile.compute() };
                tile.b = tile.b.from(0, self.b.panel_len);
            }
        }
    }
}

/// A slab of `a`, as panels of up to [`ROWS`] rows.
#[derive(Clone, Copy)]
struct Left {
    first: Rows,
    /// The elements from one column to the next.
    step: isize,
    /// The elements from one panel to the next, if they are packed.
    panel_len: Option<usize>,
}

impl Left {
    fn in_place(a: Matrix) -> Left {
        Left { first: rows_of(a), step: a.strides()[1], panel_len: None }
    }

    /// Stores each panel column by column.
    #[target_feature(enable = "avx2,fma")]
    fn pack(a: Matrix, space: &mut [f32]) -> Left {
        let ([m, k], [pitch, step]) = (a.shape(), a.strides());
        let source = Rows { first: a.address() as *mut f32, pitch: step };
        let packed = space.as_chunks_mut::<ROWS>().0;
        // Eight columns are three whole cache lines of a panel.
        for columns in pieces(0..k, 8) {
            for (index, rows) in tile_rows(m).enumerate() {
                let source = source.from(columns.start, rows.start * pitch as usize);
                for (column, to) in packed[index * k..][columns.clone()].iter_mut().enumerate() {
                    _mm_prefetch::<_MM_HINT_T1>(source.at(column + 8, 0).cast());
                    // SAFETY: these rows of this column are within `a`.
                    unsafe {
                        if pitch == 1 && rows.len() == ROWS {
                            *to = *source.at(column, 0).cast();
                        } else {
                            for (row, to) in to[..rows.len()].iter_mut().enumerate() {
                                *to = *source.at(column, row * pitch as usize);
                            }
                        }
                    }
                }
            }
        }
        let first = Rows { first: space.as_mut_ptr(), pitch: 1 };
        Left { first, step: ROWS as isize, panel_len: Some(ROWS * k) }
    }

    fn skip_columns(self, columns: usize) -> Left {
        Left { first: self.first.from(0, columns * self.step as usize), ..self }
    }

    fn panel(self, index: usize, row: usize) -> Rows {
        self.panel_len.map_or(self.first.from(row, 0), |len| self.first.from(0, index * len))
    }

    fn prefetch(self, index: usize, row: usize, depth: usize, steps: usize) -> Prefetch {
        let runs = match self.panel_len {
            Some(_) => [1, ROWS * depth],
            None if self.step == 1 => [ROWS, depth],
            None => [0, 0],
        };
        Prefetch::new(self.panel(index, row), runs, steps)
    }
}

/// A block of `b`, as panels of [`COLUMNS`] columns.
#[derive(Clone, Copy)]
struct Right {
    first: Rows,
    /// The elements from one panel to the next.
    panel_len: usize,
}

impl Right {
    fn in_place(b: Matrix) -> Right {
        Right { first: rows_of(b), panel_len: COLUMNS }
    }

    /// Stores each panel row by row, and pads the last with zeros.
    #[target_feature(enable = "avx2,fma")]
    fn pack(b: Matrix, space: &mut [f32]) -> Right {
        let ([k, n], source) = (b.shape(), rows_of(b));
        let packed = space.as_chunks_mut::<COLUMNS>().0;
        let whole_panels = if b.strides()[1] == 1 { n / COLUMNS } else { 0 };
        for rows in pieces(0..k, 4) {
            for panel in 0..whole_panels {
                for (row, to) in rows.clone().zip(&mut packed[panel * k..][rows.clone()]) {
                    _mm_prefetch::<_MM_HINT_T1>(source.at(row + 8, panel * COLUMNS).cast());
                    // SAFETY: these columns of this row are within `b`.
                    *to = unsafe { *source.at(row, panel * COLUMNS).cast() };
                }
            }
        }
        for columns in pieces(whole_panels * COLUMNS..n, COLUMNS) {
            let panel = &mut space[columns.start * k..][..COLUMNS * k];
            if columns.len() < COLUMNS {
                panel.fill(0.0);
            }
            let panel = Matrix::in_slice(panel, [k, columns.len()], COLUMNS);
            // SAFETY: `space` is borrowed mutably.
            unsafe { copy_matrix(b.columns(columns), panel) };
        }
        let first = Rows { first: space.as_mut_ptr(), pitch: COLUMNS as isize };
        Right { first, panel_len: COLUMNS * k }
    }
}

/// Asks for evenly spaced runs of memory, over a number of steps. Any address may be asked for.
struct Prefetch {
    run: Rows,
    runs_left: usize,
    run_len: usize,
    position: usize,
    lines_per_step: usize,
}

impl Prefetch {
    /// More at once would stall the tile that follows.
    const MOST_LINES: usize = 12;
    const NOTHING: Prefetch = Prefetch {
        run: Rows { first: std::ptr::null_mut(), pitch: 0 },
        runs_left: 0,
        run_len: 0,
        position: 0,
        lines_per_step: 0,
    };

    fn new(run: Rows, [runs, run_len]: [usize; 2], steps: usize) -> Prefetch {
        let lines_per_step = (runs * run_len.div_ceil(LINE)).div_ceil(steps).min(Self::MOST_LINES);
        Prefetch { run, runs_left: runs, run_len, position: 0, lines_per_step }
    }

    fn of(matrix: Option<Matrix>, steps: usize) -> Prefetch {
        let mut both_ways = matrix.into_iter().flat_map(|matrix| [matrix, matrix.transposed()]);
        match both_ways.find(|matrix| matrix.strides()[1] == 1) {
            Some(matrix) => Prefetch::new(rows_of(matrix), matrix.shape(), steps),
            None => Prefetch::NOTHING,
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn advance(&mut self) {
        for _ in 0..self.lines_per_step {
            if self.runs_left == 0 {
                return;
            }
            _mm_prefetch::<_MM_HINT_T1>(self.run.at(0, self.position).cast());
            self.position += LINE;
            if self.position >= self.run_len {
                (self.run, self.position) = (self.run.from(1, 0), 0);
                self.runs_left -= 1;
            }
        }
    }
}
