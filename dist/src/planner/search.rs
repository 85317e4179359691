//! The search over meshes, micro-batches and the price of memory.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use oarlock_core::Placement::{self, Replicate, Shard};
use oarlock_core::sketch::{Flow, Probes};
use oarlock_core::{Error, ErrorKind, PipelineSchedule, Result, World};

use super::arrange::{Arrangement, arrange, balanced};
use super::predict::{FRAGMENTATION, predict};
use super::prices::{Cost, Prices};
use super::problem::Problem;
use super::{Cluster, Prediction, Request, Workload, rows};
use crate::plan::{Axis, Blueprint, Placements, invalid, matches};

const PIPELINE: &str = "pipeline";
/// How many plans are rehearsed, and by how much their estimates may trail the best.
const FINALISTS: usize = 4;
const MARGIN: f64 = 1.15;
const MESHES_REFINED: usize = 3;
/// What all the memory is worth, in turn, as a share of the step's time.
const MEMORY_PRICES: [f64; 6] = [0.0, 0.03, 0.15, 0.6, 3.0, 1e3];
/// How often a plan is made anew because its rehearsal took more memory than was estimated.
const CORRECTIONS: usize = 4;

/// The fastest plan that fits the memory limit, or an error with the least memory that would do.
pub fn choose(workload: &dyn Workload, request: &Request) -> Result<Blueprint> {
    let mut search = Search::new(workload, request)?;
    let ((meshes, counts), limit) = (search.options()?, request.memory_limit);
    let budget = (limit as f64 - request.cluster.device.reserved_bytes) / FRAGMENTATION;
    let fitting = search.candidates(&meshes, &counts, budget)?;

    let mut chosen: Option<(Blueprint, Prediction)> = None;
    for (place, candidate) in fitting.into_iter().enumerate() {
        let is_beaten = |(_, best): &(_, Prediction)| {
            place >= FINALISTS || candidate.seconds > best.step_seconds * MARGIN
        };
        if chosen.as_ref().is_some_and(is_beaten) || place >= 2 * FINALISTS {
            break;
        }
        let verified = search.verify(candidate, budget)?;
        chosen = chosen
            .into_iter()
            .chain(verified)
            .min_by(|a, b| a.1.step_seconds.total_cmp(&b.1.step_seconds));
    }
    let (blueprint, prediction) = chosen.map_or_else(|| search.smallest(&meshes, &counts), Ok)?;
    if prediction.peak_bytes > limit {
        let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
        let (ranks, least) = (request.ranks, mebibytes(prediction.peak_bytes));
        let message = format!(
            "no plan for {ranks} rank(s) fits in {}MiB a rank; the least that would do is {least}MiB",
            limit >> 20
        );
        return Err(Error::new(ErrorKind::Device, message));
    }
    Ok(blueprint)
}

/// Gives a hand-written plan's parameters their stages, so that these take equal times. Only the
/// ratios of the ops' costs matter, so nothing is measured.
pub fn complete(
    workload: &dyn Workload,
    cluster: Cluster,
    blueprint: &mut Blueprint,
) -> Result<()> {
    let (mesh, schedule) = (Some(blueprint.mesh.clone()), blueprint.schedule);
    let request = Request {
        cluster,
        ranks: blueprint.ranks(),
        memory_limit: 0,
        mesh,
        micro_batches: None,
        schedule,
        pins: Vec::new(),
    };
    let mut search = Search::new(workload, &request)?;
    let stages = balanced(&search.segment_seconds(&blueprint.mesh)?, blueprint.stages());
    let flow = search.flow(&blueprint.mesh, 1)?;
    for (path, datum) in search.paths.iter().zip(&flow.data) {
        blueprint.parameters.entry(path.clone()).and_modify(|it| it.stage = stages[datum.segment]);
    }
    Ok(())
}

/// What is chosen before the placements.
#[derive(Clone)]
struct Outline {
    mesh: Vec<Axis>,
    micro_batches: usize,
}

struct Candidate {
    outline: Outline,
    blueprint: Blueprint,
    seconds: f64,
    peak_bytes: f64,
    /// Whether it gives up time for memory.
    is_cramped: bool,
}

impl Outline {
    fn stages(&self) -> usize {
        stages(&self.mesh)
    }
}

struct Search<'a> {
    workload: &'a dyn Workload,
    request: &'a Request,
    paths: Vec<String>,
    pins: Vec<Option<Vec<Placement>>>,
    probes: Probes,
    /// By the numbers of axes and of micro-batches.
    flows: BTreeMap<[usize; 2], Rc<Flow>>,
}

