//! From the options of `train` and `plan` to a plan.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use indicatif::HumanBytes;
use oarlock_plan::{Axis, Placements, PlanSpec};
use oarlock_plan::{MOST_VIRTUAL_STAGES, Recompute, Request, complete, recompute};

use super::optimizer::OptimizerOptions;
use super::values::{at_least_one, one_of, positive};
use crate::agreement::Terms;
use crate::data::TokenBatch;
use crate::errors::{ensure, in_file, invalid};
use crate::models::{LanguageModel, ModelConfig, axis_kind, is_factor};
use crate::nn::Params;
use crate::optim::Groups;
use crate::planner::{Recipe, Training, free_bytes, typical, with_graphs};
use crate::{
    Cluster, DType, Error, ErrorKind, Key, Mesh, PipelineSchedule, Plan, Planner, Result, Shard,
    Tree, World,
};

/// What an axis of a hand-written layout may be named after.
pub(super) const KINDS: [&str; 6] = ["data", "fsdp", "context", "expert", "tensor", "pipeline"];
const AUTO: &str = "auto";
const RECOMPUTED: &[(&str, Recompute)] =
    &[("none", Recompute::None), ("layers", Recompute::Layers), (AUTO, Recompute::Auto)];

#[derive(Args, Clone)]
#[command(next_help_heading = "Placement")]
pub(super) struct PlacementOptions {
    /// Let the planner choose, or put all ranks on one kind of parallelism
    #[arg(long, value_name = "KIND", default_value = AUTO, value_parser = PossibleValuesParser::new([AUTO].into_iter().chain(KINDS)))]
    pub parallel: String,
    /// A mix of data, fsdp, context, expert, tensor and pipeline axes, such as data=2,tensor=2
    #[arg(long, value_name = "AXES", value_parser = axes, conflicts_with = "parallel")]
    pub mesh: Option<Axes>,
    /// A plan that `oarlock plan --save` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["parallel", "mesh"])]
    pub plan: Option<PathBuf>,
    /// Take each batch in M parts, which does not change the result [default: the planner's
    /// choice; otherwise 1, or 4 for each stage of a pipeline]
    #[arg(long, value_name = "M", value_parser = positive::<NonZeroUsize>)]
    pub micro_batches: Option<NonZeroUsize>,
    /// The order in which a pipeline takes the micro-batches [default: the planner's choice;
    /// otherwise 1f1b]
    #[arg(long, value_name = "ORDER")]
    pub pipeline_schedule: Option<Order>,
    /// The slices of the model on each rank of an interleaved pipeline [default: 2]
    #[arg(long, value_name = "V", value_parser = clap::value_parser!(u16).range(2..=MOST_VIRTUAL_STAGES as i64))]
    pub virtual_stages: Option<u16>,
    /// Shard the optimizer's state and update over the data, context and expert axes
    #[arg(long, conflicts_with = "plan")]
    pub shard_optimizer: bool,
    /// What a hand-written layout computes again in the backward pass; auto takes the least that
    /// fits [default: none]
    #[arg(long, value_name = "WHAT", value_parser = one_of(RECOMPUTED))]
    pub recompute: Option<Recompute>,
    /// The most memory for each rank, such as 1500MiB or 80GB [default: what the device has free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory_limit: Option<u64>,
    /// Predict memory and time as if the busiest rank's experts got X times an even share of the
    /// tokens [default: 1.25]
    #[arg(long, value_name = "X", value_parser = at_least_one)]
    pub expert_imbalance: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Order {
    #[value(name = "1f1b")]
    OneForwardOneBackward,
    Gpipe,
    Interleaved,
}

#[derive(Clone)]
pub(crate) struct Axes(pub Vec<(String, usize)>);

pub(super) type Step = Training<'static, LanguageModel, TokenBatch, Groups>;

/// The training step of a model on batches of this shape, packed or not, with nothing allocated.
pub(super) fn step(
    config: &ModelConfig,
    optimizer: &OptimizerOptions,
    (shape, is_packed): ([usize; 2], bool),
    dtype: DType,
) -> Result<Step> {
    let recipe = Recipe { dtype, ..Recipe::new(LanguageModel::loss, optimizer.for_model(config)?) };
    Training::new(recipe, |plan| {
        let batch = TokenBatch::zeros(&plan.batch(), shape, is_packed || config.needs_packing())?;
        Ok((LanguageModel::new(&Params::random(plan, Key::new(0)), config)?, batch))
    })
}

/// Whether every rank along an axis of this name has a copy of the same parameters.
pub(super) fn replicates(axis: &str) -> bool {
    ["data", "context"].contains(&axis_kind(axis))
}

/// Whether the ranks along any axis have copies of some.
fn has_copies(mesh: &Mesh) -> bool {
    mesh.names().iter().any(|axis| replicates(axis) || axis_kind(axis) == "expert")
}

/// Their number, in words. `kind` goes before the noun.
pub(super) fn parameters(step: &Step, kind: &str) -> String {
    let mut counts = [0, 0];
    for (path, leaf) in step.model.leaves() {
        counts[usize::from(is_factor(&path))] += leaf.shape().numel();
    }
    match counts {
        [own, 0] => format!("{own} {kind}parameters"),
        [own, adapted] => format!("{own} {kind}parameters, frozen, and {adapted} in an adapter"),
    }
}

pub(super) fn check_seq(seq: usize, config: &ModelConfig) -> Result<()> {
    let positions = config.positions();
    ensure!(seq <= positions, "--seq {seq} is more than the model's {positions} positions");
    Ok(())
}

impl PlacementOptions {
    pub fn is_auto(&self) -> bool {
        self.parallel == AUTO && self.mesh.is_none() && self.plan.is_none()
    }

