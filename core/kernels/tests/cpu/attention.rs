use oarlock_kernels::{Array, Attention, DType, Device, Dropout, Event, Segments, philox};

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
    // The sums of the magnitudes of their terms.
    let mut sizes = [&q, &q, &k, &v].map(|x| vec![0.0; x.len()]);
    let (mut log_sums, scale) = (vec![], attention.scale.unwrap_or((d as f64).sqrt().recip()));
    let per_score = |array: &Array| values(&array.broadcast_to(&all).unwrap());
    let [bias, allowed] = [&attention.bias, &attention.mask].map(|it| it.as_ref().map(per_score));
    let mut d_scores = vec![0.0; all.iter().product()];
    let span = |row: usize| row * d..(row + 1) * d;
    let ids = attention.segments.as_ref().map(|Segments { queries, keys }| {
        [(queries, t), (keys, s)].map(|(ids, n)| values(&ids.broadcast_to(&[batch, n]).unwrap()))
    });
    let offset = attention.query_offset.unwrap_or(s as isize - t as isize);
    for query in 0..q.len() / d {
        let sees = |&key: &usize| {
            let (row, behind) =
                (query / (groups * heads * t), (query % t) as isize + offset - key as isize);
            (!attention.causal || behind >= 0)
                && attention.window.is_none_or(|window| behind.unsigned_abs() < window)
                && ids
                    .as_ref()
                    .is_none_or(|ids| ids[0][row * t + query % t] == ids[1][row * s + key])
        };
        let seen = || (0..s).filter(sees);
        let (first_key, own) = (query / (heads * t) * s, span(query));
        let score = |j: usize| {
            let added = bias.as_ref().map_or(0.0, |bias| bias[query * s + j]);
            let hidden = allowed.as_ref().map_or(0.0, |allowed| allowed[query * s + j].ln());
            dot(&q[own.clone()], &k[span(first_key + j)]) * scale + added + hidden
        };
        let total: f64 = seen().map(|j| score(j).exp()).sum();
        log_sums.push(total.ln());
        // The backward pass is given the result as rounded to its dtype.
        let mean = dot(&dy[own.clone()], &rounded_y[own.clone()]);
        for j in seen().filter(|_| total > 0.0) {
            let (weight, key) = (score(j).exp() / total, span(first_key + j));
            let kept = mask.as_ref().map_or(1.0, |mask| mask[query * s + j]);
            let d_score = weight * (kept * dot(&dy[own.clone()], &v[key.clone()]) - mean);
            d_scores[query * s + j] = d_score;
            for (at, key) in own.clone().zip(key) {
                let terms = [
                    (&mut y, at, weight * kept * v[key]),
                    (&mut dq, at, d_score * scale * k[key]),
                    (&mut dk, key, d_score * scale * q[at]),
                    (&mut dv, key, weight * kept * dy[at]),
                ];
                for ((sums, index, term), sizes) in terms.into_iter().zip(&mut sizes) {
                    sums[index] += term;
                    sizes[index] += term.abs();
                }
            }
        }
    }
    let mut expected = vec![y, log_sums, dq, dk, dv];
    expected.extend(attention.bias.as_ref().map(|bias| summed(&d_scores, &all, bias.shape())));
    let mut sizes = Vec::from(sizes.map(Some));
    sizes.insert(1, None);
    let is_paired = qkv[0].dtype() == DType::BF16 && may_multiply_bf16();
    for (index, (actual, mut expected)) in forward.iter().chain(&grads).zip(expected).enumerate() {
        // One factor of each term is then rounded, which moves it by at most 2⁻⁸ of its size.
        if let Some(Some(sizes)) = sizes.get(index).filter(|_| is_paired) {
            for ((wanted, found), size) in expected.iter_mut().zip(values(actual)).zip(sizes) {
                *wanted += (found - *wanted).clamp(-size / 256.0, size / 256.0);
            }
        }
        assert_close(actual, &expected, 32.0, &format!("{attention:?}"));
    }
}

fn may_multiply_bf16() -> bool {
    let processor = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    match std::env::var("OARLOCK_CPU_ISA") {
        Ok(cap) => cap.ends_with("bf16"),
        Err(_) => processor.contains("avx512_bf16"),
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
            ..Attention::default()
        };
        check(&attention, [&q, &k, &v], &dy);
    }
}

