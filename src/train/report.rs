//! What a run shows of itself: a bar or plain lines, the metrics file and TensorBoard's events.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, HumanBytes, ProgressBar};
use serde::Serialize;

use super::figures::{Evaluation, Step};
use super::log::Log;
use super::metrics::MetricsFile;
use super::tensorboard::Events;
use super::utilisation::Work;
use crate::errors::invalid;
use crate::progress::{self, say};
use crate::{Result, World};

/// What is reported, and where to. Only rank 0's matter.
#[derive(Clone, Default)]
pub(super) struct Outputs {
    pub metrics: Option<PathBuf>,
    pub tensorboard: Option<PathBuf>,
    pub is_quiet: bool,
    pub has_perplexity: bool,
    pub has_real_units: bool,
    /// Whether the validation before the first step has a line of its own in the metrics file.
    pub has_line_zero: bool,
    pub steps_per_epoch: Option<u64>,
}

/// Every rank has one and calls it alike. Only rank 0 writes.
pub(super) struct Reporter {
    world: World,
    steps: Option<u64>,
    /// What the throughput counts, such as `tokens`.
    unit: String,
    prints: bool,
    outputs: Outputs,
    metrics: Option<Log<MetricsFile>>,
    events: Option<Log<Events>>,
    bar: ProgressBar,
    /// This process's first step, which is slower than the rest, and when it ended.
    first: Option<(u64, Instant)>,
    /// Fields that wait for the next line of the metrics file.
    carried: BTreeMap<String, f64>,
}

/// The most that any rank has used.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Usage {
    pub peak_rss_bytes: i64,
    pub peak_tensor_bytes: i64,
    pub comm_bytes: i64,
}

/// A line of the metrics file.
#[derive(Serialize)]
struct Line {
    step: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    epoch: Option<f64>,
    loss: f64,
    grad_norm: f64,
    lr: f64,
    seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds_left: Option<f64>,
    #[serde(flatten)]
    usage: Usage,
    backend: &'static str,
    /// Under the name of the throughput's unit.
    #[serde(flatten)]
    real_units: BTreeMap<String, usize>,
    /// The throughput, the loss's own metrics, and those of a validation.
    #[serde(flatten)]
    named: BTreeMap<String, f64>,
}

/// The line of the validation before the first step.
#[derive(Serialize)]
struct LineZero {
    step: u64,
    #[serde(flatten)]
    named: BTreeMap<String, f64>,
}

impl Reporter {
    pub fn new(world: &World, outputs: &Outputs, steps: Option<u64>, unit: &str) -> Result<Self> {
        let is_first = world.rank() == 0;
        let [metrics, events] = [&outputs.metrics, &outputs.tensorboard]
            .map(|path| path.as_deref().filter(|_| is_first));
        Ok(Reporter {
            world: world.clone(),
            steps,
            unit: unit.to_owned(),
            prints: is_first && !outputs.is_quiet,
            outputs: outputs.clone(),
            metrics: metrics.map(|it| Log::open(it, "metrics", MetricsFile::open)).transpose()?,
            events: events.map(|it| Log::open(it, "events", Events::create)).transpose()?,
            bar: ProgressBar::hidden(),
            first: None,
            carried: BTreeMap::new(),
        })
    }

