//! What a product asks the memory for ahead of its use, a few lines during each tile.

use super::{LINE, Rows};
use crate::cpu::view::Matrix;

/// The operands that come next. That of `a` is needed sooner.
pub(super) struct Ahead {
    pub(super) a: Runs,
    pub(super) b: Runs,
}

/// Evenly spaced cache lines.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) first: *mut f32,
    pub(super) step: isize,
}

/// Evenly spaced runs of so many `lines`, of which the first has been asked for up to `line`.
pub(super) struct Runs {
    rows: Rows,
    left: usize,
    step: isize,
    lines: usize,
    line: usize,
}

impl Ahead {
    /// The next run of so many lines. Once all are asked for, it stays at `idle`.
    #[inline(always)]
    pub(super) fn next(&mut self, lines: usize, idle: Rows) -> Run {
        let runs = if self.a.left > 0 { &mut self.a } else { &mut self.b };
        if runs.left == 0 {
            return Run { first: idle.first, step: 0 };
        }
        let first = runs.rows.first.wrapping_offset(runs.line as isize * runs.step);
        runs.line += lines;
        if runs.line >= runs.lines {
            (runs.rows, runs.left, runs.line) = (runs.rows.from(1, 0), runs.left - 1, 0);
        }
        Run { first, step: runs.step }
    }
}

impl Runs {
    pub(super) const NONE: Runs = Runs {
        rows: Rows { first: std::ptr::null_mut(), pitch: 0 },
        left: 0,
        step: 0,
        lines: 0,
        line: 0,
    };

    /// The lines of a matrix, if its rows or its columns have adjacent elements.
    pub(super) fn of(matrix: Matrix) -> Runs {
        let adjacent = [matrix, matrix.transposed()].into_iter().find(|it| it.strides()[1] == 1);
        let Some((rows, [count, len])) = adjacent.map(|it| (Rows::of(it), it.shape())) else {
            return Runs::NONE;
        };
        match len {
            0 => Runs::NONE,
            // One run goes down their last elements. Their first lie in those lines or the ones before.
            1..=LINE => Runs {
                rows: rows.from(0, len - 1),
                left: 1,
                step: rows.pitch,
                lines: count,
                line: 0,
            },
            _ => {
                Runs { rows, left: count, step: LINE as isize, lines: len.div_ceil(LINE), line: 0 }
            }
        }
    }
}
