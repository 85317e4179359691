//! One Python `Trainer`. Every rank makes the same calls.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use oarlock_core::progress::Working;
use oarlock_plan::PlanSpec;
use serde::de::DeserializeOwned;

use super::batch::{Batch, Method, Step};
use super::explain;
use super::host::{HostTensor, dtype_named};
use super::module::Module;
use super::optimizer::{STEP, TorchOptimizer};
use super::options::{Options, Shapes};
use super::placement::Placement;
use super::record::Run;
use super::state::{self, State};
use crate::errors::invalid;
use crate::hub::Weights;
use crate::import::Graph;
use crate::optim::Tensors;
use crate::train::{Record, Start, Trainer};
use crate::{Checkpoints, DType, ErrorKind, Key, Plan, Result, Tensor, World};

/// The weights of a module, its optimizer's state, and the graphs that have been captured of it.
pub struct Session {
    world: World,
    trainer: Trainer<'static, Module, Batch, TorchOptimizer>,
    method: Method,
    placement: Placement,
    shapes: Shapes,
    local_rows: bool,
    tf32: bool,
    /// The caller numbers them, and bounds their number.
    programs: BTreeMap<usize, Program>,
    /// The last plan that was made, and how many have been.
    planned: Option<(PlanSpec, u64)>,
}

struct Program {
    graph: Graph,
    /// Made when it first trains, and dropped when the parameters move.
    planned: Option<Planned>,
}

#[derive(Clone)]
struct Planned {
    spec: PlanSpec,
    plan: Plan,
    number: u64,
    /// The parameters that get a gradient.
    trained: BTreeSet<String>,
}

impl Session {
    /// Takes the keywords as JSON. Unless it has resumed, each tensor must then be given to
    /// [`write`](Session::write) or [`load`](Session::load).
    pub fn new(world: &World, options: &str) -> Result<Session> {
        let options: Options = parsed(options)?;
        let (placement, dtype) = (Placement::new(world, &options)?, dtype_named(&options.dtype)?);
        let Options { clip, checkpoint_dir, checkpoint_every, local_rows, seed, shapes, .. } =
            options;
        let plan = Plan::new(&world.mesh([("fsdp", world.size())])?).fsdp("fsdp")?;
        let checkpoints = checkpoint_dir.map(|it| Checkpoints::open(world, it)).transpose()?;
        let model = Module { tensors: Tensors::new(), buffers: options.buffers.into() };
        let empty = State { model, optimizer: TorchOptimizer::default() };
        let (run, state) = match checkpoints.as_ref().and_then(Checkpoints::newest) {
            Some(newest) => (Run::of(&newest, &shapes)?, state::blank(&newest, &plan, empty)?),
            None => (Run { shapes: shapes.clone(), seed }, empty),
        };
        let method = Method { clip, dtype, key: Key::new(run.seed) };
        let record: Box<dyn Record> = Box::new((world.clone(), run));
        let (recipe, checkpoints) =
            (method.recipe(TorchOptimizer::default()), checkpoints.zip(Some(record)));
        let trainer =
            Trainer::driven(Start { recipe, plan, state, checkpoints, checkpoint_every })?;
        let (world, programs) = (world.clone(), BTreeMap::new());
        Ok(Session {
            world,
            trainer,
            method,
            placement,
            shapes,
            local_rows,
            tf32: options.tf32,
            programs,
            planned: None,
        })
    }

    /// Those of a run that was resumed count too.
    pub fn steps_done(&self) -> u64 {
        self.trainer.steps_done()
    }

    /// Gives a parameter or a buffer rank 0's value. A parameter that `trains` has at least 32 bits.
    pub fn write(&mut self, name: &str, value: HostTensor, trains: bool) -> Result<()> {
        let (given, dtype) = (value.dtype, self.stored_dtype(name, value.dtype, trains)?);
        let old = self.trainer.state()?.model.tensors.get(name);
        let shape = old.map_or(value.shape.clone(), |it| it.shape().to_vec());
        let layout = self.trainer.plan().stored(name, &shape);
        let value = value.of_rank_0(&shape, &layout)?;
        let value = match old.filter(|it| it.dtype() == dtype && dtype != given) {
            // A 16-bit module that has only loaded our weights must not round them.
            Some(old) => old.cast(given)?.eq(&value)?.select(old, value.cast(dtype)?)?,
            None => value.cast(dtype)?,
        };
        self.trainer.state_mut()?.model.tensors.insert(name.to_owned(), value);
        Ok(())
    }