    /// Fails if a metric would take the place of another field of the metrics file.
    pub fn check_names<'n>(&self, mut names: impl Iterator<Item = &'n String>) -> Result<()> {
        const FIELDS: &str = "step loss grad_norm lr seconds seconds_left peak_rss_bytes \
                              peak_tensor_bytes comm_bytes backend";
        let is_taken = |name: &&String| {
            FIELDS.split(' ').any(|field| field == *name)
                || name.starts_with("val_")
                || **name == format!("{}_per_s", self.unit)
                || self.outputs.has_real_units && **name == self.unit
                || self.outputs.steps_per_epoch.is_some() && *name == "epoch"
        };
        match names.find(is_taken) {
            Some(name) => Err(invalid(format!(
                "the trainer's own metrics use the name `{name}`; give the loss's metric another"
            ))),
            None => Ok(()),
        }
    }

    pub fn start(&mut self, done: u64, summary: impl Display) {
        if let Some(steps) = self.steps.filter(|_| self.prints) {
            self.bar = progress::bar(steps, "[{bar:10}] {pos}/{len} eta {eta:3}  {wide_msg}");
            self.bar.set_position(done);
            self.bar.reset_eta();
        }
        self.show(summary);
        self.record(|events| events.start_at(if done == 0 { 0 } else { done + 1 }));
    }

    /// `units` is how many of the throughput's unit the batch had, and `real` how many were not
    /// padding.
    pub fn step(
        &mut self,
        figures: &Step,
        units: usize,
        real: Option<usize>,
        work: Option<Work>,
        usage: Usage,
    ) {
        let Step { step, loss, grad_norm, lr, seconds, .. } = *figures;
        let (speed_name, speed) = (format!("{}_per_s", self.unit), units as f64 / seconds);
        let mut named = figures.metrics.clone();
        named.append(&mut self.carried);
        let validated = figures.validation.iter().flat_map(|it| self.means(it));
        named.extend(validated.map(|(name, mean)| (format!("val_{name}"), mean)));
        named.insert(speed_name.clone(), speed);
        let rates = work.map(|it| [it.flops / seconds, it.flops / seconds / it.peak_flops]);
        let of_work = || ["flops_per_s", "mfu"].into_iter().zip(rates.into_iter().flatten());
        // A loss's own metric keeps such a name.
        of_work().for_each(|(name, rate)| _ = named.entry(name.to_owned()).or_insert(rate));
        let line = Line {
            step,
            epoch: self.outputs.steps_per_epoch.map(|steps| step as f64 / steps as f64),
            loss,
            grad_norm,
            lr,
            seconds,
            seconds_left: self.seconds_left(figures),
            usage,
            backend: self.world.backend(),
            real_units: BTreeMap::from_iter(real.map(|count| (self.unit.clone(), count))),
            named,
        };
        self.append(&line);

        let own = [("loss", loss), ("grad_norm", grad_norm), ("lr", lr)];
        let system = [
            (&*speed_name, speed),
            ("peak_rss_bytes", usage.peak_rss_bytes as f64),
            ("peak_tensor_bytes", usage.peak_tensor_bytes as f64),
            ("comm_bytes", usage.comm_bytes as f64),
        ];
        let train = tagged("train", own.into_iter().chain(pairs(&figures.metrics)));
        let system = tagged("system", system.into_iter().chain(of_work()));
        self.record(|events| events.scalars(step, train.chain(system)));
        let mut speed = format!("{speed:.0} {}/s", self.unit);
        speed.extend(rates.map(|[flops, share]| match flops {
            ..1e12 => format!("  {:.1} GFLOP/s  mfu {:.0}%", flops / 1e9, 100.0 * share),
            _ => format!("  {:.1} TFLOP/s  mfu {:.0}%", flops / 1e12, 100.0 * share),
        }));
        self.display(&line, &figures.metrics, &speed);
        if let Some(validation) = &figures.validation {
            self.validation(step, validation);
        }
    }

    /// The one before the first step.
    pub fn first_validation(&mut self, evaluation: &Evaluation) {
        let suffix = if self.outputs.has_line_zero { "" } else { "_at_0" };
        let means = self.means(evaluation).into_iter();
        let named = means.map(|(name, mean)| (format!("val_{name}{suffix}"), mean)).collect();
        match self.outputs.has_line_zero {
            true => self.append(&LineZero { step: 0, named }),
            false => self.carried = named,
        }
        self.validation(0, evaluation);
    }

    fn validation(&mut self, step: u64, evaluation: &Evaluation) {
        let means = self.means(evaluation);
        self.show(format_args!("validation at step {step}{}", listed(means.iter().copied())));
        self.record(|events| events.scalars(step, tagged("validation", means)));
    }

    /// Puts the last step's figures in place of the bar.
    pub fn finish(&self) {
        if !self.bar.is_hidden() && !self.bar.is_finished() {
            let (step, figures) = (self.bar.position(), self.bar.message());
            self.bar.finish_and_clear();
            self.show(format_args!("{}  {figures}", self.position(step)));
        }
    }

    /// Lines around a bar share its stream, since `launch` cannot keep two streams in order.
    pub fn print(&self, line: impl Display) {
        if !self.bar.is_hidden() {
            self.bar.suspend(|| drop(writeln!(io::stderr(), "{line}")));
        } else if self.world.rank() == 0 {
            say(line);
        }
    }

    fn show(&self, line: impl Display) {
        if self.prints {
            self.print(line);
        }
    }

    fn means<'e>(&self, evaluation: &'e Evaluation) -> Vec<(&'e str, f64)> {
        let perplexity = self.outputs.has_perplexity.then(|| ("perplexity", evaluation.loss.exp()));
        let own = [("loss", evaluation.loss)].into_iter().chain(perplexity);
        own.chain(pairs(&evaluation.metrics)).collect()
    }

    fn position(&self, step: u64) -> String {
        self.steps.map_or_else(|| format!("step {step}"), |steps| format!("step {step}/{steps}"))
    }

    /// At the mean pace so far, validation and checkpoints included.
    fn seconds_left(&mut self, step: &Step) -> Option<f64> {
        let (first, ended) = *self.first.get_or_insert((step.step, Instant::now()));
        let pace = match step.step - first {
            0 => step.seconds,
            since => ended.elapsed().as_secs_f64() / since as f64,
        };
        Some(pace * (self.steps? - step.step) as f64)
    }

    fn display(&self, line: &Line, metrics: &BTreeMap<String, f64>, speed: &str) {
        let Line { step, loss, grad_norm, lr, usage, .. } = *line;
        let memory = HumanBytes(match self.world.device().is_host() {
            true => usage.peak_rss_bytes,
            false => usage.peak_tensor_bytes,
        } as u64);
        let metrics = listed(pairs(metrics));
        let epoch = line.epoch.map_or(String::new(), |epoch| format!("  epoch {epoch:.2}"));
        let (first, norm) = (format!("loss {loss:.4}{metrics}"), format!("norm {grad_norm:.3}"));
        let place = format!("{epoch}  lr {lr:.1e}");
        if self.bar.is_hidden() {
            let left =
                line.seconds_left.map(|it| FormattedDuration(Duration::from_secs(it as u64)));
            let left = left.map_or(String::new(), |it| format!("  {it} left"));
            let figures = format!("{first}  {norm}  {speed}  {memory}{place}");
            self.show(format_args!("{}  {figures}{left}", self.position(step)));
        } else {
            // A narrow terminal loses the end.
            self.bar.set_message(format!("{first}{place}  {speed}  {norm}  {memory}"));
            self.bar.set_position(step);
        }
    }

    fn append(&mut self, line: &impl Serialize) {
        if let Some(log) = &mut self.metrics {
            log.write(&self.bar, |file| file.append(line));
        }
    }

    fn record(&mut self, write: impl FnOnce(&mut Events) -> io::Result<()>) {
        if let Some(log) = &mut self.events {
            log.write(&self.bar, write);
        }
    }
}

fn pairs(metrics: &BTreeMap<String, f64>) -> impl Iterator<Item = (&str, f64)> {
    metrics.iter().map(|(name, value)| (&**name, *value))
}

fn tagged<'n>(
    group: &str,
    values: impl IntoIterator<Item = (&'n str, f64)>,
) -> impl Iterator<Item = (String, f64)> {
    values.into_iter().map(move |(name, value)| (format!("{group}/{name}"), value))
}

fn listed<'n>(values: impl Iterator<Item = (&'n str, f64)>) -> String {
    let digits = |name| if name == "perplexity" { 2 } else { 4 };
    values.map(|(name, value)| format!("  {name} {value:.*}", digits(name))).collect()
}
