//! The tensor-core kernels against the portable ones, which run in `f32` on the same values.

use oarlock_skip::{skip, skip_for_hardware};

use super::{Pass, Variant};
use crate::cuda::{Gpu, Library};
use crate::{
    Array, Attention, Binary, DType, Device, Distribution, Dropout, Result, Scalar, Segments,
    Stream,
};

#[test]
fn compiles_for_ampere_and_hopper() -> Result<()> {
    if Library::Nvrtc.load().is_err() {
        skip("NVRTC is not installed");
        return Ok(());
    }
    for (capability, wgmma) in [([8, 0], false), ([9, 0], true)] {
        for (dtype, head, dropout, sparse) in [
            (DType::BF16, 64, false, false),
            (DType::F16, 128, true, false),
            (DType::BF16, 128, false, true),
            (DType::BF16, 256, false, true),
        ] {
            for pass in [Pass::Forward, Pass::QueryGrad, Pass::KeyGrad] {
                let kernel = Variant { dtype, head, dropout, sparse, wgmma }.kernel(pass);
                assert!(kernel.compiled(capability)?.cubin.starts_with(b"\x7fELF"));
            }
        }
    }
    Ok(())
}

#[test]
fn agrees_in_bf16() -> Result<()> {
    agrees(DType::BF16, &[(64, false), (128, true), (32, false)])
}

#[test]
fn agrees_in_bf16_with_other_heads() -> Result<()> {
    agrees(DType::BF16, &[(64, true), (128, false), (80, false), (256, false), (160, true)])
}

#[test]
fn agrees_in_f16() -> Result<()> {
    agrees(DType::F16, &[(64, true), (128, false), (8, true)])
}

#[test]
fn leaves_unaligned_rows_to_the_portable_kernels() -> Result<()> {
    let Some(device) = real_gpu() else { return Ok(()) };
    let attention = Attention { causal: true, ..Attention::default() };
    for (width, start, aligned) in [(72, 8, true), (72, 1, false), (68, 0, false)] {
        let draw = |key| {
            let rows = normal(&device, key, &[1, 2, 1, 70, width])?.cast(DType::BF16)?;
            rows.narrow(4, start..start + 64)
        };
        let (q, dy, shape) = (draw(1)?, draw(2)?, [1, 2, 70, 64]);
        let qkv = [&q, &draw(3)?.reshape(&shape)?, &draw(4)?.reshape(&shape)?];
        let chosen = Variant::choose(Gpu::of(&device).unwrap(), &attention, &[&qkv]);
        assert_eq!(chosen.is_some(), aligned);
        let [out, log_sums] = attention.forward(qkv)?;
        let [dq, dk, dv] = attention.backward(qkv, [&out, &log_sums], &dy)?;
        let expected = reference(&attention, qkv, &dy)?;
        compare(&[out, log_sums, dq, dk, dv], &expected, &format!("{start} of {width}"))?;
    }
    Ok(())
}

/// Queries, keys, heads in a group, whether the mask is causal, a window, and the length of segments.
type Case = (usize, usize, usize, bool, Option<usize>, Option<usize>);

const CASES: [Case; 11] = [
    (256, 256, 1, true, None, None),
    (200, 333, 3, true, None, None),
    (65, 66, 1, true, None, None),
    (1, 129, 2, true, None, None),
    (131, 67, 2, false, None, None),
    (64, 3, 1, false, None, None),
    (700, 700, 1, true, None, None),
    (700, 700, 1, true, None, Some(100)),
    (500, 700, 2, false, None, Some(290)),
    (200, 333, 3, true, Some(130), Some(250)),
    (200, 67, 2, false, Some(9), None),
];