    /// The mesh that the user has named, which must have so many ranks. It has no devices.
    fn named_mesh(&self, ranks: usize) -> Result<Option<Mesh>> {
        let plain = (self.parallel != AUTO).then(|| Axes(vec![(self.parallel.clone(), ranks)]));
        let mesh = self.mesh.clone().or(plain).map(|Axes(axes)| World::meta(0, ranks).mesh(axes));
        // The mistake is in the option, so the error should not point at a line of this file.
        mesh.transpose().map_err(|error| invalid(format!("--{}", error.message())))
    }

    /// The same, once the ranks have compared a command's options by what they mean, less those
    /// that are `set_apart`, and these have passed their [`check`](Self::check).
    pub fn agreed_mesh(
        &self,
        world: &World,
        command: &str,
        resolved: &toml::Table,
        set_apart: &[&str],
    ) -> Result<Option<Mesh>> {
        let mesh = self.named_mesh(world.size())?;
        let set_apart = [set_apart, &["parallel", "mesh", "memory-limit"]].concat();
        Terms::of_command(command, resolved, &set_apart)
            .and("--parallel or --mesh", mesh.as_ref().map_or(AUTO.to_owned(), Mesh::to_string))
            .and_any("--memory-limit", self.memory_limit)
            .agree(world)?;
        self.check(world.size()).map(|()| mesh)
    }

    pub fn request(&self, cluster: Cluster, ranks: usize, free_bytes: u64) -> Result<Request> {
        let planner = self.planner(&World::meta(0, ranks)).cluster(cluster);
        planner.memory_limit(self.memory_limit.unwrap_or(free_bytes)).request()
    }

    pub fn planner(&self, world: &World) -> Planner {
        let count = self.micro_batches.map(NonZeroUsize::get);
        let planner = Planner::new(world).micro_batches(count, self.schedule());
        let planner = self.virtual_stages().into_iter().fold(planner, Planner::virtual_stages);
        let planner = self.expert_imbalance.into_iter().fold(planner, Planner::expert_imbalance);
        self.memory_limit.into_iter().fold(planner, Planner::memory_limit)
    }