#[test]
fn windows_segments_and_offsets_combine_with_all_else() {
    for case in 0..300 {
        let pick = |choice: u64, count: usize| philox(case, choice)[0] as usize % count;
        let (device, dtype) = (Device::cpu(1 + pick(0, 2) * 2).unwrap(), FUSABLE[pick(1, 3)]);
        let [t, s, d] = [[70, 70, 9], [1, 90, 4], [37, 101, 3], [75, 40, 5], [5, 0, 2]][pick(2, 5)];
        let (batch, groups, heads) = (2, 1 + pick(3, 2), 1 + pick(4, 2));
        let [q, dy] =
            [1, 2].map(|seed| sample(&device, dtype, &[batch, groups, heads, t, d], seed));
        let [k, v] = [3, 4].map(|seed| sample(&device, dtype, &[batch, groups, s, d], seed));
        let offset = [s as isize - t as isize, pick(5, 220) as isize - 100][pick(6, 2)];
        // Runs, runs that come back, ids at random, and an id for each token.
        let id = |at: isize| [at / 23, -at / 11 % 3, at * at % 7, at][pick(7, 4)] as f64;
        let rows = 1 + pick(8, 2);
        let ids = |tokens: usize, first: isize| {
            let of = |index: usize| id((index / tokens * 9 + index % tokens) as isize + first);
            let dtype = [DType::I32, DType::I64][pick(9, 2)];
            array(&device, dtype, &Vec::from_iter((0..rows * tokens).map(of)), &[rows, tokens])
        };
        let stream = stream(&[1 << 30, 1 << 25, 1 << 20, s + 1, 1]);
        let attention = Attention {
            causal: pick(10, 2) == 0,
            window: [None, Some(1), Some(7), Some(45), Some(usize::MAX)][pick(11, 5)],
            query_offset: (s < t || offset != s as isize - t as isize).then_some(offset),
            segments: (pick(12, 3) > 0)
                .then(|| Segments { queries: ids(t, offset), keys: ids(s, 0) }),
            dropout: (pick(13, 3) == 0).then_some(Dropout { probability: 0.25, stream }),
            scale: [None, None, Some(-0.4)][pick(14, 3)],
            bias: (pick(15, 4) == 0).then(|| sample(&device, DType::F32, &[1, groups, 1, t, s], 5)),
            mask: (pick(16, 4) == 0).then(|| sample(&device, DType::Bool, &[t, s], 6)),
        };
        check(&attention, [&q, &k, &v], &dy);
    }
}

#[test]
fn heads_may_be_256_wide() {
    let device = cpu();
    let [q, dy] = [1, 2].map(|seed| sample(&device, DType::BF16, &[1, 1, 2, 40, 256], seed));
    let [k, v] = [3, 4].map(|seed| sample(&device, DType::BF16, &[1, 1, 40, 256], seed));
    check(&Attention { causal: true, window: Some(9), ..Attention::default() }, [&q, &k, &v], &dy);
}

/// A key that is visited and then masked gets a weight of 0, and 0 times NaN is NaN.
#[test]
fn hidden_keys_are_not_visited() {
    let (device, tokens, poisoned) = (cpu(), 300, 100..200);
    let ids = Vec::from_iter((0..tokens).map(|at| (at / 100) as f64));
    let ids = array(&device, DType::I64, &ids, &[tokens]);
    let segments = Some(Segments { queries: ids.clone(), keys: ids });
    let value = |at: usize| if poisoned.contains(&(at / 4)) { f64::NAN } else { 0.5 };
    let k =
        array(&device, DType::F32, &Vec::from_iter((0..tokens * 4).map(value)), &[1, 1, tokens, 4]);
    let q = k.reshape(&[1, 1, 1, tokens, 4]).unwrap();
    for causal in [false, true] {
        // A block has up to 32 queries, but never those of two segments.
        for (window, segments, margin) in [(None, segments.clone(), 0), (Some(8), None, 32 + 2 * 8)]
        {
            let attention = Attention { causal, window, segments, ..Attention::default() };
            let forward = attention.forward([&q, &k, &k]).unwrap();
            let gradients = attention.backward([&q, &k, &k], forward.each_ref(), &q).unwrap();
            let reached = poisoned.start - margin..poisoned.end + margin;
            for (at, x) in
                gradients.iter().chain(&forward[..1]).flat_map(|it| (0..).zip(values(it)))
            {
                assert!(x.is_finite() || reached.contains(&(at / 4)), "{at} under {attention:?}");
            }
        }
    }
}

#[test]
fn the_work_of_a_dry_run_follows_the_window_and_adds_up_over_slices() {
    let (device, tokens) = (Device::meta(), 4096);
    let flops = |queries: usize, window, query_offset| {
        let q = Array::scratch(&device, DType::F32, &[1, 1, 1, queries, 8]).unwrap();
        let k = Array::scratch(&device, DType::F32, &[1, 1, tokens, 8]).unwrap();
        let attention = Attention { causal: true, window, query_offset, ..Attention::default() };
        attention.forward([&q, &k, &k]).unwrap();
        let of = |event| if let Event::Kernel { flops, .. } = event { flops } else { 0.0 };
        device.take_events().into_iter().map(of).sum::<f64>()
    };
    let whole = flops(tokens, None, None);
    assert_eq!(whole, (4 * 8 * tokens * (tokens + 1) / 2) as f64);
    assert_eq!(flops(tokens, Some(tokens), None), whole);
    // A causal query sees half of the keys on average.
    let share = flops(tokens, Some(tokens / 64), None) / whole;
    assert!((share * 32.0 - 1.0).abs() < 0.01, "{share}");
    let [early, late] = [0, 2048].map(|offset| flops(2048, None, Some(offset)) / whole);
    assert!((early - 0.25).abs() < 0.001 && (late - 0.75).abs() < 0.001, "{early} and {late}");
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
