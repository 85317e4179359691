//! Times a loop that appends to an array, with its gradient, at two lengths.
//!
//!     cargo run --release --example long_loop
//!
//! Each run has a process of its own, so that its peak of resident memory can be read from Linux.

use std::error::Error;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use oarlock::{DType, Device, Key, Tensor, TensorArray, compile, value_and_grad, while_loop};

const WIDTH: usize = 16;

fn main() -> Result<(), Box<dyn Error>> {
    if let [mode, iterations] = &*Vec::from_iter(env::args().skip(1)) {
        return measure(mode, iterations.parse()?);
    }
    println!("mode      iterations  seconds     MiB");
    for mode in ["eager", "compiled"] {
        for iterations in ["10000", "100000"] {
            if !Command::new(env::current_exe()?).args([mode, iterations]).status()?.success() {
                return Err(format!("{iterations} iterations failed in {mode} mode").into());
            }
        }
    }
    Ok(())
}

/// The time includes capturing, and dropping all that the loop made.
fn measure(mode: &str, iterations: i64) -> Result<(), Box<dyn Error>> {
    let everywhere = oarlock::init(Device::Cpu)?.mesh([("data", 1)])?.replicated();
    let weight = everywhere.normal(Key::new(0), [WIDTH])?;
    let step = |weight: Tensor| Ok(value_and_grad(&weight, |weight| loss(weight, iterations))?.1);

    let (before, start) = (peak_kib()?, Instant::now());
    let gradient = if mode == "eager" { step(weight) } else { compile(step).call(weight) }?;
    let norm = gradient.abs()?.sum_all()?.item::<f64>()?;
    if !norm.is_normal() {
        return Err(format!("the gradient has the norm {norm}").into());
    }
    let (seconds, mib) = (start.elapsed().as_secs_f64(), (peak_kib()? - before) / 1024.0);
    println!("{mode:8}  {iterations:10}  {seconds:7.3}  {mib:6.1}");
    Ok(())
}

fn loss(weight: &Tensor, iterations: i64) -> oarlock::Result<Tensor> {
    let append = |(state, mut states): (Tensor, TensorArray)| {
        let state = (state * 0.5 + weight)?.tanh()?;
        states.push(&state)?;
        Ok((state, states))
    };
    let first = (weight.clone(), TensorArray::new(weight.mesh(), DType::F32));
    let (_, states) = while_loop(first, |(_, states)| states.length()?.lt(iterations), append)?;
    states.stack(0)?.mean_all()
}

fn peak_kib() -> Result<f64, Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.ok_or("the system does not give its peak of memory")?.trim().parse()?)
}
