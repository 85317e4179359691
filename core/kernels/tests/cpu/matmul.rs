use oarlock_kernels::{Array, DType, Scalar};

use crate::support::*;

#[track_caller]
fn check(a: &Array, b: &Array, addend: Option<Array>) {
    let (batch, m, k, n) = (a.shape()[0], a.shape()[1], a.shape()[2], b.shape()[2]);
    let (left, right) = (values(a), values(b));
    let mut expected = addend.as_ref().map_or(vec![0.0; batch * m * n], values);
    for (row, depth) in (0..batch * m).flat_map(|row| (0..k).map(move |depth| (row, depth))) {
        let (factor, terms) = (left[row * k + depth], &right[(row / m * k + depth) * n..]);
        for column in 0..n {
            expected[row * n + column] += factor * terms[column];
        }
    }
    let what = format!("{a:?} times {b:?}");
    assert_close(&a.matmul(b, addend).unwrap(), &expected, 2.0 * k as f64, &what);
}

#[test]
fn products_match_on_every_dtype_and_layout() {
    let device = cpu();
    let sizes =
        [[2, 7, 9, 19], [1, 1, 5, 1], [1, 5, 1, 9], [2, 3, 0, 4], [0, 2, 2, 2], [1, 1, 9, 33]];
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool) {
        for [batch, m, k, n] in sizes {
            for a in layouts(&device, dtype, &[batch, m, k], 1) {
                let addends = layouts(&device, dtype, &[batch, m, n], 3);
                for (b, addend) in layouts(&device, dtype, &[batch, k, n], 2).iter().zip(addends) {
                    check(&a, b, None);
                    check(&a, b, Some(addend));
                }
            }
        }
    }
}

#[test]
fn every_edge_of_a_tile_is_right() {
    let device = cpu();
    for (m, n) in (1..22).flat_map(|m| (1..60).map(move |n| (m, n))) {
        let [a, b, addend] = [[m, 19], [19, n], [m, n]]
            .map(|[rows, columns]| sample(&device, DType::F32, &[1, rows, columns], 1));
        check(&a, &b, Some(addend));
    }
}

#[test]
fn large_products_match_in_every_orientation() {
    let sizes = [
        [1, 50, 1101, 35],
        [1, 13, 21, 4300],
        [1, 3100, 19, 18],
        [5, 50, 30, 100],
        [1, 70, 200, 290],
    ];
    for (device, [batch, m, k, n]) in on_devices(&sizes) {
        let [a, b] = [[batch, m, k], [batch, k, n]].map(|s| layouts(&device, DType::F32, &s, 1));
        let addends = layouts(&device, DType::F32, &[batch, m, n], 3);
        check(&a[0], &b[0], Some(addends[5].clone()));
        check(&a[0], &b[1], None);
        check(&a[1], &b[0], addends.into_iter().next());
        let [a, b] = [[batch, m, k], [batch, k, n]].map(|s| layouts(&device, DType::BF16, &s, 1));
        check(&a[0], &b[1], Some(layouts(&device, DType::BF16, &[batch, m, n], 3).remove(5)));
        check(&a[1], &b[0], None);
    }
}

#[test]
fn stale_memory_never_reaches_the_result() {
    let device = cpu();
    let a = sample(&device, DType::F32, &[1, 41, 41], 1);
    drop(Array::full(&device, DType::F32, &[1 << 18], Scalar::Float(f64::NAN)));
    check(&a, &a, None);
}

#[test]
fn an_unshared_addend_takes_the_result() {
    let device = cpu();
    let [a, addend] = [1, 2].map(|seed| sample(&device, DType::F32, &[1, 4, 4], seed));
    let address = addend.address();
    assert_eq!(a.matmul(&a, Some(addend)).unwrap().address(), address);
    assert!(a.matmul(&a.narrow(1, 0..3).unwrap(), None).is_err());
}