    /// Reads this rank's shards of parameters from safetensors files. Each entry has a name, the
    /// stored tensors that have its elements in order, its dtype, and whether it trains.
    pub fn load(
        &mut self,
        files: Vec<PathBuf>,
        wanted: &[(String, Vec<String>, String, bool)],
    ) -> Result<()> {
        let weights = Weights::open(files)?;
        for (name, stored, dtype, trains) in wanted {
            let (shape, dtype) = (self.shape(name)?, dtype_named(dtype)?);
            let value =
                weights.joined(stored, &shape.into(), &self.trainer.plan().stored(name, shape))?;
            let value = value.cast(dtype)?.cast(self.stored_dtype(name, dtype, *trains)?)?;
            self.trainer.state_mut()?.model.tensors.insert(name.clone(), value);
        }
        Ok(())
    }

    /// The whole of a parameter or a buffer, or of the optimizer's `state` of that name for it.
    pub fn read(&self, name: &str, state: Option<&str>) -> Result<HostTensor> {
        let State { model, optimizer } = self.trainer.state()?;
        let tensor = match state {
            Some(state) => optimizer.state.get(name).and_then(|it| it.get(state)),
            None => model.tensors.get(name),
        };
        let shape = if state == Some(STEP) { &[] } else { self.shape(name)? };
        HostTensor::of(tensor.ok_or_else(|| unknown(name))?, shape)
    }

    /// The names of the optimizer's state for each parameter that has any.
    pub fn state_names(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let state = self.trainer.state()?.optimizer.state.iter();
        Ok(state.map(|(path, it)| (path.clone(), it.keys().cloned().collect())).collect())
    }

    /// Forgets all of the optimizer's state.
    pub fn clear_state(&mut self) -> Result<()> {
        self.trainer.state_mut().map(|it| it.optimizer.state.clear())
    }

    /// Gives the optimizer's state for a parameter rank 0's value.
    pub fn write_state(&mut self, name: &str, state: &str, value: HostTensor) -> Result<()> {
        let State { model, optimizer } = self.trainer.state_mut()?;
        let parameter = model.tensors.get(name).ok_or_else(|| unknown(name))?;
        let (shape, layout) = state::beside(state, parameter);
        let dtype = if state == STEP { DType::I64 } else { parameter.dtype().widened() };
        let value = value.of_rank_0(&shape, &layout)?.cast(dtype)?;
        optimizer.state.entry(name.to_owned()).or_default().insert(state.to_owned(), value);
        Ok(())
    }

    /// Takes a captured graph, in place of any that had this number.
    pub fn define(&mut self, program: usize, graph: &str) -> Result<()> {
        self.programs.insert(program, Program { graph: Graph::parse(graph)?, planned: None });
        Ok(())
    }

    /// Trains on a batch, with the optimizer's `groups` as JSON. Returns the loss before the update,
    /// and the norm of the gradients.
    pub fn step(
        &mut self,
        program: usize,
        inputs: Vec<HostTensor>,
        groups: &str,
    ) -> Result<(f64, f64)> {
        self.use_own_precision();
        let Planned { plan, number, trained, .. } = self.planned(program, groups)?;
        let graph = self.program(program)?.graph.clone();
        let batch =
            Batch { inputs: self.placed(inputs, &graph, &plan)?, graph, plan_number: number };
        self.trainer.set_plan(&plan);
        let State { model, optimizer } = self.trainer.state_mut()?;
        let untrained =
            Vec::from_iter(model.tensors.keys().filter(|it| !trained.contains(*it)).cloned());
        optimizer.configure(parsed(groups)?, plan.mesh())?;
        optimizer.complete(
            &trained.iter().map(|it| (it.clone(), model.tensors[it].clone())).collect(),
        )?;
        self.trainer.allow_infinities(untrained);
        self.trainer.step(batch).map(|it| (it.loss, it.grad_norm))
    }

    /// The loss of a batch. Nothing changes.
    pub fn evaluate(&mut self, program: usize, inputs: Vec<HostTensor>) -> Result<f64> {
        self.use_own_precision();
        let (graph, plan) = (self.program(program)?.graph.clone(), self.trainer.plan().clone());
        let batch = Batch { inputs: self.placed(inputs, &graph, &plan)?, graph, plan_number: 0 };
        let is_cut = self.planned.as_ref().is_some_and(|it| it.0.micro_batches > 1);
        let evaluation = match self.trainer.evaluate([Ok(batch.clone())]) {
            // This graph's rows may depend on each other, although those of the training graph do not.
            Err(error) if error.kind() == ErrorKind::Invalid && is_cut => {
                self.trainer.set_plan(&plan.clone().micro_batches(1, Default::default())?);
                let whole = self.trainer.evaluate([Ok(batch)]);
                self.trainer.set_plan(&plan);
                whole
            }
            evaluation => evaluation,
        };
        Ok(evaluation?.loss)
    }

