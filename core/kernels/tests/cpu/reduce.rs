use oarlock_kernels::Reduction::{self, *};
use oarlock_kernels::{Array, DType, Scalar};

use crate::support::*;

const ALL: [Reduction; 5] = [Sum, Max, Min, SumOfSquares, LogSumExp];
const INF: f64 = f64::INFINITY;

fn fold(op: Reduction, x: &[f64]) -> f64 {
    let most = x.iter().copied().fold(-INF, f64::max);
    match op {
        _ if x.iter().any(|x| x.is_nan()) => f64::NAN,
        Sum => x.iter().sum(),
        Max => most,
        Min => x.iter().copied().fold(INF, f64::min),
        SumOfSquares | WideSumOfSquares => x.iter().map(|x| x * x).sum(),
        LogSumExp if most.is_infinite() => most,
        LogSumExp => most + x.iter().map(|x| (x - most).exp()).sum::<f64>().ln(),
    }
}

#[track_caller]
fn check(x: &Array, dims: &[usize]) {
    let kept: Vec<usize> = (0..x.ndim()).filter(|dim| !dims.contains(dim)).collect();
    let n: usize = dims.iter().map(|&dim| x.shape()[dim]).product();
    let grouped = values(&x.permute(&[&kept, dims].concat()).unwrap());
    for op in ALL.into_iter().filter(|op| op.result(x.dtype()).is_some()) {
        let expected: Vec<f64> = grouped.chunks(n).map(|group| fold(op, group)).collect();
        // The reference's own sums of `f64` round once for each term.
        let roundings = if x.dtype() == DType::F64 { n as f64 } else { (n as f64).sqrt() };
        let what = format!("{op:?} of {x:?} along {dims:?}");
        assert_close(&x.reduce(op, dims).unwrap(), &expected, 2.0 * roundings, &what);
    }
}

#[test]
fn reductions_match_on_every_dtype_and_layout() {
    let choices: [&[usize]; 7] = [&[], &[0], &[1], &[2], &[0, 1], &[0, 2], &[0, 1, 2]];
    for &dtype in DType::ALL {
        for x in layouts(&cpu(), dtype, &[3, 19, 37], 1) {
            choices.iter().for_each(|dims| check(&x, dims));
        }
    }
    for (device, dims) in on_devices::<&[usize]>(&[&[0], &[1], &[0, 1]]) {
        check(&sample(&device, DType::F32, &[65, 3301], 2), dims);
    }
}

#[test]
fn infinities_and_nan_reach_the_result_from_anywhere() {
    let cases = [(1.0, f64::NAN), (1.0, INF), (-INF, -INF), (-INF, 500.0), (-INF, f64::NAN)];
    for (device, (usual, odd)) in on_devices(&cases) {
        for (len, at) in [(5, 0), (2100, 40), (2100, 2099), (140_000, 100_000)] {
            let mut x = vec![usual; len];
            x[at] = odd;
            let x = array(&device, DType::F32, &x, &[len / 5, 5]);
            check(&x, if len > 2100 { &[0, 1] } else { &[0] });
            check(&x.flatten().unwrap().narrow(0, 0..len.min(2100)).unwrap(), &[0]);
        }
    }
}

#[test]
fn nothing_reduces_to_the_identity() {
    let x = sample(&cpu(), DType::F32, &[2, 0], 1);
    for (op, identity) in ALL.into_iter().zip([0.0, -INF, INF, 0.0, -INF]) {
        assert_eq!(values(&x.reduce(op, &[1]).unwrap()), [identity; 2]);
        assert_eq!(x.reduce(op, &[0]).unwrap().shape(), [0]);
    }
    assert!(x.reduce(Sum, &[1, 0]).is_err());
}

#[test]
fn long_sums_keep_their_precision() {
    let (n, value) = (1 << 22, f64::from(0.1f32));
    for (device, (op, expected)) in on_devices(&[
        (Sum, n as f64 * value),
        (SumOfSquares, n as f64 * value * value),
        (LogSumExp, value + (n as f64).ln()),
    ]) {
        let x = Array::full(&device, DType::F32, &[n], Scalar::Float(value)).unwrap();
        assert_close(&x.reduce(op, &[0]).unwrap(), &[expected], 4.0, "a long sum");
    }
    let x = Array::full(&cpu(), DType::F32, &[n / 8, 8], Scalar::Float(value)).unwrap();
    assert_close(&x.reduce(Sum, &[0]).unwrap(), &[(n / 8) as f64 * value; 8], 0.0, "columns");
}

#[test]
fn running_sums_match() {
    let cases =
        [([2, 1100, 1], 1), ([3, 5, 7], 0), ([3, 5, 7], 2), ([2, 0, 3], 1), ([3, 41, 1100], 1)];
    for (device, (shape, dim)) in on_devices(&cases) {
        for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool) {
            let x = sample(&device, dtype, &shape, 1);
            let (mut expected, inner) = (values(&x), shape[dim + 1..].iter().product::<usize>());
            for at in (0..x.len()).filter(|at| at / inner % shape[dim] > 0) {
                expected[at] += expected[at - inner];
            }
            assert_close(&x.cumsum(dim).unwrap(), &expected, 0.0, "cumsum");
        }
    }
}

#[test]
fn top_k_puts_nan_first_and_breaks_ties_by_position() {
    let x = array(&cpu(), DType::F32, &[-0.0, f64::NAN, 0.0, INF, -1.0, f64::NAN], &[6]);
    assert_eq!(values(&x.top_k(5).unwrap()), [1.0, 5.0, 3.0, 0.0, 2.0]);
    assert!(x.top_k(0).unwrap().is_empty() && x.top_k(7).is_err());
    for (device, dtype) in on_devices(DType::ALL) {
        let x = sample(&device, dtype, &[37, 901], 1);
        let best = |row: &[f64]| {
            let mut order: Vec<i64> = (0..901).collect();
            order.sort_by(|&i, &j| row[j as usize].total_cmp(&row[i as usize]));
            order.into_iter().take(5)
        };
        let expected: Vec<i64> = values(&x).chunks(901).flat_map(best).collect();
        assert_eq!(x.top_k(5).unwrap().to_vec::<i64>().unwrap(), expected);
    }
}

#[test]
fn argsort_is_stable_and_puts_nan_above_all() {
    let x = array(&cpu(), DType::F32, &[0.0, -f64::NAN, -0.0, INF, -1.0, f64::NAN, -INF], &[7]);
    assert_eq!(values(&x.argsort(false).unwrap()), [6.0, 4.0, 0.0, 2.0, 3.0, 1.0, 5.0]);
    assert_eq!(values(&x.argsort(true).unwrap()), [1.0, 5.0, 3.0, 0.0, 2.0, 4.0, 6.0]);
    for (device, dtype) in on_devices(DType::ALL) {
        let x = sample(&device, dtype, &[37, 901], 1);
        let order = |row: &[f64]| {
            let mut order: Vec<i64> = (0..901).collect();
            order.sort_by(|&i, &j| row[i as usize].partial_cmp(&row[j as usize]).unwrap());
            order
        };
        let expected: Vec<i64> = values(&x).chunks(901).flat_map(order).collect();
        assert_eq!(x.argsort(false).unwrap().to_vec::<i64>().unwrap(), expected);
    }
}
