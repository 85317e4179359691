//! Heat diffusion on a periodic grid whose rows are sharded.
//!
//! The stencil is written as for one device. `roll` turns it into a halo exchange: in each step, a
//! rank receives one row from each of its two neighbours.
//!
//! ```text
//! cargo run --release --bin launch -- --nproc 2 --example heat
//! ```

use oarlock::{DType, Device, Result, Shard, Tensor};

const SIZE: usize = 256;
const STEPS: usize = 2000;
/// The share of a difference that flows to a neighbour in one step. Above 0.25 it is unstable.
const RATE: f64 = 0.2;

fn main() -> Result<()> {
    let world = oarlock::init(Device::Cpu)?;
    let mesh = world.mesh([("rows", world.size())])?;
    let say = |text: String| {
        if world.rank() == 0 {
            println!("{text}");
        }
    };

    // A hot square in the middle of a cold plate.
    let mut heat = mesh.place([Shard(0)]).zeros([SIZE, SIZE], DType::F64)?;
    let middle = SIZE as isize / 2;
    let mut band = mesh.replicated().zeros([SIZE], DType::F64)?;
    band.assign_slice(0, middle - 16..middle + 16, 100)?;
    heat.assign_slice(0, middle - 16..middle + 16, band)?;

    let (_, transfers) = world.explain(|| diffuse(&heat))?;
    say(format!("One step on {heat:?}:\n{transfers}\n"));

    for step in 0..=STEPS {
        if step % (STEPS / 4) == 0 {
            // Every rank reads, though only one prints.
            let (total, peak) = (heat.sum_all()?.item::<f64>()?, heat.max_all()?.item::<f64>()?);
            say(format!("step {step:4}: total {total:.3}, peak {peak:.3}"));
        }
        heat = diffuse(&heat)?;
    }
    say(picture(&heat)?);
    Ok(())
}

fn diffuse(heat: &Tensor) -> Result<Tensor> {
    let vertical = (heat.roll(1, 0)? + heat.roll(-1, 0))?;
    let horizontal = (heat.roll(1, 1)? + heat.roll(-1, 1))?;
    heat * (1.0 - 4.0 * RATE) + ((vertical + horizontal)? * RATE)?
}

/// Only the cells that are drawn leave their ranks.
fn picture(heat: &Tensor) -> Result<String> {
    const SHADES: &[u8] = b" .:-=+*#%@";
    let sample = heat.slice_step(0, .., SIZE / 16)?.slice_step(1, .., SIZE / 32)?;
    let levels = ((&sample / sample.max_all())? * (SHADES.len() - 1) as f64)?.to_vec::<u8>()?;
    let draw = |row: &[u8]| String::from_iter(row.iter().map(|&it| SHADES[it as usize] as char));
    Ok(Vec::from_iter(levels.chunks(32).map(draw)).join("\n"))
}
