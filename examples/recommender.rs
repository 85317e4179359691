//! Trains a recommender whose code says nothing of ranks. The planner places it.
//!
//!     cargo run --release --bin launch -- --nproc 2 --example recommender
//!
//! Add `-- data`, `-- fsdp` or `-- tensor` for a hand-written plan. The losses stay the same.

use std::time::Duration;

use oarlock::nn::{Embedding, Init, Linear, Params};
use oarlock::optim::Schedule;
use oarlock::train::Trainer;
use oarlock::{DType, Device, Key, Layout, Plan, Result, Tensor, Tree, concat, while_loop};

const ITEMS: usize = 1 << 16;
const ITEM_WIDTH: usize = 64;
/// The items in a row.
const BASKET: usize = 8;
const WIDTH: usize = BASKET * ITEM_WIDTH;
const REFINEMENTS: i64 = 3;
const ROWS: usize = 384;
const STEPS: u64 = 30;

/// The dimension of each parameter that the hand-written `tensor` plan shards.
const SHARDS: &[(&str, usize)] =
    &[("items.weight", 0), ("mix.weight", 0), ("up.weight", 1), ("up.bias", 0), ("down.weight", 0)];

#[derive(Clone, Tree)]
struct Recommender {
    items: Embedding,
    mix: Linear,
    up: Linear,
    down: Linear,
    score: Linear,
}

#[derive(Clone, Tree)]
struct Batch {
    baskets: Tensor,
    ratings: Tensor,
}

fn main() -> Result<()> {
    let world = oarlock::init(Device::Cpu)?;
    let [weights_key, data_key] = Key::new(0).split();
    let model = |plan: &Plan| Recommender::new(&Params::random(plan, weights_key));
    let batches = |index, rows: &Layout| Batch::new(rows, data_key.at(index));
    let builder =
        Trainer::builder(&world, model, batches, loss).schedule(Schedule::constant(2e-4, 0));

    let kind = std::env::args().nth(1).unwrap_or_else(|| "auto".to_owned());
    let by_hand = Plan::new(&world.mesh([(&kind, world.size())])?);
    let builder = match &*kind {
        "auto" => builder,
        "data" => builder.plan(by_hand.data("data")?),
        "fsdp" => builder.plan(by_hand.fsdp("fsdp")?),
        "tensor" => builder.plan(by_hand.tensor("tensor", SHARDS)?),
        _ => {
            eprintln!("`{kind}` is not one of auto, data, fsdp, tensor");
            std::process::exit(2)
        }
    };

    let (mut trainer, mut last_loss, mut times) =
        (builder.progress(false).build()?, 0.0, Vec::new());
    for index in 0..STEPS {
        let step = trainer.step(batches(index, &trainer.plan().batch())?)?;
        last_loss = step.loss;
        times.push(Duration::from_secs_f64(step.seconds));
    }
    times.sort();
    let (mesh, median) = (trainer.plan().mesh(), times[times.len() / 2]);
    trainer.print(format_args!("mesh {mesh}  loss {last_loss:.4}  median step {median:.1?}"));
    Ok(())
}

/// The sum of the squared errors, and how many there are.
fn loss(model: &Recommender, batch: &Batch, _: Option<Key>) -> Result<(Tensor, Tensor)> {
    let errors = (model.ratings(&batch.baskets)? - &batch.ratings)?;
    let count = errors.mesh().replicated().scalar(errors.shape()[0] as i64)?;
    Ok(((&errors * &errors)?.sum_all()?, count))
}

impl Recommender {
    fn new(params: &Params) -> Result<Recommender> {
        let linear = |name, input, output| {
            Linear::new(&params.at(name), &[input], &[output], Init::Normal(0.02))
        };
        Ok(Recommender {
            items: Embedding::new(&params.at("items"), ITEMS, ITEM_WIDTH, Init::Normal(0.1))?,
            mix: linear("mix", 2 * WIDTH, WIDTH)?,
            up: linear("up", WIDTH, WIDTH)?,
            down: linear("down", WIDTH, WIDTH)?,
            score: linear("score", WIDTH, 1)?,
        })
    }

    fn ratings(&self, baskets: &Tensor) -> Result<Tensor> {
        let items = self.items.forward(baskets)?.reshape([-1, WIDTH as isize])?;
        // Each item times the one before it in the basket.
        let pairs = (&items * items.roll(ITEM_WIDTH as i64, 1)?)?;
        let mixed = self.mix.forward(&concat(&[&items, &pairs], 1)?)?;
        let (_, refined) = while_loop(
            (mixed.mesh().replicated().scalar(0i64)?, mixed),
            |(round, _)| round.lt(REFINEMENTS),
            |(round, x)| {
                let change = self.down.forward(&self.up.forward(&x)?.gelu()?)?;
                Ok(((round + 1)?, (x + change)?))
            },
        )?;
        self.score.forward(&refined)
    }
}

impl Batch {
    /// A few items are far more popular than the rest, and baskets of them are rated higher.
    fn new(rows: &Layout, key: Key) -> Result<Batch> {
        let popularity = (rows.uniform(key, [ROWS, BASKET])? * (ITEMS as f64).ln())?;
        Ok(Batch {
            baskets: (popularity.neg()?.exp()? * (ITEMS - 1) as f64)?.cast(DType::I64)?,
            ratings: (popularity.mean(1)? / 4.0)?.unsqueeze(1)?,
        })
    }
}
