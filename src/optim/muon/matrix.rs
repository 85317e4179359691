//! How a parameter is a matrix, and what the matrix's shape does to its learning rate.

/// How [`Muon`](super::Muon) reads a parameter as a matrix: some dimensions make the rows, and the
/// others the columns.
///
/// The [`RateAdjustment`] takes the rows for a layer's outputs, since PyTorch's linear layers store
/// `[output, input]`. Those of [`nn::Linear`](crate::nn::Linear) have the input first, so
/// `ColumnsFirst` reads them as PyTorch would have them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Matrix {
    /// So many leading dimensions are the rows. `RowsFirst(2)` reads `[a, b, c]` as `a·b × c`.
    RowsFirst(usize),
    /// So many leading dimensions are the columns. `ColumnsFirst(1)` reads `[a, b, c]` as `b·c × a`.
    ColumnsFirst(usize),
}

/// The factor on the learning rate of a matrix: PyTorch's `adjust_lr_fn`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RateAdjustment {
    /// `sqrt(max(1, rows / columns))`.
    #[default]
    Original,
    /// `0.2 * sqrt(max(rows, columns))`, with which a rate and a decay tuned for AdamW carry over.
    MatchRmsAdamW,
    /// `sqrt(rows / columns)`.
    SpectralUnclamped,
}

/// A parameter's elements as two dimensions, in the order in which it stores them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Flat {
    pub sizes: [usize; 2],
    /// Whether the matrix is the transpose of that.
    pub is_transposed: bool,
}

impl Matrix {
    /// `None` unless both the rows and the columns get a dimension.
    pub(super) fn flatten(self, shape: &[usize]) -> Option<Flat> {
        let (Matrix::RowsFirst(leading) | Matrix::ColumnsFirst(leading)) = self;
        (1..shape.len()).contains(&leading).then(|| Flat {
            sizes: [&shape[..leading], &shape[leading..]].map(|it| it.iter().product()),
            is_transposed: matches!(self, Matrix::ColumnsFirst(_)),
        })
    }
}

impl Flat {
    pub fn rows_and_columns(self) -> [usize; 2] {
        let [first, second] = self.sizes;
        if self.is_transposed { [second, first] } else { [first, second] }
    }
}

impl RateAdjustment {
    pub(super) fn factor(self, flat: Flat) -> f64 {
        let [rows, columns] = flat.rows_and_columns().map(|size| size as f64);
        match self {
            RateAdjustment::Original => (rows / columns).max(1.0).sqrt(),
            RateAdjustment::MatchRmsAdamW => 0.2 * rows.max(columns).sqrt(),
            RateAdjustment::SpectralUnclamped => (rows / columns).sqrt(),
        }
    }
}
