//! What a graph makes of several elementwise ops. It is never captured, so it has no gradient.

use oarlock_kernels::{Array, Chain, Link};

use super::{Local, Op, same_float_dtype};
use crate::spmd::overflow::Terms;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;
use crate::{Result, Shape, Tensor};

impl Op for Chain {
    fn name(&self) -> &'static str {
        "fused"
    }

    fn attributes(&self) -> String {
        let mut shown: Vec<String> = Vec::new();
        for link in &self.0 {
            shown.push(match *link {
                Link::Input(input) => format!("x{input}"),
                Link::Constant(number) => format!("{number:?}"),
                Link::Unary(op, x) => format!("{}({})", op.name(), shown[x]),
                Link::Binary(op, x, y) => format!("{}({}, {})", op.name(), shown[x], shown[y]),
            });
        }
        shown.pop().unwrap_or_default()
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let shape =
            operands.iter().try_fold(Shape::default(), |all, it| all.broadcast(&it.shape))?;
        Ok(vec![Type::new(same_float_dtype(operands)?, shape)])
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results)
    }

    /// No chain has a product that is partial.
    fn terms(&self, _: &[Tensor]) -> Terms {
        Terms::Grown
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(vec![self.evaluate(operands, &local.results[0].local_shape())?])
    }
}
