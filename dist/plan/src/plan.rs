//! Parallel plans: where the batch and each parameter lie.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use oarlock_core::Placement::{self, Replicate, Shard};
use oarlock_core::{DType, Layout, Mesh, PipelineSchedule, Result, Tensor, Tree, World};

use crate::invalid;
use crate::pattern::{check_patterns, matches, starts};
use crate::spec::{Axis, MOST_VIRTUAL_STAGES, Parameter, Placements, PlanSpec};

/// Places the batch, and gives each parameter a stored and a compute placement.
///
/// A new plan replicates everything. Each of [`data`](Plan::data), [`fsdp`](Plan::fsdp),
/// [`context`](Plan::context), [`tensor`](Plan::tensor) and [`pipeline`](Plan::pipeline) puts one
/// mesh axis to work. The model does not change: its ops follow the placements of their operands.
/// A `Planner` makes a plan by itself.
#[derive(Debug, Clone)]
pub struct Plan {
    pub(crate) mesh: Mesh,
    /// One for each mesh axis. They place parameters along the axes that the spec leaves idle.
    roles: Vec<Role>,
    pub(crate) spec: Arc<PlanSpec>,
    /// Those of the pipeline, or else the mesh itself.
    pub(crate) stages: Vec<Mesh>,
}

#[derive(Debug, Clone, Default)]
struct Role {
    kind: Kind,
    /// Patterns of parameter paths, and the dimension that each shards: on a `Data` axis, those of
    /// the experts. For a pipeline, patterns of the starts of paths, and the stage of each.
    patterns: Vec<(String, usize)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Idle,
    Data,
    Context,
    /// Parameters are stored sharded, and gathered once a step.
    ShardedData,
    Fsdp,
    Tensor,
    Pipeline,
}

impl Plan {
    /// The plan in which every rank does all the work.
    pub fn new(mesh: &Mesh) -> Plan {
        let axes = mesh
            .names()
            .iter()
            .zip(mesh.sizes())
            .map(|(name, &size)| Axis { name: name.clone(), size });
        let (roles, spec) =
            (vec![Role::default(); mesh.sizes().len()], Arc::new(PlanSpec::new(axes.collect())));
        Plan { mesh: mesh.clone(), roles, spec, stages: vec![mesh.clone()] }
    }

    /// Shards the rows of the batch along `axis`.
    pub fn data(self, axis: &str) -> Result<Plan> {
        self.assign(axis, Kind::Data, &[])
    }

    /// Shards the rows of the batch along `axis`, and also the parameters, their gradients and
    /// their optimizer state. A parameter is gathered only while an op uses it.
    pub fn fsdp(self, axis: &str) -> Result<Plan> {
        self.assign(axis, Kind::Fsdp, &[])
    }

    /// Shards the positions of each row along `axis`: the second dimension of the batch. Parameters
    /// are whole along it, as along a [`data`](Plan::data) axis.
    pub fn context(self, axis: &str) -> Result<Plan> {
        self.assign(axis, Kind::Context, &[])
    }

    /// Shards the optimizer's state and its update along each [`data`](Plan::data),
    /// [`context`](Plan::context) and [`expert`](Plan::expert) axis so far, as ZeRO-1 does. Each rank
    /// stores its part of the parameters, and gathers them once a step.
    pub fn shard_optimizer(mut self) -> Result<Plan> {
        let replicates = |role: &Role| matches!(role.kind, Kind::Data | Kind::Context);
        if !self.roles.iter().any(replicates) {
            return Err(invalid(
                "it has no `data` axis to shard the optimizer along, and no `context` or `expert` axis".into(),
            ));
        }
        for role in self.roles.iter_mut().filter(|it| replicates(it)) {
            role.kind = Kind::ShardedData;
        }
        Ok(self)
    }

