//! Products of two tensors over any number of shared dimensions.

use oarlock_kernels::{Array, Dims};

use super::{Local, Op, exactly, same_dtype};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::{apply, composite};
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Rule, factors};
use crate::tensor::shape::{Type, agreed};
use crate::tensor::symbolic::{SymInt, SymShape};
use crate::{DType, Error, Result, Shape, Tensor};

/// Multiplies two tensors and sums over the letters that the result lacks, as in
/// `einsum("btw,vw->btv", &x, &table)`.
///
/// Each letter stands in at least two of the three terms, and at most once in each.
#[track_caller]
pub fn einsum(equation: &str, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    composite("einsum", &[a, b], || apply(Contract::parse(equation)?, [a.clone(), b.clone()]))
}

impl Tensor {
    /// The matrix product as in NumPy: leading dimensions broadcast, and a vector counts as a row
    /// on the left or a column on the right.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Result<Tensor> {
        composite("matmul", &[self, other], || {
            ensure!(self.ndim() > 0 && other.ndim() > 0, "it does not take scalars");
            let batch_of = |x: &Tensor| {
                SymShape::from_iter(x.extents()[..x.ndim().saturating_sub(2)].to_vec())
            };
            let batch = batch_of(self).broadcast(&batch_of(other), self.mesh())?;
            let [row, inner, column] = [0, 1, 2].map(|offset| batch.len() + offset);
            // A batch dimension that would be broadcast is dropped instead, if that is known.
            let labelled = |x: &Tensor, matrix: [usize; 2]| -> Result<(Tensor, Dims)> {
                let own = batch_of(x);
                let kept = (batch.len() - own.len()..).zip(own.iter().copied());
                let (mut labels, sizes): (Dims, Vec<SymInt>) = kept
                    .filter(|&(label, size)| size != SymInt::ONE || batch[label] == size)
                    .unzip();
                let with_matrix = |sizes: Vec<SymInt>| {
                    SymShape::from_iter([&sizes, &x.extents()[own.len()..]].concat())
                };
                let full = with_matrix(labels.iter().map(|&label| batch[label]).collect());
                labels.extend(matrix.into_iter().filter(|&label| x.ndim() > 1 || label == inner));
                Ok((x.clone().into_shape(with_matrix(sizes))?.broadcast_to(full)?, labels))
            };
            let (a, a_labels) = labelled(self, [row, inner])?;
            let (b, b_labels) = labelled(other, [inner, column])?;
            let used = |label: &usize| a_labels.contains(label) || b_labels.contains(label);
            let result = (0..=column).filter(|label| *label != inner && used(label)).collect();
            apply(Contract { a: a_labels, b: b_labels, result, widens: false }, [a, b])
        })
    }

    /// `x · weight + bias`, which sums over the last `dims` dimensions of this tensor and the
    /// first `dims` of `weight`. `bias` has the shape of the rest of `weight`.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>, dims: usize) -> Result<Tensor> {
        self.affine(weight, bias, dims, false)
    }

    /// [`linear`](Tensor::linear), with a weight that may have the summed dimensions last.
    #[doc(hidden)]
    #[track_caller]
    pub fn affine(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        dims: usize,
        outputs_first: bool,
    ) -> Result<Tensor> {
        let operands = Vec::from_iter([self, weight].into_iter().chain(bias));
        composite("linear", &operands, || {
            ensure!(
                dims <= self.ndim().min(weight.ndim()),
                "there are not {dims} dimensions to sum"
            );
            let (first, end) = (self.ndim() - dims, self.ndim() - dims + weight.ndim());
            let result = (0..first).chain(self.ndim()..end).collect();
            let mut b: Dims = (first..end).collect();
            b.rotate_left(if outputs_first { dims } else { 0 });
            let op = Contract { a: (0..self.ndim()).collect(), b, result, widens: false };
            apply(op, Vec::from_iter(operands.iter().copied().cloned()))
        })
    }
}

