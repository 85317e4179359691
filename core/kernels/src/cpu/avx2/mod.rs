//! The few loops that the compiler cannot vectorise well, written for AVX2 with FMA.

mod ahead;
mod matmul;
mod pack;
mod philox;
mod tile;
mod transpose;

pub(super) use matmul::{product, suits};
pub(super) use philox::philox_blocks;
pub(super) use transpose::transpose;

use super::view::Matrix;

/// Floats in a vector, and in a cache line.
const LANES: usize = 8;
const LINE: usize = 16;

/// Whether the processor can run this module's functions.
pub(super) fn available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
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