    /// The whole tensors that a graph gives. Nothing changes.
    pub fn predict(&self, program: usize, inputs: Vec<HostTensor>) -> Result<Vec<HostTensor>> {
        self.use_own_precision();
        let (graph, plan) = (&self.program(program)?.graph, self.trainer.plan());
        let model =
            graph.model_of(&plan.compute(self.trainer.model()?, self.method.dtype)?.tensors)?;
        let outputs = graph.call(&model, &self.placed(inputs, graph, plan)?, None)?;
        outputs.iter().map(|it| HostTensor::of(it, it.shape())).collect()
    }

    /// The plan of a graph's step, and the transfers that it makes.
    pub fn explain(&mut self, program: usize, groups: &str) -> Result<String> {
        self.use_own_precision();
        let spec = self.planned(program, groups)?.spec;
        let step = self.dry_step(program, groups)?;
        let request = self.placement.request(&step, state::bytes(self.trainer.state()?))?;
        explain::text(&self.world, &step, &spec, &request)
    }

    /// Writes a checkpoint, unless this step has one, and waits until it is on disk.
    pub fn save(&mut self) -> Result<()> {
        self.trainer.state_mut()?.optimizer.settle();
        self.trainer.save()
    }

    /// Lets another trainer have the directory of checkpoints.
    pub fn close_checkpoints(&mut self) {
        self.trainer.close_checkpoints();
    }

    /// Plans for a graph when it first trains, and moves the state if that plan stores it elsewhere.
    fn planned(&mut self, program: usize, groups: &str) -> Result<Planned> {
        if let Some(planned) = &self.program(program)?.planned {
            return Ok(planned.clone());
        }
        let _working = Working::start();
        let step = self.dry_step(program, groups)?;
        let question = self.placement.question(&step);
        let (earlier, count) = match self.planned.clone() {
            Some((spec, count)) => (Some(spec), count),
            None => (self.trainer.earlier_plan(&question, &step), 0),
        };
        let spec =
            self.placement.plan(&step, earlier.as_ref(), state::bytes(self.trainer.state()?))?;
        let plan = spec.on(&self.world)?;
        let trained = step.recipe.trainable(&plan, &step.model, &step.batch)?;
        step.recipe.start(step.model.clone(), &trained)?;

        let has_moved = state::store(self.trainer.state_mut()?, &step.model.tensors, &plan)?;
        self.trainer.set_plan(&plan);
        if has_moved || count == 0 {
            self.programs.values_mut().for_each(|it| it.planned = None);
            self.trainer.record_plan(question, &spec);
            self.planned = Some((spec.clone(), count));
        }
        self.planned.iter_mut().for_each(|it| it.1 += 1);
        let planned = Planned { spec, plan, number: count, trained: BTreeSet::from_iter(trained) };
        self.programs.entry(program).and_modify(|it| it.planned = Some(planned.clone()));
        Ok(planned)
    }

    /// The first graph that trains says in what shapes the weights are stored.
    fn dry_step(&self, program: usize, groups: &str) -> Result<Step> {
        let (graph, mut optimizer) = (&self.program(program)?.graph, TorchOptimizer::default());
        optimizer.configure(parsed(groups)?, self.trainer.plan().mesh())?;
        let shape = |path: &str, leaf: &Tensor| {
            let weight = graph.weights().iter().find(|it| it.name == path);
            weight
                .filter(|_| self.planned.is_none())
                .map_or(leaf.shape(), |it| &it.stored_shape)
                .to_vec()
        };
        self.method.step((self.trainer.model()?, &optimizer), graph, shape)
    }

    /// All sessions share one world.
    fn use_own_precision(&self) {
        self.world.allow_tf32(self.tf32);
    }

    fn placed(&self, inputs: Vec<HostTensor>, graph: &Graph, plan: &Plan) -> Result<Vec<Tensor>> {
        let place = |(input, (dtype, _)): (HostTensor, (DType, _))| {
            let layout = plan.batch().for_ndim(input.shape.len());
            let placed =
                if self.local_rows { input.joined(&layout) } else { input.shared(&layout) };
            placed?.cast(dtype)
        };
        inputs.into_iter().zip(graph.inputs()).map(place).collect()
    }

    /// A step casts the parameters to its own dtype, but takes the buffers as they are.
    fn stored_dtype(&self, name: &str, dtype: DType, trains: bool) -> Result<DType> {
        let is_foreign = dtype != self.method.dtype && self.trainer.model()?.buffers.contains(name);
        Ok(if trains || is_foreign { dtype.widened() } else { dtype })
    }

    fn program(&self, number: usize) -> Result<&Program> {
        self.programs.get(&number).ok_or_else(|| invalid(format!("there is no graph {number}")))
    }

    fn shape(&self, name: &str) -> Result<&[usize]> {
        self.shapes.get(name).map(Vec::as_slice).ok_or_else(|| unknown(name))
    }
}

fn unknown(name: &str) -> crate::Error {
    invalid(format!("the trainer has no tensor for `{name}`"))
}

fn parsed<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(invalid)
}