/// A label for each dimension. A third operand is a bias, with the labels that only `b` gives.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Contract {
    a: Dims,
    b: Dims,
    result: Dims,
    /// Whether 16-bit operands give `f32`.
    widens: bool,
}

/// What the kernel adds its product to.
enum Addend {
    Bias(Array),
    /// It has the shape of the result, and lends it its buffer if nothing else shares that.
    Whole(Array),
}

impl Contract {
    fn parse(equation: &str) -> Result<Contract> {
        let malformed = || Error::invalid(format!("`{equation}` is not of the form `ij,jk->ik`"));
        let (operands, result) = equation.split_once("->").ok_or_else(malformed)?;
        let (a, b) = operands.split_once(',').ok_or_else(malformed)?;
        let terms = [a, b, result].map(str::trim);
        let mut letters = Vec::new();
        for letter in terms.iter().flat_map(|term| term.chars()) {
            ensure!(letter.is_ascii_alphabetic(), "{}", malformed());
            let counts = terms.map(|term| term.matches(letter).count());
            ensure!(
                counts.iter().all(|&count| count < 2),
                "`{letter}` repeats within a term of `{equation}`"
            );
            ensure!(
                counts.iter().sum::<usize>() > 1,
                "`{letter}` is in only one term of `{equation}`"
            );
            if !letters.contains(&letter) {
                letters.push(letter);
            }
        }
        let label = |letter| letters.iter().position(|&known| known == letter);
        let [a, b, result] = terms.map(|term| term.chars().filter_map(label).collect());
        Ok(Contract { a, b, result, widens: false })
    }

    /// The result's labels that are, or are not, in each operand.
    fn result_labels(&self, in_a: bool, in_b: bool) -> Dims {
        let wanted =
            |label: &usize| (self.a.contains(label), self.b.contains(label)) == (in_a, in_b);
        self.result.iter().copied().filter(wanted).collect()
    }

    /// Of two sizes for a label, one that is known comes first.
    fn sizes(&self, labels: &[usize], a: &[usize], b: &[usize]) -> Dims {
        let sized = || self.a.iter().zip(a).chain(self.b.iter().zip(b));
        let size = |label: &usize| {
            sized().filter(|(known, _)| *known == label).map(|(_, &size)| size).min()
        };
        labels.iter().filter_map(size).collect()
    }

    fn summed_labels(&self) -> Dims {
        self.a.iter().copied().filter(|it| !self.result.contains(it)).collect()
    }

    fn product(&self, [a, b]: [&Array; 2], addend: Option<Addend>) -> Result<Array> {
        let sizes = |labels: &[usize]| self.sizes(labels, a.shape(), b.shape());
        let (batch, summed) = (self.result_labels(true, true), self.summed_labels());
        let mut sides = [
            (a, &self.a, self.result_labels(true, false)),
            (b, &self.b, self.result_labels(false, true)),
        ];
        // Whichever operand gives the result's last dimension goes on the right, so that the
        // result comes out in row-major order.
        let has_bias = matches!(addend, Some(Addend::Bias(_)));
        if !has_bias && self.result.last().is_some_and(|last| sides[0].2.contains(last)) {
            sides.swap(0, 1);
        }
        let [(left, left_labels, rows), (right, right_labels, columns)] = sides;
        let matrices = |array: &Array, labels: &[usize], groups: [&[usize]; 3]| {
            let merged = groups.map(|group| sizes(group).iter().product());
            array.permute(&positions(&groups.concat(), labels))?.reshape(&merged)
        };
        let left = matrices(left, left_labels, [&batch, &rows, &summed])?;
        let right = matrices(right, right_labels, [&batch, &summed, &columns])?;
        let addend = addend.map(|addend| match addend {
            Addend::Bias(bias) => bias.reshape(&[1, 1, bias.len()]),
            Addend::Whole(whole) => matrices(&whole, &self.result, [&batch, &rows, &columns]),
        });
        let computed = [&batch[..], &rows, &columns].concat();
        let multiply = if self.widens { Array::matmul_widened } else { Array::matmul };
        let product = multiply(&left, &right, addend.transpose()?)?.reshape(&sizes(&computed))?;
        Ok(product.permute(&positions(&self.result, &computed))?)
    }
}

