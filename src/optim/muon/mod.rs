//! Muon: momentum, orthogonalized by the Newton-Schulz iteration.

mod matrix;
mod newton_schulz;

pub use matrix::{Matrix, RateAdjustment};

use super::checks::{check, check_size};
use super::optimizer::{Optimizer, Settings, settings};
use super::pattern::Patterns;
use super::rates::Rates;
use super::tensors::{Slot, Tensors, slots, zeros_for};
use crate::errors::invalid;
use crate::{DType, Result, Tensor, Tree};
use matrix::Flat;
use newton_schulz::NewtonSchulz;

/// PyTorch's `torch.optim.Muon`, with its defaults, on whole matrices however they are sharded.
///
/// It is meant for the weight matrices of hidden layers; [`Groups`](super::Groups) gives the rest to
/// another optimizer. A parameter of two dimensions is `[rows, columns]`, as in PyTorch. Any other
/// is refused, unless [`matrix`](Muon::matrix) says how to read it.
///
/// [`default`](Muon::default) has no state until [`init`](Optimizer::init). As a [`Tree`], it has
/// `momenta.PATH` for each parameter.
#[derive(Debug, Clone, Tree)]
pub struct Muon {
    /// The decay of the average of the gradients. `0.95` at first.
    #[tree(skip)]
    pub momentum: f64,
    /// Whether to use Nesterov's momentum. `true` at first.
    #[tree(skip)]
    pub nesterov: bool,
    /// Decoupled, and at the rate before its adjustment. `0.1` at first.
    #[tree(skip)]
    pub weight_decay: f64,
    /// Those of the Newton-Schulz polynomial. `[3.4445, -4.775, 2.0315]` at first.
    #[tree(skip)]
    pub ns_coefficients: [f64; 3],
    /// The number of Newton-Schulz iterations. `5` at first.
    #[tree(skip)]
    pub ns_steps: usize,
    /// The least norm by which a matrix is divided. `1e-7` at first.
    #[tree(skip)]
    pub eps: f64,
    /// What the shape of a matrix does to its rate. [`RateAdjustment::Original`] at first.
    #[tree(skip)]
    pub adjustment: RateAdjustment,
    #[tree(skip)]
    matrices: Patterns<Matrix>,
    momenta: Tensors,
}

impl Default for Muon {
    fn default() -> Muon {
        Muon {
            momentum: 0.95,
            nesterov: true,
            weight_decay: 0.1,
            ns_coefficients: [3.4445, -4.775, 2.0315],
            ns_steps: 5,
            eps: 1e-7,
            adjustment: RateAdjustment::Original,
            matrices: Patterns::default(),
            momenta: Tensors::new(),
        }
    }
}

impl Muon {
    /// Says how some parameters are matrices. The patterns are as in [`Groups`](super::Groups).
    pub fn matrix(
        mut self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        matrix: Matrix,
    ) -> Muon {
        self.matrices.add(None, patterns, matrix);
        self
    }

    /// For a pattern below `part`, which may match nothing.
    pub(crate) fn matrix_within(mut self, part: &str, pattern: &str, matrix: Matrix) -> Muon {
        self.matrices.add(Some(part), [pattern], matrix);
        self
    }

    fn check(&self) -> Result<()> {
        check_size("the weight decay", self.weight_decay)?;
        check("the momentum", self.momentum, 0.0..1.0)?;
        // Without it, a gradient of zeros would give NaN.
        check("eps", self.eps, 1e-37..1e37)?;
        check("the number of Newton-Schulz steps", self.ns_steps as f64, 0.0..100.0)?;
        let check_one = |&it| check("a Newton-Schulz coefficient", it, -1e37..1e37);
        self.ns_coefficients.iter().try_for_each(check_one)
    }

    fn flatten(&self, path: &str, tensor: &Tensor) -> Result<Flat> {
        let (shape, given) = (tensor.shape(), self.matrices.get(path));
        let matrix = given.or((shape.len() == 2).then_some(Matrix::RowsFirst(1)));
        matrix.and_then(|it| it.flatten(shape)).ok_or_else(|| match given {
            Some(given) => invalid(format!(
                "`{path}` has the shape {shape}, which {given:?} does not cut into rows and columns"
            )),
            None => invalid(format!(
                "Muon takes matrices, but `{path}` has the shape {shape}: give it another \
                 optimizer with `Groups`, or say how it is a matrix with `Muon::matrix`"
            )),
        })
    }
}