impl<'a> Search<'a> {
    fn new(workload: &'a dyn Workload, request: &'a Request) -> Result<Search<'a>> {
        let paths = workload.parameters();
        for (pattern, placements) in &request.pins {
            if !paths.iter().any(|path| matches(pattern, path)) {
                return Err(invalid(format!("no parameter's path matches `{pattern}`")));
            }
            let Some(mesh) = request.mesh.as_ref().filter(|mesh| mesh.len() == placements.len())
            else {
                return Err(invalid(format!(
                    "the pin of `{pattern}` needs a mesh with an axis for each of its placements"
                )));
            };
            let is_odd = |(axis, &it): (&Axis, &Placement)| {
                it == Placement::Partial || (axis.name == PIPELINE && it != Replicate)
            };
            if mesh.iter().zip(placements).any(is_odd) {
                return Err(invalid(format!("`{pattern}` cannot be stored as {placements:?}")));
            }
        }
        let pin = |path: &String| {
            request.pins.iter().find(|(pattern, _)| matches(pattern, path)).map(|it| it.1.clone())
        };
        let pins = paths.iter().map(pin).collect();
        Ok(Search {
            workload,
            request,
            paths,
            pins,
            probes: Probes::default(),
            flows: BTreeMap::new(),
        })
    }

    fn flow(&mut self, mesh: &[Axis], micro_batches: usize) -> Result<Rc<Flow>> {
        let key = [mesh.len(), micro_batches];
        if !self.flows.contains_key(&key) {
            let rows = self.workload.rows().map(|rows| rows.div_ceil(micro_batches));
            self.flows.insert(key, Rc::new(self.sketched(mesh, rows)?));
        }
        Ok(self.flows[&key].clone())
    }

    fn sketched(&self, mesh: &[Axis], rows: Option<usize>) -> Result<Flow> {
        let world = World::phantom(0, self.request.ranks);
        let mesh = world.mesh(mesh.iter().map(|axis| (&axis.name, axis.size)))?;
        Ok(self.workload.sketch(&mesh, rows)?.flow())
    }

    /// Every mesh with a pipeline or none, and up to two more axes of which the inner stays within
    /// a host; and a few numbers of micro-batches.
    fn options(&mut self) -> Result<(Vec<Vec<Axis>>, Vec<usize>)> {
        let Request { ranks, cluster, .. } = self.request;
        let mut meshes = Vec::from_iter(self.request.mesh.clone());
        for stages in divisors(*ranks).filter(|_| self.request.mesh.is_none()) {
            let rest = ranks / stages;
            for inner in divisors(rest)
                .filter(|&it| it == 1 || (it < rest && it <= cluster.devices_per_host))
            {
                let axes = [(PIPELINE, stages), ("outer", rest / inner), ("inner", inner)];
                let kept = axes
                    .into_iter()
                    .filter(|&(name, size)| size > 1 || (name == "outer" && *ranks == 1));
                meshes
                    .push(kept.map(|(name, size)| Axis { name: name.to_owned(), size }).collect());
            }
        }
        // A loss that names placements of its own takes only meshes with so many axes.
        let first = self.flow(&meshes[0], 1);
        meshes.retain(|mesh| self.flow(mesh, 1).is_ok());
        let flow = meshes.first().map_or(first, |mesh| self.flow(mesh, 1))?;
        let (rows, inputs) = (self.workload.rows().unwrap_or(1), self.workload.inputs());
        let mut counts = vec![self.request.micro_batches.unwrap_or(1)];
        if self.request.micro_batches.is_none()
            && rows > 1
            && let Ok(doubled) = self.sketched(&meshes[0], Some(2 * rows))
            && rows::are_independent([&flow, &doubled], &mut self.probes, self.paths.len(), inputs)
        {
            for count in divisors(rows) {
                counts.extend(
                    (count >= 2 * counts[counts.len() - 1] || count == rows).then_some(count),
                );
            }
        }
        let most_stages = if flow.stays_on_one_stage { 1 } else { flow.segments };
        meshes.retain(|mesh| stages(mesh) <= most_stages || self.request.mesh.is_some());
        Ok((meshes, counts))
    }

    /// Plans that are estimated to fit, the fastest first. Each mesh is tried with one likely number
    /// of micro-batches, and the best meshes with others for as long as that helps.
    fn candidates(
        &mut self,
        meshes: &[Vec<Axis>],
        counts: &[usize],
        budget: f64,
    ) -> Result<Vec<Candidate>> {
        let work =
            self.segment_seconds(&meshes[0])?.iter().sum::<f64>() / self.request.ranks as f64;
        let (rows, mut fitting) =
            (self.workload.rows().unwrap_or(1), Vec::<(usize, Candidate)>::new());
        for mesh in meshes {
            // A pipeline wants many micro-batches, but each with a row for every rank of the outer axis.
            let outer = mesh.iter().find(|axis| axis.name != PIPELINE).map_or(1, |axis| axis.size);
            let first = counts
                .iter()
                .rposition(|&count| stages(mesh) > 1 && count * outer <= rows)
                .unwrap_or(0);
            let best = fitting.iter().map(|(_, it)| it.seconds).fold(f64::INFINITY, f64::min);
            if work * (counts[first] + stages(mesh) - 1) as f64
                > best * MARGIN * counts[first] as f64
            {
                continue;
            }
            // If even the most do not fit, none between will.
            for index in BTreeSet::from([first, counts.len() - 1]) {
                let found = self
                    .fit(&Outline { mesh: mesh.clone(), micro_batches: counts[index] }, budget)?;
                if let Some(candidate) = found {
                    fitting.push((index, candidate));
                    break;
                }
            }
        }
        fitting.sort_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
        let mut more = Vec::new();
        for (start, known) in fitting.iter().take(MESHES_REFINED) {
            let is_worth_more = known.is_cramped || known.outline.stages() > 1;
            let above = &counts[start + 1..if is_worth_more { counts.len() } else { start + 1 }];
            for others in [above.to_vec(), counts[..*start].iter().rev().copied().collect()] {
                let mut seconds = known.seconds;
                for micro_batches in others {
                    let found =
                        self.fit(&Outline { micro_batches, ..known.outline.clone() }, budget)?;
                    let Some(candidate) = found.filter(|it| it.seconds < seconds) else { break };
                    seconds = candidate.seconds;
                    more.push(candidate);
                }
            }
        }
        more.extend(fitting.into_iter().map(|(_, candidate)| candidate));
        more.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(more)
    }

    /// Those of the whole batch on one rank.
    fn segment_seconds(&mut self, mesh: &[Axis]) -> Result<Vec<f64>> {
        let (flow, ones) = (self.flow(mesh, 1)?, vec![1; mesh.len()]);
        let prices = Prices {
            cluster: &self.request.cluster,
            sizes: ones.clone(),
            reaches: ones,
            accumulates: false,
        };
        let unpinned = vec![None; self.pins.len()];
        let problem =
            Problem::new(&flow, prices, &mut self.probes, &unpinned, self.workload.inputs());
        Ok(problem
            .segments(&vec![0; problem.sizes.len()])
            .iter()
            .map(|it| it.forward + it.backward)
            .collect())
    }

    /// The fastest plan whose tensors are estimated to fit. With no budget, the smallest plan.
    fn fit(&mut self, outline: &Outline, budget: f64) -> Result<Option<Candidate>> {
        let (flow, mesh) = (self.flow(&outline.mesh, outline.micro_batches)?, &outline.mesh);
        let (stages, count, schedule) =
            (outline.stages(), outline.micro_batches, self.request.schedule);
        let sizes =
            Vec::from_iter(mesh.iter().map(|it| if it.name == PIPELINE { 1 } else { it.size }));
        let reach = |axis: usize| {
            (sizes[axis] - 1) * mesh[axis + 1..].iter().map(|it| it.size).product::<usize>() + 1
        };
        let prices = Prices {
            cluster: &self.request.cluster,
            reaches: (0..mesh.len()).map(reach).collect(),
            sizes,
            accumulates: count > 1,
        };
        let problem =
            Problem::new(&flow, prices, &mut self.probes, &self.pins, self.workload.inputs());
        let elimination = problem.elimination();
        let in_flight = |stage: usize| match schedule {
            PipelineSchedule::GPipe if stages > 1 => count,
            _ => count.min(stages - stage),
        };
        // Both weigh what a stage has on average, times the number of stages.
        let solve = |per_second: f64, per_byte: f64, budget: f64| {
            let each = per_second * (count + stages - 1) as f64;
            let weights = Cost {
                forward: each,
                backward: each,
                once: per_second,
                resident: per_byte,
                saved: per_byte * in_flight(0) as f64,
            };
            let values = elimination.solve(problem.weighted(&weights));
            (arrange(&problem.segments(&values), stages, count, in_flight, budget), values)
        };
        let fastest = solve(1.0, 1e-18, budget);
        let is_roomy = |it: &Arrangement| it.peak_bytes <= budget && it.recomputed.is_empty();
        let (is_cramped, seconds) = (!is_roomy(&fastest.0), fastest.0.seconds);
        let mut tried = vec![fastest];
        if budget <= 0.0 {
            tried = vec![solve(1.0, MEMORY_PRICES[5] * seconds / tried[0].0.peak_bytes, 0.0)];
        } else if is_cramped {
            // If the smallest does not fit, none between will.
            tried.push(solve(1.0, MEMORY_PRICES[5] * seconds / budget, budget));
            for price in &MEMORY_PRICES[1..5] {
                if tried[1].0.peak_bytes > budget || tried[2..].iter().any(|it| is_roomy(&it.0)) {
                    break;
                }
                tried.push(solve(1.0, price * seconds / budget, budget));
            }
        }
        tried.retain(|(it, _)| budget <= 0.0 || it.peak_bytes <= budget);
        let Some((arrangement, values)) =
            tried.into_iter().min_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds))
        else {
            return Ok(None);
        };

        let mut blueprint = Blueprint::new(mesh.clone());
        let stage = |index: usize| arrangement.stages[flow.data[index].segment];
        let parameters = self
            .paths
            .iter()
            .enumerate()
            .map(|(it, path)| (path.clone(), problem.parameter(it, &values, stage(it))));
        let inputs = Vec::from_iter(
            (0..self.workload.inputs())
                .map(|it| problem.placements(self.paths.len() + it, &values)),
        );
        let by_rows =
            |axis: usize| !inputs.is_empty() && inputs.iter().all(|it| it[axis] == Shard(0));
        blueprint.batch = Placements(
            (0..mesh.len()).map(|axis| if by_rows(axis) { Shard(0) } else { Replicate }).collect(),
        );
        blueprint.pipeline =
            mesh.iter().map(|axis| axis.name.clone()).find(|name| name == PIPELINE);
        (blueprint.micro_batches, blueprint.schedule, blueprint.parameters) =
            (count, schedule, parameters.collect());
        blueprint.recompute = arrangement.recomputed;
        if self.request.ranks > stages {
            blueprint.ops = problem.ops(&values);
        }
        if self.request.mesh.is_none() {
            name_axes(&mut blueprint);
        }
        let Arrangement { seconds, peak_bytes, .. } = arrangement;
        Ok(Some(Candidate { outline: outline.clone(), blueprint, seconds, peak_bytes, is_cramped }))
    }

    /// Rehearses a plan, and makes it anew with a smaller budget while it does not fit.
    fn verify(
        &mut self,
        mut candidate: Candidate,
        budget: f64,
    ) -> Result<Option<(Blueprint, Prediction)>> {
        let Request { cluster, memory_limit, .. } = self.request;
        for _ in 0..CORRECTIONS {
            let prediction = predict(self.workload, cluster, &candidate.blueprint, false)?;
            if prediction.peak_bytes <= *memory_limit {
                return Ok(Some((candidate.blueprint, prediction)));
            }
            let taken =
                (prediction.peak_bytes as f64 - cluster.device.reserved_bytes) / FRAGMENTATION;
            let Some(smaller) =
                self.fit(&candidate.outline, candidate.peak_bytes * (budget / taken).min(0.98))?
            else {
                break;
            };
            candidate = smaller;
        }
        Ok(None)
    }

    /// The plan with the least memory, whatever the limit.
    fn smallest(
        &mut self,
        meshes: &[Vec<Axis>],
        counts: &[usize],
    ) -> Result<(Blueprint, Prediction)> {
        let mut all = Vec::new();
        // One micro-batch needs no room to add up gradients, and the most need least for the rest.
        for micro_batches in BTreeSet::from([counts[0], counts[counts.len() - 1]]) {
            for mesh in meshes {
                all.extend(self.fit(&Outline { mesh: mesh.clone(), micro_batches }, 0.0)?);
            }
        }
        all.sort_by(|a, b| a.peak_bytes.total_cmp(&b.peak_bytes));
        let rehearse = |it: Candidate| {
            Ok((predict(self.workload, &self.request.cluster, &it.blueprint, false)?, it.blueprint))
        };
        let rehearsed =
            all.into_iter().take(FINALISTS).map(rehearse).collect::<Result<Vec<_>>>()?;
        let (prediction, blueprint) =
            rehearsed.into_iter().min_by_key(|it| it.0.peak_bytes).expect("there is an outline");
        Ok((blueprint, prediction))
    }
}

/// Calls each axis after what it mostly does.
fn name_axes(blueprint: &mut Blueprint) {
    for axis in (0..blueprint.mesh.len())
        .filter(|&axis| Some(axis) != blueprint.pipeline_axis())
        .collect::<Vec<_>>()
    {
        let all = || blueprint.parameters.values();
        let computed_apart = all().filter(|it| it.compute.0[axis] != Replicate).count();
        let gathered =
            all().filter(|it| it.stored.0[axis] != it.compute.0[axis] && !it.held).count();
        let role = match () {
            _ if 4 * computed_apart > all().count() => "tensor",
            _ if 4 * gathered > all().count() => "fsdp",
            _ => "data",
        };
        let is_taken = blueprint.mesh[..axis].iter().any(|earlier| earlier.name == role);
        blueprint.mesh[axis].name = if is_taken { format!("{role}2") } else { role.to_owned() };
    }
}

fn stages(mesh: &[Axis]) -> usize {
    mesh.iter().find(|axis| axis.name == PIPELINE).map_or(1, |axis| axis.size)
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |divisor| number.is_multiple_of(*divisor))
}