impl Op for Contract {
    fn name(&self) -> &'static str {
        "contract"
    }

    fn attributes(&self) -> String {
        let letters =
            |labels: &Dims| String::from_iter(labels.iter().filter_map(|&it| ('a'..).nth(it)));
        format!("{},{}->{}", letters(&self.a), letters(&self.b), letters(&self.result))
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (dtype, a, b) = (same_dtype(operands)?, &operands[0].shape, &operands[1].shape);
        ensure!(dtype != DType::Bool, "it is not defined on bool");
        let (wanted, found) = ((self.a.len(), self.b.len()), (a.len(), b.len()));
        ensure!(wanted == found, "the operands must have {} and {} dimensions", wanted.0, wanted.1);
        for (label, &second) in self.b.iter().zip(b.iter()) {
            let first = self.a.iter().position(|it| it == label).map_or(second, |dim| a[dim]);
            ensure!(
                agreed(first, second).is_some(),
                "the sizes {first} and {second} of a shared dimension differ"
            );
        }
        if let Some(bias) = operands.get(2) {
            let shape = Shape::from(&*self.sizes(&self.result_labels(false, true), a, b));
            ensure!(bias.shape.agreed(&shape).is_some(), "the bias must have the shape {shape}");
        }
        let dtype = if self.widens { dtype.widened() } else { dtype };
        Ok(vec![Type::new(dtype, &*self.sizes(&self.result, a, b))])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let labels = [self.a.clone(), self.b.clone(), self.result_labels(false, true)];
        let bias = (operands.len() > 2).then_some(2);
        let rule = Rule::new(
            labels.into_iter().take(operands.len()).map(factors),
            [factors(self.result.clone())],
        );
        Rule { addend: bias, ..rule }
            .linear_in([0].into_iter().chain(bias))
            .linear_in([1].into_iter().chain(bias))
    }

    fn terms(&self, operands: &[Tensor]) -> Terms {
        Terms::of_product(&operands[..2])
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let bias = operands.get(2).cloned().map(Addend::Bias);
        Ok(vec![self.product([&operands[0], &operands[1]], bias)?])
    }

    fn saves_for(&self, is_tracked: &dyn Fn(usize) -> bool) -> Saves {
        Saves::of_product(is_tracked)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let (dtype, labels) = (backward.operands[0].ty.dtype, [&self.a, &self.b]);
        let dy = backward.cotangent(0)?.into_dtype(dtype)?;
        let mut toward = |own: usize| {
            if !backward.wants(own) {
                return Ok(None);
            }
            let (b, result) = (labels[1 - own].clone(), labels[own].clone());
            let op = Contract {
                a: self.result.clone(),
                b,
                result,
                widens: backward.is_summed_wider(own),
            };
            apply(op, [dy.clone(), backward.operand(1 - own)?]).map(Some)
        };
        Ok(vec![
            toward(0)?,
            toward(1)?,
            backward.if_wanted(2, || dy.clone().sum_to(backward.operands[2].ty.extents()))?,
        ])
    }
}

/// What a graph makes of a product with no bias and the sum that uses it: the kernel adds to its
/// third operand in place.
#[derive(Debug, PartialEq)]
pub(crate) struct AddProduct(pub Contract);

impl Op for AddProduct {
    fn name(&self) -> &'static str {
        "add_product"
    }

    fn attributes(&self) -> String {
        self.0.attributes()
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        let Contract { a, b, result, .. } = &self.0;
        Rule::new([a, b, result].map(|it| factors(it.clone())), [factors(result.clone())])
    }

    fn run(&self, _: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let [a, b, addend] = exactly(operands)?;
        Ok(vec![self.0.product([&a, &b], Some(Addend::Whole(addend)))?])
    }
}

/// Where each of `labels` stands in `among`.
fn positions(labels: &[usize], among: &[usize]) -> Dims {
    labels.iter().filter_map(|label| among.iter().position(|known| known == label)).collect()
}
