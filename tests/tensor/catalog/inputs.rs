//! Random inputs and shapes for the programs.

use std::ops::Range;

use oarlock::DType;

use crate::support::Draw;

/// Floats are drawn as `f64`. A test may run the program in another float dtype.
#[derive(Clone, Debug)]
pub struct Input {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

pub fn within(d: &mut Draw, shape: &[usize], range: Range<f64>) -> Input {
    let values = d.floats(shape.iter().product(), range);
    Input { dtype: DType::F64, shape: shape.into(), values }
}

pub fn floats(d: &mut Draw, shape: &[usize]) -> Input {
    within(d, shape, -2.0..2.0)
}

pub fn positive(d: &mut Draw, shape: &[usize]) -> Input {
    within(d, shape, 0.5..2.0)
}

pub fn among(d: &mut Draw, shape: &[usize], dtype: DType, choices: &[f64]) -> Input {
    let values = (0..shape.iter().product()).map(|_| choices[d.size(0..=choices.len() - 1)]);
    Input { dtype, shape: shape.into(), values: values.collect() }
}

pub fn bools(d: &mut Draw, shape: &[usize]) -> Input {
    among(d, shape, DType::Bool, &[0.0, 1.0])
}

pub fn integers(d: &mut Draw, shape: &[usize]) -> Input {
    among(d, shape, DType::I32, &[-7.0, -1.0, 0.0, 2.0, 5.0])
}

pub fn divisors(d: &mut Draw, shape: &[usize]) -> Input {
    among(d, shape, DType::I32, &[-3.0, -1.0, 2.0, 4.0])
}

pub fn indices(d: &mut Draw, shape: &[usize], size: usize) -> Input {
    among(d, shape, DType::I64, &Vec::from_iter((0..size).map(|it| it as f64)))
}

pub fn sizes<const N: usize>(d: &mut Draw) -> [usize; N] {
    std::array::from_fn(|_| d.size(1..=4))
}

pub fn with(shape: &[usize], dim: usize, size: usize) -> Vec<usize> {
    [&shape[..dim], &[size], &shape[dim + 1..]].concat()
}

/// A shape that broadcasts to this one.
pub fn shrunk(d: &mut Draw, shape: &[usize]) -> Vec<usize> {
    let dropped = if d.flag() { d.size(0..=shape.len()) } else { 0 };
    shape[dropped..].iter().map(|&size| if d.int(0..=3) == 0 { 1 } else { size }).collect()
}

pub fn broadcastable(d: &mut Draw) -> [Vec<usize>; 2] {
    let shape = d.shape();
    [shrunk(d, &shape), shrunk(d, &shape)]
}
