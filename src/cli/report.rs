//! What a run shows of itself: a bar or plain lines, the metrics file and TensorBoard's events.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, HumanBytes, ProgressBar};
use serde::Serialize;

use super::metrics::MetricsFile;
use super::options::{Options, Processor};
use super::tensorboard::Events;
use crate::errors::in_file;
use crate::host::peak_resident_bytes;
use crate::{Layout, Result, Shard, World, progress};

/// Every rank has one and calls it alike. Only rank 0 writes.
pub(super) struct Reporter {
    world: World,
    steps: u64,
    tokens_in_a_step: usize,
    device: Processor,
    /// One row for each rank.
    by_rank: Layout,
    metrics: Option<Log<MetricsFile>>,
    events: Option<Log<Events>>,
    bar: Option<ProgressBar>,
    /// This process's first step, which is slower than the rest, and when it ended.
    first: Option<(u64, Instant)>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Step {
    pub step: u64,
    pub loss: f64,
    pub grad_norm: f64,
    pub lr: f64,
    pub seconds: f64,
    #[serde(skip)]
    pub bytes_received: u64,
}

#[derive(Serialize)]
struct Metrics {
    #[serde(flatten)]
    step: Step,
    tokens_per_s: f64,
    seconds_left: f64,
    peak_rss_bytes: i64,
    peak_tensor_bytes: i64,
    comm_bytes: i64,
    backend: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    val_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    val_perplexity: Option<f64>,
}

impl Reporter {
    pub fn new(world: &World, options: &Options, tokens_in_a_step: usize) -> Result<Reporter> {
        let is_first = world.rank() == 0;
        let [metrics, events] = [&options.metrics, &options.tensorboard]
            .map(|path| path.as_deref().filter(|_| is_first));
        Ok(Reporter {
            world: world.clone(),
            steps: options.steps.get(),
            tokens_in_a_step,
            device: options.device,
            by_rank: world.mesh([("ranks", world.size())])?.place([Shard(0)]),
            metrics: metrics.map(|it| Log::open(it, "metrics", MetricsFile::open)).transpose()?,
            events: events.map(|it| Log::open(it, "events", Events::create)).transpose()?,
            bar: None,
            first: None,
        })
    }

    pub fn start(&mut self, done: u64, summary: impl Display) {
        if self.world.rank() == 0 {
            self.bar = progress::bar(self.steps, "[{bar:16}] {pos}/{len} eta {eta:3}  {wide_msg}");
        }
        if let Some(bar) = &self.bar {
            bar.set_position(done);
            bar.reset_eta();
        }
        self.show(summary);
        self.record(|events| events.start_at(if done == 0 { 0 } else { done + 1 }));
    }

    pub fn step(&mut self, step: Step, val_loss: Option<f64>) -> Result<()> {
        let tensor_bytes = self.world.memory_use().peak_bytes as u64;
        let own = [peak_resident_bytes(), tensor_bytes, step.bytes_received].map(|it| it as i64);
        let by_rank = self.by_rank.from_fn([self.world.size(), own.len()], |_| Ok(own.into()))?;
        let largest = by_rank.max(0)?.to_vec()?;
        let metrics = Metrics {
            step,
            tokens_per_s: self.tokens_in_a_step as f64 / step.seconds,
            seconds_left: self.seconds_left(&step),
            peak_rss_bytes: largest[0],
            peak_tensor_bytes: largest[1],
            comm_bytes: largest[2],
            backend: self.world.backend(),
            val_loss,
            val_perplexity: val_loss.map(f64::exp),
        };
        let trouble = self.metrics.as_mut().and_then(|log| log.write(|it| it.append(&metrics)));
        self.warn_of(trouble);
        self.record(|events| events.scalars(step.step, &metrics.scalars()));
        self.display(&metrics);
        if let Some(loss) = val_loss {
            self.validation(step.step, loss);
        }
        Ok(())
    }

    pub fn validation(&mut self, step: u64, loss: f64) {
        let perplexity = loss.exp();
        self.show(format_args!(
            "validation at step {step}  loss {loss:.4}  perplexity {perplexity:.2}"
        ));
        let scalars = [("validation/loss", loss), ("validation/perplexity", perplexity)];
        self.record(|events| events.scalars(step, &scalars));
    }

