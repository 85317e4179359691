//! A row for every op, which draws a random program that uses it.

macro_rules! row {
    ($op:ident, $draw:expr) => {
        Row { op: stringify!($op), draw: $draw }
    };
}

mod arithmetic;
mod inputs;
mod layers;
mod moves;

pub use inputs::Input;
pub use layers::layers;
pub use moves::{moves, renumbering_moves};
use oarlock::{Result, Tensor};

use crate::support::Draw;

pub struct Row {
    pub op: &'static str,
    pub draw: fn(&mut Draw) -> Program,
}

pub struct Program {
    pub inputs: Vec<Input>,
    pub run: Box<Run>,
}

type Run = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync;

pub fn rows() -> Vec<Row> {
    let families = [
        arithmetic::elementwise(),
        arithmetic::folds(),
        moves(),
        moves::relabellings(),
        moves::lookups(),
        layers(),
        layers::images(),
        arithmetic::creation(),
    ];
    families.into_iter().flatten().collect()
}

fn one<const N: usize>(
    inputs: [Input; N],
    run: impl Fn([&Tensor; N]) -> Result<Tensor> + Sync + 'static,
) -> Program {
    many(inputs, move |operands| Ok(vec![run(operands)?]))
}

fn many<const N: usize>(
    inputs: [Input; N],
    run: impl Fn([&Tensor; N]) -> Result<Vec<Tensor>> + Sync + 'static,
) -> Program {
    let run = move |operands: &[Tensor]| run(std::array::from_fn(|index| &operands[index]));
    Program { inputs: inputs.into(), run: Box::new(run) }
}
