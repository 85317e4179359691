//! Chooses the kernel, grid and parameters for each method of `Backend`.
//!
//! Arguments are as that trait promises. The safety of each launch rests on this, and on the
//! parameters matching the kernel of the same name in `cu/`.

pub(super) mod adamw;
pub(super) mod attention;
#[cfg(test)]
mod catalog;
pub(super) mod channels;
pub(super) mod conv;
pub(super) mod copies;
pub(super) mod cross_entropy;
mod formula;
pub(super) mod index;
pub(super) mod map;
pub(super) mod matmul;
pub(super) mod norm;
pub(super) mod pool;
pub(super) mod reduce;
pub(super) mod sight;
mod table;

use super::nvidia::driver::Grid;
use crate::DType;

// These are as in `common.cu` and `tile.cu`.
const THREADS: usize = 256;
const WARP: usize = 32;
const TILE: usize = 64;

/// The elements that a thread takes at a time: `PACK` in `common.cu`.
fn pack(dtype: DType) -> usize {
    if dtype.size() <= 2 { 8 } else { 4 }
}

/// The threads that share a sum of so many terms.
fn row_width(terms: usize) -> usize {
    terms.div_ceil(8).next_power_of_two().min(THREADS)
}

/// The C++ type with which kernels move elements without looking at them.
fn opaque(dtype: DType) -> &'static str {
    match dtype.size() {
        1 => "u8",
        2 => "u16",
        4 => "u32",
        _ => "u64",
    }
}

impl Grid {
    /// At least this many threads, in blocks of one row.
    fn of_threads(count: usize) -> Grid {
        Grid { blocks: count.div_ceil(THREADS), threads: [THREADS, 1], shared_bytes: 0 }
    }

    /// At least this many rows of `width` threads, which is a power of two or whole warps.
    fn of_rows(count: usize, width: usize) -> Grid {
        let rows = 1 << (THREADS / width).ilog2();
        Grid { blocks: count.div_ceil(rows), threads: [width, rows], shared_bytes: 0 }
    }

    /// A block for each tile of `count` matrices.
    fn of_tiles(count: usize, rows: usize, columns: usize) -> Grid {
        let blocks = count * rows.div_ceil(TILE) * columns.div_ceil(TILE);
        Grid { blocks, threads: [16, 16], shared_bytes: 0 }
    }
}
