//! Ops along dimensions: reductions, running totals, softmax and sorting.

use super::common::{common_dtype, dim, formula, joined, promoted, replaced, size, zeros};
use super::functions::log_add_exp;
use super::top_k;
use crate::import::entry::{Entry, one, several};
use crate::import::op::Op;
use crate::{DType, Result, Tensor};

pub(super) const ENTRIES: &[Entry] = &[
    one("sum sum.dim_IntList", |op| reduced(op, promoted(op)?, |x, it| x.sum(it))),
    one("mean mean.dim", |op| reduced(op, promoted(op)?, |x, it| x.mean(it))),
    one("max amax", |op| reduced(op, promoted(op)?, |x, it| x.max(it))),
    one("min amin", |op| reduced(op, promoted(op)?, |x, it| x.min(it))),
    one("any any.dim", |op| reduced(op, promoted(op)?, |x, it| x.any(it))),
    one("all all.dim", |op| reduced(op, promoted(op)?, |x, it| x.all(it))),
    // Here alone, an empty list means no dimension.
    one("any.dims all.dims", |op| {
        let (x, is_any) = (promoted(op)?, op.name() == "any.dims");
        match op.optional("dim", Op::ints)? {
            Some(axes) if axes.is_empty() => x.ne(0)?.cast(op.ignore(&["keepdim"]).dtype()),
            _ => reduced(op, x, |x, it| if is_any { x.any(it) } else { x.all(it) }),
        }
    }),
    one("logsumexp", |op| reduced(op, promoted(op)?, |x, it| x.logsumexp(it))),
    one("prod prod.dim_int", |op| {
        reduced(op, op.tensor_as("self", op.dtype().widened())?, |x, axes| {
            axes.iter().rev().try_fold(x.clone(), |x, &it| product(x, it as isize))
        })
    }),
    one("var var.dim var.correction", variance),
    one("std std.dim std.correction", deviation),
    several("var_mean var_mean.dim var_mean.correction", |op| with_mean(op, variance(op)?)),
    several("std_mean std_mean.dim std_mean.correction", |op| with_mean(op, deviation(op)?)),
    one("linalg_vector_norm", |op| {
        let order = op.float("ord")?;
        formula(op, |x| reduced(op, x.clone(), |x, axes| norm(x, axes, order)))
    }),
    one("_weight_norm", |op| {
        let (v, g) = (op.tensor_as("v", op.dtype())?, op.tensor_as("g", op.dtype())?);
        let kept = (op.int("dim")? != -1).then(|| dim(op, "dim", v.ndim())).transpose()?;
        let others = Vec::from_iter((0..v.ndim()).filter(|&it| Some(it) != kept));
        &v * (g / (&v * &v)?.sum_keepdim(others)?.sqrt())
    }),
    one("softmax.int _softmax", |op| along_dim(op, Tensor::softmax)),
    one("log_softmax.int _log_softmax", |op| along_dim(op, Tensor::log_softmax)),
    one("cumsum", |op| along_dim(op, Tensor::cumsum)),
    one("cumprod", |op| along_dim(op, |x, axis| running(x, axis, |a, b| a * b))),
    one("logcumsumexp", |op| along_dim(op, |x, axis| running(x, axis, log_add_exp))),
    several("cummax cummin", running_extremes),
    one("argmax argmin", |op| {
        let x = ranked(&op.tensor("self")?, op.name() == "argmax")?;
        let best = match op.optional("dim", Op::axis)?.filter(|_| x.ndim() > 0) {
            Some(axis) => x.argmax(axis),
            None => x.reshape([-1])?.argmax(0),
        };
        best?.reshape(op.ignore(&["keepdim"]).shape())
    }),
    several("max.dim min.dim", |op| {
        chosen(op, |x, axis| Ok(ranked(x, op.name() == "max.dim")?.topk(1, axis)?.1))
    }),
    several("topk", |op| {
        let (k, largest, is_sorted) = (size(op, "k")?, op.bool("largest")?, op.bool("sorted")?);
        chosen(op, |x, axis| top_k::indices(&ranked(x, largest)?, k, axis, is_sorted))
    }),
    several("kthvalue", |op| {
        let k = op.axis("k")?;
        chosen(op, |x, axis| x.detach().sort(axis)?.1.slice(axis, k - 1..k))
    }),
    several("median.dim", |op| {
        chosen(op, |x, axis| {
            let (x, middle) = (x.detach(), (x.dim(axis)?.get()? as isize - 1) / 2);
            let is_nan = x.ne(&x)?;
            let first_nan = ranked(&is_nan, true)?.topk(1, axis)?.1;
            is_nan
                .any_keepdim(axis)?
                .select(first_nan, x.sort(axis)?.1.slice(axis, middle..=middle))
        })
    }),
    several("sort sort.stable", |op| sorted(op).map(|it| vec![it.0, it.1])),
    one("argsort argsort.stable", |op| Ok(sorted(op)?.1)),
    one("searchsorted.Tensor", |op| {
        let is_right = op.optional("side", |op, name| op.text(name))? == Some("right");
        position_among(op, "sorted_sequence", op.bool("right")? || is_right)
    }),
    one("bucketize.Tensor", |op| position_among(op, "boundaries", op.bool("right")?)),
    one("histc", |op| {
        let (bins, min, max) = (size(op, "bins")?, op.float("min")?, op.float("max")?);
        if min >= max {
            return Err(op.refuse("max"));
        }
        let dtype = if op.dtype().is_float() { op.dtype().widened() } else { DType::F64 };
        let x = op.tensor_as("self", dtype)?.detach();
        let (is_inside, bin) =
            (x.ge(min)?.and(x.le(max))?, ((x - min)? * bins as f64)? / (max - min));
        let bin = is_inside.select(bin, 0)?.cast(DType::I64)?.clamp_max(bins as i64 - 1)?;
        let counts = zeros(&bin, &[bins], DType::I64)?;
        counts.index_add(&bin, &is_inside.cast(DType::I64)?, 0)?.cast(op.dtype())
    }),
];

