//! What a kernel does besides its FLOPs and its bytes, as far as that decides a CPU's time.

use crate::{Array, Binary, Chain, Link, Reduction, Unary, Windows};

/// The kind of a kernel's work, with the sizes that matter for that kind.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    /// Elementwise functions, reductions and copies.
    Elements {
        /// One for each addition or the like, and more for a function such as `exp`.
        operations: f64,
        /// The runs of evenly spaced elements, each of which is a loop of its own.
        lines: f64,
    },
    /// A matrix product.
    Product,
    /// Attention, whose FLOPs are only those of the scores that its mask and window leave.
    Attention {
        /// How many scores those are.
        scores: f64,
        /// What dropout, a bias and a mask add, counted as for `Elements`.
        operations: f64,
        /// Whether it is the backward pass.
        is_gradient: bool,
    },
}

// Roughly the vector instructions that the CPU's kernels have for an element.
/// With a range reduction and a polynomial.
pub(super) const EXP: f64 = 16.0;
/// A division or a square root, which holds its unit for several cycles.
pub(super) const DIVISION: f64 = 8.0;
/// A word of Philox, and its use.
pub(super) const RANDOM: f64 = 32.0;
/// What is not vectorised, such as a comparison in a sort.
pub(super) const SCALAR: f64 = 64.0;
/// To or from 16 bits.
const CONVERSION: f64 = 3.0;

impl Work {
    /// So many operations for each element of the largest array, all of which are walked together.
    pub(super) fn elementwise(each: f64, arrays: &[&Array]) -> Work {
        let largest = arrays.iter().max_by_key(|it| it.len()).expect("a kernel has an array");
        let alike = || arrays.iter().filter(|it| it.shape == largest.shape);
        let line = alike().map(|it| line_length(it)).min().unwrap_or(1);
        let narrow = alike().filter(|it| it.dtype != it.dtype.widened()).count();
        let elements = largest.len() as f64;
        Work::Elements {
            operations: elements * (each + CONVERSION * narrow as f64),
            lines: elements / line.max(1) as f64,
        }
    }

    /// The same for a kernel that has a loop for each of so many rows.
    pub(super) fn by_rows(self, rows: usize) -> Work {
        match self {
            Work::Elements { operations, lines } => {
                Work::Elements { operations, lines: lines.max(rows as f64) }
            }
            other => other,
        }
    }
}

/// How many of an array's last elements lie evenly spaced.
fn line_length(array: &Array) -> usize {
    let mut dims = array.shape.iter().zip(&array.strides).rev().filter(|(size, _)| **size != 1);
    let Some((&(mut length), &step)) = dims.next() else { return 1 };
    for (&size, &stride) in dims {
        if stride != step.saturating_mul(length as isize) {
            break;
        }
        length *= size;
    }
    length
}

pub(super) fn of_unary(op: Unary) -> f64 {
    use Unary::*;
    match op {
        Neg | Abs | Sign | SignedZero | Relu | Floor | Not => 1.0,
        Sqrt | Rsqrt => DIVISION,
        Exp => EXP,
        Log | Log1p | Tanh | Sigmoid | Gelu | Silu => EXP + DIVISION,
        GeluExact | Erf | Softplus => 2.0 * EXP + DIVISION,
        Sin | Cos => 2.0 * SCALAR,
    }
}

pub(super) fn of_binary(op: Binary) -> f64 {
    match op {
        Binary::Div => DIVISION,
        Binary::GeluGrad | Binary::SiluGrad => 1.5 * EXP + DIVISION,
        Binary::GeluExactGrad => 3.0 * EXP + DIVISION,
        Binary::Pow | Binary::FloorDiv | Binary::Rem => 2.0 * SCALAR,
        _ => 1.0,
    }
}

/// Each link also loads its operands from the cache, and stores its value there.
pub(super) fn of_chain(chain: &Chain) -> f64 {
    let of = |(link, _): &(Link, _)| match *link {
        Link::Input(_) | Link::Constant(_) => 0.0,
        Link::Cast(_) | Link::Select(..) => 3.0,
        Link::Unary(op, _) => of_unary(op) + 2.0,
        Link::Binary(op, ..) => of_binary(op) + 3.0,
    };
    chain.links.iter().map(of).sum()
}

/// For each input, which a scalar loop visits once for each window over it.
pub(super) fn of_pooling(windows: [Windows; 2]) -> f64 {
    let over = |it: Windows| it.extent.div_ceil(it.dilation) as f64 / it.step as f64;
    SCALAR / 2.0 * over(windows[0]) * over(windows[1])
}

pub(super) fn of_reduction(op: Reduction) -> f64 {
    match op {
        Reduction::LogSumExp => EXP + 2.0,
        Reduction::WideSumOfSquares => 4.0,
        _ => 1.0,
    }
}