    /// Keeps parameters sharded along `axis`, in use too. Each entry has a parameter's path, in
    /// which `*` stands for any one name or index, and the dimension to shard.
    pub fn tensor(self, axis: &str, shards: &[(&str, usize)]) -> Result<Plan> {
        self.assign(axis, Kind::Tensor, shards)
    }

    /// Shards the experts of a mixture along `axis`, and elsewhere the rows of the batch, as
    /// [`data`](Plan::data) does. Each entry is the path of a parameter whose first dimension has the
    /// experts, with `*` for any one name or index.
    pub fn expert(self, axis: &str, weights: &[&str]) -> Result<Plan> {
        if weights.is_empty() {
            return Err(invalid(format!(
                "the model has no experts for the axis `{axis}` to shard"
            )));
        }
        self.assign(axis, Kind::Data, &Vec::from_iter(weights.iter().map(|&pattern| (pattern, 0))))
    }

    /// Makes each index along `axis` a stage of a pipeline. Each entry has the path of a part of
    /// the model, such as `h.3`, and its stage. Other parameters are on stage 0.
    ///
    /// An op runs on the latest stage of its operands. A weight that a later stage uses too is sent
    /// there once a step.
    pub fn pipeline(self, axis: &str, stages: &[(&str, usize)]) -> Result<Plan> {
        stages.iter().try_for_each(|&(_, stage)| self.mesh.stage(axis, stage).map(drop))?;
        self.interleaved_pipeline(axis, stages)
    }

    /// A [`pipeline`](Plan::pipeline) with more stages than ranks: along an axis of `n`, stage `s` is
    /// on rank `s % n`. Ranks wait less at the ends of a step, and send more.
    pub fn interleaved_pipeline(self, axis: &str, stages: &[(&str, usize)]) -> Result<Plan> {
        if self.spec.pipeline.is_some() {
            return Err(invalid("there is a pipeline already".to_owned()));
        }
        let last = stages.iter().map(|it| it.1).max().unwrap_or(0);
        let mut plan = self.assign(axis, Kind::Pipeline, stages)?;
        let spec = Arc::make_mut(&mut plan.spec);
        spec.pipeline = Some(axis.to_owned());
        if last / spec.stages() >= MOST_VIRTUAL_STAGES {
            return Err(invalid(format!("a rank can have at most {MOST_VIRTUAL_STAGES} stages")));
        }
        spec.virtual_stages = if spec.stages() > 1 { last / spec.stages() + 1 } else { 1 };
        plan.with_stages()
    }

    /// Has [`value_and_grad`](Plan::value_and_grad) take the batch in so many parts, in the order
    /// of `schedule`. That saves memory, and keeps the stages of a pipeline busy.
    pub fn micro_batches(mut self, count: usize, schedule: PipelineSchedule) -> Result<Plan> {
        if count == 0 {
            return Err(invalid("there must be at least one micro-batch".to_owned()));
        }
        let spec = Arc::make_mut(&mut self.spec);
        (spec.micro_batches, spec.schedule) = (count, schedule);
        Ok(self)
    }

    /// Writes the plan for this model as JSON, which may be edited. Rank 0 writes, and others do
    /// nothing.
    pub fn save(&self, model: &impl Tree, path: impl AsRef<Path>) -> Result<()> {
        self.check(model)?;
        match self.mesh.world().rank() {
            0 => PlanSpec::of(self, model).write(path.as_ref()),
            _ => Ok(()),
        }
    }

    /// Reads a saved plan, and makes its mesh. Every rank must call it.
    #[track_caller]
    pub fn load(world: &World, path: impl AsRef<Path>) -> Result<Plan> {
        PlanSpec::read(path.as_ref())?.on(world)
    }

    /// The mesh that the plan is for.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The layout of an input whose first dimension has the rows of the batch. A
    /// [`context`](Plan::context) axis shards the second, so an input with one number for each row
    /// takes [`for_ndim(1)`](Layout::for_ndim) of it.
    pub fn batch(&self) -> Layout {
        self.mesh.place(&self.spec.batch.0)
    }

