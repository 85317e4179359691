//! Ops that move, relabel or look up elements.

use oarlock::{DType, Result, Tensor, concat, concat_by, stack};

use super::inputs::*;
use super::{Row, many, one};
use crate::support::Draw;

/// The ops that only move elements, whatever the layout, and keep their operands' placements.
pub fn moves() -> Vec<Row> {
    vec![
        row!(concat, |d| {
            let (parts, axis) = parts(d);
            one(parts, move |parts| concat(&parts, axis))
        }),
        row!(concat_by, |d| {
            let (parts, axis) = parts(d);
            one(parts, move |parts| concat_by(&parts, &constant(parts[0], &[axis])?))
        }),
        row!(split, |d| {
            let shape = d.shape();
            let (dim, axis) = d.axis(shape.len());
            let first = d.size(0..=shape[dim]);
            let second = d.size(0..=shape[dim] - first);
            let sizes = [first, second, shape[dim] - first - second];
            many([floats(d, &shape)], move |[x]| x.split(&sizes, axis))
        }),
        row!(slice, |d| {
            let shape = d.shape();
            let (axis, range) = (d.axis(shape.len()).1, d.int(-4..=1)..d.int(-1..=6));
            one([floats(d, &shape)], move |[x]| x.slice(axis, range.clone()))
        }),
        row!(slice_step, |d| {
            let shape = d.shape();
            let (axis, start, step) = (d.axis(shape.len()).1, d.int(-6..=1), d.size(2..=3));
            one([floats(d, &shape)], move |[x]| x.slice_step(axis, start.., step))
        }),
        row!(pad, |d| {
            let shape = d.shape();
            let (axis, before, after) = (d.axis(shape.len()).1, d.size(0..=3), d.size(0..=3));
            let value = if d.flag() { 0.0 } else { -1.5 };
            one([floats(d, &shape)], move |[x]| x.pad(axis, before, after, value))
        }),
        row!(flip, |d| {
            let shape = d.shape();
            let axes = d.axes(shape.len());
            one([floats(d, &shape)], move |[x]| x.flip(&axes))
        }),
        row!(roll, |d| {
            let (x, shifts, axes) = rolling(d);
            one([x], move |[x]| x.roll(shifts, axes))
        }),
        row!(roll_by, |d| {
            let (x, shifts, axes) = rolling(d);
            one([x], move |[x]| x.roll_by(&constant(x, &shifts)?, axes))
        }),
        row!(roll_flat, |d| {
            let (shape, shift) = (d.shape(), d.int(-150..=150) as i64);
            one([floats(d, &shape)], move |[x]| x.roll_flat(shift))
        }),
        row!(assign, |d| {
            let shape = d.shape();
            one([floats(d, &shape), floats(d, &shape)], |[x, y]| {
                let mut x = x.clone();
                x.assign(y).map(|()| x)
            })
        }),
        row!(assign_slice, |d| {
            let shape = d.shape();
            let (dim, axis) = d.axis(shape.len());
            let start = d.size(0..=shape[dim]);
            let len = d.size(0..=shape[dim] - start);
            one([floats(d, &shape), floats(d, &with(&shape, dim, len))], move |[x, y]| {
                let mut x = x.clone();
                x.assign_slice(axis, start as isize..(start + len) as isize, y).map(|()| x)
            })
        }),
    ]
}

/// The ops that only move elements, and renumber the dimensions.
pub fn renumbering_moves() -> Vec<Row> {
    vec![
        row!(stack, |d| {
            let shape = d.shape();
            let (_, axis) = d.axis(shape.len() + 1);
            one([floats(d, &shape), floats(d, &shape), floats(d, &shape)], move |xs| {
                stack(&xs, axis)
            })
        }),
        row!(unsqueeze, |d| {
            let shape = d.shape();
            let (_, axis) = d.axis(shape.len() + 1);
            one([floats(d, &shape)], move |[x]| x.unsqueeze(axis))
        }),
        row!(permute, |d| {
            let (shape, turn) = (d.shape(), d.size(0..=2));
            let order = Vec::from_iter((0..shape.len()).map(|dim| (dim + turn) % shape.len()));
            one([floats(d, &shape)], move |[x]| x.permute(&order))
        }),
        row!(transpose, |d| {
            let shape = d.shape();
            let (a, b) = (d.axis(shape.len()).1, d.axis(shape.len()).1);
            one([floats(d, &shape)], move |[x]| x.transpose(a, b))
        }),
    ]
}

