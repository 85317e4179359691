use oarlock_kernels::{Array, Attention, DType, Device, Dropout};

use crate::random::{mask, stream};
use crate::support::*;

fn dot(x: &[f64], y: &[f64]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

fn check(attention: &Attention, qkv: [&Array; 3], dy: &Array) {
    let (&[batch, groups, heads, t, d], s) = (dy.shape(), qkv[1].shape()[2]) else { panic!() };
    let forward = attention.forward(qkv).unwrap();
    let grads: Vec<Array> = match attention.bias {
        Some(_) => attention.backward_with_bias(qkv, forward.each_ref(), dy).unwrap().into(),
        None => attention.backward(qkv, forward.each_ref(), dy).unwrap().into(),
    };
    let ([q, k, v], dy, rounded_y) = (qkv.map(values), values(dy), values(&forward[0]));
    let all = [batch, groups, heads, t, s];
    let mask = attention.dropout.as_ref().map(|dropout| mask(dropout, &all));
    let [mut y, mut dq, mut dk, mut dv] = [&q, &q, &k, &v].map(|x| vec![0.0; x.len()]);
    let (mut log_sums, scale) = (vec![], attention.scale.unwrap_or((d as f64).sqrt().recip()));
    let per_score = |array: &Array| values(&array.broadcast_to(&all).unwrap());
    let [bias, allowed] = [&attention.bias, &attention.mask].map(|it| it.as_ref().map(per_score));
    let mut d_scores = vec![0.0; all.iter().product()];
    let span = |row: usize| row * d..(row + 1) * d;
    for query in 0..q.len() / d {
        let seen = if attention.causal { query % t + 1 + s - t } else { s };
        let (first_key, own) = (query / (heads * t) * s, span(query));
        let score = |j: usize| {
            let added = bias.as_ref().map_or(0.0, |bias| bias[query * s + j]);
            let hidden = allowed.as_ref().map_or(0.0, |allowed| allowed[query * s + j].ln());
            dot(&q[own.clone()], &k[span(first_key + j)]) * scale + added + hidden
        };
        let total: f64 = (0..seen).map(|j| score(j).exp()).sum();
        log_sums.push(total.ln());
        // The backward pass is given the result as rounded to its dtype.
        let mean = dot(&dy[own.clone()], &rounded_y[own.clone()]);
        for j in (0..seen).filter(|_| total > 0.0) {
            let (weight, key) = (score(j).exp() / total, span(first_key + j));
            let kept = mask.as_ref().map_or(1.0, |mask| mask[query * s + j]);
            let d_score = weight * (kept * dot(&dy[own.clone()], &v[key.clone()]) - mean);
            d_scores[query * s + j] = d_score;
            for (at, key) in own.clone().zip(key) {
                y[at] += weight * kept * v[key];
                dv[key] += weight * kept * dy[at];
                dq[at] += d_score * scale * k[key];
                dk[key] += d_score * scale * q[at];
            }
        }
    }
    let mut expected = vec![y, log_sums, dq, dk, dv];
    expected.extend(attention.bias.as_ref().map(|bias| summed(&d_scores, &all, bias.shape())));
    for (actual, expected) in forward.iter().chain(&grads).zip(expected) {
        assert_close(actual, &expected, 32.0, &format!("{attention:?}"));
    }
}

/// The reverse of broadcasting `shape` to `all`.
fn summed(terms: &[f64], all: &[usize], shape: &[usize]) -> Vec<f64> {
    let mut sums = vec![0.0; shape.iter().product()];
    for (index, term) in indices(all).zip(terms) {
        let index = Vec::from_iter(index.iter().zip(shape).map(|(at, size)| at % size));
        sums[position(&index, shape)] += term;
    }
    sums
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
            check(&Attention { causal, dropout, ..Attention::default() }, [&q, &k, &v], &dy);
        }
    }
}

#[test]
fn a_bias_and_a_mask_broadcast_along_any_dimensions() {
    let (device, scores @ [batch, groups, heads, t, s]) = (cpu(), [2, 2, 2, 3, 5]);
    // Bit `dim` says whether the array has that dimension.
    let shape =
        |bits: usize| [0, 1, 2, 3, 4].map(|dim| if bits >> dim & 1 == 1 { scores[dim] } else { 1 });
    for case in 0..32 {
        let dtype = FUSABLE[case % 3];
        let draw =
            |dtype, shape: &[usize], seed| layouts(&device, dtype, shape, seed).remove(case % 6);
        let [q, dy] =
            [1, 2].map(|seed| sample(&device, dtype, &[batch, groups, heads, t, 4], seed));
        let [k, v] = [3, 4].map(|seed| sample(&device, dtype, &[batch, groups, s, 4], seed));
        let stream = stream(&[1 << 30, 1 << 25, 1 << 20, s + 1, 1]);
        let bias_dtype = if case % 2 == 0 { DType::F32 } else { dtype };
        // From a rounded result, the reference's terms for a bias that all keys share do not cancel.
        let has_bias = case >= 16 || dtype == DType::F32;
        let attention = Attention {
            causal: case % 2 == 0,
            dropout: (case % 5 == 0).then_some(Dropout { probability: 0.25, stream }),
            scale: [None, Some(0.3), Some(-0.4), Some(0.0)][case / 2 % 4],
            bias: has_bias.then(|| draw(bias_dtype, &shape(case), 5)),
            mask: (case % 7 > 0).then(|| draw(DType::Bool, &shape(case * 11 + 3), 6)),
        };
        check(&attention, [&q, &k, &v], &dy);
    }
}

#[test]
fn threads_share_the_gradient_of_a_bias() {
    // Each group is worth a thread, and has several blocks of queries and of keys.
    let [batch, groups, t, s, d] = [3, 2, 33, 1030, 4];
    for (threads, [b, g, rows]) in [(4, [1, 1, t]), (4, [1, 2, 1]), (6, [3, 1, 1]), (2, [3, 2, t])]
    {
        let device = Device::cpu(threads).unwrap();
        let draw = |shape: &[usize], seed| sample(&device, DType::F32, shape, seed);
        let [q, dy] = [1, 2].map(|seed| draw(&[batch, groups, 1, t, d], seed));
        let [k, v] = [3, 4].map(|seed| draw(&[batch, groups, s, d], seed));
        let attention = Attention {
            bias: Some(draw(&[b, g, 1, rows, s], 5)),
            mask: Some(sample(&device, DType::Bool, &[s], 6)),
            ..Attention::default()
        };
        check(&attention, [&q, &k, &v], &dy);
    }
}

#[test]
fn memory_grows_linearly_with_the_sequence() {
    let peak = |t: usize| {
        let q = sample(&cpu(), DType::F32, &[1, 1, 1, t, 8], 1);
        let k = q.reshape(&[1, 1, t, 8]).unwrap();
        let attention = Attention { causal: true, ..Attention::default() };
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
        assert!(Attention { causal, ..Attention::default() }.forward([&q, &k, &k]).is_err());
    }
}