    /// Puts the last step's figures in place of the bar.
    pub fn finish(&self) {
        if let Some(bar) = &self.bar {
            let (step, figures) = (bar.position(), bar.message());
            bar.finish_and_clear();
            self.show(format_args!("step {step}/{}  {figures}", self.steps));
        }
    }

    /// Lines around a bar share its stream, since `launch` cannot keep two streams in order.
    pub fn show(&self, line: impl Display) {
        match &self.bar {
            Some(bar) => bar.suspend(|| drop(writeln!(std::io::stderr(), "{line}"))),
            None if self.world.rank() == 0 => say(line),
            None => {}
        }
    }

    /// At the mean pace so far, validation and checkpoints included.
    fn seconds_left(&mut self, step: &Step) -> f64 {
        let (first, ended) = *self.first.get_or_insert((step.step, Instant::now()));
        let pace = match step.step - first {
            0 => step.seconds,
            since => ended.elapsed().as_secs_f64() / since as f64,
        };
        pace * (self.steps - step.step) as f64
    }

    fn display(&self, metrics: &Metrics) {
        let Metrics { step: Step { step, loss, grad_norm, .. }, tokens_per_s, .. } = *metrics;
        let memory = HumanBytes(match self.device {
            Processor::Cpu => metrics.peak_rss_bytes,
            Processor::Cuda => metrics.peak_tensor_bytes,
        } as u64);
        let figures =
            format!("loss {loss:.4}  norm {grad_norm:.3}  {tokens_per_s:.0} tokens/s  {memory}");
        match &self.bar {
            Some(bar) => {
                bar.set_message(figures);
                bar.set_position(step);
            }
            None => {
                let left = FormattedDuration(Duration::from_secs(metrics.seconds_left as u64));
                self.show(format_args!("step {step}/{}  {figures}  {left} left", self.steps));
            }
        }
    }

    fn record(&mut self, write: impl FnOnce(&mut Events) -> io::Result<()>) {
        let trouble = self.events.as_mut().and_then(|log| log.write(write));
        self.warn_of(trouble);
    }

    fn warn_of(&self, trouble: Option<String>) {
        match (trouble, &self.bar) {
            (Some(trouble), Some(bar)) => bar.suspend(|| warn(trouble)),
            (Some(trouble), None) => warn(trouble),
            (None, _) => {}
        }
    }
}

/// A file of records, whose failure must not cost the run.
struct Log<W> {
    path: PathBuf,
    what: &'static str,
    open: fn(&Path) -> io::Result<W>,
    writer: Option<W>,
    is_failing: bool,
}

impl<W> Log<W> {
    /// A path that is wrong is an error, while no work is done yet. A full disk may get room.
    fn open(path: &Path, what: &'static str, open: fn(&Path) -> io::Result<W>) -> Result<Log<W>> {
        let writer = match open(path) {
            Ok(writer) => Some(writer),
            Err(it) if matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                None
            }
            Err(error) => return Err(in_file(path, format!("cannot write the {what}: {error}"))),
        };
        Ok(Log { path: path.into(), what, open, writer, is_failing: false })
    }

    /// Tries every record, and returns a warning for the first of those in a row that fail.
    fn write(&mut self, write: impl FnOnce(&mut W) -> io::Result<()>) -> Option<String> {
        let writer = self.writer.take().map_or_else(|| (self.open)(&self.path), Ok);
        let error = writer.and_then(|writer| write(self.writer.insert(writer))).err();
        let was_failing = std::mem::replace(&mut self.is_failing, error.is_some());
        let (path, what, error) = (self.path.display(), self.what, error.filter(|_| !was_failing)?);
        Some(format!(
            "{path}: cannot write the {what}: {error}; the run goes on without them for now"
        ))
    }
}

impl Metrics {
    fn scalars(&self) -> [(&'static str, f64); 7] {
        [
            ("train/loss", self.step.loss),
            ("train/grad_norm", self.step.grad_norm),
            ("train/lr", self.step.lr),
            ("system/tokens_per_s", self.tokens_per_s),
            ("system/peak_rss_bytes", self.peak_rss_bytes as f64),
            ("system/peak_tensor_bytes", self.peak_tensor_bytes as f64),
            ("system/comm_bytes", self.comm_bytes as f64),
        ]
    }
}

/// A reader that went away, as `head` does, is no reason to stop training.
pub(super) fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub(super) fn warn(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "warning: {message}");
}
