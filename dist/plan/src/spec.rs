//! A plan as plain data, for any job with so many ranks. Its JSON is the format of saved plans.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use oarlock_core::Placement::{self, Partial, Replicate, Shard};
use oarlock_core::planning::{Directive, Timetable};
use oarlock_core::{Error, ErrorKind, PipelineSchedule, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::invalid;

const FORMAT: &str = "oarlock-plan";
const VERSION: u64 = 1;
/// The most stages that one rank of a pipeline may have.
pub const MOST_VIRTUAL_STAGES: usize = 256;
const LARGEST_FILE: u64 = 64 << 20;

/// A plan as plain data. `docs/plans.md` describes its file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanSpec {
    /// Its axes, the outermost first.
    pub mesh: Vec<Axis>,
    /// The axis along which the stages lie.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pipeline: Option<String>,
    /// How many parts a batch is taken in.
    pub micro_batches: usize,
    /// The order in which a pipeline takes them.
    #[serde(default, with = "ScheduleName")]
    pub schedule: PipelineSchedule,
    /// How many stages each rank of the pipeline has. With more than one, they are interleaved.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub virtual_stages: usize,
    /// Where the inputs lie.
    pub batch: Placements,
    /// The segments of the forward pass that run again in the backward pass.
    #[serde(default)]
    pub recompute: Vec<usize>,
    /// By their paths.
    pub parameters: BTreeMap<String, Parameter>,
    /// Without them, each op chooses its own placements.
    #[serde(default)]
    pub ops: Vec<Op>,
    /// Whether the search had to leave some placements untried to find it. This is not saved.
    #[serde(skip)]
    pub is_approximate: bool,
}

/// An axis of the mesh.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Axis {
    /// Its name.
    pub name: String,
    /// The number of ranks along it.
    pub size: usize,
}

/// Where a parameter lies.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parameter {
    /// Where it, its gradient and its optimizer state are kept.
    pub stored: Placements,
    /// Where ops use it.
    pub compute: Placements,
    /// Whether it is brought to `compute` once for a step, rather than for each use.
    #[serde(default)]
    pub held: bool,
    /// Its stage of the pipeline.
    #[serde(default)]
    pub stage: usize,
}

/// The placements of one op, loop or branch of the forward pass.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Op {
    /// Its name.
    pub op: String,
    /// Where its operands go before it runs.
    pub operands: Vec<Placements>,
    /// Where its results go, or where a loop keeps its variables.
    pub results: Vec<Placements>,
}

/// Written as `R`, `P` or `S<dim>` for each axis, with commas between.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Placements(pub Vec<Placement>);

#[derive(Serialize, Deserialize)]
#[serde(remote = "PipelineSchedule")]
enum ScheduleName {
    #[serde(rename = "1f1b")]
    OneForwardOneBackward,
    #[serde(rename = "gpipe")]
    GPipe,
}

fn one() -> usize {
    1
}

fn is_one(count: &usize) -> bool {
    *count == 1
}

impl PlanSpec {
    /// Every rank does all the work.
    pub fn new(mesh: Vec<Axis>) -> PlanSpec {
        PlanSpec {
            batch: Placements(vec![Replicate; mesh.len()]),
            mesh,
            pipeline: None,
            micro_batches: 1,
            schedule: PipelineSchedule::default(),
            virtual_stages: 1,
            recompute: Vec::new(),
            parameters: BTreeMap::new(),
            ops: Vec::new(),
            is_approximate: false,
        }
    }

    /// With the format's name and version.
    pub fn to_value(&self) -> Value {
        let mut value = serde_json::to_value(self).expect("a plan has only plain data");
        (value["format"], value["version"]) = (FORMAT.into(), VERSION.into());
        value
    }

    /// JSON with a line for each parameter and each op.
    fn to_text(&self) -> String {
        let field = |(name, value): (&String, &Value)| match value {
            Value::Object(all) => {
                let entry = |(path, it): (&String, _)| format!("{}: {it}", Value::from(&**path));
                format!("\"{name}\": {{\n    {}\n  }}", all.iter().map(entry).join(",\n    "))
            }
            Value::Array(all) if name == "ops" && !all.is_empty() => {
                format!("\"{name}\": [\n    {}\n  ]", all.iter().join(",\n    "))
            }
            _ => format!("\"{name}\": {value}"),
        };
        let value = self.to_value();
        let fields = value.as_object().into_iter().flatten().map(field);
        let mut fields = fields.sorted_by_key(|it| (it.contains('\n'), it.starts_with("\"ops\"")));
        format!("{{\n  {}\n}}\n", fields.join(",\n  "))
    }

    /// Writes a file.
    pub fn write(&self, path: &Path) -> Result<()> {
        std::fs::write(path, self.to_text()).map_err(|cause| in_file(path, cause))
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<PlanSpec> {
        let is_plain = |it: std::fs::Metadata| it.is_file() && it.len() <= LARGEST_FILE;
        if !is_plain(path.metadata().map_err(|cause| in_file(path, cause))?) {
            return Err(in_file(
                path,
                format!("a plan is a regular file of at most {} MiB", LARGEST_FILE >> 20),
            ));
        }
        let text = std::fs::read_to_string(path).map_err(|cause| in_file(path, cause))?;
        let value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| in_file(path, cause))?;
        PlanSpec::from_value(value).map_err(|error| in_file(path, error.message()))
    }

