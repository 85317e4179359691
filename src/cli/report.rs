//! What a run shows of itself: a bar or plain lines, and the metrics file.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use indicatif::ProgressBar;
use serde::Serialize;

use super::memory::peak_resident_bytes;
use super::options::Options;
use crate::errors::in_file;
use crate::{Layout, Result, Shard, World, progress};

/// Every rank has one and calls it alike. Only rank 0 writes.
pub(super) struct Reporter {
    world: World,
    steps: u64,
    tokens_in_a_step: usize,
    /// One row for each rank, if metrics are wanted.
    by_rank: Option<Layout>,
    metrics: Option<(PathBuf, File)>,
    bar: Option<ProgressBar>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Step {
    pub step: u64,
    pub loss: f64,
    pub grad_norm: f64,
    pub seconds: f64,
}

#[derive(Serialize)]
struct Metrics {
    #[serde(flatten)]
    step: Step,
    tokens_per_s: f64,
    peak_rss_bytes: i64,
    comm_bytes: i64,
    backend: &'static str,
}

impl Reporter {
    pub fn new(world: &World, options: &Options, tokens_in_a_step: usize) -> Result<Reporter> {
        let open = |path: &PathBuf| match File::options().create(true).append(true).open(path) {
            Ok(file) => Ok((path.clone(), file)),
            Err(error) => Err(in_file(path, format!("cannot write the metrics: {error}"))),
        };
        let by_rank = |_| world.mesh([("ranks", world.size())]).map(|mesh| mesh.place([Shard(0)]));
        Ok(Reporter {
            world: world.clone(),
            steps: options.steps.get(),
            tokens_in_a_step,
            by_rank: options.metrics.as_ref().map(by_rank).transpose()?,
            metrics: options
                .metrics
                .as_ref()
                .filter(|_| world.rank() == 0)
                .map(open)
                .transpose()?,
            bar: None,
        })
    }

    pub fn start(&mut self, done: u64, summary: impl Display) {
        if self.world.rank() == 0 {
            self.bar = progress::bar(self.steps, "[{bar:16}] {pos}/{len} eta {eta:3}  {wide_msg}");
            if let Some(bar) = &self.bar {
                bar.set_position(done);
                bar.reset_eta();
            }
            self.show(summary);
        }
    }

    pub fn step(&mut self, step: Step, bytes_received: u64) -> Result<()> {
        let tokens_per_s = self.tokens_in_a_step as f64 / step.seconds;
        if let Some(by_rank) = &self.by_rank {
            let own = vec![peak_resident_bytes() as i64, bytes_received as i64];
            let largest = by_rank.from_fn([self.world.size(), 2], |_| Ok(own))?.max(0)?.to_vec()?;
            let (peak_rss_bytes, comm_bytes, backend) =
                (largest[0], largest[1], self.world.backend());
            self.append(&Metrics { step, tokens_per_s, peak_rss_bytes, comm_bytes, backend })?;
        }
        let Step { step, loss, grad_norm, .. } = step;
        let figures = format!("loss {loss:.4}  norm {grad_norm:.3}  {tokens_per_s:.0} tokens/s");
        match &self.bar {
            Some(bar) => {
                bar.set_message(figures);
                bar.set_position(step);
            }
            None if self.world.rank() == 0 => {
                say(format_args!("step {step}/{}  {figures}", self.steps))
            }
            None => {}
        }
        Ok(())
    }

    /// Puts the last step's figures in place of the bar.
    pub fn finish(self) {
        if let Some(bar) = &self.bar {
            let (step, figures) = (bar.position(), bar.message());
            bar.finish_and_clear();
            self.show(format_args!("step {step}/{}  {figures}", self.steps));
        }
    }

    /// Lines around a bar share its stream, since `launch` cannot keep two streams in order.
    fn show(&self, line: impl Display) {
        match self.bar {
            Some(_) => drop(writeln!(std::io::stderr(), "{line}")),
            None => say(line),
        }
    }

    fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let Some((path, file)) = &mut self.metrics else { return Ok(()) };
        let line = serde_json::to_string(metrics).map_err(|error| in_file(path, error))? + "\n";
        file.write_all(line.as_bytes()).map_err(|error| in_file(path, error))
    }
}

/// A reader that went away, as `head` does, is no reason to stop training.
pub(super) fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub(super) fn warn(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "warning: {message}");
}