/// `variants` has head sizes, and whether there is dropout.
fn agrees(dtype: DType, variants: &[(usize, bool)]) -> Result<()> {
    let Some(device) = real_gpu() else { return Ok(()) };
    let gpu = Gpu::of(&device).unwrap();
    for (&(head, dropout), (t, s, heads, causal, window, segment)) in
        variants.iter().flat_map(|variant| CASES.map(|case| (variant, case)))
    {
        // Keys and values are views of one buffer. Scores spread widely enough to move the shift.
        let q = normal(&device, 1, &[2, t, 2, heads, head])?;
        let four = Array::full(&device, DType::F32, &[], Scalar::from(4.))?;
        let q = q.clone().binary(Binary::Mul, four, q.shape(), 0)?;
        let q = q.cast(dtype)?.permute(&[0, 2, 3, 1, 4])?;
        let both = normal(&device, 2, &[2, s, 4, head])?.cast(dtype)?.permute(&[0, 2, 1, 3])?;
        let (k, v) = (both.narrow(1, 0..2)?, both.narrow(1, 2..4)?);
        let dy = normal(&device, 3, q.shape())?.cast(dtype)?;
        // A box of a larger tensor, whose rows start anywhere in a block of random words.
        let strides = [3 * 4 * 701 * 703, 4 * 701 * 703, 701 * 703, 703, 1][..].into();
        let stream = Stream { key: 0x0123_4567_89ab_cdef, origin: (1 << 34) - 1001, strides };
        let dropout = dropout.then_some(Dropout { probability: 0.3, stream });
        let scale = (heads == 2).then_some(0.1);
        let segments = |length: usize| -> Result<Segments> {
            let ids = Vec::from_iter((0..2 * s).map(|at| (at / length) as i64));
            let keys = Array::from_slice(&device, &ids, &[2, s])?;
            Ok(Segments { queries: keys.narrow(1, s - t..s)?, keys })
        };
        let segments = segment.map(segments).transpose()?;
        let attention =
            Attention { causal, window, segments, dropout, scale, ..Attention::default() };
        let qkv = [&q, &k, &v];

        let expected = reference(&attention, qkv, &dy)?;
        let chosen = Variant::choose(gpu, &attention, &[&qkv, &[&dy]]).unwrap();
        for variant in [chosen, Variant { wgmma: false, ..chosen }] {
            let run = || {
                let nan = |dtype, shape| Array::full(&device, dtype, shape, Scalar::from(f64::NAN));
                let (out, log_sums) = (nan(dtype, q.shape())?, nan(DType::F32, &q.shape()[..4])?);
                let [dq, dk, dv] = qkv.map(|like| nan(dtype, like.shape()).unwrap());
                variant.forward(gpu, &attention, qkv, &out, &log_sums)?;
                variant.backward(gpu, &attention, qkv, [&out, &log_sums], &dy, [&dq, &dk, &dv])?;
                Result::Ok([out, log_sums, dq, dk, dv])
            };
            let (first, second) = (run()?, run()?);
            let case = format!("{variant:?}, {heads} x {t} queries, {s} keys");
            compare(&first, &expected, &case)?;
            for (first, second) in first.iter().zip(&second) {
                assert!(first.to_vec::<f32>()? == second.to_vec()?, "{case} varies between runs");
            }
        }
    }
    Ok(())
}

fn reference(attention: &Attention, qkv: [&Array; 3], dy: &Array) -> Result<[Array; 5]> {
    let qkv = qkv.map(|array| array.cast(DType::F32).unwrap());
    let [out, log_sums] = attention.forward(qkv.each_ref())?;
    let [dq, dk, dv] =
        attention.backward(qkv.each_ref(), [&out, &log_sums], &dy.cast(DType::F32)?)?;
    Ok([out, log_sums, dq, dk, dv])
}

/// Allows a few roundings to the result's dtype: over all elements, and in the worst one.
fn compare(actual: &[Array; 5], expected: &[Array; 5], case: &str) -> Result<()> {
    let names = ["out", "log sums", "dq", "dk", "dv"];
    for ((actual, expected), name) in actual.iter().zip(expected).zip(names) {
        let tolerance = match actual.dtype() {
            DType::BF16 => 2f64.powi(-6),
            DType::F16 => 2f64.powi(-9),
            _ => 1e-5,
        };
        let (actual, expected) = (actual.to_vec::<f64>()?, expected.to_vec::<f64>()?);
        // The log sum of a query that sees no key is -∞ in both.
        let pairs = actual
            .into_iter()
            .zip(expected)
            .filter(|&it| it != (f64::NEG_INFINITY, f64::NEG_INFINITY));
        let (errors, expected): (Vec<f64>, Vec<f64>) = pairs.map(|(a, b)| (a - b, b)).unzip();
        let norm = |values: &[f64]| values.iter().map(|x| x * x).sum::<f64>().sqrt();
        let largest = |values: &[f64]| values.iter().fold(0., |most, x| x.abs().max(most));
        let (overall, worst) =
            (norm(&errors) / norm(&expected), largest(&errors) / largest(&expected));
        assert!(
            overall <= tolerance && worst <= 2. * tolerance,
            "{name} of {case}: off by {overall:e} overall, and {worst:e} at worst"
        );
    }
    Ok(())
}

fn normal(device: &Device, key: u64, shape: &[usize]) -> Result<Array> {
    let stream = Stream { key, origin: 0, strides: [1][..].into() };
    Array::random(device, Distribution::Normal, &stream, &[shape.iter().product()])?.reshape(shape)
}

fn real_gpu() -> Option<Device> {
    if crate::cuda::device_count().is_err() {
        skip_for_hardware("tensor cores need a real GPU");
        return None;
    }
    Some(Device::cuda(0).unwrap())
}
