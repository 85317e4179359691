use oarlock_kernels::{Array, Binary, DType, Device, Result, Scalar, philox};

use crate::support::Within::Exactly;
use crate::support::{Layout, Suite, array, pairs, suite};

/// Batch, m, k and n.
const SIZES: [[usize; 4]; 8] = [
    [1, 1, 1, 1],
    [1, 1, 9, 5],
    [3, 7, 1, 5],
    [2, 5, 9, 1],
    [2, 67, 35, 70],
    [1, 32, 64, 48],
    [1, 16, 24, 1033],
    [1, 16, 1033, 24],
];

/// Floats are sixteenths up to 2. Their products sum exactly in `f32`, in any order, but not in
/// 16 bits.
fn sample(on: &Device, dtype: DType, shape: &[usize], seed: u64) -> Result<Array> {
    array(on, dtype, shape, |index| {
        let steps = i64::from(philox(seed, index as u64)[0] % 65) - 32;
        if dtype.is_float() { Scalar::Float(steps as f64 / 16.) } else { Scalar::Int(steps) }
    })
}

/// Some of cuBLASLt's kernels round a 16-bit product before they add to it, and some do not.
fn check_with_addend(
    suite: &mut Suite,
    what: &str,
    inputs: impl Fn(&Device) -> Result<[Array; 3]>,
) {
    let fused = |on: &_| inputs(on).and_then(|[a, b, addend]| a.matmul(&b, Some(addend)));
    suite.check_either(what, fused, |on| {
        let [a, b, addend] = inputs(on)?;
        let product = a.matmul(&b, None)?;
        product.clone().binary(Binary::Add, addend, product.shape(), 0)
    });
}

#[test]
fn products() {
    suite(|suite| {
        for (dtype, [batch, m, k, n]) in pairs(&DType::ALL[..7], &SIZES) {
            let what = format!("{dtype} {batch}x{m}x{k}x{n}");
            let operands = |on: &_, layouts: [Layout; 2], swapped: [bool; 2]| {
                [(0, [m, k]), (1, [k, n])].map(|(side, [rows, columns])| {
                    let stored =
                        |shape| layouts[side].arrange(shape, |x| sample(on, dtype, x, side as u64));
                    match swapped[side] {
                        true => stored(&[batch, columns, rows])?.permute(&[0, 2, 1]),
                        false => stored(&[batch, rows, columns]),
                    }
                })
            };
            for (index, layout) in Layout::ALL.into_iter().enumerate() {
                for (left, right) in pairs(&[false, true], &[false, true]) {
                    let other = if left { layout } else { Layout::ALL[index / 2] };
                    let what = format!("{what} {layout:?} {left} by {other:?} {right}");
                    suite.check(&what, Exactly, |on| {
                        let [a, b] = operands(on, [layout, other], [left, right]);
                        a?.matmul(&b?, None)
                    });
                }
                check_with_addend(suite, &format!("{what} plus {layout:?}"), |on| {
                    let [a, b] = operands(on, [Layout::Padded; 2], [false; 2]);
                    Ok([a?, b?, layout.arrange(&[batch, m, n], |x| sample(on, dtype, x, 3))?])
                });
            }
            check_with_addend(suite, &format!("{what} shared factor, unaligned bias"), |on| {
                let b = sample(on, dtype, &[k, n], 2)?.broadcast_to(&[batch, k, n])?;
                let bias = Layout::Unaligned.arrange(&[n], |x| sample(on, dtype, x, 3))?;
                Ok([sample(on, dtype, &[batch, m, k], 1)?, b, bias])
            });
        }
        suite.check("a batch beyond one grid", Exactly, |on| {
            let x = sample(on, DType::F32, &[70000, 2, 2], 1)?;
            x.matmul(&x, Some(x.clone()))
        });
    });
}

#[test]
fn sixteen_bit_factors_add_to_f32() {
    suite(|suite| {
        for (dtype, [batch, m, k, n]) in pairs(&[DType::BF16, DType::F16], &SIZES) {
            suite.check_all(&format!("{dtype} {batch}x{m}x{k}x{n}"), Exactly, |on| {
                let a = sample(on, dtype, &[batch, k, m], 1)?.permute(&[0, 2, 1])?;
                let b = sample(on, dtype, &[batch, k, n], 2)?;
                let twice = a.matmul_widened(&b, Some(a.matmul_widened(&b, None)?))?;
                let wide = a.cast(DType::F32)?.matmul(&b.cast(DType::F32)?, None)?;
                let wanted = wide.clone().binary(Binary::Add, wide, twice.shape(), 0)?;
                assert_eq!(twice.to_vec::<f32>()?, wanted.to_vec::<f32>()?);
                Ok([twice])
            });
        }
    });
}

#[test]
fn f32_factors_keep_every_bit() {
    suite(|suite| {
        suite.check("a product with the identity", Exactly, |on| {
            let identity = array(on, DType::F32, &[1, 128, 128], |index| index % 129 == 0)?;
            crate::support::sample(on, DType::F32, &[1, 128, 128], 1)?.matmul(&identity, None)
        });
    });
}

#[test]
fn long_ragged_dimensions() {
    suite(|suite| {
        let sizes = [[4099, 8, 16], [8, 4099, 16], [8, 16, 4099], [16, 4097, 8], [8, 16, 4097]];
        for ([m, k, n], swapped) in pairs(&sizes, &[false, true]) {
            suite.check_all(&format!("{m}x{k}x{n} swapped {swapped}"), Exactly, |on| {
                // Short sums of signs are exact even in 16 bits.
                let signs = |shape: [usize; 3], seed| {
                    let sign = |at| i64::from(philox(seed, at as u64)[0] % 3) - 1;
                    let order = if swapped { [0, 2, 1] } else { [0, 1, 2] };
                    let stored = |shape: &[usize]| array(on, DType::BF16, shape, sign);
                    Layout::Padded.arrange(&order.map(|dim| shape[dim]), stored)?.permute(&order)
                };
                let (a, b) = (signs([1, m, k], 1)?, signs([1, k, n], 2)?);
                let with = |rows| a.matmul(&b, Some(signs([1, rows, n], 3)?));
                Ok([a.matmul(&b, None)?, with(1)?, with(m)?])
            });
        }
    });
}

#[test]
fn tf32_rounds_the_factors_only_when_it_is_allowed() -> oarlock_kernels::Result<()> {
    let Some(on) = crate::support::gpu() else { return Ok(()) };
    let (fine, gpu) = (1. + 2f32.powi(-13), oarlock_kernels::cuda::Gpu::of(&on).unwrap());
    let [x, ones] = [fine, 1.].map(|it| Array::full(&on, DType::F32, &[1, 128, 128], it.into()));
    let (x, ones) = (x?, ones?);
    for (is_allowed, wanted) in [(false, 128. * fine), (true, 128.), (false, 128. * fine)] {
        gpu.allow_tf32(is_allowed);
        assert!(x.matmul(&ones, None)?.to_vec::<f32>()?.iter().all(|&it| it == wanted));
    }
    Ok(())
}
