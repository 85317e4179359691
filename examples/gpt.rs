//! Trains a small byte-level GPT on this repository's own text, then lets it write.
//!
//!     cargo run --release --bin launch -- --nproc 2 --example gpt
//!
//! Add `-- fsdp` or `-- tensor` for another kind of parallelism. The losses stay the same.

use oarlock::data::{Batches, Tokens};
use oarlock::models::gpt2::{self, Config, Dropout, Gpt2};
use oarlock::nn::Params;
use oarlock::optim::{AdamW, Schedule};
use oarlock::{DType, Device, Key, Mesh, Result, value_and_grad};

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

    let plan = gpt2::plan(&mesh, &config)?;
    let mut model = Gpt2::new(&Params::random(&plan, weights_key), &config)?;
    let mut optimizer = AdamW::new(&model)?;
    optimizer.clip = Some(1.0);
    let schedule = Schedule::cosine(4e-3, STEPS / 20, STEPS);
    // Shifted copies start the rows at many places, or the model would learn a few rows by heart.
    let tokens = Tokens::from_iter((0..CONTEXT).flat_map(|shift| TEXT.bytes().skip(shift)));
    let batches = Batches::new(tokens, ROWS, CONTEXT, Some(order_key))?;

    for step in 1..=STEPS {
        let batch = batches.get(step - 1, &plan.batch())?;
        let (loss, gradients) = value_and_grad(&model, |model| {
            plan.compute(model, DType::F32)?
                .logits(&batch.inputs, None)?
                .cross_entropy(&batch.targets)
        })?;
        optimizer.step(&mut model, gradients, schedule.at(step))?;

        // Every rank reads the loss, since that takes all of them. One prints it.
        let loss: f32 = loss.item()?;
        if world.rank() == 0 && (step == 1 || step % 100 == 0) {
            println!("step {step:4}/{STEPS}  loss {loss:.3}");
        }
    }

    let text = sample(&plan.compute(&model, DType::F32)?, &mesh, "A tensor ", 300, sample_key)?;
    if world.rank() == 0 {
        println!("\n{text}");
    }
    Ok(())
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
