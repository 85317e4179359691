use oarlock::nn::{Init, Linear, Params};
use oarlock::optim::{AdamW, Schedule};
use oarlock::train::Trainer;
use oarlock::{Checkpoints, DType, Device, Key, Layout, Loss, Plan, Result, Tensor, Tree};

// The model is written as for one device. `Tree` gives each tensor a path, such as `up.weight`.
#[derive(Clone, Tree)]
struct Classifier {
    up: Linear,
    down: Linear,
}

/// Each rank draws only its own shards of the weights.
fn classifier(plan: &Plan) -> Result<Classifier> {
    let params = Params::random(plan, Key::new(0));
    Ok(Classifier {
        up: Linear::new(&params.at("up"), &[8], &[64], Init::Normal(0.3))?,
        down: Linear::new(&params.at("down"), &[64], &[2], Init::Normal(0.1))?,
    })
}

/// There is a key for dropout in training, and none in validation.
fn loss(model: &Classifier, (points, labels): &(Tensor, Tensor), key: Option<Key>) -> Result<Loss> {
    let mut hidden = model.up.forward(points)?.gelu()?;
    if let Some(key) = key {
        hidden = hidden.dropout(0.1, key)?;
    }
    let logits = model.down.forward(&hidden)?;
    let (count, right) = (labels.ge(0)?.sum_all()?, logits.argmax(1)?.eq(labels)?.sum_all()?);
    let losses = logits.cross_entropies(labels)?;
    Ok(Loss::new(losses.sum_all()?, count.clone()).metric("accuracy", right, count))
}

/// A batch of 32 points, each labelled by whether it lies outside a sphere.
fn batch(key: Key, rows: &Layout) -> Result<(Tensor, Tensor)> {
    let points = rows.normal(key, [32, 8])?;
    let labels = (&points * &points)?.sum(1)?.gt(7.3)?.cast(DType::I64)?;
    Ok((points, labels))
}

fn main() -> Result<()> {
    let world = oarlock::init(Device::Cpu)?;
    let [training, held_out] = Key::new(1).split();
    let batches = |index, rows: &Layout| batch(training.at(index), rows);
    let mut trainer = Trainer::builder(&world, classifier, batches, loss)
        .optimizer(AdamW::default())
        .schedule(Schedule::cosine(1e-2, 10, 300))
        .steps(300)
        .validation(4, |index, rows| batch(held_out.at(index), rows))
        .metrics("metrics.jsonl")
        .tensorboard("logs")
        .checkpoints(Checkpoints::open(&world, "checkpoints")?)
        .checkpoint_every(20)
        .build()?;
    trainer.run()
}
