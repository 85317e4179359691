//! Packs operands that change their form on the way: `bf16` becomes `f32`, or each two neighbours
//! along the summed dimension become one word of two `bf16`.

use std::marker::PhantomData;

use super::pack::{Left, Right, panels};
use super::{Isa, LINE, Rows};
use crate::cpu::copy::copy_matrix;
use crate::cpu::threads::pieces;
use crate::cpu::view::{Matrix, bf16_bits};
use crate::{DType, bf16};

impl Left {
    /// Keeps the order that the elements have in memory.
    #[target_feature(enable = "avx2")]
    pub(super) fn converted<I: Isa>(a: Matrix, space: &mut [f32]) -> Left {
        match a.dtype() {
            DType::BF16 => left::<I, bf16>(a, space),
            _ => left::<I, f32>(a, space),
        }
    }
}

impl Right {
    /// As [`Right::packed`]. `spare` has room for [`LINE`] columns.
    #[target_feature(enable = "avx2")]
    pub(super) fn converted<I: Isa>(b: Matrix, space: &mut [f32], spare: &mut [f32]) -> Right {
        match b.dtype() {
            DType::BF16 => right::<I, bf16>(b, space, spare),
            _ => right::<I, f32>(b, space, spare),
        }
    }
}

/// Converts between `bf16` and `f32` matrices of one shape, whose columns are adjacent.
///
/// # Safety
/// Nothing else uses `to` meanwhile, and `from` has none of its elements.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn convert(from: Matrix, to: Matrix) {
    #[inline(always)]
    unsafe fn rows<A: Factor, B: Factor>(from: Matrix, to: Matrix, convert: impl Fn(A) -> B) {
        let [rows, columns] = to.shape();
        assert!(from.shape() == to.shape() && [from.dtype(), to.dtype()] == [A::DTYPE, B::DTYPE]);
        assert!(columns == 1 || [from, to].iter().all(|it| it.strides()[1] == 1));
        for row in 0..rows {
            // SAFETY: both have such a row, and the caller has `to` alone.
            let (from, to) = unsafe {
                let from = std::slice::from_raw_parts(from.row(row).address() as *const A, columns);
                (from, std::slice::from_raw_parts_mut(to.row(row).address() as *mut B, columns))
            };
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
        }
    }
    // SAFETY: as the caller promises.
    unsafe {
        match from.dtype() {
            DType::BF16 => rows(from, to, |it: bf16| f32::from_bits(it.wide())),
            _ => rows(from, to, |it: f32| bf16::from_bits(it.narrow() as u16)),
        }
    }
}

#[inline(always)]
fn left<I: Isa, E: Factor>(a: Matrix, space: &mut [f32]) -> Left {
    let (source, m) = (Source::<I, E>::of(a.transposed()), a.shape()[0]);
    let (words, first) = (source.words(), space.as_mut_ptr());
    if source.lane_step != 1 {
        (0..m).for_each(|row| source.along(row, &mut space[row * words..][..words]));
        return Left::new(Rows { first, pitch: words as isize }, 1, I::ROWS * words);
    }
    for (word, to) in space.as_chunks_mut::<LINE>().0[..words].iter_mut().enumerate() {
        // A known length makes whole vectors of the loop.
        if m == LINE { source.across(word, 0, to) } else { source.across(word, 0, &mut to[..m]) }
    }
    Left::new(Rows { first, pitch: 1 }, LINE as isize, I::ROWS)
}

#[inline(always)]
fn right<I: Isa, E: Factor>(b: Matrix, space: &mut [f32], spare: &mut [f32]) -> Right {
    let (source, n, width) = (Source::<I, E>::of(b), b.shape()[1], I::COLUMNS);
    let words = source.words();
    let whole = panels::<I>(n).filter(|it| it.len() == width && source.lane_step == 1).count();
    for rows in pieces(0..words, 4) {
        for panel in 0..whole {
            for word in rows.clone() {
                source.across(
                    word,
                    panel * width,
                    &mut space[(panel * words + word) * width..][..width],
                );
            }
        }
    }
    for (columns, panel) in panels::<I>(n).zip(space.chunks_exact_mut(width * words)).skip(whole) {
        if !columns.len().is_multiple_of(I::LANES) {
            panel.fill(0.0);
        }
        if source.lane_step == 1 {
            for (word, to) in panel.chunks_exact_mut(width).enumerate() {
                source.across(word, columns.start, &mut to[..columns.len()]);
            }
            continue;
        }
        let panel = Matrix::in_slice(panel, [words, columns.len()], width);
        for group in pieces(0..columns.len(), LINE) {
            for (column, to) in group.clone().zip(spare.chunks_exact_mut(words)) {
                source.along(columns.start + column, to);
            }
            let lines = Matrix::in_slice(spare, [group.len(), words], words);
            // SAFETY: `space` is borrowed mutably, and `spare` is apart from it.
            unsafe { copy_matrix(lines.transposed(), panel.columns(group)) };
        }
    }
    Right::in_panels::<I>(space, words)
}

