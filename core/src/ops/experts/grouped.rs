//! The product of each row with the matrix of its expert, and its two gradients.

use std::sync::Arc;

use oarlock_kernels::Array;

use super::{RoutedOp, has_no_arrays, slots_of, token_factors, width_of};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::ops::apply::apply;
use crate::ops::{Local, Op, exactly, same_float_dtype};
use crate::spmd::rule::{Factors, Rule, factors};
use crate::tensor::shape::{Routed, Type, agreed};
use crate::{Result, Shape, Tensor};

/// The three tensors of `outputs = inputs · weightsᵀ`. Any two give the third, or its gradient.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Part {
    Inputs,
    Weights,
    Outputs,
}

/// The operands are the other two parts, in order, and then the choices with their experts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Grouped {
    pub(super) routed: Routed,
    pub(super) gives: Part,
    /// Whether 16-bit operands give weights in `f32`.
    pub(super) widens: bool,
}

/// A product that gives rows, and adds them in place to a last operand.
#[derive(Debug, PartialEq)]
struct AddGrouped(Grouped);

impl Grouped {
    /// The op that takes an addend after the same operands, if there is one.
    pub fn adding(&self) -> Option<Arc<dyn Op>> {
        (self.gives != Part::Weights).then(|| Arc::new(AddGrouped(*self)) as _)
    }

    fn takes(&self) -> [Part; 2] {
        match self.gives {
            Part::Inputs => [Part::Weights, Part::Outputs],
            Part::Weights => [Part::Inputs, Part::Outputs],
            Part::Outputs => [Part::Inputs, Part::Weights],
        }
    }

    fn operand_factors(&self) -> [Factors; 3] {
        let [first, second] = self.takes().map(|part| self.factors(part));
        [first, second, token_factors(self.routed, [Some(self.routed.dim)])]
    }

    fn factors(&self, part: Part) -> Factors {
        let [expert, output, input] = [0, 1, 2].map(|offset| self.routed.dim + offset);
        match part {
            Part::Inputs => token_factors(self.routed, [Some(expert), Some(input)]),
            Part::Weights => factors([expert, output, input]),
            Part::Outputs => token_factors(self.routed, [Some(expert), Some(output)]),
        }
    }
}

impl Op for Grouped {
    fn name(&self) -> &'static str {
        "grouped_linear"
    }

    fn attributes(&self) -> String {
        match self.gives {
            Part::Inputs => "to the inputs".to_owned(),
            Part::Weights => "to the weights".to_owned(),
            Part::Outputs => String::new(),
        }
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (dtype, slots) = (same_float_dtype(&operands[..2])?, &operands[2].shape);
        let experts = self.routed.experts;
        // From rows that meet one dimension of the weights, to rows that have the other.
        let product = |rows: &Type, weights: &Type, [met, kept]: [usize; 2]| {
            let fits = weights.ndim() == 3 && agreed(weights.shape[0], experts).is_some();
            ensure!(fits, "the weight must be [{experts}, outputs, inputs]");
            let (width, wanted) = (width_of(rows, slots)?, weights.shape[met]);
            ensure!(
                agreed(width, wanted).is_some(),
                "the weight takes {wanted} inputs, not {width}"
            );
            let shape = Shape::from_iter(slots.iter().copied().chain([weights.shape[kept]]));
            Ok(Type { routed: Some(self.routed), ..Type::new(dtype, shape) })
        };
        let [first, second] = [operands[0], operands[1]];
        Ok(vec![match self.gives {
            Part::Inputs => product(second, first, [1, 2])?,
            Part::Weights => {
                let dtype = if self.widens { dtype.widened() } else { dtype };
                Type::new(dtype, [experts, width_of(second, slots)?, width_of(first, slots)?])
            }
            Part::Outputs => product(first, second, [2, 1])?,
        }])
    }

    /// It names no linear set: the ranks would each repeat the whole product on their terms.
    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        Rule::new(self.operand_factors(), [self.factors(self.gives)])
    }

    fn run(&self, _: &Local, _: Vec<Array>) -> Result<Vec<Array>> {
        Err(has_no_arrays())
    }

    fn on_rows_of_experts(&self) -> Option<&dyn RoutedOp> {
        Some(self)
    }

    fn saves(&self) -> Saves {
        Saves::Operands
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        let [first, second, slots] = exactly(backward.saved_operands()?)?;
        let (cotangent, takes) = (backward.cotangent(0)?.into_dtype(first.dtype())?, self.takes());
        let toward = |operand: usize, other: Tensor| {
            let (gives, part) = (takes[operand], takes[1 - operand]);
            let widens = gives == Part::Weights && backward.is_summed_wider(operand);
            let (own, slots) = (cotangent.clone(), slots.clone());
            let operands =
                if part < self.gives { [other, own, slots] } else { [own, other, slots] };
            apply(Grouped { gives, widens, ..*self }, operands)
        };
        Ok(vec![
            backward.if_wanted(0, || toward(0, second))?,
            backward.if_wanted(1, || toward(1, first))?,
        ])
    }
}

impl RoutedOp for Grouped {
    fn run_routed(&self, local: &Local, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let addend = operands.drain(3..).next();
        let [first, second, choices] = exactly(operands)?;
        let (slots, spec) = (slots_of(choices, self.routed)?, local.results[0].clone());
        let (rows, matrices) = match self.gives {
            Part::Inputs => (second.into_rows(&slots)?, first.into_piece()?),
            Part::Outputs => (first.into_rows(&slots)?, second.into_piece()?.permute(&[0, 2, 1])?),
            Part::Weights => {
                let (inputs, outputs) = (first.into_rows(&slots)?, second.into_rows(&slots)?);
                let sums = outputs.grouped_outer(&inputs, &slots.sizes, spec.ty.dtype)?;
                return Ok(vec![Tensor::new(spec, sums)]);
            }
        };
        let addend = addend.map(|it| it.into_rows(&slots)).transpose()?;
        let rows = rows.grouped_matmul(&matrices, &slots.sizes, addend)?;
        Ok(vec![Tensor::routed(spec, rows, &slots)])
    }
}

impl Op for AddGrouped {
    fn name(&self) -> &'static str {
        "add_grouped_linear"
    }

    fn attributes(&self) -> String {
        self.0.attributes()
    }

    fn rule(&self, _: &[&Type], _: &[Type]) -> Rule {
        let sum = self.0.factors(self.0.gives);
        Rule::new(self.0.operand_factors().into_iter().chain([sum.clone()]), [sum])
    }

    fn run(&self, _: &Local, _: Vec<Array>) -> Result<Vec<Array>> {
        Err(has_no_arrays())
    }

    fn on_rows_of_experts(&self) -> Option<&dyn RoutedOp> {
        Some(&self.0)
    }
}
