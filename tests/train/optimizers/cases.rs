//! The parameters, gradients and optimizers of `fixtures/make_optimizers.py`.

use std::collections::BTreeMap;

use oarlock::optim::{
    self, AdamW, Groups, Matrix, Muon, Optimizer, RateAdjustment, Rates, Sgd, Tensors,
};
use oarlock::{Plan, Result, Tensor, Tree, World};

use crate::job::fixture;

/// The first four have one optimizer of each type.
pub const CASES: [&str; 6] = ["adamw", "sgd", "adagrad", "muon", "muon-rms", "muon-spectral"];
pub const LAYOUTS: [(usize, &str); 8] = [
    (1, "data"),
    (2, "data"),
    (3, "fsdp"),
    (3, "tensor"),
    (2, "pipeline"),
    (4, "data,tensor"),
    (4, "tensor,fsdp"),
    (4, "pipeline,fsdp"),
];
const RATES: [f64; 3] = [0.1, 0.2, 0.05];

pub type Values = BTreeMap<String, Vec<f64>>;
pub type State = (Tensors, Groups);
/// The state, the gradients and the rate.
pub type Inputs = (State, Tensors, Tensor);

/// An optimizer as a user would write it.
#[derive(Clone, Default, Tree)]
pub struct Adagrad {
    squares: Tensors,
}

impl Optimizer for Adagrad {
    fn init(&mut self, parameters: &Tensors) -> Result<()> {
        self.squares = parameters.map_leaves(|_, it| it.layout().zeros(it.shape(), it.dtype()))?;
        Ok(())
    }

    fn update(&mut self, all: &mut Tensors, gradients: Tensors, rates: &Rates) -> Result<()> {
        for (path, gradient) in gradients {
            let squares = (&self.squares[&path] + &gradient * &gradient)?;
            let change =
                (&gradient * rates.lr(&path, gradient.dtype())) / (squares.sqrt()? + 1e-10)?;
            all.insert(path.clone(), (&all[&path] - change)?);
            self.squares.insert(path, squares);
        }
        Ok(())
    }
}

pub fn optimizer(case: &str) -> Groups {
    let matrices = ["blocks.*.*.weight", "heads"];
    let (mut adamw, mut sgd) = (AdamW::default(), Sgd::default());
    let mut muon = Muon::default()
        .matrix(["heads.in"], Matrix::ColumnsFirst(1))
        .matrix(["heads.out"], Matrix::RowsFirst(2));
    match case {
        "adamw" => adamw.weight_decay = 0.2,
        "sgd" => (sgd.momentum, sgd.weight_decay) = (0.5, 0.2),
        "muon-rms" => {
            (muon.nesterov, muon.momentum) = (false, 0.8);
            muon.adjustment = RateAdjustment::MatchRmsAdamW;
        }
        "muon-spectral" => {
            (muon.ns_steps, muon.ns_coefficients) = (3, [2.0, -1.5, 0.5]);
            muon.adjustment = RateAdjustment::SpectralUnclamped;
        }
        _ => {}
    }
    let groups = match case {
        "adamw" => Groups::new(adamw),
        "sgd" => Groups::new(sgd),
        "adagrad" => Groups::new(adamw).optimizer(matrices, Adagrad::default()),
        _ => Groups::new(adamw).optimizer(matrices, muon),
    };
    let groups = groups.rate(["head"], 3.0).rate(["blocks.1"], 0.5).weight_decay(["**.bias"], 0.0);
    if case == "adagrad" { groups } else { groups.weight_decay(["blocks.2"], 0.4) }
}

/// For a mesh with these axes, of which all but the last have two ranks.
pub fn plan(world: &World, axes: &str) -> Result<Plan> {
    let names = Vec::from_iter(axes.split(','));
    let size = if names.len() == 1 { world.size() } else { 2 };
    let mesh = world.mesh(names.iter().map(|&name| (name, size)))?;
    let shards = [("blocks.*.up.weight", 1), ("blocks.*.down.weight", 0), ("heads.*", 1)];
    names.into_iter().try_fold(Plan::new(&mesh), |plan, name| match name {
        "data" => plan.data(name),
        "fsdp" => plan.fsdp(name),
        "tensor" => plan.tensor(name, &shards),
        _ => plan.pipeline(name, &[("blocks.2", 1), ("head", 1), ("heads.out", 1)]),
    })
}

/// The parameters at step 0, and then their gradients.
pub fn placed(plan: &Plan, step: usize) -> Result<Tensors> {
    let block: [(_, &[usize]); 3] =
        [("down.weight", &[7, 5]), ("up.bias", &[7]), ("up.weight", &[5, 7])];
    let blocks =
        (0..3).flat_map(|it| block.map(|(name, shape)| (format!("blocks.{it}.{name}"), shape)));
    let rest: [(_, &[usize]); 4] = [
        ("head.bias", &[1]),
        ("head.weight", &[3, 5]),
        ("heads.in", &[4, 3, 2]),
        ("heads.out", &[3, 2, 6]),
    ];
    let place = |(index, (path, shape)): (usize, (String, &[usize]))| {
        let phase = (index + 20 * step) as f64;
        let value = |it: usize| (0.37 * it as f64 * it as f64 + phase).sin() as f32;
        let values = (0..shape.iter().product()).map(|it| value(it) * step.max(1) as f32);
        let tensor = plan.stored(&path, shape).from_slice(&Vec::from_iter(values), shape)?;
        Ok((path, tensor))
    };
    blocks
        .chain(rest.map(|(path, shape)| (path.to_owned(), shape)))
        .enumerate()
        .map(place)
        .collect()
}

pub fn start(plan: &Plan, case: &str) -> Result<State> {
    let (model, mut optimizer) = (placed(plan, 0)?, optimizer(case));
    optimizer.init(&model)?;
    Ok((model, optimizer))
}

pub fn inputs(plan: &Plan, state: State, step: usize) -> Result<Inputs> {
    Ok((state, placed(plan, step)?, plan.mesh().replicated().scalar(RATES[step - 1])?))
}

/// Clips all steps but the first.
pub fn take_step(((mut model, mut optimizer), gradients, lr): Inputs) -> Result<State> {
    optim::step(&mut optimizer, &mut model, gradients, lr, Some(20.0))?;
    Ok((model, optimizer))
}

pub fn read(tree: &impl Tree) -> Result<Values> {
    tree.leaves().into_iter().map(|(path, leaf)| Ok((path, leaf.to_vec()?))).collect()
}

pub fn pytorch(case: &str) -> Values {
    let lines = fixture("optimizers.jsonl");
    let cases = serde_json::Deserializer::from_slice(&lines).into_iter::<(String, Values)>();
    cases.map(Result::unwrap).find(|it| it.0 == case).unwrap().1
}
