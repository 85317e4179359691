//! Ops that make elements, compute each from its like, or fold them along axes.

use oarlock::{DType, Key, Result, Tensor};

use super::inputs::*;
use super::{Program, Row, many, one};
use crate::support::Draw;

macro_rules! unary {
    ($input:ident: $($op:ident)*) => {
        [$(row!($op, |d| { let shape = d.shape(); one([$input(d, &shape)], |[x]| x.$op()) })),*]
    };
}

macro_rules! binary {
    ($x:ident, $y:ident: $($op:ident)*) => {[$(row!($op, |d| {
        let [a, b] = broadcastable(d);
        one([$x(d, &a), $y(d, &b)], |[x, y]| x.$op(y))
    })),*]};
}

macro_rules! reductions {
    ($input:ident, $shape:ident: $($op:ident $keepdim:ident $all:ident),*) => {[$(
        row!($op, |d| { let s = d.$shape(); let axes = d.axes(s.len()); one([$input(d, &s)], move |[x]| x.$op(&axes)) }),
        row!($keepdim, |d| { let s = d.$shape(); let axes = d.axes(s.len()); one([$input(d, &s)], move |[x]| x.$keepdim(&axes)) }),
        row!($all, |d| { let s = d.$shape(); one([$input(d, &s)], |[x]| x.$all()) }),
    )*]};
}

macro_rules! spreads {
    ($($op:ident $keepdim:ident $all:ident),*) => {[$(
        row!($op, |d| { let (x, axes, correction) = spread(d); one([x], move |[x]| x.$op(&axes, correction)) }),
        row!($keepdim, |d| { let (x, axes, correction) = spread(d); one([x], move |[x]| x.$keepdim(&axes, correction)) }),
        row!($all, |d| { let (x, _, correction) = spread(d); one([x], move |[x]| x.$all(correction)) }),
    )*]};
}

macro_rules! along_axis {
    ($shape:ident: $($op:ident)*) => {[$(row!($op, |d| {
        let shape = d.$shape();
        let (_, axis) = d.axis(shape.len());
        one([floats(d, &shape)], move |[x]| x.$op(axis))
    })),*]};
}

pub fn elementwise() -> Vec<Row> {
    use std::ops::{Add, Div, Mul, Sub};
    let mut rows = vec![
        row!(select, |d| {
            let [a, b] = broadcastable(d);
            one([bools(d, &b), floats(d, &a), floats(d, &b)], |[c, x, y]| c.select(x, y))
        }),
        row!(cast, |d| {
            let shape = d.shape();
            many([floats(d, &shape)], |[x]| {
                [DType::I32, DType::Bool].iter().map(|&it| x.cast(it)).collect()
            })
        }),
        row!(reshard, |d| {
            let (shape, key) = (d.shape(), d.0);
            one([floats(d, &shape)], move |[x]| {
                x.reshard(Draw(key).layout(x.mesh(), x.ndim(), true).placements())
            })
        }),
        row!(dropout, |d| {
            let (shape, key) = (d.shape(), d.0);
            one([floats(d, &shape)], move |[x]| x.dropout(0.4, key))
        }),
        row!(clamp, |d| {
            let shape = d.shape();
            many([floats(d, &shape)], |[x]| {
                Ok(vec![x.clamp(-0.7, 0.9)?, x.clamp_min(0.1)?, x.clamp_max(-0.3)?])
            })
        }),
        row!(clamp, |d| {
            let shape = d.shape();
            let inputs = [(); 3].map(|()| {
                let own = shrunk(d, &shape);
                floats(d, &own)
            });
            one(inputs, |[x, min, max]| x.clamp(min, max))
        }),
        row!(tril, |d| triangle(d, Tensor::tril)),
        row!(triu, |d| triangle(d, Tensor::triu)),
    ];
    rows.extend(unary!(floats: neg abs sign relu exp tanh sigmoid gelu silu sin cos));
    rows.extend(unary!(floats: gelu_exact erf softplus floor));
    rows.extend(unary!(integers: floor));
    rows.extend(unary!(positive: log log1p sqrt rsqrt));
    rows.extend(unary!(bools: not));
    rows.extend(binary!(floats, floats: add sub mul maximum minimum clamp_min clamp_max lt gt));
    rows.extend(binary!(floats, positive: div));
    rows.extend(binary!(positive, floats: pow));
    rows.extend(binary!(integers, integers: le ge eq ne));
    rows.extend(binary!(integers, divisors: floor_div rem));
    rows.extend(binary!(bools, bools: and or));
    rows
}

