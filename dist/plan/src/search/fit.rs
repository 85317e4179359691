//! The best plan for one configuration, found by putting a price on memory.

use oarlock_core::Result;
use oarlock_core::planning::{Event, Timetable};

use super::Search;
use super::arrange::{Arrangement, EXPOSED, arrange, in_flight};
use super::configuration::{Configuration, PIPELINE};
use super::problem::{Choices, Problem, Segment};
use crate::cost::estimate::Weights;

/// What all the memory is worth, in turn, as a share of the step's time.
const MEMORY_PRICES: [f64; 5] = [0.03, 0.15, 0.6, 3.0, 1e3];

/// Those at which the smallest plan is sought. Estimates leave out what an op holds only while it
/// runs, so the highest price may not give it.
pub(super) const SHRINKING_PRICES: [f64; 4] =
    [MEMORY_PRICES[4], MEMORY_PRICES[3], MEMORY_PRICES[1], 0.0];

/// How many stages a rank of a pipeline may have, unless the user says.
pub(super) const VIRTUAL_STAGES: [usize; 3] = [1, 2, 4];

/// Lets memory break ties of time.
const LEAST_PRICE: f64 = 1e-18;

#[derive(Clone, Copy)]
pub(super) enum RecomputePolicy {
    /// Recomputes as little as brings the estimate of the tensors within so many bytes.
    ToFit(f64),
    /// Recomputes all that helps, and places tensors for this price of memory.
    Always(f64),
}

impl RecomputePolicy {
    pub const NEVER: RecomputePolicy = RecomputePolicy::ToFit(f64::INFINITY);
}

#[derive(Clone)]
pub(super) struct Candidate {
    pub configuration: Configuration,
    pub choices: Choices,
    pub arrangement: Arrangement,
    /// What the configuration's fastest plan would take, if this one gives up time for memory.
    pub wanted_bytes: Option<f64>,
}

/// Choices, and what they cost with all the memory that they want.
#[derive(Clone)]
struct Trial {
    choices: Choices,
    segments: Vec<Segment>,
    roomy: Arrangement,
}

struct Fitting<'a> {
    problem: Problem<'a>,
    /// One for each number of virtual stages to try.
    timetables: Vec<Timetable>,
    /// How far apart neighbouring stages lie in the job, at most.
    stage_reach: usize,
}

impl Search<'_> {
    /// `None` if nothing fits, or if it is clear early that nothing beats `cutoff` seconds.
    pub(super) fn fit(
        &mut self,
        configuration: &Configuration,
        policy: RecomputePolicy,
        cutoff: f64,
    ) -> Result<Option<Candidate>> {
        let graph = self.factor_graph(configuration)?;
        self.is_approximate |= !graph.elimination.is_exact;
        let (stages, micro_batches) = (configuration.stages(), configuration.micro_batches);
        let virtual_stages = match self.request.virtual_stages {
            _ if stages == 1 => vec![1],
            Some(count) => vec![count],
            None => {
                let has_enough = |it: &usize| *it == 1 || it * stages <= graph.first_alike.len();
                VIRTUAL_STAGES.into_iter().filter(has_enough).collect()
            }
        };
        let schedule = self.request.schedule;
        let timetable =
            |virtual_stages| Timetable { schedule, stages, virtual_stages, micro_batches };
        let from_pipeline = configuration.mesh.iter().skip_while(|it| it.name != PIPELINE);
        let mut fitting = Fitting {
            problem: self.problem(configuration, &graph),
            timetables: virtual_stages.into_iter().map(timetable).collect(),
            stage_reach: from_pipeline.map(|it| it.size).product(),
        };

        let fastest = fitting.fastest()?;
        let bytes = fastest.roomy.peak_bytes;
        let (found, budget) = match policy {
            RecomputePolicy::ToFit(budget) => (fitting.within(fastest, budget, cutoff)?, budget),
            RecomputePolicy::Always(price) => {
                let per_byte = price * fastest.roomy.seconds / bytes.max(1.0);
                let Trial { choices, segments, .. } = fitting.priced(&fastest, per_byte, 0.0)?;
                (Some((choices, fitting.arranged(&segments, 0.0))), 0.0)
            }
        };
        Ok(found.map(|(choices, arrangement)| Candidate {
            configuration: configuration.clone(),
            choices,
            arrangement,
            wanted_bytes: (bytes > budget).then_some(bytes),
        }))
    }
}

