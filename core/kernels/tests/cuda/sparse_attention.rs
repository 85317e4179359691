//! Attention with a window, segments or a query offset.

use oarlock_kernels::{Array, Attention, DType, Device, Dropout, Result, Segments, Stream};

use crate::attention::{backward_of, forward_of};
use crate::support::Within::Roundings;
use crate::support::{array, gpu, sample, suite};

/// The id of the token at a position.
type Ids = fn(i64) -> i64;

const SHORT_RUNS: Option<Ids> = Some(|at| at / 37);
/// Some tiles lie within one segment. The ids fall, and differ only above 32 bits.
const LONG_RUNS: Option<Ids> = Some(|at| (-(at + 30) / 170) << 40);
const RETURNING_RUNS: Option<Ids> = Some(|at| at / 70 % 2);
const SCATTERED: Option<Ids> = Some(|at| at * at % 7);

#[derive(Debug, Clone, Copy)]
struct Case {
    queries: usize,
    keys: usize,
    causal: bool,
    window: Option<usize>,
    offset: Option<isize>,
    ids: Option<Ids>,
}

const PLAIN: Case =
    Case { queries: 150, keys: 150, causal: true, window: None, offset: None, ids: None };

const CASES: [Case; 11] = [
    Case { window: Some(1), ..PLAIN },
    Case { queries: 200, keys: 200, window: Some(130), ..PLAIN },
    Case { ids: SHORT_RUNS, ..PLAIN },
    Case { queries: 260, keys: 260, causal: false, ids: LONG_RUNS, ..PLAIN },
    Case { queries: 1, keys: 300, window: Some(70), ids: LONG_RUNS, ..PLAIN },
    Case { queries: 66, keys: 215, ids: RETURNING_RUNS, ..PLAIN },
    Case { causal: false, window: Some(20), ids: SCATTERED, ..PLAIN },
    // Some queries see no key, and some keys no query.
    Case { keys: 70, causal: false, window: Some(9), ..PLAIN },
    Case { offset: Some(-75), ids: SHORT_RUNS, ..PLAIN },
    Case { keys: 67, offset: Some(90), window: Some(50), ..PLAIN },
    Case { keys: 67, offset: Some(isize::MIN), ..PLAIN },
];

impl Case {
    fn attention(self, on: &Device, has_dropout: bool) -> Result<Attention> {
        let Case { queries, keys, causal, window, offset, ids } = self;
        let segments = |id: Ids| -> Result<Segments> {
            let from = |first: isize, tokens: usize| {
                let of = |at: usize| id((at / tokens * 9 + at % tokens) as i64 + first as i64);
                array(on, DType::I64, &[2, tokens], of)
            };
            let first_query = offset.unwrap_or(keys as isize - queries as isize);
            Ok(Segments { queries: from(first_query, queries)?, keys: from(0, keys)? })
        };
        let strides = [900_001, 300_007, 120_011, 303, 1][..].into();
        let stream = Stream { key: 9, origin: 6, strides };
        Ok(Attention {
            causal,
            window,
            query_offset: offset,
            segments: ids.map(segments).transpose()?,
            dropout: has_dropout.then_some(Dropout { probability: 0.25, stream }),
            ..Attention::default()
        })
    }

    /// Queries, keys, values, and the gradient of the result.
    fn inputs(self, on: &Device, dtype: DType, heads: usize, width: usize) -> Result<[Array; 4]> {
        let of_queries = |seed| sample(on, dtype, &[2, 1, heads, self.queries, width], seed);
        let of_keys = |seed| sample(on, dtype, &[2, 1, self.keys, width], seed);
        Ok([of_queries(1)?, of_keys(2)?, of_keys(3)?, of_queries(4)?])
    }
}

#[test]
fn the_portable_kernels_agree_with_the_cpu() {
    let narrow = CASES.map(|case| (case, DType::F32, 3));
    let wide = Case { queries: 9, keys: 70, window: Some(40), ids: SHORT_RUNS, ..PLAIN };
    suite(|suite| {
        let cases = narrow.into_iter().chain([(wide, DType::BF16, 264)]);
        for (index, (case, dtype, width)) in cases.enumerate() {
            let has_bias = index % 4 == 2;
            let attention = |on: &Device| -> Result<Attention> {
                let bias = || sample(on, DType::F32, &[1, 1, 1, case.queries, case.keys], 5);
                let bias = has_bias.then(bias).transpose()?;
                Ok(Attention { bias, ..case.attention(on, index % 3 == 2)? })
            };
            let inputs = |on: &Device| case.inputs(on, dtype, 1 + index % 2, width);
            let forward = |on: &Device| {
                let [q, k, v, _] = inputs(on)?;
                forward_of(attention(on)?, [q, k, v])
            };
            suite.check_all(&format!("{case:?}"), Roundings(64.), forward);
            let saved = forward(&Device::cpu(1).unwrap()).unwrap();
            suite.check_all(&format!("gradient of {case:?}"), Roundings(128.), |on| {
                backward_of(attention(on)?, inputs(on)?, &saved)
            });
        }
    });
}

