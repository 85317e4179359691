use oarlock_kernels::{DType, Reduction};

use crate::support::Within::{Exactly, Roundings};
use crate::support::{FLOATS, Layout, array, edges, pairs, sample, suite};

#[test]
fn sums() {
    reductions(&[Reduction::Sum, Reduction::SumOfSquares]);
}

#[test]
fn extremes() {
    reductions(&[Reduction::Max, Reduction::Min, Reduction::LogSumExp]);
}

#[test]
fn wide_sums_of_squares() {
    suite(|suite| {
        for (dtype, shape) in pairs(&FLOATS, &[[3, 701, 1], [2, 9, 43], [1, 70001, 1]]) {
            // Powers of two add up exactly, and these overflow once squared.
            let unit = if dtype == DType::F16 { 1024. } else { 2f64.powi(70) };
            suite.check(&format!("{dtype}{shape:?}"), Exactly, |on| {
                let x = array(on, dtype, &shape, |at| unit * (at % 3) as f64)?;
                x.reduce(Reduction::WideSumOfSquares, &[1])
            });
        }
    });
}

#[test]
fn normalizers() {
    suite(|suite| {
        for ((dtype, n), layout) in pairs(&pairs(&FLOATS, &[1, 37, 5003]), &Layout::ALL) {
            let case = |on: &_| layout.sample(on, dtype, &[3, n], 1)?.normalizers();
            suite.check(&format!("{dtype} {n} {layout:?}"), Roundings(16.), case);
        }
    });
}

fn reductions(ops: &[Reduction]) {
    // The last two are long enough to be cut into parts.
    let shapes = [[3, 1, 5], [5, 37, 1], [2, 9, 43], [3, 701, 1], [1, 1201, 24], [1, 70001, 1]];
    suite(|suite| {
        for (op, dtype) in pairs(ops, DType::ALL) {
            if op.result(dtype).is_none() {
                continue;
            }
            for (shape, layout) in pairs(&shapes, &Layout::ALL) {
                if shape[1] > 1000 && !matches!(layout, Layout::Contiguous | Layout::Gapped) {
                    continue;
                }
                // Partial sums grow as the root of their length, and so does their number's effect.
                let within = match op {
                    Reduction::Max | Reduction::Min => Exactly,
                    Reduction::Sum => Roundings(4. + shape[1].min(2000) as f64 / 4.),
                    _ => Roundings(16.),
                };
                let case = |on: &_| layout.sample(on, dtype, &shape, 1)?.reduce(op, &[1]);
                suite.check(&format!("{op:?} {dtype}{shape:?} {layout:?}"), within, case);
            }
            suite.check_all(&format!("{op:?} {dtype} edges"), Roundings(4.), |on| {
                let x = edges(on, dtype)?;
                let n = x.len();
                let first = x.reshape(&[1, n, 1])?.broadcast_to(&[1, n, n])?;
                let both = x.broadcast_to(&[2, n, n])?.write(&[0..1, 0..n, 0..n], &first)?;
                let adjacent = both.permute(&[1, 2, 0])?.contiguous()?;
                Ok([both.reduce(op, &[0])?, adjacent.reduce(op, &[2])?])
            });
        }
    });
}

#[test]
fn running_sums_and_ranks() {
    suite(|suite| {
        for &dtype in DType::ALL {
            for shape in [[3, 1, 2], [5, 19, 1], [2, 601, 3], [2, 21, 45]] {
                if dtype != DType::Bool {
                    let case = |on: &_| sample(on, dtype, &shape, 1)?.cumsum(1);
                    let within = Roundings(4. + shape[1] as f64 / 4.);
                    suite.check(&format!("cumsum {dtype}{shape:?}"), within, case);
                }
            }
            for (n, k) in [(1, 1), (37, 5), (37, 37), (1031, 3)] {
                let case = |on: &_| sample(on, dtype, &[3, n], 1)?.top_k(k);
                suite.check(&format!("top {k} of {n} {dtype}"), Exactly, case);
            }
            suite.check(&format!("top_k {dtype} edges"), Exactly, |on| edges(on, dtype)?.top_k(12));
            let ties = |on: &_| array(on, dtype, &[9], |at| [f64::NAN, 1., 0.][at % 3])?.top_k(7);
            suite.check(&format!("top_k {dtype} ties"), Exactly, ties);
        }
    });
}

#[test]
fn sorting() {
    suite(|suite| {
        for (dtype, descending) in pairs(DType::ALL, &[false, true]) {
            suite.check_all(&format!("{dtype}, descending: {descending}"), Exactly, |on| {
                let sorted = |n| sample(on, dtype, &[3, n], 1)?.argsort(descending);
                let ties = array(on, dtype, &[13], |at| [f64::NAN, 0., 1., -0.][at % 4])?;
                let (ties, edges) =
                    (ties.argsort(descending)?, edges(on, dtype)?.argsort(descending)?);
                Ok([sorted(1)?, sorted(2)?, sorted(37)?, sorted(64)?, sorted(301)?, ties, edges])
            });
        }
    });
}
