//! A small training step, and the comparison of a plan's result with that of no plan.

use oarlock::nn::{Init, Params};
use oarlock::{DType, Key, Mesh, Plan, Result, Tensor, compile, value_and_grad};

use super::layers::{Ending, Given, Layer, TIME, WIDTH};
use crate::support::{assert_close, values};

/// A table, a weight for each layer, and one for the ending.
pub type Model = Vec<Tensor>;
/// Token ids, and a vector for each.
pub type Batch = (Tensor, Tensor);

pub struct Step {
    pub layers: Vec<Layer>,
    pub ending: Ending,
    pub rows: usize,
    pub seed: u64,
}

impl Step {
    pub fn build(&self, plan: &Plan) -> Result<(Model, Batch)> {
        let [weights, ids, x] = Key::new(self.seed).split();
        let params = Params::random(plan, weights);
        let weight =
            |index: usize| params.get(&index.to_string(), [WIDTH, WIDTH], Init::Normal(0.5));
        let ids =
            (plan.batch().uniform(ids, [self.rows, TIME])? * WIDTH as f64)?.cast(DType::I64)?;
        let model = (0..self.layers.len() + 2).map(weight).collect::<Result<_>>()?;
        Ok((model, (ids, plan.batch().normal(x, [self.rows, TIME, WIDTH])?)))
    }

    pub fn loss(&self, model: &Model, (ids, x): &Batch, key: Key) -> Result<(Tensor, Tensor)> {
        let given = |index: usize| Given {
            w: &model[index + 1],
            earlier: &model[index],
            ids,
            key: key.at(index as u64),
        };
        let mut x = (model[0].embedding(ids)? + x)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer(x, &given(index))?;
        }
        (self.ending)(x, &given(self.layers.len()))
    }

    /// The mean loss and its gradients, with every rank doing all the work.
    pub fn on_one_device(&self, mesh: &Mesh) -> Result<Vec<f64>> {
        let (model, batch) = self.build(&Plan::new(mesh))?;
        let key = Key::new(self.seed).varied(&mesh.replicated().scalar(7i64)?)?;
        flattened(value_and_grad(&model, |model| {
            let (sum, count) = self.loss(model, &batch, key)?;
            sum / count.cast(DType::F32)
        })?)
    }

    /// Fails the test if the plan gives other numbers than `wanted`. An error is passed on.
    #[track_caller]
    pub fn check(&self, plan: &Plan, compiles: bool, wanted: &[f64], what: &str) -> Result<()> {
        let step = |((model, batch), number): ((Model, Batch), Tensor)| {
            let key = Key::new(self.seed).varied(&number)?;
            plan.value_and_grad(&model, &batch, key, DType::F32, |m, b, key| self.loss(m, b, key))
        };
        let inputs = (self.build(plan)?, plan.mesh().replicated().scalar(7i64)?);
        let got = if compiles { compile(step).call(inputs) } else { step(inputs) }?;
        assert_close(&flattened(got)?, wanted, 2e-5, (what, compiles));
        Ok(())
    }
}

fn flattened((loss, gradients): (Tensor, Model)) -> Result<Vec<f64>> {
    Ok([loss].iter().chain(&gradients).map(values).collect::<Result<Vec<_>>>()?.concat())
}