    /// The layout in which a parameter, its gradient and its optimizer state are kept.
    pub fn stored(&self, path: &str, shape: &[usize]) -> Layout {
        let parameter = self.parameter(path, shape);
        self.stages[parameter.stage].place(parameter.stored.0)
    }

    /// Moves each leaf of a model, or of a part of one, to its [`stored`](Plan::stored) layout.
    pub fn store<T: Tree>(&self, model: &T) -> Result<T> {
        model.map_leaves(|path, leaf| match self.stored(path, leaf.shape()) {
            layout if layout == *leaf.layout() => Ok(leaf.clone()),
            layout => leaf.to_mesh(layout.mesh())?.reshard(layout.placements()),
        })
    }

    /// The model as its forward pass should see it, with float parameters in `dtype`, except those
    /// marked `#[tree(keep_dtype)]`. A parameter that does not lie where it is stored goes there first.
    /// Call it inside the function that is differentiated.
    pub fn compute<T: Tree>(&self, model: &T, dtype: DType) -> Result<T> {
        self.check(model)?;
        Ok(self.computed(&self.store(model)?, dtype)?.0)
    }

    /// The same for a model that lies as it is stored. It also tells for each leaf whether that is
    /// gathered for each use, as under FSDP.
    pub(crate) fn computed<T: Tree>(&self, stored: &T, dtype: DType) -> Result<(T, Vec<bool>)> {
        let (mut gathered, dtype_of) = (Vec::new(), computed_dtypes(stored, dtype));
        let model = stored.map_leaves(|path, leaf| {
            let dtype = dtype_of(path, leaf);
            let Parameter { stored, compute, held, .. } = self.parameter(path, leaf.shape());
            gathered.push(!held && stored != compute);
            if held { leaf.held_as(dtype, &compute.0) } else { leaf.computed_as(dtype, compute.0) }
        })?;
        Ok((model, gathered))
    }

    /// Fails if any part of the plan would be ignored for this model.
    pub(crate) fn check(&self, model: &impl Tree) -> Result<()> {
        let paths = Vec::from_iter(model.leaves().into_iter().map(|(path, _)| path));
        for Role { kind, patterns } in &self.roles {
            let fits = if *kind == Kind::Pipeline { starts } else { matches };
            check_patterns(patterns, &paths, fits)?;
        }
        let named = &self.spec.parameters;
        if let Some(path) =
            paths.iter().find(|&path| !named.is_empty() && !named.contains_key(path))
        {
            return Err(invalid(format!("it is for another model: it has no `{path}`")));
        }
        if let Some(path) =
            named.keys().filter(|_| named.len() > paths.len()).find(|path| !paths.contains(path))
        {
            return Err(invalid(format!("it is for another model, which has `{path}`")));
        }
        Ok(())
    }

    /// The roles apply to the axes that the spec leaves idle.
    fn parameter(&self, path: &str, shape: &[usize]) -> Parameter {
        let mut parameter = self.spec.parameters.get(path).cloned().unwrap_or_else(|| {
            let replicated = Placements(vec![Replicate; self.roles.len()]);
            Parameter { stored: replicated.clone(), compute: replicated, held: false, stage: 0 }
        });
        let Parameter { stored: Placements(stored), compute: Placements(compute), stage, .. } =
            &mut parameter;
        for (axis, Role { kind, patterns }) in self.roles.iter().enumerate() {
            if *kind == Kind::Pipeline {
                let entry = patterns.iter().find(|it| starts(&it.0, path));
                *stage = entry.map_or(0, |it| it.1 % self.stages.len());
            } else if let Some(&(_, dim)) = patterns.iter().find(|it| matches(&it.0, path)) {
                (stored[axis], compute[axis]) = (Shard(dim), Shard(dim));
            }
        }
        for (axis, &ranks) in self.mesh.sizes().iter().enumerate() {
            let is_sharded = matches!(self.roles[axis].kind, Kind::Fsdp | Kind::ShardedData);
            if is_sharded && compute[axis] == Replicate {
                stored[axis] = storage_dim(shape, stored, ranks).map_or(Replicate, Shard);
            }
        }
        parameter.held |= self.has(Kind::ShardedData) && !self.has(Kind::Fsdp);
        parameter
    }