    /// The plan of [`spec`](Self::spec) for this job, if it is within `--memory-limit` with a graph
    /// for each of the batches' `widths`.
    pub fn given(
        &self,
        world: &World,
        config: &ModelConfig,
        step: &Step,
        rows: usize,
        widths: usize,
    ) -> Result<Option<Plan>> {
        let must_fit = !self.is_auto() && self.recompute == Some(Recompute::Auto);
        let free =
            (must_fit && self.memory_limit.is_none()).then(|| free_bytes(world)).transpose()?;
        let cluster = with_graphs(typical(world), widths);
        let request = self.request(cluster, world.size(), free.unwrap_or(0))?;
        let Some(spec) = self.spec((config, step, rows), &request, &request)? else {
            return Ok(None);
        };
        if let Some(limit) = self.memory_limit.or(free)
            && let peak = request.predict(step, &spec)?.peak_bytes
            && peak > limit
        {
            let (peak, limit) = (HumanBytes(peak), HumanBytes(limit));
            let bound = if free.is_some() { "free memory" } else { "--memory-limit" };
            let remedy =
                if self.recompute.is_none() { "--recompute auto" } else { "more --micro-batches" };
            let message = format!(
                "this plan needs about {peak} a rank, over the {bound} of {limit}; try --parallel auto, or {remedy}"
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        spec.on(world).map(Some)
    }

    /// The saved plan or the hand-written one, or `None` if the planner is to choose. Its stages are
    /// balanced by `typical` speeds, so that they are the same on every run.
    pub fn spec(
        &self,
        job: (&ModelConfig, &Step, usize),
        typical: &Request,
        request: &Request,
    ) -> Result<Option<PlanSpec>> {
        let Some(mut spec) = self.layout(job, typical)? else { return Ok(None) };
        self.recompute.map(|it| recompute(job.1, request, &mut spec, it)).transpose()?;
        Ok(Some(spec))
    }

    /// The same without recomputation.
    pub fn layout(
        &self,
        (config, step, rows): (&ModelConfig, &Step, usize),
        typical: &Request,
    ) -> Result<Option<PlanSpec>> {
        let ranks = typical.ranks;
        let wanted = self.micro_batches.map(NonZeroUsize::get);
        let count = wanted.unwrap_or(0);
        ensure!(count <= rows, "--micro-batches {count} is more than the {rows} rows of --batch");
        if let Some(path) = &self.plan {
            let mut saved = PlanSpec::read(path)?;
            saved.micro_batches = wanted.unwrap_or(saved.micro_batches);
            saved.schedule = self.pipeline_schedule.map_or(saved.schedule, |_| self.schedule());
            check_saved(&saved, step, [ranks, rows]).map_err(|cause| in_file(path, cause))?;
            if let Some(count) =
                self.virtual_stages().filter(|&it| saved.stages() > 1 && it != saved.virtual_stages)
            {
                saved.virtual_stages = count;
                complete(step, typical, &mut saved)?;
            }
            return Ok(Some(saved));
        }
        let Some(mesh) = self.named_mesh(ranks)? else { return Ok(None) };
        let plan = config.plan(&mesh)?;
        let mut spec = PlanSpec::of(&plan, &step.model);
        if self.shard_optimizer && has_copies(&mesh) {
            // A frozen weight has no optimizer state, so sharding it would only add a copy.
            let mut sharded = PlanSpec::of(&plan.shard_optimizer()?, &step.model).parameters;
            sharded.retain(|path, _| config.adaptation().is_none() || is_factor(path));
            spec.parameters.append(&mut sharded);
        }
        (spec.micro_batches, spec.schedule) = (wanted.unwrap_or(1), self.schedule());
        if spec.stages() > 1 {
            let shares_rows =
                |axis: &&Axis| ["data", "fsdp", "expert"].contains(&axis_kind(&axis.name));
            let sharers: usize =
                spec.mesh.iter().filter(shares_rows).map(|axis| axis.size).product();
            spec.micro_batches = wanted.unwrap_or((rows / sharers).clamp(1, 4 * spec.stages()));
            spec.virtual_stages = self.virtual_stages().unwrap_or(1);
            complete(step, typical, &mut spec)?;
        }
        Ok(Some(spec))
    }

    /// The same with all ranks on one kind of parallelism.
    pub fn plain(&self, kind: &str) -> PlacementOptions {
        PlacementOptions { parallel: kind.to_owned(), mesh: None, plan: None, ..self.clone() }
    }

    pub fn schedule(&self) -> PipelineSchedule {
        match self.pipeline_schedule {
            Some(Order::Gpipe) => PipelineSchedule::GPipe,
            _ => PipelineSchedule::OneForwardOneBackward,
        }
    }

    /// `None` if no schedule was named.
    pub fn virtual_stages(&self) -> Option<usize> {
        let interleaved = usize::from(self.virtual_stages.unwrap_or(2));
        self.pipeline_schedule.map(|it| if it == Order::Interleaved { interleaved } else { 1 })
    }

    /// Refuses an option that would have no effect.
    pub fn check(&self, ranks: usize) -> Result<()> {
        ensure!(
            self.virtual_stages.is_none() || self.pipeline_schedule == Some(Order::Interleaved),
            "--virtual-stages needs --pipeline-schedule interleaved"
        );
        ensure!(
            !self.shard_optimizer || self.named_mesh(ranks)?.is_some_and(|it| has_copies(&it)),
            "--shard-optimizer needs a data, context or expert axis in --parallel or --mesh; fsdp always shards \
             the optimizer, and the planner does where that pays"
        );
        ensure!(
            !self.is_auto() || self.recompute.is_none_or(|it| it == Recompute::Auto),
            "--recompute needs a layout from --parallel, --mesh or --plan; the planner chooses what to recompute"
        );
        Ok(())
    }
}

/// Whether a saved plan is for this job. An op would find out later, but could not name the file.
fn check_saved(saved: &PlanSpec, step: &Step, [ranks, rows]: [usize; 2]) -> Result<(), String> {
    if saved.ranks() != ranks {
        return Err(format!("it is for {} ranks, but the job has {ranks}", saved.ranks()));
    }
    let axes = saved.mesh.iter().map(|axis| (&axis.name, axis.size));
    World::meta(0, ranks).mesh(axes).map_err(|error| error.message().to_owned())?;
    if saved.micro_batches > rows {
        return Err(format!("{rows} rows are too few for {} micro-batches", saved.micro_batches));
    }
    let check_dims = |name: &str, Placements(placements): &Placements, ndim: usize| {
        placements.iter().try_for_each(|placement| match placement {
            Shard(dim) if *dim >= ndim => Err(format!("`{name}` has no dimension {dim}")),
            _ => Ok(()),
        })
    };
    check_dims("batch", &saved.batch, 2)?;
    let mut unmatched = saved.parameters.clone();
    for (path, leaf) in step.model.leaves() {
        let missing = || format!("it is for another model: it has no `{path}`");
        let parameter = unmatched.remove(&path).ok_or_else(missing)?;
        check_dims(&path, &parameter.stored, leaf.ndim())?;
        check_dims(&path, &parameter.compute, leaf.ndim())?;
    }
    let foreign = |path| Err(format!("it is for another model, which has `{path}`"));
    unmatched.keys().next().map_or(Ok(()), foreign)
}

pub(crate) fn axes(text: &str) -> Result<Axes, String> {
    let mut axes: Vec<(String, usize)> = Vec::new();
    for axis in text.split(',') {
        let (name, size) =
            axis.split_once('=').ok_or(format!("`{axis}` is not of the form name=size"))?;
        let (name, size) = (name.trim(), size.trim());
        if !KINDS.contains(&axis_kind(name)) {
            return Err(format!("the axis `{name}` is not one of {}", KINDS.join(", ")));
        }
        if axes.iter().any(|(known, _)| known == name) {
            return Err(format!("the axis `{name}` is given twice"));
        }
        axes.push((name.to_owned(), positive::<NonZeroUsize>(size)?.get()));
    }
    Ok(Axes(axes))
}

/// `KB`, `MB` and so on are powers of 1000, and `KiB`, `MiB` or a bare `K`, `M` powers of 1024.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let words = text.trim().trim_start_matches('+').replace(char::is_whitespace, " ");
    // To `bytesize`, a bare letter is a power of 1000.
    let is_bare = words.to_lowercase().ends_with(['k', 'm', 'g', 't', 'p']);
    let size = if is_bare { words + "iB" } else { words }.parse().map(|ByteSize(bytes)| bytes);
    (size.ok().filter(|bytes| (1..1_000_000_000_000_000_000).contains(bytes)))
        .ok_or_else(|| format!("`{text}` is not a size, such as 1500MiB or 80GB"))
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn a_bare_letter_is_a_power_of_1024() {
        let sizes = [
            ("7", 7),
            ("7.9 b", 7),
            ("2K", 2048),
            (" +1.5 m ", 3 << 19),
            (".5GiB", 1 << 29),
            ("3.kb", 3000),
            ("80\u{a0}GB", 80_000_000_000),
            ("1t", 1 << 40),
        ];
        sizes.into_iter().for_each(|(text, bytes)| assert_eq!(size(text), Ok(bytes), "{text}"));
        for text in ["", "0", "0.5", "-1G", "G", "1e9", "1 G B", "1x", "9999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
