//! The matrices on which a thread works.

use crate::cpu::Cpu;
use crate::cpu::allocator::Scratch;
use crate::cpu::copy::copy_matrix;
use crate::cpu::matmul::product_in;
use crate::cpu::view::Matrix;
use crate::{DType, Result};

/// Floats in a cache line.
const LINE: usize = 16;

/// A row of this length has room to be padded so, and then loops over it have no remainder.
pub(super) fn padded(len: usize) -> usize {
    len.next_multiple_of(2 * LINE)
}

/// A dense `f32` matrix in scratch memory.
pub(super) struct Tile<'a> {
    cpu: &'a Cpu,
    /// That of the queries. As on a GPU, the factors of a product may be rounded to it.
    dtype: DType,
    pub values: Scratch<'a, f32>,
    pitch: usize,
}

impl<'a> Tile<'a> {
    pub fn new(cpu: &'a Cpu, dtype: DType, rows: usize, columns: usize) -> Result<Self> {
        // An odd number of lines spreads a column over all the sets of the cache.
        let pitch = padded(columns) + LINE;
        Ok(Tile { cpu, dtype, values: cpu.allocator.scratch(rows.saturating_mul(pitch))?, pitch })
    }

    pub fn view(&mut self, rows: usize, columns: usize) -> Matrix<'_> {
        Matrix::in_slice(&mut self.values, [rows, columns], self.pitch)
    }

    pub fn row(&mut self, index: usize, len: usize) -> &mut [f32] {
        &mut self.values[index * self.pitch..][..len]
    }

    #[inline(always)]
    pub fn rows(&mut self, rows: usize, len: usize) -> impl Iterator<Item = &mut [f32]> {
        self.values[..rows * self.pitch]
            .chunks_exact_mut(self.pitch)
            .map(move |row| &mut row[..len])
    }

    /// The matrix with adjacent `f32` in its rows, loaded only if it has none.
    pub fn read<'b>(&'b mut self, source: Matrix<'b>) -> Matrix<'b> {
        let [rows, columns] = source.shape();
        if source.dtype() == DType::F32 && source.strides()[1] == 1 {
            return source;
        }
        self.load(source);
        self.view(rows, columns)
    }

    pub fn load(&mut self, source: Matrix) {
        let [rows, columns] = source.shape();
        // SAFETY: the tile is borrowed mutably.
        unsafe { copy_matrix(source, self.view(rows, columns)) };
    }

    /// Only `f32` is quick to transpose, so a narrower source passes through `spare`.
    pub fn load_transposed(&mut self, source: Matrix, spare: &mut Tile) {
        let [rows, columns] = source.shape();
        if source.dtype() == DType::F32 {
            return self.load(source.transposed());
        }
        spare.load(source);
        self.load(spare.view(rows, columns).transposed());
    }

    pub fn set_product(&mut self, a: Matrix, b: Matrix) -> Result<()> {
        let (cpu, dtype, out) = (self.cpu, self.dtype, self.view(a.shape()[0], b.shape()[1]));
        // SAFETY: the tile is borrowed mutably.
        unsafe { product_in(cpu, dtype, [a, b], None, out, &[]) }
    }

    pub fn add_product(&mut self, first_row: usize, a: Matrix, b: Matrix) -> Result<()> {
        let (cpu, dtype, end) = (self.cpu, self.dtype, first_row + a.shape()[0]);
        let sums = self.view(end, b.shape()[1]).rows(first_row..end);
        // SAFETY: the tile is borrowed mutably.
        unsafe { product_in(cpu, dtype, [a, b], Some(sums), sums, &[]) }
    }
}
