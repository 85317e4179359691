use oarlock_kernels::{Array, DType, Device, Result, Window, philox};

use crate::support::Within::{Exactly, Roundings};
use crate::support::{Layout, array, pairs, sample, suite};

/// Indices below 9, but for any `bad` one.
fn indices(on: &Device, shape: [usize; 3], whole_rows: bool, bad: Option<i64>) -> Result<Array> {
    let stored = [shape[0], shape[1], if whole_rows { 1 } else { shape[2] }];
    let index = |at| bad.filter(|_| at == 4).unwrap_or((philox(5, at as u64)[0] % 9).into());
    array(on, DType::I64, &stored, index)?.broadcast_to(&shape)
}

#[test]
fn gather_and_scatter() {
    let windows = [(0, 9, None), (2, 5, None), (2, 5, Some(9)), (0, 9, Some(-3)), (4, 0, Some(10))];
    suite(|suite| {
        for (dtype, (start, n, bad)) in pairs(DType::ALL, &windows) {
            let window = Window { start, total: 9, tag: 11 };
            for (case, (inner, whole_rows)) in
                pairs(&[1, 19, 136], &[true, false]).into_iter().enumerate()
            {
                let (shape, taken) = ([2, n, inner], [2, 13, inner]);
                let at = |on: &_| indices(on, taken, whole_rows, bad);
                for layout in [Layout::Contiguous, Layout::ALL[1 + case]] {
                    let what = format!("{dtype}{shape:?} {layout:?} rows {whole_rows} bad {bad:?}");
                    suite.check(&format!("gather {what}"), Exactly, |on| {
                        layout.sample(on, dtype, &shape, 1)?.gather(1, &at(on)?, window)
                    });
                    if dtype != DType::Bool {
                        suite.check(&format!("scatter_add {what}"), Roundings(8.), |on| {
                            let values = layout.sample(on, dtype, &taken, 2)?;
                            sample(on, dtype, &shape, 1)?.scatter_add(1, &at(on)?, &values, window)
                        });
                    }
                }
            }
        }
    });
}