#[test]
fn the_tensor_cores_agree_with_the_cpu() -> Result<()> {
    let (Some(gpu), cpu) = (gpu(), Device::cpu(1)?) else { return Ok(()) };
    let ragged = Case { queries: 70, keys: 131, ..PLAIN };
    let narrow = CASES.map(|case| (case, DType::BF16, 8, false));
    let others = [
        (ragged, DType::BF16, 8, false),
        (Case { queries: 66, keys: 70, ..PLAIN }, DType::BF16, 256, false),
        (Case { queries: 9, keys: 70, window: Some(40), ..PLAIN }, DType::F16, 136, true),
        (Case { window: Some(40), ids: SHORT_RUNS, ..ragged }, DType::F16, 72, true),
    ];
    for (index, (case, dtype, width, has_dropout)) in narrow.into_iter().chain(others).enumerate() {
        let results = |on: &Device, computed: DType| -> Result<_> {
            let inputs = case.inputs(on, dtype, 1 + index % 2, width)?;
            let [q, k, v, dy] = inputs.map(|it| it.cast(computed).unwrap());
            let attention = case.attention(on, has_dropout)?;
            let [y, log_sums] = attention.forward([&q, &k, &v])?;
            let [dq, dk, dv] = attention.backward([&q, &k, &v], [&y, &log_sums], &dy)?;
            Ok([y, log_sums, dq, dk, dv])
        };
        let pairs = results(&gpu, dtype)?.into_iter().zip(results(&cpu, DType::F32)?);
        for ((found, wanted), name) in pairs.zip(["y", "log sums", "dq", "dk", "dv"]) {
            // Weights are rounded to 16 bits, so errors are relative to the largest element.
            let tolerance = match found.dtype() {
                DType::BF16 => 2f32.powi(-6),
                DType::F16 => 2f32.powi(-9),
                _ => 1e-5,
            };
            let (found, wanted) = (found.to_vec::<f32>()?, wanted.to_vec::<f32>()?);
            let largest =
                wanted.iter().filter(|it| it.is_finite()).fold(1., |most, it| it.abs().max(most));
            for (at, (x, y)) in found.into_iter().zip(wanted).enumerate() {
                let agrees = x == y || (x - y).abs() <= tolerance * largest;
                assert!(agrees, "element {at} of {name} is {x}, not {y}, in {case:?}");
            }
        }
    }
    Ok(())
}

/// A tile that is visited and then masked has weights of 0, and 0 times NaN is NaN. So NaN in some
/// tokens shows which tiles meet them.
#[test]
fn hidden_tiles_are_not_visited() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let (tokens, poisoned, reached) = (384, 188..196, 64..320);
    let whole = Case { queries: tokens, keys: tokens, causal: false, ..PLAIN };
    // The first takes the portable kernels, and the second the tensor cores.
    for (dtype, width) in [(DType::F32, 3), (DType::BF16, 8)] {
        let token = |at: usize| at / width % tokens;
        let value = |at: usize| if poisoned.contains(&token(at)) { f64::NAN } else { 0.5 };
        let k = array(&gpu, dtype, &[2, 1, tokens, width], value)?;
        let q = k.reshape(&[2, 1, 1, tokens, width])?;
        let packed = Case { ids: Some(|at| at / 16), ..whole };
        for case in [Case { window: Some(8), ..whole }, packed, Case { causal: true, ..packed }] {
            let attention = case.attention(&gpu, false)?;
            let [y, log_sums] = attention.forward([&q, &k, &k])?;
            // The gradient starts from clean results, so that NaN spreads by one step only.
            let clean = |like: &Array| Array::zeros(&gpu, like.dtype(), like.shape());
            let [dq, dk, dv] =
                attention.backward([&q, &k, &k], [&clean(&y)?, &clean(&log_sums)?], &q)?;
            for result in [y, dq, dk, dv] {
                for (at, x) in result.to_vec::<f32>()?.into_iter().enumerate() {
                    let is_right = match x.is_nan() {
                        true => reached.contains(&token(at)),
                        false => !poisoned.contains(&token(at)),
                    };
                    assert!(is_right, "token {} is {x} in {dtype} {case:?}", token(at));
                }
            }
        }
    }
    Ok(())
}
