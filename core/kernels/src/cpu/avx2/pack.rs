//! Operands as tiles read them: where they lie, or copied into that order.

use std::ops::Range;

use super::tile::{COLUMNS, ROWS};
use super::{LANES, LINE, Rows};
use crate::cpu::copy::copy_matrix;
use crate::cpu::threads::pieces;
use crate::cpu::view::Matrix;

/// Up to [`LINE`] rows of `a`, as panels of [`ROWS`].
#[derive(Clone, Copy)]
pub(super) struct Left {
    pub(super) first: Rows,
    /// The elements from one column to the next, and from one panel to the next.
    pub(super) step: isize,
    pub(super) panel_len: isize,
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
pub(super) fn panels(columns: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let left = columns - start;
        let width = if left.div_ceil(LANES) == 4 { 2 * LANES } else { left.min(COLUMNS) };
        start += width;
        (width > 0).then_some(start - width..start)
    })
}

impl Left {
    pub(super) fn in_place(a: Matrix) -> Left {
        let [pitch, step] = a.strides();
        Left { first: Rows::of(a), step, panel_len: pitch * ROWS as isize }
    }

    /// Stores each panel column by column.
    #[target_feature(enable = "avx2,fma")]
    pub(super) fn packed(a: Matrix, space: &mut [f32]) -> Left {
        let ([m, k], columns) = (a.shape(), Rows::of(a.transposed()));
        let mut panels = space.as_chunks_mut::<ROWS>().0.chunks_exact_mut(k);
        let mut panels: [_; LINE / ROWS] =
            std::array::from_fn(|_| panels.next().expect("there is room for each panel"));
        if m == LINE && a.strides()[0] == 1 {
            for column in 0..k {
                for (index, panel) in panels.iter_mut().enumerate() {
                    // SAFETY: these rows of this column are within `a`.
                    panel[column] = unsafe { *columns.at(column, index * ROWS).cast() };
                }
            }
        } else {
            for row in 0..m {
                let source = Rows { first: Rows::of(a).at(row, 0), ..columns };
                for (column, to) in panels[row / ROWS].iter_mut().enumerate() {
                    // SAFETY: this column of this row is within `a`.
                    to[row % ROWS] = unsafe { *source.at(column, 0) };
                }
            }
        }
        let first = Rows { first: space.as_mut_ptr(), pitch: 1 };
        Left { first, step: ROWS as isize, panel_len: (ROWS * k) as isize }
    }
}

impl Right {
    pub(super) fn in_place(b: Matrix) -> Right {
        Right { first: Rows::of(b), panel_len: None }
    }

    /// Stores each panel row by row, and pads the last with zeros.
    #[target_feature(enable = "avx2,fma")]
    pub(super) fn packed(b: Matrix, space: &mut [f32]) -> Right {
        let ([k, n], source) = (b.shape(), Rows::of(b));
        let packed = space.as_chunks_mut::<COLUMNS>().0;
        let whole = panels(n).filter(|it| it.len() == COLUMNS && b.strides()[1] == 1).count();
        for rows in pieces(0..k, 4) {
            for panel in 0..whole {
                for (row, to) in rows.clone().zip(&mut packed[panel * k..][rows.clone()]) {
                    // SAFETY: these columns of this row are within `b`.
                    *to = unsafe { *source.at(row, panel * COLUMNS).cast() };
                }
            }
        }
        for (columns, panel) in panels(n).zip(space.chunks_exact_mut(COLUMNS * k)).skip(whole) {
            if !columns.len().is_multiple_of(LANES) {
                panel.fill(0.0);
            }
            let panel = Matrix::in_slice(panel, [k, columns.len()], COLUMNS);
            // SAFETY: `space` is borrowed mutably.
            unsafe { copy_matrix(b.columns(columns), panel) };
        }
        let first = Rows { first: space.as_mut_ptr(), pitch: COLUMNS as isize };
        Right { first, panel_len: Some(COLUMNS * k) }
    }

    #[inline(always)]
    pub(super) fn panel(self, index: usize, column: usize) -> Rows {
        self.first.from(0, self.panel_len.map_or(column, |len| index * len))
    }
}
