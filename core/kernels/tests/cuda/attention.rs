use oarlock_kernels::{Array, Attention, Device, Dropout, Element, Stream, with_element};

use crate::support::Within::Roundings;
use crate::support::{FUSABLE, Layout, pairs, suite};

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
                let attention = Attention { causal, dropout };
                let layout = if dropped { Layout::Contiguous } else { Layout::Unaligned };
                let inputs = |on: &Device| {
                    let shapes: [(&[usize], _); 4] =
                        [(&of_queries, 1), (&of_keys, 2), (&of_keys, 3), (&of_queries, 4)];
                    shapes.map(|(shape, seed)| layout.sample(on, dtype, shape, seed).unwrap())
                };
                let forward = |on: &Device| {
                    let [q, k, v, _] = inputs(on);
                    attention.forward([&q, &k, &v])
                };
                let what = format!("{dtype} {sizes:?} causal {causal} dropout {dropped}");
                suite.check_all(&what, Roundings(64.), forward);
                // Both start from one forward pass, whose rounding would otherwise set them apart.
                let saved = forward(&Device::cpu(1).unwrap()).unwrap();
                suite.check_all(&format!("gradient {what}"), Roundings(128.), |on| {
                    let ([q, k, v, dy], saved) =
                        (inputs(on), saved.each_ref().map(|x| moved(x, on)));
                    attention.backward([&q, &k, &v], saved.each_ref(), &dy)
                });
            }
        }
    });
}

fn moved(array: &Array, to: &Device) -> Array {
    fn typed<T: Element>(array: &Array, to: &Device) -> Array {
        Array::from_slice(to, &array.to_vec::<T>().unwrap(), array.shape()).unwrap()
    }
    with_element!(array.dtype(), T => typed::<T>(array, to))
}
