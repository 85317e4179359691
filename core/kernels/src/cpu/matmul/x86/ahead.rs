//! What a product asks the memory for ahead of its use, a few lines during each tile.

use super::Rows;
use crate::cpu::view::Matrix;

const LINE_BYTES: usize = 64;

/// The parts of the operands that come next.
pub(super) struct Ahead<'a> {
    pub(super) a: Runs,
    pub(super) b: Runs,
    /// What follows `b`, for as long as there is time.
    pub(super) later: &'a [Matrix<'a>],
}

/// Cache lines that are `step` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) first: *const u8,
    pub(super) step: isize,
}

/// Runs of so many `lines` that are `pitch` bytes apart. The first has been asked for up to `line`.
pub(super) struct Runs {
    first: Run,
    pitch: isize,
    left: usize,
    lines: usize,
    line: usize,
}

impl Ahead<'_> {
    pub(super) const NONE: Self = Ahead { a: Runs::NONE, b: Runs::NONE, later: &[] };

    /// The next run of so many lines, of each operand. Once all are asked for, it stays at `idle`.
    #[inline(always)]
    pub(super) fn next(&mut self, lines: usize, idle: Rows) -> [Run; 2] {
        if self.b.left == 0
            && let Some(&next) = self.later.split_off_first()
        {
            self.b = Runs::of(next);
        }
        [self.a.next(lines, idle), self.b.next(lines, idle)]
    }
}

impl Run {
    #[inline(always)]
    fn shifted(self, bytes: isize) -> Run {
        Run { first: self.first.wrapping_offset(bytes), ..self }
    }
}

impl Runs {
    pub(super) const NONE: Runs = Runs {
        first: Run { first: std::ptr::null(), step: 0 },
        pitch: 0,
        left: 0,
        lines: 0,
        line: 0,
    };

    /// The lines of a matrix, if its rows or its columns have adjacent elements.
    pub(super) fn of(matrix: Matrix) -> Runs {
        let adjacent = [matrix, matrix.transposed()].into_iter().find(|it| it.strides()[1] == 1);
        let Some(rows) = adjacent else { return Runs::NONE };
        let ([count, len], size) = (rows.shape(), rows.dtype().size());
        let (first, pitch) = (rows.address() as *const u8, rows.strides()[0] * size as isize);
        let (count, len) =
            if pitch == (len * size) as isize { (1, count * len) } else { (count, len) };
        match count.min(1) * len * size {
            0 => Runs::NONE,
            // One run goes down their last elements. Their first lie in those lines or the ones before.
            bytes @ 1..=LINE_BYTES => {
                let first = Run { first: first.wrapping_add(bytes - 1), step: pitch };
                Runs { first, left: 1, lines: count, ..Runs::NONE }
            }
            bytes => {
                let first = Run { first, step: LINE_BYTES as isize };
                Runs { first, pitch, left: count, lines: bytes.div_ceil(LINE_BYTES), line: 0 }
            }
        }
    }

    #[inline(always)]
    fn next(&mut self, lines: usize, idle: Rows) -> Run {
        if self.left == 0 {
            return Run { first: idle.first.cast(), step: 0 };
        }
        let next = self.first.shifted(self.line as isize * self.first.step);
        self.line += lines;
        if self.line >= self.lines {
            (self.first, self.left, self.line) = (self.first.shifted(self.pitch), self.left - 1, 0);
        }
        next
    }
}