/// Folds the dimensions `dim`, or else all. `keepdim` shows in the result's shape.
fn reduced(
    op: &Op,
    x: Tensor,
    fold: impl FnOnce(&Tensor, &[i64]) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = if x.ndim() == 0 { x.unsqueeze(0)? } else { x };
    let ndim = x.ndim() as i64;
    let given = op.ignore(&["keepdim"]).optional("dim", Op::ints)?.filter(|it| !it.is_empty());
    let mut axes = given.unwrap_or_else(|| (0..ndim).collect());
    axes.iter_mut().filter(|it| **it < 0).for_each(|it| *it += ndim);
    axes.sort_unstable();
    let folded = fold(&x, &axes)?.cast(op.dtype())?;
    if folded.ndim() == op.shape().len() {
        return Ok(folded);
    }
    axes.iter().try_fold(folded, |it, &axis| it.unsqueeze(axis as isize))
}

/// Multiplies halves until one element is left.
fn product(mut x: Tensor, axis: isize) -> Result<Tensor> {
    loop {
        match x.dim(axis)?.get()? as usize {
            1 => return x.squeeze(axis),
            size => {
                let half = size.div_ceil(2).max(1);
                let halves = x.pad(axis, 0, 2 * half - size, 1)?.split(&[half; 2], axis)?;
                x = (&halves[0] * &halves[1])?;
            }
        }
    }
}

fn correction(op: &Op) -> Result<usize> {
    match op.optional("correction", Op::float)?.or(op.optional("unbiased", Op::float)?) {
        Some(it) if it < 0.0 || it.fract() != 0.0 => Err(op.refuse("correction")),
        given => Ok(given.map_or(1, |it| it as usize)),
    }
}

fn variance(op: &Op) -> Result<Tensor> {
    reduced(op, promoted(op)?, |x, axes| x.var(axes, correction(op)?))
}

fn deviation(op: &Op) -> Result<Tensor> {
    reduced(op, promoted(op)?, |x, axes| x.std(axes, correction(op)?))
}

fn with_mean(op: &Op, spread: Tensor) -> Result<Vec<Tensor>> {
    Ok(vec![spread, reduced(op, promoted(op)?, |x, axes| x.mean(axes))?])
}

/// Zero elements get no gradient, and neither does a norm of zero.
pub(super) fn norm(x: &Tensor, axes: &[i64], order: f64) -> Result<Tensor> {
    let except_zeros = |x: &Tensor, power: f64| {
        let is_zero = x.eq(0)?;
        let others = is_zero.select(1, x)?;
        let powers = if power == 0.5 { others.sqrt() } else { others.pow(power) };
        is_zero.select(0f64.powf(power), powers)
    };
    match order {
        0.0 => x.ne(0)?.sum(axes),
        1.0 => x.abs()?.sum(axes),
        2.0 => except_zeros(&(x * x)?.sum(axes)?, 0.5),
        f64::INFINITY => x.abs()?.max(axes),
        f64::NEG_INFINITY => x.abs()?.min(axes),
        _ => except_zeros(&except_zeros(&x.abs()?, order)?.sum(axes)?, order.recip()),
    }
}

