//! A plan as tables for a terminal.

use std::time::Duration;

use indicatif::HumanBytes;
use oarlock_plan::{Parameter, PlanSpec};

use super::report::{Costed, Report};
use crate::Shape;

pub(super) const APPROXIMATE: &str = "The search was not exact: too many tensors meet each other, so some placements were not tried, \
 and a faster plan may exist.";

pub(super) fn render(report: &Report) -> String {
    let plan = |plan @ Costed { name, spec, .. }: &Costed| {
        let outline = [name.to_string(), mesh(spec), spec.micro_batches.to_string()];
        [outline, figures(report, plan)].concat()
    };
    let plans = [&report.chosen].into_iter().chain(&report.others).map(plan);
    let plans = table(&["plan", "mesh", "micro-batches", "step", "peak memory", "received"], plans);
    let group = |group: Group| {
        let Parameter { stored, compute, .. } = group.first.clone();
        let [first, last] = group.stages;
        let stages = if first == last { first.to_string() } else { format!("{first} to {last}") };
        vec![
            group.pattern,
            group.count.to_string(),
            group.shape.to_string(),
            stored.into(),
            String::from(compute) + gathered(group.first),
            stages,
        ]
    };
    let parameters = table(
        &["parameters", "count", "shape", "stored", "computed", "stage"],
        groups(report).into_iter().map(group),
    );
    let (limit, recomputed) = (HumanBytes(report.memory_limit), report.chosen.spec.recompute.len());
    let interleaved = match report.chosen.spec.virtual_stages {
        1 => String::new(),
        count => format!(" The pipeline is interleaved, with {count} stages on each rank."),
    };
    let caveat =
        if report.chosen.spec.is_approximate { format!("\n{APPROXIMATE}") } else { String::new() };
    format!(
        "{}\nPredicted for each rank and step, with a limit of {limit}:\n\n{plans}\n\n{parameters}\n\n\
         R is replicated, and S1 is sharded on dimension 1, for each axis of the mesh. Recomputed segments: {recomputed}.{interleaved}{caveat}",
        report.subject
    )
}

pub(super) fn mesh(spec: &PlanSpec) -> String {
    Vec::from_iter(spec.mesh.iter().map(|axis| format!("{}={}", axis.name, axis.size))).join(",")
}

/// The time of a step, the peak memory and the bytes received.
pub(super) fn figures(report: &Report, plan: &Costed) -> [String; 3] {
    let (prediction, fit) = (&plan.prediction, if report.fits(plan) { "" } else { " (too much)" });
    [
        duration(prediction.step_seconds),
        format!("{}{fit}", HumanBytes(prediction.peak_bytes)),
        HumanBytes(prediction.comm_bytes).to_string(),
    ]
}

pub(super) fn duration(seconds: f64) -> String {
    match seconds == 0.0 {
        true => "0".to_owned(),
        false => format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
    }
}

/// How often a parameter is brought to where it is computed.
pub(super) fn gathered(parameter: &Parameter) -> &'static str {
    match parameter.held {
        _ if parameter.stored == parameter.compute => "",
        true => " (once a step)",
        false => " (for each use)",
    }
}

/// Parameters that differ only in their layer and stage.
struct Group<'a> {
    pattern: String,
    shape: &'a Shape,
    first: &'a Parameter,
    count: usize,
    stages: [usize; 2],
}

fn groups(report: &Report) -> Vec<Group<'_>> {
    let mut groups = Vec::<Group>::new();
    for (path, shape) in &report.parameters {
        let Some(own) = report.chosen.spec.parameters.get(path) else { continue };
        let pattern = Vec::from_iter(
            path.split('.').map(|it| if it.parse::<usize>().is_ok() { "*" } else { it }),
        )
        .join(".");
        let is_alike = |it: &&mut Group| {
            it.pattern == pattern
                && it.shape == shape
                && *it.first == Parameter { stage: it.first.stage, ..own.clone() }
        };
        match groups.iter_mut().find(is_alike) {
            Some(group) => (group.count, group.stages[1]) = (group.count + 1, own.stage),
            None => {
                groups.push(Group { pattern, shape, first: own, count: 1, stages: [own.stage; 2] })
            }
        }
    }
    groups
}

fn table(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows =
        Vec::from_iter([heading.iter().map(|it| it.to_string()).collect()].into_iter().chain(rows));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
        Vec::from_iter(cells).join("  ").trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}
