//! The search over meshes, micro-batches and the price of memory.
//!
//! For each shape of mesh and number of micro-batches that it tries, it finds the placements of
//! least estimated cost from the ops' own rules, putting an ever higher price on memory until they
//! fit. The best few plans then get a dry run, and the fastest that fits is the choice.
//!
//! | Module | Job |
//! |---|---|
//! | `configuration`, `climb` | The meshes and micro-batches, and which of them to try |
//! | `layers`, `factors` | A forward pass as variables and costs, with repeated layers once |
//! | `problem`, `eliminate` | The best placements on one mesh, an axis at a time |
//! | `fit`, `arrange` | The price of memory; stages and recomputation |
//! | `record`, `verify` | From choices to a plan, and its dry run |

mod arrange;
mod by_hand;
mod climb;
mod configuration;
mod eliminate;
mod factors;
mod fit;
mod layers;
mod problem;
mod record;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::BTreeMap;
use std::rc::Rc;

use oarlock_core::Placement::{self, Replicate};
use oarlock_core::planning::{Cut, OpGraph, Partition, Trace};
use oarlock_core::progress::Working;
use oarlock_core::{Error, ErrorKind, PipelineSchedule, Result, World};

pub use self::by_hand::{Recompute, complete, recompute};
use self::configuration::{Configuration, PIPELINE};
use self::factors::FactorGraph;
use self::problem::Problem;
use crate::cost::model::CostModel;
use crate::cost::predict::predict;
use crate::cost::probes::Probes;
use crate::pattern::{check_patterns, matches};
use crate::{Axis, Cluster, PlanSpec, Prediction, Step, Workload, invalid};

/// A job measures its reserved memory in these units, and its next run may find one more. The least
/// memory that an error names allows for that.
pub const RESERVE_UNIT: u64 = 4 << 20;

/// What a plan must keep to.
#[derive(Clone)]
pub struct Request {
    /// The speeds to plan for.
    pub cluster: Cluster,
    /// How many ranks the job has.
    pub ranks: usize,
    /// The most bytes that a rank may have in use.
    pub memory_limit: u64,
    /// An axis named `pipeline` has the stages.
    pub mesh: Option<Vec<Axis>>,
    /// `None` leaves their number to the search.
    pub micro_batches: Option<usize>,
    /// The order in which a pipeline takes them.
    pub schedule: PipelineSchedule,
    /// How many stages each rank of a pipeline has. `None` leaves that to the search.
    pub virtual_stages: Option<usize>,
    /// Patterns of paths, and the placements in which those parameters are stored.
    pub pins: Vec<(String, Vec<Placement>)>,
    /// How many times an even share of the tokens the busiest rank's experts are taken to get.
    pub imbalance: f64,
}

impl Request {
    /// What a step costs under a plan.
    pub fn predict(&self, step: &dyn Step, spec: &PlanSpec) -> Result<Prediction> {
        predict(step, &self.cluster, self.imbalance, spec, true)
    }
}

/// The fastest plan that fits the memory limit, or an error with the least memory that would do.
pub fn choose(workload: &dyn Workload, request: &Request) -> Result<PlanSpec> {
    let _working = Working::start();
    let chosen = fastest_that_fits(workload, request);
    // What the search took would count against the limit for the whole run.
    oarlock_kernels::trim_heap();
    chosen
}

fn fastest_that_fits(workload: &dyn Workload, request: &Request) -> Result<PlanSpec> {
    let mut search = Search::new(workload, request)?;
    let (space, limit) = (search.space()?, request.memory_limit);
    let budget = search.tensor_bytes(limit);
    let fitting = if budget > 0.0 { search.candidates(&space, budget)? } else { Vec::new() };
    let chosen = search.best_in_dry_runs(fitting, budget)?;
    let (mut spec, prediction) = chosen.map_or_else(|| search.last_resort(&space), Ok)?;
    if prediction.peak_bytes > limit {
        let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
        let least = mebibytes(request.predict(workload, &spec)?.peak_bytes + RESERVE_UNIT);
        let ranks = request.ranks;
        let message = format!(
            "no plan for {ranks} rank(s) fits in {}MiB a rank; the least that would do is {least}MiB",
            limit >> 20
        );
        return Err(Error::new(ErrorKind::Device, message));
    }
    spec.is_approximate = search.is_approximate;
    Ok(spec)
}