/// An element of an operand.
trait Factor: Copy {
    const DTYPE: DType;
    const ZERO: Self;

    /// Its bits as an `f32`.
    fn wide(self) -> u32;
    /// Its bits as a `bf16`.
    fn narrow(self) -> u32;
}

impl Factor for bf16 {
    const DTYPE: DType = DType::BF16;
    const ZERO: bf16 = bf16::ZERO;

    #[inline(always)]
    fn wide(self) -> u32 {
        self.narrow() << 16
    }

    #[inline(always)]
    fn narrow(self) -> u32 {
        self.to_bits().into()
    }
}

impl Factor for f32 {
    const DTYPE: DType = DType::F32;
    const ZERO: f32 = 0.0;

    #[inline(always)]
    fn wide(self) -> u32 {
        self.to_bits()
    }

    #[inline(always)]
    fn narrow(self) -> u32 {
        bf16_bits(self)
    }
}

/// A matrix whose rows are summed over. Its columns are called lanes.
struct Source<'a, I, E> {
    first: *const E,
    depth: usize,
    lanes: usize,
    depth_step: isize,
    lane_step: isize,
    matrix: PhantomData<(I, Matrix<'a>)>,
}

impl<'a, I: Isa, E: Factor> Source<'a, I, E> {
    #[inline(always)]
    fn of(matrix: Matrix<'a>) -> Self {
        assert_eq!(matrix.dtype(), E::DTYPE);
        let ([depth, lanes], [depth_step, lane_step]) = (matrix.shape(), matrix.strides());
        let first = matrix.address() as *const E;
        Source { first, depth, lanes, depth_step, lane_step, matrix: PhantomData }
    }

    /// How many words a lane has.
    #[inline(always)]
    fn words(&self) -> usize {
        self.depth.div_ceil(I::TERMS)
    }

    /// One word of each lane from `start` on. The lanes are adjacent.
    #[inline(always)]
    fn across(&self, index: usize, start: usize, to: &mut [f32]) {
        let (row, len) = (index * I::TERMS, to.len());
        assert!(self.lane_step == 1 && row < self.depth && start + len <= self.lanes);
        // SAFETY: it is asked only for rows of the matrix, which have these adjacent elements.
        let line = |row| unsafe { std::slice::from_raw_parts(self.at(row, start), len) };
        if I::TERMS == 2 && row + 1 < self.depth {
            let pairs = line(row).iter().zip(line(row + 1));
            to.iter_mut().zip(pairs).for_each(|(to, (&x, &y))| *to = word::<I, E>(x, y));
        } else {
            to.iter_mut().zip(line(row)).for_each(|(to, &x)| *to = word::<I, E>(x, E::ZERO));
        }
    }

    /// All the words of one lane.
    #[inline(always)]
    fn along(&self, lane: usize, to: &mut [f32]) {
        assert!(lane < self.lanes && to.len() == self.words());
        let mut done = 0;
        if self.depth_step == 1 {
            // SAFETY: the lane has these adjacent elements.
            let line = unsafe { std::slice::from_raw_parts(self.at(0, lane), self.depth) };
            for (to, terms) in to.iter_mut().zip(line.chunks_exact(I::TERMS)) {
                *to = word::<I, E>(terms[0], terms[I::TERMS - 1]);
            }
            done = self.depth / I::TERMS;
        }
        // SAFETY: it reads only rows of the matrix.
        let element = |row| if row < self.depth { unsafe { *self.at(row, lane) } } else { E::ZERO };
        for (index, to) in to.iter_mut().enumerate().skip(done) {
            *to = word::<I, E>(element(index * I::TERMS), element(index * I::TERMS + 1));
        }
    }

    #[inline(always)]
    fn at(&self, row: usize, lane: usize) -> *const E {
        self.first.wrapping_offset(row as isize * self.depth_step + lane as isize * self.lane_step)
    }
}

/// `second` counts only if a word has two terms.
#[inline(always)]
fn word<I: Isa, E: Factor>(first: E, second: E) -> f32 {
    f32::from_bits(if I::TERMS == 1 {
        first.wide()
    } else {
        first.narrow() | second.narrow() << 16
    })
}
