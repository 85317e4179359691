//! Several elementwise functions of floats in one pass over memory.

use crate::error::ensure;
use crate::{Array, Binary, Result, Unary};

/// A formula, whose value is that of its last link. With 16-bit floats, each function's value
/// is rounded, as that of a kernel of its own would be. Constants are not.
#[derive(Debug, Clone, PartialEq)]
pub struct Chain(pub Vec<Link>);

/// One value of a [`Chain`]. A function's operands are earlier links, by their indices.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Link {
    Input(usize),
    /// A finite number.
    Constant(f64),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
}

impl Chain {
    /// The most arrays that a chain may read.
    pub const MOST_INPUTS: usize = 4;
    /// The most links that it may have.
    pub const MOST_LINKS: usize = 24;

    /// Evaluates it on float arrays of one dtype that broadcast to `shape`.
    pub fn evaluate(&self, mut inputs: Vec<Array>, shape: &[usize]) -> Result<Array> {
        let fits = (1..=Chain::MOST_INPUTS).contains(&inputs.len())
            && (1..=Chain::MOST_LINKS).contains(&self.0.len());
        ensure!(fits && inputs[0].dtype.is_float(), "{self:?} cannot take {inputs:?}");
        let dtype = inputs[0].dtype;
        let is_valid = |(index, link): (usize, &Link)| match *link {
            Link::Input(input) => input < inputs.len(),
            Link::Constant(number) => number.is_finite(),
            Link::Unary(op, x) => op.accepts(dtype) && x < index,
            Link::Binary(op, x, y) => op.result(dtype) == Some(dtype) && x.max(y) < index,
        };
        ensure!(self.0.iter().enumerate().all(is_valid), "{self:?} is not defined on {inputs:?}");

        let reused = inputs.iter_mut().position(|x| x.shape() == shape && x.is_writable());
        let out = match reused {
            Some(index) => inputs[index].clone(),
            None => Array::scratch(inputs[0].device(), dtype, shape)?,
        };
        for input in &mut inputs {
            *input = input.broadcast_to(shape)?;
            out.expect(input, dtype, shape)?;
        }
        if !out.is_empty() {
            out.backend().chain(self, &inputs, &out)?;
        }
        Ok(out)
    }
}
