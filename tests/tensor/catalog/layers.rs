//! Products, norms, losses, attention and the ops on images.

use oarlock::{Attention, IGNORED_LABEL, Pooling, Result, Tensor, einsum};

use super::inputs::*;
use super::{Program, Row, many, one};
use crate::support::Draw;

/// The ops with fused kernels, and the products.
pub fn layers() -> Vec<Row> {
    vec![
        row!(matmul, |d| {
            let ([m, k, n], batch) = (sizes(d), [d.size(0..=3), d.size(1..=2)]);
            let mut operand = |matrix: [usize; 2]| {
                let shape = if d.int(0..=4) == 0 {
                    vec![k]
                } else {
                    [shrunk(d, &batch), matrix.into()].concat()
                };
                floats(d, &shape)
            };
            one([operand([m, k]), operand([k, n])], |[a, b]| a.matmul(b))
        }),
        row!(einsum, |d| {
            let [b, i, j, k, l] = sizes(d);
            one([floats(d, &[j, b, i, k]), floats(d, &[k, l, b, j])], |[x, y]| {
                einsum("jbik,klbj->lbi", x, y)
            })
        }),
        row!(linear, |d| {
            let [rows, i, j, k, l] = sizes(d);
            let inputs = [floats(d, &[rows, i, j]), floats(d, &[i, j, k, l]), floats(d, &[k, l])];
            one(inputs, |[x, weight, bias]| x.linear(weight, Some(bias), 2))
        }),
        row!(layer_norm, |d| {
            let shape = d.full_shape();
            let width = &shape[shape.len() - 1..];
            one([floats(d, &shape), floats(d, width), floats(d, width)], |[x, w, b]| {
                x.layer_norm(w, b, 0.1)
            })
        }),
        row!(rms_norm, |d| {
            let shape = d.full_shape();
            one([floats(d, &shape), floats(d, &shape[shape.len() - 1..])], |[x, w]| {
                x.rms_norm(w, 0.1)
            })
        }),
        row!(cross_entropy, |d| one(classified(d), |[x, labels]| x.cross_entropy(labels))),
        row!(cross_entropies, |d| one(classified(d), |[x, labels]| x.cross_entropies(labels))),
        row!(linear_cross_entropy, |d| {
            let ([scores, labels], width) = (classified(d), d.size(1..=4));
            let classes = scores.shape[labels.shape.len()];
            let states = floats(d, &[&labels.shape[..], &[width]].concat());
            one([states, floats(d, &[classes, width]), labels], |[x, weight, labels]| {
                let (sum, count) = x.linear_cross_entropy(weight, labels)?;
                &sum / (count + 1)?.cast(sum.dtype())
            })
        }),
        row!(attention, |d| attending(d, 0.0)),
        row!(attention, |d| attending(d, 0.3)),
        row!(attention, |d| attending_masked(d, 0.0)),
        row!(attention, |d| attending_masked(d, 0.3)),
        row!(attention, |d| attending_locally(d, 0.0)),
        row!(attention, |d| attending_locally(d, 0.3)),
    ]
}

pub fn images() -> Vec<Row> {
    vec![
        row!(max_pool1d, |d| pooling(d, 1, |x, it| Ok(vec![x.max_pool1d(it)?]))),
        row!(max_pool2d, |d| pooling(d, 2, |x, it| Ok(vec![x.max_pool2d(it)?]))),
        row!(max_pool1d_with_indices, |d| {
            pooling(d, 1, |x, it| Ok(<[Tensor; 2]>::from(x.max_pool1d_with_indices(it)?).into()))
        }),
        row!(max_pool2d_with_indices, |d| {
            pooling(d, 2, |x, it| Ok(<[Tensor; 2]>::from(x.max_pool2d_with_indices(it)?).into()))
        }),
        row!(avg_pool1d, |d| pooling(d, 1, |x, it| Ok(vec![x.avg_pool1d(it)?]))),
        row!(avg_pool2d, |d| pooling(d, 2, |x, it| Ok(vec![x.avg_pool2d(it)?]))),
        row!(batch_norm, |d| one(channels(d), |[x, w, b]| Ok(x.batch_norm(w, b, 0.1)?.0))),
        row!(batch_norm_with, |d| {
            let [x, w, b] = channels(d);
            let (mean, variance) = (floats(d, &w.shape), positive(d, &w.shape));
            one([x, mean, variance, w, b], |[x, m, v, w, b]| x.batch_norm_with([m, v], w, b, 0.1))
        }),
        row!(group_norm, |d| {
            let groups = d.size(1..=2);
            one(channels(d), move |[x, w, b]| x.group_norm(groups, w, b, 0.1))
        }),
    ]
}

