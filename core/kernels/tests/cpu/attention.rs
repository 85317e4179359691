use oarlock_kernels::{Array, Attention, DType, Dropout};

use crate::random::{mask, stream};
use crate::support::*;

fn dot(x: &[f64], y: &[f64]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

fn check(attention: &Attention, qkv: [&Array; 3], dy: &Array) {
    let (&[batch, groups, heads, t, d], s) = (dy.shape(), qkv[1].shape()[2]) else { panic!() };
    let forward = attention.forward(qkv).unwrap();
    let grads = attention.backward(qkv, forward.each_ref(), dy).unwrap();
    let ([q, k, v], dy, rounded_y) = (qkv.map(values), values(dy), values(&forward[0]));
    let all = [batch, groups, heads, t, s];
    let mask = attention.dropout.as_ref().map(|dropout| mask(dropout, &all));
    let [mut y, mut dq, mut dk, mut dv] = [&q, &q, &k, &v].map(|x| vec![0.0; x.len()]);
    let (mut log_sums, scale) = (vec![], (d as f64).sqrt().recip());
    let span = |row: usize| row * d..(row + 1) * d;
    for query in 0..q.len() / d {
        let seen = if attention.causal { query % t + 1 + s - t } else { s };
        let (first_key, own) = (query / (heads * t) * s, span(query));
        let score = |j: usize| dot(&q[own.clone()], &k[span(first_key + j)]) * scale;
        let total: f64 = (0..seen).map(|j| score(j).exp()).sum();
        log_sums.push(total.ln());
        // The backward pass is given the result as rounded to its dtype.
        let mean = dot(&dy[own.clone()], &rounded_y[own.clone()]);
        for j in 0..seen {
            let (weight, key) = (score(j).exp() / total, span(first_key + j));
            let kept = mask.as_ref().map_or(1.0, |mask| mask[query * s + j]);
            let d_score = weight * (kept * dot(&dy[own.clone()], &v[key.clone()]) - mean) * scale;
            for (at, key) in own.clone().zip(key) {
                y[at] += weight * kept * v[key];
                dv[key] += weight * kept * dy[at];
                dq[at] += d_score * k[key];
                dk[key] += d_score * q[at];
            }
        }
    }
    for (actual, expected) in forward.iter().chain(&grads).zip([y, log_sums, dq, dk, dv]) {
        assert_close(actual, &expected, 32.0, &format!("{attention:?}"));
    }
}

#[test]
fn attention_and_its_gradients_match() {
    let sizes = [
        [1, 1, 1, 1, 1, 1],
        [2, 0, 2, 3, 3, 4],
        [1, 2, 0, 3, 3, 4],
        [2, 2, 3, 5, 9, 7],
        [1, 3, 2, 67, 70, 19],
        [1, 1, 1, 2, 1100, 8],
    ];
    for (device, [batch, groups, heads, t, s, d]) in on_devices(&sizes) {
        let stream = stream(&[1 << 30, 1 << 25, 1 << 20, s + 1, 1]);
        let dropout = Some(Dropout { probability: 0.25, stream });
        let cases = [
            (DType::F32, true, None, 0),
            (DType::F32, false, dropout.clone(), 1),
            (DType::F32, true, dropout.clone(), 3),
            (DType::BF16, true, dropout, 3),
            (DType::F16, false, None, 0),
        ];
        for (dtype, causal, dropout, layout) in cases {
            let draw = |shape: &[usize], seed| layouts(&device, dtype, shape, seed).remove(layout);
            let [q, dy] = [1, 2].map(|seed| draw(&[batch, groups, heads, t, d], seed));
            let [k, v] = [3, 4].map(|seed| draw(&[batch, groups, s, d], seed));
            check(&Attention { causal, dropout }, [&q, &k, &v], &dy);
        }
    }
}

#[test]
fn memory_grows_linearly_with_the_sequence() {
    let peak = |t: usize| {
        let q = sample(&cpu(), DType::F32, &[1, 1, 1, t, 8], 1);
        let k = q.reshape(&[1, 1, t, 8]).unwrap();
        let attention = Attention { causal: true, dropout: None };
        let forward = attention.forward([&q, &k, &k]).unwrap();
        attention.backward([&q, &k, &k], forward.each_ref(), &q).unwrap();
        q.device().memory_use().peak_bytes
    };
    assert!(peak(2048) <= 8 * peak(256));
}

#[test]
fn undefined_attention_is_an_error() {
    let device = cpu();
    for (causal, [t, s, d]) in [(true, [3, 2, 4]), (false, [3, 0, 4]), (false, [3, 3, 0])] {
        let q = sample(&device, DType::F32, &[1, 1, 1, t, d], 1);
        let k = sample(&device, DType::F32, &[1, 1, s, d], 2);
        assert!(Attention { causal, dropout: None }.forward([&q, &k, &k]).is_err());
    }
}
