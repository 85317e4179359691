use oarlock_kernels::{DType, philox};

use crate::support::Within::Roundings;
use crate::support::{FLOATS, Layout, array, pairs, sample, suite};

#[test]
fn sums_of_rows() {
    suite(|suite| {
        for (dtype, (n, width)) in pairs(&FLOATS, &[(9, 1), (9, 19), (7, 136), (0, 8)]) {
            suite.check(&format!("{dtype}[{n}, {width}]"), Roundings(4.), |on| {
                let index = |at| i64::from(philox(5, at as u64)[0] % 11) - 1;
                sample(on, dtype, &[n, width], 1)?.sum_rows(&array(
                    on,
                    DType::I64,
                    &[13, 3],
                    index,
                )?)
            });
        }
    });
}

#[test]
fn grouped_products() {
    let all_sizes: [&[usize]; 3] = [&[5, 0, 1, 17], &[0, 0], &[0, 24, 0]];
    suite(|suite| {
        for (dtype, sizes) in pairs(&FLOATS, &all_sizes) {
            let (n, groups) = (sizes.iter().sum(), sizes.len());
            for (layout, (k, m)) in pairs(&Layout::ALL[..3], &[(16, 24), (7, 3), (0, 2)]) {
                let what = format!("{dtype} in groups of {sizes:?}, {k} to {m}, {layout:?}");
                suite.check_all(&what, Roundings(64.), |on| {
                    let rows = sample(on, dtype, &[n, k], 1)?;
                    let matrices = layout.sample(on, dtype, &[groups, k, m], 2)?;
                    let others = sample(on, dtype, &[n, m], 3)?;
                    Ok([
                        rows.grouped_matmul(&matrices, sizes, None)?,
                        rows.grouped_matmul(&matrices, sizes, Some(others.clone()))?,
                        rows.grouped_outer(&others, sizes, dtype)?,
                        rows.grouped_outer(&others, sizes, dtype.widened())?,
                    ])
                });
            }
        }
    });
}