fn pooling(d: &mut Draw, dims: usize, op: fn(&Tensor, &Pooling) -> Result<Vec<Tensor>>) -> Program {
    let mut shape = vec![d.size(1..=2), d.size(1..=3)];
    shape.extend((0..dims).map(|_| d.size(3..=6)));
    let windows = Pooling::new(d.int(2..=3)).with_stride(d.int(1..=2)).with_padding(d.int(0..=1));
    let options = if d.flag() { windows } else { Pooling::adaptive(d.int(1..=3)) };
    many([floats(d, &shape)], move |[x]| op(x, &options))
}

/// A batch with an even number of channels, and a weight and a bias for each.
fn channels(d: &mut Draw) -> [Input; 3] {
    let (rows, channels, length) = (d.size(1..=3), 2 * d.size(1..=2), d.size(2..=5));
    [floats(d, &[rows, channels, length]), floats(d, &[channels]), floats(d, &[channels])]
}

fn classified(d: &mut Draw) -> [Input; 2] {
    let (rows, classes) = (d.full_shape(), d.size(1..=5));
    let mut labels = indices(d, &rows, classes);
    labels.values.iter_mut().skip(1).step_by(3).for_each(|it| *it = IGNORED_LABEL as f64);
    [floats(d, &[&rows[..], &[classes]].concat()), labels]
}

fn attending(d: &mut Draw, dropout: f64) -> Program {
    let (qkv, options) = attention_inputs(d, dropout);
    one(qkv, move |[q, k, v]| q.attention(k, v, options))
}

/// With a bias, a mask or both, each of any shape that broadcasts.
fn attending_masked(d: &mut Draw, dropout: f64) -> Program {
    let ([q, k, v], options) = attention_inputs(d, dropout);
    let options = if d.flag() { options.with_scale(d.int(-2..=3) as f64 / 4.0) } else { options };
    let scores = with(&q.shape, q.shape.len() - 1, k.shape[2]);
    let ([of_bias, of_mask], kind) = ([(); 2].map(|()| shrunk(d, &scores)), d.size(0..=3));
    one([q, k, v, floats(d, &of_bias), bools(d, &of_mask)], move |[q, k, v, bias, mask]| {
        let options = match kind {
            0 => options.with_mask(mask),
            1 => options.with_bias(bias),
            _ => options.with_mask(mask).with_bias(bias),
        };
        q.attention(k, v, options)
    })
}

/// With a window, segments or both, and perhaps a bias.
fn attending_locally(d: &mut Draw, dropout: f64) -> Program {
    let ([q, k, v], options) = attention_inputs(d, dropout);
    let (window, kind, keys) = (d.size(1..=3), d.size(0..=3), k.shape[2]);
    let rows = if d.flag() { k.shape[0] } else { 1 };
    let (ids, bias) = (indices(d, &[rows, keys], 2), floats(d, &[keys]));
    one([q, k, v, ids, bias], move |[q, k, v, ids, bias]| {
        let options = match kind {
            0 => options.with_window(window).into(),
            1 => options.with_segments(ids),
            2 => options.with_segments(ids).with_window(window),
            _ => options.with_bias(bias).with_segments(ids),
        };
        q.attention(k, v, options)
    })
}

fn attention_inputs(d: &mut Draw, dropout: f64) -> ([Input; 3], Attention) {
    let ([t, width], extra) = (sizes(d), d.size(0..=2));
    let (batch, groups, heads) = (d.size(1..=3), d.size(1..=3), d.size(1..=2));
    let options = if d.flag() { Attention::causal() } else { Attention::full() };
    let options = options.with_dropout(dropout, d.0);
    let heads = if d.flag() { vec![groups, heads] } else { vec![groups * heads] };
    let (queries, keys) =
        ([&[batch], &heads[..], &[t, width]].concat(), [batch, groups, t + extra, width]);
    ([floats(d, &queries), floats(d, &keys), floats(d, &keys)], options)
}
