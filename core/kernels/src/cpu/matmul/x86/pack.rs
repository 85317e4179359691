//! Operands as tiles read them: where they lie, or copied into that order.

use std::ops::Range;

use super::{Isa, LINE, Rows};
use crate::cpu::copy::copy_matrix;
use crate::cpu::threads::pieces;
use crate::cpu::view::Matrix;

/// Up to [`LINE`] rows of `a`, as panels of [`Isa::ROWS`].
#[derive(Clone, Copy)]
pub(super) struct Left {
    pub(super) first: Rows,
    /// The elements from one column to the next, and from one panel to the next.
    pub(super) step: isize,
    panel_len: isize,
}

/// A block of `b`, as [`panels`]. The last can be read in whole vectors.
#[derive(Clone, Copy)]
pub(super) struct Right {
    first: Rows,
    /// The elements from one panel to the next, if they are packed.
    panel_len: Option<usize>,
}

/// The columns of each panel of `b`. Four last vectors make two pairs, since one alone would leave
/// the multipliers waiting.
#[inline(always)]
pub(super) fn panels<I: Isa>(columns: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let left = columns - start;
        let width = if left.div_ceil(I::LANES) == 4 { 2 * I::LANES } else { left.min(I::COLUMNS) };
        start += width;
        (width > 0).then_some(start - width..start)
    })
}

impl Left {
    pub(super) fn new(first: Rows, step: isize, panel_len: usize) -> Left {
        Left { first, step, panel_len: panel_len as isize }
    }

    pub(super) fn in_place<I: Isa>(a: Matrix) -> Left {
        let [pitch, step] = a.strides();
        Left { first: Rows::of(a), step, panel_len: pitch * I::ROWS as isize }
    }

    /// Stores each panel column by column.
    #[target_feature(enable = "avx2")]
    pub(super) fn packed<I: Isa>(a: Matrix, space: &mut [f32]) -> Left {
        let ([m, k], columns) = (a.shape(), Rows::of(a.transposed()));
        assert!(m <= LINE && space.len() >= LINE * k);
        let first = Rows { first: space.as_mut_ptr(), pitch: 1 };
        let packed = Left::new(first, I::ROWS as isize, I::ROWS * k);
        let place = |row, column| packed.from::<I>(row).first.at(0, column * I::ROWS);
        if m == LINE && a.strides()[0] == 1 {
            for column in 0..k {
                for row in (0..LINE).step_by(I::ROWS) {
                    // SAFETY: these rows of this column are within `a`, and `space` has room.
                    unsafe {
                        place(row, column)
                            .copy_from_nonoverlapping(columns.at(column, row), I::ROWS)
                    };
                }
            }
        } else {
            for row in 0..m {
                let source = Rows { first: Rows::of(a).at(row, 0), ..columns };
                for column in 0..k {
                    // SAFETY: this column of this row is within `a`, and `space` has room.
                    unsafe { *place(row, column) = *source.at(column, 0) };
                }
            }
        }
        packed
    }

    /// The rest of the panel that has this row.
    #[inline(always)]
    pub(super) fn from<I: Isa>(self, row: usize) -> Left {
        let panel = Rows { pitch: self.panel_len, ..self.first }.at(row / I::ROWS, 0);
        Left { first: Rows { first: panel, ..self.first }.from(row % I::ROWS, 0), ..self }
    }
}

impl Right {
    pub(super) fn in_place(b: Matrix) -> Right {
        Right { first: Rows::of(b), panel_len: None }
    }

    /// Stores each panel row by row, and pads the last with zeros.
    #[target_feature(enable = "avx2")]
    pub(super) fn packed<I: Isa>(b: Matrix, space: &mut [f32]) -> Right {
        let ([k, n], source, width) = (b.shape(), Rows::of(b), I::COLUMNS);
        let whole = panels::<I>(n).filter(|it| it.len() == width && b.strides()[1] == 1).count();
        for rows in pieces(0..k, 4) {
            for panel in 0..whole {
                let to = &mut space[(panel * k + rows.start) * width..][..rows.len() * width];
                for (row, to) in rows.clone().zip(to.chunks_exact_mut(width)) {
                    // SAFETY: these columns of this row are within `b`.
                    unsafe {
                        source.at(row, panel * width).copy_to_nonoverlapping(to.as_mut_ptr(), width)
                    };
                }
            }
        }
        for (columns, panel) in panels::<I>(n).zip(space.chunks_exact_mut(width * k)).skip(whole) {
            if !columns.len().is_multiple_of(I::LANES) {
                panel.fill(0.0);
            }
            let panel = Matrix::in_slice(panel, [k, columns.len()], width);
            // SAFETY: `space` is borrowed mutably.
            unsafe { copy_matrix(b.columns(columns), panel) };
        }
        Right::in_panels::<I>(space, k)
    }

    /// Panels of so many rows that follow one another.
    pub(super) fn in_panels<I: Isa>(space: &mut [f32], depth: usize) -> Right {
        let first = Rows { first: space.as_mut_ptr(), pitch: I::COLUMNS as isize };
        Right { first, panel_len: Some(I::COLUMNS * depth) }
    }

    #[inline(always)]
    pub(super) fn panel(self, index: usize, column: usize) -> Rows {
        self.first.from(0, self.panel_len.map_or(column, |len| index * len))
    }
}
