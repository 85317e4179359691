use oarlock_kernels::{
    Array, Attention, DType, Device, Dropout, Element, Result, Stream, with_element,
};

use crate::support::Within::Roundings;
use crate::support::{FUSABLE, Layout, array, pairs, suite};

/// Batch, groups, heads, queries, keys and features. No tensor-core kernel takes these head sizes,
/// so all arithmetic is in `f32`.
const SIZES: [[usize; 6]; 5] = [
    [1, 1, 1, 1, 1, 1],
    [2, 2, 3, 5, 9, 7],
    [1, 1, 2, 131, 131, 20],
    [1, 2, 1, 70, 150, 67],
    [1, 1, 1, 9, 66, 255],
];

#[test]
fn attention_and_its_gradient() {
    suite(|suite| {
        for (dtype, sizes) in pairs(&FUSABLE, &SIZES) {
            let [batch, groups, heads, t, s, d] = sizes;
            let (of_queries, of_keys) = ([batch, groups, heads, t, d], [batch, groups, s, d]);
            for (causal, dropped) in pairs(&[true, false], &[false, true]) {
                let strides = [900_001, 300_007, 40_009, 203, 1][..].into();
                let stream = Stream { key: 9, origin: 6, strides };
                let dropout = dropped.then_some(Dropout { probability: 0.25, stream });
                let attention = Attention { causal, dropout, ..Attention::default() };
                let layout = if dropped { Layout::Contiguous } else { Layout::Unaligned };
                let inputs = |on: &Device| {
                    let shapes: [(&[usize], _); 4] =
                        [(&of_queries, 1), (&of_keys, 2), (&of_keys, 3), (&of_queries, 4)];
                    shapes.map(|(shape, seed)| layout.sample(on, dtype, shape, seed).unwrap())
                };
                let forward = |on: &Device| {
                    let [q, k, v, _] = inputs(on);
                    forward_of(attention.clone(), [q, k, v])
                };
                let what = format!("{dtype} {sizes:?} causal {causal} dropout {dropped}");
                suite.check_all(&what, Roundings(64.), forward);
                // Both start from one forward pass, whose rounding would otherwise set them apart.
                let saved = forward(&Device::cpu(1).unwrap()).unwrap();
                suite.check_all(&format!("gradient {what}"), Roundings(128.), |on| {
                    backward_of(attention.clone(), inputs(on), &saved)
                });
            }
        }
    });
}

#[test]
fn attention_with_a_bias_a_mask_or_a_scale() {
    // Two tiles of queries and of keys.
    let [batch, groups, heads, t, s, d] = [2, 2, 2, 66, 70, 5];
    let cases = [
        (DType::F32, Some([1, 1, 1, t, s]), Some([batch, 1, 1, 1, s]), None),
        (DType::BF16, Some([1, groups, heads, 1, s]), None, Some(0.3)),
        (DType::BF16, Some([batch, 1, heads, t, s]), Some([1, 1, 1, t, s]), None),
        (DType::F32, Some([batch, groups, heads, 1, s]), Some([batch, 1, 1, t, 1]), Some(-0.4)),
        (DType::F16, Some([1, groups, 1, t, s]), None, Some(0.)),
        (DType::F32, None, Some([batch, groups, heads, t, s]), None),
        (DType::F32, None, None, Some(0.9)),
    ];
    suite(|suite| {
        for (case, (dtype, bias, mask, scale)) in cases.into_iter().enumerate() {
            let (layout, is_even) = (Layout::ALL[case % 4], case % 2 == 0);
            let attention = |on: &Device| {
                let strides = [900_001, 300_007, 40_009, 203, 1][..].into();
                let stream = Stream { key: 9, origin: 6, strides };
                // A row may be all -∞, or all so low that its log-sum-exp is rounded coarsely.
                let value = |index: usize| match (index / s % 9, index % 11) {
                    (3, _) | (_, 4) => f64::NEG_INFINITY,
                    (2, _) => -1e30,
                    _ => (index % 13) as f64 / 4.,
                };
                let bias_dtype = if is_even { dtype } else { DType::F32 };
                let stored = |shape: &[usize]| array(on, bias_dtype, shape, value);
                Attention {
                    causal: is_even,
                    dropout: (case % 3 == 0).then_some(Dropout { probability: 0.25, stream }),
                    scale,
                    bias: bias.map(|shape| layout.arrange(&shape, stored).unwrap()),
                    mask: mask.map(|shape| layout.sample(on, DType::Bool, &shape, 5).unwrap()),
                    ..Attention::default()
                }
            };
            let inputs = |on: &Device| {
                let draw = |shape: &[usize], seed| layout.sample(on, dtype, shape, seed).unwrap();
                let [q, dy] = [1, 2].map(|seed| draw(&[batch, groups, heads, t, d], seed));
                let [k, v] = [3, 4].map(|seed| draw(&[batch, groups, s, d], seed));
                [q, k, v, dy]
            };
            let forward = |on: &Device| {
                let [q, k, v, _] = inputs(on);
                forward_of(attention(on), [q, k, v])
            };
            suite.check_all(&format!("case {case}"), Roundings(64.), forward);
            let saved = forward(&Device::cpu(1).unwrap()).unwrap();
            suite.check_all(&format!("gradient of case {case}"), Roundings(128.), |on| {
                backward_of(attention(on), inputs(on), &saved)
            });
        }
    });
}

pub fn forward_of(mut attention: Attention, qkv: [Array; 3]) -> Result<[Array; 2]> {
    attention.bias = attention.bias.as_ref().map(for_reference);
    let [y, log_sums] = attention.forward(qkv.each_ref().map(for_reference).each_ref())?;
    Ok([y.cast(qkv[0].dtype())?, log_sums])
}

/// The last result is the gradient of the bias, or else `dy` again.
pub fn backward_of(
    mut attention: Attention,
    inputs: [Array; 4],
    saved: &[Array; 2],
) -> Result<[Array; 4]> {
    attention.bias = attention.bias.as_ref().map(for_reference);
    let [q, k, v, dy] = inputs.each_ref().map(for_reference);
    let saved = saved.each_ref().map(|it| for_reference(&moved(it, q.device())));
    let [dq, dk, dv, last] = if attention.bias.is_some() {
        attention.backward_with_bias([&q, &k, &v], saved.each_ref(), &dy)?
    } else {
        let [dq, dk, dv] = attention.backward([&q, &k, &v], saved.each_ref(), &dy)?;
        [dq, dk, dv, inputs[3].clone()]
    };
    let dtype = inputs[0].dtype();
    Ok([dq.cast(dtype)?, dk.cast(dtype)?, dv.cast(dtype)?, last])
}

/// The CPU gets `f32`, since with AVX-512 BF16 it would round the weights as tensor cores do.
fn for_reference(x: &Array) -> Array {
    if x.device().is_host() { x.cast(DType::F32).unwrap() } else { x.clone() }
}

fn moved(array: &Array, to: &Device) -> Array {
    fn typed<T: Element>(array: &Array, to: &Device) -> Array {
        Array::from_slice(to, &array.to_vec::<T>().unwrap(), array.shape()).unwrap()
    }
    with_element!(array.dtype(), T => typed::<T>(array, to))
}