struct Search<'a> {
    workload: &'a dyn Workload,
    request: &'a Request,
    paths: Vec<String>,
    pins: Vec<Option<Vec<Placement>>>,
    probes: Probes<'a>,
    /// Whether some configuration was too entangled to be solved exactly.
    is_approximate: bool,
    /// Known once there is a trace.
    moments: f64,
    stores_frozen_as_computed: bool,
    /// By the number of axes.
    traces: BTreeMap<usize, Rc<Trace>>,
    cuts: BTreeMap<usize, Rc<Cut>>,
    /// By the numbers of axes and of micro-batches.
    graphs: BTreeMap<[usize; 2], Rc<FactorGraph>>,
    /// How many ops the dry runs so far have had in their forward passes.
    ops_run: usize,
}

impl<'a> Search<'a> {
    fn new(workload: &'a dyn Workload, request: &'a Request) -> Result<Search<'a>> {
        let paths = workload.parameters();
        check_patterns(&request.pins, &paths, matches)?;
        for (pattern, placements) in &request.pins {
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
            probes: Probes::new(&request.cluster, request.imbalance),
            is_approximate: false,
            moments: 0.0,
            stores_frozen_as_computed: false,
            traces: BTreeMap::new(),
            cuts: BTreeMap::new(),
            graphs: BTreeMap::new(),
            ops_run: 0,
        })
    }

    fn trace(&mut self, axes: &[Axis]) -> Result<Rc<Trace>> {
        if !self.traces.contains_key(&axes.len()) {
            let world = World::meta(0, self.request.ranks);
            let mesh = world.mesh(axes.iter().map(|axis| (&axis.name, axis.size)))?;
            let trace = self.workload.trace(&mesh)?;
            if self.traces.is_empty() {
                self.moments = self.workload.moments(&trace)?;
                self.stores_frozen_as_computed = self.workload.stores_frozen_as_computed(&trace);
            }
            self.traces.insert(axes.len(), Rc::new(trace));
        }
        Ok(self.traces[&axes.len()].clone())
    }

    fn cut(&mut self, axes: &[Axis], rows: usize) -> Result<Rc<Cut>> {
        if !self.cuts.contains_key(&axes.len()) {
            let cut = self.trace(axes)?.cut(rows)?;
            self.cuts.insert(axes.len(), Rc::new(cut));
        }
        Ok(self.cuts[&axes.len()].clone())
    }

    /// That of the first micro-batch.
    fn op_graph(&mut self, configuration: &Configuration) -> Result<OpGraph> {
        let (mesh, micro_batches) = (&configuration.mesh, configuration.micro_batches);
        let trace = self.trace(mesh)?;
        let Some(rows) = self.workload.rows().filter(|_| micro_batches > 1) else {
            return Ok(trace.op_graph(None));
        };
        let (cut, first) = (self.cut(mesh, rows)?, Partition { rows, micro_batches }.part(0));
        Ok(trace.op_graph(Some(cut.micro_batch(first))))
    }

    fn factor_graph(&mut self, configuration: &Configuration) -> Result<Rc<FactorGraph>> {
        let key @ [axes, _] = [configuration.mesh.len(), configuration.micro_batches];
        if !self.graphs.contains_key(&key) {
            let (ops, inputs) = (self.op_graph(configuration)?, self.workload.inputs());
            let graph = FactorGraph::new(&ops, axes, &self.pins, inputs, &mut self.probes);
            self.graphs.insert(key, Rc::new(graph));
        }
        Ok(self.graphs[&key].clone())
    }

    fn problem<'b>(&'b self, configuration: &Configuration, graph: &'b FactorGraph) -> Problem<'b> {
        let mesh = &configuration.mesh;
        let shares = |&it: &usize| mesh[it].name != PIPELINE && mesh[it].size > 1;
        let axes = Vec::from_iter((0..mesh.len()).filter(shares));
        let stride = |&axis: &usize| mesh[axis + 1..].iter().map(|it| it.size).product();
        let model = CostModel {
            cluster: &self.request.cluster,
            probes: &self.probes,
            sizes: axes.iter().map(|&it| mesh[it].size).collect(),
            strides: axes.iter().map(stride).collect(),
            accumulates: configuration.micro_batches > 1,
            moments: self.moments,
            imbalance: self.request.imbalance,
            stores_frozen_as_computed: self.stores_frozen_as_computed,
        };
        Problem::new(graph, model, axes)
    }

    /// Those of the whole batch on one rank.
    fn segment_seconds(&mut self, mesh: &[Axis]) -> Result<Vec<f64>> {
        let graph = self.factor_graph(&Configuration::new(mesh, 1))?;
        let mut problem = self.problem(&Configuration::new(&[], 1), &graph);
        Ok(problem.segments(&problem.idle())?.iter().map(|it| it.time().total()).collect())
    }

    /// What a rank with so many bytes in use has of tensors.
    fn tensor_bytes(&self, bytes: u64) -> f64 {
        let device = &self.request.cluster.device;
        (bytes as f64 - device.reserved_bytes) / device.fragmentation()
    }
}