    /// Checks a saved plan.
    pub fn from_value(mut value: Value) -> Result<PlanSpec> {
        let mut take = |name| value.as_object_mut().and_then(|fields| fields.remove(name));
        if take("format") != Some(FORMAT.into()) {
            return Err(invalid(format!("this is not a plan: its `format` is not `{FORMAT}`")));
        }
        let version = take("version").unwrap_or_default();
        if version != VERSION {
            return Err(invalid(format!(
                "its `version` is {version}, and this Oarlock reads {VERSION}"
            )));
        }
        let spec: PlanSpec =
            serde_path_to_error::deserialize(value).map_err(|cause| invalid(cause.to_string()))?;
        spec.check().map_err(invalid)?;
        Ok(spec)
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.mesh.iter().fold(1, |ranks, axis| ranks.saturating_mul(axis.size))
    }

    /// The number of slices that the pipeline cuts the model into.
    pub fn slices(&self) -> usize {
        self.stages() * self.virtual_stages
    }

    /// A compiled step has one for its first micro-batch, for its last, and for those between.
    pub(crate) fn bodies(&self) -> usize {
        self.micro_batches.min(3)
    }

    pub(crate) fn timetable(&self) -> Timetable {
        let PlanSpec { schedule, virtual_stages, micro_batches, .. } = *self;
        Timetable { schedule, stages: self.stages(), virtual_stages, micro_batches }
    }

    /// The number of ranks along the pipeline.
    pub fn stages(&self) -> usize {
        self.pipeline_axis().map_or(1, |axis| self.mesh[axis].size)
    }

    pub(crate) fn pipeline_axis(&self) -> Option<usize> {
        self.mesh.iter().position(|axis| Some(&axis.name) == self.pipeline.as_ref())
    }

    /// Whether an axis has the stages, or anything is not replicated along it.
    pub(crate) fn uses(&self, axis: usize) -> bool {
        let parameters = self.parameters.values().flat_map(|it| [&it.stored, &it.compute]);
        let ops = self.ops.iter().flat_map(|it| it.operands.iter().chain(&it.results));
        self.pipeline_axis() == Some(axis)
            || parameters.chain(ops).chain([&self.batch]).any(|it| it.0[axis] != Replicate)
    }

    pub(crate) fn directives(&self) -> Vec<Directive> {
        let all = |lists: &[Placements]| lists.iter().map(|it| it.0.clone()).collect();
        let directive = |it: &Op| Directive {
            op: it.op.clone(),
            operands: all(&it.operands),
            results: all(&it.results),
        };
        self.ops.iter().map(directive).collect()
    }

    fn check(&self) -> Result<(), String> {
        if let Some(name) = self.pipeline.as_ref().filter(|_| self.pipeline_axis().is_none()) {
            return Err(format!("`pipeline` names `{name}`, which is no axis of the mesh"));
        }
        if self.micro_batches == 0 {
            return Err("`micro_batches` must be at least 1".to_owned());
        }
        let most = if self.stages() > 1 { MOST_VIRTUAL_STAGES } else { 1 };
        if !(1..=most).contains(&self.virtual_stages) {
            return Err(format!("`virtual_stages` must be from 1 to {most} on this mesh"));
        }
        let check = |what: &str, Placements(placements): &Placements, may_be_partial: bool| {
            let complaint = match self.pipeline_axis().and_then(|axis| placements.get(axis)) {
                _ if placements.len() != self.mesh.len() => {
                    "needs one placement for each axis of the mesh"
                }
                Some(Shard(_) | Partial) => "must be `R` on the pipeline's axis",
                _ if placements.contains(&Partial) && !may_be_partial => "cannot be partial",
                _ => return Ok(()),
            };
            Err(format!("{what} {complaint}"))
        };
        check("`batch`", &self.batch, false)?;
        for (path, parameter) in &self.parameters {
            [&parameter.stored, &parameter.compute]
                .into_iter()
                .try_for_each(|it| check(&format!("`{path}`"), it, false))?;
            if parameter.stage >= self.slices() {
                return Err(format!(
                    "`{path}` is on stage {}, but there are {}",
                    parameter.stage,
                    self.slices()
                ));
            }
        }
        for (index, op) in self.ops.iter().enumerate() {
            op.operands
                .iter()
                .chain(&op.results)
                .try_for_each(|it| check(&format!("op {index}"), it, true))?;
        }
        Ok(())
    }
}

impl From<Placements> for String {
    fn from(placements: Placements) -> String {
        let letter = |placement: &Placement| match placement {
            Replicate => "R".to_owned(),
            Partial => "P".to_owned(),
            Shard(dim) => format!("S{dim}"),
        };
        placements.0.iter().map(letter).join(",")
    }
}

impl TryFrom<String> for Placements {
    type Error = String;

    fn try_from(text: String) -> Result<Placements, String> {
        let placement = |word: &str| match word.trim() {
            "R" => Some(Replicate),
            "P" => Some(Partial),
            word => word.strip_prefix('S')?.parse().ok().map(Shard),
        };
        let all = text.split(',').map(placement).collect::<Option<_>>();
        all.map(Placements).ok_or_else(|| format!("`{text}` is not a list of R, P and S<dim>"))
    }
}

fn in_file(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Input, format!("{}: {cause}", path.display()))
}