/// An op along `dim` that keeps the shape.
fn along_dim(op: &Op, run: fn(&Tensor, isize) -> Result<Tensor>) -> Result<Tensor> {
    let (x, axis) = (promoted(op.ignore(&["half_to_float"]))?, op.axis("dim")?);
    let y = if x.ndim() == 0 { run(&x.unsqueeze(0)?, 0)?.squeeze(0) } else { run(&x, axis) };
    y?.cast(op.dtype())
}

/// Running totals, in steps that each double the reach.
fn running(x: &Tensor, axis: isize, add: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (size, mut x) = (x.dim(axis)?.get()? as isize, x.cast(x.dtype().widened())?);
    for reach in (0..).map(|it| 1 << it).take_while(|&it| it < size) {
        let totals = add(&x.slice(axis, ..-reach)?, &x.slice(axis, reach..)?)?;
        x = joined(&[x.slice(axis, ..reach)?, totals], axis)?;
    }
    Ok(x)
}

/// The last of equal elements wins.
fn running_extremes(op: &Op) -> Result<Vec<Tensor>> {
    chosen(op, |x, axis| {
        let x = ranked(x, op.name() == "cummax")?;
        let is_record =
            x.eq(running(&x, axis, |a, b| a.maximum(b))?.cast(x.dtype()))?.or(x.ne(&x))?;
        let dim = axis.rem_euclid(x.ndim() as isize) as usize;
        let positions = op.layout().arange(x.shape()[dim])?;
        let positions = positions.reshape(replaced(&vec![1; x.ndim()], dim, &[x.shape()[dim]]))?;
        running(&is_record.select(positions, 0)?, axis, |a, b| a.maximum(b))
    })
}

/// Numbers whose largest are where `x` has its largest, or else its smallest.
fn ranked(x: &Tensor, largest: bool) -> Result<Tensor> {
    match (x.dtype().is_float(), largest) {
        (true, true) => Ok(x.detach()),
        (true, false) => x.detach().neg(),
        (false, true) => x.cast(DType::I64),
        (false, false) => -1.0 - x.cast(DType::I64)?,
    }
}

/// The elements at the indices that `choose` gives along `dim`, and those indices.
fn chosen(op: &Op, choose: impl FnOnce(&Tensor, isize) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let (x, axis) = (promoted(op.ignore(&["keepdim"]))?, op.axis("dim")?);
    let x = if x.ndim() == 0 { x.unsqueeze(0)? } else { x };
    let indices = choose(&x, axis)?;
    let shaped = |it: Tensor| if it.ndim() > op.shape().len() { it.squeeze(axis) } else { Ok(it) };
    Ok(vec![shaped(x.take_along_axis(&indices, axis)?)?, shaped(indices)?])
}

fn sorted(op: &Op) -> Result<(Tensor, Tensor)> {
    let (x, axis) = (op.ignore(&["stable"]).tensor("self")?, op.axis("dim")?);
    if op.bool("descending")? { x.sort_descending(axis) } else { x.sort(axis) }
}

/// A binary search with PyTorch's steps, so that bounds which are out of order give its result too.
fn position_among(op: &Op, bounds: &str, is_right: bool) -> Result<Tensor> {
    let dtype = common_dtype(op.ignore(&["out_int32"]), ["self", bounds]);
    let (x, bounds) = (op.tensor_as("self", dtype)?, op.tensor_as(bounds, dtype)?);
    let count = bounds.dim(-1)?.get()?;
    let mut start = zeros(&x, x.shape(), DType::I64)?;
    let mut end = (&start + count)?;
    for _ in 0..i64::BITS - count.leading_zeros() {
        let middle = (&start + &end)?.floor_div(2)?;
        let look_up =
            if bounds.ndim() > 1 { Tensor::take_along_axis } else { Tensor::index_select };
        let bound = look_up(&bounds, &middle.clamp_max(count - 1)?, -1)?;
        let is_past = if is_right { bound.gt(&x) } else { bound.ge(&x) }?.or(middle.eq(&end))?;
        (start, end) = (is_past.select(start, &middle + 1)?, is_past.select(middle, end)?);
    }
    start.cast(op.dtype())
}