impl Fitting<'_> {
    /// The axis that chooses first takes the best work, so both the outermost and the innermost try.
    fn fastest(&mut self) -> Result<Trial> {
        let mut order = Vec::from_iter(0..self.problem.axes.len());
        let weights = self.weights(None, LEAST_PRICE, f64::INFINITY);
        let outermost = self.improved(&self.problem.idle(), weights, &order)?;
        if order.len() < 2 {
            return Ok(outermost);
        }
        order.reverse();
        let innermost = self.improved(&self.problem.idle(), weights, &order)?;
        Ok(if innermost.roomy.seconds < outermost.roomy.seconds { innermost } else { outermost })
    }

    /// Raises the price of memory for as long as that may give a faster plan within the budget.
    fn within(
        &mut self,
        mut trial: Trial,
        budget: f64,
        mut cutoff: f64,
    ) -> Result<Option<(Choices, Arrangement)>> {
        let (per_byte, mut prices) = (trial.roomy.seconds / budget, MEMORY_PRICES.iter());
        let mut best = None;
        while trial.roomy.seconds < cutoff {
            let arrangement = self.arranged(&trial.segments, budget);
            if arrangement.peak_bytes <= budget && arrangement.seconds < cutoff {
                cutoff = arrangement.seconds;
                best = Some((trial.choices.clone(), arrangement));
            } else if best.is_some() && arrangement.seconds > cutoff {
                break;
            }
            match prices.next().filter(|_| trial.roomy.peak_bytes > budget) {
                Some(price) => trial = self.priced(&trial, price * per_byte, budget)?,
                None => break,
            }
        }
        Ok(best)
    }

    fn priced(&mut self, start: &Trial, per_byte: f64, budget: f64) -> Result<Trial> {
        let weights = self.weights(Some(start), per_byte.max(LEAST_PRICE), budget);
        self.improved(&start.choices, weights, &Vec::from_iter(0..self.problem.axes.len()))
    }

    /// Whether there are enough kernels to hide transfers shows only in a whole plan.
    fn improved(&mut self, start: &Choices, weights: Weights, order: &[usize]) -> Result<Trial> {
        let hoping = self.trial(start.clone(), weights, order)?;
        if !hoping.roomy.is_link_bound || weights.exposed == 1.0 {
            return Ok(hoping);
        }
        let wary =
            self.trial(hoping.choices.clone(), Weights { exposed: 1.0, ..weights }, order)?;
        let worth = |it: &Trial| {
            let memory = |it: &Segment| weights.of_memory(&it.cost);
            let stages = it.roomy.timetable.stages as f64;
            it.roomy.seconds * stages + it.segments.iter().map(memory).sum::<f64>()
        };
        Ok(if worth(&wary) < worth(&hoping) { wary } else { hoping })
    }

    fn trial(&mut self, mut choices: Choices, weights: Weights, order: &[usize]) -> Result<Trial> {
        self.problem.improve(&mut choices, &weights, order)?;
        let segments = self.problem.segments(&choices)?;
        Ok(Trial { roomy: self.arranged(&segments, f64::INFINITY), choices, segments })
    }

    /// They weigh what a stage has on average, times the number of stages.
    fn weights(&self, like: Option<&Trial>, per_byte: f64, budget: f64) -> Weights {
        let timetable @ Timetable { stages, micro_batches, .. } = self.timetables[0];
        let (passes, kept) =
            ((micro_batches + stages - 1) as f64, per_byte * in_flight(timetable, 0));
        let mut weights = Weights {
            passes,
            exposed: EXPOSED,
            resident: per_byte,
            saved: kept,
            ..Weights::default()
        };
        let Some(Trial { segments, roomy, .. }) = like else { return weights };
        weights.exposed = if roomy.is_link_bound { 1.0 } else { EXPOSED };
        let sum = |of: fn(&Segment) -> f64| segments.iter().map(of).sum::<f64>();
        // What one segment at a time has.
        let briefly = per_byte * stages as f64 / segments.len() as f64;
        // A saved byte is never dearer than recomputing it. A segment then keeps only its input.
        let recomputing =
            passes * sum(|it| it.cost.recomputing().total()) / sum(|it| it.cost.saved).max(1.0);
        if kept > recomputing {
            (weights.saved, weights.passed_on) = (kept.min(recomputing + 1.5 * briefly), kept);
        }
        weights.gathered = 2.0 * briefly;
        weights.recomputed =
            self.arranged(segments, budget).recomputed.len() as f64 / segments.len() as f64;
        weights
    }

    /// The fastest that fits, or else the smallest.
    fn arranged(&self, segments: &[Segment], budget: f64) -> Arrangement {
        let (cluster, reach) = (self.problem.model.cluster, self.stage_reach);
        let send = |bytes| cluster.seconds(Event::Transfer { bytes, ranks: 2, reach });
        let all = self.timetables.iter().map(|&it| arrange(segments, it, budget, send));
        let excess = |it: &Arrangement| (it.peak_bytes - budget).max(0.0);
        all.min_by(|a, b| excess(a).total_cmp(&excess(b)).then(a.seconds.total_cmp(&b.seconds)))
            .expect("there is a timetable")
    }
}