pub fn folds() -> Vec<Row> {
    let mut rows = vec![row!(topk, |d| {
        let shape = d.shape();
        let (dim, axis) = d.axis(shape.len());
        let k = d.size(0..=shape[dim]);
        many([floats(d, &shape)], move |[x]| Ok(<[Tensor; 2]>::from(x.topk(k, axis)?).into()))
    })];
    rows.push(row!(sort, |d| sorting(d, Tensor::sort)));
    rows.push(row!(sort_descending, |d| sorting(d, Tensor::sort_descending)));
    rows.extend(spreads!(var var_keepdim var_all, std std_keepdim std_all));
    rows.extend(reductions!(floats, shape: sum sum_keepdim sum_all));
    rows.extend(reductions!(bools, shape: any any_keepdim any_all, all all_keepdim all_all));
    rows.extend(
        reductions!(integers, full_shape: sum sum_keepdim sum_all, max max_keepdim max_all),
    );
    rows.extend(reductions!(floats, full_shape:
        mean mean_keepdim mean_all, max max_keepdim max_all, min min_keepdim min_all,
        logsumexp logsumexp_keepdim logsumexp_all));
    rows.extend(unary!(floats: sum_of_squares));
    rows.extend(along_axis!(shape: cumsum softmax log_softmax));
    rows.extend(along_axis!(full_shape: argmax));
    rows
}

/// Each makes a tensor that lies as its input does.
pub fn creation() -> Vec<Row> {
    fn like(d: &mut Draw, shape: &[usize], make: fn(&Tensor, Key) -> Result<Tensor>) -> Program {
        let key = d.0;
        one([floats(d, shape)], move |[x]| make(x, key))
    }
    vec![
        row!(zeros, |d| like(d, &[3, 2], |x, _| x.layout().zeros(x.dims(), DType::I32))),
        row!(ones, |d| like(d, &[3, 2], |x, _| x.layout().ones(x.dims(), DType::F16))),
        row!(full, |d| like(d, &[3, 2], |x, _| x.layout().full(x.dims(), 2.5f32))),
        row!(arange, |d| like(d, &[1], |x, key| x.layout().arange(Draw(key).size(0..=9)))),
        row!(permutation, |d| like(d, &[1], |x, key| x
            .layout()
            .permutation(key, Draw(key).size(0..=9)))),
        row!(uniform, |d| like(d, &[3, 1, 5], |x, key| x.layout().uniform(key, x.dims()))),
        row!(normal, |d| like(d, &[3, 1, 5], |x, key| x.layout().normal(key, x.dims()))),
        row!(randint, |d| like(d, &[3, 1, 5], |x, key| x.layout().randint(
            key,
            x.dims(),
            -2,
            x.dim(2)?
        ))),
    ]
}

/// A tensor, some axes, and a correction that leaves a degree of freedom.
fn spread(d: &mut Draw) -> (Input, Vec<isize>, usize) {
    let shape = Vec::from_iter(d.full_shape().iter().map(|size| size + 1));
    (floats(d, &shape), d.axes(shape.len()), d.size(0..=1))
}

fn triangle(d: &mut Draw, op: fn(&Tensor, isize) -> Result<Tensor>) -> Program {
    let (shape, diagonal) = ([d.shape(), vec![d.size(1..=5)]].concat(), d.int(-3..=3));
    one([floats(d, &shape)], move |[x]| op(x, diagonal))
}

fn sorting(d: &mut Draw, op: fn(&Tensor, isize) -> Result<(Tensor, Tensor)>) -> Program {
    let shape = d.shape();
    let (_, axis) = d.axis(shape.len());
    many([floats(d, &shape)], move |[x]| Ok(<[Tensor; 2]>::from(op(x, axis)?).into()))
}