pub fn relabellings() -> Vec<Row> {
    let mut rows = vec![
        row!(reshape, |d| {
            let shape = [d.shape(), vec![d.size(1..=2)]].concat();
            let mut target = shape.clone();
            target.rotate_left(d.size(0..=1));
            if d.flag() {
                let merged = target.remove(d.size(0..=shape.len() - 1));
                target[0] *= merged;
            }
            many([floats(d, &shape)], move |[x]| {
                Ok(vec![x.reshape(&target)?, x.reshape(-1)?.reshape(&shape)?])
            })
        }),
        row!(squeeze, |d| {
            let shape = d.shape();
            let (dim, axis) = d.axis(shape.len());
            one([floats(d, &with(&shape, dim, 1))], move |[x]| x.squeeze(axis))
        }),
        row!(unstack, |d| {
            let shape = d.shape();
            let (dim, axis) = d.axis(shape.len());
            many([floats(d, &with(&shape, dim, 3))], move |[x]| Ok(x.unstack::<3>(axis)?.into()))
        }),
        row!(broadcast_to, |d| {
            let shape = d.shape();
            let from = shrunk(d, &shape);
            one([floats(d, &from)], move |[x]| x.broadcast_to(&*shape))
        }),
    ];
    rows.extend(renumbering_moves());
    rows
}

pub fn lookups() -> Vec<Row> {
    vec![
        row!(index_select, |d| {
            let (shape, count) = (d.full_shape(), d.size(0..=5));
            let (dim, axis) = d.axis(shape.len());
            one([floats(d, &shape), indices(d, &[count], shape[dim])], move |[x, i]| {
                x.index_select(i, axis)
            })
        }),
        row!(take_along_axis, |d| {
            let (shape, count) = (d.full_shape(), d.size(0..=5));
            let (dim, axis) = d.axis(shape.len());
            let picks = indices(d, &with(&shape, dim, count), shape[dim]);
            one([floats(d, &shape), picks], move |[x, i]| x.take_along_axis(i, axis))
        }),
        row!(scatter_add, |d| {
            let (shape, count) = (d.full_shape(), d.size(0..=5));
            let (dim, axis) = d.axis(shape.len());
            let added = with(&shape, dim, count);
            let inputs = [floats(d, &shape), indices(d, &added, shape[dim]), floats(d, &added)];
            one(inputs, move |[x, i, values]| x.scatter_add(i, values, axis))
        }),
        row!(index_add, |d| {
            let (shape, count) = (d.full_shape(), d.size(0..=5));
            let (dim, axis) = d.axis(shape.len());
            let (picks, added) =
                (indices(d, &[count], shape[dim]), floats(d, &with(&shape, dim, count)));
            one([floats(d, &shape), picks, added], move |[x, i, values]| {
                x.index_add(i, values, axis)
            })
        }),
        row!(one_hot, |d| {
            let (shape, classes) = (d.shape(), d.size(1..=5));
            one([indices(d, &shape, classes)], move |[i]| i.one_hot(classes, DType::F32))
        }),
        // The table is used twice, as tied weights are.
        row!(embedding, |d| {
            let (ids, [rows, width]) = (d.shape(), sizes(d));
            one([floats(d, &[rows, width]), indices(d, &ids, rows)], |[table, ids]| {
                table.embedding(ids)?.matmul(&table.transpose(0, 1)?)
            })
        }),
    ]
}

fn constant(beside: &Tensor, values: &[isize]) -> Result<Tensor> {
    let values = Vec::from_iter(values.iter().map(|&it| it as i32));
    beside.mesh().replicated().from_slice(&values, [values.len()])
}

fn parts(d: &mut Draw) -> ([Input; 3], isize) {
    let shape = d.shape();
    let (dim, axis) = d.axis(shape.len());
    let sizes = [d.size(0..=5), d.size(0..=5), d.size(0..=5)];
    (sizes.map(|size| floats(d, &with(&shape, dim, size))), axis)
}

fn rolling(d: &mut Draw) -> (Input, [isize; 2], [isize; 2]) {
    let shape = d.shape();
    let axes = [d.axis(shape.len()).1, d.axis(shape.len()).1];
    (floats(d, &shape), [d.int(-11..=11), d.int(-2..=2)], axes)
}