impl Optimizer for Muon {
    const APPLIES_SCALE: bool = true;

    fn init(&mut self, parameters: &Tensors) -> Result<()> {
        self.check()?;
        self.matrices.check(parameters)?;
        parameters.iter().try_for_each(|(path, it)| self.flatten(path, it).map(drop))?;
        self.momenta = zeros_for(parameters)?;
        Ok(())
    }

    fn settings(&self) -> Settings {
        settings(
            "muon",
            &[
                ("momentum", &self.momentum),
                ("nesterov", &self.nesterov),
                ("weight_decay", &self.weight_decay),
                ("ns_coefficients", &self.ns_coefficients),
                ("ns_steps", &self.ns_steps),
                ("eps", &self.eps),
                ("adjustment", &self.adjustment),
                ("matrices", &Vec::from_iter(self.matrices.iter())),
            ],
        )
    }

    fn update(
        &mut self,
        parameters: &mut Tensors,
        gradients: Tensors,
        rates: &Rates,
    ) -> Result<()> {
        self.check()?;
        let flats = gradients.iter().map(|(path, it)| self.flatten(path, it));
        let flats = flats.collect::<Result<Vec<_>>>()?;
        let Muon { momentum, nesterov, weight_decay, adjustment, eps, .. } = *self;
        let iteration =
            NewtonSchulz { coefficients: self.ns_coefficients, steps: self.ns_steps, eps };
        let scale = rates.scale()?;
        let is_taken = scale.eq(&scale)?;

        let advance = |Slot { gradient, state: average, .. }: &mut Slot| {
            let gradient =
                gradient.detach().cast(average.dtype())?.reshard(average.placements())?;
            let gradient = (gradient * scale.cast(average.dtype()))?;
            let new = (&**average + (&gradient - &**average)? * (1.0 - momentum))?;
            **average = is_taken.select(&new, &**average)?;
            match nesterov {
                true => (&new - (&new - gradient)? * (1.0 - momentum))?.cast(DType::BF16),
                false => new.cast(DType::BF16),
            }
        };
        let slots = slots(parameters, gradients, &mut self.momenta)?;
        for (flat, mut round) in rounds(flats, slots) {
            let directions = round.iter_mut().map(advance).collect::<Result<Vec<_>>>()?;
            let directions = iteration.orthogonalize(&directions, flat)?;
            for (Slot { path, parameter, state, .. }, direction) in
                round.into_iter().zip(directions)
            {
                let (dtype, lr) = (state.dtype(), rates.lr(path, DType::F64)?);
                let kept = (1.0 - (&lr * rates.weight_decay(path).unwrap_or(weight_decay))?)?;
                let lr = (lr * adjustment.factor(flat))?.cast(dtype)?;
                let value = parameter.detach().cast(dtype)?;
                let moved = (&value * kept.cast(dtype))? - direction.cast(dtype)? * lr;
                *parameter = is_taken.select(moved, &value)?.cast(parameter.dtype())?;
            }
        }
        Ok(())
    }
}

/// Sorts parameters into rounds of equal shape and layout, in which each rank takes at most one
/// matrix. So the ranks share the work, and need memory for only one whole matrix at a time.
fn rounds(flats: Vec<Flat>, slots: Vec<Slot>) -> Vec<(Flat, Vec<Slot>)> {
    let mut rounds: Vec<(Flat, Vec<Slot>)> = Vec::new();
    for (flat, slot) in flats.into_iter().zip(slots) {
        let (shape, layout) = (slot.parameter.shape(), slot.parameter.layout());
        let ranks: usize = layout.mesh().sizes().iter().product();
        let has_room = |(known, round): &&mut (Flat, Vec<Slot>)| {
            let first = &round[0].parameter;
            round.len() < ranks && (*known, first.shape(), first.layout()) == (flat, shape, layout)
        };
        match rounds.iter_mut().find(has_room) {
            Some((_, round)) => round.push(slot),
            None => rounds.push((flat, vec![slot])),
        }
    }
    rounds
}
