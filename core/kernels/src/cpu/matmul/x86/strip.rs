//! A few rows of a product, as tiles whose sums fit the registers.

use super::ahead::{Ahead, Run};
use super::pack::{Left, Right, panels};
use super::{Isa, LINE, Rows};

/// `out = addend + a b`, of up to [`LINE`] rows.
pub(super) struct Strip {
    /// Rows, depth in words, and columns.
    pub(super) sizes: [usize; 3],
    pub(super) a: Left,
    pub(super) b: Right,
    pub(super) addend: Option<Rows>,
    pub(super) out: Rows,
}

#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) a: Left,
    pub(super) b: Rows,
    pub(super) addend: Option<Rows>,
    pub(super) out: Rows,
    /// A line of each is asked for at every [`LINE`] steps.
    pub(super) ahead: [Run; 2],
}

impl Strip {
    /// # Safety
    /// The processor has `I`, the matrices have the stated sizes, and nothing else uses `out`
    /// meanwhile.
    #[inline(always)]
    pub(super) unsafe fn compute<I: Isa>(&self, ahead: &mut Ahead) {
        let [m, depth, n] = self.sizes;
        // A panel of `b` stays near for all the rows.
        for (index, columns) in panels::<I>(n).enumerate() {
            let b = self.b.panel(index, columns.start);
            let mut row = 0;
            while row < m {
                let tile = Tile {
                    depth,
                    columns: columns.len(),
                    a: self.a.from::<I>(row),
                    b,
                    addend: self.addend.map(|addend| addend.from(row, columns.start)),
                    out: self.out.from(row, columns.start),
                    ahead: ahead.next(depth / LINE, b),
                };
                // SAFETY: none is given more rows than are left.
                row += unsafe {
                    match m - row {
                        1 => tile.compute::<I, 1>(),
                        2 => tile.compute::<I, 2>(),
                        3 => tile.compute::<I, 3>(),
                        8.. if I::ROWS == 8 => tile.compute::<I, 8>(),
                        _ => tile.compute::<I, 4>(),
                    }
                };
            }
        }
    }
}

impl Tile {
    /// Computes `R` rows, and returns that number.
    #[inline(always)]
    unsafe fn compute<I: Isa, const R: usize>(self) -> usize {
        // SAFETY: each is given as many vectors as cover the columns.
        unsafe {
            match self.columns.div_ceil(I::LANES) {
                1 => I::tile::<R, 1>(self),
                2 => I::tile::<R, 2>(self),
                _ => I::tile::<R, 3>(self),
            }
        }
        R
    }
}
