//! Trains a small byte-level GPT on this repository's own text, then lets it write.
//!
//!     cargo run --release --bin launch -- --nproc 2 --example gpt
//!
//! Add `-- fsdp` or `-- tensor` for another kind of parallelism. The losses stay the same.

use oarlock::data::{Batch, Batches, Tokens};
use oarlock::models::gpt2::{self, Config, Dropout, Gpt2};
use oarlock::nn::Params;
use oarlock::optim::Schedule;
use oarlock::train::Trainer;
use oarlock::{DType, Device, Key, Layout, Mesh, Plan, Result, Tensor};

const TEXT: &str = concat!(include_str!("../README.md"), include_str!("../ARCHITECTURE.md"));
const STEPS: u64 = 1000;
const ROWS: usize = 16;
const CONTEXT: usize = 48;

fn main() -> Result<()> {
    let world = oarlock::init(Device::Cpu)?;
    let parallelism = std::env::args().nth(1).unwrap_or_else(|| "data".to_owned());
    let mesh = world.mesh([(parallelism, world.size())])?;
    let [weights_key, order_key, sample_key] = Key::new(0).split();

    let mut config = Config::default();
    (config.vocabulary, config.positions) = (256, CONTEXT);
    (config.layers, config.width, config.heads) = (2, 128, 4);
    config.dropout = Dropout::everywhere(0.0);

    // Shifted copies start the rows at many places, or the model would learn a few rows by heart.
    let tokens = Tokens::from_iter((0..CONTEXT).flat_map(|shift| TEXT.bytes().skip(shift)));
    let batches = Batches::new(tokens, ROWS, CONTEXT, Some(order_key))?;

    let model = |plan: &Plan| Gpt2::new(&Params::random(plan, weights_key), &config);
    let batches = |index, rows: &Layout| batches.get(index, rows);
    let mut trainer = Trainer::builder(&world, model, batches, loss)
        .plan(gpt2::plan(&mesh, &config)?)
        .schedule(Schedule::cosine(4e-3, STEPS / 20, STEPS))
        .steps(STEPS)
        .clip(1.0)
        .throughput("tokens", |_| ROWS * CONTEXT)
        .build()?;
    trainer.run()?;

    let model = trainer.plan().compute(trainer.model()?, DType::F32)?;
    let text = sample(&model, &mesh, "A tensor ", 300, sample_key)?;
    trainer.print(format_args!("\n{text}"));
    Ok(())
}

/// The sum of the tokens' losses, and how many there are.
fn loss(model: &Gpt2, batch: &Batch, key: Option<Key>) -> Result<(Tensor, Tensor)> {
    let losses = model.logits(&batch.inputs, key)?.cross_entropies(&batch.targets)?;
    Ok((losses.sum_all()?, batch.targets.ge(0)?.sum_all()?))
}

fn sample(model: &Gpt2, mesh: &Mesh, prompt: &str, count: u64, key: Key) -> Result<String> {
    const TEMPERATURE: f64 = 0.4;
    let (everywhere, mut bytes) = (mesh.replicated(), prompt.as_bytes().to_vec());
    for index in 0..count {
        let context = &bytes[bytes.len().saturating_sub(CONTEXT)..];
        let logits = model.logits(&everywhere.from_slice(context, [1, context.len()])?, None)?;
        let logits = (logits.slice(1, -1..)? / TEMPERATURE)?;
        // The largest logit after Gumbel noise is a draw from their softmax.
        let noise = everywhere.uniform(key.at(index), logits.shape())?.log()?.neg()?.log()?;
        bytes.push((logits - noise)?.argmax(-1)?.item()?);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
