//! Trains a recurrent network to tell whether a string of bits has an odd number of ones.
//!
//! Each batch has strings of other lengths, and the loop stops after its longest. One graph, with
//! the loop's gradient and the update in it, serves every step. Rows are sharded, and the ranks sum
//! the gradients once for each step, however long the loop is.
//!
//!     cargo run --release --bin launch -- --nproc 2 --example recurrent

use oarlock::nn::{Init, Linear, Params};
use oarlock::optim::AdamW;
use oarlock::{
    DType, Device, Key, Layout, Plan, Result, Tensor, Tree, compile, concat, value_and_grad,
    while_loop,
};

const STEPS: u64 = 600;
const ROWS: usize = 64;
const WIDTH: usize = 16;

#[derive(Clone, Tree)]
struct Network {
    cell: Linear,
    readout: Linear,
}

#[derive(Clone, Tree)]
struct Strings {
    /// `[rows, longest]`, with zeros past each row's length.
    bits: Tensor,
    /// `[rows, 1]`
    lengths: Tensor,
}

fn main() -> Result<()> {
    let world = oarlock::init(Device::Cpu)?;
    let plan = Plan::new(&world.mesh([("data", world.size())])?).data("data")?;
    let [weights_key, train_key, test_key] = Key::new(0).split();
    let params = Params::random(&plan, weights_key);
    let mut network = Network {
        cell: Linear::new(&params.at("cell"), &[WIDTH + 1], &[WIDTH], Init::Normal(0.4))?,
        readout: Linear::new(&params.at("readout"), &[WIDTH], &[2], Init::Normal(0.4))?,
    };
    let mut optimizer = AdamW::new(&network)?;
    optimizer.clip = Some(1.0);

    let train = compile(|(mut network, mut optimizer, strings): (Network, AdamW, Strings)| {
        let loss = |network: &Network| network.logits(&strings)?.cross_entropy(&strings.parity()?);
        let (loss, gradients) = value_and_grad(&network, loss)?;
        optimizer.step(&mut network, gradients, 0.02)?;
        Ok((network, optimizer, loss))
    });
    let train = train.with_unknown_size("2.bits", 1);
    for step in 1..=STEPS {
        let strings = Strings::draw(&plan.batch(), train_key.at(step), 2 + step as usize % 9)?;
        let loss;
        (network, optimizer, loss) = train.call((network, optimizer, strings))?;
        if step == 1 || step % 100 == 0 {
            loss.print(&format!("loss at step {step}"))?;
        }
    }

    // The same model runs eagerly, on new strings.
    let strings = Strings::draw(&plan.batch(), test_key, 10)?;
    let right = network.logits(&strings)?.argmax(1)?.eq(strings.parity()?)?;
    right.cast(DType::F32)?.mean_all()?.print("accuracy")
}

impl Network {
    fn logits(&self, Strings { bits, lengths }: &Strings) -> Result<Tensor> {
        let start = bits.mesh().replicated().scalar(0i64)?;
        let blank = bits.layout().zeros((bits.dim(0)?, WIDTH), DType::F32)?;
        let longest = lengths.max_all()?;
        let read = |(at, state): (Tensor, Tensor)| {
            let bit = bits.index_select(&at, 1)?.unsqueeze(1)?;
            let next = self.cell.forward(&concat(&[&state, &bit], 1)?)?.tanh()?;
            // A string that has ended keeps its state.
            Ok(((&at + 1)?, at.lt(lengths)?.select(next, state)?))
        };
        let (_, state) = while_loop((start, blank), |(at, _)| at.lt(&longest), read)?;
        self.readout.forward(&state)
    }
}

impl Strings {
    fn draw(rows: &Layout, key: Key, longest: usize) -> Result<Strings> {
        let [bits_key, lengths_key] = key.split();
        let lengths = (rows.uniform(lengths_key, [ROWS, 1])? * longest as f64)?;
        let lengths = (lengths.cast(DType::I64)? + 1)?;
        let within = rows.mesh().replicated().arange(longest)?.lt(&lengths)?;
        let ones = rows.uniform(bits_key, [ROWS, longest])?.lt(0.5)?;
        Ok(Strings { bits: ones.and(within)?.cast(DType::F32)?, lengths })
    }

    fn parity(&self) -> Result<Tensor> {
        self.bits.sum(1)?.cast(DType::I64)?.rem(2)
    }
}
