//! Several elementwise functions of floats in one pass over memory.

use std::cmp::Reverse;

use crate::error::ensure;
use crate::{Array, Binary, DType, Dims, Result, Unary};

/// Formulas that share their inputs and intermediate values.
///
/// All its floats are `f64`, or none is. Each function's value is rounded to its dtype, as that of a
/// kernel of its own would be. Constants are not.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Chain {
    /// Each value, and its dtype: a float, or `bool`.
    pub links: Vec<(Link, DType)>,
    /// The distinct links that it gives.
    pub results: Vec<usize>,
    /// The inputs that it reads with the two halves of their last dimension swapped.
    pub swapped: Vec<usize>,
}

/// One value of a [`Chain`]. A function's operands are earlier links, by their indices.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Link {
    Input(usize),
    /// A finite number.
    Constant(f64),
    /// To a float.
    Cast(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    /// A condition, then the values for true and for false.
    Select(usize, usize, usize),
}

impl Link {
    /// Whether it is computed from other links.
    pub fn is_function(self) -> bool {
        self.operands().next().is_some()
    }

    /// The links that it reads.
    pub fn operands(self) -> impl Iterator<Item = usize> {
        let (all, count) = match self {
            Link::Input(_) | Link::Constant(_) => ([0; 3], 0),
            Link::Cast(x) | Link::Unary(_, x) => ([x; 3], 1),
            Link::Binary(_, x, y) => ([x, y, y], 2),
            Link::Select(condition, x, y) => ([condition, x, y], 3),
        };
        all.into_iter().take(count)
    }

    /// The same function of other links.
    pub fn renumbered(self, number: impl Fn(usize) -> usize) -> Link {
        match self {
            Link::Input(_) | Link::Constant(_) => self,
            Link::Cast(x) => Link::Cast(number(x)),
            Link::Unary(op, x) => Link::Unary(op, number(x)),
            Link::Binary(op, x, y) => Link::Binary(op, number(x), number(y)),
            Link::Select(condition, x, y) => Link::Select(number(condition), number(x), number(y)),
        }
    }
}

impl Chain {
    /// The most arrays that a chain may read.
    pub const MOST_INPUTS: usize = 8;
    /// The most links that it may have.
    pub const MOST_LINKS: usize = 32;
    /// The most arrays that it may give.
    pub const MOST_RESULTS: usize = 4;

    /// Evaluates it on arrays that broadcast to `shape`.
    ///
    /// The results lie in memory as the first input of that shape does, so a product that follows
    /// finds a transposed operand as it was.
    pub fn evaluate(&self, mut inputs: Vec<Array>, shape: &[usize]) -> Result<Vec<Array>> {
        ensure!(self.takes(&inputs, shape), "{self:?} is not defined on {inputs:?}");
        let (device, order) = (inputs[0].device().clone(), memory_order(&inputs, shape));
        for input in &mut inputs {
            ensure!(*input.device() == device, "{input:?} is not on {device}");
            *input = input.broadcast_to(shape)?.permute(&order)?;
        }
        let mut outs = Vec::new();
        for &result in &self.results {
            let dtype = self.links[result].1;
            let lends = |(index, input): (usize, &mut Array)| {
                input.dtype == dtype && !self.swapped.contains(&index) && input.is_writable()
            };
            outs.push(match inputs.iter_mut().enumerate().position(lends) {
                Some(index) => inputs[index].clone(),
                None => Array::scratch(&device, dtype, &inputs[0].shape)?,
            });
        }
        match &self.swapped[..] {
            _ if outs[0].is_empty() => {}
            [] => device.0.chain(self, &inputs, &outs)?,
            swapped => {
                let [mut inputs, outs] =
                    [&inputs, &outs].map(|it| Vec::from_iter(it.iter().map(halved)));
                swapped.iter().for_each(|&it| inputs[it] = inputs[it].reversed(shape.len() - 1));
                device.0.chain(self, &inputs, &outs)?
            }
        }
        let mut inverse = Dims::from_iter(0..order.len());
        inverse.sort_by_key(|&position| order[position]);
        outs.iter().map(|out| out.permute(&inverse)).collect()
    }

    /// The dtype in which it computes.
    pub(crate) fn number(&self) -> DType {
        if self.links.iter().any(|it| it.1 == DType::F64) { DType::F64 } else { DType::F32 }
    }

    fn takes(&self, inputs: &[Array], shape: &[usize]) -> bool {
        let Chain { links, results, swapped } = self;
        let is_float = |dtype: DType| dtype.widened() == self.number();
        let is_valid = |(index, &(link, dtype)): (usize, &(Link, DType))| {
            let of = |operand: usize| links[operand].1;
            link.operands().all(|operand| operand < index)
                && (is_float(dtype) || dtype == DType::Bool)
                && match link {
                    Link::Input(input) => inputs.get(input).is_some_and(|it| it.dtype == dtype),
                    Link::Constant(number) => number.is_finite() && is_float(dtype),
                    Link::Cast(_) => is_float(dtype),
                    Link::Unary(op, x) => is_float(dtype) && of(x) == dtype && op.accepts(dtype),
                    Link::Binary(op, x, y) => {
                        let operands = of(x).narrower(of(y)).filter(|&it| is_float(it));
                        operands.and_then(|it| op.result(it)) == Some(dtype)
                    }
                    Link::Select(condition, ..) => of(condition) == DType::Bool,
                }
        };
        let has_halves = shape.last().is_some_and(|width| width.is_multiple_of(2));
        let is_new = |list: &[usize], at: usize| !list[..at].contains(&list[at]);
        (1..=Chain::MOST_INPUTS).contains(&inputs.len())
            && (1..=Chain::MOST_RESULTS).contains(&results.len())
            && links.len() <= Chain::MOST_LINKS
            && links.iter().enumerate().all(is_valid)
            && (0..results.len()).all(|at| results[at] < links.len() && is_new(results, at))
            && (0..swapped.len()).all(|at| swapped[at] < inputs.len() && is_new(swapped, at))
            && (swapped.is_empty() || has_halves)
    }
}

/// The dimensions from the outermost in, as they lie in the first input that has them all. The last
/// stays the last.
fn memory_order(inputs: &[Array], shape: &[usize]) -> Dims {
    let is_whole = |it: &&Array| {
        it.shape() == shape
            && shape.iter().zip(&it.strides).all(|(&size, &by)| by != 0 || size == 1)
    };
    let (mut order, leading) = (Dims::from_iter(0..shape.len()), shape.len().saturating_sub(1));
    if let Some(first) = inputs.iter().find(is_whole).filter(|it| !it.is_contiguous()) {
        order[..leading].sort_by_key(|&dim| Reverse(first.strides[dim]));
    }
    order
}

/// A view whose last dimension is cut into two halves.
fn halved(array: &Array) -> Array {
    let (mut view, last) = (array.clone(), array.ndim() - 1);
    view.shape[last] /= 2;
    view.strides.insert(last, view.strides[last] * view.shape[last] as isize);
    view.shape.insert(last, 2);
    view
}