    fn with_stages(mut self) -> Result<Plan> {
        if let Some(axis) = self.spec.pipeline.as_ref().filter(|_| self.spec.stages() > 1) {
            self.stages = (0..self.spec.slices())
                .map(|it| self.mesh.virtual_stage(axis, it))
                .collect::<Result<_>>()?;
        }
        Ok(self)
    }

    fn has(&self, kind: Kind) -> bool {
        self.roles.iter().any(|role| role.kind == kind)
    }

    fn assign(mut self, name: &str, kind: Kind, patterns: &[(&str, usize)]) -> Result<Plan> {
        let axis = (self.mesh.names().iter().position(|known| known == name))
            .ok_or_else(|| invalid(format!("the mesh {} has no axis `{name}`", self.mesh)))?;
        if self.roles[axis].kind != Kind::Idle || self.spec.uses(axis) {
            return Err(invalid(format!("the axis `{name}` is already in use")));
        }
        if !self.spec.ops.is_empty() && kind != Kind::Pipeline {
            return Err(invalid(format!(
                "it has placed every op, so a new use of the axis `{name}` would have no effect"
            )));
        }
        Arc::make_mut(&mut self.spec).batch.0[axis] = match kind {
            Kind::Data | Kind::Fsdp => Shard(0),
            Kind::Context => Shard(1),
            _ => Replicate,
        };
        let patterns = patterns.iter().map(|&(pattern, it)| (pattern.to_owned(), it)).collect();
        self.roles[axis] = Role { kind, patterns };
        Ok(self)
    }
}

impl PlanSpec {
    /// A plan as plain data, with an entry for each parameter of this model.
    pub fn of(plan: &Plan, model: &impl Tree) -> PlanSpec {
        let entry =
            |(path, leaf): (String, &Tensor)| (path.clone(), plan.parameter(&path, leaf.shape()));
        PlanSpec {
            parameters: model.leaves().into_iter().map(entry).collect(),
            ..PlanSpec::clone(&plan.spec)
        }
    }

    /// The plan for this job. Every rank must call it, since it makes the mesh.
    #[track_caller]
    pub fn on(&self, world: &World) -> Result<Plan> {
        let (ranks, size) = (self.ranks(), world.size());
        if ranks != size {
            return Err(invalid(format!("it is for {ranks} ranks, but the job has {size}")));
        }
        let mesh = world.mesh(self.mesh.iter().map(|axis| (&axis.name, axis.size)))?;
        Plan { spec: Arc::new(self.clone()), ..Plan::new(&mesh) }.with_stages()
    }
}

/// Gives the dtype in which a loss that computes in `dtype` sees each leaf of a model.
pub(crate) fn computed_dtypes(model: &impl Tree, dtype: DType) -> impl Fn(&str, &Tensor) -> DType {
    let mut kept = BTreeSet::new();
    model.visit_kept_dtypes("", &mut |path| _ = kept.insert(path.to_owned()));
    move |path, leaf| {
        if leaf.dtype().is_float() && !kept.contains(path) { dtype } else { leaf.dtype() }
    }
}

/// The outermost dimension that cuts about evenly, since its pieces gather with the fewest copies.
/// One that another axis already shards is the last resort.
pub(crate) fn storage_dim(
    shape: &[usize],
    placements: &[Placement],
    ranks: usize,
) -> Option<usize> {
    (0..shape.len()).min_by_key(|&dim| {
        let size = shape[dim];
        let lopsided = size.next_multiple_of(ranks) - size > size / 16;
        (placements.contains(&Shard(dim)), lopsided.then_some(std::cmp::Reverse(size)))
    })
}
